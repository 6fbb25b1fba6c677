"""A stream of Arrow batches as Parquet files, in bounded memory."""

from collections.abc import Iterable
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
            held = schema.empty_table()
            for batch in alike:
                held, rows = pa.concat_tables([held, pa.Table.from_batches([batch])]), rows + len(batch)
                while len(held) >= _ROWS_IN_A_GROUP:
                    writer.write_table(held[:_ROWS_IN_A_GROUP].combine_chunks())
                    held = held[_ROWS_IN_A_GROUP:]
            writer.write_table(held.combine_chunks())
    return rows
