"""What the prepare stage writes. Every file has a row per event, ordered by entity, time, then id.

tokenizer.json    the fields, fitted on the training period
periods.json      the split
sequences.arrow   entity, time, tokens, values, any ngrams: all that pretraining reads, and free of labels
labels.arrow      label, target, reported, entity_hash, and the point-in-time features as `context`
events.parquet    id, entity, time, and each named column as it was read (n0.., c0.., x0.., p0..)
summary.json      counts per period, and the source's checksums
usual.json        what the events usually look like, for scoring to compare with
context.json      what the point-in-time features take from the training period
attributes.json   how `data.attributes` become features, if there are any
withheld.json     the events that pretraining must skip, if there are any
joins/            what was read of each side table

A large table has its features and events in segments of whole days, which a later day does not change:

segments.json     how many events each has
context/N.arrow   their features, but for the attributes, which are fitted anew each time and lie in labels.arrow
events/N.parquet  as events.parquet

Within a segment the order is that of all files. In labels.arrow, `place` counts through the segments in turn.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel

from txnflow.config.added_fields import Added
from txnflow.features.column_files import Layout, open_columns
from txnflow.features.periods import NEVER
from txnflow.features.tokenizer import MISSING, Tokenizer
from txnflow.store.files import Document

TOKENIZER = "tokenizer.json"
PERIODS_FILE = "periods.json"
SEQUENCES = "sequences.arrow"
LABELS = "labels.arrow"
EVENTS = "events.parquet"
SUMMARY = "summary.json"
WITHHELD = "withheld.json"
JOINS = "joins"
SEGMENTS = "segments.json"
PLACE = "place"
ATTRIBUTE_FEATURES = "attributes"
UNKNOWN = -1
_CHUNK = 1 << 20


class Mask(NamedTuple):
    """Which inputs of some rows are hidden from the network, as if they were missing."""

    fields: np.ndarray
    """[..., fields] bool."""
    ngrams: np.ndarray
    """[..., slots] bool."""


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
    ngrams: np.ndarray | None = field(default=None, kw_only=True)
    """[events, slots] uint16: the hashed n-grams of each text field in turn, padded with 0. None without text."""

    @classmethod
    def open(cls, folder: Path) -> "Sequences":
        return cls(**open_columns(folder / SEQUENCES))

    @staticmethod
    def layout(tokenizer: Tokenizer) -> Layout:
        fields = len(tokenizer.fields)
        layout = {
            "entity": "i4",
            "time": "i8",
            "tokens": ("i4", (fields,)),
            "values": ("f4", (len(tokenizer.numbers),)),
        }
        return layout | ({"ngrams": ("u2", tokenizer.ngram_fields.shape)} if tokenizer.texts else {})

    def __len__(self) -> int:
        return len(self.time)

    def rows_between(self, start: int, end: int) -> np.ndarray:
        return _between(self.time, start, end)

    def take(self, rows: np.ndarray, entity: np.ndarray) -> "Sequences":
        """A copy of some rows, as the histories of the given entities."""
        ngrams = None if self.ngrams is None else self.ngrams.take(rows, axis=0)
        return Sequences(entity, self.time[rows], self.tokens[rows], self.values[rows], ngrams=ngrams)

    def inputs(self, rows: np.ndarray, mask: Mask | None = None) -> dict[str, np.ndarray]:
        """What the network's embedding reads for some rows."""
        tokens = self.tokens.take(rows, axis=0)
        values = self.values.take(rows, axis=0)
        if mask is not None:
            tokens = np.where(mask.fields, MISSING, tokens)
            values = values * ~mask.fields[..., : values.shape[-1]]
        if self.ngrams is None:
            return {"tokens": tokens, "values": values}
        ngrams = self.ngrams.take(rows, axis=0).astype(np.int32)
        return {"tokens": tokens, "values": values, "ngrams": ngrams if mask is None else ngrams * ~mask.ngrams}

    def draw_tokens(self, rows: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """The tokens of one event at each row. Where a row holds several, its uniform number picks one."""
        return self.tokens.take(np.broadcast_to(rows, uniforms.shape), axis=0)


class Segments(Document):
    rows: list[int]


def features_file(number: int) -> str:
    return f"context/{number:04}.arrow"


def events_file(number: int) -> str:
    return f"events/{number:04}.parquet"


class SegmentedFeatures:
    """As much of an array [events, features] as it takes to look up rows."""

    def __init__(self, folder: Path, labels: dict[str, np.ndarray]) -> None:
        self._place = labels[PLACE]
        self._attributes = labels.get(ATTRIBUTE_FEATURES)
        self._starts = np.cumsum([0, *Segments.read(folder / SEGMENTS).rows])
        self._segment = cache(lambda number: open_columns(folder / features_file(number))["context"])

    @property
    def shape(self) -> tuple[int, int]:
        attributes = 0 if self._attributes is None else self._attributes.shape[1]
        return len(self._place), self._segment(0).shape[1] + attributes

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        places = self._place[rows].ravel()
        width = self._segment(0).shape[1]
        features = np.empty((len(places), self.shape[1]), np.float32)
        order = places.argsort(kind="stable")
        bounds = places[order].searchsorted(self._starts)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            in_segment = order[bounds[number] : bounds[number + 1]]
            offsets = places[in_segment] - self._starts[number]
            features[in_segment, :width] = self._segment(number).take(offsets, axis=0)
        if self._attributes is not None:
            features[:, width:] = self._attributes[rows.ravel()]
        return features.reshape(*rows.shape, features.shape[1])


@dataclass(frozen=True)
class Examples:
    """The events that a head scores, in the order of their rows. Code that picks examples passes their numbers."""

    time: np.ndarray
    """[examples] int64."""
    label: np.ndarray
    """[examples] int8: 0, 1 or UNKNOWN, as known at `as_of`. Only for measuring the test period."""
    target: np.ndarray
    """[examples] int8: the label as known when the test starts, or UNKNOWN where nothing may be fitted on it."""
    known_at: np.ndarray
    """[examples] int64: where `label` is 1, when that became known."""
    entity_hash: np.ndarray
    """[examples] uint32 from the entity's name alone, for folds that other entities cannot disturb."""
    context: np.ndarray | SegmentedFeatures
    """[examples, point-in-time features] float32, of order one, NaN where there is nothing to know."""
    row: np.ndarray | None = None
    """[examples]: the last event that each may see. None where every event is an example, which saves an array."""

    @classmethod
    def open(cls, folder: Path) -> "Examples":
        labels = open_columns(folder / LABELS)
        features = SegmentedFeatures(folder, labels) if PLACE in labels else labels["context"]
        time = Sequences.open(folder).time
        return cls(time, labels["label"], labels["target"], labels["reported"], labels["entity_hash"], features)

    def rows(self, chosen: np.ndarray) -> np.ndarray:
        return chosen if self.row is None else self.row[chosen]

    def between(self, start: int, end: int) -> np.ndarray:
        return _between(self.time, start, end)

    def to_fit(self, start: int, end: int) -> np.ndarray:
        """Those of a period that have a target."""
        chosen = self.between(start, end)
        return chosen[self.target[chosen] != UNKNOWN]

    def take(self, chosen: np.ndarray, row: np.ndarray) -> "Examples":
        """A copy of some, in which they end at the given rows."""
        return Examples(**{name: column[chosen] for name, column in vars(self).items() if name != "row"}, row=row)


def places_between(time: np.ndarray, start: int, end: int) -> Iterator[np.ndarray]:
    """The places whose time is in [start, end), in order and in chunks."""
    for at in range(0, len(time), _CHUNK):
        chunk = time[at : at + _CHUNK]
        yield at + np.flatnonzero((chunk >= start) & (chunk < end))


def _between(time: np.ndarray, start: int, end: int) -> np.ndarray:
    return np.concatenate(list(places_between(time, start, end)))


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
    """The name of each point-in-time feature."""
    formula_versions: Annotated[dict[str, int], Added(was={})] = {}
    """Those of the features whose formula is not at version 1."""
    sources: dict[str, list[str]]
    """The SHA-256 of each file that was read, in path order, under `data` and `labels`."""
    formats: dict[str, str] = {}
    """How the source spells dates and numbers, for files that are too small to tell."""
    warnings: list[str] = []


class WithheldEvents(Document):
    """From `since` on, the events of these entities are in the future of a target's test example."""

    entities: list[int] = []
    since: list[int] = []
    digest: str = ""
    """A digest of the same by the entities' names, which tells whether a pinned backbone skipped them too."""

    @classmethod
    def of(cls, folder: Path) -> "WithheldEvents":
        return cls.read(folder / WITHHELD) if (folder / WITHHELD).exists() else cls()

    def limits(self, entities: int) -> np.ndarray:
        """For each entity, the time from which nothing may be trained on."""
        limits = np.full(entities, NEVER)
        limits[self.entities] = self.since
        return limits
