"""The table that the boosted model sees: an event's fields, its context, and how it fits earlier habits."""

import numpy as np

from txnflow.training.data.periods import DAY
from txnflow.training.data.prepared import Sequences
from txnflow.training.data.tokenizer import MISSING, Tokenizer

HABIT_EVENTS = 32
_RECENT_EVENTS = 3
HABIT_SPAN = 30 * DAY
_CHUNK = 1 << 13


def gbdt_features(sequences: Sequences, context: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """[rows, features] float32, the fields first. Numbers keep their value, other fields their token."""
    fields, numbers = sequences.tokens.shape[1], sequences.values.shape[1]
    habits = fields + context.shape[1]
    features = np.empty((len(rows), habits + 2 * (fields + 1)), np.float32)
    for start in range(0, len(rows), _CHUNK):
        part, into = rows[start : start + _CHUNK], features[start : start + _CHUNK]
        tokens = sequences.tokens[part]
        into[:, :numbers] = sequences.values[part]
        into[:, numbers:fields] = tokens[:, numbers:]
        into[:, :fields][tokens == MISSING] = np.nan
        into[:, fields:habits] = context[part]
        into[:, habits:] = _habits(sequences, part)
    return features


def category_columns(tokenizer: Tokenizer) -> list[int]:
    """The columns whose tokens have no order. Hours and weekdays have one, and split better as numbers."""
    return [column for column, field in enumerate(tokenizer.fields) if field.kind == "category"]


def _habits(sequences: Sequences, rows: np.ndarray) -> np.ndarray:
    """Shares of the entity's last few events, and of its last many, that are like this one.

    For a number it is the share that are smaller, for another field the share with the same token, and at
    last the share at about this time of day. Without these, a new country would look like home.
    """
    back = rows[:, None] - np.arange(1, HABIT_EVENTS + 1)
    past = back.clip(0)
    age = sequences.time[rows, None] - sequences.time[past]
    counts = (back >= 0) & (sequences.entity[past] == sequences.entity[rows, None])
    counts &= (age > 0) & (age <= HABIT_SPAN)

    numbers = sequences.values.shape[1]
    alike = np.concatenate(
        [
            sequences.values.take(past, axis=0) < sequences.values[rows, None],
            sequences.tokens.take(past, axis=0)[:, :, numbers:] == sequences.tokens[rows, None, numbers:],
            (np.abs(age % DAY - DAY // 2) > DAY * 3 // 8)[:, :, None],  # within three hours
        ],
        axis=2,
    )
    alike &= counts[:, :, None]
    with np.errstate(invalid="ignore"):
        shares = [
            alike[:, :last].sum(axis=1, dtype=np.float32) / counts[:, :last].sum(axis=1, keepdims=True)
            for last in (_RECENT_EVENTS, HABIT_EVENTS)
        ]
    return np.concatenate(shares, axis=1)
