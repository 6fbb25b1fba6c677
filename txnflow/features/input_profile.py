"""The part of the reference profile that the prepare stage writes: what an ordinary day of inputs looks like.

A *daily rate*, such as of events or of frauds, finds what a history lacks. A *share range*, such as of the events with
a large amount, finds what is odd about those that are scored. Both learn from the training table how much an ordinary
day varies. Everything here works on plain arrays.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import BaseModel

from txnflow.features.periods import DAY, HOUR
from txnflow.features.tokenizer import MISSING, FieldEncoder, Tokenizer
from txnflow.store.files import Document

INPUT_PROFILE = "usual.json"
MAX_SAMPLE = 100_000
"""Shares are measured on an even sample of this many events."""
CUT_QUANTILES = (0.1, 0.5, 0.9)
AMOUNT_FACTOR = 5
"""An amount is large or small from this many times the typical one."""
_TYPICAL_DAYS = 56
_LACKING_BY_CHANCE = 20
_STANDARD_ERRORS = 4
"""A share is suspect this many standard errors outside the range of training's days and hours."""

Columns = dict[str, np.ndarray]
"""Each has a value for every event, or NaN where it is missing."""


@dataclass(frozen=True)
class DailyCounts:
    """A count, and the total that it is a part of, for each of some days."""

    count: np.ndarray
    total: np.ndarray
    tolerance: float | np.ndarray
    """A day lacks nothing while it has this fraction of its expected count."""


@dataclass(frozen=True)
class Shortfall:
    """A run of days, as places in `DailyCounts`, with a lower count than expected."""

    days: slice
    count: int
    expected: int


class DailyRate(BaseModel):
    shares: list[float] = []
    """The count over its total, on each profiled day."""
    typical: float
    """The share to expect on later days."""
    worst: float = 0.0
    """The most that a run of days lacked in training, as over a holiday."""

    @classmethod
    def fit(cls, daily: DailyCounts) -> Self:
        typical = _trailing_sums(daily.count) / _trailing_sums(daily.total).clip(1)
        worst, _ = _worst_run(typical[:-1] * daily.total - daily.count / daily.tolerance)
        shares = daily.count / daily.total.clip(1)
        return cls(shares=shares.round(6).tolist(), typical=round(typical[-1], 6), worst=round(worst, 1))

    def expected(self, offsets: np.ndarray) -> np.ndarray:
        """The share on the days that lie so many after the first profiled one. Nothing is expected before that."""
        return np.array([0, *self.shares, self.typical])[1 + offsets.clip(-1, len(self.shares))]

    def shortfall(self, daily: DailyCounts, expected: np.ndarray, scale: float = 1.0) -> Shortfall | None:
        """The run of days that lacks most, if that is beyond chance and twice training's worst, so not a holiday."""
        lacking, days = _worst_run(expected - daily.count / daily.tolerance)
        if lacking <= _LACKING_BY_CHANCE + 2 * self.worst * scale:
            return None
        return Shortfall(days, int(daily.count[days].sum()), round(expected[days].sum()))


def _trailing_sums(counts: np.ndarray) -> np.ndarray:
    """The sum over the last weeks as each day begins, and after the last day."""
    totals = np.append(0, np.cumsum(counts))
    return totals - totals[(np.arange(len(totals)) - _TYPICAL_DAYS).clip(0)]


def _worst_run(lacking: np.ndarray) -> tuple[float, slice]:
    """The largest sum of consecutive values, and the shortest run that has it."""
    total = np.append(0, np.cumsum(lacking))
    gain = total - np.minimum.accumulate(total)
    end = int(gain.argmax())
    return float(gain[end]), slice(end - int(total[end::-1].argmin()), end)


class ShareRange(BaseModel):
    """The share of a column's values that are above `cut`, or without a cut, the share that is missing."""

    cut: float | None
    share: float
    low: float
    high: float
    """The least and the most that a day or an hour of training had, beyond chance."""

    @classmethod
    def fit(cls, values: np.ndarray, cut: float | None, groupings: list[np.ndarray]) -> Self:
        """Each grouping cuts the values into runs, and holds the place at which each begins."""
        counted, matches = _counted_and_matching(values, cut)
        share = matches.sum() / max(1, counted.sum())
        low = high = _arcsine(share)
        for starts in groupings:
            sizes = np.add.reduceat(counted, starts)
            shares = _arcsine(np.add.reduceat(matches, starts) / sizes.clip(1))
            noise = np.where(sizes > 0, 3 / np.sqrt(sizes.clip(1)), np.inf)
            low = min(low, (shares + noise).min())
            high = max(high, (shares - noise).max())
        least, most = (round(float(np.sin(bound / 2) ** 2), 4) for bound in (low, high))
        return cls(cut=cut, share=round(share, 4), low=least, high=most)


ShareRanges = dict[str, list[ShareRange]]


@dataclass(frozen=True)
class Shift:
    """A share that lies outside its range."""

    column: str
    reference: ShareRange
    share: float
    distance: float
    """How far outside it lies beyond chance, on the arcsine scale, which runs from 0 to pi."""

    @property
    def has_risen(self) -> bool:
        return self.share > self.reference.high

    def __str__(self) -> str:
        return f"in {self.share:.0%} of the events, against {self.reference.share:.0%} in training"


class InputProfile(Document):
    """It knows only what the model may: events before the end of validation, and labels known before the test."""

    first_day: int
    counts: dict[str, DailyRate]
    entities: int = 0
    """How many were active over as long as a score looks back. It is 0 if that is not known."""
    parties: dict[str, float] = {}
    """For each counterparty column, how many equally busy ones would be as concentrated."""
    since: int
    """When the events that the ranges were fitted on begin. Earlier ones have less of a past."""
    fields: ShareRanges
    context: ShareRanges = {}


def field_columns(tokenizer: Tokenizer, tokens: np.ndarray) -> Columns:
    """From tokens [events, fields]. The calendar is left out, because any file is of some hours or days."""
    fields = [*tokenizer.numbers, *tokenizer.categorical_fields]
    columns = np.where(tokens == MISSING, np.nan, tokens).T
    return {field.name: column for field, column in zip(fields, columns, strict=False)}


def cuts_of(field: FieldEncoder | None, quantiles: list) -> list:
    """A category's tokens are in the order of frequency, so its last cut separates known values from rare ones."""
    if field is None or field.is_ordered:
        return sorted(set(quantiles))
    return sorted({*quantiles[1:2], field.first_rare_token - 1})


def fit_ranges(columns: Columns, time: np.ndarray, fields: list[FieldEncoder]) -> ShareRanges:
    if not len(time):
        return {}
    order = time.argsort(kind="stable")
    days_and_hours = [np.unique(time[order] // span, return_index=True)[1] for span in (DAY, HOUR)]
    fields_by_name = {field.name: field for field in fields}
    ranges = {}
    for name, values in columns.items():
        present = values[~np.isnan(values)]
        quantiles = np.quantile(present, CUT_QUANTILES, method="lower").tolist() if len(present) else []
        cuts = cuts_of(fields_by_name.get(name), quantiles)
        in_order = values[order]
        ranges[name] = [ShareRange.fit(in_order, cut, days_and_hours) for cut in (None, *cuts)]
    return ranges


def find_shifts(ranges: ShareRanges, columns: Columns, entity: np.ndarray, sources: Mapping[str, float]) -> list[Shift]:
    """Largest first. For a column that many events share, `sources` says how many can move it independently."""
    shifts = []
    for name in ranges.keys() & columns.keys():
        for reference in ranges[name]:
            counted, matches = _counted_and_matching(columns[name], reference.cut)
            if not counted.any():
                continue
            # An entity's events count as one observation, unless they lack what training always had.
            was_never_missing = reference.cut is None and not reference.high
            observations = counted.sum() if was_never_missing else effective_size(entity[counted])
            noise = _STANDARD_ERRORS * np.sqrt(1 / observations + 1 / sources.get(name, np.inf))
            share = matches.sum() / counted.sum()
            outside = max(_arcsine(share) - _arcsine(reference.high), _arcsine(reference.low) - _arcsine(share))
            if outside > noise:
                shifts.append(Shift(name, reference, share, outside - noise))
    return sorted(shifts, key=lambda shift: (-shift.distance, shift.column))


def effective_size(entity: np.ndarray) -> float:
    """How many independent observations some examples are worth, if those of one entity are all alike."""
    sizes = np.bincount(entity)
    return sizes.sum() ** 2 / max((sizes**2).sum(), 1)


def _counted_and_matching(values: np.ndarray, cut: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The events that a share is taken of, and those that it counts."""
    missing = np.isnan(values)
    return (np.ones_like(missing), missing) if cut is None else (~missing, values > cut)


def _arcsine(share: np.ndarray | float) -> np.ndarray:
    """The scale on which a share of n events has a standard error of 1 / sqrt(n), whatever the share."""
    return 2 * np.arcsin(np.sqrt(np.clip(share, 0, 1)))
