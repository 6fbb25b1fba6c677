"""Context: what was known, strictly before an event, about its entity and its counterparties.

Habits are the part that says how an event fits its entity's own past. Without them, a new country looks like home.

The functions take events sorted by group, then time, and look at a bounded past. Sums are taken in fixed
point, so a value does not depend on which other events were computed with it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from txnflow.training.config.values import format_duration
from txnflow.training.features.periods import DAY, HOUR, NEVER, SECOND, microseconds
from txnflow.training.features.prepared import Sequences
from txnflow.training.features.tokenizer import MISSING

LATEST_REPORT = 60 * DAY
"""A fraud reported later than this after its label delay stays out of context, which keeps the past bounded."""
_LATELY = 7 * DAY
_FIXED_POINT = 2.0**16
_LARGEST_AMOUNT = 1e3

Features = Iterator[tuple[str, np.ndarray]]
HABITS = "habits: "
HABIT_EVENTS = 32
HABIT_SPAN = 30 * DAY
_DEPTHS = (3, HABIT_EVENTS)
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
_CHUNK = 1 << 11
_BACK = np.arange(HABIT_EVENTS + 1)[:, None]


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


@dataclass(frozen=True)
class ContextSpec:
    windows: list[timedelta]
    label_delay: int
    has_amount: bool

    @cached_property
    def longest(self) -> int:
        return microseconds(self.windows[-1])

    @cached_property
    def spans(self) -> list[tuple[str, int]]:
        return [(format_duration(window), microseconds(window)) for window in self.windows]


class Timeline:
    """Sorted (group, time) pairs, and where in them the past of each asking event begins and ends."""

    def __init__(self, group: np.ndarray, time: np.ndarray, asking: GroupedEvents, stride: int) -> None:
        self._keys, self.asking = pairs(group, time, stride), pairs(asking.group, asking.time, stride)
        self._moment = 1 if stride else 1j
        self._now, self._time = asking.time, time if len(time) else np.zeros(1, np.int64)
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


class Past:
    """Some groups' events as the asking ones see them. What several features need is worked out once."""

    def __init__(self, spec: ContextSpec, events: GroupedEvents, asking: GroupedEvents, stride: int = 0) -> None:
        """`stride` is that of `pairs`. It changes no value."""
        self.spec, self.events, self.asking, self.stride = spec, events, asking, stride
        self.timeline = Timeline(events.group, events.time, asking, stride)
        self.own = _clipped(asking.amount)
        self.own_level = _log_amount(self.own)

        cleared = (events.cleared_at < NEVER).nonzero()[0]
        frauds = (events.fraud_at <= events.time + (spec.label_delay + LATEST_REPORT)).nonzero()[0]
        source = np.concatenate([cleared, frauds])
        known = np.concatenate([events.cleared_at[cleared], events.fraud_at[frauds]])
        order = pairs(events.group[source], known, stride).argsort(kind="stable")  # at one time, frauds come last
        self.source, self.is_fraud = source[order], order >= len(cleared)
        """For each label, in the order in which they became known: its event's place, and its verdict."""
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
    found = np.empty(len(time), np.complex128)
    found.real, found.imag = group, time
    return found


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
        self._past, self._amounts = past, _clipped(np.where(counts, amounts, 0))
        self._counted, self._summed = running(counts), running(_fixed(self._amounts))

    def mean(self, span: int) -> np.ndarray:
        return self._average(self._summed, span)

    def deviations(self, amounts: np.ndarray, span: int) -> np.ndarray:
        """How far `amounts` lie from the mean, in standard deviations, with the far ones drawn in."""
        mean, square = self.mean(span), self._average(running(_fixed(self._amounts**2)), span)
        return np.arcsinh((amounts - mean) / (np.sqrt(np.maximum(square - mean**2, 0)) + 0.05))

    def _average(self, running: np.ndarray, span: int) -> np.ndarray:
        start = self._past.start(span)
        return _mean(self._past.total(running, start), self._past.total(self._counted, start)) / _FIXED_POINT


def recency(past: Past) -> np.ndarray:
    """1 for a moment ago, falling with the logarithm of the time since the last event to 0 at the longest window."""
    line, span = past.timeline, past.spec.longest
    return 1 - np.log1p(line.age(line.end - 1, line.end > line.start(span)) / SECOND) / np.log1p(span / SECOND)


def activity(past: Past) -> Features:
    """How busy the group was, and how this amount compares."""
    spec, line = past.spec, past.timeline
    yield "events in the last hour", np.log1p(line.end - line.start(HOUR)) / 2
    for name, span in spec.spans:
        yield f"events in {name}", np.log1p(line.end - line.start(span)) / 3
        if spec.has_amount:
            mean = _log_amount(past.amounts.mean(span))
            yield f"mean amount in {name}", mean - 2
            yield f"amount over the mean of {name}", past.own_level - mean
    yield "recency of the last event", recency(past)
    if spec.has_amount:
        yield "amount in deviations from the mean", past.amounts.deviations(past.own, spec.longest)


def against_the_mean(past: Past) -> np.ndarray:
    return past.own_level - _log_amount(past.amounts.mean(past.spec.longest))


def verdicts(past: Past) -> Features:
    spec, labels, frauds = past.spec, past.labels, past.frauds
    end = labels.end
    for name, span in spec.spans:
        start = labels.start(span)
        found = labels.total(frauds, start)
        yield f"known frauds in {name}", np.log1p(found)
        yield f"fraud rate in {name}", np.sqrt(_mean(found, end - start))
    yield "known labels", np.log1p(end - start) / 3

    # The places of the frauds, and of the cleared, between -1 and the end.
    of_frauds, of_cleared = (
        np.concatenate([[-1], own.nonzero()[0], [len(own)]]) for own in (past.is_fraud, ~past.is_fraud)
    )
    last_fraud, last_cleared = of_frauds[frauds[end]], of_cleared[end - frauds[end]]
    run_start = np.maximum(last_cleared + 1, start)
    in_run = end > run_start
    yield "last known label is a fraud", np.where(end > start, in_run, np.nan)
    yield "length of the run of frauds", np.log1p(end - run_start)
    yield "age of the run of frauds", 2 * labels.age(run_start, in_run) / spec.longest
    yield "recency of the last known fraud", 1 - labels.age(last_fraud, last_fraud >= start) / spec.longest
    yield "age of the last cleared event", 2 * labels.age(last_cleared, last_cleared >= start) / spec.longest
    newest = np.maximum(end - 3, start)
    yield "fraud rate of the last 3 known labels", _mean(labels.total(frauds, newest), end - newest)
    yield "labels since the last known fraud", np.where(last_fraud >= start, np.log1p(end - 1 - last_fraud), np.nan)
    first_fraud = of_frauds[frauds[start] + 1]
    yield "age of the first known fraud", 2 * labels.age(first_fraud, first_fraud < end) / spec.longest
    if spec.has_amount:
        yield from _against_labelled(past)


def _against_labelled(past: Past) -> Features:
    """Amounts beside those of known frauds and of cleared events. A plain mean is dragged along by a spree."""
    longest, amounts = past.spec.longest, past.events.amount[past.source]
    cleared = _Amounts(past.labels, np.where(past.is_fraud, np.nan, amounts))
    usual = _log_amount(cleared.mean(longest))
    stolen = _log_amount(_Amounts(past.labels, np.where(past.is_fraud, amounts, np.nan)).mean(longest))
    yield "mean amount of known frauds", stolen - 2
    yield "amount over that of known frauds", past.own_level - stolen
    yield "amount of known frauds over that of cleared events", stolen - usual
    yield "amount over that of cleared events", past.own_level - usual
    yield "amount in deviations from cleared events", cleared.deviations(past.own, longest)
    yield "recent amounts over those of cleared events", _log_amount(past.amounts.mean(min(_LATELY, longest))) - usual


def standing(past: Past) -> Features:
    """The context of an entity or of a counterparty, with `features.version: 1`."""
    yield from activity(past)
    yield from verdicts(past)


def acquaintance(past: Past) -> Features:
    """The context of an entity and a counterparty together: whether they have met."""
    yield "earlier events", np.log1p(past.timeline.end - past.timeline.start(past.spec.longest))
    yield "recency of the last event", recency(past)


def habit_names(fields: list[str]) -> list[str]:
    shares = [f"{name} in the last {depth} events" for depth in _DEPTHS for name in (*fields, "time of day")]
    return [f"{HABITS}{name}" for name in (*shares, *(f"{fields[0]} {level}" for level in _LEVELS))]


def habits(sequences: Sequences, rows: np.ndarray) -> Iterator[np.ndarray]:
    """[rows, habits], some at a time: each of the sorted rows beside its entity's last strictly earlier events."""
    columns = sequences.entity, sequences.time, sequences.values, sequences.tokens
    for at in range(0, len(rows), _CHUNK):
        own = rows[at : at + _CHUNK]
        near = own - _BACK  # [1 + earlier events, rows], the row itself first
        if len(own) == _CHUNK == own[-1] - own[0] + 1 and near[-1, 0] >= 0:  # consecutive rows need no copy for each
            stretches = (column[near[-1, 0] : own[-1] + 1].T.copy() for column in columns)
            entity, time, values, tokens = (sliding_window_view(one, len(own), -1)[..., ::-1, :] for one in stretches)
        else:
            entity, time = (column.take(near, mode="clip") for column in columns[:2])
            values, tokens = (
                column.take(near, axis=0, mode="clip").transpose(2, 0, 1).copy() for column in columns[2:]
            )
        age = time[0] - time[1:]
        counts = (near[1:] >= 0) & (entity[1:] == entity[0]) & (age > 0) & (age <= HABIT_SPAN)
        first = np.where(tokens[0] == MISSING, np.float32("nan"), values[0])
        found = [*_shares(counts, age, values, tokens[len(values) :]), _levels(counts, first)]
        yield np.concatenate(found, dtype=np.float32).T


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
    return [_mean(own[:-1], own[-1]) for own in sums]


def _levels(counts: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The first number, which is the amount if there is one, beside quantiles, which a few outliers do not move."""
    value, earlier = values[0], np.where(counts, values[1:], np.float32("nan"))
    latest, last = np.fmax.reduce(earlier[:_LATEST]), (earlier == earlier).sum(axis=0) - 1
    ordered = np.sort(earlier.T.copy())  # NaN sorts last
    low, median, high, top = ordered[np.arange(len(value)), last * np.arange(1, 5)[:, None] // 4]
    return np.array([value - median, value - high, value - top, median, high - low, top - median, latest - median])
