"""A server does not start on input that would give wrong scores, and a running one keeps the last good input."""

import sqlite3
from contextlib import closing, contextmanager
from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import txnflow
from support.cases import slow_after
from support.commands import wait_for
from support.scorers import kept, moved, scores
from txnflow.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")


def in_cents(history):
    return [event | {"amount": event["amount"] and 100 * event["amount"]} for event in history]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    slow_after(
        2,
        [
            (in_cents, "another unit"),
            (lambda history: None, "no history"),
            (lambda history: history[-300:], "days of history"),
            (lambda history: [event | {"fraud": None} for event in history], "has a label"),
        ],
    ),
)
def test_a_history_that_would_give_wrong_scores_is_refused_and_nothing_is_written(model, table, tmp_path, spoil, cause):
    with pytest.raises(DataError, match=f"(?s){cause}.*force=True"):
        txnflow.Scorer(model, history=spoil(table[0]), state=tmp_path / "state")
    assert not (tmp_path / "state").exists()


@pytest.mark.slow
def test_a_refused_history_leaves_the_state_as_it_was_and_a_forced_one_stays_a_trouble(model, table, warm, state):
    history, live, _ = table
    with pytest.raises(DataError, match="another unit"):
        txnflow.Scorer(model, history=in_cents(history), state=state)
    with txnflow.Scorer(model, state=state) as scorer:
        assert scores(scorer.score(live[:9])) == pytest.approx(warm[1][:9], abs=1e-5)
    with pytest.warns(txnflow.ScoringWarning, match="another unit"):
        scorer = txnflow.Scorer(model, history=in_cents(history), state=state, force=True)
    with scorer:
        assert "another unit" in scorer._engine.troubles[0]
        assert "another unit" in scorer.target("spend", ["card1"])["warnings"][0]
    with pytest.raises(DataError, match="another unit"):
        txnflow.Scorer(model, state=state)


@pytest.mark.slow
def test_a_hole_after_an_outage_is_a_trouble_and_does_not_stop_a_restart(model, table, state):
    with txnflow.Scorer(model, state=state) as scorer:
        scorer.score([moved(event, 30) for event in table[1]])
        scorer._engine.upkeep()
        assert "history" in scorer._engine.troubles[0]
    with txnflow.Scorer(model, state=state) as scorer:
        assert "history" in scorer._engine.troubles[0]


@pytest.mark.slow
def test_a_server_that_was_forced_to_start_without_history_heals(model, table, tmp_path):
    with txnflow.Scorer(model, state=tmp_path, force=True) as scorer:
        assert "no history" in scorer._engine.troubles[0]
        scorer.score(table[0])
        wait_until(scorer, lambda: not scorer._engine.troubles, "the end of the trouble")


def test_a_target_is_refused_for_ids_that_match_nothing_or_a_cutoff_long_after_the_events(scorer):
    with pytest.raises(DataError, match=r'(?s)"CARD2", which the events spell "card2".*63 days before the cutoff'):
        scorer.target("spend", ["card1", "CARD2"], at="2024-08-01")
    [unknown] = scorer.target("spend", ["nobody"], force=True)["warnings"]
    assert "1 of the 1 listed entities have no event" in unknown
    [new] = scorer.target("spend", ["card1", "newcomer"])["warnings"]
    assert "They are scored as new ones" in new


def test_a_listed_fraud_that_is_known_before_its_event_is_refused(model, table, state):
    event = table[0][-1]
    listed = [{"id": event["id"], "known_at": datetime.fromisoformat(event["time"]) - timedelta(days=3)}]
    with pytest.raises(DataError, match="is before its event"):
        txnflow.Scorer(model, labels=listed, state=state)
    with pytest.warns(txnflow.ScoringWarning, match="1 bad rows"):
        txnflow.Scorer(model, labels=listed, state=state, overrides=["data.on_bad_rows=skip"]).close()
    assert kept(state) == len(table[0])


@pytest.fixture
def limits(run):
    return pq.read_table(run.config.data.joins[0].path)


@contextmanager
def serving_with(model, state, path):
    with txnflow.Scorer(model, state=state, overrides=[f"data.joins.0.path={path}"]) as scorer:
        yield scorer


def wait_until(scorer, condition, what):
    wait_for(lambda: scorer._engine.upkeep() or condition(), what, 120)


SPOILERS = {
    "no rows": lambda path, limits: pq.write_table(limits.slice(0, 0), path),
    "other keys": lambda path, limits: pq.write_table(
        limits.set_column(0, "card", pc.utf8_upper(limits["card"])), path
    ),
    "damaged": lambda path, limits: path.write_bytes(b"PAR1"),
    "deleted": lambda path, limits: path.unlink(),
}


@pytest.mark.parametrize("fault", slow_after(1, list(SPOILERS)))
def test_a_running_server_keeps_its_last_good_side_table(model, table, warm, state, limits, tmp_path, fault):
    path = tmp_path / "limits.parquet"
    pq.write_table(limits, path)
    with serving_with(model, state, path) as scorer:
        spend = scorer.target("spend", ["card1"])
        SPOILERS[fault](path, limits)
        wait_until(scorer, lambda: scorer._engine.troubles, "the trouble")
        assert "limits.parquet" in scorer._engine.troubles[0]
        assert scorer.target("spend", ["card1"]) == spend
        assert scores(scorer.score(table[1])) == pytest.approx(warm[1], abs=1e-5)
        pq.write_table(limits, path)
        wait_until(scorer, lambda: not scorer._engine.troubles, "the end of the trouble")
    SPOILERS[fault](path, limits)
    with pytest.raises(DataError, match=r"limits\.parquet"), serving_with(model, state, path):
        pass


def write_parquet(folder, limits):
    pq.write_table(limits, folder / "limits.parquet")
    return folder / "limits.parquet"


def write_sqlite(folder, limits):
    with closing(sqlite3.connect(folder / "limits.db")) as sql:
        limits.to_pandas().to_sql("limits", sql, index=False, if_exists="replace")
    return f"sqlite:///{folder}/limits.db#limits"


def write_delta(folder, limits):
    from deltalake import write_deltalake

    write_deltalake(folder / "limits", limits, mode="overwrite")
    return folder / "limits"


def assert_reloaded(model, table, warm, state, limits, write):
    changed = limits.set_column(2, "limit", pc.subtract(4000.0, limits["limit"]))
    changed = changed.set_column(3, "tier", pa.array(["t0"] * len(limits)))
    with serving_with(model, state, write(changed)) as scorer:
        first = scorer._engine.models["main"]
        assert scores(scorer.score(table[1][:50])) != pytest.approx(warm[1][:50], abs=1e-5)
        write(limits)
        wait_until(scorer, lambda: scorer._engine.models["main"] is not first, "the reload")
        assert scores(scorer.score(table[1][50:])) == pytest.approx(warm[1][50:], abs=1e-5)


@pytest.mark.parametrize("write", slow_after(1, [write_parquet, write_sqlite, write_delta]))
def test_a_side_table_that_changes_is_read_again(model, table, warm, state, limits, tmp_path, write):
    assert_reloaded(model, table, warm, state, limits, lambda rows: write(tmp_path, rows))


@pytest.mark.networked
def test_so_is_one_in_a_bucket(model, table, warm, state, limits, tmp_path, s3):
    def write(rows):
        pq.write_table(rows, "cards/serving/limits.parquet", filesystem=s3)
        return "s3://cards/serving/limits.parquet"

    assert_reloaded(model, table, warm, state, limits, write)
