"""The days on which a table has events, and the holes among them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from txnflow.data.encoding.label_times import DAY_OF_TIME
from txnflow.data.shards import Shards
from txnflow.features.holes import SHORTEST_HOLE, Hole, find_holes
from txnflow.features.periods import DAY

_NAMED_HOLES = 3
_STRAY_SHARE = 0.1
"""Stray events at the end are together at most this share of a usual day's."""
_RECENT_DAYS = 90


@dataclass(frozen=True)
class TimeLine:
    days: np.ndarray
    """In order, counting from 1970. There is at least one."""
    counts: np.ndarray

    @classmethod
    def of(cls, events: Shards) -> Self:
        by_shard = events.map(f"SELECT {DAY_OF_TIME} AS day, count(*) AS events FROM events GROUP BY 1")
        query = f"SELECT day, sum(events)::BIGINT AS events FROM {by_shard} GROUP BY day ORDER BY day"
        daily = events.con.sql(query).fetchnumpy()
        return cls(daily["day"], daily["events"])

    @property
    def start(self) -> int:
        return int(self.days[0]) * DAY

    @property
    def end(self) -> int:
        return int(self.days[-1] + 1) * DAY

    @property
    def usual_gap(self) -> int:
        """From one day with events to the next: a day for most tables, and a month for a monthly one."""
        return int(np.median(np.diff(self.days))) * DAY if len(self.days) > 1 else DAY

    @property
    def end_before_strays(self) -> int:
        """The end of the last day but for a few events that follow an unusual pause, as those with wrong dates do."""
        pauses = np.diff(self.days)
        later = self.counts.sum() - np.cumsum(self.counts)[:-1]
        for place in np.flatnonzero(later <= _STRAY_SHARE * np.median(self.counts[-_RECENT_DAYS:])):
            if place and pauses[place] > 2 * pauses[:place][-_RECENT_DAYS:].max():
                return int(self.days[place] + 1) * DAY
        return self.end

    def holes(self, shortest: int = SHORTEST_HOLE) -> list[Hole]:
        return find_holes(self.days, self.counts, shortest)

    def hole_warnings(self, unit: int | None) -> list[str]:
        holes = self.holes()
        if not holes:
            return []
        descriptions = [hole.describe(unit) for hole in holes[:_NAMED_HOLES]]
        descriptions += [f"and {len(holes) - _NAMED_HOLES} more"] if holes[_NAMED_HOLES:] else []
        count = "a hole" if len(holes) == 1 else f"{len(holes)} holes"
        return [f"The table has {count}: {'; '.join(descriptions)}. If events are missing, export them again."]
