"""From a score to a decision: policies, the incumbent, slices, reasons, queues and monitoring."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

import txnflow
from support.commands import ask, read
from support.models import shipping
from support.registry import register_model
from support.tables import small_config
from txnflow.errors import ConfigError
from txnflow.evaluation.report.wording import pace
from txnflow.features.periods import show_time
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.explainers import explainer_for

pytestmark = pytest.mark.slow  # reasons need a table that is large enough to learn from
SINCE = "2025-04-03"
POLICY = ("evaluate.costs={review: 5, miss: 25}", "evaluate.incumbent=vendor", "evaluate.slices=[channel, age]")


@pytest.fixture(scope="module")
def decided(train_bank, plain):
    return train_bank(*POLICY, until="report")


def metrics(run):
    return json.loads((run.folder / "metrics.json").read_text())


def events_of(run, table):
    return pd.read_parquet(run.folder / "predictions.parquet").merge(table, left_on="id", right_on="transaction_id")


def test_a_policy_trains_and_evaluates_nothing_again(plain, decided, train_bank, table):
    fixed, budget = train_bank("evaluate.threshold=0.05"), train_bank("evaluate.alert_rate=0.01")
    for run in (decided, fixed, budget):
        # Ingest runs again if the incumbent or a slice needs another column.
        assert {(name, folder) for name, folder in plain.outputs().items() if name != "ingest"} < run.outputs().items()
        assert events_of(run, table)["score"].equals(events_of(plain, table)["score"])
    assert txnflow.load_model(fixed.folder).threshold == metrics(fixed)["threshold"] == 0.05
    found = metrics(fixed)["test"][metrics(fixed)["shipped"]]
    assert found["alert_rate"] == pytest.approx((events_of(fixed, table)["score"] >= 0.05).mean())
    validation = pd.read_parquet(plain.outputs()["evaluate"] / "validation.parquet")["score"]
    assert 0.008 < (validation >= metrics(budget)["threshold"]).mean() <= 0.01


def test_alerts_go_by_money_in_the_report_and_in_scoring(decided, table):
    events, found = events_of(decided, table), metrics(decided)
    alert = events["score"] * (events["amount"] + 25) > 5
    cost = 5 * alert.sum() + (events["amount"] + 25)[~alert & (events["label"] == 1)].sum()
    assert found["test"][found["shipped"]]["cost"] == pytest.approx(cost)
    scored = txnflow.load_model(decided.folder).score(table, reasons=0).to_pandas().set_index("id")
    assert scored["alert"][events["id"]].tolist() == alert.tolist()
    told = txnflow.load_model(decided.folder, overrides=["evaluate.threshold=0.5"]).score(table, reasons=0).to_pandas()
    assert told["alert"].equals(told["score"] >= 0.5)
    page = (decided.folder / "report.html").read_text()
    assert "Cost against threshold" in page and "alerts by money" in page and "our alert budget" not in page


def test_the_incumbent_is_measured_with_as_many_alerts_and_never_ships(decided, table):
    events, found = events_of(decided, table), metrics(decided)
    assert np.array_equal(events["score_incumbent"][events["vendor"].notna()], events["vendor"].dropna())
    expected = average_precision_score(events["label"], events["vendor"].fillna(-1e9))
    assert found["test"]["incumbent"]["average_precision"] == pytest.approx(expected)
    assert found["differences"][found["shipped"]]["incumbent"]["average_precision"]["low"] is not None
    ours = events["score"] * (events["amount"] + 25) > 5
    theirs, fraud = events["vendor"].rank(ascending=False) <= ours.sum(), events["label"] == 1
    assert found["overlap"]["only_incumbent"] == (fraud & theirs & ~ours).sum() > 0
    assert found["overlap"]["only_shipped"] == (fraud & ours & ~theirs).sum() > 0
    assert "count as its safest" in found["warnings"][-1]


def test_slices_are_by_the_users_own_columns(decided, table):
    events, slices = events_of(decided, table), {each["name"]: each for each in metrics(decided)["slices"]}
    online = events[events["channel"] == "online"]
    assert slices["channel: online"]["alerts"] == (online["score"] * (online["amount"] + 25) > 5).sum()
    bands = [each for name, each in slices.items() if name.startswith("age: ")]
    assert len(bands) == 5 and sum(each["events"] for each in bands) == len(events)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["evaluate.incumbent=Amount"], "never an input"),
        (["evaluate.costs.review=5", "data.amount=null"], "set evaluate.costs.miss"),
        (["evaluate.threshold=0.5", "data.label=null"], "is for fraud"),
    ],
)
def test_a_policy_that_cannot_work_is_refused(tmp_path, overrides, said):
    with pytest.raises(ConfigError, match=said):
        small_config(tmp_path, *overrides)


def test_a_fresh_model_has_the_same_test_figures_and_says_whose_they_are(plain, train_bank, table):
    fresh = train_bank("evaluate.fresh=true", "data.attributes.numeric=age", "evaluate.gbdt.search=false")
    stale = train_bank("data.attributes.numeric=age", "evaluate.gbdt.search=false")
    assert metrics(fresh)["test"] == metrics(stale)["test"]
    new, old = (StoredModel(run.folder / "model") for run in (fresh, stale))
    assert new.fraud().candidates.gbdt.text != old.fraud().candidates.gbdt.text
    assert new.info.fitted_until == new.info.periods.test_end > old.info.fitted_until
    card = (new.folder / "card.md").read_text()
    assert "of the model from before" in card and 'include "age"' in card
    assert "protected" not in (plain.folder / "model" / "card.md").read_text()


@pytest.mark.parametrize("arm", ["gbdt", "finetuned", "fused"])
def test_the_planted_cause_is_among_the_top_three_reasons(plain, table, tmp_path, arm):
    model = txnflow.load_model(shipping(plain, arm, tmp_path / "model"))
    found = model.score(table, since=SINCE, reasons=3).to_pandas().merge(table, left_on="id", right_on="transaction_id")
    assert found["alert"].equals(found["reasons"].map(len) > 0)
    assert all(np.diff([each["contribution"] for each in own]).max(initial=0) <= 0 for own in found["reasons"])
    caught = found[found["alert"] & (found["is_fraud"] == 1)]

    def is_right(event):
        near = table[
            (table["merchant"] == event.merchant) & ((table["time"] - event.time).abs() < pd.Timedelta(days=7))
        ]
        texts = [each["text"] for each in event.reasons]
        if near["is_fraud"].mean() > 0.4:  # a compromised merchant; else a thief's burst
            return any("fraud" in text and "at this merchant" in text for text in texts)
        return any("this customer" in text or text.startswith(("amount is", "country is")) for text in texts)

    assert len(caught) > 20 and np.mean(list(map(is_right, caught.itertuples()))) >= 0.8


@pytest.mark.parametrize("arm", ["gbdt", "finetuned"])
def test_taking_away_the_top_reason_moves_the_score_more_than_a_random_one(plain, tmp_path, arm):
    model, prepared = StoredModel(shipping(plain, arm, tmp_path / "model")), plain.outputs()["prepare"]
    rows = np.flatnonzero(
        pd.read_parquet(prepared / "events.parquet")["id"]
        .astype(int)
        .isin(pd.read_parquet(plain.folder / "predictions.parquet").nlargest(40, f"score_{arm}")["id"])
    )
    explaining = explainer_for(model, model.fraud(), plain.config, prepared).ablation(rows)
    examples = np.arange(len(rows))
    whole = explaining.output(explaining.table, examples)
    expected = pd.read_parquet(plain.folder / "predictions.parquet")[f"score_{arm}"].nlargest(40)
    assert sorted(1 / (1 + np.exp(-whole))) == pytest.approx(sorted(expected), abs=1e-4)
    state_width = len(explaining.typical) - len(explaining.features)
    groups = np.array([each.group for each in explaining.features] + ["previous event: "] * state_width)
    top = [own[0]["text"] for own in replace(explaining, describe=lambda _, group, __: group).reasons(1)]

    def drop(names):
        return whole - explaining.output(
            np.where(groups == np.c_[names], explaining.typical, explaining.table), examples
        )

    assert (drop(top) > drop(np.random.default_rng(0).choice(np.unique(groups), 40))).mean() > 0.8


def test_every_feature_has_a_name_and_a_meaning_and_a_count_in_a_reason_is_true(plain, table):
    model = txnflow.load_model(plain.folder)
    features = model.features(table, since=SINCE)
    assert "Column_" not in (plain.folder / "model" / "gbdt.txt").read_text()
    listed = json.loads((plain.folder / "model" / "features.json").read_text())["features"]
    assert [each["name"] for each in listed] == features.column_names[1:]
    assert (
        features.schema.field("merchant: known frauds in 7d").metadata[b"meaning"]
        == b"known frauds at this merchant in 7 days"
    )
    assert len({each["meaning"] for each in listed}) == len(listed)
    checked = 0
    for event in model.score(table, since=SINCE, reasons=3, alerts=True).to_pandas().itertuples():
        for found in filter(
            None, (re.match(r"(\d+) known frauds? at this merchant in (\d+) day", r["text"]) for r in event.reasons)
        ):
            mine = table[table["merchant"] == table["merchant"][event.transaction_id]]
            age = (event.time - mine["time"]) / pd.Timedelta(days=1) - 7
            assert int(found[1]) == mine["is_fraud"][(age > 0) & (age <= int(found[2]))].sum()
            checked += 1
    assert checked


def test_a_queue_is_ranked_and_has_the_users_own_names_and_types(plain, bank, table, tmp_path, capfd):
    score = ["score", bank / "payments.parquet", "--model", plain.folder, "--since", SINCE]
    assert ask(capfd, *score, "-o", tmp_path / "all.parquet")[0] == 0
    scores = pd.read_parquet(tmp_path / "all.parquet")
    assert list(scores) == ["id", "score"]
    _, said = ask(capfd, *score, "--alerts", "--columns", "age,vendor", "-o", tmp_path / "q.parquet")
    queue, own = (
        pd.read_parquet(tmp_path / "q.parquet"),
        ["transaction_id", "customer", "time", "amount", "age", "vendor"],
    )
    assert list(queue) == ["rank", *own, "score", "alert", "model"] and set(queue["model"]) == {plain.id}
    assert queue["score"].tolist() == scores["score"].nlargest(said["alerts"]).tolist()
    expected = table.loc[queue["transaction_id"], own].reset_index(drop=True)
    pd.testing.assert_frame_equal(queue[own].astype({"time": expected["time"].dtype}), expected)

    options = ["--top", "5", "--by-entity", "--reasons", "2", "--columns", '"=note, long"']
    assert "Wrote 5 of" in read(capfd, *score, *options, "-o", tmp_path / "q.csv")[1]
    queue, best = (
        pd.read_csv(tmp_path / "q.csv"),
        scores.groupby(table["customer"][scores["id"]].to_numpy())["score"].max(),
    )
    assert queue["customer"].tolist() == best.nlargest(5).index.tolist()
    assert set(queue["'=note, long"]) == {"'=1+1"} and queue["reasons"].str.contains("; ").all()
    code, said = read(capfd, *score, "--columns", "vendr", "-o", tmp_path / "q.csv")
    assert code == 2 and "--columns" in said and "vendor" in said
    assert "Wrote 0 scores" in read(capfd, *score[:-1], "2030-01-01", *options, "-o", tmp_path / "q.csv")[1]


def test_a_text_file_gives_a_queue_with_its_ids_as_they_were_and_its_amounts_as_numbers(plain, table, tmp_path):
    spelt = table.assign(
        transaction_id=table["transaction_id"].map("{:07d}".format), amount=table["amount"].map("${:,.2f}".format)
    )
    spelt.to_csv(tmp_path / "t.csv", index=False)
    [top] = txnflow.load_model(plain.folder).score(tmp_path / "t.csv", since=SINCE, top=1).to_pylist()
    assert top["transaction_id"].startswith("00") and top["amount"] == table["amount"][int(top["transaction_id"])]


FAULTS = {
    "": lambda week: week,
    "too few events on 2025-04-08": lambda week: week[week["time"].dt.day != 8],
    "Recall has fallen": lambda week: week.assign(is_fraud=week["is_fraud"] | (week.index % 5 == 0)),
    '"channel" has drifted': lambda week: week.assign(channel=week["channel"].replace("contactless", "chip")),
    "The alert rate is": lambda week: week[week.groupby("merchant")["is_fraud"].transform("mean") < 0.05].query(
        "is_fraud == 0"
    ),
    "no events": lambda week: week[:0],
}


@pytest.mark.parametrize("finding", FAULTS)
def test_monitoring_is_quiet_on_ordinary_weeks_and_names_what_went_wrong(plain, table, tmp_path, capfd, finding):
    later = table["time"].between(SINCE, "2025-04-22")
    FAULTS[finding](table[later]).to_parquet(tmp_path / "now.parquet")
    table[table["time"] < SINCE].to_parquet(tmp_path / "history.parquet")
    options = ["--model", plain.folder, "--history", tmp_path / "history.parquet", "-o", tmp_path / "page.html"]
    code, said = ask(capfd, "monitor", tmp_path / "now.parquet", *options, "--as-of", "2025-04-25")
    assert (code, said["healthy"]) == (3 if finding else 0, not finding) and finding in " ".join(said["findings"]), (
        said["findings"]
    )
    assert ("Nothing looks wrong" in (tmp_path / "page.html").read_text()) == (not finding)
    if not finding:
        assert said["total"]["frauds"] == table[later & (table["time"] <= "2025-04-18")]["is_fraud"].sum()
        assert said["days"]["2025-04-20"]["recall"] is None


def test_models_lists_versions_and_inspect_takes_an_alias(plain, decided, capfd):
    home = ["--home", plain.home.path]
    versions = [register_model(run).number for run in (plain, decided)]
    assert ask(capfd, "promote", plain.id, *home)[0] == 0
    newer, older = ask(capfd, "models", *home)[1]["models"]
    assert [(each["version"], each["aliases"]) for each in (older, newer)] == list(
        zip(versions, (["champion"], []), strict=True)
    )
    assert older["test"] == metrics(plain)["test"][older["shipped"]]
    periods = StoredModel(plain.folder / "model").info.periods
    assert older["test_period"] == {
        "start": show_time(periods.test_start, None),
        "end": show_time(periods.test_end, None),
    }
    assert ask(capfd, "inspect", "small@champion", *home)[1]["key"] == older["key"] != newer["key"]
    assert ask(capfd, "models", "smal", *home)[0] == 2


def test_few_alerts_are_counted_and_not_rounded_to_none_a_day():
    assert [pace(5, 120.2), pace(30, 12), pace(1200, 12)] == [
        "5 alerts in 120 days",
        "2.5 alerts a day",
        "100 alerts a day",
    ]
