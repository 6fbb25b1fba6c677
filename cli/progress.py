"""The progress display, and running a flow under it in such a way that a signal lets the stage save first."""

import logging
import os
import pkgutil
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import Any, Self, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Column
from rich.text import Text

from txnflow.cli import output
from txnflow.cli.exit_handling import handling_signals
from txnflow.errors import Stopped, TxnflowError
from txnflow.flows.connection import ServerUrls, connect
from txnflow.masking import without_secrets
from txnflow.pipeline.fork_server import sharing_imports
from txnflow.store.files import writing
from txnflow.store.home import Home
from txnflow.store.job import LiveStatus
from txnflow.store.runs import Run, StageRecord
from txnflow.tasks.observer import Observer, observing

T = TypeVar("T")
# Without a terminal, a line is printed for each tenth of the work, but within these intervals.
_MIN_LINE_SECONDS = 5
_MAX_LINE_SECONDS = 60
# `timeout` and service managers send one signal twice, to the process and to its group.
_DUPLICATE_SIGNAL_SECONDS = 1
# By then a stage has saved or been killed, and only an unreachable Prefect server can hold the flow up.
_GIVE_UP_SECONDS = 30


class Display(Observer):
    """Shows progress on standard error. Any thread may call it.

    On a terminal, `waiting_for` is shown until the first progress is reported.
    """

    def __init__(self, waiting_for: str | None = None) -> None:
        self._console = Console(stderr=True, highlight=False)
        detail_column = Column(no_wrap=True, overflow="ellipsis", ratio=1)
        self._bars = Progress(
            TextColumn("{task.description:<9}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[detail]}", markup=False, table_column=detail_column),
            console=self._console,
            transient=True,
            expand=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not self._console.is_interactive,
        )
        self._tasks: dict[str, TaskID] = {}
        self._last_line: dict[str, tuple[float, int]] = {}
        self._warnings: set[str] = set()
        self._lock = threading.RLock()
        self._width = 9
        if waiting_for:
            self._tasks[""] = self._bars.add_task("", total=None, detail=waiting_for)

    def __enter__(self) -> Self:
        if not self._bars.disable:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def began(self, run: Run) -> None:
        self._width = max(self._width, *map(len, run.record().stages))
        self.note(f"Run {run.id} of {run.config.name}")

    def stop_waiting(self) -> None:
        self._remove("")

    def update(self, stage: str, live: LiveStatus) -> None:
        self.warn(*live.warnings)
        with self._lock:
            self.stop_waiting()
            if stage not in self._tasks:
                self._tasks[stage] = self._bars.add_task(output.printable(stage), total=None, detail="")
            detail = output.printable(describe_progress(live))
            self._bars.update(self._tasks[stage], completed=live.done, total=live.total or None, detail=detail)
            if self._bars.disable and self._is_due(stage, live):
                self.note(f"{stage:<{self._width}} {detail}")

    def ended(self, stage: str, record: StageRecord) -> None:
        with self._lock:
            self.forget(stage)
            self.note(f"{stage:<{self._width}} {describe_stage(record)}")

    def forget(self, stage: str) -> None:
        with self._lock:
            self.stop_waiting()
            self._remove(stage)
            self._last_line.pop(stage, None)

    def warn(self, *messages: str) -> None:
        with self._lock:
            for message in messages:
                if message not in self._warnings:
                    self._warnings.add(message)
                    self._print(output.warning_text(message))

    def note(self, line: str) -> None:
        self._print(Text(output.printable(line)))

    def _print(self, text: Text) -> None:
        try:
            self._console.print(text, soft_wrap=True)
        except (OSError, SystemExit):  # a closed terminal or pipe must not keep a stage from saving
            self._console.quiet = True

    def _remove(self, stage: str) -> None:
        with self._lock:
            if stage in self._tasks:
                self._bars.remove_task(self._tasks.pop(stage))

    def _is_due(self, stage: str, live: LiveStatus) -> bool:
        now = time.monotonic()
        tenth = int(10 * live.done / live.total) if live.total else 0
        if stage in self._last_line:
            printed_at, printed_tenth = self._last_line[stage]
            if now - printed_at < (_MAX_LINE_SECONDS if tenth == printed_tenth else _MIN_LINE_SECONDS):
                return False
        self._last_line[stage] = now, tenth
        return True


def describe_progress(live: LiveStatus) -> str:
    parts = [
        f"{int(100 * live.done / live.total):3}%" if live.total else "",
        f"ETA {output.duration(live.eta_seconds)}" if live.eta_seconds is not None else "",
        f"{live.events_per_second:,.0f} events/s" if live.events_per_second else "",
        live.doing,
    ]
    return "  ".join(filter(None, parts)) or "starting"


def describe_stage(record: StageRecord) -> str:
    if record.status == "computed":
        return f"computed in {output.duration(record.seconds)}"
    if record.status == "resumed":
        return f"resumed, and finished in {output.duration(record.seconds)}"
    return f"{record.status}: {record.reason}" if record.reason else record.status


def run_flow(home: Home, flow: str, meanwhile: Callable[[], object] = lambda: None, **parameters: object) -> Any:
    """`flow` is `module:function`, so that it is imported while Prefect's server starts. So is `meanwhile` called."""

    def prepare() -> None:
        pkgutil.resolve_name(flow)
        meanwhile()

    return run_with_server(home, lambda *_: pkgutil.resolve_name(flow)(home=str(home), **parameters), prepare)


def run_with_server(
    home: Home, work: Callable[[ServerUrls, Display], T], meanwhile: Callable[[], object] = lambda: None
) -> T:
    """Do some work with Prefect's server and a progress display. A signal or a cancellation raises Stopped."""
    logging.raiseExceptions = False  # otherwise Prefect complains of each log record that it could not send
    with (
        Display("starting Prefect") as display,
        writing(home.path),
        sharing_imports(),
        connect(home, meanwhile=meanwhile) as server,
        observing(display),
    ):
        import httpx
        from prefect.exceptions import Abort, CancelledRun

        try:
            return _run_in_thread(lambda: work(server, display), display)
        except (CancelledRun, Abort):
            stop = Stopped(display.stop_signal or signal.SIGTERM)
            if not display.stop_signal:
                stop.add_note("The flow run was cancelled in Prefect.")
            raise stop from None
        except httpx.HTTPError as error:
            reason = without_secrets(str(error).partition("\n")[0])
            raise TxnflowError(f"The Prefect server stopped answering ({reason}). No work is lost.") from None


def _run_in_thread(work: Callable[[], T], display: Display) -> T:
    """Off the main thread Prefect installs no handlers, so a signal can ask for a stop instead of crashing the flow."""
    signalled_at = 0.0

    def ask_to_stop(number: int) -> None:
        nonlocal signalled_at
        if display.stop_signal is None:
            signalled_at = time.monotonic()
            display.stop_signal = number
        elif time.monotonic() - signalled_at > _DUPLICATE_SIGNAL_SECONDS:
            _stop_at_once(display, number)

    with handling_signals(ask_to_stop), ThreadPoolExecutor(1) as pool:
        future = pool.submit(copy_context().run, work)
        announced = False
        while not future.done():
            with suppress(TimeoutError):
                future.exception(0.1)
            if display.stop_signal and not announced:
                announced = True
                display.note("Stopping once any work is saved. Press Ctrl-C again to stop at once.")
            if display.stop_signal and time.monotonic() - signalled_at > _GIVE_UP_SECONDS:
                _stop_at_once(display, display.stop_signal)
        return future.result()


def _stop_at_once(display: Display, number: int) -> None:
    """The child processes and the embedded server exit when they see that this process has gone."""
    try:
        display.__exit__()
        message = "Stopped without waiting. To go on from the last checkpoint: txnflow resume"
        output.fail(message, "stopped", 128 + number)
    finally:
        os._exit(128 + number)
