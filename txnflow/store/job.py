"""The interface of a stage: its job, its outcome, its progress reports, and the rank that a launcher gives it."""

import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Literal

from txnflow.config import Config
from txnflow.errors import TxnflowError
from txnflow.store.files import Document
from txnflow.store.graph import target_of
from txnflow.store.manifest import Fingerprint, Parent

OutputStatus = Literal["computed", "resumed", "reused"]
LIVE_STATUS = ".live.json"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SECONDS_BETWEEN_UPDATES = 0.25
RENDEZVOUS_VARIABLE = "TXNFLOW_RENDEZVOUS"
"""Names a file through which workers on one machine find each other, so that no port is opened to the network."""
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_SLURM_VARIABLES = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "WORLD_SIZE": "SLURM_STEP_NUM_TASKS"}


class ProgressReporter:
    """Receives a stage's progress and may ask it to stop. This base class ignores everything, for direct calls."""

    stop_signal: int | None = None

    def progress(self, done: float, total: float, doing: str = "", events: int | None = None) -> None:
        """`events` is the number of events that this process has handled so far, for the throughput."""

    def warn(self, message: str) -> None:
        """Show a message to the user, once."""

    def defer_stops(self) -> None:
        """From now on a signal sets `stop_signal` instead of ending the process: the stage saves first."""


@dataclass(frozen=True)
class Job:
    stage: str
    config: Config
    inputs: Mapping[str, Path]
    """The folders of the earlier stages that it reads. A stage that was skipped is absent."""
    output: Path
    key: str = ""
    parents: list[Parent] = field(default_factory=list)
    reporter: ProgressReporter = field(default_factory=ProgressReporter)

    @property
    def section(self) -> str:
        """`finetune` for `finetune.churn`."""
        return self.stage.partition(".")[0]

    @property
    def target(self) -> str | None:
        return target_of(self.stage)


@dataclass(frozen=True)
class Outcome:
    """What a stage returns, to be recorded in its manifest."""

    status: OutputStatus = "computed"
    step: int | None = None
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    """These concern the result and not this attempt, so they are shown again whenever the stage is reused."""
    sources: dict[str, list[str]] = field(default_factory=dict)
    """The checksums of the source as it was read, which must be those in the key."""
    checksums: dict[str, str] = field(default_factory=dict)
    """The checksums of output files that the stage's tasks have already computed."""


class LiveStatus(Document):
    done: float = 0
    total: float = 1
    doing: str = "starting"
    events_per_second: float | None = None
    eta_seconds: float | None = None
    warnings: list[str] = []
    written: float = 0.0


def read_live_status(folder: Path) -> LiveStatus | None:
    try:
        return LiveStatus.read(folder / LIVE_STATUS)
    except TxnflowError:
        return None


class LiveReporter(ProgressReporter):
    """Publishes the progress of a stage that has its own process, to a file in `folder` and to `on_live`."""

    def __init__(self, folder: Path | None, on_live: Callable[[LiveStatus], None] | None = None) -> None:
        self.live = LiveStatus()
        self._folder = folder
        self._on_live = on_live
        self._start: tuple[float, float, int] | None = None
        self._publish()

    def progress(self, done: float, total: float, doing: str = "", events: int | None = None) -> None:
        now = time.monotonic()
        if self._start is None or (events is not None and not self._start[2]):  # the rate starts with the first events
            self._start = now, done, events or 0
        if now - self._published_at < _SECONDS_BETWEEN_UPDATES and doing == self.live.doing:
            return
        self.live.done = done
        self.live.total = total
        self.live.doing = doing
        start_time, start_done, start_events = self._start
        if now > start_time and done > start_done:
            self.live.eta_seconds = (total - done) * (now - start_time) / (done - start_done)
            self.live.events_per_second = (events - start_events) / (now - start_time) if events else None
        self._publish()

    def warn(self, message: str) -> None:
        if message not in self.live.warnings:
            self.live.warnings.append(message)
            self._publish()

    def defer_stops(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # Ray Train runs a stage on a thread that receives no signals
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._note_signal)

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        self.stop_signal = self.stop_signal or number

    def _publish(self) -> None:
        self._published_at = time.monotonic()
        self.live.written = time.time()
        if self._folder:
            with suppress(OSError):  # a display is not worth a failed stage
                self.live.write(self._folder / LIVE_STATUS, durable=False)
        if self._on_live:
            self._on_live(self.live.model_copy(deep=True))


def adopt_slurm_ranks() -> None:
    """Under plain `srun`, give Slurm's numbering the names that torchrun uses."""
    if "WORLD_SIZE" not in os.environ and all(name in os.environ for name in _SLURM_VARIABLES.values()):
        os.environ.update({name: os.environ[slurm_name] for name, slurm_name in _SLURM_VARIABLES.items()})


def launched_workers() -> int:
    return int(os.environ.get("WORLD_SIZE") or 1)


def is_lead_worker() -> bool:
    return launched_workers() == 1 or int(os.environ["RANK"]) == 0
