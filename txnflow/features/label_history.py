"""The earlier labels that an event may know of: those of its entity, of each counterparty, and of each pair of them.

A label is known strictly after the label delay. Sums run over labels in an order that depends on their values alone,
so they are the same whichever other events are computed with them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from txnflow.features.event_aggregates import sort_keys
from txnflow.features.periods import DAY
from txnflow.features.spec import ENTITY
from txnflow.features.windows import concatenated_ranges

LABEL_REACH = 730 * DAY
"""A label counts for this long after it became known."""
MOST_LABELS = 256
"""Of a subject's labels, only the latest count, which bounds the work for a busy one."""
_HALF_LIVES = (3, 30, 180)
"""In days. Ages count from the subject's latest label."""
_SIMILAR_AMOUNT = 0.25
"""A label's weight falls by e for each such distance between the logarithms of two amounts."""
_MIXING_FACTOR = np.uint64(0x9E3779B97F4A7C15)


class Subject(NamedTuple):
    """Whose earlier labels are meant."""

    name: str
    at: str
    """For descriptions: "at this merchant"."""
    columns: list[int]
    """Of `KeyedEvents.keys`."""


def subjects(counterparties: Sequence[str]) -> list[Subject]:
    """From the least specific to the most, which is the entity with its first counterparty."""
    parties = list(enumerate(counterparties, 1))[::-1]
    return [
        Subject("entity", f"of this {ENTITY}", [0]),
        *(Subject(name, f"at this {name}", [column]) for column, name in parties),
        *(Subject(f"entity with {name}", f"of this {ENTITY} at this {name}", [0, column]) for column, name in parties),
    ]


@dataclass(frozen=True)
class KeyedEvents:
    keys: np.ndarray
    """[events, 1 + counterparties] uint64: a number for the entity and for each counterparty, or 0 for none."""
    time: np.ndarray
    amount: np.ndarray
    """In units of a typical amount; NaN where missing."""

    def __getitem__(self, rows: np.ndarray | slice) -> "KeyedEvents":
        return KeyedEvents(self.keys[rows], self.time[rows], self.amount[rows])

    def key(self, subject: Subject) -> np.ndarray:
        """One number for each event's subject, or 0 if it lacks a part of it."""
        keys = self.keys[:, subject.columns]
        return (keys[:, 0] * _MIXING_FACTOR + keys[:, 1:].sum(axis=1)) * keys.all(axis=1)


@dataclass(frozen=True)
class KnownLabels:
    events: KeyedEvents
    label: np.ndarray
    """A number, or the place of a class."""
    entity_hash: np.ndarray
    """It orders simultaneous labels."""
    reported_at: np.ndarray | None = None
    """If a label may have come later than the label delay, when it did."""


@dataclass(frozen=True)
class EarlierLabels:
    """A row for each pair of an event and one of its subject's labels. An event's rows run from its oldest label."""

    events: int
    event: np.ndarray
    label: np.ndarray
    days: np.ndarray
    """From the labelled event to this one."""
    amount_distance: np.ndarray

    def days_since_latest(self) -> np.ndarray:
        """[events], NaN for one without labels."""
        days = np.full(self.events, np.nan)
        is_last = np.diff(self.event, append=self.events) > 0
        days[self.event[is_last]] = self.days[is_last]
        return days

    def weights(self, has_amount: bool) -> Iterator[tuple[str, np.ndarray]]:
        """Each way to weigh the labels, with words for it. The first counts them all alike."""
        yield "", np.ones(len(self.event))
        ages = self.days - self.days_since_latest()[self.event]
        for half_life in _HALF_LIVES:
            decayed = np.exp2(-ages / half_life)
            yield f" with a half-life of {half_life}d", decayed
        if has_amount:
            yield " with a similar amount", decayed * np.exp(-self.amount_distance / _SIMILAR_AMOUNT)
            yield " with the same amount", decayed * (self.amount_distance == 0)


class LabelHistory:
    """One subject's labels, sorted so that those of any event are a range."""

    def __init__(self, subject: Subject, labels: KnownLabels, delay: int) -> None:
        self.subject = subject
        self._delay = delay
        events = labels.events
        key = events.key(subject)
        order = np.lexsort((labels.label, events.amount, labels.entity_hash, events.time, key))
        order = order[key[order] != 0]
        self._keys, group = np.unique(key[order], return_inverse=True)
        self._time = events.time[order]
        self._sort_keys = sort_keys(group, self._time)
        self._label = labels.label[order]
        self._log_amount = _log_amount(events.amount[order])
        self._reported_at = None if labels.reported_at is None else labels.reported_at[order]

    def before(self, events: KeyedEvents) -> EarlierLabels:
        key = events.key(self.subject)
        group = self._keys.searchsorted(key)
        group[np.append(self._keys, np.uint64(0))[group] != key] = len(self._keys)
        until = events.time - self._delay
        start, end = (self._sort_keys.searchsorted(sort_keys(group, time)) for time in (until - LABEL_REACH, until))
        start = np.maximum(start, end - MOST_LABELS)
        rows = concatenated_ranges(start, end)
        event = np.arange(len(key)).repeat(end - start)
        if self._reported_at is not None:
            is_known = self._reported_at[rows] < events.time[event]
            rows = rows[is_known]
            event = event[is_known]
        days = (events.time[event] - self._time[rows]) / DAY
        distance = np.abs(_log_amount(events.amount)[event] - self._log_amount[rows])
        return EarlierLabels(len(key), event, self._label[rows], days, np.where(np.isnan(distance), np.inf, distance))


def _log_amount(amount: np.ndarray) -> np.ndarray:
    """In single precision, so that equal amounts are equal however they were stored."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.arcsinh(50 * amount.clip(-1e30, 1e30)).astype(np.float32)
