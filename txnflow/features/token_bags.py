"""Events as sparse rows of their tokens and n-grams, for a linear model."""

import numpy as np
from scipy.sparse import csr_array

from txnflow.features.ngrams import NO_NGRAM
from txnflow.features.prepared import Sequences
from txnflow.features.tokenizer import Tokenizer


def token_bags(tokenizer: Tokenizer, sequences: Sequences, rows: np.ndarray, ordered: bool = True) -> csr_array:
    """[rows, tokens and buckets] float32. An event's tokens have a length of one together, and so have its n-grams.

    Without `ordered`, the tokens of numbers and times are left out.
    """
    sizes = [field.size for field in tokenizer.fields]
    columns = sequences.tokens[rows] + np.cumsum([0, *sizes[:-1]])
    is_read = np.array([ordered or not field.is_ordered for field in tokenizer.fields])
    weights = np.broadcast_to(is_read * max(int(is_read.sum()), 1) ** -0.5, columns.shape)
    if sequences.ngrams is not None:
        ngrams = sequences.ngrams[rows].astype(np.int64)
        is_present = ngrams != NO_NGRAM
        columns = np.column_stack([columns, sum(sizes) + ngrams])
        weights = np.column_stack([weights, is_present / np.sqrt(is_present.sum(axis=1, keepdims=True).clip(1))])
    is_used = weights > 0
    starts = np.append(0, is_used.sum(axis=1).cumsum())
    shape = len(rows), sum(sizes) + tokenizer.ngram_buckets
    return csr_array((weights[is_used].astype(np.float32), columns[is_used], starts), shape)
