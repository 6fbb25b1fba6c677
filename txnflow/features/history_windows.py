"""Laying out whole histories for the network, which pools the states of all their positions at a cutoff.

The examples of an entity share its history, because a state depends only on earlier positions. A history that is longer
than the window is read in windows that overlap by half, counted from its beginning.
"""

from collections.abc import Iterator
from itertools import count

import numpy as np

from txnflow.features.periods import DAY
from txnflow.features.prepared import Sequences
from txnflow.features.visits import VisitEncoder, opens_a_visit
from txnflow.features.windows import concatenated_ranges

HALF_LIVES = (7, 45, np.inf)
"""In days. The states are averaged with each of them."""
_LOG_DAYS_WITHOUT_HISTORY = 8.0
_SHORT_WINDOW = 8
_MAX_POOLED_ROWS = 16
"""A batch pools at most this many times the rows that it reads."""


def pooled_width(width: int) -> int:
    """The vectors of `pool_by_age`, and then the total weight for each half-life and the time since the last event."""
    return (len(HALF_LIVES) + 3) * width + len(HALF_LIVES) + 1


def history_batches(first: np.ndarray, end: np.ndarray, rows_per_batch: int) -> list[np.ndarray]:
    """Runs of the examples that see the rows [first, end), each with about so many rows to read."""
    lengths = end - first
    is_shared = np.diff(first, prepend=-1) == 0
    new_rows = np.where(is_shared, np.diff(end, prepend=0).clip(0), lengths)
    batch_numbers = np.cumsum(1 + np.maximum(new_rows, lengths // _MAX_POOLED_ROWS)) // rows_per_batch
    return np.split(np.arange(len(first)), 1 + np.flatnonzero(np.diff(batch_numbers))) if len(first) else []


def history_inputs(
    events: Sequences,
    first: np.ndarray,
    end: np.ndarray,
    cutoff: np.ndarray,
    window: int,
    visits: VisitEncoder | None,
    share: bool = True,
) -> dict[str, np.ndarray]:
    """What the network reads for examples that see the events [first, end). Without `share`, each is read alone."""
    is_alone = np.full(len(first), not share)
    if visits:  # a cutoff within a visit sees only a part of it
        has_next = (end > first) & (end < len(events))
        is_alone[has_next] |= ~opens_a_visit(events, end[has_next])
    keys = np.where(is_alone, len(events) + np.arange(len(first)), first)
    _, owners, history = np.unique(keys, return_index=True, return_inverse=True)
    history_end = first[owners]
    np.maximum.at(history_end, history, end)

    # One history more, of any one event, keeps every array from being empty.
    history_first = np.append(first[owners], 0)
    lengths = np.append(history_end, 1) - history_first
    rows = concatenated_ranges(history_first, history_first + lengths)
    history_numbers = np.repeat(np.arange(len(lengths)), lengths)
    positions = events.take(rows, history_numbers)
    bounds = np.append(0, np.cumsum(lengths))
    example_ends = bounds[history] + end - first
    if visits:
        positions = grouped = visits.group(positions)
        bounds = grouped.starts.searchsorted(bounds)
        example_ends = grouped.starts.searchsorted(example_ends)
    return {
        **positions.inputs(np.arange(len(positions))),
        **_windows(bounds, window, np.append(owners, 0)),
        **_pooling(positions.time, bounds[history], example_ends, cutoff),
    }


def window_groups(batch: dict) -> Iterator[tuple]:
    """For each group of windows in the result of `history_inputs`, their rows and the example that owns each."""
    for group in count():
        if f"window_rows_{group}" not in batch:
            return
        yield batch[f"window_rows_{group}"], batch[f"window_owners_{group}"]


def _windows(bounds: np.ndarray, window: int, owners: np.ndarray) -> dict[str, np.ndarray]:
    """Windows in groups of similar length, and `state_rows`: where each position's state is among their outputs."""
    stride = window // 2
    lengths = np.diff(bounds)
    counts = np.where(lengths > 0, 1 + -(-(lengths - window).clip(0) // stride), 0)
    history = np.repeat(np.arange(len(lengths)), counts)
    index = concatenated_ranges(np.zeros_like(counts), counts)
    starts = bounds[history] + index * stride
    ends = np.minimum(starts + window, bounds[history + 1])
    first_new = np.where(index > 0, starts + window - stride, starts)

    arrays = {}
    state_rows = np.zeros(bounds[-1], np.int64)
    outputs = 0
    length_classes = np.ceil(np.log2((ends - starts).clip(_SHORT_WINDOW)))
    for group, length_class in enumerate(np.unique(length_classes)):
        members = np.flatnonzero(length_classes == length_class)
        rows = starts[members, None] + np.arange((ends - starts)[members].max())
        is_new = (rows >= first_new[members, None]) & (rows < ends[members, None])
        state_rows[rows[is_new]] = outputs + np.flatnonzero(is_new)
        outputs += rows.size
        arrays[f"window_rows_{group}"] = np.minimum(rows, ends[members, None] - 1)
        arrays[f"window_owners_{group}"] = owners[history[members]]
    return arrays | {"state_rows": state_rows}


def _pooling(time: np.ndarray, first: np.ndarray, end: np.ndarray, cutoff: np.ndarray) -> dict[str, np.ndarray]:
    """Each example's positions and their weights. A prior weight of one shrinks the average of a short history."""
    lengths = end - first
    rows = concatenated_ranges(first, end)
    example = np.repeat(np.arange(len(first)), lengths)
    days = (cutoff[example] - time[rows]) / DAY
    weights = np.stack([0.5 ** (days / half_life) for half_life in HALF_LIVES])
    totals = np.stack([np.bincount(example, row, len(first)) for row in weights])
    last = (end - 1).clip(0)
    log_recency = np.where(lengths > 0, np.log1p((cutoff - time[last]).clip(0) / DAY), _LOG_DAYS_WITHOUT_HISTORY)
    return {
        "pooled_rows": rows,
        "pooled_offsets": np.cumsum(lengths) - lengths,
        "pooled_weights": (weights / (totals[:, example] + 1)).astype(np.float32),
        "last_rows": last,
        "has_history": (lengths > 0).astype(np.float32),
        "summaries": np.column_stack([*np.log1p(totals), log_recency]).astype(np.float32),
    }
