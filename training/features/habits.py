"""The part of context that says how an event fits its entity's habits. Without it, a new country looks like home."""

from collections.abc import Iterator

import numpy as np

from txnflow.training.features.periods import DAY
from txnflow.training.features.prepared import Sequences
from txnflow.training.features.tokenizer import MISSING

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
