"""Sorting what a stage raised into failures that are explained, and that are or are not worth a retry."""

import errno
from pathlib import Path

from txnflow.training import errors
from txnflow.training.errors import ConfigError, Stopped, TransientError, TxnflowError
from txnflow.training.store.files import Document

DISK_FULL = 74
"""The exit code of a child that had no room to say why it failed."""
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOST_PEER = (
    "connection closed by peer",
    "connection reset by peer",
    "broken pipe",
    "nccl",
    "timed out",
    "gloo",
)


def disk_full(folder: Path) -> TransientError:
    return TransientError(
        f"The disk is full: there is no room to write in {folder}. The last checkpoint is whole. "
        "Free some space (txnflow clean shows what can go), then resume."
    )


def explain(error: Exception, stage: str, folder: Path) -> TxnflowError | None:
    """None means a bug, whose traceback matters."""
    if isinstance(error, TxnflowError):
        return error
    kind, text = type(error).__name__, str(error)
    if getattr(error, "errno", None) in _NO_ROOM or "No space left on device" in text or "File too large" in text:
        return disk_full(folder)
    if isinstance(error, OSError) or kind == "IOException":  # DuckDB's, named so that it need not be imported
        return TransientError(f"{stage} met an I/O fault: {text}. Check the disk, then resume.")
    if isinstance(error, MemoryError) or kind in ("OutOfMemoryException", "OutOfMemoryError"):
        return ConfigError(
            f"{stage} ran out of memory. Set runtime.memory_limit to what the machine can spare, "
            "or lower runtime.threads."
        )
    if isinstance(error, RuntimeError) and (
        kind.startswith("Dist") or any(sign in text.lower() for sign in _LOST_PEER)
    ):
        return LostWorker(f"A worker of {stage} was lost: {text.splitlines()[0]}")
    return None


class LostWorker(TransientError):
    """Seen by the ranks that remain. What happened to the lost one says more."""

    kind = "lostworker"


class Failure(Document):
    """An error on its way from a child process to its parent."""

    kind: str
    message: str
    signal_number: int | None = None

    @classmethod
    def of(cls, error: TxnflowError) -> "Failure":
        number = error.signal_number if isinstance(error, Stopped) else None
        known = next(kind for kind in type(error).__mro__ if kind is LostWorker or hasattr(errors, kind.__name__))
        return cls(kind=known.__name__, message=str(error), signal_number=number)

    def error(self) -> TxnflowError:
        if self.signal_number:
            return Stopped(self.signal_number)
        return (LostWorker if self.kind == "LostWorker" else getattr(errors, self.kind))(self.message)
