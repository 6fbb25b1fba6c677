"""What a model's inputs usually look like, and where later ones depart from it.

Two things are remembered. A *count* is a number per day, such as of events or of frauds, and finds what a history
lacks. A *sign* is a share of events, such as of those with a large amount, and finds what is odd about those that
are scored. Both learn from the training table how much an ordinary day may vary. docs/scoring.md has the rules.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from txnflow.training.features.periods import DAY, HOUR, Periods
from txnflow.training.features.prepared import Sequences
from txnflow.training.features.segments import Context
from txnflow.training.features.tokenizer import MISSING, CategoryField, Field, Tokenizer
from txnflow.training.store.files import Document

USUAL = "usual.json"
REMEMBERED_DAYS = 365
MOST_ROWS = 100_000
"""Signs are measured on an even sample of this many."""
_TYPICAL_DAYS = 56
_CHANCE = 20
"""So many events may be lacking by chance."""
_SIGN_DAYS, _SIGN_ROWS = 28, 5_000
_DEVIATIONS = 4


@dataclass(frozen=True)
class Tally:
    """One count, and what it is a part of, for each of some days."""

    found: np.ndarray
    among: np.ndarray
    least: float | np.ndarray
    """The part of its usual share under which a day counts as lacking."""


@dataclass(frozen=True)
class Lack:
    """A run of days, as places in a tally, with less than is usual."""

    days: slice
    found: int
    usual: int


class Count(BaseModel):
    shares: list[float] = []
    """For each remembered day."""
    typical: float
    """The share to expect on later days."""
    worst: float = 0.0
    """The most that a run of days lacked in training, as over a holiday."""

    @classmethod
    def of(cls, tally: Tally) -> "Count":
        ends = np.arange(len(tally.found) + 1)
        totals = (np.append(0, np.cumsum(counts)) for counts in (tally.found, tally.among))
        found, among = (total - total[(ends - _TYPICAL_DAYS).clip(0)] for total in totals)
        before = found / among.clip(1)  # what was typical as each day began
        worst = _worst_run(before[:-1] * tally.among - tally.found / tally.least)[0]
        shares = tally.found / tally.among.clip(1)
        return cls(shares=shares.round(6).tolist(), typical=round(before[-1], 6), worst=round(worst, 1))

    def expected(self, ages: np.ndarray) -> np.ndarray:
        """The share on the days that lie so many after the first remembered one. Nothing is asked of earlier days."""
        return np.array([0, *self.shares, self.typical])[1 + ages.clip(-1, len(self.shares))]

    def lack(self, tally: Tally, expected: np.ndarray, scale: float = 1.0) -> Lack | None:
        """The run of days that lacks most, if that is more than chance and twice the worst of training."""
        lacking, days = _worst_run(expected - tally.found / tally.least)
        if lacking <= _CHANCE + 2 * self.worst * scale:
            return None
        return Lack(days, int(tally.found[days].sum()), round(expected[days].sum()))


def _worst_run(lacking: np.ndarray) -> tuple[float, slice]:
    """The largest sum of neighbours, and the shortest run that has it."""
    total = np.append(0, np.cumsum(lacking))
    gain = total - np.minimum.accumulate(total)
    end = int(gain.argmax())
    return float(gain[end]), slice(end - int(total[end::-1].argmin()), end)


class Sign(BaseModel):
    """The share of events in which a column is missing or, among the others, is above a cut."""

    cut: float | None
    share: float
    low: float
    high: float
    """The least and the most that a day or an hour of training surely had."""


@dataclass(frozen=True)
class Departure:
    column: str
    sign: Sign
    share: float
    distance: float
    """How far the share surely lies outside the sign's range, on a scale that runs from 0 to pi."""


@dataclass(frozen=True)
class Sample:
    """Some encoded events. Each column has NaN where it is missing, and a field's holds its tokens."""

    entity: np.ndarray
    time: np.ndarray
    fields: dict[str, np.ndarray]
    context: dict[str, np.ndarray]

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, sequences: Sequences, context: Context, names: list[str], rows: np.ndarray
    ) -> "Sample":
        tokens = np.where((found := sequences.tokens[rows]) == MISSING, np.nan, found).T
        fields = {field.name: tokens[index] for index, field in enumerate(_judged(tokenizer))}
        return cls(
            sequences.entity[rows], sequences.time[rows], fields, dict(zip(names, context[rows].T, strict=False))
        )


class Usual(Document):
    """usual.json. It knows only what the model may: events before the end of validation, labels before the test."""

    first_day: int
    counts: dict[str, Count]
    entities: int = 0
    """How many were active over as long as a score looks back. 0 if that is not known."""
    parties: dict[str, float] = {}
    """For each counterparty, how many equally busy ones would be as concentrated."""
    since: int
    """When the events that signs were learned from begin. Earlier ones have less of a past."""
    fields: dict[str, list[Sign]]
    context: dict[str, list[Sign]] = {}

    @classmethod
    def from_profile(cls, tokenizer: Tokenizer, profile: Mapping[str, list[int]], periods: Periods) -> "Usual":
        """For a model without the file: what its training period's tokens tell, with wide ranges."""
        fields = {}
        for field in _judged(tokenizer):
            tokens = np.array(profile[field.name])
            above = 1 - np.cumsum(tokens[1:]) / max(1, tokens[1:].sum())
            middles = [1 + int((above > 1 - share).sum()) for share in (0.1, 0.5, 0.9)] if tokens[1:].any() else []
            shares = {None: tokens[MISSING] / tokens.sum()} | {
                cut: above[cut - 1] for cut in _cuts(field, middles) if cut
            }
            fields[field.name] = [
                Sign(cut=cut, share=share, low=max(0, share - 0.2), high=min(1, share + 0.2))
                for cut, share in shares.items()
            ]
        daily = tokens.sum() * DAY / (periods.validation_start - periods.start)
        # How many events had a label is not known, so only a history without any is doubted.
        counts = {"events": Count(typical=daily, worst=2 * daily), "labelled": Count(typical=1, worst=np.inf)}
        return cls(first_day=periods.start // DAY + 1, counts=counts, since=periods.validation_start, fields=fields)


def _judged(tokenizer: Tokenizer) -> list[Field]:
    """Not the calendar: any file is of some hours or days."""
    return [*tokenizer.numbers, *tokenizer.categories]


def _cuts(field: Field | None, middles: list) -> list:
    """A category's tokens are in the order of frequency, so the last cut parts known values from rare ones."""
    return sorted({*middles[1:2], len(field.values)} if isinstance(field, CategoryField) else {*middles})


def rows_to_learn_from(sequences: Sequences, periods: Periods) -> np.ndarray:
    """The last weeks before the test, or more if those have few events, but of the later half only."""
    end, span = periods.validation_end, _SIGN_DAYS * DAY
    half = (end - periods.start) // 2
    while len(rows := sequences.rows_between(end - min(span, half), end)) < _SIGN_ROWS and span < half:
        span *= 2
    return rows[:: len(rows) // MOST_ROWS + 1]


def learn_signs(sample: Sample, columns: dict[str, np.ndarray], fields: list[Field]) -> dict[str, list[Sign]]:
    groups = [np.unique(sample.time // span, return_inverse=True)[1] for span in (DAY, HOUR)]
    named, signs = {field.name: field for field in fields}, {}
    for name, values in columns.items() if len(sample.time) else ():
        present = values[~np.isnan(values)]
        middles = np.quantile(present, [0.1, 0.5, 0.9], method="lower").tolist() if len(present) else []
        signs[name] = [_learn_sign(values, cut, groups) for cut in (None, *_cuts(named.get(name), middles))]
    return signs


def _learn_sign(values: np.ndarray, cut: float | None, groups: list[np.ndarray]) -> Sign:
    among, found = _marked(values, cut)
    share = found.sum() / max(1, among.sum())
    low = high = _angle(share)
    for group in groups:
        sizes = np.bincount(group, among)
        angles = _angle(np.bincount(group, found) / sizes.clip(1))
        noise = np.where(sizes > 0, 3 / np.sqrt(sizes.clip(1)), np.inf)
        low, high = min(low, (angles + noise).min()), max(high, (angles - noise).max())
    least, most = (round(float(np.sin(angle / 2) ** 2), 4) for angle in (low, high))
    return Sign(cut=cut, share=round(share, 4), low=least, high=most)


def departures(
    signs: dict[str, list[Sign]], columns: dict[str, np.ndarray], entity: np.ndarray, sources: Mapping[str, float]
) -> Iterator[Departure]:
    """`sources` has, for a column that many events share, the number of those who can move it independently."""
    for name in signs.keys() & columns.keys():
        for sign in signs[name]:
            among, found = _marked(columns[name], sign.cut)
            if not among.any():
                continue
            # An entity's events are alike, and so count for less; unless they show what training never did.
            sizes = np.bincount(entity[among]) if sign.high or sign.cut is not None else np.ones(among.sum())
            noise = _DEVIATIONS * np.sqrt((sizes**2).sum() / sizes.sum() ** 2 + 1 / sources.get(name, np.inf))
            angle = _angle(share := found.sum() / among.sum())
            if (distance := max(angle - _angle(sign.high), _angle(sign.low) - angle) - noise) > 0:
                yield Departure(name, sign, share, distance)


def _marked(values: np.ndarray, cut: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The events that a sign is a share of, and those that have it."""
    missing = np.isnan(values)
    return (np.ones_like(missing), missing) if cut is None else (~missing, values > cut)


def _angle(share: np.ndarray | float) -> np.ndarray:
    """The scale on which a share of n events has a standard error of 1 / sqrt(n), whatever the share."""
    return 2 * np.arcsin(np.sqrt(np.clip(share, 0, 1)))
