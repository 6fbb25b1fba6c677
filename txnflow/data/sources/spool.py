"""A stream of Arrow batches as Parquet files, in bounded memory."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

Batches = Iterator[pa.RecordBatch]
_ROWS_IN_A_GROUP = 1 << 17


def batches_of(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    """An empty batch comes first, so that a result without rows still has its schema."""
    yield pa.RecordBatch.from_pylist([], reader.schema)
    yield from reader


def streamed(cursor: Any, query: str) -> Batches:
    cursor.execute(query)
    yield from batches_of(cursor.fetch_record_batch())


def table_title(name: str) -> str:
    """A name for a table's copy, by which messages then call it."""
    return " ".join(["table", *re.findall(r"[\w-]+", name[:50])])


def spool(batches: Batches, folder: Path, name: str) -> int:
    """Returns the number of rows. There must be a batch, if only an empty one. Another schema begins another file."""
    rows = 0
    first = next(batches)
    batches = chain([first if len(first) else next(batches, first)], batches)
    for number, (schema, alike) in enumerate(groupby(batches, lambda batch: batch.schema)):
        file = folder / (f"{name}, part {number + 1:04}" if number else name)
        with pq.ParquetWriter(file, schema) as writer:
            for group in row_groups(alike, schema, _ROWS_IN_A_GROUP):
                writer.write_table(group)
                rows += len(group)
    return rows


def row_groups(batches: Iterable[pa.RecordBatch], schema: pa.Schema, size: int) -> Iterator[pa.Table]:
    """Tables of `size` rows, however the batches were cut, and at last the rest, which may be empty."""
    pending = schema.empty_table()
    for batch in batches:
        pending = pa.concat_tables([pending, pa.Table.from_batches([batch])])
        while len(pending) >= size:
            yield pending[:size].combine_chunks()
            pending = pending[size:]
    yield pending.combine_chunks()
