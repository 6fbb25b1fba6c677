"""Failures that txnflow explains. A message names the thing, the cause and the cure."""

import re
import signal

# A URI that has been through `Path` has one slash. A password may hold anything, but a port is no password.
_USER = re.compile(
    r"(\w://|\w:/(?=[^\s/:]{1,200}:))(?!/)(\S{1,4000}|[^\s/:@]{1,200}:(?!\d+\b)[^\n@\]]{1,200})@",
)
_QUERY = re.compile(r"(\w:/[^\s?]{0,4000}\?)(?=[^\s=]{1,200}=)([^\s\"]*[^\s'\".,:;)\]])")
_VARIABLE = r"\$\{\w+\}"


def without_secrets(text: str) -> str:
    """Text with the user, password and query of every URI in it hidden. A `${NAME}` in their place is no secret."""
    text = _USER.sub(lambda m: m[0] if re.fullmatch(rf"([^:@]*:)?{_VARIABLE}", m[2]) else f"{m[1]}***@", text)
    return _QUERY.sub(lambda m: m[0] if re.fullmatch(rf"(&?\w+={_VARIABLE})+", m[2]) else f"{m[1]}***", text)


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


class DivergedError(TxnflowError):
    """A loss or a gradient is not finite. The same steps would fail again."""

    kind = "diverged"


class TransientError(TxnflowError):
    """A killed process or an I/O fault, which another attempt may get past."""

    kind = "transient"
    retryable = True


class Restart(TransientError):
    """The workers must start again with a setting that they have changed. It does not count as a retry."""

    kind = "restart"


class Stopped(TxnflowError):
    """A signal ended the work, after it was saved."""

    kind = "stopped"

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
        self.exit_code = 128 + signal_number

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.signal_number).name}."
