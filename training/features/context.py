"""Context: what was known, strictly before an event, about its entity and its counterparties.

Habits are the part that says how an event fits its entity's own past. Without them, a new country looks like home.

The functions take events sorted by group, then time, and look at a bounded past. Sums are taken in fixed
point, so a value does not depend on which other events were computed with it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from datetime import timedelta

import numpy as np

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
_CHUNK = 1 << 14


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
        return GroupedEvents(*(getattr(self, field.name)[part] for field in fields(self)))


@dataclass(frozen=True)
class ContextSpec:
    windows: list[timedelta]
    label_delay: int
    has_amount: bool

    @property
    def longest(self) -> int:
        return microseconds(self.windows[-1])

    def spans(self) -> list[tuple[str, int]]:
        return [(format_duration(window), microseconds(window)) for window in self.windows]


class Timeline:
    """Sorted (group, time) pairs, and where in them the past of each asking event begins and ends."""

    def __init__(self, group: np.ndarray, time: np.ndarray, asking: GroupedEvents) -> None:
        # numpy orders complex numbers by real part, then imaginary: a two-column binary search.
        self._keys = group + 1j * time
        self._asking = asking.group + 1j * asking.time
        self._now = asking.time
        self._time = np.append(time, 0)
        self.end = self.start(0)

    def start(self, span: int) -> np.ndarray:
        return np.searchsorted(self._keys, self._asking - 1j * span)

    def total(self, running: np.ndarray, start: np.ndarray) -> np.ndarray:
        return running[self.end] - running[start]

    def age(self, index: np.ndarray, exists: np.ndarray) -> np.ndarray:
        return np.where(exists, self._now - self._time[index], np.nan)


def running(values: np.ndarray) -> np.ndarray:
    """Sums of the first 0, 1, 2... values. They may wrap around, which cancels in a difference."""
    return np.concatenate([[0], np.cumsum(values, dtype=np.int64)])


def _fixed(amounts: np.ndarray) -> np.ndarray:
    return np.rint(np.nan_to_num(amounts) * _FIXED_POINT).astype(np.int64)


def _mean(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return np.divide(total, count, out=np.full(len(total), np.nan), where=count > 0)


def _clipped(amounts: np.ndarray) -> np.ndarray:
    return np.clip(amounts, -_LARGEST_AMOUNT, _LARGEST_AMOUNT)


def _log_amount(amounts: np.ndarray) -> np.ndarray:
    return np.arcsinh(4 * amounts)


class _Amounts:
    """One amount per entry of a timeline, NaN for those that do not count."""

    def __init__(self, past: Timeline, amounts: np.ndarray) -> None:
        self._past, self._amounts = past, _clipped(amounts)
        self._counted, self._summed = running(~np.isnan(amounts)), running(_fixed(self._amounts))

    def mean(self, start: np.ndarray) -> np.ndarray:
        return self._average(self._summed, start)

    def deviations(self, amounts: np.ndarray, start: np.ndarray) -> np.ndarray:
        """How far `amounts` lie from the mean, in standard deviations, with the far ones drawn in."""
        mean, square = self.mean(start), self._average(running(_fixed(self._amounts**2)), start)
        return np.arcsinh((amounts - mean) / (np.sqrt(np.maximum(square - mean**2, 0)) + 0.05))

    def _average(self, running: np.ndarray, start: np.ndarray) -> np.ndarray:
        return _mean(self._past.total(running, start), self._past.total(self._counted, start)) / _FIXED_POINT


def _recency(past: Timeline, start: np.ndarray, span: int) -> np.ndarray:
    """1 for a moment ago, falling with the logarithm of the time since the last event to 0 at `span`."""
    return 1 - np.log1p(past.age(past.end - 1, past.end > start) / SECOND) / np.log1p(span / SECOND)


def activity(spec: ContextSpec, events: GroupedEvents, asking: GroupedEvents) -> Features:
    """How busy the group was, and how this amount compares."""
    past = Timeline(events.group, events.time, asking)
    amounts, own = _Amounts(past, events.amount), _clipped(asking.amount)
    yield "events in the last hour", np.log1p(past.end - past.start(HOUR)) / 2
    for name, span in spec.spans():
        start = past.start(span)
        yield f"events in {name}", np.log1p(past.end - start) / 3
        if spec.has_amount:
            mean = _log_amount(amounts.mean(start))
            yield f"mean amount in {name}", mean - 2
            yield f"amount over the mean of {name}", _log_amount(own) - mean
    yield "recency of the last event", _recency(past, start, spec.longest)
    if spec.has_amount:
        yield "amount in deviations from the mean", amounts.deviations(own, start)


def against_the_mean(spec: ContextSpec, past: Timeline, events: GroupedEvents, asking: GroupedEvents) -> np.ndarray:
    mean = _Amounts(past, events.amount).mean(past.start(spec.longest))
    return _log_amount(_clipped(asking.amount)) - _log_amount(mean)


def known_labels(
    spec: ContextSpec, events: GroupedEvents, asking: GroupedEvents
) -> tuple[Timeline, np.ndarray, np.ndarray]:
    """The group's labels in the order in which they became known: whether each is a fraud, and its event's place."""
    cleared = np.flatnonzero(events.cleared_at < NEVER)
    frauds = np.flatnonzero(events.fraud_at <= events.time + spec.label_delay + LATEST_REPORT)
    source = np.concatenate([cleared, frauds])
    known = np.concatenate([events.cleared_at[cleared], events.fraud_at[frauds]])
    order = np.argsort(events.group[source] + 1j * known, kind="stable")  # at one time, frauds come last
    return Timeline(events.group[source[order]], known[order], asking), order >= len(cleared), source[order]


def verdicts(spec: ContextSpec, events: GroupedEvents, asking: GroupedEvents) -> Features:
    past, is_fraud, source = known_labels(spec, events, asking)
    fraud_count = running(is_fraud)
    for name, span in spec.spans():
        start = past.start(span)
        found = past.total(fraud_count, start)
        yield f"known frauds in {name}", np.log1p(found)
        yield f"fraud rate in {name}", np.sqrt(_mean(found, past.end - start))
    yield "known labels", np.log1p(past.end - start) / 3

    def last(which: np.ndarray) -> np.ndarray:
        return np.append(-1, np.maximum.accumulate(np.where(which, np.arange(len(which)), -1)))[past.end]

    last_fraud, last_cleared = last(is_fraud), last(~is_fraud)
    run_start = np.maximum(last_cleared + 1, start)
    in_run = past.end > run_start
    yield "last known label is a fraud", np.where(past.end > start, in_run, np.nan)
    yield "length of the run of frauds", np.log1p(past.end - run_start)
    yield "age of the run of frauds", 2 * past.age(run_start, in_run) / spec.longest
    yield "recency of the last known fraud", 1 - past.age(last_fraud, last_fraud >= start) / spec.longest
    yield "age of the last cleared event", 2 * past.age(last_cleared, last_cleared >= start) / spec.longest
    newest = np.maximum(past.end - 3, start)
    yield "fraud rate of the last 3 known labels", _mean(past.total(fraud_count, newest), past.end - newest)
    yield (
        "labels since the last known fraud",
        np.where(last_fraud >= start, np.log1p(past.end - 1 - last_fraud), np.nan),
    )
    first_fraud = np.append(np.flatnonzero(is_fraud), len(is_fraud))[fraud_count[start]]
    yield "age of the first known fraud", 2 * past.age(first_fraud, first_fraud < past.end) / spec.longest
    if spec.has_amount:
        yield from _against_labelled(spec, events, asking, past, events.amount[source], is_fraud)


def _against_labelled(
    spec: ContextSpec,
    events: GroupedEvents,
    asking: GroupedEvents,
    labels: Timeline,
    amounts: np.ndarray,
    is_fraud: np.ndarray,
) -> Features:
    """Amounts beside those of known frauds and of cleared events. A plain mean is dragged along by a spree."""
    start, own = labels.start(spec.longest), _clipped(asking.amount)
    cleared = _Amounts(labels, np.where(is_fraud, np.nan, amounts))
    usual = _log_amount(cleared.mean(start))
    stolen = _log_amount(_Amounts(labels, np.where(is_fraud, amounts, np.nan)).mean(start))
    yield "mean amount of known frauds", stolen - 2
    yield "amount over that of known frauds", _log_amount(own) - stolen
    yield "amount of known frauds over that of cleared events", stolen - usual
    yield "amount over that of cleared events", _log_amount(own) - usual
    yield "amount in deviations from cleared events", cleared.deviations(own, start)
    past = Timeline(events.group, events.time, asking)
    lately = _Amounts(past, events.amount).mean(past.start(min(_LATELY, spec.longest)))
    yield "recent amounts over those of cleared events", _log_amount(lately) - usual


def standing(spec: ContextSpec, events: GroupedEvents, asking: GroupedEvents) -> Features:
    """The context of an entity or of a counterparty, with `features.version: 1`."""
    yield from activity(spec, events, asking)
    yield from verdicts(spec, events, asking)


def acquaintance(spec: ContextSpec, events: GroupedEvents, asking: GroupedEvents) -> Features:
    """The context of an entity and a counterparty together: whether they have met."""
    past = Timeline(events.group, events.time, asking)
    start = past.start(spec.longest)
    yield "earlier events", np.log1p(past.end - start)
    yield "recency of the last event", _recency(past, start, spec.longest)


def habit_names(fields: list[str]) -> list[str]:
    shares = [f"{name} in the last {depth} events" for depth in _DEPTHS for name in (*fields, "time of day")]
    return [f"{HABITS}{name}" for name in (*shares, *(f"{fields[0]} {level}" for level in _LEVELS))]


def habits(sequences: Sequences, rows: np.ndarray) -> Iterator[np.ndarray]:
    """[rows, habits], some at a time: each of the sorted rows beside its entity's last strictly earlier events."""
    for part in filter(len, np.split(rows, 1 + np.flatnonzero(np.diff(rows // _CHUNK)))):
        near = slice(max(part[0] - HABIT_EVENTS, 0), part[-1] + 1)
        time, values, tokens = sequences.time[near], sequences.values[near].T.copy(), sequences.tokens[near].T.copy()
        counts = _counted(sequences.entity[near], time)
        first = np.where(tokens[0] == MISSING, np.nan, values[0])
        found = [*_shares(counts, time, values, tokens[len(values) :]), _levels(counts, first)]
        yield np.concatenate(found, dtype=np.float32).T[part - near.start]


def _counted(entity: np.ndarray, time: np.ndarray) -> list[np.ndarray]:
    """For each distance from 1 on, whether the event that far back counts; from the first event that has one."""
    counts = []
    for back in range(1, HABIT_EVENTS + 1):
        age = time[back:] - time[:-back]
        counts.append((entity[back:] == entity[:-back]) & (age > 0) & (age <= HABIT_SPAN))
    return counts


def _shares(counts: list[np.ndarray], time: np.ndarray, values: np.ndarray, tokens: np.ndarray) -> list[np.ndarray]:
    """Shares of the last few events, and of the last many, that are like each event.

    For a number it is the share that are smaller, for another field the share with the same token, and at
    last the share within three hours of this time of day.
    """
    numbers, clock, shares = len(values), time % DAY, []
    counted, alike = np.zeros(len(time), np.uint8), np.zeros((numbers + len(tokens) + 1, len(time)), np.uint8)
    for back, count in enumerate(counts, 1):
        counted[back:] += count
        alike[:numbers, back:] += (values[:, :-back] < values[:, back:]) & count
        alike[numbers:-1, back:] += (tokens[:, :-back] == tokens[:, back:]) & count
        alike[-1, back:] += (np.abs(np.abs(clock[back:] - clock[:-back]) - DAY // 2) > DAY * 3 // 8) & count
        if back in _DEPTHS:
            shares.append(alike / np.where(counted, counted, np.nan))
    return shares


def _levels(counts: list[np.ndarray], value: np.ndarray) -> np.ndarray:
    """The first number, which is the amount if there is one, beside quantiles, which a few outliers do not move."""
    earlier = np.full((HABIT_EVENTS, len(value)), np.nan, np.float32)
    for back, count in enumerate(counts, 1):
        earlier[back - 1, back:] = np.where(count, value[:-back], np.nan)
    latest, last = np.fmax.reduce(earlier[:_LATEST]), (~np.isnan(earlier)).sum(axis=0) - 1
    ordered, events = np.sort(earlier.T.copy()), np.arange(len(value))  # NaN sorts last
    low, median, high, top = (ordered[events, last * quarters // 4] for quarters in (1, 2, 3, 4))
    return np.stack([value - median, value - high, value - top, median, high - low, top - median, latest - median])
