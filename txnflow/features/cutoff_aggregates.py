"""Point-in-time features of an entity at a cutoff, for the network and LightGBM alike.

Each example's events are laid out on their own, so a value does not depend on which others were computed with it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated

import numpy as np
from pydantic import BaseModel

from txnflow.config.added_fields import Added
from txnflow.features.periods import DAY
from txnflow.features.prepared import Sequences
from txnflow.features.spec import LOG_COUNT, LOG_RATIO, ROOT_SHARE, Features, FeatureSpec, Unit, in_words
from txnflow.features.tokenizer import MISSING, CategoryField, FieldEncoder, NumberField, Tokenizer
from txnflow.features.windows import concatenated_ranges

LONGEST_HISTORY = 3653 * DAY
"""Ten years: how far back a newly trained target looks."""
_WINDOWS = (1, 7, 14, 30, 60, 90, 180, 365)
_RECENT = (30, 90)
_ALL_SHARES = 96
_MOST_SHARES = 24
"""How many values get shares, over all categories and of one."""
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
    """How far before the cutoff an event can count."""
    fitted_history: Annotated[int | None, Added(was=None)] = None
    """From the table's start to the last cutoff that was fitted on. None where `reach` is just that."""
    transitions: list[Transition] = []

    @property
    def longest_window(self) -> int:
        """A window of this length held the whole history of every example in fitting."""
        return min(self.fitted_history or self.reach, self.reach)


@dataclass(frozen=True)
class Histories:
    """The events [first, end) of some examples, one example after another."""

    sequences: Sequences
    first: np.ndarray
    end: np.ndarray
    cutoff: np.ndarray

    def chunks(self) -> Iterator["Histories"]:
        """Slices of the examples that are small enough to lay out."""
        start = 0
        total = np.cumsum(self.end - self.first)
        while start < len(total):
            within_limit = int(np.searchsorted(total, total[start] + _ROWS_AT_ONCE, side="right"))
            end = min(within_limit, start + _EXAMPLES_AT_ONCE)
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
    def has_previous(self) -> np.ndarray:
        return np.diff(self.example, prepend=-1) == 0

    def is_first_in(self, span: int) -> np.ndarray:
        """Whether an event is its example's first in a span of the calendar."""
        return ~self.has_previous | (np.diff(self.sequences.time[self.rows] // span, prepend=0) != 0)

    def is_last_of_its_value(self, tokens: np.ndarray) -> np.ndarray:
        """Whether no later event of its example has the same token."""
        keys = self.example * (int(tokens.max(initial=0)) + 1) + tokens
        _, places_from_end = np.unique(keys[::-1], return_index=True)
        is_last = np.zeros(len(keys), bool)
        is_last[len(keys) - 1 - places_from_end] = True
        return is_last

    def values(self, values: np.ndarray, mask: np.ndarray | slice = slice(None)) -> "_Values":
        return _Values(self.example[mask], values[mask], len(self))

    def histogram(self, cell: np.ndarray, cells: int, weights: np.ndarray | None = None) -> np.ndarray:
        """[examples, cells]: the events in each cell, or the sum of their weights."""
        return np.bincount(self.example * cells + cell, weights, len(self) * cells).reshape(len(self), cells)


@dataclass(frozen=True)
class _Values:
    """Some numbers for each example, oldest first. A statistic of none is NaN."""

    example: np.ndarray
    values: np.ndarray
    examples: int

    @cached_property
    def count(self) -> np.ndarray:
        return np.bincount(self.example, minlength=self.examples)

    def total(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.example, values, self.examples)

    def average(self, values: np.ndarray) -> np.ndarray:
        return _divide(self.total(values), self.count)

    @cached_property
    def mean(self) -> np.ndarray:
        return self.average(self.values)

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self.average((self.values - self.mean[self.example]) ** 2))

    def extreme(self, reduction: np.ufunc) -> np.ndarray:
        extremes = np.full(self.examples, np.nan)
        has_values = self.count > 0
        extremes[has_values] = reduction.reduceat(self.values, (np.cumsum(self.count) - self.count)[has_values])
        return extremes

    def latest(self, back: int = 1) -> np.ndarray:
        return np.append(self.values, np.nan)[np.where(self.count >= back, np.cumsum(self.count) - back, -1)]

    def statistics(self) -> dict[str, np.ndarray]:
        return {"mean": self.mean, "least": self.extreme(np.minimum), "largest": self.extreme(np.maximum)}

    def all_statistics(self) -> dict[str, np.ndarray]:
        return self.statistics() | {"deviation": self.deviation, "last": self.latest()}


def _divide(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return total / np.where(count > 0, count, np.nan)


def declared(plan: CutoffFeaturePlan, tokenizer: Tokenizer) -> list[FeatureSpec]:
    """The columns of `compute`. Its functions are run on no examples, to learn which features they declare."""
    no_events = Sequences(**{name: np.zeros(0, dtype) for name, dtype in Sequences.layout(tokenizer).items()})
    empty = np.zeros(0, np.int64)
    return [feature for feature, _ in _features(plan, tokenizer, Histories(no_events, empty, empty, empty))]


def compute(plan: CutoffFeaturePlan, tokenizer: Tokenizer, history: Histories) -> np.ndarray:
    """[examples, features], of order one."""
    return np.stack([values.astype(np.float32) for _, values in _features(plan, tokenizer, history)], axis=1)


def cutoff_feature(
    group: str, name: str, unit: Unit | None = None, description: str = "", days: int | None = None
) -> FeatureSpec:
    """`days` is its window, if it has one. Without a description, its name describes it."""
    description = description or name
    if days:
        description = description.replace(f" {days}d", f" {in_words(f'{days}d')}")
    return FeatureSpec(f"{group}: {name}", group, description, unit, days * DAY if days else None)


RECENCY = cutoff_feature("timing", "days since the last event", LOG_COUNT)
FREQUENCY = cutoff_feature("volume", "active days in all", _TOTAL_COUNT)
"""Every target has these two, and the baselines of the same names read them."""


def _of_field(field: FieldEncoder, name: str, days: int | None = None) -> FeatureSpec:
    """A feature of a field whose value has no simple meaning to show."""
    return cutoff_feature(field.name, name, None, f"{name} of {field.name}", days)


def _features(plan: CutoffFeaturePlan, tokenizer: Tokenizer, history: Histories) -> Features:
    windows = [days for days in _WINDOWS if days * DAY < plan.longest_window]
    recent = [days for days in _RECENT if days in windows] or windows[-1:]
    numbers = [_number(tokenizer, history, field) for field in tokenizer.number_columns]
    amount = numbers[0] / tokenizer.amount_unit if tokenizer.amount_unit else None
    yield from _timing(tokenizer, history)
    yield from _volume(history, windows, amount)
    for field, values in zip(tokenizer.number_columns, numbers, strict=True):
        yield from _number_features(history, field, values, recent)
    for category in tokenizer.categories:
        yield from _category_features(tokenizer, history, category, recent, amount)
    for index in sorted({transition.field for transition in plan.transitions}):
        category = tokenizer.categories[index]
        counts = _transitions(tokenizer, history, category)
        for transition in (transition for transition in plan.transitions if transition.field == index):
            before = category.describe(transition.before)
            after = category.describe(transition.after)
            description = f"times that {category.name} {after} came right after {before}"
            feature = cutoff_feature(category.name, f"{before} then {after}", LOG_COUNT, description)
            yield feature, np.log1p(counts[:, transition.before - 1, transition.after - 1])


def _number(tokenizer: Tokenizer, history: Histories, field: NumberField) -> np.ndarray:
    """As in the table, to the precision of its scaled value."""
    values = field.unscaled(history.sequences.values[history.rows, tokenizer.place(field)])
    # Else a zero would come back as a tiny number of either sign.
    values = np.where(np.abs(values) < 1e-5 * abs(field.centre), 0, values)
    return np.where(_tokens(tokenizer, history, field) == MISSING, np.nan, values)


def _tokens(tokenizer: Tokenizer, history: Histories, field: FieldEncoder) -> np.ndarray:
    return history.sequences.tokens[history.rows, tokenizer.place(field)]


def _share_count(tokenizer: Tokenizer, category: CategoryField) -> int:
    allowed = min(max(_ALL_SHARES // len(tokenizer.categories), 2), _MOST_SHARES)
    return min(len(category.values), allowed)


def _timing(tokenizer: Tokenizer, history: Histories) -> Features:
    timing = partial(cutoff_feature, "timing")
    new_day = history.is_first_in(DAY)
    ages = history.values(history.age, history.is_first_in(1))
    recency = ages.latest()
    tenure = ages.extreme(np.maximum)
    yield RECENCY, np.log1p(recency)
    yield timing("days since the first event", LOG_COUNT), np.log1p(tenure)
    yield timing("mean age of the events", _DAYS, "the mean age of the events, in days"), np.log1p(ages.mean)
    days = history.values(history.age, new_day)
    name = "share of the days that were active"
    yield timing(name, Unit("share", np.exp), f"the {name}"), np.log(days.count.clip(1) / (tenure + 1))
    for back in (2, 3, 5):
        yield timing(f"days since the {back} latest active days began", LOG_COUNT), np.log1p(days.latest(back))
    gaps = history.values(-np.diff(history.age, prepend=0), new_day & history.has_previous)
    for statistic, values in gaps.all_statistics().items():
        name = f"{statistic} gap between active days"
        yield timing(name, _DAYS, f"the {name}, in days"), np.log1p(values)
    for statistic, values in (("mean", gaps.mean), ("largest", gaps.extreme(np.maximum))):
        name = f"days since the last event over the {statistic} gap"
        yield timing(name, LOG_RATIO, f"the {name}"), np.log1p(recency) - np.log1p(values)
    events = history.values(history.age)
    hour = _tokens(tokenizer, history, tokenizer.hour) - 1
    weekday = _tokens(tokenizer, history, tokenizer.weekday) - 1
    yield timing("share at weekends", _SHARE, "the share of events at weekends"), events.average(weekday >= 5)
    for quarter in range(4):
        when = f"from {6 * quarter:02}:00"
        yield timing(f"share {when}", _SHARE, f"the share of events {when}"), events.average(hour // 6 == quarter)


def _volume(history: Histories, windows: list[int], amount: np.ndarray | None) -> Features:
    """Totals by window, and each window beside the one twice as long."""
    volume = partial(cutoff_feature, "volume")
    new_day = history.is_first_in(DAY)
    window = np.searchsorted(windows, history.age)
    weights = {"events": None, "visits": history.is_first_in(1), "active days": new_day}
    if amount is not None:
        weights["amount"] = np.nan_to_num(amount)
    cells = len(windows) + 1
    totals = {name: history.histogram(window, cells, weight).cumsum(axis=1) for name, weight in weights.items()}
    for measure, total in totals.items():
        for place, days in enumerate([*windows, None]):
            name = f"{measure} in {days}d" if days else f"{measure} in all"
            if measure == "amount":
                yield volume(name, _TOTAL_AMOUNT, f"the {name}", days), np.arcsinh(total[:, place])
            else:
                yield volume(name, _TOTAL_COUNT, days=days), np.arcsinh(total[:, place])
        for place, days in enumerate(windows):
            if 2 * days in windows:
                before = total[:, windows.index(2 * days)] - total[:, place]
                feature = cutoff_feature("trend", f"{measure} in {days}d over the {days}d before", LOG_RATIO, days=days)
                yield feature._replace(look_back=2 * days * DAY), np.arcsinh(total[:, place]) - np.arcsinh(before)
    if amount is not None:
        day_totals = np.bincount(np.cumsum(new_day) - 1, np.nan_to_num(amount))
        for statistic, values in _Values(history.example[new_day], day_totals, len(history)).all_statistics().items():
            name = f"{statistic} amount of an active day"
            yield volume(name, _TOTAL_AMOUNT, f"the {name}"), np.arcsinh(values)
        per_day = _divide(totals["amount"][:, -1], history.values(history.age, new_day).extreme(np.maximum) + 7)
        name = "amount a day since the first event"
        yield volume(name, Unit("amount", lambda value: np.sinh(value) / 30), f"the {name}"), np.arcsinh(30 * per_day)


def _number_features(history: Histories, field: NumberField, values: np.ndarray, recent: list[int]) -> Features:
    def scaled(numbers: np.ndarray) -> np.ndarray:
        return np.arcsinh((numbers - field.centre) / field.spread)

    unit = Unit("number", field.unscaled)
    present = ~np.isnan(values)
    overall = history.values(values, present)
    for statistic, numbers in (overall.statistics() | {"last": overall.latest()}).items():
        yield cutoff_feature(field.name, statistic, unit, f"the {statistic} {field.name}"), scaled(numbers)
    yield _of_field(field, "deviation"), np.arcsinh(overall.deviation / field.spread)
    yield _of_field(field, "share below zero"), np.sqrt(overall.average(overall.values < 0))
    above = overall.values > field.centre + 1e-5 * field.spread
    yield _of_field(field, "share above the usual"), overall.average(above)
    for days in recent:
        latest = history.values(values, present & (history.age <= days))
        for statistic, numbers in latest.statistics().items():
            description = f"the {statistic} {field.name} in {days}d"
            yield cutoff_feature(field.name, f"{statistic} in {days}d", unit, description, days), scaled(numbers)
        feature = _of_field(field, f"mean in {days}d over that of all", days)
        yield feature._replace(look_back=None), scaled(latest.mean) - scaled(overall.mean)


def _category_features(
    tokenizer: Tokenizer, history: Histories, field: CategoryField, recent: list[int], amount: np.ndarray | None
) -> Features:
    feature = partial(cutoff_feature, field.name)
    tokens = _tokens(tokenizer, history, field)
    top = _share_count(tokenizer, field)
    is_last = history.is_last_of_its_value(tokens) & (tokens != MISSING)
    last_ages = history.values(history.age, is_last)
    for days in (None, *recent):
        window = f" in {days}d" if days else ""
        count = last_ages.total(last_ages.values <= days) if days else last_ages.count
        yield feature(f"distinct values{window}", LOG_COUNT, f"distinct {field.name}{window}", days), np.log1p(count)
    present = history.values(tokens, tokens != MISSING)
    yield _of_field(field, "rarity of the last"), np.log(present.latest(1))
    yield _of_field(field, "rarity of the one before"), np.log(present.latest(2))
    yield _of_field(field, "mean rarity"), present.average(np.log(present.values))
    repeats = history.values(np.diff(tokens, prepend=0) == 0, history.has_previous)
    yield _of_field(field, "share that repeat"), repeats.mean

    # Each kind of share: its name, its window, and the events' weights.
    kinds: list[tuple[str, int | None, np.ndarray | None]] = [("share", None, None)]
    kinds += [(f"share in {days}d", days, history.age <= days) for days in recent[-1:]]
    if amount is not None:
        kinds.append(("share of the amount", None, np.abs(np.nan_to_num(amount))))
    for share, days, weights in kinds:
        counts = history.histogram(np.minimum(tokens, top + 1), top + 2, weights)
        shares = np.sqrt(_divide(counts, counts.sum(axis=1, keepdims=True)))
        listed = top if weights is None or top <= 8 else (top + 1) // 2
        for token, value in enumerate(field.values[:listed], 1):
            description = f"the {share} with {field.name} {value}"
            yield feature(f"{share} of {value}", ROOT_SHARE, description, days), shares[:, token]
    # In a short list the rare values are the informative ones, such as a state of arrears.
    if top == len(field.values):
        since = np.full((len(history), top + 2), np.nan)
        since[last_ages.example, np.minimum(tokens[is_last], top + 1)] = last_ages.values
        for token, value in enumerate(field.values, 1):
            description = f"days since {field.name} was {value}"
            yield feature(f"days since {value}", LOG_COUNT, description), np.log1p(since[:, token])


def _transitions(tokenizer: Tokenizer, history: Histories, category: CategoryField) -> np.ndarray:
    """[examples, before, after]: how often one of the most frequent values came right after another."""
    top = _share_count(tokenizer, category)
    tokens = _tokens(tokenizer, history, category) - 1
    before = np.roll(tokens, 1)
    is_counted = history.has_previous & (np.minimum(tokens, before) >= 0) & (np.maximum(tokens, before) < top)
    cells = np.where(is_counted, before * top + tokens, top * top)
    return history.histogram(cells, top * top + 1)[:, :-1].reshape(len(history), top, top)


def significant_transitions(tokenizer: Tokenizer, train: Histories, correlates: np.ndarray) -> list[Transition]:
    """The pairs of values that go with the label's [examples, columns] `correlates`, beyond their separate counts."""
    centred = correlates - correlates.mean(axis=0)
    centred /= centred.std(axis=0).clip(1e-9)
    significant: list[tuple[float, Transition]] = []
    for index, category in enumerate(tokenizer.categories):
        top = _share_count(tokenizer, category)
        if top < 2:
            continue
        start = 0
        products, squares = np.zeros((2, top, top, correlates.shape[1]))
        for chunk in train.chunks():
            counts = _transitions(tokenizer, chunk, category)
            labels = centred[start : start + len(chunk)]
            start += len(chunk)
            expected = counts.sum(2, keepdims=True) * counts.sum(1, keepdims=True)
            excess = np.sqrt(counts) - np.sqrt(expected / counts.sum((1, 2), keepdims=True).clip(1))
            products += np.einsum("eab,ec->abc", excess, labels)
            squares += np.einsum("eab,ec->abc", excess**2, labels**2)
        strength = (np.abs(products) / np.sqrt(squares).clip(1e-9)).max(axis=2).round(6)
        for before, after in np.argwhere(strength > _SIGNIFICANT).tolist():
            significant.append((-strength[before, after], Transition(field=index, before=before + 1, after=after + 1)))
    return [transition for _, transition in sorted(significant, key=lambda pair: pair[0])[:_TRANSITIONS]]
