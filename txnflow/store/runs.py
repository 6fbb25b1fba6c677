"""A run: one config taken through the stages, the record of how far it got, and resuming it."""

import os
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import BaseModel

from txnflow.config import Config
from txnflow.config.loading import dump_config, load_stored_config, outdated_stages_of
from txnflow.errors import ConfigError, DamagedError, FormatError, Stopped, TxnflowError, did_you_mean
from txnflow.masking import may_hold_a_secret, without_secrets
from txnflow.store.files import Document, Lock, write_text
from txnflow.store.graph import INGEST, graph, node_of
from txnflow.store.home import Home
from txnflow.store.manifest import verify

RunState = Literal["created", "running", "completed", "failed", "stopped", "crashed"]
StageStatus = Literal["pending", "running", "computed", "resumed", "reused", "skipped", "failed", "stopped"]
HAS_OUTPUT = ("computed", "resumed", "reused")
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


@dataclass(frozen=True)
class Run:
    PREFIX: ClassVar[str] = ""
    home: Home
    id: str

    @classmethod
    def create(cls, home: Home, config: Config, until: str | None = None) -> Self:
        now = datetime.now(UTC)
        run = cls(home, f"{cls.PREFIX}{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")
        run.folder.mkdir(parents=True)
        _write_config(run.folder / "config.yaml", config)
        stages = {node.name: StageRecord() for node in graph(config)}
        RunRecord(id=run.id, name=config.name, created=now, until=until, stages=stages).write(run.folder / "run.json")
        return run

    @classmethod
    def open(cls, home: Home, run_id: str) -> Self:
        run = cls(home, run_id)
        if Path(run_id).name != run_id or not os.path.isfile(run.folder / "run.json"):  # noqa: PTH113 (may not raise)
            raise ConfigError(
                f'There is no {cls.__name__.lower()} "{run_id}" in {home.path}.{cls.suggestion(home, run_id)} '
                "List them with: txnflow status"
            )
        return run

    @classmethod
    def suggestion(cls, home: Home, run_id: str) -> str:
        """Any two ids of one day are similar, so only a typo of a character or two earns a suggestion."""
        records = cls(home, "any").folder.parent.glob("*/run.json")
        return did_you_mean(run_id, (path.parent.name for path in records), 0.88)

    @classmethod
    def all(cls, home: Home) -> list["Run"]:
        """Oldest first. Ids resolve to a second, so the time of the config, written once, breaks ties."""

        def age(folder: Path) -> tuple[str, int]:
            config = folder / "config.yaml"
            return folder.name[:15], config.stat().st_mtime_ns if config.exists() else 0

        folders = (path.parent for path in home.runs.glob("*/run.json"))
        return [cls(home, folder.name) for folder in sorted(folders, key=age)]

    @property
    def folder(self) -> Path:
        return self.home.runs / self.id

    @property
    def lock(self) -> Lock:
        return Lock(self.folder / ".lock")

    @cached_property
    def config(self) -> Config:
        return _with_secret_restored(load_stored_config(self.folder / "config.yaml"))

    def record(self) -> RunRecord:
        """The stored record, except that a run whose process died while running reads as crashed."""
        was_alive = self.lock.is_held()
        record = RunRecord.read(self.folder / "run.json")
        if record.state == "running" and not was_alive and not self.lock.is_held():
            record.state = "crashed"
            record.error = "Its process was killed."
            for stage in record.stages.values():
                if stage.status == "running":
                    stage.status = "failed"
                    stage.reason = record.error
        return record

    @contextmanager
    def editing(self) -> Iterator[RunRecord]:
        """Change the record. Only the process inside `working` may."""
        record = RunRecord.read(self.folder / "run.json")
        yield record
        record.write(self.folder / "run.json")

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
        lock = self.lock
        for _ in range(20):  # a process that only asks whether the lock is held has it for a moment
            if lock.acquire():
                break
            time.sleep(0.05)
        else:
            raise TxnflowError(f"Run {self.id} is running in another process. Wait for it, or stop that one.")
        try:
            yield
        finally:
            lock.release()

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
        path = self.folder / "config.yaml"
        outdated = outdated_stages_of(path)
        if not outdated or self.is_evaluated():
            return False
        shutil.copyfile(path, self.folder / "config.original.yaml")
        with self.editing() as record:
            for node in graph(self.config):
                if node.stage.name in outdated and not node.skipped:
                    record.stages[node.name] = StageRecord(warnings=[outdated[node.stage.name]])
                elif INGEST in node.after and "prepare" in outdated:
                    record.stages[node.name] = StageRecord()
        self.store_config(self.config)
        return True

    def store_config(self, config: Config) -> None:
        path = self.folder / "config.yaml"
        original = path.stat()
        _write_config(path, config)
        os.utime(path, ns=(original.st_atime_ns, original.st_mtime_ns))  # runs are ordered by this time

    def _set_state(self, state: RunState, error: str | None = None) -> None:
        try:
            with self.editing() as record:
                record.state = state
                record.error = error
        except OSError:
            if error is None:  # else a full disk would hide the failure that it caused
                raise


def _write_config(path: Path, config: Config) -> None:
    """Store a config, with `***` for the secret in its tracking URI."""
    uri = config.tracking.uri
    if uri and may_hold_a_secret(uri):
        _unmasked_uris[without_secrets(uri)] = uri
        config = config.tracking_at(without_secrets(uri))
    write_text(path, dump_config(config))


def _with_secret_restored(config: Config) -> Config:
    """A stored config with its secret back, if this process has seen it or MLFLOW_TRACKING_URI holds it."""
    masked_uri = config.tracking.uri or ""
    uri = _unmasked_uris.get(masked_uri, os.environ.get("MLFLOW_TRACKING_URI", ""))
    return config.tracking_at(uri) if uri and without_secrets(uri) == masked_uri else config


def newest_unfinished(home: Home) -> Run | None:
    """Runs that another process is working on do not count."""
    for run in reversed(Run.all(home)):
        try:
            record = run.record()
        except (DamagedError, FormatError):
            continue
        if not record.ran_every_stage and not run.lock.is_held():
            return run
    return None


def is_finished(run: Run) -> bool:
    """Whether every stage is done, and its output is still intact."""
    if not run.record().ran_every_stage:
        return False
    try:
        for stage, folder in run.outputs().items():
            verify(folder)
            if not all((run.folder / name).exists() for name in node_of(run.config, stage).publishes):
                return False
    except DamagedError:
        return False
    return True


def reopen(run: Run, overrides: Sequence[str] = ()) -> Run:
    """The run, ready to go on: with the overrides, and past an `--until` that it has reached."""
    for override in overrides:
        if not override.strip().startswith(("runtime.", "tracking.")):
            raise ConfigError(
                f"--set {override.partition('=')[0]}: a run keeps its config, so only runtime.* and "
                "tracking.* can change. For other settings start a new run, which reuses the stages that "
                "they do not affect."
            )
    return reopen_with(run, load_stored_config(run.folder / "config.yaml", overrides))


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
