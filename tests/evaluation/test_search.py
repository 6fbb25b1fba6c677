"""The search for fraud's LightGBM, on a table whose label follows one raw column and one aggregate."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit

from txnflow.evaluation import boosting
from txnflow.evaluation.boosting import Hyperparameters, TreeFitter, TreeSettings, refit
from txnflow.evaluation.gbdt import BoostedTrees, WeightedSample
from txnflow.evaluation.search import search_features
from txnflow.features.spec import FeatureSpec, Tier
from txnflow.prediction.outputs import Binary

TIERS = [Tier.COLUMN, Tier.COLUMN, Tier.SUMMARY, Tier.DETAIL, Tier.RECENT]
FEATURES = [FeatureSpec(f"column {number}", "", "", tier=tier) for number, tier in enumerate(TIERS)]
NO_CATEGORIES = SimpleNamespace(fields=[])


def events(seed, count, aggregate_effect=0.0):
    random = np.random.default_rng(seed)
    features = random.normal(size=(count, len(TIERS))).astype(np.float32)
    features[:, 1] = random.integers(1, 9, count)
    odds = 2 * features[:, 0] + 2 * np.isin(features[:, 1], [2, 7]) + aggregate_effect * features[:, 3] - 5
    return WeightedSample(features, (random.random(count) < expit(odds)).astype(np.int8), np.ones(count))


def fitter(train, validation, threads=1, max_trees=40, **settings):
    objective = Binary("average_precision").lightgbm_parameters()
    return TreeFitter(train, validation, TreeSettings(max_trees, 0, threads, objective=objective, **settings))


def search(trees):
    return search_features(trees, NO_CATEGORIES, FEATURES)


def test_an_average_is_one_model_with_the_mean_of_its_members_logits_before_and_after_a_refit():
    trees = fitter(events(0, 1500), events(1, 500))
    recipes = [Hyperparameters("", {"num_leaves": 7}, [1]), Hyperparameters("", {"min_data_in_leaf": 1000})]
    members = [trees.fit_best([recipe]) for recipe in recipes]
    average = trees.average("both", members)
    more = events(2, 2000)

    def logits(text):
        return BoostedTrees(text).logits(more.features, threads=1)

    assert logits(average.text) == pytest.approx(np.mean([logits(member.text) for member in members], axis=0))
    recipes = {"first": members[0].recipe, "second": members[1].recipe, "both": average.recipe}
    first, second, both = map(logits, refit(recipes, more, trees.settings).values())
    assert both == pytest.approx((first + second) / 2)


def test_a_handful_of_frauds_leaves_every_recipe_in_the_average_at_any_thread_count():
    best, raw = search(fitter(events(0, 1500, 1), events(1, 60, 1)))
    assert (len(best.recipe.members), len(raw.recipe.members)) == (7, 2)
    assert search(fitter(events(0, 1500, 1), events(1, 60, 1), threads=2))[0].text == best.text


def test_a_handful_of_frauds_cannot_turn_the_search_away_from_the_wider_features():
    results = [search(fitter(events(0, 1500, 1), events(seed, 60, 1), max_trees=10)) for seed in range(1, 9)]
    last_members = [best.recipe.members[-1] for best, raw in results if best is not raw]
    assert {len(member.hyperparameters.columns) for member in last_members} == {len(TIERS)}


def test_recipes_that_lack_a_decisive_feature_are_left_out():
    best, raw = search(fitter(events(0, 1500, 4), events(1, 1500, 4)))
    assert all(3 in member.hyperparameters.columns for member in best.recipe.members)
    assert best.loss < 0.7 * raw.loss


def test_features_that_mislead_on_validation_give_way_to_the_raw_columns():
    best, _ = search(fitter(events(0, 1500, 2), events(1, 1500, -2)))
    assert not any(3 in member.hyperparameters.columns for member in best.recipe.members)


def test_a_large_table_keeps_at_most_three_recipes():
    best, _ = search(fitter(events(0, 51_000, 1), events(1, 60, 1), max_trees=3))
    assert len(best.recipe.members) == 3


def test_sampling_the_easy_negatives_keeps_the_loss_and_the_calibration_at_any_thread_count(monkeypatch):
    def rare_frauds(seed):
        sample = events(seed, 60_000, 3)
        return WeightedSample(sample.features, sample.label * (sample.features[:, 2] > 1.3), sample.weight)

    train, validation = rare_frauds(0), rare_frauds(1)
    recipes = [Hyperparameters("", {"num_leaves": leaves, "learning_rate": 0.3}) for leaves in (7, 15)]
    thinning = fitter(train, validation, thins_negatives=True)
    thinned, whole = thinning.fit_best(recipes), fitter(train, validation).fit_best(recipes)
    logits = BoostedTrees(thinned.text, 1).logits(validation.features)

    assert len(thinning.validation.label) < 15_000 and thinning.validation.label.sum() == validation.label.sum()
    assert validation.summed_log_loss(logits) / 60_000 < 1.05 * whole.loss
    assert expit(logits).sum() == pytest.approx(validation.label.sum(), rel=0.1)
    monkeypatch.setattr(boosting, "_VALUES_PER_THREAD", 1)  # as on a large table, each fit has two threads
    assert fitter(train, validation, threads=4, thins_negatives=True).fit_best(recipes).text == thinned.text


def test_an_error_in_one_fit_is_raised_and_ends_the_fits_beside_it():
    trees = itertools.count()

    def on_tree():
        if next(trees) == 5:
            raise OSError("the lease is lost")

    endless = Hyperparameters("", {"early_stopping_round": 10**6})
    with pytest.raises(OSError, match="lease"):
        fitter(events(0, 300), events(1, 60), 2, max_trees=10**6, on_tree=on_tree).fit([endless, endless])
