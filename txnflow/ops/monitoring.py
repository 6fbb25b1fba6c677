"""Monitoring: a task's scores and mature labels in some period, compared with its test. It trains nothing."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from txnflow.data.database import one
from txnflow.data.encoding.label_times import DAY_OF_TIME
from txnflow.errors import argument
from txnflow.evaluation.dataset import ScoredExamples
from txnflow.features.drift import Drift
from txnflow.features.periods import DAY, SECOND, microseconds, show_day
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.bundle.reference_profile import TaskProfile
from txnflow.inference.bundle.task import StoredTask
from txnflow.inference.output_file import check_output
from txnflow.inference.request import ScoreRequest, TimeArgument, parse_time
from txnflow.inference.scorer import Results, run_examples
from txnflow.inference.validation.findings import Finding
from txnflow.ops.freshness import days_with_events, is_overdue
from txnflow.ops.health_checks import MONITORED, check_drift, check_predictions, check_volume
from txnflow.ops.monitored_examples import MONITORED_EXAMPLES, MonitoredExamples
from txnflow.ops.tracking.model_references import locate_model
from txnflow.store.home import Home
from txnflow.store.job import LiveReporter, LiveStatus

_ALERT_FIGURES = ("alert_rate", "precision", "recall")
_MAX_DAYS = 3_660
_ODD_DAYS = 3
_ARCHIVE_AGE = 90 * DAY
"""Without `as_of` and `until`, events that ended longer ago are taken for a past period and not for a stopped feed."""


class PeriodFigures(BaseModel):
    """Of the whole period, or of one day. A figure is None if it does not apply, or is not known."""

    events: int
    examples: int
    """Those that were scored: the events, or a target's entities at their cutoffs."""
    ripe: int
    """The examples with a mature label. Only they count in the figures that need labels."""
    figure: float | None = None
    """The value of the task's metric, such as average precision."""
    alerts: int | None = None
    alert_rate: float | None = None
    positives: int | None = None
    frauds: int | None = None
    """The positives, if the task is fraud."""
    caught: int | None = None
    precision: float | None = None
    recall: float | None = None


class MonitoringReport(BaseModel):
    healthy: bool
    findings: list[str]
    notes: list[str]
    """What could not be checked, and what was odd before the period."""
    output: str
    model: str
    model_key: str
    target: str | None
    metric: str
    policy: str | None
    total: PeriodFigures
    days: dict[str, PeriodFigures]
    test: dict[str, float | None]
    """The same figures of the model's test, with `events` a day."""
    score_drift: float | None
    drift: list[Drift]


def monitor(
    home: Home,
    model: str,
    request: ScoreRequest,
    output: str | Path,
    *,
    as_of: TimeArgument | None = None,
    overrides: Sequence[str] = (),
    on_live: Callable[[LiveStatus], None] | None = None,
) -> MonitoringReport:
    """Check a period and write its page. `as_of` is when the events and labels were exported, by default now."""
    stored = StoredModel(locate_model(home, model))
    task = stored.task(request.target)
    config = stored.info.config(overrides)
    output = check_output(output, *request.tables.values(), suffixes=(".html", ".htm"))
    unit = config.data.time_unit
    labels_time = round(time.time() * SECOND) if as_of is None else parse_time("as_of", as_of, config.data)
    assert labels_time is not None
    examples = MONITORED_EXAMPLES[task.anchor](stored, task, config, replace(request, force=True))
    with run_examples(examples, LiveReporter(None, on_live)) as results:
        period = _scored_examples(results, examples, labels_time)
        events_by_day = _events_by_day(results)
        feed_findings, feed_notes = _check_feed(results, labels_time, is_now=as_of is None)
        drifts = stored.reference.field_drift(results.token_counts)
        compared_events = max(map(sum, results.token_counts.values()), default=0)
    daily_events = {show_day(day, unit): events for day, events in events_by_day.items()}
    total = _figures(task, sum(daily_events.values()), period)
    test = stored.reference.tests.get(task.target)
    score_drift = test.score_drift(task.output.sort_keys(period.scores[MONITORED])) if test else None

    input_findings = [finding for finding in results.findings if _spoils_the_period(finding, examples)]
    findings = [finding.message for finding in input_findings] + feed_findings
    notes = list(examples.warnings)
    notes += [f"Before the period: {finding.message}" for finding in results.findings if finding not in input_findings]
    if not total.events:
        findings = ["The period has no events.", *notes]
        notes = []
    elif not any(finding.subject == "labels" for finding in input_findings):
        findings += examples.check_freshness(period, labels_time)
    if test:
        findings += check_volume(daily_events, test)
    else:
        notes.append("The model is older than monitoring and does not know its test's figures. Train it again.")
    if total.examples:
        uses_stored_policy = not config.evaluate.left_to_decide
        prediction_findings, unchecked = check_predictions(task, period, test, uses_stored_policy)
        findings += prediction_findings
        notes += unchecked
    findings += check_drift(daily_events, total.examples, score_drift, compared_events, drifts, test)
    notes += feed_notes

    example_days = period.time // DAY
    report = MonitoringReport(
        healthy=not findings,
        findings=findings,
        notes=notes,
        output=output,
        model=model,
        model_key=stored.manifest.key,
        target=task.target,
        metric=task.output.metric,
        policy=results.policy.describe() if results.policy else None,
        total=total,
        days={
            show_day(day, unit): _figures(task, events_by_day.get(day, 0), period.only(example_days == day))
            for day in sorted({*events_by_day, *np.unique(example_days).tolist()})
        },
        test=_test_figures(test, task.output.metric) if test and total.events else {},
        score_drift=score_drift,
        drift=drifts,
    )
    from txnflow.ops.monitoring_page import write_page  # imports matplotlib

    write_page(report, output)
    return report


def _spoils_the_period(finding: Finding, examples: MonitoredExamples) -> bool:
    """A finding about earlier days does so only if it is an error, which makes the period's scores wrong.

    The reference profile ends with validation. So a few odd days between that and the end of the training table may
    look like an error, although the model was tested with them.
    """
    days = finding.days
    since = examples.reader.since
    if days is None or days.stop > (examples.input_events.first if since is None else since) // DAY:
        return True
    periods = examples.model.info.periods
    table_end = periods.test_end + microseconds(examples.config.data.label_delay)
    was_tested_with = periods.validation_end // DAY <= days.start and days.stop - 1 <= table_end // DAY
    return finding.is_error and not (was_tested_with and len(days) <= _ODD_DAYS)


def _check_feed(results: Results, as_of: int, is_now: bool) -> tuple[list[str], list[str]]:
    """Returns the finding that the events have stopped, or a note that this was not checked."""
    examples = results.examples
    until = examples.reader.until
    end = as_of if until is None else min(until, as_of)
    (last,) = one(results.con, "SELECT max(time) FROM chosen WHERE time <= ?", [end])  # a later date may be wrong
    if last is None or not is_overdue(last, end, days_with_events(examples.model.reference.inputs)):
        return [], []
    last_day = show_day(last // DAY, examples.config.data.time_unit)
    if is_now and until is None and end - last > _ARCHIVE_AGE:
        return [], [
            f"The events end on {last_day}, so they are taken for a past period. To check that they did not stop "
            f"early, say when they were exported: {argument('as_of', 'TIME')}"
        ]
    return [
        f"The events have stopped: the last is of {last_day}, {(end - last) // DAY:,} days before the period ends. "
        f"Check the export. If the period is meant to end earlier, say when: {argument('until', 'TIME')}"
    ], []


def _scored_examples(results: Results, examples: MonitoredExamples, as_of: int) -> ScoredExamples:
    """An example counts as labelled if its label is mature."""
    scores = {MONITORED: np.array(results.values)}
    if not examples.count:
        empty = np.zeros(0, int)
        return ScoredExamples(empty, empty, empty > 0, empty, empty, None, scores, {MONITORED: empty > 0})
    keys = results.keys("time", "dense_rank() OVER (ORDER BY entity) - 1 AS entity_number")
    label = examples.mature_labels(results, as_of)
    return ScoredExamples(
        numbers=results.numbers,
        label=label,
        is_labelled=~np.isnan(label),
        entity=keys["entity_number"].to_numpy(),
        time=keys["time"].to_numpy(),
        scores=scores,
        alerts={} if results.alerts is None else {MONITORED: results.alerts},
    )


def _events_by_day(results: Results) -> dict[int, int]:
    """With the empty days in between, unless a wrong date would make those too many."""
    query = f"SELECT {DAY_OF_TIME} AS day, count(*) FROM chosen GROUP BY day ORDER BY day"
    counts = dict(results.con.sql(query).fetchall())
    if not counts or max(counts) - min(counts) > _MAX_DAYS:
        return counts
    return {day: counts.get(day, 0) for day in range(min(counts), max(counts) + 1)}


def _figures(task: StoredTask, events: int, period: ScoredExamples) -> PeriodFigures:
    labelled = period.only(period.is_labelled)
    figures = PeriodFigures(events=events, examples=len(period), ripe=len(labelled))
    if len(labelled):
        figures.figure = task.output.figures(labelled.label, labelled.scores[MONITORED])[task.output.metric]
    if task.output.has_alerts:
        alerted_labels = labelled.label[labelled.alerts[MONITORED]]
        figures.alerts = int(period.alerts[MONITORED].sum())
        figures.alert_rate = _share(figures.alerts, len(period))
        figures.positives = int(labelled.label.sum())
        figures.frauds = None if task.target else figures.positives
        figures.caught = int(alerted_labels.sum())
        figures.precision = _share(figures.caught, len(alerted_labels))
        figures.recall = _share(figures.caught, figures.positives)
    return figures


def _share(part: int, total: int) -> float | None:
    return part / total if total else None


def _test_figures(test: TaskProfile, metric: str) -> dict[str, float | None]:
    figures = {name: test.figures[name].value for name in _ALERT_FIGURES if name in test.figures}
    return figures | {"figure": test.figures[metric].value, "events": float(np.median(test.daily_events or [0]))}
