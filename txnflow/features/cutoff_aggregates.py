"""Point-in-time features of an entity at a cutoff, for the network and LightGBM alike.

Each example's events are laid out on their own, so a value does not depend on which others were computed with it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from pydantic import BaseModel

from txnflow.features.periods import DAY
from txnflow.features.prepared import Sequences
from txnflow.features.spec import LOG_COUNT, LOG_RATIO, ROOT_SHARE, Features, FeatureSpec, Unit, in_words
from txnflow.features.tokenizer import MISSING, CategoryField, FieldEncoder, NumberField, Tokenizer
from txnflow.features.windows import concatenated_ranges

_WINDOWS = (1, 7, 14, 30, 60, 90, 180, 365)
_RECENT = (30, 90)
_SHARES = 96
_MOST_SHARES = 24
"""The values that get shares, over all categories and of one."""
_ROWS_AT_ONCE = 1 << 19
_EXAMPLES_AT_ONCE = 1 << 11
_TRANSITIONS = 24
_SIGNIFICANT = 3.5
"""In standard errors. Of a thousand pairs that mean nothing, less than one passes."""
_DAYS = Unit("number", np.expm1)
_SHARE = Unit("share", float)
_TOTAL_COUNT = Unit("count", np.sinh)
_TOTAL_AMOUNT = Unit("amount", np.sinh)


class Transition(BaseModel):
    field: int
    """Among the tokenizer's categories."""
    before: int
    after: int


class CutoffFeaturePlan(BaseModel):
    reach: int
    """How far before the cutoff an event can count: as far as any did in fitting."""
    transitions: list[Transition] = []


@dataclass(frozen=True)
class Histories:
    """The events [first, end) of some examples, one example after another."""

    sequences: Sequences
    first: np.ndarray
    end: np.ndarray
    cutoff: np.ndarray

    def chunks(self) -> Iterator["Histories"]:
        """Runs of examples that are small enough to lay out."""
        start = 0
        total = np.cumsum(self.end - self.first)
        while start < len(total):
            fitting = int(np.searchsorted(total, total[start] + _ROWS_AT_ONCE, side="right"))
            end = min(fitting, start + _EXAMPLES_AT_ONCE)
            yield self[start:end]
            start = end

    def __getitem__(self, chosen: slice | np.ndarray) -> "Histories":
        return Histories(self.sequences, self.first[chosen], self.end[chosen], self.cutoff[chosen])

    def __len__(self) -> int:
        return len(self.cutoff)

    @cached_property
    def rows(self) -> np.ndarray:
        return concatenated_ranges(self.first, self.end)

    @cached_property
    def example(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), self.end - self.first)

    @cached_property
    def age(self) -> np.ndarray:
        """In days."""
        return (self.cutoff[self.example] - self.sequences.time[self.rows]) / DAY

    @cached_property
    def follows(self) -> np.ndarray:
        return np.diff(self.example, prepend=-1) == 0

    def opens(self, span: int) -> np.ndarray:
        """Whether an event is its example's first in a span of the calendar."""
        return ~self.follows | (np.diff(self.sequences.time[self.rows] // span, prepend=0) != 0)

    def values(self, values: np.ndarray, which: np.ndarray) -> "_Values":
        return _Values(self.example[which], values[which], len(self))

    def table(self, cell: np.ndarray, cells: int, weights: np.ndarray | None = None) -> np.ndarray:
        """[examples, cells]: the events in each cell, or the sum of their weights."""
        return np.bincount(self.example * cells + cell, weights, len(self) * cells).reshape(len(self), cells)


@dataclass(frozen=True)
class _Values:
    """Some numbers for each example, oldest first. A figure of none is NaN."""

    example: np.ndarray
    values: np.ndarray
    examples: int

    @cached_property
    def count(self) -> np.ndarray:
        return np.bincount(self.example, minlength=self.examples)

    def average(self, values: np.ndarray) -> np.ndarray:
        return _ratio(np.bincount(self.example, values, self.examples), self.count)

    @cached_property
    def mean(self) -> np.ndarray:
        return self.average(self.values)

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self.average((self.values - self.mean[self.example]) ** 2))

    def extreme(self, which: np.ufunc) -> np.ndarray:
        extremes = np.full(self.examples, np.nan)
        some = self.count > 0
        extremes[some] = which.reduceat(self.values, (np.cumsum(self.count) - self.count)[some])
        return extremes

    def latest(self, back: int = 1) -> np.ndarray:
        return np.append(self.values, np.nan)[np.where(self.count >= back, np.cumsum(self.count) - back, -1)]

    def figures(self) -> Iterator[tuple[str, np.ndarray]]:
        yield "mean", self.mean
        yield "least", self.extreme(np.minimum)
        yield "largest", self.extreme(np.maximum)


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(np.broadcast(above, below).shape, np.nan), where=below > 0)


def declared(plan: CutoffFeaturePlan, tokenizer: Tokenizer) -> list[FeatureSpec]:
    """The columns of `compute`. Its functions are run on no examples, to learn which features they declare."""
    no_events = Sequences(**{name: np.zeros(0, dtype) for name, dtype in Sequences.layout(tokenizer).items()})
    empty = np.zeros(0, np.int64)
    return [feature for feature, _ in _features(plan, tokenizer, Histories(no_events, empty, empty, empty))]


def compute(plan: CutoffFeaturePlan, tokenizer: Tokenizer, histories: Histories) -> np.ndarray:
    """[examples, features], of order one."""
    return np.stack([values.astype(np.float32) for _, values in _features(plan, tokenizer, histories)], axis=1)


def cutoff_feature(
    group: str, name: str, unit: Unit | None = None, description: str = "", days: int | None = None
) -> FeatureSpec:
    """`days` is its window, if it has one. By default its name describes it."""
    description = description or name
    if days:
        description = description.replace(f" {days}d", f" {in_words(f'{days}d')}")
    return FeatureSpec(f"{group}: {name}", group, description, unit, days and days * DAY)


RECENCY = cutoff_feature("timing", "days since the last event", LOG_COUNT)


def _of_field(field: FieldEncoder, name: str, days: int | None = None) -> FeatureSpec:
    """A feature of a field whose value cannot be said simply."""
    return cutoff_feature(field.name, name, None, f"{name} of {field.name}", days)


def _features(plan: CutoffFeaturePlan, tokenizer: Tokenizer, past: Histories) -> Features:
    windows = [days for days in _WINDOWS if days * DAY < plan.reach]
    recent = [days for days in _RECENT if days in windows] or windows[-1:]
    numbers = [_number(tokenizer, past, field) for field in tokenizer.number_columns]
    amount = numbers[0] / tokenizer.amount_unit if tokenizer.amount_unit else None
    yield from _rhythm(tokenizer, past)
    yield from _volumes(past, windows, amount)
    for field, values in zip(tokenizer.number_columns, numbers, strict=True):
        yield from _levels(past, field, values, recent)
    for category in tokenizer.categories:
        tokens = _tokens(tokenizer, past, category)
        yield from _mixture(past, category, tokens, _shares(tokenizer, category), recent, amount)
    for index in sorted({transition.field for transition in plan.transitions}):
        category = tokenizer.categories[index]
        counts = _transitions(tokenizer, past, category)
        for transition in (transition for transition in plan.transitions if transition.field == index):
            before = category.describe(transition.before)
            after = category.describe(transition.after)
            description = f"times that {category.name} {after} came right after {before}"
            feature = cutoff_feature(category.name, f"{before} then {after}", LOG_COUNT, description)
            yield feature, np.log1p(counts[:, transition.before - 1, transition.after - 1])


def _number(tokenizer: Tokenizer, past: Histories, field: NumberField) -> np.ndarray:
    """As in the table, to the precision of its scaled value."""
    values = field.unscaled(past.sequences.values[past.rows, tokenizer.place(field)])
    # Else a zero would come back as a tiny number of either sign.
    values = np.where(np.abs(values) < 1e-5 * abs(field.centre), 0, values)
    return np.where(_tokens(tokenizer, past, field) == MISSING, np.nan, values)


def _tokens(tokenizer: Tokenizer, past: Histories, field: FieldEncoder) -> np.ndarray:
    return past.sequences.tokens[past.rows, tokenizer.place(field)]


def _shares(tokenizer: Tokenizer, category: CategoryField) -> int:
    allowed = min(max(_SHARES // len(tokenizer.categories), 2), _MOST_SHARES)
    return min(len(category.values), allowed)


def _rhythm(tokenizer: Tokenizer, past: Histories) -> Features:
    timing = partial(cutoff_feature, "timing")
    new_day = past.opens(DAY)
    ages = past.values(past.age, past.opens(1))
    recency = ages.latest()
    tenure = ages.extreme(np.maximum)
    yield RECENCY, np.log1p(recency)
    yield timing("days since the first event", LOG_COUNT), np.log1p(tenure)
    yield timing("mean age of the events", _DAYS, "the mean age of the events, in days"), np.log1p(ages.mean)
    days = past.values(past.age, new_day)
    name = "share of the days that were active"
    yield timing(name, Unit("share", np.exp), f"the {name}"), np.log(days.count.clip(1) / (tenure + 1))
    for back in (2, 3, 5):
        yield timing(f"days since the {back} latest active days began", LOG_COUNT), np.log1p(days.latest(back))
    gaps = past.values(-np.diff(past.age, prepend=0), new_day & past.follows)
    for figure, values in (*gaps.figures(), ("deviation", gaps.deviation), ("last", gaps.latest())):
        name = f"{figure} gap between active days"
        yield timing(name, _DAYS, f"the {name}, in days"), np.log1p(values)
    for figure, values in (("mean", gaps.mean), ("largest", gaps.extreme(np.maximum))):
        name = f"days since the last event over the {figure} gap"
        yield timing(name, LOG_RATIO, f"the {name}"), np.log1p(recency) - np.log1p(values)
    events = past.values(past.age, np.ones(len(past.rows), bool))
    hour = _tokens(tokenizer, past, tokenizer.hour) - 1
    weekday = _tokens(tokenizer, past, tokenizer.weekday) - 1
    yield timing("share at weekends", _SHARE, "the share of events at weekends"), events.average(weekday >= 5)
    for quarter in range(4):
        when = f"from {6 * quarter:02}:00"
        yield timing(f"share {when}", _SHARE, f"the share of events {when}"), events.average(hour // 6 == quarter)


def _volumes(past: Histories, windows: list[int], amount: np.ndarray | None) -> Features:
    """Totals by window, and each window beside the one twice as long."""
    volume = partial(cutoff_feature, "volume")
    new_day = past.opens(DAY)
    window = np.searchsorted(windows, past.age)
    weights = {"events": None, "visits": past.opens(1), "active days": new_day}
    if amount is not None:
        weights["amount"] = np.nan_to_num(amount)
    totals = {what: past.table(window, len(windows) + 1, weight).cumsum(axis=1) for what, weight in weights.items()}
    for what, total in totals.items():
        for place, days in enumerate([*windows, None]):
            name = f"{what} in {days}d" if days else f"{what} in all"
            if what == "amount":
                yield volume(name, _TOTAL_AMOUNT, f"the {name}", days), np.arcsinh(total[:, place])
            else:
                yield volume(name, _TOTAL_COUNT, days=days), np.arcsinh(total[:, place])
        for place, days in enumerate(windows):
            if 2 * days in windows:
                before = total[:, windows.index(2 * days)] - total[:, place]
                feature = cutoff_feature("trend", f"{what} in {days}d over the {days}d before", LOG_RATIO, days=days)
                yield feature._replace(look_back=2 * days * DAY), np.arcsinh(total[:, place]) - np.arcsinh(before)
    if amount is not None:
        daily = _Values(past.example[new_day], np.bincount(np.cumsum(new_day) - 1, np.nan_to_num(amount)), len(past))
        for figure, values in (*daily.figures(), ("deviation", daily.deviation), ("last", daily.latest())):
            name = f"{figure} amount of an active day"
            yield volume(name, _TOTAL_AMOUNT, f"the {name}"), np.arcsinh(values)
        per_day = _ratio(totals["amount"][:, -1], past.values(past.age, new_day).extreme(np.maximum) + 7)
        name = "amount a day since the first event"
        yield volume(name, Unit("amount", lambda value: np.sinh(value) / 30), f"the {name}"), np.arcsinh(30 * per_day)


def _levels(past: Histories, field: NumberField, values: np.ndarray, recent: list[int]) -> Features:
    def scaled(numbers: np.ndarray) -> np.ndarray:
        return np.arcsinh((numbers - field.centre) / field.spread)

    unit = Unit("number", field.unscaled)
    present = ~np.isnan(values)
    whole = past.values(values, present)
    for figure, numbers in (*whole.figures(), ("last", whole.latest())):
        yield cutoff_feature(field.name, figure, unit, f"the {figure} {field.name}"), scaled(numbers)
    yield _of_field(field, "deviation"), np.arcsinh(whole.deviation / field.spread)
    yield _of_field(field, "share below zero"), np.sqrt(whole.average(whole.values < 0))
    yield _of_field(field, "share above the usual"), whole.average(whole.values > field.centre + 1e-5 * field.spread)
    for days in recent:
        lately = past.values(values, present & (past.age <= days))
        for figure, numbers in lately.figures():
            description = f"the {figure} {field.name} in {days}d"
            yield cutoff_feature(field.name, f"{figure} in {days}d", unit, description, days), scaled(numbers)
        feature = _of_field(field, f"mean in {days}d over that of all", days)
        yield feature._replace(look_back=None), scaled(lately.mean) - scaled(whole.mean)


def _mixture(
    past: Histories, field: CategoryField, tokens: np.ndarray, top: int, recent: list[int], amount: np.ndarray | None
) -> Features:
    feature = partial(cutoff_feature, field.name)
    youngest = np.full(len(past) * field.size, np.inf)
    np.minimum.at(youngest, past.example * field.size + tokens, past.age)
    since = youngest.reshape(len(past), field.size)[:, 1:]
    yield feature("distinct values", LOG_COUNT, f"distinct {field.name}"), np.log1p(np.isfinite(since).sum(axis=1))
    for days in recent:
        count = (since <= days).sum(axis=1)
        yield (
            feature(f"distinct values in {days}d", LOG_COUNT, f"distinct {field.name} in {days}d", days),
            np.log1p(count),
        )
    present = past.values(tokens, tokens != MISSING)
    yield _of_field(field, "rarity of the last"), np.log(present.latest(1))
    yield _of_field(field, "rarity of the one before"), np.log(present.latest(2))
    yield _of_field(field, "mean rarity"), present.average(np.log(present.values))
    yield _of_field(field, "share that repeat"), past.values(np.diff(tokens, prepend=0) == 0, past.follows).mean

    # Each kind of share: its name, its window, and the events' weights.
    kinds: list[tuple[str, int | None, np.ndarray | None]] = [("share", None, None)]
    kinds += [(f"share in {days}d", days, past.age <= days) for days in recent[-1:]]
    if amount is not None:
        kinds.append(("share of the amount", None, np.abs(np.nan_to_num(amount))))
    for share, window, weights in kinds:
        counts = past.table(np.minimum(tokens, top + 1), top + 2, weights)
        shares = np.sqrt(_ratio(counts, counts.sum(axis=1, keepdims=True)))
        listed = top if weights is None or top <= 8 else (top + 1) // 2
        for token, value in enumerate(field.values[:listed], 1):
            description = f"the {share} with {field.name} {value}"
            yield feature(f"{share} of {value}", ROOT_SHARE, description, window), shares[:, token]
    # In a short list the rare values are the telling ones, such as a state of arrears.
    if top == len(field.values):
        for value, ages in zip(field.values, since.T, strict=False):
            log_ages = np.where(np.isfinite(ages), np.log1p(ages), np.nan)
            yield feature(f"days since {value}", LOG_COUNT, f"days since {field.name} was {value}"), log_ages


def _transitions(tokenizer: Tokenizer, past: Histories, category: CategoryField) -> np.ndarray:
    """[examples, before, after]: how often one of the most frequent values came right after another."""
    top = _shares(tokenizer, category)
    tokens = _tokens(tokenizer, past, category) - 1
    before = np.roll(tokens, 1)
    counts = past.follows & (np.minimum(tokens, before) >= 0) & (np.maximum(tokens, before) < top)
    cells = np.where(counts, before * top + tokens, top * top)
    return past.table(cells, top * top + 1)[:, :-1].reshape(len(past), top, top)


def significant_transitions(tokenizer: Tokenizer, train: Histories, answers: np.ndarray) -> list[Transition]:
    """The pairs that go with the [examples, columns] answers, beyond what their two values' own counts would."""
    centred = answers - answers.mean(axis=0)
    centred /= centred.std(axis=0).clip(1e-9)
    significant: list[tuple[float, Transition]] = []
    for index, category in enumerate(tokenizer.categories):
        top = _shares(tokenizer, category)
        if top < 2:
            continue
        start = 0
        products, squares = np.zeros((2, top, top, answers.shape[1]))
        for part in train.chunks():
            counts = _transitions(tokenizer, part, category)
            labels = centred[start : start + len(part)]
            start += len(part)
            expected = counts.sum(2, keepdims=True) * counts.sum(1, keepdims=True)
            excess = np.sqrt(counts) - np.sqrt(expected / counts.sum((1, 2), keepdims=True).clip(1))
            products += np.einsum("eab,ec->abc", excess, labels)
            squares += np.einsum("eab,ec->abc", excess**2, labels**2)
        strength = (np.abs(products) / np.sqrt(squares).clip(1e-9)).max(axis=2).round(6)
        for before, after in np.argwhere(strength > _SIGNIFICANT).tolist():
            significant.append((-strength[before, after], Transition(field=index, before=before + 1, after=after + 1)))
    return [transition for _, transition in sorted(significant, key=lambda pair: pair[0])[:_TRANSITIONS]]
