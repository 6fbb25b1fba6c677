"""Taking a run through a stage (skip it, reuse it, or run it in a child), or running one stage by itself."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from txnflow.config import Config
from txnflow.errors import ConfigError, Stopped, TxnflowError
from txnflow.ops.tracking.run_summary import record_summary
from txnflow.pipeline.child import StopSignal, as_txnflow_error, run_in_child
from txnflow.pipeline.plan import ProgressCallback, StagePlan, StageResult, execute, plan_stage, stored_result
from txnflow.pipeline.run_outputs import publish
from txnflow.store.graph import INGEST, Node, ancestors, graph, node_of, stages_up_to
from txnflow.store.home import Home
from txnflow.store.job import adopt_slurm_ranks, is_lead_worker, launched_workers
from txnflow.store.manifest import MANIFEST, read_manifest
from txnflow.store.runs import Run, StageRecord


def run_stages(run: Run, on_live: ProgressCallback | None = None) -> None:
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
    run: Run, node: Node, on_live: ProgressCallback | None = None, stop_signal: StopSignal | None = None
) -> StageRecord:
    """One attempt at a stage, inside `run.working()`."""
    started, stage = time.monotonic(), node.name
    if node not in _to_run(run):
        reason = node.skipped or f"the run was asked to end after {run.record().until}"
        return _record(run, stage, status="skipped", reason=reason)
    if stage == INGEST and _can_do_without_ingest(run):
        return _record(run, stage, status="skipped", reason="the stages that read the table are complete")
    try:
        result = _obtain(run, node, on_live or (lambda live: None), stop_signal or (lambda: None))
        publish(run, node, result.path, _to_run(run))
    except BaseException as error:
        explained = as_txnflow_error(error, stage, run.home.path) if isinstance(error, Exception) else None
        stopped = isinstance(error, Stopped) or not isinstance(error, Exception)
        with suppress(OSError):  # a full disk must not hide itself
            _record(run, stage, status="stopped" if stopped else "failed", reason=str(explained or error) or None)
        if explained and explained is not error:
            raise explained from error
        raise
    seconds = round(time.monotonic() - started, 3)
    return _record(run, stage, status=result.status, key=result.key, seconds=seconds, warnings=result.warnings)


def _to_run(run: Run) -> list[Node]:
    wanted = stages_up_to(run.record().until)
    return [node for node in graph(run.config) if node.stage.name in wanted and not node.skipped]


def _can_do_without_ingest(run: Run) -> bool:
    """Whether its shards are gone, or the run began in a release without them, and no stage has yet to read them."""
    shards = run.stage_folder(INGEST)
    if shards and (shards / MANIFEST).exists():
        return False
    folders = [run.stage_folder(node.name) for node in _to_run(run) if INGEST in node.after]
    return bool(folders) and all(folder and stored_result(folder) for folder in folders)


def _obtain(run: Run, node: Node, on_live: ProgressCallback, stop_signal: StopSignal) -> StageResult:
    if number := stop_signal():
        raise Stopped(number)
    # A run keeps the data that it read, whatever has become of the source or of a pinned backbone since.
    stage = node.name
    kept = run.stage_folder(stage) if stage == INGEST or INGEST in node.after else None
    if kept and (result := stored_result(kept)):
        return result
    plan = plan_stage(run.home, run.config, stage, run.outputs())
    before = run.record().stages.get(stage, StageRecord())
    warnings = before.warnings if before.status == "pending" else []  # those of `Run.migrate`
    _record(run, stage, status="running", key=plan.key)
    if kept and kept != plan.folder:
        changed = "the source" if stage == INGEST else "its input"
        warnings.append(f"The run's {stage} stage was incomplete and {changed} has changed, so it starts afresh.")
    result = stored_result(plan.folder) or run_in_child(
        plan, run.folder / "logs" / f"{stage}.log", on_live, stop_signal
    )
    return result.model_copy(update={"warnings": warnings + result.warnings})


def _record(run: Run, stage: str, **fields: object) -> StageRecord:
    with run.editing() as record:
        # A run of an earlier release may lack some of today's stages.
        record.stages = {node.name: StageRecord() for node in graph(run.config)} | record.stages
        record.stages[stage] = StageRecord.model_validate({"key": record.stages[stage].key, **fields})
    return record.stages[stage]


def run_standalone(
    home: Home,
    config: Config,
    stage: str,
    on_live: ProgressCallback | None = None,
    prepared: Sequence[Path] = (),
    around: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> StageResult | None:
    """With `prepared`, a run's prepare folder and any label folder, the source is not looked at. The leading rank
    works inside `around(key)`; the others get None. A stage that does not train first runs ingest if it has to.
    """
    adopt_slurm_ranks()
    node = node_of(config, stage)
    if node.skipped:
        raise ConfigError(f"There is no {stage} stage with this config: {node.skipped}.")
    if not node.stage.trains and not is_lead_worker():
        return None
    earlier = {
        read_manifest(folder).stage if (folder / MANIFEST).exists() else "prepare": folder for folder in prepared
    }
    given = set(earlier)
    for name in ancestors(config, stage, given):
        if name not in given:
            plan = plan_stage(home, config, name, earlier)
            earlier[name] = plan.folder
            if name == INGEST and not node.stage.trains:
                with _explaining(plan):
                    execute(plan, on_live)
                continue
        # A stage that trains reads no shard, so the manifest is all that it needs of ingest.
        is_usable = (earlier[name] / MANIFEST).exists() if name == INGEST else stored_result(earlier[name])
        if not is_usable:
            missing = "prepare" if name == INGEST else name
            words = missing.replace(".", " CONFIG --target ", 1) if "." in missing else f"{missing} CONFIG"
            raise ConfigError(f"{stage} needs a whole {missing} stage in {home.path}. First: txnflow stage {words}")
    plan = plan_stage(home, config, stage, earlier)
    with _explaining(plan), around(plan.key) if is_lead_worker() else nullcontext():
        if plan.workers > 1 and launched_workers() == 1:
            log = home.path / "logs" / f"{stage}-{os.getpid()}.log"
            return run_in_child(plan, log, on_live or (lambda live: None), lambda: None)
        return execute(plan, on_live)


@contextmanager
def _explaining(plan: StagePlan) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        explained = as_txnflow_error(error, plan.stage, plan.folder)
        if explained and explained is not error:
            raise explained from error
        raise
