"""Reading a query's result from PostgreSQL, with the values that the database itself shows."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from txnflow.data.database import identifier
from txnflow.data.sources.spool import Batches, streamed

_FINITE = "CASE {0} WHEN 'infinity' THEN '9999-12-31' WHEN '-infinity' THEN '0001-01-01' ELSE {0} END"
# The driver gives money in cents, an interval in a type that Parquet lacks, and an infinite time overflowed.
_CONVERSIONS = {
    b"money": "{0}::numeric",
    b"interval": "extract(epoch FROM {0})::float8",
    **dict.fromkeys([b"date", b"timestamp", b"timestamptz"], _FINITE),
}


def read(cursor: Any, subquery: str) -> tuple[object, int, Callable[[], Batches]]:
    """The server hashes the rows in the transaction that reads them, so an unchanged result is not downloaded."""
    cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
    schema = _schema(cursor, "*", subquery)
    numbered = [f"c{index}" for index in range(len(schema))]
    source = f"{subquery} ({', '.join(numbered)})"
    columns = [
        column
        for expression, field in zip(numbered, schema, strict=True)
        for column in _readable(cursor, source, expression, field, field.name)
    ]
    selected = ", ".join(f"{expression} AS {identifier(name)}" for expression, name in columns)
    types = _schema(cursor, selected, source).types
    numeric = [index for index, kind in enumerate(types) if getattr(kind, "type_name", "") == "numeric"]
    scales = "".join(f", coalesce(max(scale({columns[index][0]})), 0)" for index in numeric)
    cursor.execute(f"SELECT count(*), sum(hashtextextended(ROW(asked.*)::text, 0))::text {scales} FROM {source}")
    [(count, total, *largest_scales)] = cursor.fetchall()
    digits = dict(zip(numeric, largest_scales, strict=True))
    mark = [str(schema), selected, count, total]
    return mark, count, lambda: _typed(streamed(cursor, f"SELECT {selected} FROM {source}"), digits)


def _schema(cursor: Any, selected: str, source: str) -> pa.Schema:
    cursor.execute(f"SELECT {selected} FROM {source} LIMIT 0")
    return cursor.fetch_arrow_table().schema


def _readable(cursor: Any, source: str, expression: str, field: pa.Field, name: str) -> Iterator[tuple[str, str]]:
    """SQL for a column in a type that the driver gets right, and its name. A composite gives one for each field."""
    if pa.types.is_struct(field.type) and field.type.num_fields:
        for inner in _schema(cursor, f"({expression}).*", source):
            yield from _readable(
                cursor, source, f"({expression}).{identifier(inner.name)}", inner, f"{name}.{inner.name}"
            )
    elif pa.types.is_list(field.type):
        yield f"{expression}::text[]", name
    elif isinstance(field.type, pa.OpaqueType) and pa.types.is_binary(field.type.storage_type):
        # For a type that it does not know, such as inet, the driver gives the bytes of the wire protocol.
        yield f"nullif(concat({expression}), '')", name
    else:
        yield _CONVERSIONS.get((field.metadata or {}).get(b"POSTGRESQL:type", b""), "{0}").format(expression), name


def _typed(batches: Batches, scales: dict[int, int]) -> Batches:
    """The driver gives NUMERIC as text, in which 1.234 could be taken for a thousand."""
    for batch in batches:
        columns = batch.columns
        for index, scale in scales.items():
            text = columns[index].storage
            columns[index] = pc.if_else(pc.equal(pc.utf8_lower(text), "nan"), None, text)
            with suppress(ValueError):  # one that is infinite, or has more than 38 digits, stays text
                columns[index] = columns[index].cast(pa.decimal128(38, scale))
        yield pa.record_batch(columns, names=batch.schema.names)
