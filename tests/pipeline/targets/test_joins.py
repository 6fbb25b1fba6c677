import pandas as pd
import pytest

import txnflow
from support.models import trained
from support.tables import small_config, small_config_file
from txnflow.config import parse_config
from txnflow.data.database import connect
from txnflow.data.events import load_events
from txnflow.errors import DataError
from txnflow.store.home import Home

EVENTS = "card,time,shop\n007,2024-01-01,1\n007,2024-02-01,2\n007,2024-03-01,9\n8,2024-03-01,\n"


def joined(folder, files, **data):
    for name, text in ({"events.csv": EVENTS} | files).items():
        (folder / name).write_text(text)
    config = parse_config({"data": {"path": "events.csv", "entity": "card", "time": "time", **data}}, folder=folder)
    with connect(folder, 10**9, 1) as con:
        loaded = load_events(con, config.data, None)
        return loaded, con.sql(
            f"SELECT {', '.join(config.data.field_columns)} FROM events ORDER BY position"
        ).fetchall()


def test_repeated_and_unmatched_keys_are_reported_and_no_event_is_doubled(tmp_path):
    files = {"shops.csv": "Shop;Kind\n1.0;food\n2;toys\n2;toys\n;nothing\n"}
    loaded, rows = joined(tmp_path, files, categorical=["kind"], joins=[{"path": "shops.csv", "key": "shop"}])
    assert rows == [("food",), ("toys",), (None,), (None,)]
    assert [(each.repeated, each.unmatched) for each in loaded.joins] == [(1, 2)]
    assert 'repeat a key, such as "2"' in loaded.warnings[0] and 'such as the key "9"' in loaded.warnings[1]


@pytest.mark.parametrize("other", ["tools", ""])
def test_a_key_with_two_values_is_refused(tmp_path, other):
    files = {"shops.csv": f"shop,kind\n1,food\n2,toys\n2,{other}\n"}
    with pytest.raises(DataError, match='different values, such as "2"'):
        joined(tmp_path, files, categorical=["kind"], joins=[{"path": "shops.csv", "key": "shop"}])


def test_an_event_gets_the_row_that_held_at_its_time(tmp_path):
    files = {"limits.csv": 'id,from,limit\n007,02/03/2024,"3,5"\n007,01/02/2024,2\n8,,4\n8,13/03/2024,5\n'}
    join = {"path": "limits.csv", "key": {"card": "id"}, "valid_from": "from"}
    loaded, rows = joined(tmp_path, files, numeric=["limit"], joins=[join])
    assert rows == [(None,), (2,), (2,), (4,)]
    assert "before its first valid_from" in loaded.warnings[0]


def test_a_key_may_have_several_columns_or_come_from_an_earlier_join(tmp_path):
    files = {"shops.csv": "shop,town,kind\n1,a,x\n2,b,y\n", "visits.csv": "card,town,kind,miles\n007,b,z,12\n8,b,z,3\n"}
    joins = [{"path": "shops.csv", "key": "shop"}, {"path": "visits.csv", "key": ["card", "town"]}]
    _, rows = joined(tmp_path, files, numeric=["miles"], categorical=["kind"], joins=joins)
    assert rows == [(None, "x"), (12, "y"), (None, None), (None, None)]


@pytest.mark.parametrize(
    ("text", "key", "said"),
    [
        ("card,age\n7,30\n", "card", 'such as the key "007", which it spells "7". Check data.joins.0'),
        ("id,age\n007,30\n", "card", 'side.csv has no column "card", which data.joins.0.key names'),
        ("id,age\n007,30\n", "id", 'events.csv has no column "id", which data.joins.0.key names'),
        ("card,age\n007,old\n", "card", 'side.csv line 2: "old" in column "age" is not a number'),
    ],
)
def test_a_join_that_cannot_work_names_the_cause(tmp_path, text, key, said):
    with pytest.raises(DataError, match=said):
        joined(tmp_path, {"side.csv": text}, numeric=["age"], joins=[{"path": "side.csv", "key": key}])


@pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
def test_a_joined_attribute_reaches_a_fraud_model_with_a_pinned_backbone_and_its_scores(tmp_path, trained_once):
    events = pd.read_parquet(small_config_file(tmp_path).with_name("payments.parquet"))
    risk = events.groupby("customer")["is_fraud"].max().map({0: "low", 1: "high"}).rename("risk").reset_index()
    risk.assign(unused="private").to_csv(tmp_path / "risk.csv", index=False)
    home = Home(tmp_path / "home")
    plain = trained_once(home, small_config(tmp_path))
    added = [
        f"data.joins=[{{path: {tmp_path / 'risk.csv'}, key: customer, static: true}}]",
        "data.attributes.categorical=risk",
    ]
    assert (
        trained(home, small_config(tmp_path, *added), "pretrain").outputs()["pretrain"] == plain.outputs()["pretrain"]
    )

    run = trained(home, small_config(tmp_path, *added, f"pretrain.from={plain.folder}"))
    assert "_value" in (run.folder / "model/gbdt.txt").read_text()
    assert list(pd.read_parquet(run.folder / "model/joins/0.parquet")) == ["risk", "customer"]
    expected = pd.read_parquet(run.folder / "predictions.parquet").set_index("id")["score"]

    def scores(*overrides):
        found = txnflow.load_model(run.folder, overrides=overrides).score(events).to_pandas()
        return found.set_index("id")["score"][expected.index]

    assert scores().tolist() == pytest.approx(expected.tolist(), abs=1e-6)
    (tmp_path / "risk.csv").unlink()
    with pytest.warns(txnflow.ScoringWarning, match="taken as it was in training"):
        assert scores().tolist() == pytest.approx(expected.tolist(), abs=1e-6)
    risk.assign(risk="low").to_csv(tmp_path / "today.csv", index=False)
    assert scores(f"data.joins.0.path={tmp_path / 'today.csv'}").mean() < expected.mean()
