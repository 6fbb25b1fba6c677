"""The part of context that says how an event fits its entity's habits. Without it, a new country looks like home."""

import numpy as np

from txnflow.training.data.periods import DAY
from txnflow.training.data.prepared import Sequences

HABITS = "habits: "
HABIT_EVENTS = 32
HABIT_SPAN = 30 * DAY
_DEPTHS = (3, HABIT_EVENTS)
_CHUNK = 1 << 14


def habit_names(fields: list[str]) -> list[str]:
    return [f"{HABITS}{name} in the last {depth} events" for depth in _DEPTHS for name in (*fields, "time of day")]


def fill_habits(sequences: Sequences, habits: np.ndarray) -> None:
    """Shares of the entity's last few strictly earlier events, and of its last many, that are like each event.

    For a number it is the share that are smaller, for another field the share with the same token, and at
    last the share within three hours of this time of day.
    """
    numbers, fields = sequences.values.shape[1], sequences.tokens.shape[1]
    for start in range(0, len(sequences), _CHUNK):
        lead = min(start, HABIT_EVENTS)
        rows = slice(start - lead, start + _CHUNK)
        entity, time = sequences.entity[rows], sequences.time[rows]
        clock = time % DAY
        values, tokens = sequences.values[rows].T.copy(), sequences.tokens[rows, numbers:].T.copy()
        counted, alike, shares = np.zeros(len(time), np.uint8), np.zeros((fields + 1, len(time)), np.uint8), []
        for back in range(1, HABIT_EVENTS + 1):
            age = time[back:] - time[:-back]
            counts = (entity[back:] == entity[:-back]) & (age > 0) & (age <= HABIT_SPAN)
            counted[back:] += counts
            alike[:numbers, back:] += (values[:, :-back] < values[:, back:]) & counts
            alike[numbers:-1, back:] += (tokens[:, :-back] == tokens[:, back:]) & counts
            alike[-1, back:] += (np.abs(np.abs(clock[back:] - clock[:-back]) - DAY // 2) > DAY * 3 // 8) & counts
            if back in _DEPTHS:
                shares.append(alike / np.where(counted, counted, np.nan))
        habits[start : start + _CHUNK] = np.concatenate(shares).T[lead:]
