import json
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from support.cases import slow_after
from support.stages import run_here
from support.tables import small_config
from txnflow.evaluation.candidates import CandidateModels
from txnflow.evaluation.results import Details, Metrics
from txnflow.onboarding.simulator import simulate
from txnflow.prediction.anchors import EventInputs
from txnflow.prediction.calibration import probability
from txnflow.store.home import Home

TEST_START, TEST_END = datetime(2025, 4, 1), datetime(2025, 4, 20)
FIXED = (
    "split.validation_start=2025-03-01",
    "split.test_start=2025-04-01",
    "split.test_end=2025-04-20",
    "pretrain.steps=0",
    "evaluate.resamples=50",
    "evaluate.gbdt.max_trees=60",
)
ARMS = ("finetuned", "gbdt", "fused", "raw")


class Evaluated:
    def __init__(self, folder, home, change=lambda table: table, overrides=(), until="evaluate"):
        simulate(folder / "payments.parquet", 3000, turnover=0.4)
        self.table = change(pd.read_parquet(folder / "payments.parquet"))
        self.table.to_parquet(folder / "payments.parquet")
        self.stages = run_here(home, small_config(folder, *FIXED, *overrides), until)
        self.path = self.stages["evaluate"].path
        self.metrics = Metrics.read(self.path / "metrics.json")
        self.details = Details.read(self.path / "details.json")
        self.predictions = pd.read_parquet(self.path / "predictions.parquet")

    def joined(self):
        return self.predictions.merge(self.table, left_on="id", right_on="transaction_id")

    def report(self):
        return (self.stages["report"].path / "report.html").read_text()


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("home"))
    return lambda *args, **options: Evaluated(tmp_path_factory.mktemp("data"), home, *args, **options)


@pytest.fixture(scope="module")
def plain(evaluate):
    return evaluate()


def in_test(table):
    return (table.time >= TEST_START) & (table.time < TEST_END)


def test_predictions_and_metrics_keep_the_contract(plain):
    found, events = json.loads((plain.path / "metrics.json").read_text()), plain.joined()
    assert list(plain.predictions) == ["id", "label", "score", *(f"score_{arm}" for arm in ARMS)]
    assert plain.predictions.id.dtype == np.int64
    assert sorted(events.id) == list(plain.table.transaction_id[in_test(plain.table)])
    assert (events.label == events.is_fraud).all()
    assert events.score.equals(events[f"score_{found['shipped']}"])
    assert found["shipped"] in ARMS[:3] and set(found["validation"]) == set(ARMS)
    for arm in ARMS:
        figures, score = found["test"][arm], events[f"score_{arm}"]
        assert figures["average_precision"] == pytest.approx(average_precision_score(events.label, score))
        assert figures["roc_auc"] == pytest.approx(roc_auc_score(events.label, score))
    assert found["test"]["gbdt"]["average_precision"] > 5 * events.label.mean()


def test_lightgbm_is_no_worse_on_validation_than_on_the_raw_columns_and_then_learns_from_validation_too(
    plain, evaluate
):
    judged = plain.metrics.validation
    assert judged["gbdt"]["log_loss"] <= judged["raw"]["log_loss"] and plain.details.gbdt_choice
    once = evaluate(overrides=["evaluate.gbdt.refit=false"])
    assert once.metrics.validation == judged
    assert not once.predictions.score_gbdt.equals(plain.predictions.score_gbdt)
    assert once.predictions.score_finetuned.equals(plain.predictions.score_finetuned)


def test_saved_arms_give_the_predicted_scores(plain):
    prepared = plain.stages["prepare"].path
    arms = CandidateModels.load(plain.path / "model")
    ids = pd.read_parquet(prepared / "events.parquet").id.astype(int)
    rows = np.flatnonzero(ids.isin(plain.predictions.id))
    logits = {"gbdt": arms.gbdt.logits(EventInputs.open(prepared).features(rows))}
    scores = {"gbdt": probability(arms.choices.blends["gbdt"].total(logits))}
    assert np.array_equal(scores["gbdt"], plain.predictions.set_index("id").score_gbdt[ids[rows]])
    assert (arms.shipped, arms.threshold) == (plain.metrics.shipped, plain.metrics.threshold)


def test_slices_and_cases_describe_the_right_events(plain):
    events, table = plain.joined(), plain.table
    training = table[table.time < datetime(2025, 3, 1)]
    earlier = table.groupby("customer").cumcount()[events.id].to_numpy()
    expected = {
        "Entity not seen in training": events[~events.customer.isin(training.customer)],
        "Fewer than 10 earlier events": events[earlier < 10],
        "New merchant, not seen in training": events[~events.merchant.isin(training.merchant)],
    }
    slices = {each.name: each for each in plain.details.slices}
    for name, own in expected.items():
        assert (slices[name].events, slices[name].frauds) == (len(own), own.label.sum())
        assert slices[name].alerts == (own.score >= plain.metrics.threshold).sum()
        assert len(own) > 0
    assert sum(each.events for name, each in slices.items() if name.startswith("Amount")) == len(events)
    assert sum(day.frauds for day in plain.details.by_day.values()) == events.label.sum()

    top, missed = events.loc[events.score.idxmax()], events.query("label == 1 and score < @plain.metrics.threshold")
    first = plain.details.highest[0]
    assert (first.id, first.entity, first.counterparties) == (str(top.id), top.customer, [top.merchant])
    assert [case.amount for case in plain.details.missed] == list(missed.amount.nlargest(10))


def test_test_labels_choose_nothing(plain, evaluate):
    flipped = evaluate(lambda table: table.assign(is_fraud=table.is_fraud ^ in_test(table).astype("int8")))
    for name in "model/arms.json", "model/gbdt.txt", "validation.parquet":
        assert (flipped.path / name).read_bytes() == (plain.path / name).read_bytes()
    assert flipped.details.reliance == plain.details.reliance
    assert flipped.metrics.test != plain.metrics.test


def test_known_compromised_entities_are_left_out_of_the_metrics_only(plain, evaluate):
    strict = evaluate(overrides=["evaluate.exclude_compromised=14d"])
    events, frauds = strict.joined(), strict.table.query("is_fraud == 1 and time >= '2025-03-18'")
    first_fraud = frauds.groupby("customer").time.min().dt.normalize().reindex(events.customer).to_numpy()
    kept = events[~(first_fraud <= events.time.dt.normalize() - pd.Timedelta(days=8))]
    assert strict.predictions.equals(plain.predictions)
    assert strict.metrics.counts["excluded"].events == len(events) - len(kept) > 0
    assert strict.metrics.test["fused"]["average_precision"] == pytest.approx(
        average_precision_score(kept.label, kept.score_fused)
    )


def test_an_entity_is_not_left_out_before_its_fraud_is_reported(plain, evaluate, tmp_path):
    frauds = plain.table.query("is_fraud == 1")
    reports = frauds.assign(known_at=frauds.time + pd.to_timedelta(np.where(frauds.transaction_id % 2, 1, 20), "D"))
    reports[["transaction_id", "known_at"]].to_parquet(tmp_path / "reports.parquet")
    label_file = f"data.label_file={{path: {tmp_path / 'reports.parquet'}, id: transaction_id}}"
    late = evaluate(overrides=["evaluate.exclude_compromised=14d", label_file, "data.as_of=2026-01-01"])
    events, recent = late.joined(), reports.query("time >= '2025-03-18'").groupby("customer")

    def blocked(since):
        return (since.reindex(events.customer).to_numpy() < events.time.dt.normalize()).sum()

    assert late.metrics.counts["excluded"].events == blocked(recent.known_at.min())
    assert blocked(recent.known_at.min()) != blocked(recent.time.min() + pd.Timedelta(days=7))


def test_field_that_gives_the_label_away_is_named(plain, evaluate):
    leaky = evaluate(
        lambda table: table.assign(status=np.where(table.is_fraud, "disputed", "settled")),
        ["data.categorical=[category,status]", "data.trusted_inputs=[status]"],
    )
    assert 'leak: the field "status" alone' in leaky.metrics.warnings[0]
    assert max(leaky.details.reliance.fields.items(), key=lambda item: item[1])[0] == "status"
    large = evaluate(lambda table: table.assign(amount=np.where(table.is_fraud, 1e6, table.amount)))
    assert large.metrics.warnings[0].startswith('The amount "amount" alone')
    assert not any("leak" in warning for warning in plain.metrics.warnings)
    assert any("rest on only" in warning for warning in plain.metrics.warnings)


@pytest.mark.parametrize(
    ("change", "rows", "lacking"),
    slow_after(
        1,
        [
            (lambda table: table.assign(is_fraud=table.is_fraud.mask(in_test(table), 0)), True, "frauds"),
            (lambda table: table.assign(is_fraud=table.is_fraud.astype("Int8").mask(in_test(table))), True, "labelled"),
            (lambda table: table[~in_test(table)], False, "labelled"),
        ],
    ),
)
def test_test_period_with_nothing_to_measure_gives_nulls_and_says_so(evaluate, change, rows, lacking):
    empty = evaluate(change, until="report")
    assert (len(empty.predictions) > 0) == rows
    for figures in empty.metrics.test.values():
        assert figures["average_precision"] is figures["roc_auc"] is None
    assert f"has no {lacking}" in empty.report() and "could not be measured" in empty.report()


def test_one_entity_with_text_ids_and_no_amount_gets_figures_but_no_interval(evaluate):
    alone = evaluate(
        lambda table: table.assign(customer="only", transaction_id="0" + table.transaction_id.astype(str)),
        ["data.amount=null", "data.counterparties=[]", "evaluate.gbdt.max_rows=400"],
        until="report",
    )
    assert alone.predictions.id.str.startswith("0").all()
    assert alone.metrics.test["gbdt"]["average_precision"] > 0
    assert alone.metrics.intervals["gbdt"]["average_precision"] is None
    assert "too few frauds to say" in alone.report()
    assert "Money caught" not in alone.report()


def test_time_that_is_a_day_number_is_shown_as_one(evaluate):
    numbered = evaluate(
        lambda table: table.assign(time=(table.time - datetime(1970, 1, 1)).dt.days),
        ["data.time_format=day"],
        until="report",
    )
    assert numbered.details.days == (TEST_END - TEST_START).days == len(numbered.details.by_day)
    assert f">{(TEST_START - datetime(1970, 1, 1)).days}<" in numbered.report()
    assert "2025-04" not in numbered.report()
