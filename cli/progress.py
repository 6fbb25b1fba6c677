"""Running a flow from a command: its server, its progress display, and a stop that saves first."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import Self, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Column
from rich.text import Text

from txnflow.cli import output
from txnflow.cli.exit_handling import handling_signals
from txnflow.errors import Stopped, TxnflowError
from txnflow.flows.connection import ServerUrls, connect
from txnflow.masking import without_secrets
from txnflow.store.files import writing
from txnflow.store.home import Home
from txnflow.store.job import LiveStatus
from txnflow.store.runs import Run, StageRecord
from txnflow.tasks.observer import Observer, observing

# Plain lines: one for each tenth of the work, but within these intervals.
_SOONEST_SECONDS, _LATEST_SECONDS = 5, 60
T = TypeVar("T")
# `timeout` and service managers send one request twice, to the process and to its group.
_ECHO_SECONDS = 1
# By then a stage has saved or been killed, and only a Prefect server that is away can hold the flow up.
_GIVE_UP_SECONDS = 30


class Display(Observer):
    """Writes to standard error. Any thread may call it."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._bars = Progress(
            TextColumn("{task.description:<9}", markup=False),
            BarColumn(bar_width=20),
            TextColumn(
                "{task.fields[detail]}",
                markup=False,
                table_column=Column(no_wrap=True, overflow="ellipsis", ratio=1),
            ),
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
        self.run: Run | None = None

    def __enter__(self) -> Self:
        if not self._bars.disable:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def began(self, run: Run) -> None:
        self.run, self._width = run, max(self._width, *map(len, run.record().stages))
        self.note(f"Run {run.id} of {run.config.name}")

    def waiting(self, what: str | None) -> None:
        """Show, on a terminal only, that something of unknown length is going on; None ends it."""
        with self._lock:
            self._remove("")
            if what:
                self._tasks[""] = self._bars.add_task("", total=None, detail=what)

    def update(self, stage: str, live: LiveStatus) -> None:
        for warning in live.warnings:
            self.warn(warning)
        with self._lock:
            self._remove("")
            if stage not in self._tasks:
                self._tasks[stage] = self._bars.add_task(output.printable(stage), total=None, detail="")
            detail = output.printable(describe(live))
            self._bars.update(self._tasks[stage], completed=live.done, total=live.total or None, detail=detail)
            if self._bars.disable and self._is_due(stage, live):
                self.note(f"{stage:<{self._width}} {detail}")

    def ended(self, stage: str, record: StageRecord) -> None:
        with self._lock:
            self._remove("")
            self._remove(stage)
            self._last_line.pop(stage, None)
            self.note(f"{stage:<{self._width}} {describe_stage(record)}")

    def warn(self, message: str) -> None:
        with self._lock:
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
        if stage in self._tasks:
            self._bars.remove_task(self._tasks.pop(stage))

    def _is_due(self, stage: str, live: LiveStatus) -> bool:
        now, tenth = time.monotonic(), int(10 * live.done / live.total) if live.total else 0
        if stage in self._last_line:
            then, earlier_tenth = self._last_line[stage]
            if now - then < (_LATEST_SECONDS if tenth == earlier_tenth else _SOONEST_SECONDS):
                return False
        self._last_line[stage] = now, tenth
        return True


def describe(live: LiveStatus) -> str:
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


def attend(home: Home, call_flow: Callable[[ServerUrls], T], display: Display | None = None) -> T:
    """Call a flow, which `call_flow` must also import. A signal or a cancellation raises Stopped."""
    logging.raiseExceptions = False  # else Prefect complains on standard error of each log that it could not send
    with display or Display() as shown, writing(home.path):
        shown.waiting("starting Prefect")
        with connect(home) as connection, observing(shown):
            import httpx
            from prefect.exceptions import Abort, CancelledRun

            try:
                return _in_thread(lambda: call_flow(connection), shown)
            except (CancelledRun, Abort):
                stop = Stopped(shown.stop_signal or signal.SIGTERM)
                if not shown.stop_signal:
                    stop.add_note("The flow run was cancelled in Prefect.")
                raise stop from None
            except httpx.HTTPError as error:
                reason = without_secrets(str(error).partition("\n")[0])
                raise TxnflowError(f"The Prefect server stopped answering ({reason}). No work is lost.") from None


def _in_thread(call_flow: Callable[[], T], display: Display) -> T:
    """Off the main thread Prefect installs no handlers, so a signal can be a request and not a crash."""
    asked_at = 0.0

    def ask_to_stop(number: int) -> None:
        nonlocal asked_at
        if display.stop_signal is None:
            display.stop_signal, asked_at = number, time.monotonic()
        elif time.monotonic() - asked_at > _ECHO_SECONDS:
            _stop_at_once(display, number)

    with handling_signals(ask_to_stop), ThreadPoolExecutor(1) as pool:
        future, has_said = pool.submit(copy_context().run, call_flow), False
        while not future.done():
            with suppress(TimeoutError):
                future.exception(0.1)
            if display.stop_signal and not has_said:
                has_said = True
                display.note("Stopping once any work is saved. Press Ctrl-C again to stop at once.")
            if display.stop_signal and time.monotonic() - asked_at > _GIVE_UP_SECONDS:
                _stop_at_once(display, display.stop_signal)
        return future.result()


def _stop_at_once(display: Display, number: int) -> None:
    """Every child, and the embedded server, ends when it sees this process gone."""
    try:
        display.__exit__()
        output.fail(
            "Stopped without waiting. To go on from the last checkpoint: txnflow resume", "stopped", 128 + number
        )
    finally:
        os._exit(128 + number)
