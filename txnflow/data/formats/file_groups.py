"""Many or large files as one table whose batches tasks can read, wherever they run.

Parquet is read where it lies. Other files are read by tasks, a few together, and their values cached. The groups
are cut from the first file on, so a file that is added at the end leaves all but the last as they were.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from txnflow.data.database import Connection
from txnflow.data.distributed_query import DistributedQuery, scan, store
from txnflow.data.file_listing import partition_values, short_names
from txnflow.data.formats.reader import InputFile, open_named, table_name
from txnflow.data.headers import FormatOptions, missing_column
from txnflow.data.table import Batch, Table
from txnflow.store.files import Document

SHARD_ROWS = 500_000
_BYTES_IN_A_GROUP = 32_000_000
_KEPT, _PLACES = "table.json", "places.npz"


class _Kept(Document):
    """A `Table`, but for its rows. Each batch's `query` is the name of its file."""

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
        return open_named(con, self.files, folder, self.options, self.wanted, self.optional, most_rows, is_whole=False)

    def key(self, runner: DistributedQuery) -> str:
        files = [(file.name, file.stem, partition_values(file.path)) for file in self.files]
        return runner.key(files, vars(self.options), list(self.wanted), sorted(self.optional), SHARD_ROWS)

    def keep(self, con: Connection, folder: Path) -> None:
        for file in self.files:
            file.path.stat()  # else a node that cannot see it would name its link
        with TemporaryDirectory(dir=folder) as scratch, self.open(con, Path(scratch)) as table:
            batches = [replace(batch, query=f"{number}.parquet") for number, batch in enumerate(table.batches)]
            for batch, kept in zip(table.batches, batches, strict=True):
                store(con, batch.query, folder / kept.query)
            _Kept.model_validate(vars(table) | {"batches": batches}).write(folder / _KEPT, durable=False)

    def keep_places(self, con: Connection, folder: Path) -> None:
        """Finding the lines takes a pass of its own, and only a bad row needs them."""
        with TemporaryDirectory(dir=folder) as scratch, self.open(con, Path(scratch)) as table:
            lines = np.fromiter((table.locate(row)[2] for row in range(table.rows)), np.int64, table.rows)
            files = [table.locate(start)[:2] for start in table.starts if start < table.rows]
            np.savez(folder / _PLACES, lines=lines, files=files, starts=table.starts[: len(files)])


@contextmanager
def open_file_groups(
    runner: DistributedQuery,
    files: list[Path],
    versions: list[str],
    options: FormatOptions,
    wanted: Mapping[str, str],
    optional: Collection[str],
) -> Iterator[Table]:
    """What is read of a file is kept under its version, which must change whenever the file does."""
    names = short_names(files)
    named = [InputFile(*own, f"{versions[at]}-{at}") for at, own in enumerate(zip(files, names, strict=True))]
    groups = [
        (is_parquet, _FileGroup(some, options, wanted, optional))
        for is_parquet, alike in groupby(named, _is_parquet)
        for some in ([list(alike)] if is_parquet else _cut(list(alike)))
    ]
    makers = [(group.key(runner), group.keep) for is_parquet, group in groups if not is_parquet]
    folders = iter(runner.entries(makers))

    @lru_cache(2)
    def places(number: int) -> dict[str, np.ndarray]:
        group = groups[number][1]
        [folder] = runner.entries([(runner.key(group.key(runner), _PLACES), group.keep_places)])
        with np.load(folder / _PLACES) as stored:
            return dict(stored)

    with ExitStack() as stack:
        tables = [
            stack.enter_context(group.open(runner.con, runner.scratch, SHARD_ROWS))
            if is_parquet
            else _from_the_cache(runner.con, next(folders), partial(places, number))
            for number, (is_parquet, group) in enumerate(groups)
        ]
        table = _joined(tables, table_name(names), list(wanted), runner)
        for name in (name for name in wanted if name in table.absent and name not in optional):
            raise missing_column(name, wanted[name], table.all_columns, names[0])
        yield table


def _is_parquet(file: InputFile) -> bool:
    with file.path.open("rb") as content:
        return content.read(4) == b"PAR1"


def _cut(files: list[InputFile]) -> list[list[InputFile]]:
    groups, size = list[list[InputFile]](), _BYTES_IN_A_GROUP
    for file in files:
        if size >= _BYTES_IN_A_GROUP:
            groups, size = [*groups, []], 0
        groups[-1].append(file)
        size += file.path.stat().st_size
    return groups


def _from_the_cache(con: Connection, folder: Path, places: Callable[[], dict[str, np.ndarray]]) -> Table:
    kept = _Kept.read(folder / _KEPT)

    def locate(position: int) -> tuple[str, str, int]:
        name, counted_in = places()["files"][bisect_right(places()["starts"], position) - 1].tolist()
        return name, counted_in, int(places()["lines"][position])

    step = max(kept.rows, 1) if kept.rows < 2 * SHARD_ROWS else SHARD_ROWS
    batches = [
        replace(own, query=f"FROM {scan([folder / own.query])} WHERE position >= {at} AND position < {at + step}")
        for own in kept.batches
        for at in range(0, max(kept.rows, 1), step)
    ]
    described = kept.rows, kept.points_are_decimal, kept.notes, kept.all_columns
    return Table(con, "", [], batches, *described, locate, kept.starts, absent=frozenset(kept.absent))


def _joined(tables: list[Table], name: str, columns: list[str], runner: DistributedQuery) -> Table:
    starts = [0, *accumulate(table.rows for table in tables)]
    placed, with_columns = list(zip(starts, tables, strict=False)), [table for table in tables if table.all_columns]

    def locate(position: int) -> tuple[str, str, int]:
        start, table = placed[bisect_right(starts, position) - 1]
        return table.locate(position - start)

    batches = [
        replace(batch, query=f"SELECT * REPLACE (position + {start} AS position) FROM ({batch.query})")
        for start, table in [own for own in placed if own[1].rows] or placed[:1]
        for batch in table.batches
    ]
    notes = {about: note for table in reversed(tables) for about, note in reversed(table.notes.items())}
    return Table(
        runner.con,
        name,
        columns,
        batches,
        starts[-1],
        all(table.points_are_decimal for table in tables),
        dict(reversed(notes.items())),
        with_columns[0].all_columns if with_columns else [],
        locate,
        [start + own for start, table in placed for own in table.starts],
        absent=frozenset.intersection(*(table.absent for table in with_columns)) if with_columns else frozenset(),
    )
