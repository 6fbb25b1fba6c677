"""What a home remembers between the retraining ticks of one name. A tick is one scheduled check."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from txnflow.config import Config
from txnflow.config.added_fields import stable_dump
from txnflow.errors import ConfigError, DamagedError
from txnflow.ops.tracking.model_references import locate_backbone
from txnflow.pipeline.plan import plan_stage
from txnflow.store.files import Document, Lock, digest
from txnflow.store.graph import INGEST, PINNED, graph
from txnflow.store.home import Home
from txnflow.store.manifest import read_manifest
from txnflow.store.runs import Run
from txnflow.store.storage import DEFAULT_LEASE

_FOLDER = "retraining"


class LastTick(Document):
    run: str | None = None
    inputs: str | None = None
    """A hash of the data and settings of that run, set once it has been trained and judged."""
    pinned: str | None = None
    """The `pretrain.from` that the next tick will need."""


@dataclass(frozen=True)
class Retraining:
    home: Home
    name: str
    lease: timedelta = DEFAULT_LEASE

    @property
    def tick_lock(self) -> Lock:
        return self.home.storage.lock(self._path.with_suffix(".tick.lock"), self.lease)

    @property
    def schedule_lock(self) -> Lock:
        return self.home.storage.lock(self._path.with_suffix(".schedule.lock"), self.lease)

    @property
    def _path(self) -> Path:
        return self.home.path / _FOLDER / f"{digest(self.name)[:16]}.json"

    def last(self) -> LastTick:
        self.home.storage.fetch_file(self._path)
        try:
            return LastTick.read(self._path)
        except DamagedError:
            return LastTick()

    @contextmanager
    def editing(self) -> Iterator[LastTick]:
        """For the holder of `tick_lock`."""
        last = self.last()
        yield last
        last.write(self._path)
        self.home.storage.publish([self._path], self.tick_lock)

    def remember_pin(self, pinned: str | None) -> None:
        """So that cleaning spares it before the first tick. A tick in progress has already recorded its pin."""
        lock = self.tick_lock
        if lock.acquire():
            try:
                with self.editing() as last:
                    last.pinned = pinned
            finally:
                lock.release()

    def interrupted(self) -> Run | None:
        """The run of a tick that was stopped or killed. After a failure, the next tick starts afresh."""
        last = self.last()
        if last.run and not last.inputs:
            with suppress(ConfigError, DamagedError):
                run = Run.open(self.home, last.run)
                return None if run.record().state == "failed" else run
        return None


def last_ticks(home: Home) -> list[LastTick]:
    """Those of every name."""
    home.storage.fetch(home.path / _FOLDER, lambda name: name.endswith(".json"))
    ticks = []
    for path in (home.path / _FOLDER).glob("*.json"):
        with suppress(DamagedError):
            ticks.append(LastTick.read(path))
    return ticks


def shaping_settings(config: Config) -> dict[str, object]:
    """The settings whose change is a reason to train, or to judge, again."""
    return {
        name: value
        for name, value in stable_dump(config).items()
        if name not in ("runtime", "tracking", "study", "tune")
    }


def check_rolling_split(config: Config) -> None:
    """Refuse a config whose periods have fixed dates."""
    dates = {f"split.{name}": getattr(config.split, name) for name in ("validation_start", "test_start", "test_end")}
    dates["data.as_of"] = config.data.as_of
    fixed = [setting for setting, date in dates.items() if date is not None]
    if fixed:
        raise ConfigError(
            f"Retraining rolls the split forward as events arrive, but this config fixes {', '.join(fixed)}. "
            "Remove the dates and give lengths instead, such as split: {validation: 14d, test: 7d}."
        )


def current_inputs_digest(home: Home, config: Config) -> str:
    """A hash of all that a new run would depend on: the sources, any pinned backbone and the settings."""
    pinned = config.pretrain.pinned
    backbone = locate_backbone(home, pinned, config.tracking) if pinned else None
    return _inputs_digest(config, plan_stage(home, config, INGEST, {}).key, backbone)


def run_inputs_digest(run: Run) -> str:
    """The same for what a finished run read."""
    backbone = run.outputs()["prepare"] / PINNED if run.config.pretrain.pinned else None
    return _inputs_digest(run.config, run.record().stages[INGEST].key, backbone)


def _inputs_digest(config: Config, ingest_key: str | None, backbone: Path | None) -> str:
    """A stage that the config does not have is no part of it."""
    versions = {node.name: node.stage.version for node in graph(config)}
    backbone_key = read_manifest(backbone).key if backbone else None
    return digest([ingest_key, backbone_key, shaping_settings(config), versions])
