"""Taking a run through a stage (skip it, reuse it, or run it in a child), or running one stage by itself."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from txnflow.training.config import Config
from txnflow.training.errors import ConfigError, Stopped, TxnflowError
from txnflow.training.pipeline.child import StopSignal, explain, run_in_child
from txnflow.training.pipeline.plan import OnLive, StageResult, execute, plan_stage, reuse
from txnflow.training.pipeline.publishing import publish
from txnflow.training.store.graph import Node, ancestors, graph, node_of, through
from txnflow.training.store.home import Home
from txnflow.training.store.job import adopt_slurm_ranks, launched_workers, leads
from txnflow.training.store.manifest import MANIFEST, read_manifest
from txnflow.training.store.outline import record_summary
from txnflow.training.store.runs import Run, StageRecord


def run_stages(run: Run, on_live: OnLive | None = None) -> None:
    """Every stage, with its retries, and no Prefect."""
    try:
        with run.working():
            for node in graph(run.config):
                for retries_left in reversed(range(run.config.runtime.retries + 1)):
                    try:
                        ensure_stage(run, node, on_live)
                        break
                    except TxnflowError as error:
                        if not (error.retryable and retries_left):
                            raise
    finally:
        record_summary(run)


def ensure_stage(
    run: Run, node: Node, on_live: OnLive | None = None, stop_signal: StopSignal | None = None
) -> StageRecord:
    """One attempt at a stage, inside `run.working()`."""
    started, stage = time.monotonic(), node.name
    if node not in _to_run(run):
        reason = node.skipped or f"the run was asked to end after {run.record().until}"
        return _record(run, stage, status="skipped", reason=reason)
    try:
        result = _obtain(run, node, on_live or (lambda live: None), stop_signal or (lambda: None))
        publish(run, node, result.path, _to_run(run))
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


def _to_run(run: Run) -> list[Node]:
    wanted = through(run.record().until)
    return [node for node in graph(run.config) if node.stage.name in wanted and not node.skipped]


def _obtain(run: Run, node: Node, on_live: OnLive, stop_signal: StopSignal) -> StageResult:
    if number := stop_signal():
        raise Stopped(number)
    # A run keeps the data that it prepared, whatever has become of the source since.
    stage = node.name
    kept = run.stage_folder(stage) if node.stage.reads_source else None
    if kept and (result := reuse(kept)):
        return result
    plan = plan_stage(run.home, run.config, stage, run.outputs())
    before = run.record().stages[stage]
    warnings = before.warnings if before.status == "pending" else []  # those of `Run.migrate`
    _record(run, stage, status="running", key=plan.key)
    if kept and kept != plan.folder:
        warnings.append("The run's prepared data was incomplete and the source has changed, so it is read afresh.")
    result = reuse(plan.folder) or run_in_child(plan, run.folder / "logs" / f"{stage}.log", on_live, stop_signal)
    return result.model_copy(update={"warnings": warnings + result.warnings})


def _record(run: Run, stage: str, **fields: object) -> StageRecord:
    with run.editing() as record:
        record.stages[stage] = StageRecord.model_validate({"key": record.stages[stage].key, **fields})
    return record.stages[stage]


def run_standalone(
    home: Home,
    config: Config,
    stage: str,
    on_live: OnLive | None = None,
    prepared: Sequence[Path] = (),
    around: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> StageResult | None:
    """With `prepared`, a run's prepare folder and any label folder, the source is not looked at. The leading rank
    works inside `around(key)`; the others get None.
    """
    adopt_slurm_ranks()
    node = node_of(config, stage)
    if node.skipped:
        raise ConfigError(f"There is no {stage} stage with this config: {node.skipped}.")
    earlier = {
        read_manifest(folder).stage if (folder / MANIFEST).exists() else "prepare": folder for folder in prepared
    }
    for name in ancestors(config, stage):
        earlier[name] = earlier.get(name) or plan_stage(home, config, name, earlier).folder
        if not reuse(earlier[name]):
            words = name.replace(".", " CONFIG --target ", 1) if "." in name else f"{name} CONFIG"
            raise ConfigError(f"{stage} needs a whole {name} stage in {home.path}. First: txnflow stage {words}")
    plan = plan_stage(home, config, stage, earlier)
    try:
        with around(plan.key) if leads() else nullcontext():
            if plan.workers > 1 and launched_workers() == 1:
                log = home.path / "logs" / f"{stage}-{os.getpid()}.log"
                return run_in_child(plan, log, on_live or (lambda live: None), lambda: None)
            return execute(plan, on_live)
    except Exception as error:
        explained = explain(error, stage, plan.folder)
        if explained and explained is not error:
            raise explained from error
        raise
