"""Any number of files, of any format, as one table."""

import tempfile
import uuid
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

import duckdb

from txnflow.data.database import Connection, identifier, scratch_folder
from txnflow.data.distributed_query import scan
from txnflow.data.file_listing import partition_values, short_names
from txnflow.data.formats import columnar, delimited
from txnflow.data.formats.detection import PlainFile, unpack
from txnflow.data.formats.json_files import open_json
from txnflow.data.formats.staging_table import StagingTable, per_file
from txnflow.data.formats.workbooks import open_workbook
from txnflow.data.headers import (
    FormatOptions,
    RowFile,
    WantedColumns,
    folded,
    looks_like_values,
    loose,
    match_columns,
    missing_column,
    quoted,
)
from txnflow.data.table import Batch, SourceColumn, Table
from txnflow.errors import DataError


@dataclass
class _Part:
    """One file of the table."""

    file: PlainFile
    names: list[str]
    partitions: dict[str, str | None]
    reader: RowFile | None = None
    dialect: delimited.Dialect | None = None
    picks: list[int | None] = field(default_factory=list)
    """For each wanted column its index in `names`, or None where `constants` has its value."""
    constants: list[str | None] = field(default_factory=list)
    rows: int = 0
    lines: Callable[[], Sequence[int]] | None = None


class InputFile(NamedTuple):
    path: Path
    name: str
    """For messages."""
    stem: str
    """For its link, and its unpacked copy."""


def input_files(paths: list[Path], stems: Iterable[str]) -> list[InputFile]:
    return list(map(InputFile, paths, short_names(paths), stems))


def table_name(files: list[InputFile]) -> str:
    return files[0].name if len(files) == 1 else f"{files[0].name} and the files after it"


@contextmanager
def open_files(
    con: Connection, files: list[Path], options: FormatOptions, wanted: WantedColumns, optional: Collection[str]
) -> Iterator[Table]:
    scratch_folder(con).mkdir(exist_ok=True)
    inputs = input_files(files, map(str, range(len(files))))
    with (
        tempfile.TemporaryDirectory(dir=scratch_folder(con)) as folder,
        open_input_files(con, inputs, Path(folder), options, wanted, optional) as table,
    ):
        yield table


@contextmanager
def open_input_files(
    con: Connection,
    files: list[InputFile],
    folder: Path,
    options: FormatOptions,
    wanted: WantedColumns,
    optional: Collection[str],
    most_rows: int | None = None,
    is_complete: bool = True,
) -> Iterator[Table]:
    """Parquet is cut into batches of about `most_rows`.

    Unless the list of files `is_complete`, a key that all its JSON files lack is only absent, and no error.
    """
    parts = [
        _open(unpack(path, name, folder / stem, options.encoding), path, list(wanted or ()), options)
        for path, name, stem in files
    ]
    notes = {part.file.name: f"{part.file.name} is empty." for part in parts if not part.names}
    parts = [part for part in parts if part.names]
    unread: dict[str, str] = {}
    if wanted is None:
        wanted, unread = _every_column(parts)
        optional = list(wanted)
    present = _pick_columns(parts, wanted, optional, is_complete)
    names = list(wanted)

    staging = StagingTable(con, f"staged_{uuid.uuid4().hex}", len(wanted))
    try:
        _stage(staging, parts)
        scans = {i: _scan(part) for i, part in enumerate(parts) if part.reader is None}
        staged = any(part.rows for part in parts if part.reader)
        starts = [0, *accumulate(part.rows for part in parts)]
        batches = [_staged_batch(staging, parts, starts, names)] if staged else []
        batches += _parquet_batches(con, parts, scans, starts, names, most_rows or starts[-1])
        for part in parts:
            notes |= {note: f"{part.file.name} {note}" for note in sorted(part.file.notes - notes.keys())}
        yield Table(
            con,
            name=table_name(files),
            columns=names,
            batches=batches or [_no_rows(names)],
            rows=starts[-1],
            points_are_decimal=all(part.dialect.delimiter == "," for part in parts if part.dialect),
            notes=notes,
            all_columns=parts[0].names if parts else [],
            locate=partial(_locate, parts, starts[:-1]),
            starts=starts[:-1],
            unread=unread,
            absent=frozenset(wanted.keys() - present if parts else ()),
        )
    except duckdb.Error as error:
        raise _name_the_damaged_file(con, parts, error) from None
    finally:
        con.execute(f"DROP TABLE {staging.name}")


def _locate(parts: list[_Part], starts: list[int], position: int) -> tuple[str, str, int]:
    index = bisect_right(starts, position) - 1
    part = parts[index]
    row = position - starts[index]
    if part.reader and part.lines:
        return part.file.name, part.reader.counted_in, part.lines()[row]
    return part.file.name, "row", row + 1


def _open(plain: PlainFile, file: Path, wanted: list[str], options: FormatOptions) -> _Part:
    partitions = partition_values(file)
    if plain.kind == "empty":
        return _Part(plain, [], partitions)
    if plain.kind in ("parquet", "arrow"):
        return _Part(plain, [name for name, _ in columnar.column_types(plain)], partitions)
    dialect = None
    if plain.kind == "json":
        in_folders = {folded(key) for key in partitions}
        reader = open_json(plain, [name for name in wanted if folded(name) not in in_folders])
        row = None if reader.names else next(reader.rows(), None)
        if row and row.problem:
            raise DataError(
                f"{plain.name} line {row.line}: {quoted(row.cells[0])} {row.problem}. Write one object a line."
            )
    elif plain.kind == "workbook":
        reader = open_workbook(plain, wanted, options.sheet)
    else:
        dialect = delimited.sniff(plain, wanted, options.delimiter)
        names = list(dialect.names) if any(dialect.names) else []
        reader = RowFile(names, partial(delimited.read_rows, plain, dialect))
    return _Part(plain, reader.names, partitions, reader, dialect)


def _every_column(parts: list[_Part]) -> tuple[dict[str, str], dict[str, str]]:
    """The columns of all files: those that a config could name, and the others with the reason."""
    names: list[str] = []
    unread: dict[str, str] = {}
    for part in parts:
        match_columns(part.names, [], part.file.name)
        if part.file.kind in ("delimited", "workbook") and looks_like_values(part.names):
            raise _no_header(part)
        types = dict(columnar.column_types(part.file)) if part.reader is None else {}
        earlier = {loose(name): name for name in names}
        in_file = {folded(name) for name in part.names}
        in_folders = [key for key in part.partitions if folded(key) not in in_file]
        for place, name in enumerate([*part.names, *in_folders], 1):
            reason = columnar.why_unread(name, part.names, types.get(name))
            known = name if name in names else earlier.get(loose(name), name)
            if reason:
                unread.setdefault(known if name.strip() else f"column {place}", reason)
            if name.strip() and known not in names:
                names.append(known)
    for part in parts:
        if part.file.kind != "json":  # JSON leaves out a key that is always null
            present = {loose(name) for name in (*part.names, *part.partitions)}
            missing = [name for name in names if loose(name) not in present]
            unread = dict.fromkeys(missing, f"is missing from {part.file.name}") | unread
    return {name: "the table" for name in names if name not in unread}, unread


def _no_header(part: _Part) -> DataError:
    return DataError(
        f"{part.file.name} has no header: it starts with {quoted(', '.join(part.names))}. "
        "Add a first line that names the columns."
    )


def _pick_columns(
    parts: list[_Part], wanted: Mapping[str, str], optional: Collection[str], is_complete: bool
) -> set[str]:
    """Sets each part's `picks` and `constants`. Returns the wanted columns that some file has."""
    present: set[str] = set()
    sparse: dict[str, DataError] = {}
    for part in parts:
        part.picks = match_columns(part.names, list(wanted), part.file.name)
        folders = match_columns(list(part.partitions), list(wanted), f"The path of {part.file.name}")
        values = list(part.partitions.values())
        part.constants = [None if index is None else values[index] for index in folders]
        for name, pick, folder in zip(wanted, part.picks, folders, strict=True):
            if pick is not None or folder is not None:
                present.add(name)
            elif name not in optional:
                if part.reader and looks_like_values(part.names):
                    raise _no_header(part)
                error = missing_column(name, wanted[name], [*part.names, *part.partitions], part.file.name)
                if part.file.kind != "json":
                    raise error
                sparse.setdefault(name, error)  # JSON leaves out a key that is always null
    for name, error in sparse.items():
        if name not in present and is_complete:
            raise error
    return present


def _stage(staging: StagingTable, parts: list[_Part]) -> None:
    def stage(indexes: list[int]) -> None:
        first = parts[indexes[0]]
        assert first.reader
        if first.dialect:
            files = {i: (parts[i].file.path, parts[i].constants) for i in indexes}
            if staging.add_clean_csv(files, first.dialect, first.picks):
                return
        if len(indexes) > 1:  # one untidy file should not slow down the others
            stage(indexes[: len(indexes) // 2])
            stage(indexes[len(indexes) // 2 :])
        else:
            lines = staging.add_rows(indexes[0], first.reader.rows(), first.picks, first.constants)
            first.lines = lambda: lines

    texts = [i for i, part in enumerate(parts) if part.reader]
    for _, alike in groupby(texts, key=lambda i: parts[i].dialect or i):
        stage(list(alike))
    for index, (_, rows) in staging.spans().items():
        part = parts[index]
        part.rows = rows
        if part.dialect and not part.lines:
            part.lines = cache(partial(delimited.line_numbers, part.file, part.dialect, rows))


def _staged_batch(staging: StagingTable, parts: list[_Part], starts: list[int], wanted: list[str]) -> Batch:
    spans = staging.spans()
    shifts = [starts[i] - spans[i][0] if i in spans else 0 for i in range(len(parts))]
    shift = f"{shifts}[file + 1]" if any(shifts) else "0"
    has_types = any(part.file.kind in ("json", "workbook") for part in parts)
    return Batch(
        f"SELECT rowid + {shift} AS position, * FROM {staging.name}",
        {name: SourceColumn(f"v{i}", typed=f"t{i}" if has_types else "false") for i, name in enumerate(wanted)},
    )


def _scan(part: _Part) -> columnar.ParquetScan:
    columns = columnar.scan_columns(part.file, [pick for pick in part.picks if pick is not None] or [0])
    part.rows = sum(columns.groups)
    return columns


def _no_rows(wanted: list[str]) -> Batch:
    texts = "".join(f", NULL::VARCHAR AS {name}" for name in ("problem", "unsplit", "v"))
    return Batch(f"SELECT 0::BIGINT AS position{texts} WHERE false", dict.fromkeys(wanted, SourceColumn("v")))


def _parquet_batches(
    con: Connection,
    parts: list[_Part],
    scans: dict[int, columnar.ParquetScan],
    starts: list[int],
    wanted: list[str],
    most_rows: int,
) -> Iterator[Batch]:
    alike = defaultdict(list)
    for index in scans:
        if parts[index].rows:
            alike[scans[index].columns, tuple(parts[index].picks), tuple(parts[index].names)].append(index)
    for (columns, picks, _), files in alike.items():
        types: list[str] = []
        for indexes, where in _batch_ranges({index: scans[index].groups for index in files}, most_rows):
            stored = iter(columns)
            values = []
            for i, pick in enumerate(picks):
                constants = [parts[index].constants[i] for index in indexes]
                value = per_file(constants) if pick is None else identifier(next(stored)[0])
                values.append(f"{value} AS v{i}")
            query = f"""
                SELECT {", ".join(values)}, NULL::VARCHAR AS problem, NULL::VARCHAR AS unsplit,
                    {per_file([starts[index] for index in indexes])} + file_row_number AS position
                FROM {scan([scans[index].path for index in indexes])} {where}"""
            types = types or [row[1] for row in con.execute(f"DESCRIBE {query}").fetchall()]
            yield Batch(query, {name: SourceColumn(f"v{i}", types[i]) for i, name in enumerate(wanted)}, has_nulls=True)


def _batch_ranges(files: dict[int, list[int]], most_rows: int) -> Iterator[tuple[list[int], str]]:
    """From each file's row groups: small files together, and a large one in ranges, with their WHERE clause."""
    small_files: list[int] = []
    rows = 0
    for index, groups in files.items():
        total = sum(groups)
        if total < 2 * most_rows:
            small_files.append(index)
            rows += total
        else:
            start = 0
            for end in accumulate(groups):
                if end - start >= most_rows or start < end == total:
                    yield [index], f"WHERE file_row_number >= {start} AND file_row_number < {end}"
                    start = end
        if rows >= most_rows:
            yield small_files, ""
            small_files = []
            rows = 0
    if small_files:
        yield small_files, ""


def _name_the_damaged_file(con: Connection, parts: list[_Part], error: duckdb.Error) -> Exception:
    """Damage inside a Parquet file shows only when a query reaches it."""
    if isinstance(error, duckdb.OutOfMemoryException | duckdb.InterruptException):
        return error
    for part in parts:
        if part.file.kind == "parquet":
            try:
                con.execute(f"SELECT max(hash(COLUMNS(*))) FROM {scan([part.file.path])}").fetchall()
            except duckdb.Error as damage:
                cause = str(damage).replace(str(part.file.path), part.file.name).splitlines()[0]
                return DataError(f"{part.file.name} is damaged ({cause}). Export or download it again.")
    return error
