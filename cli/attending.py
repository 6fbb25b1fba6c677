"""Running a flow from a command: its server, its display, and a stop that saves first."""

import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import TypeVar

from txnflow.cli import output
from txnflow.cli.progress import Display
from txnflow.cli.signals import handling_signals
from txnflow.deployments.connection import Connection, connect
from txnflow.tasks.watching import observing
from txnflow.training.errors import Stopped, TxnflowError
from txnflow.training.store.home import Home
from txnflow.training.tracking.location import without_secrets

T = TypeVar("T")
# `timeout` and service managers send one request twice, to the process and to its group.
_ECHO_SECONDS = 1
# By then a stage has saved or been killed, and only a Prefect server that is away can hold the flow up.
_GIVE_UP_SECONDS = 30


def attend(home: Home, call_flow: Callable[[Connection], T], display: Display | None = None) -> T:
    """Call a flow, which `call_flow` must also import. A signal or a cancellation raises Stopped."""
    with display or Display() as shown:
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
