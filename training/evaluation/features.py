"""The table that the boosted model sees: an event's fields and its context."""

import numpy as np

from txnflow.training.data.prepared import Sequences
from txnflow.training.data.tokenizer import MISSING, Tokenizer


def gbdt_features(sequences: Sequences, context: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """[rows, features] float32, the fields first. Numbers keep their value, other fields their token."""
    tokens = sequences.tokens[rows]
    fields = tokens.astype(np.float32)
    fields[:, : sequences.values.shape[1]] = sequences.values[rows]
    fields[tokens == MISSING] = np.nan
    return np.concatenate([fields, context[rows]], axis=1)


def category_columns(tokenizer: Tokenizer) -> list[int]:
    """The columns whose tokens have no order. Hours and weekdays have one, and split better as numbers."""
    return [column for column, field in enumerate(tokenizer.fields) if field.kind == "category"]
