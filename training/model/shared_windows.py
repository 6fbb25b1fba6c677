"""How overlapping windows share their work, with the states that each would give alone.

The convolutions before the first attention see only a few events back, so they run once over the events, and again
only for the first few of each window. From the last attention on, only the events that are asked about are computed,
with the few that the remaining convolutions read.
"""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from txnflow.features.windows import concatenated_ranges

KERNEL = 3
_NARROWEST = 4
_FEW_EVENTS = 2_048
A = TypeVar("A")
B = TypeVar("B")


class Alike(NamedTuple, Generic[A]):
    """Windows of about one length. A short one is padded with its last event."""

    events: A
    """[windows, width]: their places among the events that go in."""
    asking: A
    """[windows, tail]: the places in each window that the last attention computes."""
    real: A
    """Which of those, flattened, are no padding."""


class Sharing(NamedTuple, Generic[A]):
    follows: A
    """[events that go in]: 0 where a history begins, else 1."""
    groups: list[Alike[A]]
    tail_follows: A
    """The same for the groups' asking events, one after another."""
    wanted: A
    """Places among those."""

    def map(self, convert: Callable[[A], B]) -> "Sharing[B]":
        groups = [Alike(*map(convert, group)) for group in self.groups]
        return Sharing(convert(self.follows), groups, convert(self.tail_follows), convert(self.wanted))


def attention_span(blocks: Sequence[str]) -> tuple[int, int]:
    """The numbers of the first and the last attention block. Without one, both are past the end."""
    found = [number for number, kind in enumerate(blocks) if kind == "attention"] or [len(blocks)]
    return found[0], found[-1]


def share(
    blocks: Sequence[str], start: np.ndarray, window: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, Sharing[np.ndarray]]:
    """The rows that go in, and the plan. `start` has each window's first row, and `window` each wanted row's window.

    All three rise, and every window has a wanted row.
    """
    first_attention, last_attention = attention_span(blocks)
    before, after = (KERNEL - 1) * first_attention, (KERNEL - 1) * max(0, len(blocks) - last_attention - 1)
    bounds = window.searchsorted(np.arange(len(start) + 1))
    end = wanted[bounds[1:] - 1] + 1
    lengths, skipped = end - start, np.maximum(wanted[bounds[:-1]] - start - after, 0)

    new_from = np.maximum(start, np.concatenate([start[:1], end[:-1]]))
    again = np.where(new_from > start, np.minimum(before, lengths), 0)
    rows = concatenated_ranges(np.concatenate([new_from, start]), np.concatenate([end, start + again]))
    shared_at, again_at = (end - new_from).cumsum() - lengths, len(rows) - again[::-1].cumsum()[::-1]
    follows = np.ones(len(rows), np.int64)
    follows[shared_at[new_from == start]] = follows[again_at[again > 0]] = 0

    groups, tail_at, done = [], np.zeros(len(start), np.int64), 0
    for own in _alike(lengths, lengths - skipped):
        last, tails = lengths[own, None] - 1, (lengths - skipped)[own]
        places, asking = np.minimum(np.arange(last.max() + 1), last), skipped[own, None] + np.arange(tails.max())
        events = places + np.where(places < again[own, None], again_at[own, None], shared_at[own, None])
        groups.append(Alike(events, np.minimum(asking, last), (asking <= last).ravel().nonzero()[0]))
        tail_at[own], done = done + tails.cumsum() - tails, done + tails.sum()
    tail_follows = np.ones(done, np.int64)
    tail_follows[tail_at] = 0
    return rows, Sharing(follows, groups, tail_follows, wanted + (tail_at - start - skipped)[window])


def _alike(lengths: np.ndarray, tails: np.ndarray) -> list[np.ndarray]:
    """Groups in which padding at most doubles a length or a tail."""
    if len(lengths) * lengths.max() <= _FEW_EVENTS:
        return [np.arange(len(lengths))]
    length, tail = (np.ceil(np.log2(np.maximum(own, _NARROWEST))) for own in (lengths, tails))
    kinds = 100 * length + tail
    return [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
