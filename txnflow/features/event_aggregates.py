"""Context: what was known, strictly before an event, about its entity and its counterparties.

Habits are the part that says how an event fits its entity's own past. Without them, a new country looks like home.

The functions take events sorted by group, then time, and look at a bounded past. Sums are taken in fixed
point, so a value does not depend on which other events were computed with it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from txnflow.config.values import format_duration
from txnflow.features.periods import DAY, HOUR, NEVER, SECOND, microseconds
from txnflow.features.prepared import Sequences
from txnflow.features.spec import (
    ENTITY,
    LOG_COUNT,
    LOG_RATIO,
    ROOT_SHARE,
    Features,
    FeatureSpec,
    Tier,
    Trait,
    Unit,
    in_words,
)
from txnflow.features.tokenizer import MISSING, Tokenizer

LATEST_REPORT = 60 * DAY
"""A fraud reported later than this after its label delay stays out of context, which keeps the past bounded."""
_LATELY = 7 * DAY
_FIXED_POINT = 2.0**16
_LARGEST_AMOUNT = 1e3

AT = "{at}"
"""In a description, it stands for whose past is meant, such as "at this terminal"."""
ACTIVITY = "activity"
AMOUNTS = "amounts"
LABELS = "known labels"
_HABITS = "habits: "
TIME_OF_DAY = "time of day"
RECENT_EVENTS = 32
HABIT_SPAN = 30 * DAY
_DEPTHS = (3, RECENT_EVENTS)
_LATEST = 8
_LEVELS = (
    "over its median",
    "over its upper quartile",
    "over its largest",
    "at its median",
    "between its quartiles",
    "from its median to its largest",
    f"from its median to the largest of the last {_LATEST}",
)
_HOURLY_COUNT = Unit("count", lambda value: np.expm1(2 * value))
_WINDOW_COUNT = Unit("count", lambda value: np.expm1(3 * value))
_MEAN_AMOUNT = Unit("amount", lambda value: np.sinh(value + 2) / 4)
_CLOCK = (Trait.FOLLOWS_THE_CLOCK,)
_COUNTS = (Trait.NEEDS_A_FULL_WINDOW,)
_GROWS = (Trait.GROWS_WITH_THE_TABLE,)
_STEADY = (Trait.ROUNDED_WHEN_BUSY,)
_CHUNK = 1 << 11
_BACK = np.arange(RECENT_EVENTS + 1)[:, None]


@dataclass(frozen=True)
class GroupedEvents:
    group: np.ndarray
    time: np.ndarray
    amount: np.ndarray
    """In units of a typical amount; NaN where missing."""
    cleared_at: np.ndarray
    fraud_at: np.ndarray
    """NEVER where there is no such verdict."""
    others: np.ndarray
    """[events, columns]: hashes of the values whose distinct ones are counted."""

    def __getitem__(self, part: np.ndarray) -> "GroupedEvents":
        return GroupedEvents(*(column[part] for column in vars(self).values()))


class Window(NamedTuple):
    name: str
    """As in a feature's name: "7d"."""
    words: str
    """As in its description: "7 days"."""
    span: int


@dataclass(frozen=True)
class AggregateSettings:
    windows: list[timedelta]
    label_delay: int
    has_amount: bool

    @cached_property
    def longest(self) -> int:
        return microseconds(self.windows[-1])

    @cached_property
    def spans(self) -> list[Window]:
        spans = {format_duration(window): microseconds(window) for window in self.windows}
        return [Window(name, in_words(name), span) for name, span in spans.items()]


class Timeline:
    """Sorted (group, time) pairs, and where in them the past of each asking event begins and ends."""

    def __init__(self, group: np.ndarray, time: np.ndarray, asking: GroupedEvents, stride: int) -> None:
        self._keys = pairs(group, time, stride)
        self.asking = pairs(asking.group, asking.time, stride)
        self._moment = 1 if stride else 1j
        self._now = asking.time
        self._time = time if len(time) else np.zeros(1, np.int64)
        self._starts: dict[int, np.ndarray] = {}

    @cached_property
    def end(self) -> np.ndarray:
        return self.start(0)

    def start(self, span: int) -> np.ndarray:
        if span not in self._starts:
            self._starts[span] = self._keys.searchsorted(self.asking - self._moment * span)
        return self._starts[span]

    def total(self, running: np.ndarray, start: np.ndarray) -> np.ndarray:
        return running[self.end] - running[start]

    def age(self, index: np.ndarray, exists: np.ndarray) -> np.ndarray:
        return np.where(exists, self._now - self._time.take(index, mode="clip"), np.nan)


class GroupHistory:
    """Some groups' events as the asking ones see them. What several features need is worked out once."""

    def __init__(self, spec: AggregateSettings, events: GroupedEvents, asking: GroupedEvents, stride: int = 0) -> None:
        """`stride` is that of `pairs`. It changes no value."""
        self.spec = spec
        self.events = events
        self.asking = asking
        self.stride = stride
        self.timeline = Timeline(events.group, events.time, asking, stride)
        self.amount = _clipped(asking.amount)
        self.amount_level = _log_amount(self.amount)

        cleared = (events.cleared_at < NEVER).nonzero()[0]
        frauds = (events.fraud_at <= events.time + (spec.label_delay + LATEST_REPORT)).nonzero()[0]
        source = np.concatenate([cleared, frauds])
        known = np.concatenate([events.cleared_at[cleared], events.fraud_at[frauds]])
        order = pairs(events.group[source], known, stride).argsort(kind="stable")  # at one time, frauds come last
        self.source = source[order]
        """For each label, in the order in which they became known, its event's place."""
        self.is_fraud = order >= len(cleared)
        self.labels = Timeline(events.group[self.source], known[order], asking, stride)
        self.frauds = running(self.is_fraud)

    @cached_property
    def amounts(self) -> "_Amounts":
        return _Amounts(self.timeline, self.events.amount)


def pairs(group: np.ndarray, time: np.ndarray, stride: int = 0) -> np.ndarray:
    """numpy orders complex numbers by real part, then imaginary, which makes a binary search over two columns.

    With a `stride` that no two times are apart, they are integers, which is twice as fast.
    """
    if stride:
        return group * stride + time
    keys = np.empty(len(time), np.complex128)
    keys.real = group
    keys.imag = time
    return keys


def running(values: np.ndarray) -> np.ndarray:
    """Sums of the first 0, 1, 2... values. They may wrap around, which cancels in a difference."""
    sums = np.zeros(len(values) + 1, np.int64)
    sums[1:] = values
    return np.add.accumulate(sums, out=sums)


def _fixed(amounts: np.ndarray) -> np.ndarray:
    return np.rint(amounts * _FIXED_POINT)


def _mean(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return total / np.where(count > 0, count, np.nan)


def _clipped(amounts: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(amounts, -_LARGEST_AMOUNT), _LARGEST_AMOUNT)


def _log_amount(amounts: np.ndarray) -> np.ndarray:
    return np.arcsinh(4 * amounts)


class _Amounts:
    """One amount per entry of a timeline, NaN for those that do not count."""

    def __init__(self, past: Timeline, amounts: np.ndarray) -> None:
        counts = amounts == amounts
        self._past = past
        self._amounts = _clipped(np.where(counts, amounts, 0))
        self._counted = running(counts)
        self._summed = running(_fixed(self._amounts))

    def mean(self, span: int) -> np.ndarray:
        return self._average(self._summed, span)

    def deviations(self, amounts: np.ndarray, span: int) -> np.ndarray:
        """How far `amounts` lie from the mean, in standard deviations, with the far ones drawn in."""
        mean = self.mean(span)
        square = self._average(running(_fixed(self._amounts**2)), span)
        return np.arcsinh((amounts - mean) / (np.sqrt(np.maximum(square - mean**2, 0)) + 0.05))

    def _average(self, running: np.ndarray, span: int) -> np.ndarray:
        start = self._past.start(span)
        return _mean(self._past.total(running, start), self._past.total(self._counted, start)) / _FIXED_POINT


def recency(past: GroupHistory) -> tuple[FeatureSpec, np.ndarray]:
    """1 for a moment ago, falling with the logarithm of the time since the last event to 0 at the longest window."""
    line = past.timeline
    span = past.spec.longest
    age = line.age(line.end - 1, line.end > line.start(span))
    feature = FeatureSpec("recency of the last event", ACTIVITY, f"how recent the last event {AT} is", traits=_CLOCK)
    return feature, 1 - np.log1p(age / SECOND) / np.log1p(span / SECOND)


def activity(past: GroupHistory) -> Features:
    """How busy the group was, and how this amount compares."""
    spec = past.spec
    line = past.timeline
    description = f"events {AT} in the last hour"
    feature = FeatureSpec("events in the last hour", ACTIVITY, description, _HOURLY_COUNT, HOUR, traits=_CLOCK)
    yield feature, np.log1p(line.end - line.start(HOUR)) / 2
    for name, words, span in spec.spans:
        feature = FeatureSpec(
            f"events in {name}", ACTIVITY, f"events {AT} in {words}", _WINDOW_COUNT, span, traits=_COUNTS
        )
        yield feature, np.log1p(line.end - line.start(span)) / 3
        if spec.has_amount:
            mean = _log_amount(past.amounts.mean(span))
            traits = _STEADY if span == spec.longest else ()
            description = f"the mean amount {AT} in {words}"
            feature = FeatureSpec(f"mean amount in {name}", AMOUNTS, description, _MEAN_AMOUNT, span, traits=traits)
            yield feature, mean - 2
            description = f"the amount beside the mean {AT} in {words}"
            feature = FeatureSpec(
                f"amount over the mean of {name}", AMOUNTS, description, LOG_RATIO, span, traits=traits
            )
            yield feature, past.amount_level - mean
    yield recency(past)
    if spec.has_amount:
        description = f"deviations of the amount from the mean {AT}"
        feature = FeatureSpec("amount in deviations from the mean", AMOUNTS, description, traits=_STEADY)
        yield feature, past.amounts.deviations(past.amount, spec.longest)


def against_the_mean(past: GroupHistory) -> tuple[FeatureSpec, np.ndarray]:
    feature = FeatureSpec("amount over their mean", ACTIVITY, f"the amount beside the mean {AT}", LOG_RATIO)
    return feature, past.amount_level - _log_amount(past.amounts.mean(past.spec.longest))


def _of_labels(name: str, traits: tuple[Trait, ...] = ()) -> FeatureSpec:
    """A feature of the known labels whose name describes it."""
    return FeatureSpec(name, LABELS, f"the {name} {AT}", traits=traits)


def known_labels(past: GroupHistory) -> Features:
    spec = past.spec
    labels = past.labels
    frauds = past.frauds
    end = labels.end
    for name, words, span in spec.spans:
        start = labels.start(span)
        count = labels.total(frauds, start)
        description = f"known frauds {AT} in {words}"
        feature = FeatureSpec(
            f"known frauds in {name}", LABELS, description, LOG_COUNT, span, traits=(Trait.FRAUD_COUNT,)
        )
        yield feature, np.log1p(count)
        description = f"the rate of known frauds {AT} in {words}"
        feature = FeatureSpec(f"fraud rate in {name}", LABELS, description, ROOT_SHARE, span)
        yield feature, np.sqrt(_mean(count, end - start))
    feature = FeatureSpec("known labels", LABELS, f"known labels {AT}", traits=_COUNTS + _GROWS)
    yield feature, np.log1p(end - start) / 3

    # The places of the frauds, and of the cleared, between -1 and the end.
    of_frauds, of_cleared = (
        np.concatenate([[-1], chosen.nonzero()[0], [len(chosen)]]) for chosen in (past.is_fraud, ~past.is_fraud)
    )
    last_fraud = of_frauds[frauds[end]]
    last_cleared = of_cleared[end - frauds[end]]
    run_start = np.maximum(last_cleared + 1, start)
    in_run = end > run_start
    feature = FeatureSpec("last known label is a fraud", LABELS, f"whether the last known label {AT} is a fraud")
    yield feature, np.where(end > start, in_run, np.nan)
    feature = FeatureSpec("length of the run of frauds", LABELS, f"known frauds in a row {AT}", LOG_COUNT)
    yield feature, np.log1p(end - run_start)
    yield _of_labels("age of the run of frauds", _GROWS), 2 * labels.age(run_start, in_run) / spec.longest
    age = labels.age(last_fraud, last_fraud >= start)
    yield _of_labels("recency of the last known fraud", _GROWS), 1 - age / spec.longest
    age = labels.age(last_cleared, last_cleared >= start)
    yield _of_labels("age of the last cleared event", _GROWS), 2 * age / spec.longest
    newest = np.maximum(end - 3, start)
    yield _of_labels("fraud rate of the last 3 known labels"), _mean(labels.total(frauds, newest), end - newest)
    name = "labels since the last known fraud"
    feature = FeatureSpec(name, LABELS, f"{name} {AT}", traits=_GROWS)
    yield feature, np.where(last_fraud >= start, np.log1p(end - 1 - last_fraud), np.nan)
    first_fraud = of_frauds[frauds[start] + 1]
    age = labels.age(first_fraud, first_fraud < end)
    yield _of_labels("age of the first known fraud", _GROWS), 2 * age / spec.longest
    if spec.has_amount:
        yield from _against_labelled(past)


def _against_labelled(past: GroupHistory) -> Features:
    """Amounts beside those of known frauds and of cleared events. A plain mean is dragged along by a spree."""
    longest = past.spec.longest
    amounts = past.events.amount[past.source]
    cleared = _Amounts(past.labels, np.where(past.is_fraud, np.nan, amounts))
    usual = _log_amount(cleared.mean(longest))
    stolen = _log_amount(_Amounts(past.labels, np.where(past.is_fraud, amounts, np.nan)).mean(longest))
    yield _of_labels("mean amount of known frauds"), stolen - 2
    yield _of_labels("amount over that of known frauds"), past.amount_level - stolen
    yield _of_labels("amount of known frauds over that of cleared events"), stolen - usual
    description = f"the amount beside the genuine ones {AT}"
    feature = FeatureSpec("amount over that of cleared events", AMOUNTS, description, LOG_RATIO, traits=_STEADY)
    yield feature, past.amount_level - usual
    description = f"deviations of the amount from genuine ones {AT}"
    feature = FeatureSpec("amount in deviations from cleared events", AMOUNTS, description, traits=_STEADY)
    yield feature, cleared.deviations(past.amount, longest)
    description = f"the recent amount beside the genuine ones {AT}"
    feature = FeatureSpec("recent amounts over those of cleared events", AMOUNTS, description, LOG_RATIO)
    yield feature, _log_amount(past.amounts.mean(min(_LATELY, longest))) - usual


def first_release_pair(past: GroupHistory) -> Features:
    """Whether an entity and a counterparty have met, for a model that has no context.json."""
    line = past.timeline
    feature = FeatureSpec("earlier events", ACTIVITY, f"earlier events {AT}", LOG_COUNT)
    yield feature, np.log1p(line.end - line.start(past.spec.longest))
    yield recency(past)


def similarity_name(field: str, depth: int = RECENT_EVENTS) -> str:
    """That of the share of an entity's last events that are like this one in a field, or in TIME_OF_DAY."""
    return f"{_HABITS}{field} in the last {depth} events"


def habit_features(tokenizer: Tokenizer) -> list[FeatureSpec]:
    """The columns of `habits`."""
    compared = [(field.name, field.name, "a smaller" if field.has_value else "the same") for field in tokenizer.fields]
    compared.append((TIME_OF_DAY, tokenizer.hour.name, "the same"))
    features = []
    for depth in _DEPTHS:
        for name, group, alike in compared:
            description = f"the share of this {ENTITY}'s last {depth} events with {alike} {name}"
            features.append(FeatureSpec(similarity_name(name, depth), group, description, traits=_CLOCK))
    first = tokenizer.numbers[0].name
    for level in _LEVELS:
        description = f"{first} {level}, among this {ENTITY}'s last events"
        features.append(FeatureSpec(f"{_HABITS}{first} {level}", first, description))
    return [feature._replace(look_back=HABIT_SPAN, tier=Tier.HABIT) for feature in features]


def compare_with_recent_events(sequences: Sequences, rows: np.ndarray) -> Iterator[np.ndarray]:
    """[rows, habits], some at a time: each of the sorted rows beside its entity's last strictly earlier events."""
    columns = sequences.entity, sequences.time, sequences.values, sequences.tokens
    for at in range(0, len(rows), _CHUNK):
        chunk = rows[at : at + _CHUNK]
        near = chunk - _BACK  # [1 + earlier events, rows], the row itself first
        if (
            len(chunk) == _CHUNK == chunk[-1] - chunk[0] + 1 and near[-1, 0] >= 0
        ):  # consecutive rows need no copy for each
            stretches = (column[near[-1, 0] : chunk[-1] + 1].T.copy() for column in columns)
            entity, time, values, tokens = (
                sliding_window_view(stretch, len(chunk), -1)[..., ::-1, :] for stretch in stretches
            )
        else:
            entity, time = (column.take(near, mode="clip") for column in columns[:2])
            values, tokens = (
                column.take(near, axis=0, mode="clip").transpose(2, 0, 1).copy() for column in columns[2:]
            )
        age = time[0] - time[1:]
        counts = (near[1:] >= 0) & (entity[1:] == entity[0]) & (age > 0) & (age <= HABIT_SPAN)
        first = np.where(tokens[0] == MISSING, np.float32("nan"), values[0])
        blocks = [*_shares(counts, age, values, tokens[len(values) :]), _levels(counts, first)]
        yield np.concatenate(blocks, dtype=np.float32).T


def _shares(counts: np.ndarray, age: np.ndarray, values: np.ndarray, tokens: np.ndarray) -> list[np.ndarray]:
    """Shares of the last few events, and of the last many, that are like each event.

    For a number it is the share that are smaller, for another field the share with the same token, and at
    last the share within three hours of this time of day.
    """
    same_time = np.abs(age - age // DAY * DAY - DAY // 2) > DAY * 3 // 8
    alike = (
        np.concatenate([values[:, 1:] < values[:, :1], tokens[:, 1:] == tokens[:, :1], [same_time, counts]]) & counts
    )
    sums = (alike[:, :depth].view(np.uint8).sum(axis=1, dtype=np.uint8) for depth in _DEPTHS)
    return [_mean(counted[:-1], counted[-1]) for counted in sums]


def _levels(counts: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The first number, which is the amount if there is one, beside quantiles, which a few outliers do not move."""
    value = values[0]
    earlier = np.where(counts, values[1:], np.float32("nan"))
    latest = np.fmax.reduce(earlier[:_LATEST])
    last = (earlier == earlier).sum(axis=0) - 1
    ordered = np.sort(earlier.T.copy())  # NaN sorts last
    low, median, high, top = ordered[np.arange(len(value)), last * np.arange(1, 5)[:, None] // 4]
    return np.array([value - median, value - high, value - top, median, high - low, top - median, latest - median])
