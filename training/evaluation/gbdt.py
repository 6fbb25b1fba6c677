"""The boosted baseline and its table. It is meant to be hard to beat: a weak one would flatter the network."""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import lightgbm as lgb
import numpy as np

from txnflow.training.features.prepared import Examples, Sequences
from txnflow.training.features.tokenizer import LONGEST_GAP, MISSING, Tokenizer

# On macOS torch and LightGBM each bring an OpenMP runtime, and in one process the worker threads of either may crash.
# On one thread neither starts any. This cap also holds where LightGBM takes no `num_threads`, as in reading a model.
if sys.platform == "darwin":
    lgb.basic._LIB.LGBM_SetMaxThreads(1)

_PARAMETERS = {
    "objective": "binary",
    "metric": "binary_logloss",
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
# Few frauds want small trees, and many reward larger ones. Validation decides.
_CANDIDATES = (
    {"num_leaves": 7, "min_sum_hessian_in_leaf": 0.1},
    {"num_leaves": 31, "min_sum_hessian_in_leaf": 1.0},
)
_PATIENCE = 50


@dataclass(frozen=True)
class Boosted:
    text: str
    threads: int | None = None

    @cached_property
    def booster(self) -> lgb.Booster:
        return lgb.Booster(model_str=self.text)

    def logits(self, features: np.ndarray, threads: int | None = None) -> np.ndarray:
        if not len(features):
            return np.empty(0)
        return np.asarray(self.booster.predict(features, raw_score=True, num_threads=threads or self.threads or 0))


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


@dataclass(frozen=True)
class Sample:
    features: np.ndarray
    label: np.ndarray
    weight: np.ndarray


def sample_rows(rows: np.ndarray, label: np.ndarray, limit: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `limit` of the rows, in order, and the weights that make them stand for all.

    Every fraud is kept, unless frauds alone would fill more than half of the sample.
    """
    weight = np.ones(len(rows), np.float32)
    if len(rows) <= limit:
        return rows, weight
    rng = np.random.default_rng(seed)
    frauds, others = np.flatnonzero(label == 1), np.flatnonzero(label != 1)
    fraud_count = min(len(frauds), max(limit // 2, limit - len(others)))
    kept = []
    for group, count in (frauds, fraud_count), (others, limit - fraud_count):
        kept.append(rng.choice(group, count, replace=False, shuffle=False))
        weight[group] = len(group) / max(count, 1)
    chosen = np.sort(np.concatenate(kept))
    return rows[chosen], weight[chosen]


def fit_gbdt(
    train: Sample,
    validation: Sample,
    categories: list[int],
    *,
    max_trees: int,
    seed: int,
    threads: int | None = None,
    on_progress: Callable[[float], None] = lambda share: None,
    candidates: Sequence[dict[str, Any]] = _CANDIDATES,
) -> str:
    """The best candidate at its best number of trees, in LightGBM's text format."""
    binning = {name: value for name, value in candidates[0].items() if name == "max_bin"}
    shared = _PARAMETERS | binning | {"seed": seed, "num_threads": threads or 0}
    fitting = lgb.Dataset(
        train.features, train.label, weight=train.weight, categorical_feature=categories, params=shared
    )
    checking = fitting.create_valid(validation.features, validation.label, weight=validation.weight)

    def fit(number: int, candidate: dict[str, Any]) -> tuple[float, str]:
        def report(state: lgb.callback.CallbackEnv) -> None:
            # The number of trees is not known ahead, so the share approaches the candidate's end.
            on_progress((number + state.iteration / (state.iteration + 100)) / len(candidates))

        booster = lgb.train(
            shared | candidate,
            fitting,
            max_trees,
            valid_sets=[checking],
            callbacks=[lgb.early_stopping(_PATIENCE, verbose=False), report],
        )
        # The loss is summed in parallel, so its last bits depend on the number of threads.
        [loss] = booster.best_score["valid_0"].values()
        return float(f"{loss:.10g}" if loss > 1 else f"{loss:.10f}"), booster.model_to_string()

    _, model = min((fit(*numbered) for numbered in enumerate(candidates)), key=lambda fitted: fitted[0])
    return re.sub(r"\[num_threads: -?\d+\]", "[num_threads: 0]", model)
