"""Failures that txnflow explains. A message names the thing, the cause and the cure."""

import difflib
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from txnflow.masking import without_secrets

_ON_COMMAND_LINE = threading.Event()
# The parameters whose flag is not their own name.
_IRREGULAR_FLAGS = {"data": "DATA", "output": "-o"}


def shortened(value: object, max_length: int = 200) -> str:
    """A user's value, to quote in a message. Secrets go first, since half a URI no longer shows where they are."""
    text = without_secrets(str(value)[:10_000])
    return text if len(text) <= max_length else f"{text[:max_length]}..."


def did_you_mean(given: str, known: Iterable[str], min_similarity: float = 0.75) -> str:
    """A sentence to append to a message, which is empty if no known name is similar."""
    matches = difflib.get_close_matches(given, list(known), 1, min_similarity)
    return f" Did you mean {matches[0]}?" if matches else ""


@contextmanager
def on_command_line() -> Iterator[None]:
    """Within this block, and in every thread, messages name arguments as the `txnflow` command spells them."""
    _ON_COMMAND_LINE.set()
    try:
        yield
    finally:
        _ON_COMMAND_LINE.clear()


def argument(name: str, value: str = "") -> str:
    """A parameter as the user would write it: `--by-entity` on the command line, and `by_entity=` in Python."""
    if not _ON_COMMAND_LINE.is_set():
        return f"`{name}={value}`"
    flag = _IRREGULAR_FLAGS.get(name, f"--{name.replace('_', '-')}")
    return f"{flag} {value}".strip()


def switch_argument(name: str) -> str:
    """How the user would turn a parameter on."""
    return argument(name) if _ON_COMMAND_LINE.is_set() else argument(name, "True")


def override_argument(setting: str) -> str:
    """How the user would override a setting, given as KEY=VALUE."""
    return f"--set {setting}" if _ON_COMMAND_LINE.is_set() else f'`overrides=["{setting}"]`'


class TxnflowError(Exception):
    """A failure that is shown without a traceback."""

    kind = "txnflow"
    """`error.kind` in a command's JSON. Programs depend on these, so a new subclass inherits its parent's."""
    exit_code = 1
    retryable = False

    def __str__(self) -> str:
        return without_secrets(super().__str__())


class ConfigError(TxnflowError):
    """A setting or an argument is wrong."""

    kind = "config"
    exit_code = 2


class DataError(TxnflowError):
    """The data cannot be read, or cannot be trained on."""

    kind = "data"
    exit_code = 2


class MismatchError(TxnflowError):
    """Stored weights do not fit the tokenizer, the architecture or the columns they are used with."""

    kind = "mismatch"
    exit_code = 2


class FormatError(TxnflowError):
    """Something stored was written by a newer txnflow."""

    kind = "format"


class DamagedError(TxnflowError):
    """A stored file is missing or fails its checksum."""

    kind = "damaged"


class DamagedInputError(DamagedError):
    """An earlier stage's file was found damaged when it was fetched. That stage now counts as incomplete."""


class DivergedError(TxnflowError):
    """A loss or a gradient is not finite. The same steps would fail again."""

    kind = "diverged"


class TransientError(TxnflowError):
    """A killed process or an I/O fault, which another attempt may get past."""

    kind = "transient"
    retryable = True
    backs_off = True
    """Whether the next attempt waits, so that a server that is away has time to return."""


class LocalFaultError(TransientError):
    """A killed process or a full disk. Waiting does not help, so the next attempt starts at once."""

    backs_off = False


class LeaseLostError(TxnflowError):
    """Another worker has taken over the work, so this one must not go on with it."""


class Stopped(TxnflowError):
    """A signal ended the work, after it was saved."""

    kind = "stopped"

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
        self.exit_code = 128 + signal_number

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.signal_number).name}."
