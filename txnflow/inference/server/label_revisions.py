"""How a label that arrives changes an event's, and when it counts. `encoding/label_times.py` says the same of files."""

from collections.abc import Sequence

import numpy as np

from txnflow.features.event_aggregates import LATEST_REPORT
from txnflow.features.periods import DAY, NEVER

Verdict = tuple[int | None, int | None]
"""A label, and when it became known. One that came with its event has no time, and counts after the label delay."""
WHEN_DUE = NEVER
"""The same, for a label that was reported by itself."""


def is_too_early(known_at: int | None, time: int) -> bool:
    return known_at is not None and known_at <= time - DAY


def revised(old: Verdict, new: Verdict, time: int | None, delay: int) -> Verdict:
    """Of two reports that agree the earlier counts, and of two that differ the newer. `time` is the event's."""
    label, known_at = new
    if known_at is not None and time is not None and known_at < time:
        # A date without a time of day is midnight, which is before the events of that very day.
        known_at = WHEN_DUE if is_too_early(known_at, time) else known_at + DAY
    times = [own for own in (known_at, old[1] if old[0] == label else None) if own is not None]
    return label, min(
        times, default=None, key=lambda own: time + delay if own == WHEN_DUE and time is not None else own
    )


def verdict_times(
    time: np.ndarray, label: Sequence[int | None], known_at: Sequence[int | None], delay: int, unlisted: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """When each event was cleared, and when it was known as a fraud. `unlisted` stands for a missing label."""
    known = due = time + delay
    verdict = np.array(label if unlisted is None else [unlisted if own is None else own for own in label], np.float32)
    if known_at.count(None) < len(known_at):
        known = np.array(
            [usual if own in (None, WHEN_DUE) else own for own, usual in zip(known_at, due.tolist(), strict=True)]
        )
    cleared = np.where((verdict == 0) & (known <= due + LATEST_REPORT), known, NEVER)
    return np.where((verdict == 1) & (known > due), due, cleared), np.where(verdict == 1, known, NEVER)
