"""Exit handling: catching the signals that stop a command, and turning an exception into a message and an exit code."""

import errno
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import typer

from txnflow.errors import Stopped, TxnflowError
from txnflow.masking import without_secrets

_FREE_SPACE = "Free some space (txnflow clean shows what can go), or write elsewhere (for temporary files: TMPDIR)."
_CURES = {
    errno.ENOSPC: f"The disk is full. {_FREE_SPACE}",
    errno.EDQUOT: f"Your quota is used up. {_FREE_SPACE}",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or write to another disk.",
    errno.EACCES: "Change its permissions, or choose a place that you may use (for the home: --home DIR).",
    errno.EROFS: "Choose a place that can be written to (for the home: --home DIR).",
    errno.ENOTDIR: "A file stands where a folder is needed. Choose another place (for the home: --home DIR).",
}
_CURES[errno.EPERM] = _CURES[errno.EACCES]
_CURES[errno.EEXIST] = _CURES[errno.ENOTDIR]


class SignalInterrupt(BaseException):
    """Like KeyboardInterrupt, for any signal. No `except Exception` swallows it."""


@contextmanager
def handling_signals(handle: Callable[[int], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    with ExitStack() as stack:
        for number in numbers:
            previous_handler = signal.signal(number, lambda received, _: handle(received))
            stack.callback(signal.signal, number, previous_handler)
        yield


@contextmanager
def raising_on_signals() -> Iterator[list[int]]:
    """Raise SignalInterrupt in the main thread. The signals are also listed, since a library may wrap the exception."""
    received: list[int] = []

    def handle(number: int) -> None:
        received.append(number)
        raise SignalInterrupt(number)

    with handling_signals(handle):
        yield received


@dataclass(frozen=True)
class Failure:
    message: str
    kind: str
    exit_code: int


def describe_failure(error: BaseException, signal_number: int | None) -> Failure:
    """Notes added to the exception, such as how to resume, end the message. Only a bug gets a traceback."""
    failure = _classify(Stopped(signal_number) if signal_number else error)
    message = "\n".join([failure.message, *getattr(error, "__notes__", [])])
    return Failure(without_secrets(message), failure.kind, failure.exit_code)


def _classify(error: BaseException) -> Failure:
    if isinstance(error, KeyboardInterrupt | typer.Abort):
        error = Stopped(signal.SIGINT)
    if isinstance(error, TxnflowError):
        return Failure(str(error), error.kind, error.exit_code)
    if isinstance(error, typer.TyperException):
        command = getattr(getattr(error, "ctx", None), "command_path", "txnflow")
        return Failure(f"{error.format_message()}\nSee: {command} --help", "usage", error.exit_code)
    if isinstance(error, OSError) and error.errno:
        problem = f"Cannot use {error.filename}" if error.filename else "Cannot read or write a file"
        return Failure(f"{problem}: {error.strerror}. {_CURES.get(error.errno, '')}".strip(), "io", 1)
    sys.stderr.write(without_secrets("".join(traceback.format_exception(error))))
    return Failure(f"Unexpected {type(error).__name__}: {error}", "unexpected", 1)
