"""What time it is, going by the events. No few of them, however far off their dates, can move it."""

import time
from collections.abc import Iterable

import numpy as np

from txnflow.training.features.periods import DAY, NEVER, SECOND

REMEMBERED = 1001
_PLAUSIBLE = 30 * DAY
_GRACE = 60 * SECOND
LATEST_ARRIVAL = 7 * DAY
"""An event that is no later than this still has all of its past."""


class Clock:
    def __init__(self, times: Iterable[int], is_dated: bool) -> None:
        self._times, self._is_dated = np.zeros(0, np.int64), is_dated
        self.note(times)

    def note(self, times: Iterable[int]) -> None:
        self._times = np.concatenate([self._times, np.fromiter(times, np.int64)])[-REMEMBERED:]
        ordered = np.sort(self._times) if len(self._times) else np.array([-NEVER])
        self._median = int(ordered[(len(ordered) - 1) // 2])
        plausible = ordered[: ordered.searchsorted(self._median + _PLAUSIBLE, "right")]
        self.now = int(plausible[-1])
        """The latest time among the last arrivals that is not far ahead of most."""
        self.late_before = int(plausible[-3:][0]) - _GRACE

    def expired_before(self, reach: int) -> int:
        present = min(self._median, round(time.time() * SECOND)) if self._is_dated else self._median
        return present - reach - LATEST_ARRIVAL
