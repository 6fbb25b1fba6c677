import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import f1_score

from txnflow.errors import DamagedError
from txnflow.evaluation.blending import calibrate, fit_blends
from txnflow.evaluation.boosting import Hyperparameters, TreeFitter, TreeSettings
from txnflow.evaluation.candidates import CandidateModels, ModelSelection
from txnflow.evaluation.gbdt import BoostedTrees, WeightedSample, sample_rows
from txnflow.evaluation.selection import choose_threshold, select_best, select_cautiously
from txnflow.prediction.outputs import Binary

BINARY = Binary("average_precision")


def choose(logits, label, entity, choice="cautious", output=BINARY):
    """The choices, each candidate's figures, and the rule that decided."""
    blends, shares = fit_blends(output, logits, label, entity)
    scores = {name: output.link(blend.total(logits)) for name, blend in blends.items()}
    if choice == "cautious":
        selected, rule = select_cautiously(output, scores, label, entity, shares)
    else:
        selected, rule = select_best(output, scores, label)
    thresholds = {name: choose_threshold(label, score) for name, score in scores.items()}
    figures = {name: output.figures(label, score) for name, score in scores.items()}
    return ModelSelection(shipped=selected, blends=blends, thresholds=thresholds), figures, rule


def validation(network, gbdt, count=6000, seed=0):
    """Two arms that each see the label through noise of their own, with the given strength."""
    rng = np.random.default_rng(seed)
    label = (rng.random(count) < 0.05).astype(np.int8)
    logits = {
        "finetuned": network * label + rng.normal(size=count),
        "gbdt": gbdt * label + rng.normal(size=count),
    }
    return logits, label, rng.integers(2**32, size=count, dtype=np.uint32)


def examples(seed, count=4000):
    rng = np.random.default_rng(seed)
    features = np.column_stack([rng.normal(size=(count, 4)), rng.integers(1, 9, count)]).astype(np.float32)
    odds = 3 * features[:, 0] + 4 * np.isin(features[:, 4], [2, 7]) - 8
    features[rng.random(count) < 0.1, 1] = np.nan
    return WeightedSample(features, (rng.random(count) < expit(odds)).astype(np.int8), rng.uniform(1, 2, count)), odds


def fitted(trees, threads=1, columns=None):
    fitter = TreeFitter(
        examples(0)[0], examples(1)[0], TreeSettings(trees, 0, threads, objective=BINARY.lightgbm_parameters())
    )
    return fitter.fit_best([Hyperparameters("", {"num_leaves": 7}, [4], columns)]).text


@pytest.fixture(scope="module")
def model():
    return fitted(200)


def test_a_column_that_is_left_out_has_no_say():
    model, features = BoostedTrees(fitted(20, columns=[1, 2, 3, 4])), examples(2)[0].features
    assert np.array_equal(model.logits(features), model.logits(features * [-1, 1, 1, 1, 1]))
    assert not np.array_equal(model.logits(features), model.logits(features * [1, 1, 1, 1, 0]))


def test_boosted_model_comes_close_to_the_truth(model):
    test, odds = examples(2)
    precision = BINARY.figures(test.label, expit(BoostedTrees(model).logits(test.features)))["average_precision"]
    assert precision > 0.9 * BINARY.figures(test.label, expit(odds))["average_precision"]


def test_boosted_model_has_the_same_bytes_at_any_thread_count():
    assert fitted(8, threads=1) == fitted(8, threads=2)


@pytest.mark.parametrize(("frauds", "kept"), [(30, 30), (5000, 250), (9900, 400)])
def test_sample_keeps_frauds_first_and_weighs_as_much_as_the_whole(frauds, kept):
    label = np.random.default_rng(0).permutation(10_000) < frauds
    rows, weight = sample_rows(np.arange(10_000), label, 500, seed=0)
    assert (len(rows), label[rows].sum()) == (500, kept)
    assert (np.diff(rows) > 0).all()
    assert (weight.sum(), weight[label[rows]].sum()) == pytest.approx((10_000, frauds), rel=1e-5)


def test_calibration_recovers_true_probabilities():
    rng = np.random.default_rng(0)
    truth = rng.normal(-4, 2, 50_000)
    logits, label = {"gbdt": 3 * truth + 5}, (rng.random(50_000) < expit(truth)).astype(np.int8)
    calibrated = calibrate(BINARY, "gbdt", logits["gbdt"], label).total(logits)
    assert BINARY.link(calibrated) == pytest.approx(expit(truth), abs=0.03)


@pytest.mark.parametrize("strength", [50, -3])
def test_calibration_keeps_the_ranking_even_of_a_perfect_or_backward_model(strength):
    logits, label, _ = validation(strength, 0)
    scores = BINARY.link(calibrate(BINARY, "x", logits["finetuned"], label).total({"x": np.linspace(-300, 300, 6001)}))
    assert (np.diff(scores) > 0).all()
    assert 0 < scores[0] < scores[-1] < 1


def test_fusion_ships_when_the_arms_know_different_things():
    choices, figures, rule = choose(*validation(2, 2))
    assert (choices.shipped, rule) == ("fused", "default")
    assert figures["fused"]["average_precision"] > figures["gbdt"]["average_precision"] + 0.1


@pytest.mark.parametrize(("strengths", "useless"), [((2, 0), "gbdt"), ((0, 2), "finetuned")])
def test_useless_arm_neither_ships_nor_weighs_in_the_fusion(strengths, useless):
    choices, _, rule = choose(*validation(*strengths))
    assert rule == "weight"
    assert choices.shipped != useless
    assert choices.blends["fused"].weights[useless] < 0.15


def test_the_best_model_is_the_best_by_the_chosen_metric():
    label = np.array([1, 1, 0, 0, 0, 0, 0, 0])
    scores = {"finetuned": np.array([9, 1, 8, 7, 6, 5, 4, 3]) / 10, "gbdt": np.array([8, 7, 9, 1, 2, 3, 4, 5]) / 10}
    assert select_best(Binary("average_precision"), scores, label) == ("finetuned", "best")
    assert select_best(Binary("roc_auc"), scores, label) == ("gbdt", "best")


def test_a_spree_of_one_entity_cannot_make_one_of_two_equal_arms_ship():
    logits, label, entity_hash = validation(2, 2, count=300)
    spree = {"finetuned": np.full(200, 9.0), "gbdt": np.full(200, -1.0)}
    logits = {name: np.append(values, spree[name]) for name, values in logits.items()}
    data = logits, np.append(label, np.ones(200, np.int8)), np.append(entity_hash, np.zeros(200, np.uint32))
    assert choose(*data)[0].shipped == "fused"


@pytest.mark.parametrize("choice", ["cautious", "best"])
def test_one_fraud_in_one_entity_still_gives_a_choice(choice):
    logits = {"finetuned": np.array([0.0, 1, 9]), "gbdt": np.array([0.0, 3, 2])}
    choices, figures, _ = choose(logits, np.array([0, 0, 1]), np.zeros(3, np.uint32), choice)
    assert figures[choices.shipped]["average_precision"] == 1 > figures["gbdt"]["average_precision"]


def test_threshold_has_the_best_f1_or_keeps_to_the_alert_rate():
    logits, label, _ = validation(2, 0, count=1000)
    score = expit(logits["finetuned"]).round(1)
    best = max(f1_score(label, score >= value) for value in np.unique(score))
    assert f1_score(label, score >= choose_threshold(label, score, None)) == best
    exact = expit(logits["finetuned"])
    assert (exact >= choose_threshold(label, exact, 0.02)).sum() == 20
    assert (score >= choose_threshold(label, score, 0.02)).sum() <= 20


def test_saved_arms_score_the_same_and_a_cut_off_file_is_refused(model, tmp_path):
    logits, label, entity_hash = validation(2, 2, count=4000)
    arms, features = (
        CandidateModels(BoostedTrees(model), choose(logits, label, entity_hash)[0]),
        examples(3)[0].features,
    )
    arms.save(tmp_path)
    loaded = CandidateModels.load(tmp_path)
    assert loaded.choices.blends == arms.choices.blends and loaded.threshold == arms.threshold
    np.testing.assert_equal(*(each.gbdt.logits(features) for each in (loaded, arms)))
    assert len(loaded.gbdt.logits(features[:0])) == 0

    (tmp_path / "gbdt.txt").write_text(model[: len(model) // 2])
    with pytest.raises(DamagedError, match=r"gbdt\.txt"):
        CandidateModels.load(tmp_path)
