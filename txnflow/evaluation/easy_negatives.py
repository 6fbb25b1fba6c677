"""Local case-control sampling for a rare label: a negative that is easy to tell adds next to nothing to a gradient.

A small pilot model scores the negatives. Each is kept with a probability that grows with its score, and is weighted to
stand for those that are left out.
"""

from collections.abc import Sequence

import lightgbm as lgb
import numpy as np

from txnflow.evaluation.gbdt import BASE_PARAMETERS, WeightedSample, only_columns, sample_rows

_PILOT = {"objective": "binary", "num_leaves": 15, "learning_rate": 0.25, "feature_fraction": 0.5, "max_bin": 63}
_PILOT_TREES = 25
_PILOT_ROWS = 15_000
_KEPT_FACTORS = (1.5, 3.0)
_ENOUGH_NEGATIVES = 40_000
"""A negative is kept with the root of its probability times a factor: the one in this range that keeps so many."""
_LEAST_KEPT_SHARE = 0.02
_LEAST_KEPT_ROWS = 10_000
"""The pilot is wrong about some, so this share and this many are kept however easy they look."""


class NegativeSampler:
    """What is easy depends on the columns that a model may use, so each set of them has its own pilot."""

    def __init__(self, train: WeightedSample, seed: int, threads: int) -> None:
        self._train = train
        self._seed = seed
        self._threads = threads
        self._pilots: dict[tuple[int, ...], lgb.Booster] = {}

    def thinned(self, sample: WeightedSample, columns: Sequence[int] | None = None) -> WeightedSample:
        if len(sample.label) <= _LEAST_KEPT_ROWS:
            return sample
        columns = tuple(range(sample.features.shape[1]) if columns is None else columns)
        if columns not in self._pilots:
            self._pilots[columns] = self._fit_pilot(columns)
        hardness = np.sqrt(self._pilots[columns].predict(sample.features, num_threads=self._threads))
        is_positive = sample.label == 1
        factor = np.clip(_ENOUGH_NEGATIVES / (1 + hardness[~is_positive].sum()), *_KEPT_FACTORS)
        least_share = max(_LEAST_KEPT_SHARE, _LEAST_KEPT_ROWS / len(sample.label))
        kept_share = np.where(is_positive, 1, np.clip(factor * hardness, least_share, 1))
        return sample.thinned(kept_share, [self._seed, len(columns)])

    def _fit_pilot(self, columns: Sequence[int]) -> lgb.Booster:
        """It ignores the weights of `train`, so a negative that already stands for many is the likelier to be kept."""
        label = self._train.label
        rows, weight = sample_rows(np.arange(len(label)), label == 1, _PILOT_ROWS, self._seed)
        train_set = lgb.Dataset(only_columns(self._train.features[rows], columns), label[rows], weight=weight)
        parameters = BASE_PARAMETERS | _PILOT | {"seed": self._seed, "num_threads": self._threads}
        return lgb.train(parameters, train_set, _PILOT_TREES)
