"""Many or large files as one table whose batches tasks can read, wherever they run.

Parquet is read where it lies. Other files are read by tasks, a few together, and their values cached. The groups
are cut from the first file on, so a file that is added at the end leaves all but the last as they were.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from txnflow.data.database import Connection
from txnflow.data.distributed_query import DistributedQuery, scan, store
from txnflow.data.file_listing import partition_values
from txnflow.data.formats.reader import InputFile, input_files, open_input_files, table_name
from txnflow.data.headers import FormatOptions, missing_column
from txnflow.data.table import Batch, Table
from txnflow.store.files import Document

SHARD_ROWS = 500_000
_BYTES_IN_A_GROUP = 32_000_000
"""Text is parsed and cached in groups of this size, so a table that grows has only its last few files parsed again."""
_TABLE = "table.json"
_LINES = "places.npz"


class _CachedTable(Document):
    """A `Table` without its rows. Each batch's `query` is the name of its file."""

    batches: list[Batch]
    rows: int
    points_are_decimal: bool
    notes: dict[str, str]
    all_columns: list[str]
    starts: list[int]
    absent: list[str]


@dataclass(frozen=True)
class _FileGroup:
    files: list[InputFile]
    options: FormatOptions
    wanted: Mapping[str, str]
    optional: Collection[str]

    def open(self, con: Connection, folder: Path, most_rows: int | None = None) -> AbstractContextManager[Table]:
        return open_input_files(
            con, self.files, folder, self.options, self.wanted, self.optional, most_rows, is_complete=False
        )

    def key(self, runner: DistributedQuery) -> str:
        files = [(file.name, file.stem, partition_values(file.path)) for file in self.files]
        return runner.key(files, vars(self.options), list(self.wanted), sorted(self.optional), SHARD_ROWS)

    def write_values(self, con: Connection, folder: Path) -> None:
        for file in self.files:
            file.path.stat()  # else a node that cannot see it would name its link
        with TemporaryDirectory(dir=folder) as scratch, self.open(con, Path(scratch)) as table:
            batches = [replace(batch, query=f"{number}.parquet") for number, batch in enumerate(table.batches)]
            for batch, cached in zip(table.batches, batches, strict=True):
                store(con, batch.query, folder / cached.query)
            _CachedTable.model_validate(vars(table) | {"batches": batches}).write(folder / _TABLE, durable=False)

    def write_lines(self, con: Connection, folder: Path) -> None:
        """Finding the lines takes a pass of its own, and only a bad row needs them."""
        with TemporaryDirectory(dir=folder) as scratch, self.open(con, Path(scratch)) as table:
            lines = np.fromiter((table.locate(row)[2] for row in range(table.rows)), np.int64, table.rows)
            files = [table.locate(start)[:2] for start in table.starts if start < table.rows]
            np.savez(folder / _LINES, lines=lines, files=files, starts=table.starts[: len(files)])


@contextmanager
def open_file_groups(
    runner: DistributedQuery,
    files: list[Path],
    versions: list[str],
    options: FormatOptions,
    wanted: Mapping[str, str],
    optional: Collection[str],
) -> Iterator[Table]:
    """What is read of a file is cached under its version, which must change whenever the file does."""
    inputs = input_files(files, (f"{version}-{index}" for index, version in enumerate(versions)))
    groups = [
        (is_parquet, _FileGroup(members, options, wanted, optional))
        for is_parquet, alike in groupby(inputs, _is_parquet)
        for members in ([list(alike)] if is_parquet else _group_by_size(alike))
    ]
    makers = [(group.key(runner), group.write_values) for is_parquet, group in groups if not is_parquet]
    folders = iter(runner.entries(makers))

    @lru_cache(2)
    def lines_of(number: int) -> dict[str, np.ndarray]:
        _, group = groups[number]
        [folder] = runner.entries([(runner.key(group.key(runner), _LINES), group.write_lines)])
        with np.load(folder / _LINES) as stored:
            return dict(stored)

    with ExitStack() as stack:
        tables = []
        for number, (is_parquet, group) in enumerate(groups):
            if is_parquet:
                tables.append(stack.enter_context(group.open(runner.con, runner.scratch, SHARD_ROWS)))
            else:
                tables.append(_cached_table(runner.con, next(folders), partial(lines_of, number)))
        table = _concatenate(tables, table_name(inputs), list(wanted))
        for name, setting in wanted.items():
            if name in table.absent and name not in optional:
                raise missing_column(name, setting, table.all_columns, inputs[0].name)
        yield table


def _is_parquet(file: InputFile) -> bool:
    with file.path.open("rb") as content:
        return content.read(4) == b"PAR1"


def _group_by_size(files: Iterable[InputFile]) -> list[list[InputFile]]:
    groups: list[list[InputFile]] = []
    size = _BYTES_IN_A_GROUP
    for file in files:
        if size >= _BYTES_IN_A_GROUP:
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += file.path.stat().st_size
    return groups


def _cached_table(con: Connection, folder: Path, lines: Callable[[], dict[str, np.ndarray]]) -> Table:
    cached = _CachedTable.read(folder / _TABLE)

    def locate(position: int) -> tuple[str, str, int]:
        name, counted_in = lines()["files"][bisect_right(lines()["starts"], position) - 1].tolist()
        return name, counted_in, int(lines()["lines"][position])

    rows = max(cached.rows, 1)
    step = rows if cached.rows < 2 * SHARD_ROWS else SHARD_ROWS
    batches = [
        replace(batch, query=f"FROM {scan([folder / batch.query])} WHERE position >= {i} AND position < {i + step}")
        for batch in cached.batches
        for i in range(0, rows, step)
    ]
    fields = cached.model_dump(exclude={"format", "batches", "absent"})
    return Table(con, "", [], batches, locate=locate, absent=frozenset(cached.absent), **fields)


def _concatenate(tables: list[Table], name: str, columns: list[str]) -> Table:
    starts = [0, *accumulate(table.rows for table in tables)]
    placed = list(zip(starts, tables, strict=False))
    with_rows = [(start, table) for start, table in placed if table.rows]
    with_columns = [table for table in tables if table.all_columns]

    def locate(position: int) -> tuple[str, str, int]:
        start, table = placed[bisect_right(starts, position) - 1]
        return table.locate(position - start)

    batches = [
        replace(batch, query=f"SELECT * REPLACE (position + {start} AS position) FROM ({batch.query})")
        for start, table in with_rows or placed[:1]
        for batch in table.batches
    ]
    notes: dict[str, str] = {}
    for table in tables:
        notes |= {about: note for about, note in table.notes.items() if about not in notes}
    return Table(
        tables[0].con,
        name,
        columns,
        batches,
        rows=starts[-1],
        points_are_decimal=all(table.points_are_decimal for table in tables),
        notes=notes,
        all_columns=with_columns[0].all_columns if with_columns else [],
        locate=locate,
        starts=[start + offset for start, table in placed for offset in table.starts],
        absent=frozenset.intersection(*(table.absent for table in with_columns)) if with_columns else frozenset(),
    )
