"""Encoding the `events` table, as tasks over partitions. The result does not depend on how many there are.

1. By entity: sort, encode the fields, compute the entities' context, and deal the events out by counterparty.
2. By a hash of each counterparty: compute its context.
3. By entity again: add the habits, and put each row's context together.

The files are in order of entity, so an entity's partition is a range, and writes one stretch of each file. Tasks share
nothing but a folder. One that has finished leaves a mark there, and is not run again.
"""

import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.training.cluster.executors import Executor
from txnflow.training.config import Config
from txnflow.training.encoding.events import Selection, ordered_events
from txnflow.training.features.context import habits
from txnflow.training.features.filling import BATCH_ROWS, encode, grouped_context, label_layout, sequence_layout
from txnflow.training.features.passes import Pass, context_names
from txnflow.training.features.prepared import EVENTS, LABELS, SEQUENCES, Sequences, create_columns, write_rows
from txnflow.training.features.tokenizer import Tokenizer
from txnflow.training.sources.database import Connection, connect, literal, one
from txnflow.training.sources.spooling import row_groups
from txnflow.training.store.files import replacing, sync
from txnflow.training.store.graph import UNFINISHED

_ROWS_IN_A_PARTITION, _FEWEST_ROWS = 500_000, 50_000
_MOST_PARTITIONS = 1_000
"""Each reads a piece of every other's output."""
_ASSEMBLED_AT_ONCE = 1 << 14
Task = tuple[Any, ...]
"""The name of a method of `_Work`, and its arguments."""


class _Range(NamedTuple):
    number: int
    start: int
    rows: int
    first_entity: int


@dataclass(frozen=True)
class _Work:
    config: Config
    tokenizer: Tokenizer
    context: list[Pass]
    selection: Selection
    folder: Path
    ranges: list[_Range]
    memory_bytes: int
    is_durable: bool
    """Whether what a task writes survives a power cut. Else its mark is not believed by a later attempt."""

    def run(self, task: Task) -> None:
        name, *arguments = task
        getattr(self, name)(*arguments)
        self.mark(task).touch()

    def mark(self, task: Task) -> Path:
        return self.folder / f"{'-'.join(map(str, task))}.done"

    def by_entity(self, place: int) -> None:
        own = self.ranges[place]
        with connect(self.folder, self.memory_bytes, 1) as con:
            files = sorted((self.folder / "input" / f"part={own.number}").iterdir())
            con.register("events", pa.concat_tables(pq.ParquetFile(file).read(use_threads=False) for file in files))
            batches = self._saved(ordered_events(con, self.config.data, self.selection), place)
            sequences, labels, timeline, attributes = encode(batches, own.rows, self.tokenizer, self.context)
        sequences["entity"] += own.first_entity
        timeline["row"] += own.start
        self._write(SEQUENCES, own.start, sequences)
        self._write(LABELS, own.start, labels)
        del sequences, labels
        for number, each in enumerate(self.context):
            if each.parts and "entity" in each.by:
                self._describe(number, place, timeline, timeline)
            elif each.attributes:
                self._save(f"rows-{number}-{place}", timeline["row"])
                self._save(f"values-{number}-{place}", attributes)
        for column in self._dealt_by():
            present = np.flatnonzero(timeline["keys"][:, column])
            bucket = (timeline["keys"][present, column] % len(self.ranges)).astype(np.int16)
            self._save(f"dealt-{column}-{place}", timeline.take(present[np.argsort(bucket, kind="stable")]))
            self._save(f"ends-{column}-{place}", np.append(0, np.bincount(bucket, minlength=len(self.ranges)).cumsum()))

    def by_counterparty(self, column: int, bucket: int) -> None:
        events = self._gathered(column, bucket)
        for number, each in enumerate(self.context):
            if each.key_columns == [column]:
                self._describe(number, bucket, self._gathered(0, bucket) if each.as_entity else events, events)

    def together(self, place: int) -> None:
        own, sequences = self.ranges[place], Sequences.open(self.folder)
        wanted, pieces = self._load(f"rows-0-{place}"), list[list[tuple[np.ndarray, np.ndarray]]]()
        for number, each in enumerate(self.context):
            is_dealt = bool(each.parts) and "entity" not in each.by
            places = range(len(self.ranges)) if is_dealt else [place] * bool(each.parts or each.attributes)
            pieces.append([self._piece(number, at, own) for at in places])
        for start in range(own.start, own.start + own.rows, _ASSEMBLED_AT_ONCE):
            end, first = min(start + _ASSEMBLED_AT_ONCE, own.start + own.rows), 0
            block = np.full((end - start, len(context_names(self.context))), np.nan, np.float32)
            for each, found in zip(self.context, pieces, strict=True):
                columns = block[:, first : (first := first + len(each.names))]
                if not found and len(rows := wanted[slice(*wanted.searchsorted([start, end]))]):
                    columns[rows - start] = np.concatenate(list(habits(sequences, rows)))
                for rows, values in found:
                    within = slice(*rows.searchsorted([start, end]))
                    columns[rows[within] - start] = values[within]
            write_rows(self.folder / LABELS, start, {"context": block})
        self._write(LABELS, own.start, {})

    def as_read(self) -> None:
        """Its row groups are the same however the rows were partitioned."""
        parts = (pa.ipc.open_stream(pa.OSFile(str(self.folder / f"read-{at}"))) for at in range(len(self.ranges)))
        schema = (first := next(parts)).schema
        with replacing(self.folder / EVENTS, self.is_durable) as file, pq.ParquetWriter(file, schema) as writer:
            for group in filter(len, row_groups(chain(first, chain.from_iterable(parts)), schema, BATCH_ROWS)):
                writer.write_table(group)

    def _dealt_by(self) -> list[int]:
        """The columns of `keys`. The entity is one if a counterparty's past is that of the entity with its id."""
        return [0] * any(each.as_entity for each in self.context) + [
            *range(1, 1 + len(self.config.data.counterparties))
        ]

    def _describe(self, number: int, place: int, events: np.ndarray, asking: np.ndarray) -> None:
        rows, values = grouped_context(self.context[number], events, asking)
        self._save(f"rows-{number}-{place}", rows)
        self._save(f"values-{number}-{place}", values)

    def _gathered(self, column: int, bucket: int) -> np.ndarray:
        ends = (self._load(f"ends-{column}-{place}")[bucket : bucket + 2] for place in range(len(self.ranges)))
        return np.concatenate([self._load(f"dealt-{column}-{at}")[slice(*own)].copy() for at, own in enumerate(ends)])

    def _piece(self, number: int, place: int, own: _Range) -> tuple[np.ndarray, np.ndarray]:
        rows, values = self._load(f"rows-{number}-{place}"), self._load(f"values-{number}-{place}")
        within = slice(*rows.searchsorted([own.start, own.start + own.rows]))
        is_much = within.stop - within.start > own.rows // 4  # a map holds a file open, so only a few stay mapped
        return (rows[within], values[within]) if is_much else (rows[within].copy(), values[within].copy())

    def _saved(self, batches: pa.RecordBatchReader, place: int) -> Iterator[pa.RecordBatch]:
        kept = ["id", *self.selection.also_kept, "entity", "time", *self.config.data.field_columns]
        with (
            replacing(self.folder / f"read-{place}", self.is_durable) as file,
            pa.ipc.new_stream(str(file), pa.schema([batches.schema.field(name) for name in kept])) as writer,
        ):
            for batch in batches:
                writer.write_batch(batch.select(kept))
                yield batch

    def _write(self, name: str, start: int, columns: dict[str, np.ndarray]) -> None:
        write_rows(self.folder / name, start, columns)
        if self.is_durable:
            sync(self.folder / name)

    def _save(self, name: str, array: np.ndarray) -> None:
        with replacing(self.folder / name, self.is_durable) as temporary, temporary.open("wb") as file:
            np.lib.format.write_array_header_2_0(file, np.lib.format.header_data_from_array_1_0(array))
            file.write(array.ravel().view(np.uint8).data)  # numpy's own writing does not say that a disk is full

    def _load(self, name: str) -> np.ndarray:
        return np.asarray(np.load(self.folder / name, mmap_mode="r"))


def encode_events(
    con: Connection,
    config: Config,
    tokenizer: Tokenizer,
    context: list[Pass],
    folder: Path,
    selection: Selection,
    executor: Executor,
    on_progress: Callable[[float], None] = lambda share: None,
    resumes: bool = False,
) -> None:
    """Write sequences.arrow, labels.arrow and events.parquet, and drop the table `events`.

    It must have at least one event before `selection.end`.
    """
    (count,) = one(con, "SELECT count(*) FROM events WHERE time < ?", [selection.end])
    suitable = max(math.ceil(count / _ROWS_IN_A_PARTITION), min(2 * executor.width, count // _FEWEST_ROWS))
    wanted = config.runtime.partitions or min(suitable, _MOST_PARTITIONS)
    # Events are dealt out by DuckDB's hash, which may change between its releases.
    shared = folder / UNFINISHED / f"{wanted}-{duckdb.__version__}"
    ranges = _partition(con, selection.end, count, wanted)
    work = _Work(
        config, tokenizer, context, selection, shared, ranges, executor.memory_bytes, resumes and len(ranges) > 1
    )
    if not (work.is_durable and work.mark(("input",)).exists()):
        shutil.rmtree(folder / UNFINISHED, ignore_errors=True)
        shared.mkdir(parents=True)
        create_columns(shared / SEQUENCES, count, sequence_layout(tokenizer), sparse=True)
        create_columns(shared / LABELS, count, label_layout(context), sparse=True)
        con.execute(
            f"""COPY (FROM events JOIN parts USING (entity) WHERE time < {selection.end})
            TO {literal(str(shared / "input"))} (FORMAT parquet, PARTITION_BY part, COMPRESSION lz4)"""
        )
        for file in filter(Path.is_file, shared.rglob("*")) if work.is_durable else ():
            sync(file)
        work.mark(("input",)).touch()
    con.execute("DROP TABLE parts; DROP TABLE events")

    places = sorted(range(len(ranges)), key=lambda place: -ranges[place].rows)  # the longest first
    parties = range(1, 1 + len(config.data.counterparties))
    rounds: list[list[Task]] = [
        [("by_entity", place) for place in places],
        [("as_read",), *product(["by_counterparty"], parties, range(len(ranges)))],
        [("together", place) for place in places],
    ]
    done, total = 0, sum(map(len, rounds))
    for tasks in rounds:
        left = [task for task in tasks if not work.mark(task).exists()]
        done += len(tasks) - len(left)
        for _ in executor.map(work.run, left):
            on_progress((done := done + 1) / total)
    work.mark(("input",)).unlink()
    for name in (SEQUENCES, LABELS, EVENTS):
        (shared / name).replace(folder / name)
    shutil.rmtree(folder / UNFINISHED, ignore_errors=True)


def _partition(con: Connection, end: int, count: int, wanted: int) -> list[_Range]:
    """Create `parts`, which has each entity's range. One entity can fill several, which leaves fewer."""
    con.execute(
        f"""CREATE TABLE parts AS
        SELECT entity, rows, ((sum(rows) OVER (ORDER BY entity) - rows) * {wanted} // {count})::INT AS part
        FROM (SELECT entity, count(*) AS rows FROM events WHERE time < {end} GROUP BY entity)"""
    )
    sizes = con.execute("SELECT part, sum(rows), count(*) FROM parts GROUP BY part ORDER BY part").fetchall()
    con.execute("ALTER TABLE parts DROP COLUMN rows")
    ranges, start, first_entity = [], 0, 0
    for number, rows, entities in sizes:
        ranges.append(_Range(number, start, rows, first_entity))
        start, first_entity = start + rows, first_entity + entities
    return ranges
