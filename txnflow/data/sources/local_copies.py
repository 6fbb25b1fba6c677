"""Tables that are not plain local files are read from a local copy of one state of them.

So they take the path of any other file, and a table that changes all the time still holds still for a stage.
"""

import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from txnflow.config.addresses import is_address, is_query, with_variables, without_secrets_of
from txnflow.data.file_listing import DELTA_LOG
from txnflow.data.sources.snapshots import LocalCopy, Snapshot
from txnflow.errors import TxnflowError, shortened
from txnflow.store import cache
from txnflow.store.files import digest, replacing_folder, sync

FOLDER = "sources"
_RECORD = ".copy.json"
_COPIES_KEPT = 2
_SPARED_SECONDS = 3_600


@dataclass
class Copies:
    """Where copies are kept, and those that have been taken, by address. Within one, an address stays as it was."""

    folder: Path
    taken: dict[str, LocalCopy] = field(default_factory=dict)

    def of(self, address: str) -> LocalCopy:
        if address not in self.taken:
            with _snapshot_of(address) as snapshot:
                self.taken[address] = self._take(self.folder / digest(address)[:16], snapshot)
        return self.taken[address]

    def _take(self, parent: Path, snapshot: Snapshot) -> LocalCopy:
        from filelock import FileLock  # slow to import, and local files need no copy

        parent.mkdir(parents=True, exist_ok=True)
        folder = parent / digest(time.time_ns() if snapshot.mark is None else snapshot.mark)[:16]
        cache.use(folder)
        with FileLock(parent / ".lock"):
            for leftover in parent.glob(".*.tmp"):
                shutil.rmtree(leftover, ignore_errors=True)
            earlier = sorted((record.parent for record in parent.glob(f"*/{_RECORD}")), key=os.path.getmtime)
            if folder not in earlier:
                with replacing_folder(folder) as draft:
                    copy = snapshot.write(draft, _read(earlier[-1]) if earlier else None)
                    for path in draft.rglob("*"):
                        sync(path)
                    copy.write(draft / _RECORD)
            os.utime(folder)
            for old in [other for other in earlier if other != folder][: 1 - _COPIES_KEPT]:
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
    is_delta = os.path.isdir(os.path.join(path, DELTA_LOG))  # noqa: PTH112, PTH118 (may not raise)
    return is_address(path) or is_delta or _is_sqlite(path)


def _is_sqlite(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # noqa: PTH113 (may not raise)
        return False
    with Path(path).open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def copy_of(address: str) -> LocalCopy:
    """Outside `copying` the files are temporary, and last as long as the returned object."""
    if copies := _current.get():
        return copies.of(address)
    folder = tempfile.TemporaryDirectory(prefix="txnflow-")
    copy = Copies(Path(folder.name)).of(address)
    weakref.finalize(copy, folder.cleanup)
    return copy


def version_of(address: str) -> object:
    """The `Snapshot.mark` of the source as it is now."""
    with _snapshot_of(address) as snapshot:
        return snapshot.mark


def _read(folder: Path) -> LocalCopy:
    return LocalCopy.read(folder / _RECORD).model_copy(update={"folder": folder})


@contextmanager
def _snapshot_of(address: str) -> Iterator[Snapshot]:
    """An error that leaves the block names a variable, and not its value."""
    from txnflow.data.sources import buckets, delta, sql  # they import DuckDB and Arrow

    try:
        if is_query(address):
            uri, _, query = address.partition("#")
            with sql.snapshot_of(with_variables(uri), query.strip(), shortened(address)) as snapshot:
                yield snapshot
        elif _is_sqlite(address):
            with sql.snapshot_of(f"sqlite:///{address}", None, address) as snapshot:
                yield snapshot
        elif is_address(address) and not (table := buckets.BucketTable(address)).is_delta():
            yield table.snapshot()
        else:
            yield delta.snapshot_of(address)
    except TxnflowError as error:
        error.args = (without_secrets_of(address, error.args[0]),)
        error.__cause__ = error.__context__ = None
        raise error from None
