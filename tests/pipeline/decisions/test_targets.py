"""Slices and an incumbent for targets, with their columns in the table or in a label file."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from support.models import trained
from support.shop import CHURN, LOAN, SEGMENT, SPEND, shop_config, shop_tables
from txnflow.errors import ConfigError
from txnflow.store.home import Home

BRIEF = ("pretrain.steps=0", "finetune.steps=2", "evaluate.gbdt.max_trees=5")
TARGETS = {
    "spend": SPEND | {"incumbent": "forecast"},
    "loan": LOAN | {"incumbent": "bureau", "slices": ["branch"]},
    "segment": SEGMENT | {"incumbent": "guess"},
}


@pytest.fixture(scope="module")
def tables():
    random = np.random.default_rng(1)
    tables = shop_tables()
    sales, loans, people = (tables[name] for name in ("sales.parquet", "loans.csv", "people.csv"))
    sales["forecast"] = random.lognormal(3, 1, len(sales))
    sales["channel"] = random.choice(["app", "store"], len(sales))
    loans["bureau"] = (loans["size"] * 100 + random.normal(0, 200, len(loans))).round()
    loans["branch"] = random.choice(["north", "south"], len(loans))
    people["guess"] = np.where(random.random(len(people)) < 0.5, people["segment"], None)
    return tables


@pytest.fixture(scope="module")
def run(tables, tmp_path_factory):
    folder = tmp_path_factory.mktemp("decided")
    config = shop_config(folder, *BRIEF, "evaluate.slices=[channel]", tables=tables, targets=TARGETS)
    return trained(Home(folder / "home"), config, "report")


def results(run, name):
    figures = json.loads((run.folder / "metrics.json").read_text())["targets"][name]
    return figures, pd.read_parquet(run.folder / "targets" / name / "predictions.parquet")


def test_columns_of_the_table_are_taken_from_the_last_event_before_the_cutoff(run, tables):
    figures, test = results(run, "spend")
    test["time"] = test["cutoff"].dt.tz_localize(None).astype(tables["sales.parquet"]["time"].dtype)
    sales = tables["sales.parquet"].rename(columns={"customer": "entity"})
    test = pd.merge_asof(test, sales, on="time", by="entity", allow_exact_matches=False)
    assert test["score_incumbent"].equals(test["forecast"])
    assert figures["test"]["incumbent"]["mae"] == pytest.approx((test["forecast"] - test["label"]).abs().mean())
    errors = (test["score_gbdt"] - test["label"]).abs().groupby("channel: " + test["channel"]).mean()
    assert {group["name"]: group["figures"]["gbdt"] for group in figures["slices"]} == pytest.approx(dict(errors))


def test_a_label_files_columns_are_those_of_each_examples_own_row(run, tables):
    figures, test = results(run, "loan")
    loans = tables["loans.csv"]
    loans = loans[loans["granted"].between("2024-04-22", "2024-05-20", inclusive="left")]
    assert sorted(zip(test["entity"], test["score_incumbent"], strict=True)) == sorted(
        zip(loans["customer"], loans["bureau"], strict=True)
    )
    incumbent = figures["test"]["incumbent"]
    assert incumbent["roc_auc"] == pytest.approx(metrics.roc_auc_score(loans["bad"] == "yes", loans["bureau"]))
    assert incumbent["log_loss"] is None
    assert figures["overlap"]["alerts"] == (test["score"] >= figures["threshold"]).sum()
    positives = {group["name"]: group["positives"] for group in figures["slices"]}
    assert positives["branch: north"] == ((loans["branch"] == "north") & (loans["bad"] == "yes")).sum()


def test_an_incumbent_that_names_classes_misses_where_it_names_none(run, tables):
    figures, test = results(run, "segment")
    guesses = tables["people.csv"].set_index("customer")["guess"][test["entity"]]
    incumbent = figures["test"]["incumbent"]
    assert incumbent["accuracy"] == pytest.approx(guesses.notna().mean())
    assert [incumbent[name] for name in ("log_loss", "top_3_accuracy", "automatic_share")] == [None] * 3
    assert any("count as misses" in warning for warning in figures["warnings"])


def test_without_slices_and_incumbents_nothing_is_trained_or_evaluated_again(run):
    plain = {"spend": SPEND, "loan": LOAN, "segment": SEGMENT}
    again = trained(run.home, shop_config(run.home.path.parent, *BRIEF, targets=plain), "evaluate")
    keys = {name: folder.name for name, folder in again.outputs().items() if not name.startswith("ingest")}
    assert "evaluate.loan" in keys and not any(name.startswith("decide") for name in keys)
    assert keys == {name: run.outputs()[name].name for name in keys}


@pytest.mark.parametrize(
    ("targets", "setting", "message"),
    [
        ({"churn": CHURN, "spend": SPEND}, "evaluate.incumbent=forecast", "targets.NAME.incumbent"),
        ({"churn": CHURN}, "targets.churn.incumbent=amount", "never an input"),
        ({"loan": LOAN}, "evaluate.incumbent=size", "never an input"),
        ({"loan": LOAN}, "targets.loan.incumbent=bad", "is the label"),
    ],
)
def test_an_incumbent_that_cannot_be_measured_is_refused(tmp_path, tables, targets, setting, message):
    with pytest.raises(ConfigError, match=message):
        shop_config(tmp_path, setting, tables=tables, targets=targets)
