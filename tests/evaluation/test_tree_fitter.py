import lightgbm as lgb
import numpy as np
import pytest

from txnflow.evaluation.boosting import Hyperparameters, TreeFitter, TreeSettings
from txnflow.evaluation.gbdt import BoostedTrees, WeightedSample
from txnflow.evaluation.search import search_tree_shapes


def test_a_recipe_gives_the_same_trees_whichever_were_fitted_before_it():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400, 5)).astype(np.float32)
    sample = WeightedSample(features, features[:, 0] + rng.normal(size=400), np.ones(400))
    shapes = ({"max_bin": 15}, {"min_data_in_leaf": 5}, {"min_data_in_leaf": 40, "extra_trees": True})
    recipes = [Hyperparameters("all", shape) for shape in shapes]

    def new_fitter():
        return TreeFitter(sample, sample, TreeSettings(max_trees=5, seed=0, threads=1))

    shared = new_fitter()
    for recipe in recipes:
        assert shared.fit_best([recipe]).text == new_fitter().fit_best([recipe]).text


def test_a_large_targets_best_shape_is_found_quickly_and_then_fitted_in_full():
    rng = np.random.default_rng(0)

    def sample(examples):
        features = rng.normal(size=(examples, 10)).astype(np.float32)
        needs_deep_trees = np.floor(2 * features[:, 0]) % 2 + 0.5 * features[:, 0] ** 2
        return WeightedSample(features, needs_deep_trees, np.ones(examples))

    fitted = search_tree_shapes(TreeFitter(sample(5000), sample(500), TreeSettings(max_trees=30, seed=0, threads=1)))
    assert fitted.recipe.members[0].hyperparameters.parameters["num_leaves"] > 4
    assert fitted.recipe.members[0].hyperparameters.parameters["learning_rate"] == 0.03


@pytest.mark.parametrize("objective", [{"objective": "binary"}, {"objective": "multiclass", "num_class": 3}])
def test_a_row_alone_gets_the_bits_that_it_gets_among_others(objective):
    rng = np.random.default_rng(0)
    features = rng.choice([0, 1, 2.5, np.nan], size=(200, 4)).astype(np.float32)
    label = np.isnan(features[:, : objective.get("num_class", 2) - 1]).sum(axis=1)
    booster = lgb.train(objective | {"verbosity": -1, "num_threads": 1}, lgb.Dataset(features, label), 5)
    trees = BoostedTrees(booster.model_to_string(), 1)
    alone = np.concatenate([trees.logits(row) for row in np.asfortranarray(features)[:, None]])
    np.testing.assert_array_equal(alone, trees.logits(features))
