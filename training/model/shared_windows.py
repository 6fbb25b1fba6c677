"""Sharing computation between overlapping windows, with the same states that each would give alone.

The convolutions before the first attention see only a few events back, so they run once over the events, and again
only for the first few of each window. From the last attention on, only a window's tail is computed: the events whose
states are wanted, and the few that the remaining convolutions read.
"""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from txnflow.features.windows import concatenated_ranges

KERNEL = 3
_MIN_GROUP_WIDTH = 4
_FEW_EVENTS = 2_048
A = TypeVar("A")
B = TypeVar("B")


class WindowGroup(NamedTuple, Generic[A]):
    """Windows of similar length. A short one is padded with its last event."""

    events: A
    """[windows, width]: their indices among the input events."""
    queries: A
    """[windows, tail]: the positions in each window that the last attention computes."""
    unpadded: A
    """The indices of the flattened queries that are not padding."""


class SharingPlan(NamedTuple, Generic[A]):
    follows: A
    """[input events]: 0 where a history begins, else 1."""
    groups: list[WindowGroup[A]]
    tail_follows: A
    """The same for the groups' queries, one after another."""
    wanted: A
    """The indices, among those queries, of the events whose states are returned."""

    def map(self, convert: Callable[[A], B]) -> "SharingPlan[B]":
        groups = [WindowGroup(*map(convert, group)) for group in self.groups]
        return SharingPlan(convert(self.follows), groups, convert(self.tail_follows), convert(self.wanted))


def attention_span(blocks: Sequence[str]) -> tuple[int, int]:
    """The indices of the first and the last attention block. Without one, both are past the end."""
    indices = [index for index, kind in enumerate(blocks) if kind == "attention"] or [len(blocks)]
    return indices[0], indices[-1]


def plan_sharing(
    blocks: Sequence[str], start: np.ndarray, window: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, SharingPlan[np.ndarray]]:
    """The input rows and the plan. `start` has each window's first row, and `window` each wanted row's window.

    All three are sorted, and every window has a wanted row.
    """
    first_attention, last_attention = attention_span(blocks)
    reach_before = (KERNEL - 1) * first_attention
    reach_after = (KERNEL - 1) * max(0, len(blocks) - last_attention - 1)
    bounds = window.searchsorted(np.arange(len(start) + 1))
    end = wanted[bounds[1:] - 1] + 1
    lengths = end - start
    skipped = np.maximum(wanted[bounds[:-1]] - start - reach_after, 0)
    tails = lengths - skipped

    # The input is every row once, and then again the first rows of each window that overlaps the one before.
    first_new = np.maximum(start, np.concatenate([start[:1], end[:-1]]))
    repeated = np.where(first_new > start, np.minimum(reach_before, lengths), 0)
    rows = concatenated_ranges(np.concatenate([first_new, start]), np.concatenate([end, start + repeated]))
    shared_at = (end - first_new).cumsum() - lengths
    repeated_at = len(rows) - repeated[::-1].cumsum()[::-1]
    follows = np.ones(len(rows), np.int64)
    follows[shared_at[first_new == start]] = follows[repeated_at[repeated > 0]] = 0

    groups = []
    tail_at = np.zeros(len(start), np.int64)
    query_count = 0
    for members in _group_by_length(lengths, tails):
        last = lengths[members, None] - 1
        positions = np.minimum(np.arange(last.max() + 1), last)
        queries = skipped[members, None] + np.arange(tails[members].max())
        offsets = np.where(positions < repeated[members, None], repeated_at[members, None], shared_at[members, None])
        groups.append(WindowGroup(offsets + positions, np.minimum(queries, last), np.flatnonzero(queries <= last)))
        tail_at[members] = query_count + tails[members].cumsum() - tails[members]
        query_count += tails[members].sum()
    tail_follows = np.ones(query_count, np.int64)
    tail_follows[tail_at] = 0
    return rows, SharingPlan(follows, groups, tail_follows, wanted + (tail_at - start - skipped)[window])


def _group_by_length(lengths: np.ndarray, tails: np.ndarray) -> list[np.ndarray]:
    """Groups of windows in which padding at most doubles a length or a tail."""
    if len(lengths) * lengths.max() <= _FEW_EVENTS:
        return [np.arange(len(lengths))]
    log_lengths, log_tails = np.ceil(np.log2(np.maximum([lengths, tails], _MIN_GROUP_WIDTH)))
    buckets = 100 * log_lengths + log_tails
    return [np.flatnonzero(buckets == bucket) for bucket in np.unique(buckets)]
