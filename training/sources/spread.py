"""Work for DuckDB as tasks. What they make lies on a shelf, so none of it is made twice."""

import errno
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import duckdb

from txnflow import __version__
from txnflow.training.cluster.executors import Executor
from txnflow.training.sources.database import Connection, another, connect, literal
from txnflow.training.store.files import checksum, digest
from txnflow.training.store.graph import DEFINED
from txnflow.training.store.shelf import Shelf

PIECE_ROWS = 500_000
_ROWS = "rows.parquet"
_TASKS_PER_CORE = 2
"""On a cluster. Each starts a database of its own, which takes longer than many a query."""
# Looking for repeated values to store once takes longer than all the rest, and pays only where they are few.
_PARQUET = "FORMAT parquet, PARQUET_VERSION V2, COMPRESSION lz4, DICTIONARY_SIZE_LIMIT 1000, WRITE_BLOOM_FILTER false"
Maker = tuple[str, Callable[[Connection, Path], object]]
"""The key of an entry, and what writes its files into a folder."""


@dataclass(frozen=True)
class Spread:
    con: Connection
    """That of this process, which puts the tasks' results together."""
    executor: Executor
    shelf: Shelf
    scratch: Path
    """Beside the shelf. The name of a file here must say what it holds."""

    def key(self, *made_from: object) -> str:
        return digest([__version__, DEFINED["prepare"].version, duckdb.__version__, made_from])[:24]

    def entries(self, makers: Sequence[Maker]) -> list[Path]:
        if not self.executor.ray:
            return list(self.executor.map(self._entry, makers))
        count = min(len(makers), _TASKS_PER_CORE * self.executor.width)
        shares = [makers[len(makers) * at // count : len(makers) * (at + 1) // count] for at in range(count)]
        task = partial(_entries, self.shelf, self.scratch, self.executor.memory_bytes)
        return list(chain.from_iterable(self.executor.map(task, shares)))

    def _entry(self, maker: Maker) -> Path:
        with another(self.con) as con:
            return self.shelf.entry(maker[0], partial(maker[1], con))

    def computed(self, queries: Sequence[str], group_rows: int = 1 << 17) -> list[Path]:
        """A Parquet file with the rows of each. A query reads only files on the shelf or in `scratch`.

        A filter passes over whole groups of rows. Parquet has no HUGEINT, which a sum is unless it is cast.
        """
        # Without the stage's own folder in its paths, a query reads the same in any stage that has the same files.
        here = literal(str(self.shelf.folder.parent)).removesuffix("'")
        makers = [(self.key(own.replace(here, ""), group_rows), partial(_make, own, group_rows)) for own in queries]
        return [folder / _ROWS for folder in self.entries(makers)]

    def shared(self, query: str) -> str:
        """Rows of this process, as a relation that tasks can read."""
        store(self.con, query, draft := self.scratch / uuid.uuid4().hex)
        return scan([draft.replace(self.scratch / checksum(draft))])


@contextmanager
def spreading(con: Connection, executor: Executor, folder: Path, others: Path | None = None) -> Iterator[Spread]:
    """`folder` is one that every node sees. The shelves of the folders in `others` are looked at too."""
    folder = folder.absolute()
    shutil.rmtree(scratch := folder / ".shared", ignore_errors=True)
    scratch.mkdir()
    try:
        yield Spread(con, executor, Shelf.within(folder, others and others.absolute()), scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def scan(files: Sequence[Path]) -> str:
    return f"read_parquet([{', '.join(literal(str(file)) for file in files)}], hive_partitioning = false)"


def store(con: Connection, query: str, file: Path, group_rows: int = 1 << 17) -> None:
    con.execute(f"COPY ({query}) TO {literal(str(file))} ({_PARQUET}, ROW_GROUP_SIZE {group_rows})")


def _make(query: str, group_rows: int, con: Connection, folder: Path) -> None:
    try:
        store(con, query, folder / _ROWS, group_rows)
    except duckdb.IOException as error:
        if "No files found" in str(error):
            raise FileNotFoundError(errno.ENOENT, str(error), "the table's files") from None
        raise


def _entries(shelf: Shelf, scratch: Path, memory_bytes: int, makers: Sequence[Maker]) -> list[Path]:
    with connect(scratch, memory_bytes, 1) as con:
        return [shelf.entry(key, partial(make, con)) for key, make in makers]
