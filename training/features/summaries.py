"""What an engineer would work out about an entity at a cutoff: the context of a target, for both arms.

Each example's events are laid out on their own, so a value does not depend on which others were computed with it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydantic import BaseModel

from txnflow.training.features.context import Features
from txnflow.training.features.periods import DAY
from txnflow.training.features.prepared import Sequences
from txnflow.training.features.tokenizer import MISSING, CategoryField, NumberField, Tokenizer
from txnflow.training.features.windows import spans

MOST_EVENTS = 50_000
"""An example sees no more than this many, the latest."""
_WINDOWS = (1, 7, 14, 30, 60, 90, 180, 365)
_RECENT = (30, 90)
_SHARES, _MOST_SHARES = 96, 24
"""The values that get shares, over all categories and of one."""
_ROWS_AT_ONCE, _EXAMPLES_AT_ONCE = 1 << 19, 1 << 11
_TRANSITIONS = 24
_SIGNIFICANT = 3.5
"""In standard errors. Of a thousand pairs that mean nothing, less than one passes."""


class Transition(BaseModel):
    field: int
    """Among the tokenizer's categories."""
    before: int
    after: int


class SummaryPlan(BaseModel):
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

    def parts(self) -> Iterator["Histories"]:
        """Runs of examples that are small enough to lay out."""
        start, total = 0, np.cumsum(self.end - self.first)
        while start < len(total):
            fitting = int(np.searchsorted(total, total[start] + _ROWS_AT_ONCE, side="right"))
            yield self[start : (start := min(fitting, start + _EXAMPLES_AT_ONCE))]

    def __getitem__(self, chosen: slice | np.ndarray) -> "Histories":
        return Histories(self.sequences, self.first[chosen], self.end[chosen], self.cutoff[chosen])

    def __len__(self) -> int:
        return len(self.cutoff)

    @cached_property
    def rows(self) -> np.ndarray:
        return spans(self.first, self.end)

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
        found, some = np.full(self.examples, np.nan), self.count > 0
        found[some] = which.reduceat(self.values, (np.cumsum(self.count) - self.count)[some])
        return found

    def latest(self, back: int = 1) -> np.ndarray:
        return np.append(self.values, np.nan)[np.where(self.count >= back, np.cumsum(self.count) - back, -1)]

    def figures(self) -> Features:
        yield "mean", self.mean
        yield "least", self.extreme(np.minimum)
        yield "largest", self.extreme(np.maximum)


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(np.broadcast(above, below).shape, np.nan), where=below > 0)


def summary_names(plan: SummaryPlan, tokenizer: Tokenizer, sequences: Sequences) -> list[str]:
    none = np.zeros(0, np.int64)
    return [name for name, _ in _features(plan, tokenizer, Histories(sequences, none, none, none))]


def summarise(plan: SummaryPlan, tokenizer: Tokenizer, histories: Histories) -> np.ndarray:
    """[examples, names], of order one. The first is the recency."""
    return np.stack([values.astype(np.float32) for _, values in _features(plan, tokenizer, histories)], axis=1)


def _features(plan: SummaryPlan, tokenizer: Tokenizer, past: Histories) -> Features:
    windows = [days for days in _WINDOWS if days * DAY < plan.reach]
    recent = [days for days in _RECENT if days in windows] or windows[-1:]
    numbers = [_number(past, column, field) for column, field in enumerate(tokenizer.numbers[:-1])]
    amount = numbers[0] / tokenizer.amount_unit if tokenizer.amount_unit else None
    yield from _rhythm(past)
    yield from _volumes(past, windows, amount)
    for field, values in zip(tokenizer.numbers, numbers, strict=False):
        yield from _levels(past, field, values, recent)
    for index, category in enumerate(tokenizer.categories):
        yield from _mixture(past, category, _tokens(tokenizer, past, index), _shares(tokenizer, index), recent, amount)
    for index in sorted({each.field for each in plan.transitions}):
        category, counts = tokenizer.categories[index], _transitions(tokenizer, past, index)
        for each in (each for each in plan.transitions if each.field == index):
            name = f"{category.name}: {category.describe(each.before)} then {category.describe(each.after)}"
            yield name, np.log1p(counts[:, each.before - 1, each.after - 1])


def _number(past: Histories, column: int, field: NumberField) -> np.ndarray:
    """As in the table, to the precision of its scaled value."""
    values = field.unscaled(past.sequences.values[past.rows, column])
    # Else a zero would come back as a tiny number of either sign.
    values = np.where(np.abs(values) < 1e-5 * abs(field.centre), 0, values)
    return np.where(past.sequences.tokens[past.rows, column] == MISSING, np.nan, values)


def _tokens(tokenizer: Tokenizer, past: Histories, category: int) -> np.ndarray:
    return past.sequences.tokens[past.rows, len(tokenizer.numbers) + category]


def _shares(tokenizer: Tokenizer, category: int) -> int:
    allowed = min(max(_SHARES // len(tokenizer.categories), 2), _MOST_SHARES)
    return min(len(tokenizer.categories[category].values), allowed)


def _rhythm(past: Histories) -> Features:
    new_day, time = past.opens(DAY), past.sequences.time[past.rows]
    ages = past.values(past.age, past.opens(1))
    recency, tenure = ages.latest(), ages.extreme(np.maximum)
    yield "timing: days since the last event", np.log1p(recency)
    yield "timing: days since the first event", np.log1p(tenure)
    yield "timing: mean age of the events", np.log1p(ages.mean)
    days = past.values(past.age, new_day)
    yield "timing: share of the days that were active", np.log(days.count.clip(1) / (tenure + 1))
    for back in (2, 3, 5):
        yield f"timing: days since the {back} latest active days began", np.log1p(days.latest(back))
    gaps = past.values(-np.diff(past.age, prepend=0), new_day & past.follows)
    for name, values in (*gaps.figures(), ("deviation", gaps.deviation), ("last", gaps.latest())):
        yield f"timing: {name} gap between active days", np.log1p(values)
    yield "timing: days since the last event over the mean gap", np.log1p(recency) - np.log1p(gaps.mean)
    yield (
        "timing: days since the last event over the largest gap",
        np.log1p(recency) - np.log1p(gaps.extreme(np.maximum)),
    )
    events = past.values(past.age, np.ones(len(time), bool))
    hour, weekday = past.sequences.tokens[past.rows, -2:].T - 1
    yield "timing: share at weekends", events.average(weekday >= 5)
    for quarter in range(4):
        yield f"timing: share from {6 * quarter:02}:00", events.average(hour // 6 == quarter)


def _volumes(past: Histories, windows: list[int], amount: np.ndarray | None) -> Features:
    """Totals by window, and each window beside the one twice as long."""
    new_day, window = past.opens(DAY), np.searchsorted(windows, past.age)
    weights = {"events": None, "visits": past.opens(1), "active days": new_day}
    weights |= {} if amount is None else {"amount": np.nan_to_num(amount)}
    spans_ = [*(f"in {days}d" for days in windows), "in all"]
    totals = {name: past.table(window, len(spans_), each).cumsum(axis=1) for name, each in weights.items()}
    for name, total in totals.items():
        for place, span in enumerate(spans_):
            yield f"volume: {name} {span}", np.arcsinh(total[:, place])
        for place, days in enumerate(windows):
            if 2 * days in windows:
                before = total[:, windows.index(2 * days)] - total[:, place]
                yield (
                    f"trend: {name} in {days}d over the {days}d before",
                    np.arcsinh(total[:, place]) - np.arcsinh(before),
                )
    if amount is not None:
        daily = np.bincount(np.cumsum(new_day) - 1, np.nan_to_num(amount))
        days_ = _Values(past.example[new_day], daily, len(past))
        for name, values in (*days_.figures(), ("deviation", days_.deviation), ("last", days_.latest())):
            yield f"volume: {name} amount of an active day", np.arcsinh(values)
        per_day = _ratio(totals["amount"][:, -1], past.values(past.age, new_day).extreme(np.maximum) + 7)
        yield "volume: amount a day since the first event", np.arcsinh(30 * per_day)


def _levels(past: Histories, field: NumberField, values: np.ndarray, recent: list[int]) -> Features:
    def scaled(numbers: np.ndarray) -> np.ndarray:
        return np.arcsinh((numbers - field.centre) / field.spread)

    present = ~np.isnan(values)
    whole = past.values(values, present)
    for name, found in (*whole.figures(), ("last", whole.latest())):
        yield f"{field.name}: {name}", scaled(found)
    yield f"{field.name}: deviation", np.arcsinh(whole.deviation / field.spread)
    yield f"{field.name}: share below zero", np.sqrt(whole.average(whole.values < 0))
    yield f"{field.name}: share above the usual", whole.average(whole.values > field.centre + 1e-5 * field.spread)
    for days in recent:
        lately = past.values(values, present & (past.age <= days))
        for name, found in lately.figures():
            yield f"{field.name}: {name} in {days}d", scaled(found)
        yield f"{field.name}: mean in {days}d over that of all", scaled(lately.mean) - scaled(whole.mean)


def _mixture(
    past: Histories, field: CategoryField, tokens: np.ndarray, top: int, recent: list[int], amount: np.ndarray | None
) -> Features:
    youngest = np.full(len(past) * field.size, np.inf)
    np.minimum.at(youngest, past.example * field.size + tokens, past.age)
    since = youngest.reshape(len(past), field.size)[:, 1:]
    yield f"{field.name}: distinct values", np.log1p(np.isfinite(since).sum(axis=1))
    for days in recent:
        yield f"{field.name}: distinct values in {days}d", np.log1p((since <= days).sum(axis=1))
    present = past.values(tokens, tokens != MISSING)
    for back in (1, 2):
        yield f"{field.name}: rarity of the {'last' if back == 1 else 'one before'}", np.log(present.latest(back))
    yield f"{field.name}: mean rarity", present.average(np.log(present.values))
    yield f"{field.name}: share that repeat", past.values(np.diff(tokens, prepend=0) == 0, past.follows).mean

    kinds: dict[str, np.ndarray | None] = {"share of": None}
    kinds |= {f"share in {days}d of": past.age <= days for days in recent[-1:]}
    kinds |= {} if amount is None else {"share of the amount of": np.abs(np.nan_to_num(amount))}
    for kind, weights in kinds.items():
        counts = past.table(np.minimum(tokens, top + 1), top + 2, weights)
        shares = np.sqrt(_ratio(counts, counts.sum(axis=1, keepdims=True)))
        for token in range(1, 1 + (top if weights is None else (top + 1) // 2 if top > 8 else top)):
            yield f"{field.name}: {kind} {field.describe(token)}", shares[:, token]
    # In a short list the rare values are the telling ones, such as a state of arrears.
    for token in range(1, 1 + (top if top == len(field.values) else 0)):
        ages = since[:, token - 1]
        yield f"{field.name}: days since {field.describe(token)}", np.where(np.isfinite(ages), np.log1p(ages), np.nan)


def _transitions(tokenizer: Tokenizer, past: Histories, category: int) -> np.ndarray:
    """[examples, before, after]: how often one of the most frequent values came right after another."""
    top, tokens = _shares(tokenizer, category), _tokens(tokenizer, past, category) - 1
    before = np.roll(tokens, 1)
    counts = past.follows & (np.minimum(tokens, before) >= 0) & (np.maximum(tokens, before) < top)
    cells = np.where(counts, before * top + tokens, top * top)
    return past.table(cells, top * top + 1)[:, :-1].reshape(len(past), top, top)


def telling_transitions(tokenizer: Tokenizer, train: Histories, answers: np.ndarray) -> list[Transition]:
    """The pairs that go with the [examples, columns] answers, beyond what their two values' own counts would."""
    centred = answers - answers.mean(axis=0)
    centred /= centred.std(axis=0).clip(1e-9)
    found: list[tuple[float, Transition]] = []
    for index in (index for index in range(len(tokenizer.categories)) if _shares(tokenizer, index) > 1):
        top, start = _shares(tokenizer, index), 0
        products, squares = np.zeros((2, top, top, answers.shape[1]))
        for part in train.parts():
            counts, own = _transitions(tokenizer, part, index), centred[start : (start := start + len(part))]
            expected = counts.sum(2, keepdims=True) * counts.sum(1, keepdims=True)
            excess = np.sqrt(counts) - np.sqrt(expected / counts.sum((1, 2), keepdims=True).clip(1))
            products += np.einsum("eab,ec->abc", excess, own)
            squares += np.einsum("eab,ec->abc", excess**2, own**2)
        strength = (np.abs(products) / np.sqrt(squares).clip(1e-9)).max(axis=2).round(6)
        for before, after in np.argwhere(strength > _SIGNIFICANT).tolist():
            found.append((-strength[before, after], Transition(field=index, before=before + 1, after=after + 1)))
    return [each for _, each in sorted(found, key=lambda pair: pair[0])[:_TRANSITIONS]]
