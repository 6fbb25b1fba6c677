"""The table that the boosted model sees: an event's fields, those of the event before, and its context."""

import numpy as np

from txnflow.training.features.prepared import Examples, Sequences
from txnflow.training.features.tokenizer import LONGEST_GAP, MISSING, Tokenizer


def gbdt_features(sequences: Sequences, examples: Examples, chosen: np.ndarray) -> np.ndarray:
    """[chosen, features] float32. The event before is the one that the network sees, and the gap is measured to."""
    rows = examples.rows(chosen)
    before = np.maximum(rows - 1, 0)
    follows = (rows > 0) & (sequences.entity[before] == sequences.entity[rows])
    follows &= sequences.time[rows] - sequences.time[before] <= LONGEST_GAP
    previous = _fields(sequences, before)
    previous[~follows] = np.nan
    return np.concatenate([_fields(sequences, rows), previous, examples.context[chosen]], axis=1)


def category_columns(tokenizer: Tokenizer) -> list[int]:
    """The columns whose tokens have no order. Hours and weekdays have one, and split better as numbers."""
    return [column for column, field in enumerate([*tokenizer.fields] * 2) if field.kind == "category"]


def _fields(sequences: Sequences, rows: np.ndarray) -> np.ndarray:
    """Numbers keep their value, other fields their token."""
    tokens = sequences.tokens[rows]
    fields = tokens.astype(np.float32)
    fields[:, : sequences.values.shape[1]] = sequences.values[rows]
    fields[tokens == MISSING] = np.nan
    return fields
