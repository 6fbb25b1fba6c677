"""What the prepare stage writes. Every file has a row per event, ordered by entity, time, then id.

tokenizer.json    the fields, fitted on the training period
periods.json      the split
sequences.arrow   entity, time, tokens, values: all that pretraining reads, and free of labels
labels.arrow      label, target, reported, entity_hash, context
events.parquet    id, position, entity, time, and each named column as it was read (n0.., c0.., p0..)
summary.json      counts per period, and the source's checksums
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from txnflow.training.features.columns import open_columns
from txnflow.training.store.files import Document

TOKENIZER = "tokenizer.json"
PERIODS_FILE = "periods.json"
SEQUENCES = "sequences.arrow"
LABELS = "labels.arrow"
EVENTS = "events.parquet"
SUMMARY = "summary.json"
UNKNOWN = -1
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Sequences:
    entity: np.ndarray
    """[events] int32, counting entities from 0."""
    time: np.ndarray
    """[events] int64."""
    tokens: np.ndarray
    """[events, fields] int32, each field counted from its own 0, which is missing."""
    values: np.ndarray
    """[events, numeric fields] float32, scaled. The numeric fields come first among the fields."""

    @classmethod
    def open(cls, folder: Path) -> "Sequences":
        return cls(**open_columns(folder / SEQUENCES))

    def __len__(self) -> int:
        return len(self.time)

    def chunks(self) -> Iterator[slice]:
        return (slice(start, min(start + _CHUNK, len(self))) for start in range(0, len(self), _CHUNK))

    def rows_between(self, start: int, end: int) -> np.ndarray:
        """The rows whose time is in [start, end), in order."""
        found = [
            part.start + np.flatnonzero((self.time[part] >= start) & (self.time[part] < end)) for part in self.chunks()
        ]
        return np.concatenate(found)


@dataclass(frozen=True)
class Labels:
    label: np.ndarray
    """[events] int8: 0, 1 or UNKNOWN, as known at `as_of`. Only for measuring the test period."""
    target: np.ndarray
    """[events] int8: the label as known when the test starts, or UNKNOWN where nothing may be fitted on it."""
    reported: np.ndarray
    """[events] int64: where `label` is 1, when that became known."""
    entity_hash: np.ndarray
    """[events] uint32 from the entity's name alone, for folds that other entities cannot disturb."""
    context: np.ndarray
    """[events, context features] float32, of order one, NaN where there is nothing to know."""

    @classmethod
    def open(cls, folder: Path) -> "Labels":
        return cls(**open_columns(folder / LABELS))


class PeriodCounts(BaseModel):
    events: int
    positives: int
    """For train and validation, those that may be fitted on."""
    unlabelled: int


class PreparedSummary(Document):
    rows: int
    skipped: int
    entities: int
    integer_ids: bool
    """Whether every id is a plain 64-bit integer, and is written as one."""
    as_of: int
    periods: dict[str, PeriodCounts]
    context: list[str]
    """The name of each context feature."""
    sources: dict[str, list[str]]
    """The SHA-256 of each file that was read, in path order, under `data` and `labels`."""
    formats: dict[str, str] = {}
    """How the source spells dates and numbers, for files that are too small to tell."""
    warnings: list[str] = []
