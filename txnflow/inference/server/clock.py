"""The server's clock, which follows the events' times. Wrong dates cannot move it."""

import time
from collections.abc import Iterable

import numpy as np

from txnflow.config.data import DataConfig
from txnflow.features.periods import DAY, NEVER, SECOND

CLOCK_EVENTS = 1001
"""The median time of this many recent events is always trusted, and so is what follows it without an unusual gap."""
_CONFIRMING_EVENTS = 50
"""The present moves past an unusual gap, as after an outage, once this many events in a row lie beyond it."""
_LONGEST_USUAL_GAP = 30 * DAY
_MIN_GAPS = 20
"""Fewer gaps than these do not show what is usual."""
_LONG_PAUSE = 3 * DAY
_GRACE = 60 * SECOND
"""An event this far behind the latest few is late."""
_MAX_LATENESS = 7 * DAY
"""An event may be this late and still have its full history."""


class Clock:
    def __init__(self, times: Iterable[int], data: DataConfig) -> None:
        self._times = np.zeros(0, np.int64)
        self._is_unix_time = (data.time_unit or 0) <= SECOND
        self.resumed_at = -NEVER
        """When events last resumed after a long and unusual pause, which may be a hole in the history."""
        self.observe(times)

    def observe(self, times: Iterable[int]) -> None:
        self._times = np.concatenate([self._times, np.fromiter(times, np.int64)])[-CLOCK_EVENTS:]
        arrived = self._times if len(self._times) else np.array([-NEVER])
        ordered = np.sort(arrived)
        gaps = ordered[1:] - ordered[:-1]
        middle = (len(ordered) - 1) // 2
        self._median = int(ordered[middle])
        usual_gap = _longest_usual_gap(gaps[:middle])

        trusted = max(middle, self._latest_of_today(ordered))
        last_trusted = _last_before_gap(gaps, trusted, max(usual_gap, _GRACE))
        self.late_before = int(ordered[max(0, last_trusted - 2)]) - _GRACE

        confirmed = max(trusted, int(ordered.searchsorted(arrived[-_CONFIRMING_EVENTS:].min())))
        last_confirmed = _last_before_gap(gaps, confirmed, max(usual_gap, DAY))
        self.now = int(ordered[last_confirmed])

        (pauses,) = (gaps[:last_confirmed] > max(usual_gap, _LONG_PAUSE)).nonzero()
        if len(pauses):
            self.resumed_at = int(ordered[pauses[-1] + 1])

    def _latest_of_today(self, ordered: np.ndarray) -> int:
        """The position of the latest time that this machine's clock bears out, or else 0."""
        present = round(time.time() * SECOND)
        first, end = ordered.searchsorted([present - DAY, present + _GRACE]).tolist()
        return end - 1 if self._is_unix_time and first < end else 0

    @property
    def watermark(self) -> int:
        """No event is expected before this time any more.

        The state reaches back from its last event before it, so events that all have one wrong date expire nothing.
        """
        present = min(self._median, round(time.time() * SECOND)) if self._is_unix_time else self._median
        return present - _MAX_LATENESS


def _longest_usual_gap(gaps: np.ndarray) -> int:
    """A multiple of the third longest, since the longest may be outages."""
    if len(gaps) < _MIN_GAPS:
        return _LONGEST_USUAL_GAP
    return min(4 * int(np.partition(gaps, -3)[-3]), _LONGEST_USUAL_GAP)


def _last_before_gap(gaps: np.ndarray, start: int, longest: int) -> int:
    """The position of the last time that follows that at `start` without a gap of over `longest`."""
    (breaks,) = (gaps[start:] > longest).nonzero()
    return start + int(breaks[0]) if len(breaks) else len(gaps)
