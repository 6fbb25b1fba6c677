"""A run: one config taken through the stages, the record of how far it got, and resuming it."""

import os
import secrets
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import BaseModel

from txnflow.config import Config
from txnflow.config.loading import dump_config, load_stored_config, outdated_stages_of
from txnflow.errors import (
    ConfigError,
    DamagedError,
    FormatError,
    LeaseLostError,
    Stopped,
    TransientError,
    TxnflowError,
    did_you_mean,
)
from txnflow.masking import may_hold_a_secret, without_secrets
from txnflow.store import cache
from txnflow.store.files import Document, Lock, write_text
from txnflow.store.graph import INGEST, METRICS, MODEL, SELECT, graph, node_of
from txnflow.store.home import Home
from txnflow.store.manifest import MANIFEST

RunState = Literal["created", "running", "completed", "failed", "stopped", "crashed"]
StageStatus = Literal["pending", "running", "computed", "resumed", "reused", "skipped", "failed", "stopped"]
HAS_OUTPUT = ("computed", "resumed", "reused")
CONFIG = "config.yaml"
RECORD = "run.json"
_ORIGINAL_CONFIG = "config.original.yaml"
_KILLED = "Its process was killed."
_FETCHES_AT_ONCE = 16
_editing = threading.RLock()
"""Stages that run side by side edit one record."""
_unmasked_uris: dict[str, str] = {}
"""The secret in a tracking URI is never written. This process remembers it here, by the masked URI."""


class StageRecord(BaseModel):
    status: StageStatus = "pending"
    key: str | None = None
    seconds: float = 0.0
    reason: str | None = None
    """Why it failed or was skipped."""
    warnings: list[str] = []


class RunRecord(Document):
    id: str
    name: str
    created: datetime
    state: RunState = "created"
    until: str | None = None
    """The last stage that was asked for, if not all of them."""
    error: str | None = None
    stages: dict[str, StageRecord]
    """A record for each node of the config's graph, by its name."""
    flow_runs: list[str] = []
    """The Prefect flow runs that worked on it, oldest first."""

    @property
    def ran_every_stage(self) -> bool:
        return self.state == "completed" and not self.until

    @property
    def is_search_trial(self) -> bool:
        return any(name.partition(".")[0] == SELECT for name in self.stages)


@dataclass(frozen=True)
class Run:
    PREFIX: ClassVar[str] = ""
    FOLDER: ClassVar[str] = "runs"
    home: Home
    id: str

    @classmethod
    def create(cls, home: Home, config: Config, until: str | None = None) -> Self:
        now = datetime.now(UTC)
        run = cls(home, f"{cls.PREFIX}{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")
        home.create()
        run.folder.mkdir(parents=True)
        write_config(run.folder / CONFIG, config)
        stages = {node.name: StageRecord() for node in graph(config)}
        with run.lock.waiting():
            run.publish(CONFIG)
            RunRecord(id=run.id, name=config.name, created=now, until=until, stages=stages).write(run.folder / RECORD)
            run.publish(RECORD)
        return run

    @classmethod
    def open(cls, home: Home, run_id: str) -> Self:
        run = cls(home, run_id)
        if Path(run_id).name != run_id or not run.exists():
            raise ConfigError(
                f'There is no {cls.__name__.lower()} "{run_id}" in {home}.{cls.suggestion(home, run_id)} '
                "List them with: txnflow status"
            )
        return run

    @classmethod
    def suggestion(cls, home: Home, run_id: str) -> str:
        """Any two ids of one day are similar, so only a typo of a character or two earns a suggestion."""
        return did_you_mean(run_id, (folder.name for folder in home.storage.folders(home.path / cls.FOLDER)), 0.88)

    @classmethod
    def all(cls, home: Home) -> list[Self]:
        """Oldest first. Ids resolve to a second, so the records' times break ties."""

        def age(run: Run) -> tuple[str, float]:
            with suppress(DamagedError, FormatError):
                return run.id[:-5], RunRecord.read(run.folder / RECORD).created.timestamp()
            return run.id[:-5], run.home.storage.usage(run.folder).modified

        runs = [cls(home, folder.name) for folder in home.storage.folders(home.path / cls.FOLDER)]
        with ThreadPoolExecutor(_FETCHES_AT_ONCE) as pool:
            return sorted(compress(runs, pool.map(cls.exists, runs)), key=age)

    @property
    def folder(self) -> Path:
        return self.home.path / self.FOLDER / self.id

    @property
    def lock(self) -> Lock:
        return self.home.storage.lock(self.folder / ".lock")

    @cached_property
    def config(self) -> Config:
        return read_config(self.folder / CONFIG)

    def exists(self) -> bool:
        """Whether the home has the run. Its records can then be read."""
        self.fetch()
        return os.path.isfile(self.folder / RECORD)  # noqa: PTH113 (Path.is_file raises for a long name)

    def fetch(self) -> None:
        """Bring the run's records up to date."""
        self.home.storage.fetch(self.folder, _is_record, guard=self.lock)

    def has_model(self) -> bool:
        return self.home.storage.exists(self.folder / MODEL / MANIFEST)

    def publish(self, *names: str) -> None:
        """Add files of the run's folder to the home, if they exist. Only the holder of the run's lock may."""
        self.home.storage.publish(filter(Path.is_file, (self.folder / name for name in names)), self.lock)

    def record(self) -> RunRecord:
        """The stored record, except that a run whose process died while running reads as crashed."""
        if not (self.folder / RECORD).exists():  # the cache may have dropped it
            self.fetch()
        record = RunRecord.read(self.folder / RECORD)
        if record.state != "running" or self.lock.may_be_held():
            return record
        self.fetch()  # it may have ended just now
        record = RunRecord.read(self.folder / RECORD)
        if record.state == "running" and not self.lock.may_be_held():
            record.state = "crashed"
            record.error = _KILLED
            _fail_running_stages(record)
        return record

    @contextmanager
    def editing(self) -> Iterator[RunRecord]:
        """Change the record. Only the holder of the run's lock may."""
        with _editing:
            record = RunRecord.read(self.folder / RECORD)
            yield record
            record.write(self.folder / RECORD)
            try:
                self.publish(RECORD)
            except LeaseLostError:
                self.home.storage.fetch(self.folder, _is_record)  # the trackers must not mirror what we wrote
                raise

    def stage_folder(self, stage: str) -> Path | None:
        """Where the run's output of a stage is or will be, once its key is known."""
        key = self.record().stages.get(stage, StageRecord()).key
        return self.home.stage_folder(stage, key) if key else None

    def outputs(self) -> dict[str, Path]:
        """The folder of each stage that is done."""
        keys = {name: stage.key for name, stage in self.record().stages.items() if stage.status in HAS_OUTPUT}
        return {name: self.home.stage_folder(name, key) for name, key in keys.items() if key}

    def is_evaluated(self) -> bool:
        """Whether every task has its model. From then on the run keeps its stages, even in a later release."""
        stages = self.record().stages
        statuses = [stage.status for name, stage in stages.items() if name.partition(".")[0] == "evaluate"]
        return bool(statuses) and all(status in HAS_OUTPUT for status in statuses)

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = self.home.storage.lock(self.lock.path, self.config.runtime.lease)
        cache.use(self.folder)
        for _ in range(20):  # a process that only asks whether the lock is held has it for a moment
            is_taken = lock.acquire()
            if is_taken or lock.may_be_held():
                break
            time.sleep(0.05)
        if not is_taken:
            raise self.busy_error()
        try:
            self.home.storage.fetch(self.folder, _is_record)
            yield
        finally:
            lock.release()

    def busy_error(self) -> TxnflowError:
        return TxnflowError(f"Run {self.id} is running in another process. Wait for it, or stop that one.")

    @contextmanager
    def working(self) -> Iterator[None]:
        """Lock the run, and record how the work on it ends."""
        with self.locked():
            self.migrate()
            self._set_state("running")
            try:
                yield
            except Stopped as stop:
                self._set_state("stopped", str(stop))
                raise
            except Exception as error:
                self._set_state("failed", without_secrets(str(error)) or type(error).__name__)
                raise
            except BaseException:
                self._set_state("stopped", "Stopped by a signal.")
                raise
            self._set_state("completed")

    def migrate(self) -> bool:
        """If the run began with settings that are gone, forget the stages that used them. Call it under the lock."""
        path = self.folder / CONFIG
        outdated = outdated_stages_of(path)
        if not outdated or self.is_evaluated():
            return False
        shutil.copyfile(path, self.folder / _ORIGINAL_CONFIG)
        with self.editing() as record:
            for node in graph(self.config):
                if node.stage.name in outdated and not node.skipped:
                    record.stages[node.name] = StageRecord(warnings=[outdated[node.stage.name]])
                elif INGEST in node.after and "prepare" in outdated:
                    record.stages[node.name] = StageRecord()
        self.store_config(self.config)
        return True

    def store_config(self, config: Config) -> None:
        write_config(self.folder / CONFIG, config)
        self.publish(CONFIG, _ORIGINAL_CONFIG)

    def _set_state(self, state: RunState, error: str | None = None) -> None:
        try:
            with self.editing() as record:
                record.state = state
                record.error = error
                _fail_running_stages(record)
        except (OSError, TransientError):
            if error is None:  # else a full disk or a lost bucket would hide the failure that it caused
                raise


def _is_record(name: str) -> bool:
    """Whether a file of a run's folder is one of the small ones, which are always fetched."""
    return name.endswith((".json", ".yaml")) and not name.startswith((f"{MODEL}/", "logs/", "tracking/wandb/"))


def _fail_running_stages(record: RunRecord) -> None:
    """For a record that nobody is working on."""
    for stage in record.stages.values():
        if stage.status == "running":
            stage.status = "failed"
            stage.reason = _KILLED


def write_config(path: Path, config: Config) -> None:
    """Store a config, with `***` for the secret in its tracking URI."""
    uri = config.tracking.uri
    if uri and may_hold_a_secret(uri):
        _unmasked_uris[without_secrets(uri)] = uri
        config = config.tracking_at(without_secrets(uri))
    write_text(path, dump_config(config))


def read_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """A stored config with its secret back, if this process has seen it or MLFLOW_TRACKING_URI holds it."""
    config = load_stored_config(path, overrides)
    masked_uri = config.tracking.uri or ""
    uri = _unmasked_uris.get(masked_uri, os.environ.get("MLFLOW_TRACKING_URI", ""))
    return config.tracking_at(uri) if uri and without_secrets(uri) == masked_uri else config


def newest_unfinished(home: Home) -> Run | None:
    """Runs that another process is working on do not count. Nor do a search's trials, which it may have pruned."""
    for run in reversed(Run.all(home)):
        try:
            record = run.record()
        except (DamagedError, FormatError):
            continue
        if not record.ran_every_stage and not record.is_search_trial and not run.lock.is_held():
            return run
    return None


def is_finished(run: Run) -> bool:
    """Whether every stage is done, and its output is still intact."""
    if not run.record().ran_every_stage:
        return False
    outputs = run.outputs()
    try:
        for folder in outputs.values():
            run.home.storage.verify(folder)
    except DamagedError:
        return False
    published = [node_of(run.config, stage).publishes for stage in outputs]
    if run.config.tasks:
        published += [METRICS, f"{MODEL}/{MANIFEST}"]
    return all(run.home.storage.exists(run.folder / name) for name in published if name)


def reopen(run: Run, overrides: Sequence[str] = ()) -> Run:
    """The run, ready to go on: with the overrides, and past an `--until` that it has reached."""
    for override in overrides:
        if not override.strip().startswith(("runtime.", "tracking.")):
            raise ConfigError(
                f"--set {override.partition('=')[0]}: a run keeps its config, so only runtime.* and "
                "tracking.* can change. For other settings start a new run, which reuses the stages that "
                "they do not affect."
            )
    return reopen_with(run, load_stored_config(run.folder / CONFIG, overrides))


def reopen_with(run: Run, config: Config) -> Run:
    """`config` may differ from the run's only in settings that affect no result."""
    with run.locked():
        if config != run.config:
            if not run.record().ran_every_stage:
                run.migrate()  # afterwards, the stored config would no longer show the removed settings
            run.store_config(config)
        with run.editing() as record:
            if record.state == "completed" and record.until:
                record.state = "created"
                record.until = None
    return Run(run.home, run.id)
