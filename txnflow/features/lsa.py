"""Latent semantic analysis. Nothing here calls BLAS, whose results may depend on the number of threads."""

import numpy as np
from scipy.sparse import csr_array

from txnflow.features.ngrams import NO_NGRAM

_ITERATIONS = 10
_SMALLEST_FACTOR = 1e-3


def ngram_vectors(ngrams: np.ndarray, events: np.ndarray, buckets: int, rank: int) -> np.ndarray:
    """[buckets, rank], whose `pooled_vectors` are a text's TF-IDF projected on the leading singular vectors.

    `ngrams` are those of distinct texts, and `events` says how many have each. The factors are of order one.
    """
    is_present = ngrams != NO_NGRAM
    counts = is_present.sum(axis=1)
    columns = ngrams[is_present].astype(np.int32)
    # A frequent text counts more than a rare one, but does not take all the factors for itself.
    text_weights = 1 + np.log(events)
    frequencies = np.bincount(columns, text_weights.repeat(counts), buckets)
    weights = np.where(frequencies > 1, 1 + np.log((1 + text_weights.sum()) / (1 + frequencies)), 0)
    entries = weights[columns] * np.sqrt(text_weights / counts.clip(1)).repeat(counts)
    matrix = csr_array((entries, columns, np.append(0, counts.cumsum())), (len(ngrams), buckets))
    vectors = singular_vectors(matrix, rank)
    sizes = np.sqrt(((matrix @ vectors) ** 2).sum(axis=0) / max(text_weights.sum(), 1))
    return weights[:, None] * vectors / sizes.clip(_SMALLEST_FACTOR)


def singular_vectors(matrix: csr_array, rank: int) -> np.ndarray:
    """[columns, rank]: the leading right singular vectors, by orthogonal iteration. Any beyond its rank are 0."""
    vectors = np.random.default_rng(0).normal(size=(matrix.shape[1], rank))
    for _ in range(_ITERATIONS):
        basis = np.ascontiguousarray((matrix.T @ (matrix @ vectors)).T)
        for place, vector in enumerate(basis):  # Gram-Schmidt
            earlier = basis[:place]
            vector -= np.einsum("kt,k->t", earlier, np.einsum("kt,t->k", earlier, vector))
            length = np.sqrt((vector**2).sum())
            vector *= 1 / length if length > 1e-6 else 0
        vectors = np.ascontiguousarray(basis.T)
    return vectors
