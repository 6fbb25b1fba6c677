"""Holes in a table's time line: weeks or months for which the events are missing, as after a failed export.

Weekends, holidays and the ordinary gaps of a monthly or sparse table are not holes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from txnflow.features.periods import DAY, show_day

SHORTEST_HOLE = 18
"""In days. A shorter closure may be a holiday: two weeks, the weekend before them, and a public holiday."""
_NEARLY_EMPTY = 0.1
"""A hole has at most this share of the events that the weeks before and after it would suggest."""
_FEWEST_EXPECTED = 30
"""Fewer events than this may be absent by chance."""
_WEEK = 7
_CENTURY = 36_500
_COMPARED_WEEKS = 8
_NEARBY_GAPS = 60
_LONGEST_CHRISTMAS = 21
_MOVABLE_HOLIDAY = 21
"""A yearly closure, as for the lunar new year, may start this many days earlier or later than a year before."""


@dataclass(frozen=True)
class Hole:
    first_day: int
    end_day: int
    """The first day after it. Days count from 1970."""
    events: int
    expected: int

    @property
    def days(self) -> int:
        return self.end_day - self.first_day

    @property
    def start(self) -> int:
        return self.first_day * DAY

    @property
    def end(self) -> int:
        return self.end_day * DAY

    def describe(self, unit: int | None) -> str:
        """It completes "The table has ...". `unit` is `data.time_unit`."""
        events = f"only {self.events:,} event{'s' * (self.events > 1)}" if self.events else "no events"
        span = f"from {show_day(self.first_day, unit)} to {show_day(self.end_day - 1, unit)}"
        return f"{events} in the {self.days:,} days {span}, where about {self.expected:,} are usual"


def find_holes(days: np.ndarray, counts: np.ndarray, shortest: int = SHORTEST_HOLE) -> list[Hole]:
    """The holes of `shortest` days or more, in order, given the days that have events and how many each has.

    A day is `time // DAY`, so the arguments are those of `np.unique(time // DAY, return_counts=True)`, in any order.
    The time before the first event and after the last one is no hole, and nor is a thin start.
    """
    if len(days) < 2:
        return []
    is_near = np.abs(days - np.quantile(days, 0.5, method="lower")) <= _CENTURY  # a stray time may be aeons away
    first_day = int(days[is_near].min())
    daily = np.bincount(days[is_near] - first_day, counts[is_near])
    stretches = list(_nearly_empty_stretches(daily, first_day, shortest))
    return [stretch for stretch in stretches if not _is_christmas(stretch) and not _is_yearly(stretch, stretches)]


def _nearly_empty_stretches(daily: np.ndarray, first_day: int, shortest: int) -> Iterator[Hole]:
    active_days = np.flatnonzero(daily)
    totals = np.append(0, np.cumsum(daily))
    starts = 1 + np.flatnonzero(daily[1:] < daily[:-1])
    starts = starts[starts + shortest <= len(daily)]
    could_be_empty = totals[starts + shortest] - totals[starts] <= _NEARLY_EMPTY * shortest * daily.max()
    is_ordinary = np.ones(len(daily), bool)
    for start in starts[could_be_empty].tolist():
        if not is_ordinary[start]:
            continue
        place = int(np.searchsorted(active_days, start))
        gaps = np.diff(active_days[max(place - _NEARBY_GAPS, 0) : place + _NEARBY_GAPS])
        usual_gap, long_gap = np.quantile(gaps, [0.5, 0.95], method="lower")
        week = max(_WEEK, int(usual_gap))  # a monthly table is compared month by month
        before = daily[:start][is_ordinary[:start]][-_COMPARED_WEEKS * week :]
        if before.sum() < _FEWEST_EXPECTED:
            continue
        rate = _usual_rate(before, week)
        length = _length_below(daily[start:], _NEARLY_EMPTY * rate)
        # If the active days come at random, one gap in 10,000 is as long as this.
        if length < max(shortest, 1.5 * usual_gap + 3.5 * (long_gap - usual_gap)):
            continue
        end = start + length
        after = daily[end : end + 2 * week]
        if len(after):
            rate = min(rate, _usual_rate(after, min(week, len(after))))
        elif len(before) < _COMPARED_WEEKS * week / 2:  # a table may open with a bulk load
            continue
        events = int(totals[end] - totals[start])
        expected = round(rate * length)
        if expected >= _FEWEST_EXPECTED and events <= _NEARLY_EMPTY * expected:
            is_ordinary[start:end] = False
            yield Hole(first_day + start, first_day + end, events, expected)


def _usual_rate(daily: np.ndarray, week: int) -> float:
    """Events a day in the median week, of those that have any. Fewer days than a week count as one."""
    weekly = np.convolve(daily, np.ones(week), "valid")
    return float(np.median(weekly[weekly > 0])) / week


def _length_below(daily: np.ndarray, rate: float) -> int:
    """For how many days from the first the counts stay below a rate. Stray events do not end the stretch."""
    lacking = np.append(0, np.cumsum(rate - daily))
    # It is over once the counts have made up for two weeks of it, or for all of it.
    is_over = (lacking < 0) | (lacking < np.maximum.accumulate(lacking) - 2 * _WEEK * rate)
    return int(lacking[: is_over.argmax() if is_over.any() else None].argmax())


def _is_christmas(stretch: Hole) -> bool:
    if stretch.days > _LONGEST_CHRISTMAS:
        return False
    dates = np.arange(stretch.first_day, stretch.end_day).astype("datetime64[D]")
    return any(str(date).endswith(("-12-25", "-01-01")) for date in dates)


def _is_yearly(stretch: Hole, stretches: list[Hole]) -> bool:
    return any(
        abs(abs(other.first_day - stretch.first_day) - 365) <= _MOVABLE_HOLIDAY and 2 * other.days >= stretch.days
        for other in stretches
    )
