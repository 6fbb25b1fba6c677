"""Controls extrapolate, and the blend leans on them only where they help."""

import numpy as np
import pytest
from scipy.special import expit

from txnflow.evaluation.blending import fit_blends
from txnflow.evaluation.controls import fit_controls
from txnflow.evaluation.selection import select_cautiously
from txnflow.features.cutoff_aggregates import RECENCY
from txnflow.prediction.outputs import Binary, Multiclass, Regression

BINARY = Binary("roc_auc")
COUNT = 1000
ENTITY = np.arange(COUNT)
DAYS = np.linspace(0, 4, COUNT)
CHURNS = 1.0 * (np.random.default_rng(0).random(COUNT) < expit(DAYS - 2))


def recency(output, feature, label):
    return fit_controls(output, [RECENCY.name], lambda column: feature, label)["recency"].rule


def selected_figure(output, raw, label):
    """The selected model's figure, and the blend's shares. `raw` has the control `recency`."""
    blends, shares = fit_blends(output, raw, label, ENTITY, ["recency"])
    scores = {name: output.link(blend.total(raw)) for name, blend in blends.items()}
    selected, _ = select_cautiously(output, scores | {"recency": output.link(raw["recency"])}, label, ENTITY, shares)
    return output.figures(label, scores[selected])[output.metric], shares


@pytest.mark.parametrize("output", [BINARY, Regression("rmse"), Regression.of("tweedie_deviance", None, 0.5)])
def test_a_control_keeps_its_ranking_beyond_what_training_saw(output):
    scores = output.link(recency(output, DAYS, CHURNS).raw_outputs(np.linspace(4, 9, 50)))
    assert (np.diff(scores) > 0).all()


def test_a_control_gives_every_class_a_probability():
    output = Multiclass("log_loss", ["a", "b", "c"])
    scores = output.link(recency(output, DAYS, DAYS // 1.4).raw_outputs(np.array([0, 2, 9, np.nan])))
    assert scores.argmax(axis=1).tolist() == [0, 1, 2, 2]
    assert (scores > 0).all()


def test_an_empty_history_counts_as_the_longest_absence_unless_training_shows_otherwise():
    empty, longest = recency(BINARY, DAYS, CHURNS).raw_outputs(np.array([np.nan, 4]))
    assert empty == pytest.approx(longest)
    with_newcomers = recency(BINARY, np.append(DAYS, np.full(50, np.nan)), np.append(CHURNS, np.zeros(50)))
    empty, fitted_longest = with_newcomers.raw_outputs(np.array([np.nan, 4]))
    assert empty < -3 and fitted_longest == pytest.approx(longest)


def test_models_that_are_flat_beyond_training_do_not_fall_behind_a_control():
    flat = DAYS.clip(max=1.5)
    noise = np.random.default_rng(1).normal(0, 0.3, (2, COUNT))
    figure, _ = selected_figure(
        BINARY, {"finetuned": flat + noise[0], "gbdt": flat + noise[1], "recency": DAYS}, CHURNS
    )
    assert figure > BINARY.figures(CHURNS, DAYS)["roc_auc"] - 0.003


def test_a_control_that_is_exact_is_not_diluted_by_the_models():
    rough = DAYS.round()
    figure, shares = selected_figure(Regression("mae"), {"finetuned": rough, "gbdt": rough, "recency": DAYS}, DAYS)
    assert (figure, shares["recency"]) == (0, 1)


@pytest.mark.parametrize(("output", "label"), [(BINARY, CHURNS), (Regression("rmse"), 3 * CHURNS)])
def test_a_control_gets_no_share_where_the_models_are_far_ahead(output, label):
    noise = np.random.default_rng(1).normal(0, 0.05, (2, COUNT))
    raw = {"finetuned": label + noise[0], "gbdt": label + noise[1], "recency": DAYS}
    assert set(selected_figure(output, raw, label)[1]) == {"finetuned", "gbdt"}
