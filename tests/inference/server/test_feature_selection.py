"""A stored model gets exactly the features that it was trained on, in batch and in the server."""

import json

import pytest

import txnflow
from support.later_features import change_features, with_a_new_one, with_other_formulas, without_the_first
from txnflow.errors import MismatchError

pytestmark = pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")


def predictions(model, table, state):
    history, live, _ = table
    loaded = txnflow.load_model(model)
    with txnflow.Scorer(model, history=history, state=state) as scorer:
        served = scorer.score(live[:30], reasons=2)["scores"]
    fraud = loaded.score(live[:30], history=history, reasons=2).to_pylist()
    return fraud, served, loaded.score(history, target="spend", reasons=2).to_pylist()


def test_a_new_feature_changes_no_score_and_no_reason(model, table, tmp_path, monkeypatch):
    before = predictions(model, table, tmp_path / "before")
    change_features(monkeypatch, with_a_new_one)
    assert predictions(model, table, tmp_path / "after") == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [(without_the_first, "which this txnflow does not compute"), (with_other_formulas, "computes version 2")],
)
def test_a_feature_that_is_gone_or_has_another_formula_is_refused(model, table, tmp_path, monkeypatch, change, cause):
    history = table[0][-50:]
    change_features(monkeypatch, change)
    with pytest.raises(MismatchError, match=f'"entity: events in the last hour".* {cause}.* train it again'):
        txnflow.load_model(model).score(history)
    with pytest.raises(MismatchError, match=f'"timing: days since the last event".* {cause}'):
        txnflow.load_model(model).score(history, target="spend", force=True)
    with pytest.raises(MismatchError, match=cause):
        txnflow.Scorer(model, state=tmp_path)


@pytest.mark.parametrize(
    ("file", "name", "expected"),
    [
        ("features.json", "shop: known frauds in 7d", ("known frauds at this shop in 7 days", "shop: known labels")),
        ("targets/spend/features.json", "volume: events in 7d", ("events in 7 days", "volume")),
    ],
)
def test_a_model_describes_its_features(model, file, name, expected):
    features = {feature["name"]: feature for feature in json.loads((model / file).read_text())["features"]}
    assert [features[name][key] for key in ("meaning", "group", "look_back", "version")] == [*expected, "7d", 1]
