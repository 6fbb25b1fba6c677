"""The events that examples at cutoffs see, and statistics of them.

An entity's cutoffs share one copy of its events, and each example is a range of that copy. Sums run in order over an
example's own range, so a value does not depend on which other examples were computed with it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from txnflow.features.periods import DAY
from txnflow.features.prepared import Sequences
from txnflow.features.tokenizer import MISSING
from txnflow.features.windows import concatenated_ranges

_ROWS_AT_ONCE = 1 << 20
_EXAMPLES_AT_ONCE = 1 << 11


def divide(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    """NaN where there is nothing to divide by."""
    return total / np.where(count > 0, count, np.nan)


@dataclass(frozen=True)
class Ranges:
    """For each example, the places [start, stop) of some array. Ranges may overlap."""

    start: np.ndarray
    stop: np.ndarray

    @classmethod
    def consecutive(cls, counts: np.ndarray) -> Self:
        stop = np.cumsum(counts)
        return cls(stop - counts, stop)

    @cached_property
    def count(self) -> np.ndarray:
        return self.stop - self.start

    @cached_property
    def places(self) -> np.ndarray:
        """One example's places after another's."""
        return concatenated_ranges(self.start, self.stop)

    def repeat(self, values: np.ndarray) -> np.ndarray:
        """Each example's value at each of its `places`."""
        return np.repeat(values, self.count)

    def where(self, mask: np.ndarray) -> "Ranges":
        """The same ranges in `array[mask]`."""
        if mask.all():
            return self
        kept = np.flatnonzero(mask)
        return Ranges(kept.searchsorted(self.start), kept.searchsorted(self.stop))

    def share(self, mask: np.ndarray) -> np.ndarray:
        return divide(self.where(mask).count, self.count)

    def total(self, values: np.ndarray) -> np.ndarray:
        places, weights, bounds = self._membership
        return csr_array((weights, places, bounds), (len(self.start), len(values))) @ values

    def histogram(self, cell: np.ndarray, cells: int, weights: np.ndarray | None = None) -> np.ndarray:
        """[examples, cells]: the places in each cell, or the sum of their weights."""
        examples = len(self.start)
        flat_cell = self.repeat(np.arange(examples) * cells) + cell[self.places]
        weights = None if weights is None else weights[self.places]
        return np.bincount(flat_cell, weights, examples * cells).reshape(examples, cells)

    @cached_property
    def _membership(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.places, np.ones(len(self.places)), np.append(0, np.cumsum(self.count))


@dataclass(frozen=True)
class Values:
    """Some numbers for each example, oldest first. A statistic of none is NaN."""

    ranges: Ranges
    values: np.ndarray

    @classmethod
    def where(cls, ranges: Ranges, values: np.ndarray, mask: np.ndarray) -> Self:
        return cls(ranges.where(mask), values[mask])

    @property
    def count(self) -> np.ndarray:
        return self.ranges.count

    @cached_property
    def mean(self) -> np.ndarray:
        return divide(self.ranges.total(self.values), self.count)

    @property
    def deviation(self) -> np.ndarray:
        squares = (self.values[self.ranges.places] - self.ranges.repeat(self.mean)) ** 2
        return np.sqrt(Values(Ranges.consecutive(self.count), squares).mean)

    def extreme(self, reduction: np.ufunc) -> np.ndarray:
        bounds = np.column_stack([self.ranges.start, self.ranges.stop]).ravel()
        return np.where(self.count > 0, reduction.reduceat(self._padded, bounds)[::2], np.nan)

    def earliest(self) -> np.ndarray:
        return self._padded[np.where(self.count > 0, self.ranges.start, -1)]

    def latest(self, back: int = 1) -> np.ndarray:
        return self._padded[np.where(self.count >= back, self.ranges.stop - back, -1)]

    def statistics(self) -> dict[str, np.ndarray]:
        return {"mean": self.mean, "least": self.extreme(np.minimum), "largest": self.extreme(np.maximum)}

    def all_statistics(self) -> dict[str, np.ndarray]:
        return self.statistics() | {"deviation": self.deviation, "last": self.latest()}

    @cached_property
    def _padded(self) -> np.ndarray:
        return np.append(self.values, np.nan)


class DistinctValues(NamedTuple):
    """An entry for each value of a category that an example has seen."""

    ranges: Ranges
    token: np.ndarray
    times: np.ndarray
    """How many of the example's events have it."""
    age: np.ndarray
    """The days since the last of them."""


@dataclass(frozen=True)
class Histories:
    """The rows [first, end) of some examples. Arrays of events, such as `time` and masks, follow `rows`."""

    sequences: Sequences
    first: np.ndarray
    end: np.ndarray
    cutoff: np.ndarray

    def chunks(self) -> Iterator["Histories"]:
        """Slices of the examples that are small enough to hold in memory."""
        start = 0
        total = np.cumsum(self.end - self.first)
        while start < len(total):
            within_limit = int(np.searchsorted(total, total[start] + _ROWS_AT_ONCE, side="right"))
            end = min(within_limit, start + _EXAMPLES_AT_ONCE)
            yield self[start:end]
            start = end

    def __getitem__(self, chosen: slice | np.ndarray) -> "Histories":
        return Histories(self.sequences, self.first[chosen], self.end[chosen], self.cutoff[chosen])

    def __len__(self) -> int:
        return len(self.cutoff)

    @cached_property
    def _starts_copy(self) -> np.ndarray:
        """Neighbouring examples with the same first row share a copy of the longest of their histories."""
        return np.diff(self.first, prepend=-1) != 0

    @cached_property
    def _copies(self) -> Ranges:
        leaders = np.flatnonzero(self._starts_copy)
        return Ranges(self.first[leaders], np.maximum.reduceat(self.end, leaders))

    @property
    def rows(self) -> np.ndarray:
        return self._copies.places

    @cached_property
    def events(self) -> Ranges:
        """Each example's places in `rows`."""
        start = Ranges.consecutive(self._copies.count).start[np.cumsum(self._starts_copy) - 1]
        return Ranges(start, start + self.end - self.first)

    @cached_property
    def time(self) -> np.ndarray:
        return self.sequences.time[self.rows]

    @cached_property
    def has_previous(self) -> np.ndarray:
        return self.rows != self._copies.repeat(self._copies.start)

    @cached_property
    def starts_visit(self) -> np.ndarray:
        return ~self.has_previous | (np.diff(self.time, prepend=0) != 0)

    @cached_property
    def starts_day(self) -> np.ndarray:
        return ~self.has_previous | (np.diff(self.time // DAY, prepend=0) != 0)

    def within(self, days: int) -> Ranges:
        """The events that are no older than this."""
        if days not in self._windows:
            since = self.cutoff - days * DAY
            start = self.events.start
            stop = self.events.stop
            for bit in reversed(range(int(self.events.count.max(initial=0)).bit_length())):  # a binary search
                probe = start + (1 << bit) - 1
                is_older = (probe < stop) & (self.time.take(probe, mode="clip") < since)
                start = np.where(is_older, probe + 1, start)
            self._windows[days] = Ranges(start, stop)
        return self._windows[days]

    @cached_property
    def _windows(self) -> dict[int, Ranges]:
        return {}

    def ages(self, mask: np.ndarray) -> Values:
        """The days from each of the masked events to the cutoff."""
        chosen = self.events.where(mask)
        ages = (chosen.repeat(self.cutoff) - self.time[mask][chosen.places]) / DAY
        return Values(Ranges.consecutive(chosen.count), ages)

    @cached_property
    def visit_ages(self) -> Values:
        return self.ages(self.starts_visit)

    @cached_property
    def day_ages(self) -> Values:
        """The age of each active day's first event."""
        return self.ages(self.starts_day)

    @cached_property
    def gaps(self) -> Values:
        """The days from one active day's last event to the next one's first."""
        follows_gap = self.starts_day & self.has_previous
        chosen = self.events.where(follows_gap)
        places = np.flatnonzero(follows_gap)[chosen.places]
        cutoff = chosen.repeat(self.cutoff)
        gaps = (cutoff - self.time[places - 1]) / DAY - (cutoff - self.time[places]) / DAY
        return Values(Ranges.consecutive(chosen.count), gaps)

    def day_totals(self, values: np.ndarray) -> Values:
        """The sum of the events' values on each active day. A cutoff may cut its last day short."""
        days = self.events.where(self.starts_day)
        bounds = np.append(np.flatnonzero(self.starts_day), len(self.rows))
        stop = np.minimum(bounds[days.places + 1], days.repeat(self.events.stop))
        return Values(self.day_ages.ranges, Ranges(bounds[days.places], stop).total(values))

    def distinct(self, tokens: np.ndarray) -> DistinctValues:
        """Its size follows the events, not the vocabulary."""
        order = np.argsort(tokens.astype(np.min_scalar_type(tokens.max(initial=0))), kind="stable")
        copy = np.cumsum(~self.has_previous)
        is_repeat = np.zeros(len(order), bool)
        is_repeat[1:] = (np.diff(tokens[order]) == 0) & (np.diff(copy[order]) == 0)
        rank = np.arange(len(order))
        times_so_far = np.empty_like(order)
        times_so_far[order] = rank + 1 - np.maximum.accumulate(np.where(is_repeat, 0, rank))
        next_place = np.empty_like(order)
        next_place[order] = np.where(np.roll(is_repeat, -1), np.roll(order, -1), len(order))
        next_place[tokens == MISSING] = 0

        events = self.events
        is_last = next_place[events.places] >= events.repeat(events.stop)
        ranges = Ranges.consecutive(events.count).where(is_last)
        last = events.places[is_last]
        age = (ranges.repeat(self.cutoff) - self.time[last]) / DAY
        return DistinctValues(ranges, tokens[last], times_so_far[last], age)
