"""Taking a run through a stage (skip it, reuse it, or run it in a child), or running one stage by itself."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from txnflow.config import Config
from txnflow.errors import ConfigError, LocalFaultError, Stopped, TransientError, TxnflowError
from txnflow.ops.tracking.run_summary import record_summary
from txnflow.pipeline.child import StopSignal, as_txnflow_error, preload, run_in_child
from txnflow.pipeline.plan import (
    ProgressCallback,
    StagePlan,
    StageResult,
    execute,
    fetch_stage,
    plan_stage,
    stored_result,
)
from txnflow.pipeline.run_outputs import publish_model, publish_result
from txnflow.pipeline.scheduler import run_graph
from txnflow.store import cache
from txnflow.store.graph import BASELINE, INGEST, SELECT, Node, ancestors, graph, node_name, node_of, stages_up_to
from txnflow.store.home import Home
from txnflow.store.job import adopt_slurm_ranks, is_lead_worker, launched_workers
from txnflow.store.manifest import MANIFEST, read_manifest
from txnflow.store.runs import Run, StageRecord

Launcher = Callable[[StagePlan, Path, ProgressCallback, StopSignal], StageResult]
"""It runs a planned stage somewhere, and waits for it. The path is for its log."""


def _ignore(*_: object) -> None:
    """The default callback."""


def run_stages(run: Run, on_live: ProgressCallback = _ignore) -> None:
    """Run every stage, with retries and without Prefect."""

    def run_node(node: Node, stop_signal: StopSignal) -> None:
        for retries_left in reversed(range(run.config.runtime.retries + 1)):
            try:
                ensure_stage(run, node, on_live, stop_signal)
                return
            except TxnflowError as error:
                if not (error.retryable and retries_left):
                    raise

    with cache.using():
        try:
            with run.working():
                run_graph(run, run_node)
        finally:
            record_summary(run)


def ensure_stage(
    run: Run,
    node: Node,
    on_live: ProgressCallback = _ignore,
    stop_signal: StopSignal = _ignore,
    launch: Launcher = run_in_child,
) -> StageRecord:
    """Make one attempt at a stage. Call it inside `run.working()`."""
    started = time.monotonic()
    stage = node.name
    try:
        with _explaining(run.home, stage, run.home.path):
            if stage == "report":  # it comes after all others
                publish_model(run)
            if reason := _reason_to_skip(run, node):
                return _record(run, stage, status="skipped", reason=reason)
            result = _reuse_or_run(run, node, on_live, stop_signal, launch)
            publish_result(run, node, result.path)
    except BaseException as error:
        stopped = isinstance(error, Stopped) or not isinstance(error, Exception)
        with suppress(OSError, TransientError):  # a full disk or a lost bucket must not replace the first error
            _record(run, stage, status="stopped" if stopped else "failed", reason=str(error) or None)
            run.publish(_log_of(stage))
        raise
    seconds = round(time.monotonic() - started, 3)
    run.publish(_log_of(stage))
    return _record(run, stage, status=result.status, key=result.key, seconds=seconds, warnings=result.warnings)


def _log_of(stage: str) -> str:
    return f"logs/{stage}.log"


def _reason_to_skip(run: Run, node: Node) -> str | None:
    if node not in _nodes_to_run(run):
        return node.skipped or f"the run was asked to end after {run.record().until}"
    if node.name == INGEST and _can_do_without_ingest(run):
        return "the stages that read the table are complete"
    if node.stage.name == BASELINE and _can_do_without_baseline(run, node):
        return "the run's evaluate stage already has its trees"
    return None


def _nodes_to_run(run: Run) -> list[Node]:
    stages = stages_up_to(run.record().until)
    return [node for node in graph(run.config) if node.stage.name in (*stages, SELECT) and not node.skipped]


def preload_stages(run: Run, first: Node) -> None:
    """When a stage has to be computed, most of those after it have too."""
    nodes = _nodes_to_run(run)
    if local := [node for node in nodes[nodes.index(first) :] if not run.config.runtime.work_pool_of(node.name)]:
        preload(local)


def _can_do_without_ingest(run: Run) -> bool:
    """Whether the run has no shards (they were cleaned, or it is from format 2), and no stage still needs them."""
    shards = run.stage_folder(INGEST)
    if shards and run.home.storage.exists(shards / MANIFEST):
        return False
    folders = [run.stage_folder(node.name) for node in _nodes_to_run(run) if INGEST in node.after]
    return bool(folders) and all(folder and stored_result(run.home, folder) for folder in folders)


def _can_do_without_baseline(run: Run, node: Node) -> bool:
    """Whether the run has its models from a release in which evaluate fitted the trees."""
    if not run.is_evaluated() or run.stage_folder(node.name):
        return False
    return bool(stored_result(run.home, run.outputs()[node_name("evaluate", node.target)]))


def _reuse_or_run(
    run: Run, node: Node, on_live: ProgressCallback, stop_signal: StopSignal, launch: Launcher
) -> StageResult:
    if signal_number := stop_signal():
        raise Stopped(signal_number)
    # A run keeps the data that it read, whatever has become of the source or of a pinned backbone since,
    # and it never replaces a model that it has finished.
    stage = node.name
    is_kept = stage == INGEST or INGEST in node.after or (run.is_evaluated() and stage in run.outputs())
    previous_folder = run.stage_folder(stage) if is_kept else None
    if previous_folder and (result := stored_result(run.home, previous_folder)):
        return result
    plan = plan_stage(run.home, run.config, stage, run.outputs())
    previous = run.record().stages.get(stage, StageRecord())
    warnings = previous.warnings if previous.status == "pending" else []  # those of `Run.migrate`
    _record(run, stage, status="running", key=plan.key)
    if previous_folder and previous_folder != plan.folder:
        changed = "the source" if stage == INGEST else "its input"
        warnings.append(f"The run's {stage} stage was incomplete and {changed} has changed, so it starts afresh.")
    elif previous.key not in (None, plan.key) and not warnings:
        warnings.append(
            f"The {stage} stage or one before it has changed since this run began, as after an upgrade of txnflow, so "
            "it starts afresh. Its earlier files are kept until txnflow clean."
        )
    result = stored_result(run.home, plan.folder)
    if result is None:
        preload_stages(run, node)
        result = launch(plan, run.folder / _log_of(stage), on_live, stop_signal)
        fetch_stage(run.home, plan.folder, ())  # another machine may have computed it
    return result.model_copy(update={"warnings": warnings + result.warnings})


def _record(run: Run, stage: str, **fields: object) -> StageRecord:
    with run.editing() as record:
        # A run that an earlier release started may lack some stages.
        record.stages = {node.name: StageRecord() for node in graph(run.config)} | record.stages
        record.stages[stage] = StageRecord.model_validate({"key": record.stages[stage].key, **fields})
    return record.stages[stage]


def run_standalone(
    home: Home,
    config: Config,
    stage: str,
    on_live: ProgressCallback = _ignore,
    prepared: Sequence[Path] = (),
    around: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> StageResult | None:
    """Run one stage outside any run. Rank 0 works inside `around(key)`, and the other ranks get None.

    With `prepared` (a prepare folder and any label folder), the source is not read.
    """
    adopt_slurm_ranks()
    home.create()
    node = node_of(config, stage)
    if node.skipped:
        raise ConfigError(f"There is no {stage} stage with this config: {node.skipped}.")
    if not node.stage.trains and not is_lead_worker():
        return None
    upstream = {read_manifest(path).stage if (path / MANIFEST).exists() else "prepare": path for path in prepared}
    provided = set(upstream)
    for name in ancestors(config, stage, provided):
        if name not in provided:
            plan = plan_stage(home, config, name, upstream)
            upstream[name] = plan.folder
            is_run_on_demand = name == node.after.get(BASELINE) or (name == INGEST and not node.stage.trains)
            if is_run_on_demand:
                with _explaining(home, name, plan.folder):
                    execute(plan, on_live)
                continue
        # A stage that trains reads no shard, so the manifest is all that it needs of ingest.
        folder = upstream[name]
        is_usable = home.storage.exists(folder / MANIFEST) if name == INGEST else stored_result(home, folder)
        if not is_usable:
            missing = "prepare" if name == INGEST else name
            words = missing.replace(".", " CONFIG --target ", 1) if "." in missing else f"{missing} CONFIG"
            raise ConfigError(f"{stage} needs a complete {missing} stage in {home}. First: txnflow stage {words}")
    plan = plan_stage(home, config, stage, upstream)
    with _explaining(home, stage, plan.folder), around(plan.key) if is_lead_worker() else nullcontext():
        if plan.workers > 1 and launched_workers() == 1:
            return run_in_child(plan, home.path / "logs" / f"{stage}-{os.getpid()}.log", on_live)
        return execute(plan, on_live)


@contextmanager
def _explaining(home: Home, stage: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        explained = as_txnflow_error(error, stage, folder)
        if explained and not isinstance(explained, Stopped | LocalFaultError):  # a full disk is the cache's
            explained.args = (home.with_addresses(str(explained)),)
        if explained and explained is not error:
            raise explained from error
        raise
