"""What time it is, going by the events. No few of them, however far off their dates, can move it."""

import time
from collections.abc import Iterable

import numpy as np

from txnflow.config.data import DataConfig
from txnflow.features.periods import DAY, NEVER, SECOND

REMEMBERED = 1001
_LONGEST_PAUSE = 30 * DAY
_WITNESSES = 3
_GRACE = 60 * SECOND
_LATEST_ARRIVAL = 7 * DAY


class Clock:
    def __init__(self, times: Iterable[int], data: DataConfig) -> None:
        self.times, self._counts_from_1970 = np.zeros(0, np.int64), (data.time_unit or 0) <= SECOND
        self.note(times)

    def note(self, times: Iterable[int]) -> None:
        """Events beyond a long pause are believed only while the last few arrivals are all there."""
        self.times = np.concatenate([self.times, np.fromiter(times, np.int64)])[-REMEMBERED:]
        ordered = np.sort(self.times) if len(self.times) else np.array([-NEVER])
        self._median = int(ordered[(len(ordered) - 1) // 2])
        believed = max(self._median, min(self.times[-_WITNESSES:].tolist(), default=-NEVER))
        pauses = ((ordered[1:] - ordered[:-1] > _LONGEST_PAUSE) & (ordered[:-1] >= believed)).nonzero()[0]
        plausible = ordered[: pauses[0] + 1] if len(pauses) else ordered
        self.now = int(plausible[-1])
        self.late_before = int(plausible[-_WITNESSES:][0]) - _GRACE

    @property
    def settled(self) -> int:
        """No event is expected before this time any more.

        The state reaches back from its last event before it, so events that all have one wrong date expire nothing.
        """
        present = min(self._median, round(time.time() * SECOND)) if self._counts_from_1970 else self._median
        return present - _LATEST_ARRIVAL
