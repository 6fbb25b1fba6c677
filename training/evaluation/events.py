"""The events that are measured, and what the prepared files say about them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from txnflow.training.evaluation.results import Counts
from txnflow.training.features.periods import DAY, NEVER
from txnflow.training.features.prepared import EVENTS, Examples, Sequences, places_between

Scores = dict[str, np.ndarray]
"""Each arm's probabilities."""


@dataclass(frozen=True)
class Scored:
    """Events in the order of their rows, with their scores."""

    rows: np.ndarray
    label: np.ndarray
    entity: np.ndarray
    time: np.ndarray
    scores: Scores
    amount: np.ndarray | None = None
    """The money at stake: without its sign, and 0 where missing."""
    alerts: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(
        cls, sequences: Sequences, examples: Examples, chosen: np.ndarray, label: np.ndarray, scores: Scores
    ) -> Self:
        """`label` is the examples' `label` or their `target`."""
        rows = examples.rows(chosen)
        return cls(rows, label[chosen], sequences.entity[rows], examples.time[chosen], scores)

    def only(self, which: np.ndarray) -> "Scored":
        scores = {arm: score[which] for arm, score in self.scores.items()}
        amount = None if self.amount is None else self.amount[which]
        alerts = {arm: own[which] for arm, own in self.alerts.items()}
        return Scored(self.rows[which], self.label[which], self.entity[which], self.time[which], scores, amount, alerts)

    def counts(self) -> Counts:
        fraud = self.label == 1
        return Counts(
            events=len(self.rows),
            frauds=int(fraud.sum()),
            entities=len(np.unique(self.entity)),
            entities_with_fraud=len(np.unique(self.entity[fraud])),
        )


def read_rows(prepared: Path, rows: np.ndarray, columns: list[str]) -> pa.Table:
    """Some columns of events.parquet at sorted rows."""
    parts = [
        part.take(rows[slice(*np.searchsorted(rows, [start, start + len(part)]))] - start)
        for start, part in _parts(prepared, columns)
    ]
    return pa.concat_tables(parts)


def read_amounts(prepared: Path, rows: np.ndarray) -> np.ndarray:
    return np.abs(read_rows(prepared, rows, ["n0"])["n0"].fill_null(0).to_numpy())


def unseen_before(prepared: Path, sequences: Sequences, column: str, rows: np.ndarray, time: int) -> np.ndarray:
    """Whether each row has a value in the column that no event before `time` had."""
    values = read_rows(prepared, rows, [column])[column]
    seen = pa.array([], values.type)
    waiting: list[pa.Array] = []
    for start, part in _parts(prepared, [column]):
        waiting.append(pc.unique(part[column].filter(sequences.time[start : start + len(part)] < time)))
        if sum(map(len, waiting)) > len(seen):  # merging only then keeps the whole pass linear
            seen, waiting = pc.unique(pa.chunked_array([seen, *waiting])), []
    known = pc.or_(pc.is_in(values, pa.concat_arrays([seen, *waiting])), values.is_null())
    return ~known.to_numpy().astype(bool)


def known_compromised(sequences: Sequences, examples: Examples, events: Scored, since: int) -> np.ndarray:
    """Whether the entity had a fraud, from `since` on, that was known when the event's day began."""
    first_report = np.full(int(sequences.entity[-1]) + 1, NEVER)
    for recent in places_between(examples.time, since, NEVER):
        frauds = recent[examples.label[recent] == 1]
        np.minimum.at(first_report, sequences.entity[examples.rows(frauds)], examples.known_at[frauds])
    return first_report[events.entity] < events.time // DAY * DAY


def write_predictions(path: Path, prepared: Path, events: Scored, shipped: str, integer_ids: bool) -> None:
    """In order of time, which does not depend on how the source was ordered."""
    ids = read_rows(prepared, events.rows, ["id"])["id"]
    table = pa.table(
        {
            "id": ids.cast(pa.int64() if integer_ids else pa.string()),
            "label": pa.array(events.label, mask=events.label < 0),
            "score": events.scores[shipped],
            **{f"score_{arm}": score for arm, score in events.scores.items()},
        }
    )
    pq.write_table(table.take(np.argsort(events.time, kind="stable")).combine_chunks(), path)


def _parts(prepared: Path, columns: list[str]) -> Iterator[tuple[int, pa.Table]]:
    with pq.ParquetFile(prepared / EVENTS) as file:
        start = 0
        for group in range(file.num_row_groups):
            part = file.read_row_group(group, columns)
            yield start, part
            start += len(part)
