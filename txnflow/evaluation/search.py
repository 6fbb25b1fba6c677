"""LightGBM's hyperparameter searches, judged on validation: for fraud, for targets, and for short lists of classes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from txnflow.evaluation.boosting import FittedTrees, Hyperparameters, TreeFitter
from txnflow.evaluation.gbdt import category_columns
from txnflow.features.spec import FeatureSpec, Tier
from txnflow.features.tokenizer import Tokenizer

# Few frauds want small trees, and many reward larger ones.
_SMALL = {"num_leaves": 7, "min_sum_hessian_in_leaf": 0.1}
_LARGE = {"num_leaves": 31, "min_sum_hessian_in_leaf": 1.0}
_UNTUNED = {"num_leaves": 31, "min_data_in_leaf": 20, "lambda_l2": 0.0, "feature_fraction": 1.0}
"""LightGBM's own defaults. Only the cap on a leaf's step stays, without which they diverge on rare frauds."""
_QUICK = {"learning_rate": 0.1, "early_stopping_round": 20}
_WIDE = {"feature_fraction": 0.3}
"""The detailed features are many and say much the same, so a tree does as well with fewer of them."""
_FEW_FRAUDS = 300
_NEGLIGIBLE_GAIN = 0.1
_CLEAR_GAIN = 2.0
"""Both are in the log loss summed over validation, so that fewer frauds need a larger relative gain."""
_LARGE_TABLE = 50_000
_MEMBERS_ON_A_LARGE_TABLE = 3
"""With more training events than that, each member is slow to refit and to score. Three give most of the gain."""
_NAMES = {
    Tier.COLUMN: "the raw columns",
    Tier.SUMMARY: "the fields and summary point-in-time features",
    Tier.DETAIL: "the fields and all point-in-time features",
    Tier.RECENT: "the fields, all point-in-time features, the entity's recent behaviour and its previous event",
}
_SCREENING = {"learning_rate": 0.12, "early_stopping_round": 12}
_EXAMPLES_TO_SCREEN = 5_000
"""With this many, a target's tree shapes are compared by quick fits, and only the best is fitted in full."""


def fit_on_all_features(fitter: TreeFitter, tokenizer: Tokenizer) -> FittedTrees:
    """Without `evaluate.gbdt.search`."""
    return fitter.fit_best(
        [Hyperparameters(_NAMES[Tier.RECENT], size, category_columns(tokenizer)) for size in (_SMALL, _LARGE)]
    )


def search_features(
    fitter: TreeFitter, tokenizer: Tokenizer, features: Sequence[FeatureSpec]
) -> tuple[FittedTrees, FittedTrees]:
    """For fraud: the best model, and the baseline on the raw columns. Each is the average of several recipes.

    Validation seldom has the frauds to tell which recipe is best, and those on different features make different
    errors, so it only leaves out the ones that clearly hurt.
    """
    tiers = np.array([feature.tier for feature in features])
    likely_size, other_size = (_SMALL, _LARGE) if fitter.train.label.sum() < _FEW_FRAUDS else (_LARGE, _SMALL)
    quick = _QUICK | {"early_stopping_min_delta": _NEGLIGIBLE_GAIN / float(fitter.validation.weight.sum())}
    most_members = _MEMBERS_ON_A_LARGE_TABLE if len(fitter.train.label) > _LARGE_TABLE else None

    def candidate(tier: Tier, size: dict[str, float], categories: Sequence[int] = ()) -> Hyperparameters:
        parameters = (_WIDE if tier >= Tier.DETAIL else {}) | size | quick
        return Hyperparameters(_NAMES[tier], parameters, categories, np.flatnonzero(tiers <= tier).tolist())

    def average(models: list[FittedTrees]) -> FittedTrees:
        members = _useful_members(models, fitter, most_members or len(models))
        widest_tier = Tier(max(tiers[member.recipe.members[0].hyperparameters.columns].max() for member in members))
        return fitter.average(_NAMES[widest_tier], members)

    on_raw_columns = fitter.fit([candidate(Tier.COLUMN, size) for size in (likely_size, _UNTUNED)])
    wider_tiers = (Tier.SUMMARY, Tier.DETAIL, Tier.RECENT)
    by_tier = dict(zip(wider_tiers, fitter.fit([candidate(tier, likely_size) for tier in wider_tiers]), strict=True))
    losses = {tier: fitter.summed_loss([model]) for tier, model in by_tier.items()}
    # The widest that is not clearly behind, or a few frauds would settle it by chance.
    best_tier = max(tier for tier, loss in losses.items() if loss - min(losses.values()) < _CLEAR_GAIN)
    variants = [candidate(best_tier, size) for size in (other_size, _UNTUNED)]
    if categories := category_columns(tokenizer):  # else they are numbers, in the order of their frequency
        variants.append(candidate(best_tier, likely_size, categories))
    raw = average(on_raw_columns)
    best = average([*on_raw_columns, *by_tier.values(), *fitter.fit(variants)])
    return best if best.loss < raw.loss else raw, raw


def _useful_members(models: list[FittedTrees], fitter: TreeFitter, limit: int) -> list[FittedTrees]:
    """Backward elimination: drop a model while their average is clearly better without it, or they are too many."""
    while len(models) > 1:
        fewer = min(([model for model in models if model is not dropped] for dropped in models), key=fitter.summed_loss)
        if len(models) <= limit and fitter.summed_loss(models) - fitter.summed_loss(fewer) < _CLEAR_GAIN:
            break
        models = fewer
    return models


def search_tree_shapes(fitter: TreeFitter) -> FittedTrees:
    """For targets. Many of their features say much the same and most say little, which suits small or random trees."""
    shared = {"learning_rate": 0.03, "feature_fraction": 0.3, "bagging_fraction": 0.8, "bagging_freq": 1, "max_bin": 63}
    shapes = (
        {"num_leaves": 4, "min_data_in_leaf": 10},
        {"num_leaves": 15, "min_data_in_leaf": 30},
        {"num_leaves": 31, "min_data_in_leaf": 20, "extra_trees": True},
    )
    recipes = [Hyperparameters("every feature", shared | shape) for shape in shapes]
    if len(fitter.train.label) < _EXAMPLES_TO_SCREEN:
        return fitter.fit_best(recipes)

    screened = fitter.fit([replace(recipe, parameters=recipe.parameters | _SCREENING) for recipe in recipes])
    return fitter.fit_best([recipes[np.argmin([model.loss for model in screened])]])


def fit_on_candidates(fitter: TreeFitter) -> FittedTrees:
    """For a short list. Its rows are many, so there is one recipe, whose trees grow with their number."""
    leaves = int(np.clip(np.sqrt(fitter.train.label.sum()) / 5, 7, 63))
    shape = {"num_leaves": leaves, "min_data_in_leaf": 30, "feature_fraction": 0.4, "max_bin": 63}
    quick = {"learning_rate": 0.08, "early_stopping_round": 25}
    classes = [list(fitter.settings.names).index("candidate: class")]
    return fitter.fit_best([Hyperparameters("a short list of classes", shape | quick, classes)])
