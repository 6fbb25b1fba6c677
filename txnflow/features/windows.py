"""Cutting entities' histories into the windows that the network sees, and choosing those that a step trains on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import Any
from zlib import crc32

import numpy as np

from txnflow.features.periods import DAY
from txnflow.features.prepared import Sequences
from txnflow.features.seeding import SEED_WORDS, seeded_uniforms

PADDING = -1
FORTNIGHT = 14 * DAY
_CHUNK = 1 << 20


def first_row_from(sequences: Sequences, entity: np.ndarray, time: np.ndarray | int) -> np.ndarray:
    """Each entity's first row at or after a time, or its end: a binary search that reads few pages.

    Entities and times are broadcast against each other.
    """
    entity = entity.astype(sequences.entity.dtype)  # else numpy would convert the whole column
    first = sequences.entity.searchsorted(entity)
    end = sequences.entity.searchsorted(entity, "right")
    return search_times(sequences, first, end, time)


def search_times(sequences: Sequences, first: np.ndarray, end: np.ndarray, time: np.ndarray | int) -> np.ndarray:
    """Among the rows [first, end) of one entity, the first at or after a time, or else `end`. All are broadcast."""
    rows = first + np.zeros(np.shape(time), np.int64)
    undecided = end - first
    for _ in range(int(undecided.max(initial=0)).bit_length()):
        step = (undecided + 1) >> 1
        rows += (sequences.time.take(rows + (step - 1)) < time) * step
        undecided = undecided >> 1
    return rows


@dataclass(frozen=True)
class Stream:
    """Stretches of histories laid end to end. Any slice of it is a packed window, so no step works on padding."""

    starts: np.ndarray
    """The first row of each stretch."""
    offsets: np.ndarray
    """Where each stretch begins in the stream, and at last its length."""

    @classmethod
    def of(cls, starts: np.ndarray, ends: np.ndarray) -> "Stream":
        is_nonempty = ends > starts
        return cls(starts[is_nonempty], np.concatenate([[0], np.cumsum((ends - starts)[is_nonempty])]))

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def windows(self, places: np.ndarray, length: int) -> np.ndarray:
        """[windows, length] rows from each place on, wrapping around at the end."""
        first_stretch, last_stretch = self._stretch_at(np.stack([places, places + length - 1]))
        laps, stretch = np.divmod(concatenated_ranges(first_stretch, last_stretch + 1), len(self.starts))
        window_start = np.repeat(places, last_stretch + 1 - first_stretch) - laps * len(self)
        first = np.maximum(self.offsets[stretch], window_start)
        end = np.minimum(self.offsets[stretch + 1], window_start + length)
        to_rows = self.starts[stretch] - self.offsets[stretch]
        return concatenated_ranges(first + to_rows, end + to_rows).reshape(len(places), length)

    def _stretch_at(self, places: np.ndarray) -> np.ndarray:
        """Stretches are counted on through each lap of the stream."""
        laps, places = np.divmod(places, len(self))
        return laps * len(self.starts) + self.offsets.searchsorted(places, "right") - 1

    def places_of(self, rows: np.ndarray) -> np.ndarray:
        stretch = np.searchsorted(self.starts, rows, side="right") - 1
        return self.offsets[stretch] + rows - self.starts[stretch]


def fill_padding(rows: np.ndarray) -> np.ndarray:
    """[windows, length] rows that can all be read: padding points at its window's first row, or else at row 0."""
    is_padding = rows == PADDING
    return np.where(is_padding, rows[:, :1].clip(0), rows) if is_padding.any() else rows


def has_next(sequences: Sequences, rows: np.ndarray) -> np.ndarray:
    """For [windows, length] rows, whether each is followed in its window by the next event of the same history."""
    flat_rows = rows.ravel()
    entity = sequences.entity.take(flat_rows)
    is_followed = flat_rows != PADDING
    is_followed[:-1] &= (flat_rows[1:] == flat_rows[:-1] + 1) & (entity[1:] == entity[:-1])
    is_followed = is_followed.reshape(rows.shape)
    is_followed[:, -1] = False
    return is_followed


def positions(sequences: Sequences, rows: np.ndarray) -> np.ndarray:
    """For [windows, length] rows, how many events of the same history precede each one in its window."""
    bounds = np.append(0, np.flatnonzero(~has_next(sequences, rows)) + 1)
    return (np.arange(rows.size) - bounds[:-1].repeat(bounds[1:] - bounds[:-1])).reshape(rows.shape)


def concatenated_ranges(first: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The ranges [first, end), one after another."""
    counts = end - first
    return np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())


@dataclass(frozen=True)
class ScoringWindows:
    """Windows that score given rows. Where one starts depends on the calendar and on a bounded past alone.

    An entity's events in a fortnight are taken half a window at a time. The other half holds the events
    before them, as far back as `lookback` before that fortnight.
    """

    start: np.ndarray
    first: np.ndarray
    """The first of the given rows that each window scores."""
    end: np.ndarray

    @classmethod
    def of(cls, sequences: Sequences, rows: np.ndarray, length: int, lookback: int) -> "ScoringWindows":
        chunks = [rows[at : at + _CHUNK] for at in range(0, max(len(rows), 1), _CHUNK)]
        return cls(*np.concatenate([_cut(sequences, chunk, length, lookback) for chunk in chunks], axis=1))

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, chosen: np.ndarray) -> "ScoringWindows":
        return ScoringWindows(self.start[chosen], self.first[chosen], self.end[chosen])


def _cut(sequences: Sequences, rows: np.ndarray, length: int, lookback: int) -> np.ndarray:
    entity = sequences.entity[rows]
    fortnight = sequences.time[rows] // FORTNIGHT * FORTNIGHT
    is_new = np.ones(len(rows), bool)
    is_new[1:] = (entity[1:] != entity[:-1]) | (fortnight[1:] != fortnight[:-1])
    block = np.cumsum(is_new) - 1
    opening, earliest = first_row_from(sequences, entity[is_new], fortnight[is_new] - [[0], [lookback]])[:, block]
    full_start = _full_window_start(rows, opening, length)
    is_new[1:] |= full_start[1:] != full_start[:-1]
    start = np.maximum(full_start, earliest)
    return np.array([start[is_new], rows[is_new], rows[np.concatenate([is_new[1:], is_new[:1]])] + 1])


def _full_window_start(rows: Any, opening: Any, length: int) -> Any:
    """Where each row's window starts if the history is long enough. `opening` is its fortnight's first row."""
    stride = length // 2
    return opening + (rows - opening) // stride * stride - (length - stride)


def scoring_window_start(sequences: Sequences, row: int, length: int, lookback: int) -> int:
    """`ScoringWindows.start` for a single row, in far fewer calls."""
    first = int(sequences.entity.searchsorted(sequences.entity[row]))
    fortnight = sequences.time.item(row) // FORTNIGHT * FORTNIGHT
    opening, earliest = sequences.time[first:row].searchsorted([fortnight, fortnight - lookback]).tolist()
    return max(_full_window_start(row, first + opening, length), first + earliest)


class RandomStream(IntEnum):
    """What a random number is for. Each purpose has a stream of its own."""

    ORDER = 0
    FRAUDS = 1
    DROPOUT = 2
    WEIGHTS = 3
    EVALUATION = 4
    ASKED = 5
    PRETEXT = 6
    NEXT_EVENT = 7


def generator(seed: int, purpose: RandomStream, *counters: int) -> np.random.Generator:
    return np.random.default_rng([seed, purpose, *counters])


def window_uniforms(sequences: Sequences, rows: np.ndarray, count: int, seed: int, *purpose: int) -> np.ndarray:
    """[windows, count] uniform numbers that depend on a window's events alone, so on no batch and no row's number."""
    present = fill_padding(rows[:, [0, -1]])
    tokens = sequences.tokens.take(present, axis=0).reshape(len(rows), -1)
    signatures = np.concatenate([sequences.time.take(present), tokens], axis=1)
    seeds = np.zeros((len(rows), SEED_WORDS), np.uint32)
    seeds[:, : len(purpose) + 1] = seed, *purpose
    seeds[:, len(purpose) + 1] = [crc32(signature) for signature in signatures]
    return seeded_uniforms(seeds, count)


def _from_epochs(order: Callable[[int], np.ndarray], per_epoch: int, index: np.ndarray) -> np.ndarray:
    """Index into the orders of epochs 0, 1, 2... laid end to end."""
    epochs, offsets = np.divmod(index, per_epoch)
    items = np.zeros(len(index), np.int64)
    for epoch in np.unique(epochs).tolist():
        items[epochs == epoch] = order(epoch)[offsets[epochs == epoch]]
    return items


@dataclass
class Sampler:
    """An epoch covers the stream once, in windows whose order and cut points are drawn afresh."""

    stream: Stream
    length: int
    seed: int
    frauds: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The places in the stream around which `fraud_share` of the windows are drawn instead."""
    fraud_share: float = 0.0

    def __post_init__(self) -> None:
        self._covering = -(-len(self.stream) // self.length)  # the windows that cover the stream
        self._order = lru_cache(1)(self._shuffled)

    @property
    def windows_per_epoch(self) -> int:
        """Counting those drawn around a fraud, which come on top of the epoch's own."""
        return round(self._covering / (1 - self.fraud_share)) if self.fraud_share < 1 else self._covering

    def rows(self, cursor: int, count: int) -> np.ndarray:
        """The [count, length] rows of the batch that follows the first `cursor` windows."""
        index = np.arange(cursor, cursor + count + 1)
        frauds_before = np.floor(index * self.fraud_share).astype(np.int64)
        around_fraud = np.diff(frauds_before) > 0
        places = _from_epochs(self._order, self._covering, (index - frauds_before)[:-1])
        if fraud_windows := int(around_fraud.sum()):
            random = generator(self.seed, RandomStream.FRAUDS, cursor)
            # In the later half of its window, as when it is scored.
            behind = random.integers(self.length // 2, self.length, fraud_windows)
            places[around_fraud] = random.choice(self.frauds, fraud_windows) - behind
        return self.stream.windows(places, self.length)

    def _shuffled(self, epoch: int) -> np.ndarray:
        random = generator(self.seed, RandomStream.ORDER, epoch)
        return random.integers(self.length) + random.permutation(self._covering) * self.length


@dataclass
class ExampleSampler:
    """An epoch has each example once, in an order that is drawn afresh."""

    examples: np.ndarray
    seed: int

    def __post_init__(self) -> None:
        self._order = lru_cache(1)(self._shuffled)

    @property
    def windows_per_epoch(self) -> int:
        return len(self.examples)

    def rows(self, cursor: int, count: int) -> np.ndarray:
        """[count, 1]: where other batches have a window's rows, this has an example's number."""
        return _from_epochs(self._order, len(self.examples), np.arange(cursor, cursor + count))[:, None]

    def _shuffled(self, epoch: int) -> np.ndarray:
        return generator(self.seed, RandomStream.ORDER, epoch).permutation(self.examples)
