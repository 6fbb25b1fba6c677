"""The table that the boosted model sees: each event's fields, then its context."""

import numpy as np

from txnflow.training.data.prepared import Sequences
from txnflow.training.data.tokenizer import Tokenizer

_CHUNK = 1 << 16


def gbdt_features(sequences: Sequences, context: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """[rows, fields + context features] float32. Numbers keep their value, other fields their token."""
    fields, numbers = sequences.tokens.shape[1], sequences.values.shape[1]
    features = np.empty((len(rows), fields + context.shape[1]), np.float32)
    for start in range(0, len(rows), _CHUNK):
        part, into = rows[start : start + _CHUNK], features[start : start + _CHUNK]
        tokens = sequences.tokens[part]
        into[:, :numbers] = sequences.values[part]
        into[:, numbers:fields] = tokens[:, numbers:]
        into[:, :fields][tokens == 0] = np.nan
        into[:, fields:] = context[part]
    return features


def category_columns(tokenizer: Tokenizer) -> list[int]:
    """The columns whose tokens have no order. Hours and weekdays have one, and split better as numbers."""
    return [column for column, field in enumerate(tokenizer.fields) if field.kind == "category"]
