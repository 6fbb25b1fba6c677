"""A low-rank summary of each large category, such as the products that an entity has bought.

It is latent semantic analysis: the TF-IDF of an example's counts of the values, projected on the leading singular
vectors of the training examples.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file, save_file
from scipy.sparse import csr_array, vstack

from txnflow.features.cutoff_histories import DistinctValues, Histories, divide
from txnflow.features.lsa import singular_vectors
from txnflow.features.tokenizer import CategoryField, Tokenizer

ITEM_FACTORS = "item_factors.safetensors"
_RANK = 16
_FEWEST_VALUES = 48
"""A smaller category is described well enough by the shares of its commonest values."""
_MOST_CATEGORIES = 4
_MOST_EVENTS = 2_000_000
"""The factors are fitted on a sample of about this many events."""


@dataclass(frozen=True)
class ItemFactors:
    """Of one category."""

    weights: np.ndarray
    """[tokens] float32: the inverse document frequencies, and 0 for a token that is left out."""
    vectors: np.ndarray
    """[tokens, rank] float32, scaled so that the factors are of order one."""

    @classmethod
    def fit(cls, category: CategoryField, column: int, train: Histories) -> Self:
        chunks = [chunk.distinct(chunk.sequences.tokens[chunk.rows, column]) for chunk in train.chunks()]
        examples_with_token = sum(np.bincount(chunk.token, minlength=category.size) for chunk in chunks)
        weights = 1 + np.log((1 + len(train)) / (1 + examples_with_token))
        weights = np.where(examples_with_token > 1, weights, 0).astype(np.float32)
        weights[category.first_rare_token :] = 0
        matrix = vstack([_tf_idf(chunk, weights) for chunk in chunks], "csr")
        vectors = singular_vectors(matrix, _RANK)
        size = np.sqrt(((matrix @ vectors) ** 2).mean(axis=0))
        return cls(weights, (vectors / size.clip(1e-6)).astype(np.float32))

    def project(self, seen: DistinctValues) -> np.ndarray:
        """[examples, rank], NaN for an example without values."""
        return np.where(seen.ranges.count[:, None] > 0, _tf_idf(seen, self.weights) @ self.vectors, np.nan)


FactorsByCategory = dict[int, ItemFactors]
"""By a category's place among the tokenizer's `categorical_fields`."""


def fit_item_factors(tokenizer: Tokenizer, train: Histories) -> FactorsByCategory:
    """For the largest categories, from one training example of each entity."""
    sample = train[:: 1 + int((train.end - train.first).sum()) // _MOST_EVENTS]
    by_size = sorted(enumerate(tokenizer.categorical_fields), key=lambda pair: -len(pair[1].values))
    return {
        index: ItemFactors.fit(category, tokenizer.place(category), sample)
        for index, category in by_size[:_MOST_CATEGORIES]
        if len(category.values) >= _FEWEST_VALUES
    }


def write_item_factors(factors: FactorsByCategory, folder: Path) -> None:
    """A target without a large category has no such file."""
    if factors:
        arrays = {f"{index}.{name}": array for index, each in factors.items() for name, array in vars(each).items()}
        save_file(arrays, folder / ITEM_FACTORS)


def read_item_factors(folder: Path) -> FactorsByCategory:
    arrays = load_file(folder / ITEM_FACTORS) if (folder / ITEM_FACTORS).exists() else {}
    indexes = {int(name.partition(".")[0]) for name in arrays}
    return {index: ItemFactors(arrays[f"{index}.weights"], arrays[f"{index}.vectors"]) for index in indexes}


def _tf_idf(seen: DistinctValues, weights: np.ndarray) -> csr_array:
    """[examples, tokens], with logarithmic counts and rows of length one."""
    entries = (1 + np.log(seen.times)) * weights[seen.token]
    length = np.sqrt(seen.ranges.total(entries**2))
    entries = np.nan_to_num(divide(entries, seen.ranges.repeat(length)))
    return csr_array((entries, seen.token, np.append(0, seen.ranges.stop)), (len(length), len(weights)))
