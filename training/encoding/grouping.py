"""Computing context in bounded memory: events stream past sorted by group, and results go back by row."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from duckdb import DuckDBPyConnection

from txnflow.training.encoding.scattering import scatter
from txnflow.training.features.context import ContextSpec, Features, GroupedEvents, acquaintance, standing

BATCH_ROWS = 1 << 17

Compute = Callable[[ContextSpec, GroupedEvents, np.ndarray], Features]
Stream = Iterable[tuple[np.ndarray, np.ndarray]]
"""Batches of rows, sorted by group then time, each with whether a row starts a new group."""


@dataclass(frozen=True)
class Timeline:
    """What context is computed from, by row."""

    entity: np.ndarray
    time: np.ndarray
    amount: np.ndarray
    cleared_at: np.ndarray
    fraud_at: np.ndarray
    wanted: np.ndarray
    """Whether the row gets context. The others are only someone's past."""

    def grouped(self, rows: np.ndarray, group: np.ndarray) -> GroupedEvents:
        return GroupedEvents(group, self.time[rows], self.amount[rows], self.cleared_at[rows], self.fraud_at[rows])


def context_names(spec: ContextSpec, counterparties: list[str]) -> list[str]:
    names = [f"entity: {name}" for name in _names(standing, spec)]
    for counterparty in counterparties:
        names += [f"{counterparty}: {name}" for name in _names(standing, spec)]
        names += [f"entity with {counterparty}: {name}" for name in _names(acquaintance, spec)]
    return names


def fill_context(
    con: DuckDBPyConnection,
    spec: ContextSpec,
    timeline: Timeline,
    events: Path,
    counterparties: int,
    context: np.ndarray,
    on_progress: Callable[[float], None],
) -> None:
    """Fill `context` in the order of `context_names`. Progress counts passes over the events."""
    passes: list[tuple[Compute, Stream]] = [(standing, _by_entity(timeline))]
    for index in range(counterparties):
        passes.append((standing, _by_counterparty(con, timeline, events, f"p{index}", ["party"])))
        passes.append((acquaintance, _by_counterparty(con, timeline, events, f"p{index}", ["party", "entity"])))

    def computed(number: int, compute: Compute, stream: Stream) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        done = 0
        for rows, group, first in _with_their_past(stream, timeline.time, spec.reach):
            asking = first + np.flatnonzero(timeline.wanted[rows[first:]])
            features = compute(spec, timeline.grouped(rows, group), asking)
            yield rows[asking], np.stack([values.astype(np.float32) for _, values in features], axis=1)
            done += len(rows) - first
            on_progress(number + done / len(context))

    column = 0
    for number, (compute, stream) in enumerate(passes):
        width = len(_names(compute, spec))
        scatter(context[:, column : column + width], computed(number, compute, stream), events.parent)
        column += width


def starts_of_groups(batches: Iterable[pa.RecordBatch], keys: list[str]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Each batch, with whether a row's keys differ from those of the row before it."""
    last = None
    for batch in batches:
        starts = np.zeros(len(batch), bool)
        starts[0] = [batch[key][0] for key in keys] != last
        for key in keys:
            starts[1:] |= pc.not_equal(batch[key][1:], batch[key][:-1]).to_numpy(zero_copy_only=False)
        last = [batch[key][-1] for key in keys]
        yield batch, starts


def _names(compute: Compute, spec: ContextSpec) -> list[str]:
    none = np.zeros(0, np.int64)
    return [name for name, _ in compute(spec, GroupedEvents(none, none, np.zeros(0), none, none), none)]


def _by_entity(timeline: Timeline) -> Stream:
    for start in range(0, len(timeline.time), BATCH_ROWS):
        rows = np.arange(start, min(start + BATCH_ROWS, len(timeline.time)))
        yield rows, (rows == 0) | (timeline.entity[rows] != timeline.entity[rows - 1])


def _by_counterparty(con: DuckDBPyConnection, timeline: Timeline, events: Path, column: str, keys: list[str]) -> Stream:
    file = pq.ParquetFile(events)
    party = file.schema_arrow.field(column).type
    schema = pa.schema({"party": party, "entity": pa.int32(), "time": pa.int64(), "row": pa.int64()})

    def unsorted() -> Iterator[pa.RecordBatch]:
        start = 0
        for group in range(file.num_row_groups):
            parties = file.read_row_group(group, [column], use_threads=False)[column].combine_chunks()
            rows = np.arange(start, start + len(parties))
            yield pa.record_batch([parties, timeline.entity[rows], timeline.time[rows], rows], schema=schema)
            start += len(parties)

    con.register("parties", pa.RecordBatchReader.from_batches(schema, unsorted()))
    order = ", ".join(keys)
    query = f"SELECT {order}, row FROM parties WHERE party IS NOT NULL ORDER BY {order}, time, row"
    for batch, starts in starts_of_groups(con.sql(query).to_arrow_reader(BATCH_ROWS), keys):
        yield batch["row"].to_numpy(), starts
    con.unregister("parties")


def _with_their_past(stream: Stream, time: np.ndarray, reach: int) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Rows, their groups, and how many of them are only the recent past of the group that the last batch cut."""
    rows, starts, first = np.zeros(0, np.int64), np.zeros(0, bool), 0
    for new_rows, new_starts in stream:
        rows, starts = np.concatenate([rows, new_rows]), np.concatenate([starts, new_starts])
        if len(rows) < 1.5 * first:  # else a very busy group would have its past gone over again and again
            continue
        group = np.cumsum(starts)
        yield rows, group, first
        rows = rows[group == group[-1]]
        rows = rows[time[rows] >= time[rows[-1]] - reach]
        starts, first = np.zeros(len(rows), bool), len(rows)
    if len(rows) > first:
        yield rows, np.cumsum(starts), first
