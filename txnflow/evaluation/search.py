"""LightGBM's hyperparameter searches, judged on validation: one for tasks on events, and one for tasks on cutoffs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from txnflow.evaluation.gbdt import FittedTrees, Hyperparameters, TreeFitter, category_columns
from txnflow.features.spec import FeatureSpec, Tier
from txnflow.features.tokenizer import Tokenizer

# Few frauds want small trees, and many reward larger ones.
_SMALL = {"num_leaves": 7, "min_sum_hessian_in_leaf": 0.1}
_LARGE = {"num_leaves": 31, "min_sum_hessian_in_leaf": 1.0}
_QUICK = {"learning_rate": 0.1, "max_bin": 63, "early_stopping_round": 20}
_FEW_FRAUDS = 300
_NAMES = {
    Tier.COLUMN: "the raw columns",
    Tier.SUMMARY: "the fields and summary point-in-time features",
    Tier.DETAIL: "the fields and all point-in-time features",
    Tier.RECENT: "the fields, all point-in-time features, the entity's recent behaviour and its previous event",
}


def fit_on_all_features(fitter: TreeFitter, tokenizer: Tokenizer) -> FittedTrees:
    """Without `evaluate.gbdt.search`."""
    return fitter.fit_best(
        [Hyperparameters(_NAMES[Tier.RECENT], size, category_columns(tokenizer)) for size in (_SMALL, _LARGE)]
    )


def search_features(
    screener: TreeFitter, fitter: TreeFitter, tokenizer: Tokenizer, features: Sequence[FeatureSpec]
) -> tuple[FittedTrees, FittedTrees]:
    """For events: the best model, and the baseline on the raw columns.

    Point-in-time features can hurt, so validation also chooses which of them to use. `screener` has a smaller sample,
    on which the recipes are compared.
    """
    tiers = np.array([feature.tier for feature in features])
    likely_size, other_size = (_SMALL, _LARGE) if fitter.train.label.sum() < _FEW_FRAUDS else (_LARGE, _SMALL)

    def quick_recipe(tier: Tier, size: dict[str, float] = likely_size) -> Hyperparameters:
        return Hyperparameters(_NAMES[tier], size | _QUICK, columns=tiers <= tier)

    def full_recipe(recipe: Hyperparameters) -> Hyperparameters:
        return replace(
            recipe, parameters={name: value for name, value in recipe.parameters.items() if name not in _QUICK}
        )

    best = screener.fit_best([quick_recipe(tier) for tier in (Tier.SUMMARY, Tier.DETAIL, Tier.RECENT)])
    best = screener.fit_best([replace(best.recipe, parameters=other_size | _QUICK)], best)
    if categories := category_columns(tokenizer):  # else they are numbers, in the order of their frequency
        name = f"{best.recipe.name}, with categories as sets"
        best = screener.fit_best([replace(best.recipe, name=name, categories=categories)], best)
    best_raw = screener.fit_best([quick_recipe(Tier.COLUMN, size) for size in (_SMALL, _LARGE | {"num_leaves": 63})])
    raw = fitter.fit_best([full_recipe(best_raw.recipe)])
    return fitter.fit_best([full_recipe(best.recipe)], raw), raw


def search_tree_shapes(fitter: TreeFitter) -> FittedTrees:
    """For cutoffs. Many of their features say much the same and most say little, which suits small or random trees."""
    shared = {"learning_rate": 0.03, "feature_fraction": 0.3, "bagging_fraction": 0.8, "bagging_freq": 1, "max_bin": 63}
    shapes = (
        {"num_leaves": 4, "min_data_in_leaf": 10},
        {"num_leaves": 15, "min_data_in_leaf": 30},
        {"num_leaves": 31, "min_data_in_leaf": 20, "extra_trees": True},
    )
    return fitter.fit_best([Hyperparameters("every feature", shared | shape) for shape in shapes])
