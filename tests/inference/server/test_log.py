"""What the server stores, for how long, for whom, and how `txnflow log` gives it back."""

import json
import shutil
import sqlite3
import stat
from contextlib import closing

import pyarrow.parquet as pq
import pytest

import txnflow
from support.cases import slow_after
from support.commands import ask
from support.scorers import kept, moved, scores
from support.transfers import transfers_config
from txnflow.config import dump_config
from txnflow.errors import ConfigError
from txnflow.inference.server.log import export_log

pytestmark = pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")


def logged(state, **options):
    return pq.read_table(export_log(state, state.parent / "log.parquet", **options).output)


@pytest.mark.parametrize("suffix", slow_after(1, ["parquet", "csv"]))
def test_the_log_is_a_table_that_gives_the_same_scores_again(model, table, state, tmp_path, capfd, suffix):
    history, live, _ = table
    live = [live[0] | {"limit": 7.0}, *live[1:]]  # It brings its own value of a joined column.
    with txnflow.Scorer(model, state=state, shadow=model, columns=["note"]) as scorer:
        scorer.label({"id": history[-9]["id"], "label": 1, "known_at": live[30]["time"]})
        served = scores(scorer.score(live))
        code, log = ask(capfd, "log", "--state", state, "-o", tmp_path / f"log.{suffix}")
        spend = scores(scorer.target("spend", [live[0]["card"], "card1"]))
    assert (code, log["scored"], log["rows"]) == (0, len(live), kept(state))
    loaded = txnflow.load_model(model)
    again = loaded.score(log["output"], labels=log["labels"], since=log["since"])
    assert again["score"].to_pylist() == pytest.approx(served, abs=1e-5)
    if suffix == "parquet":
        rows = pq.read_table(log["output"]).slice(log["rows"] - len(live))
        assert rows["served_score"].to_pylist() == rows["shadow_score"].to_pylist() == served
        assert rows["note"].to_pylist() == [event["note"] for event in live]
        limits = [event["limit"] for event in rows.to_pylist() if event["card"] == "card1"]
        assert (rows["limit"][0].as_py(), limits[-1]) == (7.0, 255.0)
        batch = loaded.score(log["output"], target="spend", entities={"card": [live[0]["card"], "card1"]})
        assert spend == pytest.approx(batch["score"].to_pylist(), rel=1e-5)
        (tmp_path / "log.yaml").write_text(dump_config(transfers_config(tmp_path, f"data.path={log['output']}")))
        assert ask(capfd, "check", tmp_path / "log.yaml")[0] == 0


def test_only_the_models_columns_and_the_named_ones_are_stored(model, table, state):
    extras = {"pan": "4111111111111111", "Basket": {"sku1": 2, "sku2": 1}, "k" * 50_000: dict.fromkeys(range(4000), 0)}
    with txnflow.Scorer(model, state=state, columns=["basket.sku1"]) as scorer:
        scorer.score(table[1][0] | extras)
    rows = logged(state, since=table[1][0]["time"])
    stored = {name for name in rows.column_names if not name.startswith(("served_", "shadow_"))}
    assert stored == {"id", "card", "time", "amount", "shop", "payee", "fraud", "basket.sku1"}
    assert rows["basket.sku1"].to_pylist() == [2]
    assert b"4111111111111111" not in (state / "state.sqlite").read_bytes()
    assert b'"note"' not in (state / "state.sqlite").read_bytes()  # The history has this column.


def is_private(path):
    return not stat.S_IMODE(path.stat().st_mode) & 0o077


def test_other_users_cannot_read_the_state(warm, scorer, state, table):
    scorer.score(table[1][0])
    paths = [warm[0], state / "side-tables", *state.glob("state.sqlite*"), *(state / "scratch").iterdir()]
    assert len(paths) > 4
    assert all(map(is_private, paths))


def test_a_state_of_format_1_becomes_private_and_keeps_its_columns_and_answers(model, table, state):
    event = table[1][0]
    with txnflow.Scorer(model, state=state, columns=["note"]) as scorer:
        first = scorer.score(event)
    shutil.rmtree(state / "side-tables")
    with closing(sqlite3.connect(state / "state.sqlite")) as sql:
        sql.executescript(
            """UPDATE events SET answer = json_remove(answer, '$.model_key');
            DELETE FROM settings WHERE name IN ('columns', 'formats', 'forced'); PRAGMA user_version = 1"""
        )
    (state / "state.sqlite").chmod(0o644)
    before = logged(state)
    with txnflow.Scorer(model, state=state) as scorer:
        assert scorer.score(event) == first
        assert all(map(is_private, state.glob("state.sqlite*")))
    assert logged(state) == before
    assert before["note"][-1].as_py() == event["note"]


def test_a_corrected_history_takes_effect_and_what_was_served_stays(model, table, warm, tmp_path):
    history, live, _ = table
    state = tmp_path / "state"
    in_cents = [event | {"amount": 100 * (event["amount"] or 1)} for event in [*history, live[0]]]
    misplaced = [event | {"card": "card1", "time": history[-1]["time"]} for event in history[-200:-150]]
    doubled = [event | {"id": 10**6 + event["id"]} for event in history[-150:-50]]
    wrong = [*in_cents[:-201], *misplaced, *in_cents[-151:-1], *doubled]
    with txnflow.Scorer(model, history=wrong, state=state, force=True) as scorer:
        first = scorer.score(in_cents[-1])
    with pytest.warns(txnflow.ScoringWarning) as caught:
        scorer = txnflow.Scorer(model, history=[*history, live[0]], state=state)
    with scorer:
        assert scorer.score(in_cents[-1]) == scorer.score(live[0]) == first
        assert scores(scorer.score(live[1:])) == pytest.approx(warm[1][1:], abs=1e-5)
    said = " ".join(str(warning.message) for warning in caught)
    assert "lacks 100 events" in said
    assert "corrects 1 events" in said
    [row] = [row for row in logged(state).to_pylist() if row["served_as"]]
    assert (row["served_score"], row["amount"]) == (scores(first)[0], live[0]["amount"])
    assert json.loads(row["served_as"])["amount"] == in_cents[-1]["amount"]


def test_a_history_of_a_few_events_only_adds_and_corrects(model, table, state):
    history = table[0]
    txnflow.Scorer(model, history=[history[5], history[-5], history[-9] | {"id": -1}], state=state).close()
    assert kept(state) == len(history) + 1


def test_scores_and_labels_stay_in_the_log_until_the_archive_ends(finished_run, tmp_path):
    events = pq.read_table(finished_run.config.data.path).to_pylist()
    events = [event | {"id": event["transaction_id"], "time": event["time"].isoformat()} for event in events]
    *history, served = events
    later = [moved(event, 400) for event in history[-1100:]]
    state = tmp_path / "state"
    with txnflow.Scorer(finished_run.folder, history=history, state=state) as scorer:
        [score] = scores(scorer.score(served))
        scorer.score([event | {"transaction_id": event["id"]} for event in later])
        scorer._engine.upkeep()
        assert len(scorer._engine.models["main"].features) == len(later)
        assert scorer.label({"id": served["id"], "label": 1})["accepted"] == 1
    [row] = [row for row in logged(state).to_pylist() if row["transaction_id"] == str(served["id"])]
    assert (row["served_score"], row["is_fraud"]) == (score, 1)

    with pytest.raises(ConfigError, match="minutes or months"):
        txnflow.Scorer(finished_run.folder, state=state, archive="6m")
    txnflow.Scorer(finished_run.folder, state=state, archive="200d").close()
    with txnflow.Scorer(finished_run.folder, state=state) as scorer:
        scorer._engine.upkeep()
    assert logged(state).num_rows == len(later)
