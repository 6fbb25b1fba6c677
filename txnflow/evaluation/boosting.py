"""Fitting LightGBM's trees: with early stopping on validation, as an average, and again on more examples."""

import itertools
import math
import re
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import lightgbm as lgb
import numpy as np

from txnflow.evaluation.gbdt import BoostedTrees, WeightedSample, sample_rows
from txnflow.store.executors import cores

T = TypeVar("T")
R = TypeVar("R")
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
_VALUES_PER_THREAD = 2_000_000
"""With less of the table each, LightGBM's threads spend their time waiting for each other."""

_PILOT = {"num_leaves": 15, "learning_rate": 0.25, "feature_fraction": 0.5, "max_bin": 63}
_PILOT_TREES = 25
_PILOT_ROWS = 15_000
_KEPT_FACTORS = (1.5, 3.0)
_ENOUGH_NEGATIVES = 40_000
"""A negative is kept with the root of its probability times a factor: the one in this range that keeps so many."""
_LEAST_KEPT_SHARE = 0.02
_LEAST_KEPT_ROWS = 10_000
"""The pilot is wrong about some, so this share and this many are kept however easy they look."""


@dataclass(frozen=True)
class Hyperparameters:
    name: str
    parameters: dict[str, Any]
    categories: Sequence[int] = ()
    """The columns that are split as sets of values."""
    columns: Sequence[int] | None = None
    """Those that it may use. The model still takes all, so that scoring need not know."""

    @property
    def binning(self) -> Hashable:
        """Fits that agree in this can share their binned rows."""
        return self.parameters.get("max_bin"), tuple(self.categories), self.columns and tuple(self.columns)


@dataclass(frozen=True)
class Member:
    hyperparameters: Hyperparameters
    trees: int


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
    thins_negatives: bool = False
    """For a rare binary label: whether the negatives that a pilot model finds easy are sampled and weighted."""


class TreeFitter:
    def __init__(self, train: WeightedSample, validation: WeightedSample, settings: TreeSettings) -> None:
        self.train = train
        self.settings = settings
        self._trainer = _Trainer(train, validation, settings)
        self._logits: dict[FittedTrees, np.ndarray] = {}

    @property
    def validation(self) -> WeightedSample:
        """The rows on which every fit is judged."""
        assert self._trainer.validation
        return self._trainer.validation

    def fit(self, candidates: Sequence[Hyperparameters]) -> list[FittedTrees]:
        """Each with the number of trees that is best on validation."""
        return self._trainer.boost([Member(candidate, self.settings.max_trees) for candidate in candidates])

    def fit_best(self, candidates: Sequence[Hyperparameters]) -> FittedTrees:
        """By the loss on validation. The earlier wins a tie."""
        return min(self.fit(candidates), key=lambda model: model.loss)

    def average(self, name: str, models: Sequence[FittedTrees]) -> FittedTrees:
        """For a binary label: one model whose logit is the mean of theirs."""
        text = _averaged([model.text for model in models])
        loss = self.summed_loss(models) / float(self.validation.weight.sum())
        members = [member for model in models for member in model.recipe.members]
        return FittedTrees(Recipe(name, members, float(self.train.weight.sum())), text, loss)

    def summed_loss(self, models: Sequence[FittedTrees]) -> float:
        """For a binary label: the log loss of their average, summed over validation."""
        for model in models:
            if model not in self._logits:
                trees = BoostedTrees(model.text, self._trainer.threads_each(1))
                self._logits[model] = trees.logits(self.validation.features)
        return self.validation.summed_log_loss(np.mean([self._logits[model] for model in models], axis=0))


def refit(recipes: Mapping[str, Recipe], sample: WeightedSample, settings: TreeSettings) -> dict[str, str]:
    """The text of each model on other examples, with a few more trees if they are more."""

    def grown(recipe: Recipe) -> list[Member]:
        growth = (sample.weight.sum() / recipe.train_weight) ** 0.5
        return [
            replace(member, trees=min(round(member.trees * growth), settings.max_trees)) for member in recipe.members
        ]

    members = [member for recipe in recipes.values() for member in grown(recipe)]
    distinct = [member for place, member in enumerate(members) if member not in members[:place]]
    texts = [model.text for model in _Trainer(sample, None, settings).boost(distinct)]
    return {
        name: _averaged([texts[distinct.index(member)] for member in grown(recipe)]) for name, recipe in recipes.items()
    }


class _Trainer:
    """It bins the rows once for the fits that can share them, and runs those fits side by side."""

    def __init__(self, train: WeightedSample, validation: WeightedSample | None, settings: TreeSettings) -> None:
        self.train = train
        self.settings = settings
        self._binned: dict[Hashable, tuple[lgb.Dataset, lgb.Dataset | None]] = {}
        self._is_ending = threading.Event()
        self.validation = validation and self._thinned(validation, None, self.threads_each(1))

    def boost(self, members: Sequence[Member]) -> list[FittedTrees]:
        """With validation, a member's `trees` are the most that it may have."""
        by_binning = {member.hyperparameters.binning: member.hyperparameters for member in members}
        missing = {binning: value for binning, value in by_binning.items() if binning not in self._binned}
        self._binned.update(zip(missing, self._side_by_side(self._bin, list(missing.values())), strict=True))
        return self._side_by_side(self._boost, members)

    def _side_by_side(self, work: Callable[[T, int], R], items: Sequence[T]) -> list[R]:
        """Separate fits never wait for each other, as the threads of one do whenever another stage has their core.

        LightGBM has one number of threads for the whole process, so all of them get the same.
        """
        threads = self.threads_each(len(items))
        with ThreadPoolExecutor(self.settings.threads or cores(), "lightgbm") as pool:
            try:
                futures = [pool.submit(work, item, threads) for item in items]
                for future in as_completed(futures):
                    future.result()
                return [future.result() for future in futures]
            except BaseException:
                self._is_ending.set()
                raise

    def threads_each(self, fits: int) -> int:
        share = (self.settings.threads or cores()) // max(fits, 1)
        return max(1, min(share, self.train.features.size // _VALUES_PER_THREAD))

    def _bin(self, hyperparameters: Hyperparameters, threads: int) -> tuple[lgb.Dataset, lgb.Dataset | None]:
        train = self._thinned(self.train, hyperparameters.columns, threads)
        train_set = self._dataset(train, hyperparameters, threads)
        if self.validation is None:
            return train_set, None
        return train_set, self._dataset(self.validation, hyperparameters, threads, reference=train_set)

    def _boost(self, member: Member, threads: int) -> FittedTrees:
        """`lgb.train` would not do, since it writes to the datasets, which other threads are reading."""
        hyperparameters = member.hyperparameters
        train_set, validation_set = self._binned[hyperparameters.binning]
        parameters = self._parameters(hyperparameters, threads)
        patience = parameters.pop("early_stopping_round", _PATIENCE)
        min_delta = parameters.pop("early_stopping_min_delta", 0.0)
        booster = lgb.Booster(parameters, train_set)
        if validation_set is not None:
            booster.add_valid(validation_set, "validation")
        best_trees = member.trees
        best_loss = math.inf
        for trees in range(1, member.trees + 1):
            if self._is_ending.is_set():  # a signal, or another fit's error, is waiting to be raised
                raise CancelledError
            booster.update()
            self.settings.on_tree()
            if validation_set is None:
                continue
            loss = _validation_loss(booster)
            if loss < best_loss - min_delta:
                best_trees = trees
                best_loss = loss
            elif trees - best_trees >= patience:
                break
        recipe = Recipe(hyperparameters.name, [Member(hyperparameters, best_trees)], float(self.train.weight.sum()))
        return FittedTrees(recipe, _as_text(booster, best_trees), best_loss)

    def _thinned(self, sample: WeightedSample, columns: Sequence[int] | None, threads: int) -> WeightedSample:
        """Local case-control sampling: negatives that are easy on these columns add next to nothing to a gradient."""
        if not self.settings.thins_negatives or len(sample.label) <= _LEAST_KEPT_ROWS:
            return sample
        is_positive = sample.label == 1
        hardness = np.sqrt(self._pilot(columns, threads).predict(sample.features, num_threads=threads))
        factor = np.clip(_ENOUGH_NEGATIVES / (1 + hardness[~is_positive].sum()), *_KEPT_FACTORS)
        least_share = max(_LEAST_KEPT_SHARE, _LEAST_KEPT_ROWS / len(sample.label))
        kept_share = np.where(is_positive, 1, np.clip(factor * hardness, least_share, 1))
        return sample.thinned(kept_share, [self.settings.seed, len(columns or ())])

    def _pilot(self, columns: Sequence[int] | None, threads: int) -> lgb.Booster:
        """It ignores the weights of `train`, so a negative that already stands for many is the likelier to be kept."""
        label = self.train.label
        rows, weight = sample_rows(np.arange(len(label)), label == 1, _PILOT_ROWS, self.settings.seed)
        hyperparameters = Hyperparameters("pilot", _PILOT, columns=columns)
        train_set = self._dataset(
            WeightedSample(self.train.features[rows], label[rows], weight), hyperparameters, threads
        )
        return lgb.train(self._parameters(hyperparameters, threads), train_set, _PILOT_TREES)

    def _dataset(
        self,
        sample: WeightedSample,
        hyperparameters: Hyperparameters,
        threads: int,
        reference: lgb.Dataset | None = None,
    ) -> lgb.Dataset:
        features = sample.features
        if hyperparameters.columns is not None:  # LightGBM drops a constant column
            features = np.where(np.isin(range(features.shape[1]), hyperparameters.columns), features, 0)
        return lgb.Dataset(
            features,
            sample.label,
            reference=reference,
            weight=sample.weight,
            feature_name=_identifiers(self.settings.names) or "auto",
            categorical_feature=list(hyperparameters.categories),
            params=self._parameters(hyperparameters, threads),
        ).construct()

    def _parameters(self, hyperparameters: Hyperparameters, threads: int) -> dict[str, Any]:
        parameters = {**_PARAMETERS, **self.settings.objective, **hyperparameters.parameters}
        return parameters | {"seed": self.settings.seed, "num_threads": threads}


def _identifiers(names: Sequence[str]) -> list[str]:
    """LightGBM takes no spaces or punctuation, and no name twice."""
    plain = [re.sub(r"\W+", "_", name).strip("_") or "_" for name in names]
    return [f"{name}__{place}" if plain.count(name) > 1 else name for place, name in enumerate(plain)]


def _validation_loss(booster: lgb.Booster) -> float:
    """It is summed in parallel, so its last bits depend on the number of threads, and are rounded off."""
    [(_, _, loss, *_)] = booster.eval_valid()
    return float(f"{loss:.10g}" if loss > 1 else f"{loss:.10f}")


def _as_text(booster: lgb.Booster, trees: int | None = None) -> str:
    return re.sub(r"\[num_threads: -?\d+\]", "[num_threads: 0]", booster.model_to_string(trees))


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
