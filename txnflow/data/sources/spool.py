"""A stream of Arrow batches as Parquet files, in bounded memory."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

_ROWS_IN_A_GROUP = 1 << 17


def spool(batches: Iterable[pa.RecordBatch], folder: Path, name: str) -> int:
    """Give the number of rows. There must be a batch, if only an empty one. Another schema begins another file."""
    rows, batches = 0, iter(batches)
    first = next(batches)
    batches = chain([first if len(first) else next(batches, first)], batches)
    for number, (schema, alike) in enumerate(groupby(batches, lambda batch: batch.schema)):
        with pq.ParquetWriter(folder / f"{name}{f'_{number:04}' * bool(number)}.parquet", schema) as writer:
            for group in row_groups(alike, schema, _ROWS_IN_A_GROUP):
                writer.write_table(group)
                rows += len(group)
    return rows


def row_groups(batches: Iterable[pa.RecordBatch], schema: pa.Schema, size: int) -> Iterator[pa.Table]:
    """Tables of `size` rows, however the batches were cut, and at last the rest, which may be empty."""
    held = schema.empty_table()
    for batch in batches:
        held = pa.concat_tables([held, pa.Table.from_batches([batch])])
        while len(held) >= size:
            yield held[:size].combine_chunks()
            held = held[size:]
    yield held.combine_chunks()
