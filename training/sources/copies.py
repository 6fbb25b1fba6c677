"""Tables that are not plain local files are read from a local copy of one state of them.

So they take the path of any other file, and a table that changes all the time still holds still for a stage.
"""

import glob
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from urllib.parse import quote

from txnflow.training.config.addresses import BUCKETS, VARIABLE, fault_of, is_address, is_query, scheme_of, secrets_in
from txnflow.training.errors import ConfigError, TxnflowError, shortened
from txnflow.training.store.files import Document, digest, replacing_folder, sync

FOLDER = "sources"
DELTA_LOG = "_delta_log"
_RECORD = ".copy.json"
_KEPT, _SPARED_SECONDS = 2, 3_600


class Copy(Document):
    folder: Path = Path()
    path: str
    """A file, folder or glob within `folder`."""
    version: str = ""
    """The source's own name for this state."""
    marks: dict[str, str] = {}
    """For each file that was downloaded, what tells one state of it from another."""

    def within(self, folder: Path) -> str:
        return str(folder / self.path if (folder / self.path).exists() else Path(glob.escape(str(folder)), self.path))


@dataclass(frozen=True)
class State:
    """A source as it is now."""

    mark: object
    """Equal only for equal contents. None if the source cannot tell."""
    write: Callable[[Path, Copy | None], Copy]
    """Into a folder, given the last copy. It raises unless the copy is whole and of this state."""


@dataclass
class Copies:
    """Where copies are kept, and those that have been taken, by address. Within one, an address stays as it was."""

    folder: Path
    taken: dict[str, Copy] = field(default_factory=dict)

    def of(self, address: str) -> Copy:
        if address not in self.taken:
            with _state_of(address) as state:
                self.taken[address] = self._take(self.folder / digest(address)[:16], state)
        return self.taken[address]

    def _take(self, place: Path, state: State) -> Copy:
        from filelock import FileLock

        place.mkdir(parents=True, exist_ok=True)
        folder = place / digest(time.time_ns() if state.mark is None else state.mark)[:16]
        with FileLock(place / ".lock"):
            for leftover in place.glob(".*.tmp"):
                shutil.rmtree(leftover, ignore_errors=True)
            earlier = sorted((own.parent for own in place.glob(f"*/{_RECORD}")), key=os.path.getmtime)
            if folder not in earlier:
                with replacing_folder(folder) as draft:
                    copy = state.write(draft, _read(earlier[-1]) if earlier else None)
                    for path in draft.rglob("*"):
                        sync(path)
                    copy.write(draft / _RECORD)
            os.utime(folder)
            for old in [own for own in earlier if own != folder][: 1 - _KEPT]:
                if time.time() - old.stat().st_mtime > _SPARED_SECONDS:  # else a stage may be about to read it
                    (old / _RECORD).unlink()
                    shutil.rmtree(old, ignore_errors=True)
        return _read(folder)


_current: ContextVar[Copies | None] = ContextVar("copies", default=None)


@contextmanager
def copying(copies: Copies) -> Iterator[Copies]:
    before = _current.set(copies)
    try:
        yield copies
    finally:
        _current.reset(before)


def copying_into(home: Path) -> AbstractContextManager[Copies]:
    return copying(_current.get() or Copies(home / FOLDER))


def needs_a_copy(path: str) -> bool:
    if fault := fault_of(path):
        raise ConfigError(f'"{shortened(path)}" {fault}.')
    return is_address(path) or os.path.isdir(os.path.join(path, DELTA_LOG))  # noqa: PTH112, PTH118 (may not raise)


def copy_of(address: str) -> tuple[Copy, object]:
    """Outside `copying` it is temporary, and lasts as long as the second value."""
    if copies := _current.get():
        return copies.of(address), None
    holder = tempfile.TemporaryDirectory(prefix="txnflow-")
    return Copies(Path(holder.name)).of(address), holder


def _read(folder: Path) -> Copy:
    return Copy.read(folder / _RECORD).model_copy(update={"folder": folder})


@contextmanager
def _state_of(address: str) -> Iterator[State]:
    from txnflow.training.sources import buckets, delta, queries

    uri, _, query = address.partition("#") if is_query(address) else (address, "", "")
    with expanded(uri, address) as whole:
        if is_query(address):
            with queries.state_of(whole, query.strip(), shortened(address)) as state:
                yield state
        elif scheme_of(whole) in BUCKETS and not buckets.is_delta(whole):
            yield buckets.state_of(whole)
        else:
            yield delta.state_of(whole)


@contextmanager
def expanded(uri: str, address: str) -> Iterator[str]:
    """With each `${NAME}` filled in. An error that leaves the block names the variable, and not its value."""
    names = VARIABLE.findall(uri) if scheme_of(uri) or is_query(address) else []
    if missing := [name for name in names if not os.environ.get(name)]:
        raise ConfigError(f'"{shortened(address)}" needs {missing[0]} in the environment. Set it.')
    credentials, _, _ = uri.partition("?")[0].rpartition("@")
    options = len(uri.partition("?")[0])

    def value(found: re.Match[str]) -> str:
        given = os.environ[found[1]]
        return given if len(credentials) <= found.start() <= options else quote(given, safe="")

    try:
        yield VARIABLE.sub(value, uri) if names else uri
    except TxnflowError as error:
        message = error.args[0]
        for name in (*names, "PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
            given = os.environ.get(name, "")
            for spelt in filter(None, (given, quote(given, safe=""), *secrets_in(given))):
                message = message.replace(spelt, f"${{{name}}}")
        error.args = (message,)
        error.__cause__ = error.__context__ = None
        raise error from None


def extra(module: str, name: str, what: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise ConfigError(
            f"{what} needs {module.partition('.')[0]}, which is not installed: pip install {name}"
        ) from None
