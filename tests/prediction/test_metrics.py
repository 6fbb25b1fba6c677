import numpy as np
import pytest
from sklearn import metrics as reference

from txnflow.evaluation.bootstrap import estimate, number_entities, resample
from txnflow.prediction.metrics import alert_meter, calibration_meter, ranking_meter, review_meter
from txnflow.prediction.outputs import Binary

BINARY = Binary("average_precision")


def precision_gain(label, entity, first, second, resamples=100, seed=0):
    entity = number_entities(entity)
    meters = {"first": [ranking_meter(label, first, entity)], "second": [ranking_meter(label, second, entity)]}
    draws = resample(meters, BINARY.informative(label), entity, resamples, seed)
    return estimate(draws["first"]["average_precision"] - draws["second"]["average_precision"])


def events(seed, count=1500, entities=40, decimals=2):
    """Scores are rounded, so that many tie."""
    rng = np.random.default_rng(seed)
    label = (rng.random(count) < 0.06).astype(np.int8)
    score = (1 / (1 + np.exp(2 - 2 * label - rng.normal(size=count)))).round(decimals)
    entity = rng.permutation(count) % entities
    return rng, label, score, entity


@pytest.mark.parametrize("seed", range(5))
def test_metrics_equal_scikit_learns_under_any_weights_of_entities(seed):
    rng, label, score, entity = events(seed)
    amount, weights = rng.lognormal(3, 1, len(label)), rng.integers(0, 4, (40, 3)).astype(float)
    found = (
        ranking_meter(label, score, entity, amount, [0.01, 0.1])(weights)
        | alert_meter(label, score >= 0.4, entity)(weights)
        | calibration_meter(label, score, entity)(weights)
    )
    for column in range(3):
        weight = weights[entity, column]
        expected = {
            "average_precision": reference.average_precision_score(label, score, sample_weight=weight),
            "roc_auc": reference.roc_auc_score(label, score, sample_weight=weight),
            "precision": reference.precision_score(label, score >= 0.4, sample_weight=weight),
            "recall": reference.recall_score(label, score >= 0.4, sample_weight=weight),
            "alert_rate": np.average(score >= 0.4, weights=weight),
            "brier": reference.brier_score_loss(label, score, sample_weight=weight),
            "expected_per_fraud": (score * weight).sum() / (label * weight).sum(),
        }
        for name, worth in ("recall", 1), ("money", np.where(label, amount, 1)):
            false, true, _ = reference.roc_curve(label, score, sample_weight=weight * worth, drop_intermediate=False)
            expected |= {f"{name}_at_fpr_{rate}": true[false <= rate].max() for rate in (0.01, 0.1)}
        assert {name: values[column] for name, values in found.items()} == pytest.approx(expected)


def reviewed_by_hand(label, score, entity, day, k):
    blocked, reviews = set(), 0
    for today in np.unique(day):
        waiting = set(entity[day == today]) - blocked
        top = sorted(waiting, key=lambda who: -score[(day == today) & (entity == who)].max())[:k]
        blocked |= {who for who in top if label[(day == today) & (entity == who)].any()}
        reviews += len(top)
    return len(blocked) / reviews


@pytest.mark.parametrize("k", [1, 5, 500])
def test_entity_precision_blocks_caught_entities_and_treats_a_weight_as_copies(k):
    rng, label, score, entity = events(k, entities=200, decimals=12)
    day, copies = rng.integers(100, 106, len(label)), rng.integers(0, 3, 200)
    found = review_meter(label, score, entity, day, k)(np.stack([np.ones(200), copies], axis=1))
    rows = np.concatenate([np.flatnonzero(copies[entity] > copy) for copy in range(2)])
    copy = np.arange(len(rows)) >= (copies[entity] > 0).sum()
    assert found[f"entity_precision_at_{k}"] == pytest.approx(
        [
            reviewed_by_hand(label, score, entity, day, k),
            reviewed_by_hand(label[rows], score[rows], entity[rows] + 200 * copy, day[rows], k),
        ]
    )


@pytest.mark.parametrize(
    ("label", "precision", "auc"),
    [([], None, None), ([0, 0], None, None), ([1, 1], 1.0, None), ([1, 0], 0.5, 0.5)],
)
def test_undefined_metrics_are_null(label, precision, auc):
    found = BINARY.figures(np.array(label, np.int8), np.full(len(label), 0.3))
    assert (found["average_precision"], found["roc_auc"]) == (precision, auc)


def test_paired_bootstrap_finds_a_small_real_gain_and_none_in_a_copy():
    _, label, score, entity = events(0, count=4000, entities=400, decimals=12)
    better = score + 0.02 * label
    gain = precision_gain(label, entity, better, score, resamples=200)
    precision = reference.average_precision_score
    assert gain.value == pytest.approx(precision(label, better) - precision(label, score))
    assert 0 < gain.low < gain.value < gain.high < 0.1
    assert precision_gain(label, entity, score, 2 * score, resamples=200).interval == (0, 0)


def test_repeating_an_entitys_events_does_not_narrow_the_interval():
    rng, label, score, entity = events(1, entities=300, decimals=12)
    other = score + rng.normal(0, 0.2, len(score))
    once = precision_gain(label, entity, score, other, resamples=100)
    tenfold = precision_gain(*(np.tile(column, 10) for column in (label, entity, score, other)), resamples=100)
    assert once.low < once.high
    assert tenfold.interval == pytest.approx(once.interval)


def test_intervals_cover_the_truth_about_as_often_as_they_claim():
    covered = 0
    for seed in range(100):
        rng, label, _, entity = events(seed, entities=300)
        first, second = 2 * label + rng.normal(size=(2, len(label)))
        found = precision_gain(label, entity, first, second, resamples=100, seed=seed)
        covered += found.low <= 0 <= found.high
    assert 88 <= covered <= 99


def test_one_entitys_frauds_give_no_interval():
    label, entity = np.array([1, 1, 0, 0, 0]), np.array(list("aabcd"))
    found = precision_gain(label, entity, np.array([4, 3, 2, 1, 0]), np.array([2, 1, 4, 3, 0]))
    assert found.value == pytest.approx(1 - (1 / 3 + 2 / 4) / 2)
    assert found.interval is None


def test_weighted_figures_are_scikit_learns():
    random = np.random.default_rng(0)
    label, weights = random.integers(2, size=300), random.random(300)
    score = BINARY.link((label + random.normal(size=300)).round(1))
    assert BINARY.figures(label, score, weights) == pytest.approx(
        {
            "log_loss": reference.log_loss(label, score, sample_weight=weights),
            "roc_auc": reference.roc_auc_score(label, score, sample_weight=weights),
            "average_precision": reference.average_precision_score(label, score, sample_weight=weights),
        }
    )
