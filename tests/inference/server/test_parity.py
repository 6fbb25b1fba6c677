"""The server's scores are the batch's."""

import random
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest

import txnflow
from support.cases import slow_after
from support.models import shipping, trained
from support.transfers import LIVE, transfers_config
from txnflow.prediction.anchors import EventInputs
from txnflow.store.home import Home

pytestmark = pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")


def in_requests(events, seed):
    chance, at = random.Random(seed), 0
    while some := events[at : (at := at + chance.choice([1, 1, 2, 9, 40]))]:
        yield some


def without_labels(events):
    return [{name: value for name, value in event.items() if name != "fraud"} for event in events]


def assert_same_features(model, table, tmp_path, monkeypatch):
    """Frauds are reported by their own route as they become known, and the server restarts midway."""
    (history, live, reports), seen, features = table, [], EventInputs.features
    history, live = without_labels(history), without_labels(live)
    listed = [{"id": id, "known_at": time} for id, time in reports.items()]
    expected = txnflow.load_model(model).features(live, history=history, labels=listed).drop_columns("id")
    scores = txnflow.load_model(model).score(live, history=history, labels=listed)["score"].to_pylist()

    due = [own for own in listed if own["known_at"] >= LIVE - timedelta(days=1)]
    known = [own for own in listed if own not in due]
    scorer, rows, found = txnflow.Scorer(model, history=history, labels=known, state=tmp_path / "state"), [], []
    monkeypatch.setattr(EventInputs, "features", lambda *given: seen.append(features(*given)) or seen[-1])
    for turn, events in enumerate(in_requests(live, 0)):
        now = [own for own in due if own["known_at"].isoformat() <= events[-1]["time"]]
        due = [own for own in due if own not in now]
        scorer.label([own | {"label": 1} for own in now])
        found += [own["score"] for own in scorer.score(events)["scores"]]
        rows.append(seen[-1])
        if turn == 10:
            scorer.close()
            scorer = txnflow.Scorer(model, state=tmp_path / "state")
    scorer.close()
    assert found == pytest.approx(scores, abs=1e-5)
    # Within a request they come by entity, so each column is compared in order of size.
    rows, start = [np.sort(own, axis=0) for own in rows], 0
    expected = np.column_stack([column.to_numpy() for column in expected.columns])
    for own in rows:
        np.testing.assert_array_equal(own, np.sort(expected[start : (start := start + len(own))], axis=0))
    return expected


def test_every_feature_and_score_is_the_batchs(model, table, tmp_path, monkeypatch):
    features = assert_same_features(model, table, tmp_path, monkeypatch)
    names = [each.name for each in txnflow.load_model(model)._stored.fraud().metadata.features]
    assert any("as an entity" in name for name in names)
    constant = [name for name, column in zip(names, features.T, strict=True) if len(np.unique(column)) == 1]
    assert all("surge" in name for name in constant), constant


@pytest.mark.slow
def test_so_it_is_for_other_models(table, tmp_path, monkeypatch):
    settings = ("split.label_share=0.7", "model.blocks=[attention,conv,attention,conv]", "model.window=7")
    run = trained(Home(tmp_path / "home"), transfers_config(tmp_path, *settings))
    assert_same_features(shipping(run, "fused", tmp_path / "model"), table, tmp_path, monkeypatch)


@pytest.mark.parametrize("arm", slow_after(1, ["fused", "finetuned", "gbdt"]))
def test_each_arm_gives_the_batchs_alerts_and_reasons_from_labels_in_the_events(run, table, tmp_path, arm):
    (history, live, _), model = table, shipping(run, arm, tmp_path / "model")
    expected = txnflow.load_model(model).score(live, history=history, reasons=2).to_pylist()
    with txnflow.Scorer(model, history=history, state=tmp_path / "state") as scorer:
        found = [own for events in in_requests(live, 1) for own in scorer.score(events, reasons=2)["scores"]]
    assert any(own["reasons"] for own in expected)
    for own, theirs in zip(found, expected, strict=True):
        assert (own["id"], own["alert"], own["late"]) == (theirs["id"], theirs["alert"], False)
        assert own["score"] == pytest.approx(theirs["score"], abs=1e-5)
        sizes = [[reason["contribution"] for reason in each["reasons"]] for each in (own, theirs)]
        assert sizes[0] == pytest.approx(sizes[1], abs=1e-4)
    assert (
        np.mean(
            [
                [r["text"] for r in a["reasons"]] == [r["text"] for r in b["reasons"]]
                for a, b in zip(found, expected, strict=True)
            ]
        )
        > 0.97
    )


def test_a_late_event_is_scored_from_what_came_before_it_and_counts_for_those_that_follow(model, table, tmp_path):
    history, live, _ = table
    late, early, rest = live[5], live[:5] + live[6:100], live[100:]
    batch = txnflow.load_model(model).score(live, history=history)["score"].to_pylist()
    with txnflow.Scorer(model, history=history, state=tmp_path) as scorer:
        scorer.score(early)
        [answer] = scorer.score(late)["scores"]
        assert (answer["late"], answer["score"]) == (True, pytest.approx(batch[5], abs=1e-5))
        assert [own["score"] for own in scorer.score(rest[::-1])["scores"]] == pytest.approx(batch[:99:-1], abs=1e-5)


def test_an_event_that_is_in_the_history_too_counts_once(model, table, tmp_path):
    history, live, _ = table
    batch = txnflow.load_model(model).score(live, history=history)["score"].to_pylist()
    with txnflow.Scorer(model, history=pa.Table.from_pylist(history + live), state=tmp_path) as scorer:
        found = [
            own["score"] for events in in_requests(without_labels(live), 2) for own in scorer.score(events)["scores"]
        ]
    assert found == pytest.approx(batch, abs=1e-5)


def test_a_targets_answers_are_the_batchs(model, table, tmp_path):
    (history, live, _), cards = table, ["card3", "nobody", "card1"]
    with txnflow.Scorer(model, history=history, state=tmp_path) as scorer:
        scorer.score(live)
        for at in (None, "2024-06-03"):
            batch = txnflow.load_model(model).score(history + live, target="spend", at=at, entities={"card": cards})
            found = scorer.target("spend", cards, at=at)["scores"]
            assert [own["entity"] for own in found] == cards
            assert [own["score"] for own in found] == pytest.approx(batch["score"].to_pylist(), rel=1e-5)
        [alone] = scorer.target("spend", ["nobody"], force=True)["scores"]
        assert alone["score"] == pytest.approx(found[1]["score"], rel=1e-5)
