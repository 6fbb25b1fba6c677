"""Queries that run as tasks, on threads or on a cluster. Their results are Parquet files in a task cache."""

import errno
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import duckdb

from txnflow import __version__
from txnflow.data.database import Connection, another, connect, literal, thread_count
from txnflow.data.shards import ROWS_IN_A_GROUP, Shard
from txnflow.store.executors import Executor
from txnflow.store.files import checksum, digest
from txnflow.store.graph import INGEST, STAGE_DEFINITIONS
from txnflow.store.task_cache import TaskCache

_ROWS = "rows.parquet"
_TASKS_PER_CORE = 2
"""On a cluster each task starts a database of its own, which takes longer than many queries do."""
# Dictionary encoding takes longer than the rest of writing, and pays only where there are few distinct values.
_PARQUET = "FORMAT parquet, PARQUET_VERSION V2, COMPRESSION lz4, DICTIONARY_SIZE_LIMIT 1000, WRITE_BLOOM_FILTER false"
Maker = tuple[str, Callable[[Connection, Path], object]]
"""The key of an entry, and what writes its files into a folder."""


@dataclass(frozen=True)
class DistributedQuery:
    con: Connection
    """That of this process, which puts the tasks' results together."""
    executor: Executor
    cache: TaskCache
    scratch: Path
    """Beside the cache. The name of a file here must say what it holds."""
    inputs: Sequence[Path] = ()
    """Other folders that queries may read, in which a file's name says what it holds too."""

    @property
    def width(self) -> int:
        return self.executor.width

    def key(self, *made_from: object) -> str:
        versions = [
            __version__,
            STAGE_DEFINITIONS[INGEST].version,
            STAGE_DEFINITIONS["prepare"].version,
            duckdb.__version__,
        ]
        return digest([versions, made_from])[:24]

    def entries(self, makers: Sequence[Maker]) -> list[Path]:
        if not self.executor.ray:
            with self._sharing_cores(len(makers)):
                return list(self.executor.map(self._entry, makers))
        count = min(len(makers), _TASKS_PER_CORE * self.executor.width)
        chunks = [makers[len(makers) * i // count : len(makers) * (i + 1) // count] for i in range(count)]
        task = partial(_entries, self.cache, self.scratch, self.executor.memory_bytes)
        return list(chain.from_iterable(self.executor.map(task, chunks)))

    @contextmanager
    def _sharing_cores(self, tasks: int) -> Iterator[None]:
        """While tasks keep every core busy, each query runs on its task's thread alone, which takes less work."""
        with another(self.con) as con, ExitStack() as stack:  # the setting is the whole database's
            threads = thread_count(con)
            if 1 < threads <= self.width and tasks >= 2 * threads:  # with fewer tasks, the last leave cores idle
                con.execute("SET threads = 1")
                stack.callback(con.execute, f"SET threads = {threads}")
            yield

    def _entry(self, maker: Maker) -> Path:
        key, make = maker
        with another(self.con) as con:
            return self.cache.entry(key, partial(make, con))

    def _compute(self, queries: Sequence[str], group_rows: int = ROWS_IN_A_GROUP) -> list[Path]:
        """A Parquet file with the rows of each. A query reads only files in the cache, `scratch` or `inputs`.

        Parquet has no HUGEINT, which a sum is unless it is cast.
        """
        # Without the stages' folders in its paths, a query reads the same in any stage that has the same files.
        folders = [self.cache.folder.parent, *self.inputs]
        prefix = re.compile("|".join(re.escape(literal(str(folder)).removesuffix("'")) for folder in folders))
        makers = [
            (self.key(prefix.sub("", query), group_rows), partial(_write, query, group_rows)) for query in queries
        ]
        return [folder / _ROWS for folder in self.entries(makers)]

    def results(self, queries: Sequence[str]) -> list[str]:
        return [scan([file]) for file in self._compute(queries)]

    def union(self, queries: Sequence[str], group_rows: int = ROWS_IN_A_GROUP) -> str:
        return scan(self._compute(queries, group_rows))

    def stored(self, queries: Sequence[str], group_rows: int = ROWS_IN_A_GROUP) -> list[Shard]:
        return [Shard(f"FROM {scan([file])}", file=file) for file in self._compute(queries, group_rows)]

    def broadcast(self, query: str) -> str:
        draft = self.scratch / uuid.uuid4().hex
        store(self.con, query, draft)
        return scan([draft.replace(self.scratch / checksum(draft))])


@contextmanager
def distributed_queries(
    con: Connection, executor: Executor, folder: Path, others: Path | None = None, inputs: Sequence[Path] = ()
) -> Iterator[DistributedQuery]:
    """`folder` is one that every node sees. The task caches of the folders in `others` are looked at too."""
    folder = folder.absolute()
    scratch = folder / ".shared"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        cache = TaskCache.within(folder, others.absolute() if others else None)
        yield DistributedQuery(con, executor, cache, scratch, inputs)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def scan(files: Sequence[Path]) -> str:
    return f"read_parquet([{', '.join(literal(str(file)) for file in files)}], hive_partitioning = false)"


def store(con: Connection, query: str, file: Path, group_rows: int = ROWS_IN_A_GROUP) -> None:
    con.execute(f"COPY ({query}) TO {literal(str(file))} ({_PARQUET}, ROW_GROUP_SIZE {group_rows})")


def _write(query: str, group_rows: int, con: Connection, folder: Path) -> None:
    try:
        store(con, query, folder / _ROWS, group_rows)
    except duckdb.IOException as error:
        if "No files found" in str(error):
            raise FileNotFoundError(errno.ENOENT, str(error), "the table's files") from None
        raise


def _entries(cache: TaskCache, scratch: Path, memory_bytes: int, makers: Sequence[Maker]) -> list[Path]:
    with connect(scratch, memory_bytes, 1) as con:
        return [cache.entry(key, partial(make, con)) for key, make in makers]
