"""LightGBM's trees as a model that scores, and the weighted samples that they are fitted on."""

import ctypes
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import lightgbm as lgb
import numpy as np
from scipy.special import log_expit

from txnflow.features.sampling import stratified_weights
from txnflow.features.short_list import ShortList
from txnflow.features.tokenizer import Tokenizer

# On macOS torch and LightGBM each bring an OpenMP runtime, and in one process the worker threads of either may crash.
# On one thread neither starts any. This cap also holds where LightGBM takes no `num_threads`, as in reading a model.
if sys.platform == "darwin":
    lgb.basic._LIB.LGBM_SetMaxThreads(1)

BASE_PARAMETERS = {
    "learning_rate": 0.05,
    # With rare positives a leaf's hessian is tiny, and an unregularised Newton step diverges.
    "lambda_l2": 10.0,
    "max_delta_step": 4.0,
    "min_data_in_leaf": 10,
    "feature_fraction": 0.6,
    "cat_smooth": 30.0,
    "min_data_per_group": 50,
    # Column-wise histograms add each feature's rows in one order, whatever the number of threads.
    "deterministic": True,
    "force_col_wise": True,
    "feature_pre_filter": False,
    "verbosity": -1,
}
_LEAST_KEPT_SHARE = 0.05
_LISTED_FEATURES = 10


@dataclass(frozen=True)
class BoostedTrees:
    text: str
    threads: int | None = None
    short_list: ShortList | None = None
    """If the trees say of one candidate at a time whether it is the true class."""

    @cached_property
    def booster(self) -> lgb.Booster:
        return lgb.Booster(model_str=self.text)

    def logits(self, features: np.ndarray, threads: int | None = None) -> np.ndarray:
        if not len(features):
            return np.empty(0)
        rows = self.short_list.rows(features) if self.short_list else features
        if len(rows) == 1 and rows.dtype == np.float32:
            logits = self._logits_of_one_row(np.ascontiguousarray(rows))
        else:
            logits = np.asarray(self.booster.predict(rows, raw_score=True, num_threads=threads or self.threads or 0))
        if not self.short_list:
            return logits
        return self.short_list.spread(features, log_expit(logits).reshape(len(features), -1))

    def _logits_of_one_row(self, row: np.ndarray) -> np.ndarray:
        """The same as `Booster.predict`, which has no way to LightGBM's quicker call for one row."""
        outputs = self.booster.num_model_per_iteration()
        logits = np.empty((1, outputs) if outputs > 1 else 1)
        as_float32 = row.ctypes, lgb.basic._C_API_DTYPE_FLOAT32, row.size, True
        of_all_trees = lgb.basic._C_API_PREDICT_RAW_SCORE, 0, -1, b"num_threads=1"
        into_logits = ctypes.byref(ctypes.c_int64()), logits.ctypes
        predict = lgb.basic._LIB.LGBM_BoosterPredictForMatSingleRow
        lgb.basic._safe_call(predict(self.booster._handle, *as_float32, *of_all_trees, *into_logits))
        return logits

    def largest_gains(self, names: Sequence[str]) -> dict[str, float]:
        """The features whose splits gained most, with their shares of all gain."""
        gains = self.booster.feature_importance("gain")
        columns = np.argsort(-gains, kind="stable")[:_LISTED_FEATURES]
        return {names[column]: float(gains[column] / gains.sum()) for column in columns if gains[column] > 0}


def category_columns(tokenizer: Tokenizer) -> list[int]:
    """The columns whose tokens have no order. Hours and weekdays have one, and split better as numbers."""
    return [column for column, field in enumerate([*tokenizer.fields] * 2) if not field.is_ordered]


def only_columns(features: np.ndarray, columns: Sequence[int]) -> np.ndarray:
    """The other columns become constant, so that LightGBM leaves them out, and its model still takes all."""
    is_used = np.isin(range(features.shape[1]), columns)
    return features if is_used.all() else np.where(is_used, features, 0)


@dataclass(frozen=True)
class WeightedSample:
    features: np.ndarray
    label: np.ndarray
    weight: np.ndarray

    def thinned(self, kept_share: np.ndarray, seed: Sequence[int]) -> "WeightedSample":
        """Each row is kept with its probability, and then stands for the others too."""
        is_kept = np.random.default_rng(seed).random(len(kept_share)) < kept_share
        weight = (self.weight / kept_share).astype(np.float32)
        return WeightedSample(self.features[is_kept], self.label[is_kept], weight[is_kept])

    def summed_log_loss(self, logits: np.ndarray) -> float:
        """For a binary label."""
        return float((self.weight * (np.logaddexp(0, logits) - self.label * logits)).sum())


def candidate_sample(short_list: ShortList, sample: WeightedSample, seed: Sequence[int]) -> WeightedSample:
    """A row for each slot, labelled by whether it has the true class. Unlikely wrong ones are sampled and weighted."""
    is_true = short_list.is_true(sample.features, sample.label).ravel()
    likelihood = np.exp(short_list.split(sample.features)[1][..., 1]).ravel()
    kept_share = np.where(is_true, 1, np.clip(2 * np.sqrt(likelihood), _LEAST_KEPT_SHARE, 1))
    slots = WeightedSample(short_list.rows(sample.features), 1.0 * is_true, sample.weight.repeat(short_list.slots))
    return slots.thinned(kept_share, seed)


def concatenated(samples: Iterable[WeightedSample]) -> WeightedSample:
    parts = [(sample.features, sample.label, sample.weight) for sample in samples]
    return WeightedSample(*map(np.concatenate, zip(*parts, strict=True)))


def sample_rows(rows: np.ndarray, is_rare: np.ndarray, limit: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `limit` of the rows, in order, and the weights that make them stand for all."""
    weights = stratified_weights(is_rare, limit, np.random.default_rng(seed), shuffle=False)
    return rows[weights > 0], weights[weights > 0].astype(np.float32)
