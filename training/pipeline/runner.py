"""Taking a run through a stage: skip it, reuse it from the store, or run it in a child; and record which."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from txnflow.training.bundle.folder import publish_model
from txnflow.training.errors import Restart, Stopped, TxnflowError
from txnflow.training.pipeline.child import StopSignal, run_in_child
from txnflow.training.pipeline.execution import OnLive, StageResult, reuse
from txnflow.training.pipeline.failures import explain
from txnflow.training.pipeline.plan import plan_stage, why_skipped
from txnflow.training.store.files import replacing, write_text
from txnflow.training.store.home import STAGES
from txnflow.training.store.runs import HAS_OUTPUT, Run, StageRecord
from txnflow.training.store.summary import record_summary


def run_stages(run: Run, on_live: OnLive | None = None) -> None:
    """Every stage, with its retries, and no Prefect."""
    try:
        with run.working():
            for stage in STAGES:
                for retries_left in reversed(range(run.config.runtime.retries + 1)):
                    try:
                        ensure_stage(run, stage, on_live)
                        break
                    except TxnflowError as error:
                        if not (error.retryable and retries_left):
                            raise
    finally:
        record_summary(run)


def ensure_stage(
    run: Run, stage: str, on_live: OnLive | None = None, stop_signal: StopSignal | None = None
) -> StageRecord:
    """One attempt at a stage, inside `run.working()`."""
    started, until = time.monotonic(), run.record().until
    reason = why_skipped(run.config, stage)
    if not reason and until and STAGES.index(stage) > STAGES.index(until):
        reason = f"the run was asked to end after {until}"
    if reason:
        return _record(run, stage, status="skipped", reason=reason)
    try:
        result = _obtain(run, stage, on_live or (lambda live: None), stop_signal or (lambda: None))
        _publish(run, stage, result.path)
    except BaseException as error:
        explained = explain(error, stage, run.home.path) if isinstance(error, Exception) else None
        stopped = isinstance(error, Stopped) or not isinstance(error, Exception)
        with suppress(OSError):  # a full disk must not hide itself
            _record(run, stage, status="stopped" if stopped else "failed", reason=str(explained or error) or None)
        if explained and explained is not error:
            raise explained from error
        raise
    seconds = round(time.monotonic() - started, 3)
    return _record(run, stage, status=result.status, key=result.key, seconds=seconds, warnings=result.warnings)


def outputs_before(run: Run, stage: str) -> dict[str, Path]:
    records = run.record().stages
    return {
        name: run.home.stage_folder(name, str(records[name].key))
        for name in STAGES[: STAGES.index(stage)]
        if records[name].status in HAS_OUTPUT
    }


def _obtain(run: Run, stage: str, on_live: OnLive, stop_signal: StopSignal) -> StageResult:
    if number := stop_signal():
        raise Stopped(number)
    # A run keeps the data that it prepared, whatever has become of the source since.
    kept = run.stage_folder(stage) if stage == "prepare" else None
    if kept and (result := reuse(kept)):
        return result
    plan = plan_stage(run.home, run.config, stage, outputs_before(run, stage))
    _record(run, stage, status="running", key=plan.key)
    warnings = []
    if kept and kept != plan.folder:
        warnings.append("The run's prepared data was incomplete and the source has changed, so it is read afresh.")
    result = reuse(plan.folder)
    while result is None:
        try:
            result = run_in_child(plan, run.folder / "logs" / f"{stage}.log", on_live, stop_signal)
        except Restart as restart:
            warnings.append(str(restart))
    return result.model_copy(update={"warnings": warnings + result.warnings})


def _record(run: Run, stage: str, **fields: object) -> StageRecord:
    with run.editing() as record:
        record.stages[stage] = StageRecord.model_validate({"key": record.stages[stage].key, **fields})
    return record.stages[stage]


def _publish(run: Run, stage: str, folder: Path) -> None:
    """Copy what people read into the run's folder."""
    publish_model(run, stage, folder)
    if stage == "evaluate":
        for name in ("predictions.parquet", "metrics.json"):
            with replacing(run.folder / name) as temporary:
                shutil.copyfile(folder / name, temporary)
    if stage == "report":
        from txnflow.training.report.stamp import stamp

        html = (folder / "report.html").read_text("utf-8")
        write_text(run.folder / "report.html", stamp(html, run.config.name, run.id))
