"""Parquet and Arrow files. A field of a struct is the column `outer.inner`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.training.errors import DataError
from txnflow.training.sources.headers import quoted
from txnflow.training.sources.unpack import PlainFile

_ADDED_BY_DUCKDB = {"file_row_number", "file_index", ""}


@dataclass(frozen=True)
class ParquetScan:
    """Some columns of a file, in a form that DuckDB reads in place."""

    path: Path
    rows: int
    columns: tuple[tuple[str, str], ...]
    """The name in `path` and the Arrow type of each."""


def column_types(file: PlainFile) -> list[tuple[str, pa.DataType]]:
    with _reading(file):
        schema = _flat(pa.Table.from_batches([], _schema(file))).schema
    return [(column.name, column.type) for column in schema]


def scan_columns(file: PlainFile, picks: Sequence[int]) -> ParquetScan:
    """The file itself where DuckDB can address the columns, else a copy of just those."""
    columns = column_types(file)
    for name, kind in (columns[pick] for pick in picks):
        if pa.types.is_nested(kind):
            raise DataError(
                f"{file.name}: column {quoted(name)} holds {kind}, not single values. Leave it out of the config."
            )
    with _reading(file):
        if file.kind == "parquet":
            with pq.ParquetFile(file.path) as parquet:
                top, rows = parquet.schema_arrow.names, parquet.metadata.num_rows
            distinct = {name.lower() for name in top if "\0" not in name} - _ADDED_BY_DUCKDB
            chosen = tuple((columns[pick][0], str(columns[pick][1])) for pick in picks)
            if len(distinct) == len(top) and all(name in top for name, _ in chosen):
                return ParquetScan(file.path, rows, chosen)

        schema = pa.schema([(f"c{index}", _storable(columns[pick][1])) for index, pick in enumerate(picks)])
        copy, rows = file.path.with_suffix(".parquet"), 0
        with pq.ParquetWriter(copy, schema) as writer:
            for batch in _batches(file):
                table = _flat(pa.Table.from_batches([batch])).select(picks)
                writer.write_table(table.rename_columns(schema.names).cast(schema), row_group_size=1 << 17)
                rows += len(batch)
    return ParquetScan(copy, rows, tuple((column.name, str(column.type)) for column in schema))


def _storable(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return kind.value_type
    return pa.string() if pa.types.is_null(kind) or pa.types.is_string_view(kind) else kind


def _flat(table: pa.Table) -> pa.Table:
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table


def _schema(file: PlainFile) -> pa.Schema:
    return pq.read_schema(file.path) if file.kind == "parquet" else _open_arrow(file).schema


def _open_arrow(file: PlainFile) -> pa.RecordBatchFileReader | pa.RecordBatchStreamReader:
    source = pa.OSFile(str(file.path))
    is_file = source.read(6) == b"ARROW1"
    source.seek(0)
    return pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)


def _batches(file: PlainFile) -> Iterator[pa.RecordBatch]:
    if file.kind == "parquet":
        with pq.ParquetFile(file.path, pre_buffer=False) as parquet:
            yield from parquet.iter_batches()
    elif isinstance(reader := _open_arrow(file), pa.RecordBatchFileReader):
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
