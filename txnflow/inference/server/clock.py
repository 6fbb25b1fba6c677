"""The server's clock, which follows the events' times. A few wrong dates cannot move it."""

import time
from collections.abc import Iterable

import numpy as np

from txnflow.config.data import DataConfig
from txnflow.features.periods import DAY, NEVER, SECOND

CLOCK_EVENTS = 1001
"""The clock is the median time of this many recent events, so a batch with a wrong date cannot expire the history."""
_LONGEST_GAP = 30 * DAY
_CONFIRMING_EVENTS = 3
_GRACE = 60 * SECOND
"""An event this far behind the latest few is late."""
_MAX_LATENESS = 7 * DAY
"""An event may be this late and still have its full history."""


class Clock:
    def __init__(self, times: Iterable[int], data: DataConfig) -> None:
        self._times = np.zeros(0, np.int64)
        self._is_unix_time = (data.time_unit or 0) <= SECOND
        self.observe(times)

    def observe(self, times: Iterable[int]) -> None:
        """Times beyond a long gap are trusted only while the last few arrivals all lie beyond it."""
        self._times = np.concatenate([self._times, np.fromiter(times, np.int64)])[-CLOCK_EVENTS:]
        ordered = np.sort(self._times) if len(self._times) else np.array([-NEVER])
        self._median = int(ordered[(len(ordered) - 1) // 2])
        trusted = max(self._median, min(self._times[-_CONFIRMING_EVENTS:].tolist(), default=-NEVER))
        gaps = ((ordered[1:] - ordered[:-1] > _LONGEST_GAP) & (ordered[:-1] >= trusted)).nonzero()[0]
        plausible = ordered[: gaps[0] + 1] if len(gaps) else ordered
        self.now = int(plausible[-1])
        self.late_before = int(plausible[-_CONFIRMING_EVENTS:][0]) - _GRACE

    @property
    def watermark(self) -> int:
        """No event is expected before this time any more.

        The state reaches back from its last event before it, so events that all have one wrong date expire nothing.
        """
        present = min(self._median, round(time.time() * SECOND)) if self._is_unix_time else self._median
        return present - _MAX_LATENESS
