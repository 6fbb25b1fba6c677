"""How a running stage is going, passed from its process to any other through a file in its folder."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType

from txnflow.training.errors import TxnflowError
from txnflow.training.store.files import Document
from txnflow.training.store.job import Watcher

LIVE = ".live.json"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_INTERVAL = 0.25


class Live(Document):
    done: float = 0
    total: float = 1
    doing: str = "starting"
    events_per_second: float | None = None
    eta_seconds: float | None = None
    warnings: list[str] = []
    written: float = 0.0


def read_live(folder: Path) -> Live | None:
    try:
        return Live.read(folder / LIVE)
    except TxnflowError:
        return None


class LiveWatcher(Watcher):
    """The watcher of a stage that has a process to itself. Without a folder it only listens for signals."""

    def __init__(self, folder: Path | None, on_live: Callable[[Live], None] | None = None) -> None:
        self.live = Live()
        self._folder, self._on_live = folder, on_live
        self._first: tuple[float, float, int] | None = None
        self._written = 0.0
        self._publish()

    def progress(self, done: float, total: float, doing: str = "", events: int | None = None) -> None:
        now = time.monotonic()
        if self._first is None or (events is not None and not self._first[2]):  # the rate starts with the first events
            self._first = now, done, events or 0
        since, done_then, events_then = self._first
        if now - self._written < _INTERVAL and doing == self.live.doing:
            return
        live = self.live
        live.done, live.total, live.doing = done, total, doing
        if now > since and done > done_then:
            live.eta_seconds = (total - done) * (now - since) / (done - done_then)
            live.events_per_second = (events - events_then) / (now - since) if events else None
        self._publish()

    def warn(self, message: str) -> None:
        if message not in self.live.warnings:
            self.live.warnings.append(message)
            self._publish()

    def defer_stops(self) -> None:
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._note_signal)

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        self.stop_signal = self.stop_signal or number

    def _publish(self) -> None:
        self._written, self.live.written = time.monotonic(), time.time()
        if self._folder:
            with suppress(OSError):  # a display is not worth a failed stage
                self.live.write(self._folder / LIVE, durable=False)
        if self._on_live:
            self._on_live(self.live.model_copy(deep=True))
