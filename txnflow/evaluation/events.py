"""What the prepare stage's files say about single events."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from txnflow.evaluation.dataset import ScoredExamples
from txnflow.features.column_files import open_columns
from txnflow.features.periods import DAY, NEVER
from txnflow.features.prepared import EVENTS, LABELS, PLACE, SEGMENTS, Segments, events_file, places_between
from txnflow.prediction.anchors import EventInputs
from txnflow.store.executors import Executor


def read_rows(prepared: Path, rows: np.ndarray, columns: list[str]) -> pa.Table:
    """Some columns of the events as they were read."""
    places = open_columns(prepared / LABELS).get(PLACE)
    places = rows if places is None else places[rows]
    order = places.argsort(kind="stable")
    places = places[order]
    parts: list[pa.Table] = []
    start = 0
    for file, group in _row_groups(prepared):
        end = start + file.metadata.row_group(group).num_rows
        in_group = places[slice(*places.searchsorted([start, end]))]
        if len(in_group) or not parts:  # an empty first part gives the schema
            parts.append(file.read_row_group(group, columns).take(in_group - start))
        start = end
    return pa.concat_tables(parts).take(order.argsort(kind="stable"))


def read_amounts(prepared: Path, rows: np.ndarray) -> np.ndarray:
    return np.abs(read_rows(prepared, rows, ["n0"])["n0"].fill_null(0).to_numpy())


def unseen_before(prepared: Path, column: str, rows: np.ndarray, time: int, tasks: Executor) -> np.ndarray:
    """Whether each row has a value in the column that no event before `time` had."""
    coded = read_rows(prepared, rows, [column])[column].combine_chunks().dictionary_encode()
    seen = np.arange(len(coded.dictionary) + 1) == len(coded.dictionary)  # the last stands for no value
    for codes in tasks.map(partial(_seen, coded.dictionary, column, time), _files(prepared)):
        seen[codes] = True
    return ~seen[coded.indices.fill_null(len(coded.dictionary)).to_numpy()]


def _seen(values: pa.Array, column: str, time: int, file: Path) -> np.ndarray:
    with pq.ParquetFile(file) as events:
        parts = [
            part[column].filter(part["time"].to_numpy() < time)
            for part in events.iter_batches(columns=[column, "time"], use_threads=False)
        ]
    earlier = pc.unique(pa.chunked_array(parts))
    return np.flatnonzero(pc.is_in(values, earlier).to_numpy(zero_copy_only=False))


def known_compromised(inputs: EventInputs, events: ScoredExamples, since: int) -> np.ndarray:
    """Whether the entity had a fraud, from `since` on, that was known when the event's day began."""
    sequences = inputs.sequences
    examples = inputs.examples
    first_report = np.full(int(sequences.entity[-1]) + 1, NEVER)
    for recent in places_between(examples.time, since, NEVER):
        frauds = recent[examples.label[recent] == 1]
        np.minimum.at(first_report, sequences.entity[examples.rows(frauds)], examples.known_at[frauds])
    return first_report[events.entity] < events.time // DAY * DAY


def _files(prepared: Path) -> list[Path]:
    segments = Segments.read(prepared / SEGMENTS).rows if (prepared / SEGMENTS).exists() else []
    return [prepared / events_file(number) for number in range(len(segments))] or [prepared / EVENTS]


def _row_groups(prepared: Path) -> Iterator[tuple[pq.ParquetFile, int]]:
    for path in _files(prepared):
        with pq.ParquetFile(path) as file:
            yield from ((file, group) for group in range(file.num_row_groups))
