"""What the engine keeps, forgets and refuses."""

import shutil
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.csv
import pytest

import txnflow
from support.commands import wait_for
from support.models import shipping, trained
from support.scorers import kept, moved, scores
from support.tables import SMALL
from support.transfers import START, transfers_config
from txnflow.config import parse_config
from txnflow.errors import ConfigError, DamagedError, DataError, FormatError, TransientError
from txnflow.inference.server.engine import EventsToScore
from txnflow.inference.server.log import export_log
from txnflow.ops.tracking.model_references import roll_back, set_alias
from txnflow.store.home import Home

pytestmark = pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")


def test_a_repeated_id_gets_its_first_answer_and_counts_once(scorer, table, warm):
    live = table[1]
    first = scorer.score([live[0], live[1], live[0] | {"shop": "other"}], reasons=2)["scores"]
    assert first[0] == first[2] == scorer.score(live[0] | {"amount": str(live[0]["amount"])})["scores"][0]
    assert scorer.score(live[1] | {"id": f"{live[1]['id']}.0"})["scores"][0]["score"] == first[1]["score"]
    assert scores(scorer.score(live)) == pytest.approx(warm[1], abs=1e-5)


def test_a_known_id_with_another_entity_time_or_amount_is_refused(scorer, table, state):
    history, live, _ = table
    scorer.score(live[0])
    changes = [("entity", {"card": "x"}), ("time", {"time": "2024-06-01"}), ("amount", {"amount": 0.01})]
    for known in (live[0], history[-1], live[1]):  # It was scored, is in the history, or is in the same request.
        for name, change in changes:
            with pytest.raises(DataError, match=rf'events\[1\]: the id "{known["id"]}" .* another {name}\.') as raised:
                scorer.score([live[1], known | change])
            assert raised.value.kind == "conflict"
    assert kept(state) == len(history) + 1


def test_a_conflict_fails_only_its_own_request_of_a_micro_batch(scorer, table, warm):
    live = table[1]
    requests = [live[:1], [live[1] | {"card": "x"}, live[0] | {"card": "x"}], live[:2]]
    first, conflict, last = scorer._engine.score([EventsToScore(events, 0) for events in requests])
    assert conflict.kind == "conflict"
    assert scores(first) + scores(last) == pytest.approx(warm[1][:1] + warm[1][:2], abs=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"amount": "12 apples"}, r'events\[1\]: "12 apples" in "amount" is not a number. Correct it'),
        ({"time": "yesterday"}, r'events\[1\]: "yesterday" in "time" is not a date'),
        ({"card": None}, r'events\[1\]: null in "card" leaves it without an entity'),
        ({"id": 1.5e19}, r'events\[1\]: "1.5e\+19" in "id" has lost digits'),
        ({"shop": ["a", "b"]}, r'events\[1\]: .* in "shop" is not a single value'),
        ({"shop": {"name": "a"}}, r'events\[1\]: .* in "shop" is not a single value'),
        ({"shop": "x" * 70_000}, "longer than the limit"),
        ({"fraud": "perhaps"}, r'events\[1\]: "perhaps" in "fraud" is not a label'),
        ({"amount": ..., "amout": 3}, r'events\[1\] has no "amount". Did you mean "amout"\?'),
    ],
)
def test_a_bad_event_is_named_and_its_request_changes_nothing(scorer, table, state, change, message):
    bad, before = {name: value for name, value in (table[1][1] | change).items() if value is not ...}, kept(state)
    with pytest.raises(DataError, match=message):
        scorer.score([table[1][0], bad])
    assert kept(state) == before


def test_other_spellings_of_names_and_values_score_alike(scorer, table, warm):
    def respelt(event):
        time = datetime.fromisoformat(event["time"])
        amount = None if event["amount"] is None else f"{event['amount']:_.2f} €".replace(".", ",").replace("_", ".")
        changed = {
            "time": f"{time + timedelta(hours=1):%d %b %Y %H:%M} +03:00",
            "amount": amount,
            "id": str(event["id"]),
        }
        return {name.upper(): value for name, value in (event | changed).items()}

    assert scores(scorer.score(list(map(respelt, table[1])))) == pytest.approx(warm[1], abs=1e-5)


def test_labels_are_counted_checked_and_wait_for_their_event(scorer, table, warm):
    history, live, _ = table
    early = {"id": history[-1]["id"], "label": 1, "known_at": "2020-01-01"}
    for label, message in [(early, r"labels\[1\].*before the event"), ({"id": 1}, "without a label")]:
        with pytest.raises(DataError, match=message):
            scorer.label([{"id": history[-2]["id"], "label": 1 - history[-2]["fraud"]}, label])
    told = [{"id": event["id"], "label": ["no", "yes"][event["fraud"]]} for event in [history[-1], *live]]
    assert scorer.label(told) == {"accepted": 1, "unknown": len(live)}
    assert scores(scorer.score([event | {"fraud": None} for event in live])) == pytest.approx(warm[1], abs=1e-5)


def test_a_write_that_fails_leaves_no_trace(scorer, table, warm):
    live, sql = table[1], scorer._engine._state._sql
    keys = scorer._engine.models["main"].features._key_by_name
    keys_before = dict(keys)
    sql.execute(f"PRAGMA max_page_count = {sql.execute('PRAGMA page_count').fetchone()[0]}")
    with pytest.raises(TransientError, match=r"disk is full\. Nothing was changed"):
        scorer.score([event | dict.fromkeys(["id", "payee"], f"lost{event['id']}") for event in live] + table[0][-50:])
    assert keys == keys_before
    sql.execute("PRAGMA max_page_count = 1000000")
    assert scores(scorer.score(live)) == pytest.approx(warm[1], abs=1e-5)


def test_a_request_waits_while_another_connection_holds_the_write_lock(scorer, table, warm, state):
    with ThreadPoolExecutor(1) as pool:
        with closing(sqlite3.connect(state / "state.sqlite")) as other:
            other.execute("BEGIN IMMEDIATE")
            request = pool.submit(scorer.score, table[1][:3])
            assert not wait([request], timeout=1.5).done
        assert scores(request.result()) == pytest.approx(warm[1][:3], abs=1e-5)
    assert scorer._engine.troubles == []


ENDING_DURING_UPKEEP = """
import sys, threading
import torch
import txnflow

scorer = txnflow.Scorer(sys.argv[1], state=sys.argv[2])
has_begun = threading.Event()

def reload_slowly():
    has_begun.set()
    while threading.main_thread().is_alive():
        torch.ones(1 << 20)
    for _ in range(200):
        torch.ones(1 << 20)
    scorer._engine._warn("The reload was cut short.")
    print("ended")

scorer._engine.upkeep = reload_slowly
has_begun.wait()
"""


@pytest.mark.slow
def test_a_program_that_never_closes_its_scorer_ends_cleanly_during_a_reload(model, state):
    done = subprocess.run([sys.executable, "-c", ENDING_DURING_UPKEEP, model, state], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "ended\n"), done.stderr
    assert "cut short" not in done.stderr


def test_in_a_pause_the_write_ahead_log_is_copied_into_the_file(scorer, table, state, tmp_path):
    scorer.score(table[1][:3])
    for _ in range(2):
        scorer._engine.upkeep()
    with closing(sqlite3.connect(shutil.copy(state / "state.sqlite", tmp_path / "alone.sqlite"))) as alone:
        assert alone.execute("SELECT count(answer) FROM events").fetchone() == (3,)


@pytest.mark.parametrize("days", [29, 2400])
def test_events_dated_ahead_expire_nothing_move_no_target_and_make_nothing_late(scorer, table, warm, days):
    live = table[1]
    spend = scorer.target("spend", ["card1"])
    scorer.score([moved(event, days) for event in live[:3]])
    assert scorer.target("spend", ["card1"]) == spend
    scorer._engine.upkeep()
    found = [scorer.score(events) for events in (live[:50], live[50:])]
    assert scores(found[0]) + scores(found[1]) == pytest.approx(warm[1], abs=1e-5)
    assert not any(own["late"] for answer in found for own in answer["scores"])


def test_memory_is_bounded_by_frauds_reach_and_the_state_by_a_targets(scorer, table, state):
    history = table[0]
    scorer.score([moved(history[0], -4000)])
    scorer.score([moved(event, 500) for event in history[:1000]])
    scorer._engine.upkeep()
    assert len(scorer._engine.models["main"].features) == 1000
    assert kept(state) == len(history) + 1000

    in_memory = scorer._engine.models["main"].features
    fraud_times = in_memory.fraud_at.copy()
    assert scorer.label([{"id": history[0]["id"], "label": 1}])["accepted"] == 1
    assert (in_memory.fraud_at == fraud_times).all()


def test_a_state_has_one_owner_one_version_and_one_kind_of_entity(model, scorer, state):
    with pytest.raises(ConfigError, match="Another server"):
        txnflow.Scorer(model, state=state)
    scorer.close()
    with pytest.raises(ConfigError, match="`state=` of its own"):
        txnflow.Scorer(model, state=state, overrides=["data.entity=note"])
    with pytest.raises(ConfigError, match="needs an id"):
        txnflow.Scorer(model, state=state, overrides=["data.id=null"])
    with closing(sqlite3.connect(state / "state.sqlite")) as sql:
        sql.execute("PRAGMA user_version = 99")
    with pytest.raises(FormatError, match="Upgrade"):
        txnflow.Scorer(model, state=state)
    (state / "state.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(DamagedError, match="`history=`"):
        txnflow.Scorer(model, state=state)


@pytest.mark.slow
def test_a_promotion_and_a_rollback_take_effect_while_events_come(run, table, tmp_path):
    history, live, _ = table
    changed = ("features.bins=5", "data.categorical=[shop,note]", "data.counterparties=[shop]")
    other = trained(run.home, transfers_config(tmp_path, *changed))
    models = {model.key: model for model in (txnflow.load_model(own.folder) for own in (run, other))}
    batch = {key: model.score(live, history=history)["score"].to_pylist() for key, model in models.items()}
    set_alias(run.home, run.id, None, None)
    answers, is_over = [], threading.Event()

    def send(scorer):
        for event in live:
            answers.append(scorer.score(event))
            if is_over.wait(0.04):
                return

    first, second = models
    given = {"history": pa.Table.from_pylist(history), "home": run.home.path}
    with txnflow.Scorer("transfers@champion", **given) as scorer:
        set_alias(run.home, other.id, None, None)
        wait_for(lambda: scorer._engine.troubles, "the refusal", 60)
        assert 'reads "note", which the server has not kept' in scorer._engine.troubles[0]
        assert scorer._engine.models["main"].key == first
        roll_back(run.home, "transfers", None)
        wait_for(lambda: not scorer._engine.troubles, "the end of the trouble", 60)

    with txnflow.Scorer("transfers@champion", **given, columns=["note"]) as scorer:
        (sender := threading.Thread(target=send, args=(scorer,))).start()
        set_alias(run.home, other.id, None, None)
        wait_for(lambda: answers and answers[-1]["model_key"] == second, "the promotion", 60)
        assert scorer.score(live[0]) == answers[0]
        mixed = scorer.score([live[0], moved(live[-1], 1)])
        assert [score["model_key"] for score in mixed["scores"]] == [first, second]
        roll_back(run.home, "transfers", None)
        wait_for(lambda: answers[-1]["model_key"] == first, "the rollback", 60)
        is_over.set()
        sender.join()
    expected = [batch[answer["model_key"]][at] for at, answer in enumerate(answers)]
    assert [scores(answer)[0] for answer in answers] == pytest.approx(expected, abs=1e-5)


def label_of(state, id):
    with closing(sqlite3.connect(state / "state.sqlite")) as sql:
        return sql.execute("SELECT label FROM events WHERE id = ?", [str(id)]).fetchone()[0]


def test_files_that_are_given_again_add_their_news_and_undo_no_label(model, table, state):
    *earlier, corrected, withdrawn = table[0]
    listed = [{"id": withdrawn["id"], "known_at": withdrawn["time"]}]
    with txnflow.Scorer(model, labels=listed, state=state) as scorer:
        scorer.label({"id": withdrawn["id"], "label": 0})
    history = [*earlier, corrected | {"fraud": 1 - corrected["fraud"]}, withdrawn | {"fraud": 1}]
    txnflow.Scorer(model, history=history, labels=listed, state=state).close()
    assert [label_of(state, own["id"]) for own in (corrected, withdrawn)] == [1 - corrected["fraud"], 0]


@pytest.mark.slow
def test_a_corrected_list_of_frauds_takes_the_place_of_the_earlier_one(model, table, state):
    history, live, reports = table
    history = [event | {"fraud": None} for event in history]
    listed = [{"id": id, "known_at": time} for id, time in reports.items()]
    genuine = [event for event in history[-150:] if event["id"] not in reports]
    wrong = [{"id": event["id"], "known_at": datetime.fromisoformat(event["time"])} for event in genuine]
    early = [row | {"known_at": datetime.fromisoformat(history[row["id"]]["time"])} for row in listed[150:190]]
    txnflow.Scorer(model, history=history, labels=listed + wrong + early, state=state / "new", force=True).close()
    batch = txnflow.load_model(model).score(live, history=history, labels=listed)["score"].to_pylist()
    with txnflow.Scorer(model, labels=listed, state=state / "new") as scorer:
        assert scores(scorer.score(live)) == pytest.approx(batch, abs=1e-5)


def test_a_whole_batch_with_a_wrong_year_expires_nothing(scorer, table, state):
    scorer._engine.upkeep()
    before = kept(state)
    scorer.score([table[1][0] | {"id": f"wrong{at}", "time": "2026-01-01"} for at in range(600)])
    scorer._engine.upkeep()
    assert kept(state) == before + 600


def test_the_time_is_that_of_the_last_event_of_a_sparse_history_and_of_a_longer_one_given_later(model, table, tmp_path):
    for history in (table[0][::-10], table[0]):
        with txnflow.Scorer(model, history=history, state=tmp_path, force=True) as scorer:
            assert scorer.target("spend", ["card1"]) == scorer.target(
                "spend", ["card1"], at=f"{table[0][-1]['time']}.000001"
            )


def test_a_column_that_is_named_like_the_models_is_not_read_in_its_place(scorer, table, warm):
    assert scores(scorer.score(table[1][0] | {"Amount": 9000})) == pytest.approx(warm[1][:1], abs=1e-5)


def test_an_entity_may_have_its_own_cutoff(scorer):
    assert scorer.target("spend", [{"card": "card1", "cutoff": "2024-05-20"}]) == scorer.target(
        "spend", ["card1"], at="2024-05-20"
    )
    with pytest.raises(DataError, match=r'entities\[0\] has "cut_off"'):
        scorer.target("spend", [{"card": "card1", "cut_off": "2024-05-20"}])
    with pytest.raises(DataError, match=r"entities\[0\]: .* is not a single value"):
        scorer.target("spend", [{"card": "card1", "cutoff": [1]}])
    with pytest.raises(ConfigError, match='"at" is "0001'):
        scorer.target("spend", ["card1"], at="0001-01-01")


@pytest.mark.slow
def test_a_model_with_a_list_of_frauds_a_counted_time_and_a_twofold_entity_is_served_from_csv(table, tmp_path):
    def as_exported(event):
        hours = (datetime.fromisoformat(event["time"]) - START) / timedelta(hours=1)
        return {
            "id": f"t{event['id']}",
            "card": event["card"],
            "bank": event["note"],
            "hour": hours,
            "shop": event["shop"],
        }

    history, live = ([as_exported(event) for event in own] for own in table[:2])
    frauds = [{"id": f"t{id}", "known_at": (time - START) / timedelta(hours=1)} for id, time in table[2].items()]
    for name, rows in {"history": history, "frauds": frauds}.items():
        pyarrow.csv.write_csv(pa.Table.from_pylist(rows), tmp_path / f"{name}.csv")
    data = {"path": "history.csv", "id": "id", "entity": ["bank", "card"], "time": "hour", "time_format": "hour"}
    data |= {"categorical": ["shop"], "label_file": {"path": "frauds.csv"}, "as_of": 240 * 24}
    run = trained(Home(tmp_path / "home"), parse_config(SMALL | {"data": data}, folder=tmp_path))
    model, given = (
        shipping(run, "fused", tmp_path / "model"),
        {"history": tmp_path / "history.csv", "labels": tmp_path / "frauds.csv"},
    )
    with txnflow.Scorer(model, **given, state=tmp_path / "state") as scorer:
        served = scores(scorer.score(live))
    assert served == pytest.approx(txnflow.load_model(model).score(live, **given)["score"].to_pylist(), abs=1e-5)
    log = export_log(tmp_path / "state", tmp_path / "log.parquet")
    again = txnflow.load_model(model).score(log.output, labels=log.labels, since=log.since)
    assert again["score"].to_pylist() == pytest.approx(served, abs=1e-5)
