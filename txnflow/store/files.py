"""Files that survive a kill: atomic writes, checksums, versioned JSON and locks."""

import errno
import fcntl
import hashlib
import json
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from txnflow.config.added_fields import unused_added_fields, with_added_fields
from txnflow.errors import DamagedError, FormatError, TxnflowError

# DuckDB, SQLite, safetensors and shutil give these messages and no errno.
_NO_SPACE_MESSAGES = {os.strerror(number): number for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)}
_NO_SPACE_MESSAGES["database or disk is full"] = errno.ENOSPC


class NoSpaceError(OSError):
    """Its `filename` is what was being written."""


def no_space_errno(error: Exception) -> int | None:
    """The errno of a failure that comes of a full disk, a quota or a limit on a file's size."""
    return next((number for message, number in _NO_SPACE_MESSAGES.items() if message in str(error)), None)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in an out-of-space error, which by itself names no file or a copy's source. Inner blocks win."""
    try:
        yield
    except Exception as error:
        number = no_space_errno(error)
        if not number or isinstance(error, NoSpaceError | TxnflowError):
            raise
        raise NoSpaceError(number, os.strerror(number), str(path)) from error


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: Any) -> str:
    """A hash of JSON data that does not depend on the order of keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """A temporary path that takes the place of `path` when the block succeeds."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with writing(path):
            yield temporary
            if durable:
                sync(temporary)
            temporary.replace(path)
            if durable:
                sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with replacing(path, durable) as temporary:
        temporary.write_text(text, encoding="utf-8")


class Document(BaseModel):
    """A stored JSON file. Raise `FORMAT` when its meaning changes, and keep reading the older ones."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    FORMAT: ClassVar[int] = 1
    format: int = 0

    def as_bytes(self) -> bytes:
        """Later stages' keys hash these bytes, so an added field is written only when it is used."""
        stamped = self.model_copy(update={"format": self.FORMAT})
        return (stamped.model_dump_json(indent=2, exclude=unused_added_fields(self)) + "\n").encode()

    def write(self, path: Path, durable: bool = True) -> None:
        with replacing(path, durable) as temporary:
            temporary.write_bytes(self.as_bytes())

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(read_stored(path), path)

    @classmethod
    def parse(cls, stored: bytes, origin: Path | str) -> Self:
        try:
            content = json.loads(stored)
            if content["format"] > cls.FORMAT:
                raise FormatError(
                    f"{origin} has format {content['format']}, and this txnflow reads up to format {cls.FORMAT}. "
                    "Upgrade txnflow to open it."
                )
            return cls.model_validate(with_added_fields(cls, content))
        except (ValueError, KeyError, TypeError, ValidationError):
            raise DamagedError(f"{origin} is damaged.") from None


def read_stored(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedError(f"{path} is missing.") from None


class Lock:
    """An OS lock on a file. It ends with the process that holds it, however that process ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    def acquire(self, shared: bool = False) -> bool:
        """Take the lock if it is free. Shared holders exclude only an exclusive one."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return False
        self._descriptor = descriptor
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def is_held(self) -> bool:
        """Whether any process holds it exclusively. This needs no write permission."""
        try:
            with self.path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    def may_be_held(self) -> bool:
        """As `is_held`, without waiting to see whether a holder on another machine is still alive."""
        return self.is_held()

    def forget(self) -> None:
        """For the holder, once what it guards is deleted. An OS lock's file must stay, or two could hold it."""

    def raise_if_lost(self) -> None:
        """Only a lease can be taken from its holder."""

    @contextmanager
    def waiting(self) -> Iterator[Self]:
        """Hold the lock for the block, however long it takes to get it."""
        while not self.acquire():
            time.sleep(0.05)
        try:
            yield self
        finally:
            self.release()


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """An empty folder that takes the place of `path` when the block succeeds."""
    with writing(path), tempfile.TemporaryDirectory(prefix=f".{path.name}.", suffix=".tmp", dir=path.parent) as parent:
        draft = Path(parent, "new")
        draft.mkdir()
        yield draft
        with suppress(FileNotFoundError):
            path.rename(Path(parent, "old"))
        draft.rename(path)
