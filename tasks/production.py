"""The tasks around training: detecting new data, promoting a new model, scoring and monitoring."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from pathlib import Path

from prefect.events import emit_event

from txnflow.config import Config
from txnflow.config.root import RuntimeConfig
from txnflow.data.sources.local_copies import copying_into
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.request import ScoreRequest
from txnflow.inference.summary import ScoringSummary
from txnflow.ops import monitoring
from txnflow.ops.promotion import Decision, decide
from txnflow.ops.retraining import current_inputs_digest
from txnflow.ops.scheduled_scoring import ScheduledScoring, with_trained_labels
from txnflow.ops.tracking.model_references import alias_in, locate_model, training_run
from txnflow.pipeline.plan import ProgressCallback
from txnflow.store.home import Home
from txnflow.store.job import LiveStatus
from txnflow.store.runs import Run, StageRecord
from txnflow.tasks.attempts import progress_callback, publish_artifact, run_task, warn
from txnflow.tasks.observer import observer, raise_if_stopping
from txnflow.text import escape_markdown


def hash_inputs(home: Home, config: Config) -> str:
    """A hash of everything that a new run would depend on."""

    def work() -> str:
        with copying_into(home.path):
            return current_inputs_digest(home, config)

    return run_task("read source", "Checksum the source, to see whether it has changed.", work, config.runtime.retries)


def decide_promotion(run: Run) -> Decision:
    def work() -> Decision:
        with copying_into(run.home.path), _reporting_progress("judge") as on_live:
            decision = decide(run, on_live)
        warn(*decision.warnings)
        publish_artifact(run.config.name, "promotion", f"The decision on run {run.id}.", decision.markdown())
        if decision.promoted:
            _announce_promotion(run, decision)
        return decision

    description = "Register the model, compare it with the champion, and move the alias if it is better."
    return run_task("judge", description, work, run.config.runtime.retries)


def _announce_promotion(run: Run, decision: Decision) -> None:
    name = run.config.name
    emit_event(
        "txnflow.model.promoted",
        {"prefect.resource.id": f"txnflow.model.{name}", "prefect.resource.name": name},
        payload={
            "run": run.id,
            "model": str(decision.challenger),
            "previous": str(decision.champion) if decision.champion else None,
            "reason": decision.reason,
        },
    )


def score(
    home: Home, model: str, request: ScoreRequest, output: str, day: date, overrides: Sequence[str]
) -> ScoringSummary:
    def work() -> ScoringSummary:
        with _reporting_progress("score") as on_live:
            summary = ScheduledScoring(home, model, request, output, overrides, on_live).run(day)
        warn(*summary.warnings)
        description = f"{summary.rows:,} {summary.noun} were scored."
        publish_artifact(Path(model).name, "scores", description, summary.markdown())
        return summary

    return run_task("score", "Write a score for each event or entity.", work, RuntimeConfig().retries)


def monitor(
    home: Home, model: str, request: ScoreRequest, output: str, as_of: str | None, overrides: Sequence[str]
) -> monitoring.MonitoringReport:
    def work() -> monitoring.MonitoringReport:
        target = StoredModel(locate_model(home, model)).task(request.target).target
        labelled = with_trained_labels(home, model, request, target)
        with _reporting_progress("monitor") as on_live:
            report = monitoring.monitor(
                home, model, labelled, output, as_of=as_of, overrides=overrides, on_live=on_live
            )
        warn(*report.findings, *report.notes)
        heading = "# Nothing looks wrong" if report.healthy else "# Findings"
        markdown = "\n\n".join([heading, *map(escape_markdown, [*report.findings, report.output])])
        publish_artifact(Path(model).name, "monitoring", f"{report.total.events:,} events were checked.", markdown)
        if not report.healthy:
            _announce_unhealthy(home, report)
        return report

    return run_task("monitor", "Compare a period with the model's test.", work, RuntimeConfig().retries)


def _announce_unhealthy(home: Home, report: monitoring.MonitoringReport) -> None:
    if name_and_alias := alias_in(home, report.model):
        name = name_and_alias[0]
    elif run := training_run(home, report.model):
        name = run.config.name
    else:
        name = Path(report.model).name
    emit_event(
        "txnflow.monitor.unhealthy",
        {"prefect.resource.id": f"txnflow.model.{name}", "prefect.resource.name": name},
        payload=report.model_dump(include={"model", "target", "findings", "output"}),
    )


@contextmanager
def _reporting_progress(name: str) -> Iterator[ProgressCallback]:
    """For work in this process. It has nothing to save, so it stops at its next report of progress."""
    report = progress_callback(name)
    started = time.monotonic()

    def on_live(live: LiveStatus) -> None:
        raise_if_stopping()
        report(live)

    yield on_live
    observer().ended(name, StageRecord(status="computed", seconds=time.monotonic() - started))
