"""Parquet and Arrow, in files or in memory. A field of a struct is the column `outer.inner`."""

import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from txnflow.data.database import Connection
from txnflow.data.formats.detection import PlainFile
from txnflow.data.headers import WantedColumns, match_columns, missing_column, quoted
from txnflow.data.table import Batch, SourceColumn, Table
from txnflow.errors import DataError
from txnflow.store.files import digest

SEVERAL_VALUES = "holds lists or the like, not single values"
_ADDED_BY_DUCKDB = {"file_row_number", "file_index", ""}
_STORED_AS = {
    pa.null().id: pa.string(),
    pa.string_view().id: pa.string(),
    pa.binary_view().id: pa.binary(),
    pa.float16().id: pa.float32(),
}


@dataclass(frozen=True)
class ParquetScan:
    """Some columns of a file, in a form that DuckDB reads in place."""

    path: Path
    groups: list[int]
    """The number of rows in each row group."""
    columns: tuple[tuple[str, str], ...]
    """The name in `path` and the Arrow type of each."""


def column_types(file: PlainFile) -> list[tuple[str, pa.DataType]]:
    with _reading(file):
        schema = pq.read_schema(file.path) if file.kind == "parquet" else _open_arrow(file).schema
        return [(column.name, column.type) for column in _flat(pa.Table.from_batches([], schema)).schema]


def scan_columns(file: PlainFile, picks: Sequence[int]) -> ParquetScan:
    """The file itself where DuckDB can address the columns, else a copy of just those."""
    columns = column_types(file)
    picked = [columns[pick] for pick in picks]
    for name, kind in picked:
        _refuse_nested(file.name, name, kind)
    with _reading(file):
        if file.kind == "parquet":
            with pq.ParquetFile(file.path) as parquet:
                top_level = parquet.schema_arrow.names
                groups = [parquet.metadata.row_group(i).num_rows for i in range(parquet.num_row_groups)]
            distinct = {name.lower() for name in top_level if "\0" not in name} - _ADDED_BY_DUCKDB
            if len(distinct) == len(top_level) and all(name in top_level for name, _ in picked):
                return ParquetScan(file.path, groups, tuple((name, str(kind)) for name, kind in picked))

        schema = pa.schema([(f"c{index}", _storable(kind)) for index, (_, kind) in enumerate(picked)])
        copy = file.path.with_suffix(f".{digest(list(picks))[:12]}.parquet")  # a query's key has the name
        groups = []
        with pq.ParquetWriter(copy, schema) as writer:
            for batch in _batches(file):
                table = _flat(pa.Table.from_batches([batch])).select(picks)
                arrays = list(map(partial(_cast_to_storable, file.name), table.column_names, table.columns))
                writer.write_table(pa.table(arrays, schema=schema), row_group_size=1 << 17)
                groups.append(len(batch))
    return ParquetScan(copy, groups, tuple((column.name, str(column.type)) for column in schema))


@contextmanager
def open_memory(
    con: Connection, name: str, given: pa.Table, wanted: WantedColumns, optional: Collection[str]
) -> Iterator[Table]:
    given = _flat(given)
    names = given.schema.names
    types = given.schema.types
    if wanted is None:
        wanted = {n: "the table" for n, kind in zip(names, types, strict=True) if not why_unread(n, names, kind)}
    arrays = []
    absent = set()
    for column, pick in zip(wanted, match_columns(names, list(wanted), name), strict=True):
        if pick is not None:
            _refuse_nested(name, names[pick], types[pick])
            arrays.append(_cast_to_storable(name, names[pick], given[pick]))
        elif column in optional or not names:
            arrays.append(pa.nulls(len(given), pa.string()))
            absent.add(column)
        else:
            raise missing_column(column, wanted[column], names, name)
    values = [f"v{index}" for index in range(len(arrays))]
    # A copy, since the connection's cursors do not see a registered Arrow table.
    copy = f"memory_{uuid.uuid4().hex}"
    con.from_arrow(pa.table([*arrays, pa.array(np.arange(len(given)))], names=[*values, "position"])).create(copy)
    try:
        kinds = [row[1] for row in con.execute(f"DESCRIBE {copy}").fetchall()]
        columns = dict(zip(wanted, map(SourceColumn, values, kinds), strict=True))
        query = f"SELECT *, NULL::VARCHAR AS problem, NULL::VARCHAR AS unsplit FROM {copy}"
        yield Table(
            con,
            name,
            columns=list(wanted),
            batches=[Batch(query, columns, has_nulls=True)],
            rows=len(given),
            points_are_decimal=True,
            notes={} if names else {name: f"{name} is empty."},
            all_columns=names,
            locate=lambda row: (name, "row", row + 1),
            absent=frozenset(absent if names else ()),
        )
    finally:
        con.execute(f"DROP TABLE {copy}")


def why_unread(name: str, names: list[str], kind: pa.DataType | None) -> str | None:
    """A config can name a column that has single values and a name to itself."""
    if not name.strip():
        return "has no name"
    if names.count(name) > 1:
        return "shares its name with another column"
    return SEVERAL_VALUES if kind is not None and _is_nested(kind) else None


def _refuse_nested(table: str, name: str, kind: pa.DataType) -> None:
    if _is_nested(kind):
        raise DataError(
            f"{table}: column {quoted(name)} holds {kind}, not single values. Leave it out of the config; "
            "or, if it lists events, export a row per event."
        )


def _is_nested(kind: pa.DataType) -> bool:
    return pa.types.is_nested(_storable(kind)) or pa.types.is_interval(_storable(kind))


def _cast_to_storable(table: str, name: str, values: pa.ChunkedArray) -> pa.ChunkedArray:
    kind = _storable(values.type)
    try:
        if pa.types.is_run_end_encoded(values.type):
            values = pc.run_end_decode(values)
        if pa.types.is_dictionary(values.type):  # Polars' categories are views, which Arrow cannot look up
            values = values.cast(pa.dictionary(values.type.index_type, kind))
        return values.cast(kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DataError(
            f"{table}: column {quoted(name)} holds {values.type}, which cannot be read ({error}). Export it as text."
        ) from None


def _storable(kind: pa.DataType) -> pa.DataType:
    """The type that DuckDB would see after a trip through a Parquet file."""
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return _storable(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType) and kind != pa.uuid():
        return _storable(kind.storage_type)
    if pa.types.is_timestamp(kind) and kind.unit in ("s", "ms"):
        return pa.timestamp("us", kind.tz)
    if pa.types.is_decimal(kind):
        fits = 0 <= kind.scale <= kind.precision <= 38
        return pa.decimal128(kind.precision, kind.scale) if fits else pa.float64()
    return pa.int64() if pa.types.is_duration(kind) else _STORED_AS.get(kind.id, kind)


def _flat(table: pa.Table) -> pa.Table:
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table


def _open_arrow(file: PlainFile) -> pa.RecordBatchFileReader | pa.RecordBatchStreamReader:
    source = pa.OSFile(str(file.path))
    is_file = source.read(6) == b"ARROW1"
    source.seek(0)
    return pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)


def _batches(file: PlainFile) -> Iterator[pa.RecordBatch]:
    if file.kind == "parquet":
        with pq.ParquetFile(file.path, pre_buffer=False) as parquet:
            yield from parquet.iter_batches()
        return
    reader = _open_arrow(file)
    if isinstance(reader, pa.RecordBatchFileReader):
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from reader


@contextmanager
def _reading(file: PlainFile) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the disk's fault, not the file's
            raise
        cause = str(error).replace(str(file.path), file.name).splitlines()[0]
        raise DataError(f"{file.name} is cut off or damaged ({cause}). Export or download it again.") from None
