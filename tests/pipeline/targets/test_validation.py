"""Input validation for a target: the listed entities, the time line and the side tables."""

import warnings

import pandas as pd
import pytest

import txnflow
from support.commands import ask


@pytest.fixture(scope="module")
def model(run):
    return txnflow.load_model(run.folder)


@pytest.fixture(scope="module")
def sales(run, folder):
    return pd.read_parquet(folder / "sales.parquet")


def warnings_of(model, sales, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", txnflow.ScoringWarning)
        model.score(sales, target="churn", **options)
    return [str(warning.message) for warning in caught]


def renamed(sales, since, rename):
    return sales.assign(customer=sales["customer"].mask(sales["time"] >= since, sales["customer"].map(rename)))


@pytest.mark.parametrize(
    ("customers", "said"),
    [
        (["x1", "x2"], '2 of the 2 listed entities have no event, such as "x1"; the events have ids such as "c000"'),
        (["c1", "c2", "c100", "c101", "c102"], '2 of the 5 .* such as "c1", which the events spell "c001"'),
    ],
)
def test_listed_ids_that_match_nothing_are_refused(model, sales, customers, said):
    with pytest.raises(txnflow.TxnflowError, match=said):
        model.score(sales, target="churn", entities={"customer": customers})


def test_a_few_new_or_inactive_entities_are_scored_and_counted(model, sales):
    last_sales = sales.groupby("customer")["time"].max().sort_values()
    customers = ["newcomer", last_sales.index[0], *last_sales.index[-3:]]
    new, inactive = warnings_of(model, sales, entities={"customer": customers})
    assert new.startswith("1 of the 5 listed entities have no event")
    assert inactive.startswith("1 of the 5 listed entities had no event in the")


@pytest.mark.parametrize(
    ("said", "change"),
    [
        ("are spelt differently", lambda sales: renamed(sales, "2024-05-15", str.upper)),
        ("occur in earlier events", lambda sales: renamed(sales, "2024-05-15", "new-{}".format)),
        ("no events in the 31 days", lambda sales: sales[sales["time"].dt.month != 3]),
        ("days of history", lambda sales: sales[-400:]),
        ("far larger", lambda sales: sales.assign(amount=sales["amount"] * 100)),
    ],
)
def test_a_table_that_would_give_wrong_predictions_is_refused(model, sales, said, change):
    with pytest.raises(txnflow.TxnflowError, match=said):
        model.score(change(sales), target="churn")


def test_a_feed_that_stopped_ten_days_ago_is_refused_and_a_holiday_is_not(model, sales):
    with pytest.raises(txnflow.TxnflowError, match="10 days before the cutoff"):
        model.score(sales[sales["time"] < "2024-05-10"], target="churn", at="2024-05-20")
    [warning] = warnings_of(model, sales[~sales["time"].between("2024-05-10", "2024-05-20")])
    assert "no event between 2024-05-10 and 2024-05-19" in warning


def test_one_event_dated_days_ahead_moves_nobodys_score(model, sales):
    stray = sales.tail(1).assign(sale=10**7, time=sales["time"].max() + pd.Timedelta(days=5))
    with pytest.warns(txnflow.ScoringWarning, match="The cutoff is before those"):
        scores = model.score(pd.concat([sales, stray]), target="churn")
    assert scores.equals(model.score(sales, target="churn"))


def test_one_entitys_own_events_are_enough(model, sales):
    customer = sales["customer"].mode()[0]
    options = {"target": "churn", "at": "2024-05-20", "entities": {"customer": [customer]}}
    own = model.score(sales[sales["customer"] == customer], **options)["score"].to_pylist()
    assert own == pytest.approx(model.score(sales, **options)["score"].to_pylist())
    with pytest.raises(txnflow.TxnflowError, match=r"days of history.*If these entities are new"):
        model.score(sales[(sales["customer"] == customer) & (sales["time"] > "2024-05-01")], **options)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("product,aisle\n", "side.csv has no rows"),
        ("product,aisle\n1,\n2,\n", 'no values in "aisle"'),
        ("product,aisle\n01,food\n02,food\n", "have no row in"),
    ],
)
def test_a_side_table_that_is_empty_or_matches_nothing_is_refused(run, sales, tmp_path, text, said):
    (tmp_path / "side.csv").write_text(text)
    model = txnflow.load_model(run.folder, overrides=[f"data.joins.0.path={tmp_path / 'side.csv'}"])
    with pytest.raises(txnflow.TxnflowError, match=said):
        model.score(sales, target="churn")


def test_at_a_time_only_the_entities_of_the_last_30_days_are_new(run, folder, sales, tmp_path, capfd):
    options = ["--model", run.folder, "--at", "2024-03-01", "-o", tmp_path / "vectors.parquet"]
    _, summary = ask(capfd, "embed", folder / "sales.parquet", *options)
    first_sales = sales[sales["time"] < "2024-03-01"].groupby("customer")["time"].min()
    assert summary["new_entities"] == pytest.approx((first_sales >= "2024-01-31").mean())
    assert summary["warnings"] == []
