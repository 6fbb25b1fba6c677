"""Computing a stage's cache key from its version, settings and input files, and running it in this process."""

import pkgutil
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from txnflow.config import Config
from txnflow.data.sources.local_copies import FOLDER, Copies, copying, copying_into
from txnflow.data.sources.snapshots import LocalCopy
from txnflow.data.sources.source import checksums_of, sources_read
from txnflow.errors import (
    DamagedError,
    DamagedInputError,
    DataError,
    DivergedError,
    LeaseLostError,
    LocalFaultError,
    Stopped,
)
from txnflow.store import cache
from txnflow.store.files import Document, Lock, digest
from txnflow.store.graph import CHECKPOINTS, DUMP, INGEST, PINNED, TASK_OUTPUTS, Node, Stage, node_of
from txnflow.store.home import Home
from txnflow.store.job import (
    LIVE_STATUS,
    Job,
    LiveReporter,
    LiveStatus,
    Outcome,
    OutputStatus,
    is_lead_worker,
    launched_workers,
    read_live_status,
)
from txnflow.store.manifest import MANIFEST, Manifest, Parent, files_under, read_manifest, seal
from txnflow.store.storage import EVERY_FILE
from txnflow.store.task_cache import TASK_CACHE

ProgressCallback = Callable[[LiveStatus], None]
_POLL_SECONDS = 0.2


class StagePlan(BaseModel):
    """Everything that a process needs to run one stage."""

    stage: str
    key: str
    config: Config
    folder: Path
    home: Home
    inputs: dict[str, Path]
    parents: list[Parent]
    sources: dict[str, list[str]] = {}
    """The checksums of the source from which the key was made."""
    copies: dict[str, LocalCopy] = {}
    """The local copies of remote sources that those checksums were computed from, by address."""

    @property
    def node(self) -> Node:
        return node_of(self.config, self.stage)

    @property
    def definition(self) -> Stage:
        return self.node.stage

    @property
    def workers(self) -> int:
        return self.config.runtime.workers if self.definition.trains else 1


def plan_stage(home: Home, config: Config, name: str, upstream: Mapping[str, Path]) -> StagePlan:
    """`upstream` has the output folders of the nodes before this one."""
    node = node_of(config, name)
    stage = node.stage
    # The report of a run that an earlier release evaluated has no baseline stage to list.
    inputs = {role: upstream[producer] for role, producer in node.after.items() if producer in upstream}
    read: dict[str, Any] = {}
    with copying_into(home.path) as copies:
        if name == INGEST:
            identities = {role: source.identity() for role, source in sources_read(config).items()}
            read["sources"] = checksums_of(identities)
            read["partitions"] = [folders for identity in identities.values() for folders in identity.partitions]
        if name == "prepare" and config.pretrain.pinned:
            from txnflow.ops.tracking.model_references import locate_backbone  # may import MLflow

            inputs[PINNED] = locate_backbone(home, config.pretrain.pinned, config.tracking)
    parents = []
    for role, folder in inputs.items():
        if role != PINNED:
            fetch_stage(home, folder, ())
        manifest = read_manifest(folder)
        parents.append(Parent(stage=manifest.stage, key=manifest.key, step=manifest.step))
        prefixes = node.hashed_files(role)
        read[role] = {file: checksum for file, checksum in manifest.files.items() if file.startswith(prefixes)}
    if stage.cites_parents:
        # Nothing names ingest's key, which changes whenever any stage needs another column.
        read["parents"] = [parent.key for parent in parents if parent.stage != INGEST]

    settings = stage.settings(config, node.target)
    key = digest({"stage": stage.name, "version": stage.version, "settings": settings, "read": read})[:20]
    return StagePlan(
        stage=name,
        key=key,
        config=config.without_secrets(),  # a plan is written to the disk
        folder=home.stage_folder(name, key),
        home=home,
        inputs=inputs,
        parents=parents,
        sources=read.get("sources", {}),
        copies=copies.taken,
    )


class StageResult(Document):
    status: OutputStatus
    key: str
    path: Path
    warnings: list[str] = []


def stored_result(home: Home, folder: Path, warn: Callable[[str], None] = lambda message: None) -> StageResult | None:
    """The result in a folder, if the home has it complete and its checksums match."""
    if not home.storage.exists(folder / MANIFEST):
        return None
    try:
        manifest = home.storage.verify(folder)
    except DamagedError as damage:
        warn(f"{damage} The stage is built again.")
        return None
    return StageResult(status="reused", key=manifest.key, path=folder, warnings=manifest.warnings)


def fetch_stage(home: Home, folder: Path, large_files: Iterable[str] = EVERY_FILE) -> None:
    """Fetch a finished stage that a run needs. If it is damaged, it is marked as incomplete, to be built again."""
    with suppress(DamagedError):
        return home.storage.fetch_sealed(folder, large_files)
    with home.lock_beside(folder).waiting() as lock:
        try:
            home.storage.fetch_sealed(folder, large_files)  # another worker may just have built it again
        except DamagedError as damage:
            home.storage.delete(folder / MANIFEST, lock)
            raise DamagedInputError(f"{damage} Run or resume again, and that stage is built again.") from None


def fetch_inputs(plan: StagePlan) -> None:
    for role, folder in plan.inputs.items():
        if role != PINNED:  # it was fetched when it was located
            fetch_stage(plan.home, folder, plan.node.opened_files(role))


def execute(plan: StagePlan, on_live: ProgressCallback | None = None) -> StageResult | None:
    """Under a launcher every rank calls this. All but rank 0 get None."""
    is_distributed = plan.definition.trains and launched_workers() > 1
    is_lead = is_lead_worker()
    if not is_distributed and not is_lead:
        return None
    plan.home.storage.expect_outages()
    with cache.using(), ExitStack() as stack:
        cache.use(plan.folder)
        fetch_inputs(plan)
        broadcast: Callable[[bool], bool] = bool
        if is_distributed:
            from txnflow.training.engine.devices import process_group, setup_torch

            broadcast = stack.enter_context(process_group(setup_torch(plan.config.runtime))).broadcast
        lock = plan.home.lock_beside(plan.folder, plan.config.runtime.lease)
        stack.callback(lock.release)
        # Ranks wait in step with each other, so that a long wait is not taken for a dead rank.
        while not broadcast(is_lead and lock.acquire()):
            if on_live and is_lead:
                on_live(read_live_status(plan.folder) or LiveStatus(doing="waiting for another run"))
            time.sleep(_POLL_SECONDS)

        warnings: list[str] = []
        result = stored_result(plan.home, plan.folder, warnings.append) if is_lead else None
        if broadcast(result is not None):
            return result
        if not is_lead:
            _run(plan, LiveReporter(None))
            return None
        try:
            return _compute_and_publish(plan, lock, on_live, warnings)
        except LeaseLostError as error:  # the next attempt waits for the other worker, and reuses its result
            raise LocalFaultError(str(error)) from None


def _compute_and_publish(
    plan: StagePlan, lock: Lock, on_live: ProgressCallback | None, warnings: list[str]
) -> StageResult:
    def report(live: LiveStatus) -> None:
        lock.raise_if_lost()
        if on_live:
            on_live(live)

    storage = plan.home.storage
    if storage.exists(plan.folder / MANIFEST):  # it is damaged
        storage.delete(plan.folder / MANIFEST, lock)
    _clear(plan)
    reporter = LiveReporter(plan.folder, report)
    for warning in warnings:
        reporter.warn(warning)
    with _keeping_checkpoints(plan, lock, reporter):
        outcome = _run(plan, reporter)
    result = _seal(plan, outcome, reporter.live.warnings)
    storage.publish_sealed(plan.folder, lock)
    return result


@contextmanager
def _keeping_checkpoints(plan: StagePlan, lock: Lock, reporter: LiveReporter) -> Iterator[None]:
    if not plan.definition.trains:
        yield
        return
    storage = plan.home.storage
    try:
        with storage.mirroring_checkpoints(plan.folder, lock, plan.config.runtime.keep_checkpoints, reporter.warn):
            yield
    except DivergedError:
        storage.publish(plan.folder.glob(f"**/{DUMP}/*"), lock)
        raise


def _clear(plan: StagePlan) -> None:
    """Delete what an earlier attempt left, except a training stage's files and the results of finished tasks."""
    (plan.folder / MANIFEST).unlink(missing_ok=True)
    plan.folder.mkdir(parents=True, exist_ok=True)
    if plan.definition.trains:
        return
    for path in set(plan.folder.iterdir()) - {plan.folder / TASK_OUTPUTS, plan.folder / TASK_CACHE}:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def _run(plan: StagePlan, reporter: LiveReporter) -> Outcome:
    run = pkgutil.resolve_name(plan.definition.run)
    try:
        with copying(Copies(plan.home.path / FOLDER, dict(plan.copies))):
            return run(Job(plan.stage, plan.config, plan.inputs, plan.folder, plan.key, plan.parents, reporter))
    except RuntimeError:
        if reporter.stop_signal:  # the same signal ended another rank before it could agree to stop
            raise Stopped(reporter.stop_signal) from None
        raise


def _seal(plan: StagePlan, outcome: Outcome, warnings: list[str]) -> StageResult:
    if outcome.sources != plan.sources:
        raise DataError(f"{plan.config.data.path} changed while it was read. Run again once it is completely written.")
    manifest = Manifest(
        stage=plan.stage,
        key=plan.key,
        step=outcome.step,
        parents=plan.parents,
        fingerprints=outcome.fingerprints,
        warnings=outcome.warnings,
    )
    files = [name for name in files_under(plan.folder) if not name.startswith(f"{CHECKPOINTS}/")]
    seal(plan.folder, manifest, files, outcome.checksums)
    (plan.folder / LIVE_STATUS).unlink(missing_ok=True)
    warnings = list(dict.fromkeys([*warnings, *outcome.warnings]))
    return StageResult(status=outcome.status, key=plan.key, path=plan.folder, warnings=warnings)
