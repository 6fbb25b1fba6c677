"""The LightGBM baseline. It is meant to be hard to beat: a weak one would flatter the network."""

import itertools
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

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

_PARAMETERS = {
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
_PATIENCE = 50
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
        logits = np.asarray(self.booster.predict(rows, raw_score=True, num_threads=threads or self.threads or 0))
        if not self.short_list:
            return logits
        return self.short_list.spread(features, log_expit(logits).reshape(len(features), -1))

    def largest_gains(self, names: Sequence[str]) -> dict[str, float]:
        """The features whose splits gained most, with their shares of all gain."""
        gains = self.booster.feature_importance("gain")
        columns = np.argsort(-gains, kind="stable")[:_LISTED_FEATURES]
        return {names[column]: float(gains[column] / gains.sum()) for column in columns if gains[column] > 0}


def category_columns(tokenizer: Tokenizer) -> list[int]:
    """The columns whose tokens have no order. Hours and weekdays have one, and split better as numbers."""
    return [column for column, field in enumerate([*tokenizer.fields] * 2) if not field.is_ordered]


@dataclass(frozen=True)
class WeightedSample:
    features: np.ndarray
    label: np.ndarray
    weight: np.ndarray

    def summed_log_loss(self, logits: np.ndarray) -> float:
        """For a binary label."""
        return float((self.weight * (np.logaddexp(0, logits) - self.label * logits)).sum())


def candidate_sample(short_list: ShortList, sample: WeightedSample, seed: Sequence[int]) -> WeightedSample:
    """A row for each slot, labelled by whether it has the true class. Unlikely wrong ones are sampled and weighted."""
    is_true = short_list.is_true(sample.features, sample.label).ravel()
    likelihood = np.exp(short_list.split(sample.features)[1][..., 1]).ravel()
    kept_share = np.where(is_true, 1, np.clip(2 * np.sqrt(likelihood), _LEAST_KEPT_SHARE, 1))
    is_kept = np.random.default_rng(seed).random(len(kept_share)) < kept_share
    weight = (sample.weight.repeat(short_list.slots) / kept_share).astype(np.float32)
    return WeightedSample(short_list.rows(sample.features)[is_kept], 1.0 * is_true[is_kept], weight[is_kept])


def concatenated(samples: Iterable[WeightedSample]) -> WeightedSample:
    parts = [(sample.features, sample.label, sample.weight) for sample in samples]
    return WeightedSample(*map(np.concatenate, zip(*parts, strict=True)))


def sample_rows(rows: np.ndarray, is_rare: np.ndarray, limit: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `limit` of the rows, in order, and the weights that make them stand for all."""
    weights = stratified_weights(is_rare, limit, np.random.default_rng(seed), shuffle=False)
    return rows[weights > 0], weights[weights > 0].astype(np.float32)


@dataclass(frozen=True)
class Hyperparameters:
    name: str
    parameters: dict[str, Any]
    categories: Sequence[int] = ()
    """The columns that are split as sets of values."""
    columns: Sequence[int] | None = None
    """Those that it may use. The model still takes all, so that scoring need not know."""


@dataclass(frozen=True)
class Member:
    hyperparameters: Hyperparameters
    trees: int
    """The best number on validation."""


@dataclass(frozen=True)
class Recipe:
    """How a model was fitted, which is all that it takes to fit it again on other examples."""

    name: str
    members: list[Member]
    """The model is their average."""
    train_weight: float
    """How many examples its sample stood for."""


@dataclass(frozen=True, eq=False)
class FittedTrees:
    recipe: Recipe
    text: str
    """In LightGBM's format."""
    loss: float


@dataclass(frozen=True)
class TreeSettings:
    """What all fits of a task share."""

    max_trees: int
    seed: int
    threads: int | None = None
    on_tree: Callable[[], None] = lambda: None
    names: Sequence[str] = ()
    objective: Mapping[str, Any] = field(default_factory=dict)
    """The output type's parameters."""


@dataclass
class TreeFitter:
    train: WeightedSample
    validation: WeightedSample
    settings: TreeSettings
    _binned: dict[tuple[int | None, ...], lgb.Dataset] = field(default_factory=dict, init=False)
    """All columns of `train`, by the number of bins and the categories, for the fits that agree in those."""

    def fit_best(self, candidates: Sequence[Hyperparameters]) -> FittedTrees:
        """By the loss on validation, at the best number of trees. The earlier wins a tie."""
        return min(map(self.fit, candidates), key=lambda model: model.loss)

    def fit(self, hyperparameters: Hyperparameters) -> FittedTrees:
        booster = _boost(
            hyperparameters, self.settings.max_trees, self.train, self.validation, self.settings, self._binned
        )
        # The loss is summed in parallel, so its last bits depend on the number of threads.
        [loss] = booster.best_score["valid_0"].values()
        rounded = float(f"{loss:.10g}" if loss > 1 else f"{loss:.10f}")
        member = Member(hyperparameters, max(booster.best_iteration, 1))
        recipe = Recipe(hyperparameters.name, [member], float(self.train.weight.sum()))
        return FittedTrees(recipe, _as_text(booster), rounded)

    def average(self, name: str, models: Sequence[FittedTrees]) -> FittedTrees:
        """For a binary label: one model whose logit is the mean of theirs."""
        text = _averaged([model.text for model in models])
        loss = self.validation.summed_log_loss(self.validation_logits(text)) / float(self.validation.weight.sum())
        members = [member for model in models for member in model.recipe.members]
        return FittedTrees(Recipe(name, members, float(self.train.weight.sum())), text, loss)

    def validation_logits(self, text: str) -> np.ndarray:
        return BoostedTrees(text, self.settings.threads).logits(self.validation.features)


def _boost(
    hyperparameters: Hyperparameters,
    trees: int,
    sample: WeightedSample,
    validation: WeightedSample | None,
    settings: TreeSettings,
    binned: dict[tuple[int | None, ...], lgb.Dataset],
) -> lgb.Booster:
    parameters: dict[str, Any] = {**_PARAMETERS, **settings.objective, **hyperparameters.parameters}
    parameters |= {"seed": settings.seed, "num_threads": settings.threads or 0}
    patience = parameters.pop("early_stopping_round", _PATIENCE)
    min_delta = parameters.pop("early_stopping_min_delta", 0.0)
    features = sample.features
    if hyperparameters.columns is not None:
        features = np.where(np.isin(range(features.shape[1]), hyperparameters.columns), features, 0)
    train_set = lgb.Dataset(
        features,
        sample.label,
        weight=sample.weight,
        feature_name=_identifiers(settings.names) or "auto",
        categorical_feature=list(hyperparameters.categories),
        params=parameters,
    )
    if features is sample.features:  # LightGBM bins a dataset when it first trains on it
        train_set = binned.setdefault((parameters.get("max_bin"), *hyperparameters.categories), train_set)
    callbacks: list[Callable[..., None]] = [lambda _: settings.on_tree()]
    if validation is None:
        return lgb.train(parameters, train_set, trees, callbacks=callbacks)
    validation_set = train_set.create_valid(validation.features, validation.label, weight=validation.weight)
    stopping = lgb.early_stopping(patience, verbose=False, min_delta=min_delta)
    return lgb.train(parameters, train_set, trees, valid_sets=[validation_set], callbacks=[stopping, *callbacks])


def refit(recipes: Mapping[str, Recipe], sample: WeightedSample, settings: TreeSettings) -> dict[str, str]:
    """The text of each model on other examples, with a few more trees if they are more."""

    def refit_model(recipe: Recipe) -> str:
        growth = (sample.weight.sum() / recipe.train_weight) ** 0.5
        texts = [
            _as_text(
                _boost(
                    member.hyperparameters,
                    min(round(member.trees * growth), settings.max_trees),
                    sample,
                    None,
                    settings,
                    {},
                )
            )
            for member in recipe.members
        ]
        return _averaged(texts)

    return {name: refit_model(recipe) for name, recipe in recipes.items()}


def _identifiers(names: Sequence[str]) -> list[str]:
    """LightGBM takes no spaces or punctuation, and no name twice."""
    plain = [re.sub(r"\W+", "_", name).strip("_") or "_" for name in names]
    return [f"{name}__{place}" if plain.count(name) > 1 else name for place, name in enumerate(plain)]


def _as_text(booster: lgb.Booster) -> str:
    return re.sub(r"\[num_threads: -?\d+\]", "[num_threads: 0]", booster.model_to_string())


def _averaged(texts: Sequence[str]) -> str:
    """One model with the trees of all, each with its values divided by the number of models."""
    if len(texts) == 1:
        return texts[0]

    def divided(line: re.Match[str]) -> str:
        return line[1] + " ".join(repr(float(value) / len(texts)) for value in line[2].split())

    sections = [re.split(r"^(?:Tree=\d+|end of trees)\n", text, flags=re.MULTILINE) for text in texts]
    header, *_, footer = sections[0]
    trees = [tree for parts in sections for tree in parts[1:-1]]
    body = "".join(f"Tree={number}\n{tree}" for number, tree in enumerate(trees))
    body = re.sub(r"^(leaf_value=|internal_value=)(.*)$", divided, body, flags=re.MULTILINE)
    header = re.sub(r"tree_sizes=.*\n", "", header)
    # LightGBM writes it out again with the trees' sizes and the features' importances.
    return _as_text(lgb.Booster(model_str=f"{header}{body}end of trees\n{footer}"))


def tree_counter(on_progress: Callable[[float], None]) -> Callable[[], None]:
    """An `on_tree`. The number of trees is not known ahead, so the share only approaches 1."""
    trees = itertools.count()
    return lambda: on_progress(1 - math.exp(-next(trees) / 800))
