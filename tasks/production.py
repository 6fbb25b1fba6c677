"""The tasks around training: has anything changed, is the new model better, and scoring with it."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from txnflow.config import Config
from txnflow.config.root import RuntimeConfig
from txnflow.data.sources.local_copies import copying_into
from txnflow.errors import Stopped
from txnflow.inference.batch import write_file
from txnflow.inference.request import ScoreRequest
from txnflow.inference.summary import Summary
from txnflow.ops import monitoring
from txnflow.ops.promotion import Decision
from txnflow.ops.retraining import inputs_now
from txnflow.pipeline.plan import ProgressCallback
from txnflow.store.home import Home
from txnflow.store.job import LiveStatus
from txnflow.store.runs import Run, StageRecord
from txnflow.tasks.attempts import publish_markdown, reporter, run_task, warner
from txnflow.tasks.observer import observer, stop_signal
from txnflow.text import escape_markdown

T = TypeVar("T")


def read_source(home: Home, config: Config) -> str:
    """A hash of all that a new run would depend on."""

    def work() -> str:
        with copying_into(home.path):
            return inputs_now(home, config)

    return run_task("read source", "Checksum the source, to see whether it has changed.", work, config.runtime.retries)


def judge(run: Run) -> Decision:
    def work() -> Decision:
        from txnflow.ops.promotion import decide

        with copying_into(run.home.path):
            decision = _in_this_process("judge", lambda on_live: decide(run, on_live))
        _warn_all(decision.warnings)
        publish_markdown(run.config.name, "promotion", f"The decision on run {run.id}.", decision.markdown())
        return decision

    description = "Register the model, compare it with the champion, and move the alias if it has earned it."
    return run_task("judge", description, work, run.config.runtime.retries)


def score(home: Home, model: str, request: ScoreRequest, output: Path, overrides: Sequence[str]) -> Summary:
    def work() -> Summary:
        summary = _in_this_process(
            "score", lambda on_live: write_file(home, model, request, output, overrides=overrides, on_live=on_live)
        )
        _warn_all(summary.warnings)
        description = f"{summary.rows:,} {summary.noun} were scored."
        publish_markdown(Path(model).name, "scores", description, summary.markdown())
        return summary

    return run_task("score", "Write a score for each event or entity.", work, RuntimeConfig().retries)


def monitor(home: Home, model: str, request: ScoreRequest, output: Path, as_of: str | None) -> monitoring.Monitoring:
    def work() -> monitoring.Monitoring:
        report = _in_this_process(
            "monitor", lambda on_live: monitoring.monitor(home, model, request, output, as_of=as_of, on_live=on_live)
        )
        _warn_all(report.findings + report.notes)
        heading = "# Nothing looks wrong" if report.healthy else "# Findings"
        markdown = "\n\n".join([heading, *map(escape_markdown, [*report.findings, str(report.output)])])
        publish_markdown(Path(model).name, "monitoring", f"{report.total.events:,} events were checked.", markdown)
        return report

    return run_task("monitor", "Compare a period with the model's test.", work, RuntimeConfig().retries)


def _in_this_process(name: str, work: Callable[[ProgressCallback], T]) -> T:
    """Such work has nothing to save, so it stops at its next report of progress."""
    report, started = reporter(name), time.monotonic()

    def on_live(live: LiveStatus) -> None:
        if number := stop_signal():
            raise Stopped(number)
        report(live)

    result = work(on_live)
    observer().ended(name, StageRecord(status="computed", seconds=time.monotonic() - started))
    return result


def _warn_all(warnings: list[str]) -> None:
    for warning in warnings:
        warner()(warning)
