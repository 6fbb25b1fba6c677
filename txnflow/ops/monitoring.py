"""Monitoring: a task's scores and mature labels in some period, beside what its test showed. It trains nothing."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from txnflow.data.encoding.profiling import DAY_OF_TIME
from txnflow.features.drift import Drift
from txnflow.features.periods import DAY, SECOND, show_day
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.bundle.reference_profile import TaskProfile
from txnflow.inference.bundle.task import StoredTask
from txnflow.inference.output_file import check_output
from txnflow.inference.request import ScoreRequest, TimeArgument, parse_time
from txnflow.inference.scorer import Results, run_examples
from txnflow.ops import health_checks
from txnflow.ops.health_checks import Outcomes
from txnflow.ops.monitored_examples import MONITORED_EXAMPLES, MonitoredCutoffs, MonitoredEvents
from txnflow.ops.tracking.model_references import locate_model
from txnflow.store.home import Home
from txnflow.store.job import LiveReporter, LiveStatus

ALERT_FIGURES = ("alert_rate", "precision", "recall")
_MOST_DAYS = 3_660


class PeriodFigures(BaseModel):
    """Of the whole period, or of one day. A figure is None if the task has none such, or if it is not known."""

    events: int
    examples: int
    """Those that were scored: the events, or a target's entities at their cutoffs."""
    ripe: int
    """The examples with a mature label. Only they count in the figures that need labels."""
    figure: float | None = None
    """In the task's metric."""
    alerts: int | None = None
    alert_rate: float | None = None
    positives: int | None = None
    frauds: int | None = None
    """The positives, if the task is fraud."""
    caught: int | None = None
    precision: float | None = None
    recall: float | None = None


class Monitoring(BaseModel):
    healthy: bool
    findings: list[str]
    notes: list[str]
    """What could not be checked."""
    output: Path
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
    output: Path,
    *,
    as_of: TimeArgument | None = None,
    overrides: Sequence[str] = (),
    on_live: Callable[[LiveStatus], None] | None = None,
) -> Monitoring:
    """Check a period and write its page. `as_of` is when the labels were extracted, by default now."""
    check_output(output, *request.tables.values(), suffixes=(".html", ".htm"))
    stored = StoredModel(locate_model(home, model))
    task = stored.task(request.target)
    config = stored.info.config(overrides)
    unit = config.data.time_unit
    labels_time = round(time.time() * SECOND) if as_of is None else parse_time("as_of", as_of, config.data)
    assert labels_time is not None
    examples = MONITORED_EXAMPLES[task.anchor](stored, task, config, request)
    with run_examples(examples, LiveReporter(None, on_live)) as results:
        outcomes = _outcomes(results, examples, labels_time)
        events_by_day = _events_by_day(results)
        drifts = stored.reference.field_drift(results.token_counts)
    daily_events = {show_day(day, unit): events for day, events in events_by_day.items()}
    total = _figures(task, sum(daily_events.values()), outcomes)
    test = stored.reference.tests.get(task.target)
    score_drift = test.score_drift(task.output.sort_keys(outcomes.score)) if test else None
    has_own_policy = not config.evaluate.left_to_decide

    findings = list(results.input_warnings)
    notes = list(examples.warnings)
    if not total.events:
        findings = ["The period has no events.", *notes]
        notes = []
    if test:
        findings += health_checks.check_volume(daily_events, test)
    if test and total.examples:
        findings += _check_predictions(task, outcomes, test, has_own_policy)
    findings += health_checks.check_drift(daily_events, total.examples, score_drift, drifts, test)
    notes += _unchecked(task, outcomes, test, has_own_policy)

    report = Monitoring(
        healthy=not findings,
        findings=findings,
        notes=notes,
        output=output.absolute(),
        model=model,
        model_key=stored.manifest.key,
        target=task.target,
        metric=task.output.metric,
        policy=results.policy.describe() if results.policy else None,
        total=total,
        days={
            show_day(day, unit): _figures(task, events_by_day.get(day, 0), outcomes.only(outcomes.day == day))
            for day in sorted({*events_by_day, *np.unique(outcomes.day).tolist()})
        },
        test=_test_figures(test, task.output.metric) if test and total.events else {},
        score_drift=score_drift,
        drift=drifts,
    )
    from txnflow.ops.monitoring_page import write_page  # imports matplotlib

    write_page(report, output)
    return report


def _check_predictions(task: StoredTask, outcomes: Outcomes, test: TaskProfile, has_own_policy: bool) -> Iterator[str]:
    labelled = outcomes.labelled()
    if task.output.has_alerts and has_own_policy:
        yield from health_checks.check_alert_rate(outcomes, test, task.target or "fraud")
        yield from health_checks.check_alert_quality(labelled, test)
    if test.metric and health_checks.can_check_metric(labelled, task.output):
        yield from health_checks.check_metric(labelled, test, task.output)


def _unchecked(task: StoredTask, outcomes: Outcomes, test: TaskProfile | None, has_own_policy: bool) -> Iterator[str]:
    if test is None:
        yield "The model is older than monitoring and does not know its test's figures. Train it again."
    if not len(outcomes.label):
        return
    if test and task.output.has_alerts and not has_own_policy:
        yield "The alert policy is not the model's own, so alerts are not compared with the test's."
    labelled = outcomes.labelled()
    if not len(labelled.label):
        yield "No label of the period is mature yet, so its quality is not known. Monitor it again later."
    elif test and test.metric and not health_checks.can_check_metric(labelled, task.output):
        yield f"The mature labels are too few, or too much alike, to compare {test.metric} with the test's."


def _outcomes(results: Results, examples: MonitoredEvents | MonitoredCutoffs, as_of: int) -> Outcomes:
    score = np.array(results.values)
    if not len(score):
        return Outcomes(np.zeros(0, int), np.zeros(0, int), score, np.zeros(0, bool), np.zeros(0))
    keys = results.keys("time", "dense_rank() OVER (ORDER BY entity) - 1 AS entity_number")
    return Outcomes(
        day=keys["time"].to_numpy() // DAY,
        entity=keys["entity_number"].to_numpy(),
        score=score,
        alert=np.zeros(len(score), bool) if results.alerts is None else results.alerts,
        label=examples.mature_labels(results, as_of),
    )


def _events_by_day(results: Results) -> dict[int, int]:
    """With the empty days in between, unless a wrong date would make those too many."""
    query = f"SELECT {DAY_OF_TIME} AS day, count(*) FROM chosen GROUP BY day ORDER BY day"
    counts = dict(results.con.sql(query).fetchall())
    if not counts or max(counts) - min(counts) > _MOST_DAYS:
        return counts
    return {day: counts.get(day, 0) for day in range(min(counts), max(counts) + 1)}


def _figures(task: StoredTask, events: int, outcomes: Outcomes) -> PeriodFigures:
    labelled = outcomes.labelled()
    figures = PeriodFigures(events=events, examples=len(outcomes.label), ripe=len(labelled.label))
    if figures.ripe:
        figures.figure = task.output.figures(labelled.label, labelled.score)[task.output.metric]
    if task.output.has_alerts:
        figures.alerts = int(outcomes.alert.sum())
        figures.alert_rate = _share(figures.alerts, figures.examples)
        figures.positives = int(labelled.label.sum())
        figures.frauds = None if task.target else figures.positives
        figures.caught = int(labelled.label[labelled.alert].sum())
        figures.precision = _share(figures.caught, int(labelled.alert.sum()))
        figures.recall = _share(figures.caught, figures.positives)
    return figures


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _test_figures(test: TaskProfile, metric: str) -> dict[str, float | None]:
    figures = {name: test.figures[name].value for name in ALERT_FIGURES if name in test.figures}
    return figures | {"figure": test.figures[metric].value, "events": float(np.median(test.daily_events or [0]))}
