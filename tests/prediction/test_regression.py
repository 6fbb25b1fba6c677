import numpy as np
import pytest
import torch

from txnflow.prediction.outputs import Regression

RANDOM = np.random.default_rng(0)
SPEND = RANDOM.lognormal(4, 1, 2000) * (RANDOM.random(2000) < 0.4)
WITH_REFUNDS = np.concatenate([SPEND, -SPEND[:100]])


def fitted(label, metric=None):
    return Regression.fitted(metric, list, lambda: label)


@pytest.mark.parametrize(
    ("label", "metric", "link"),
    [
        (SPEND, "tweedie_deviance", "exp"),
        (WITH_REFUNDS, "tweedie_deviance", "exp"),
        (-SPEND, "tweedie_deviance", "exp"),
        (RANDOM.normal(40, 10, 2000), "rmse", "sinh"),
        (SPEND - SPEND[::-1], "rmse", "sinh"),
    ],
)
def test_the_default_loss_follows_the_labels(label, metric, link):
    output = fitted(label)
    assert (output.metric, output.head_link, output.problem) == (metric, link, None)


def test_the_deviance_is_refused_for_labels_of_both_signs():
    assert "Take metric: rmse" in fitted(SPEND - SPEND[::-1], "tweedie_deviance").problem


@pytest.mark.parametrize("metric", ["tweedie_deviance", "rmse", "mae", "r2"])
def test_scores_have_the_sign_of_the_labels(metric):
    raw = np.array([-5.0, 7.0])
    assert fitted(WITH_REFUNDS, metric).link(raw).tolist() == [0, 7]
    assert fitted(-WITH_REFUNDS, metric).link(raw).tolist() == [-5, 0]


def test_labels_of_both_signs_give_scores_of_both():
    assert fitted(SPEND - SPEND[::-1]).link(np.array([-5.0, 7.0])).tolist() == [-5, 7]


@pytest.mark.parametrize("label", [SPEND, -1000 * SPEND])
def test_the_deviance_is_least_at_the_mean_and_the_same_for_the_network(label):
    output = fitted(label)
    constants = label.mean() * np.array([0.9, 1, 1.1])
    losses = [output.losses(np.full(len(label), constant), label).mean() for constant in constants]
    assert np.argmin(losses) == 1
    of_network = output.training_losses(torch.tensor(label.mean()), torch.from_numpy(label), label.std())
    assert of_network.mean().item() == pytest.approx(losses[1])
    assert 1 < losses[1] < 10


def test_calibration_corrects_a_total_that_is_far_off_but_not_for_one_whale():
    output = fitted(SPEND)
    expected = np.full(len(SPEND), SPEND.mean())
    assert output.calibration(expected / 3, SPEND)[0] == pytest.approx(3, rel=0.15)
    with_whale = np.append(SPEND[1:], SPEND.sum())
    assert output.calibration(expected, with_whale)[0] < 1.25
    assert fitted(SPEND, "mae").calibration(expected / 3, SPEND) == (1, 0)


def test_the_reported_deviance_does_not_depend_on_the_labels_that_were_fitted_on():
    score = np.full(len(SPEND), SPEND.mean())
    deviances = [fitted(label).figures(SPEND, score)["tweedie_deviance"] for label in (SPEND, 3 * SPEND)]
    assert deviances[0] == pytest.approx(deviances[1])
    assert deviances[0] == pytest.approx(fitted(SPEND).losses(score, SPEND).mean())
