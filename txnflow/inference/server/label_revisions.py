"""How a new report revises an event's label, and from when it counts. `label_times.py` does the same for files."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from txnflow.features.event_aggregates import LATEST_REPORT
from txnflow.features.periods import DAY, NEVER

AFTER_DELAY = NEVER
"""The `known_at` of a label that was reported without a time. It counts after the label delay."""
UNDATED = (None, AFTER_DELAY)


class LabelRevision(NamedTuple):
    label: int | None = None
    known_at: int | None = None
    """None for a label that came with its event, which also counts after the label delay."""


LabelReport = tuple[str, LabelRevision]
"""An event's id, and what is reported about it."""


def is_too_early(known_at: int | None, event_time: int) -> bool:
    return known_at is not None and known_at <= event_time - DAY


def revise(old: LabelRevision, new: LabelRevision, event_time: int | None, delay: int) -> LabelRevision:
    """Of two reports that agree the earlier one counts, and of two that differ the newer one."""
    known_at = new.known_at
    if known_at is not None and event_time is not None and known_at < event_time:
        # A date without a time of day is midnight, which is before the events of that very day.
        known_at = AFTER_DELAY if is_too_early(known_at, event_time) else known_at + DAY
    times = [time for time in (known_at, old.known_at if old.label == new.label else None) if time is not None]
    due = AFTER_DELAY if event_time is None else event_time + delay
    return LabelRevision(new.label, min(times, default=None, key=lambda time: due if time == AFTER_DELAY else time))


def label_times(
    time: np.ndarray, labels: Sequence[int | None], known_at: Sequence[int | None], delay: int, default: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """When each event was cleared, and when it was known to be a fraud. `default` replaces a missing label."""
    if default is not None:
        labels = [default if label is None else label for label in labels]
    label = np.array(labels, np.float32)
    known = due = time + delay
    if known_at.count(None) < len(known_at):
        pairs = zip(known_at, due.tolist(), strict=True)
        known = np.array([due_at if reported in UNDATED else reported for reported, due_at in pairs])
    cleared = np.where((label == 0) & (known <= due + LATEST_REPORT), known, NEVER)
    return np.where((label == 1) & (known > due), due, cleared), np.where(label == 1, known, NEVER)
