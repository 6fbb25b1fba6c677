"""Fitting LightGBM's trees: with early stopping on validation, as an average, and again on more examples."""

import itertools
import math
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from typing import Any

import lightgbm as lgb
import numpy as np

from txnflow.evaluation.easy_negatives import NegativeSampler
from txnflow.evaluation.gbdt import BASE_PARAMETERS, BoostedTrees, WeightedSample, only_columns
from txnflow.evaluation.tree_text import as_text, averaged, identifiers
from txnflow.store.executors import cores

_PATIENCE = 50
_VALUES_PER_THREAD = 2_000_000
"""With less of the table each, LightGBM's threads spend their time waiting for each other."""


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
        text = averaged([model.text for model in models])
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
        name: averaged([texts[distinct.index(member)] for member in grown(recipe)]) for name, recipe in recipes.items()
    }


class _Trainer:
    """It bins the rows once for the fits that can share them, and runs those fits side by side."""

    def __init__(self, train: WeightedSample, validation: WeightedSample | None, settings: TreeSettings) -> None:
        self.train = train
        self.settings = settings
        self._binned: dict[Hashable, tuple[lgb.Dataset, lgb.Dataset | None]] = {}
        self._is_ending = threading.Event()
        self._sampler = NegativeSampler(train, settings.seed, self.threads_each(1))
        self.validation = validation and self._thinned(validation)

    def boost(self, members: Sequence[Member]) -> list[FittedTrees]:
        """With validation, a member's `trees` are the most that it may have.

        Separate fits never wait for each other, as the threads of one do whenever another stage has their core.
        """
        for member in members:  # one at a time, since binning copies the table
            if member.hyperparameters.binning not in self._binned:
                self._binned[member.hyperparameters.binning] = self._bin(member.hyperparameters)
        threads = self.threads_each(len(members))  # LightGBM has one number of threads for the whole process
        with ThreadPoolExecutor(self.settings.threads or cores(), "lightgbm") as pool:
            try:
                futures = [pool.submit(self._boost, member, threads) for member in members]
                for future in as_completed(futures):
                    future.result()
                return [future.result() for future in futures]
            except BaseException:
                self._is_ending.set()
                raise

    def threads_each(self, fits: int) -> int:
        share = (self.settings.threads or cores()) // fits
        return max(1, min(share, self.train.features.size // _VALUES_PER_THREAD))

    def _thinned(self, sample: WeightedSample, columns: Sequence[int] | None = None) -> WeightedSample:
        return self._sampler.thinned(sample, columns) if self.settings.thins_negatives else sample

    def _bin(self, hyperparameters: Hyperparameters) -> tuple[lgb.Dataset, lgb.Dataset | None]:
        def binned(sample: WeightedSample, reference: lgb.Dataset | None = None) -> lgb.Dataset:
            return lgb.Dataset(
                sample.features,
                sample.label,
                reference=reference,
                weight=sample.weight,
                feature_name=identifiers(self.settings.names) or "auto",
                categorical_feature=list(hyperparameters.categories),
                params=self._parameters(hyperparameters, self.threads_each(1)),
            ).construct()

        train = self._thinned(self.train, hyperparameters.columns)
        if hyperparameters.columns is not None:
            train = replace(train, features=only_columns(train.features, hyperparameters.columns))
        train_set = binned(train)
        return train_set, binned(self.validation, train_set) if self.validation else None

    def _boost(self, member: Member, threads: int) -> FittedTrees:
        """A `Booster` only reads its datasets, so threads can share them. `lgb.train` would write to them."""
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
        return FittedTrees(recipe, as_text(booster, best_trees), best_loss)

    def _parameters(self, hyperparameters: Hyperparameters, threads: int) -> dict[str, Any]:
        parameters = {**BASE_PARAMETERS, **self.settings.objective, **hyperparameters.parameters}
        return parameters | {"seed": self.settings.seed, "num_threads": threads}


def _validation_loss(booster: lgb.Booster) -> float:
    """It is summed in parallel, so its last bits depend on the number of threads, and are rounded off."""
    [(_, _, loss, *_)] = booster.eval_valid()
    return float(f"{loss:.10g}" if loss > 1 else f"{loss:.10f}")


def tree_counter(on_progress: Callable[[float], None]) -> Callable[[], None]:
    """An `on_tree`. The number of trees is not known ahead, so the share only approaches 1."""
    trees = itertools.count()
    return lambda: on_progress(1 - math.exp(-next(trees) / 800))
