"""Targets with a label for each event, from training to every way of scoring."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from datetime import date
from http.client import HTTPConnection

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, roc_auc_score, top_k_accuracy_score

import txnflow
from support.commands import ask, started
from support.ledger import CATEGORY, DISPUTED, FEE, TEST_START, TRADES, ledger_config, ledger_table
from support.models import train_trial, trained
from support.stages import run_here
from support.training import Onlooker, assert_validation_outputs_are_the_networks, train
from txnflow.errors import ConfigError, DataError, Stopped
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.request import ScoreRequest
from txnflow.inference.server.log import export_log
from txnflow.ops.comparison import compare
from txnflow.ops.scheduled_scoring import ScheduledScoring
from txnflow.ops.tracking.packaging import save_pyfunc
from txnflow.pipeline.runner import ensure_stage
from txnflow.pipeline.study.report import write_results
from txnflow.pipeline.study.state import Study
from txnflow.pipeline.study.summary import summarise
from txnflow.pipeline.study.trials import ensure_trial, evaluation_trials, plan_folds
from txnflow.store.home import Home
from txnflow.store.job import ProgressReporter

pytestmark = pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
TABLE = ledger_table()
TABLE.loc[len(TABLE) - 5 :, "category"] = "<b>new</b>"
LABELS = ["category", "outcome", "fee"]
TARGETS = {"category": CATEGORY, "disputed": DISPUTED, "fee": FEE}
HISTORY = TABLE[TABLE["date"] < "2024-06-08"]
LIVE = TABLE[len(HISTORY) :]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ledger")
    return trained(Home(folder / "home"), ledger_config(folder, table=TABLE))


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    """With fraud, an incumbent, slices and a report, and a backbone that is tuned."""
    folder = tmp_path_factory.mktemp("every-kind")
    settings = ["data.label=fraud", "finetune.backbone_lr_ratio=1", "evaluate.slices=[card]"]
    settings += ["targets.category.incumbent=rule", "targets.fee.incumbent=list_fee"]
    table = TABLE.assign(rule=TABLE["merchant"].str.split().str[0], list_fee=TABLE["amount"] / 8)
    return trained(Home(folder / "home"), ledger_config(folder, *settings, table=table, targets=TARGETS), "report")


def predictions(run, name="category"):
    return pd.read_parquet(run.folder / "targets" / name / "predictions.parquet")


def metrics(run, name="category"):
    return json.loads((run.folder / "metrics.json").read_text())["targets"][name]


def records(table):
    return json.loads(table.to_json(orient="records", date_format="iso"))


def test_the_figures_are_those_of_the_predictions_and_an_unseen_class_is_a_miss(run):
    tested = predictions(run)
    figures = metrics(run)["test"][metrics(run)["shipped"]]
    assert {"id", "label", "prediction", "score", "score_finetuned", "score_gbdt", "score_fused"} <= set(tested)
    assert set(tested["id"]) == set(TABLE["id"][(TABLE["date"] >= TEST_START) & TABLE["category"].notna()])
    is_right = tested["prediction"] == tested["label"]
    is_seen = tested["label"].isin(TRADES)
    scores = np.stack(tested["score"])
    assert figures["accuracy"] == pytest.approx(is_right.mean())
    assert figures["macro_f1"] == pytest.approx(f1_score(tested["label"], tested["prediction"], average="macro"))
    top_3 = top_k_accuracy_score(tested["label"][is_seen], scores[is_seen], k=3, normalize=False)
    assert figures["top_3_accuracy"] == pytest.approx(top_3 / len(tested))
    is_automatic = scores.max(axis=1) >= (metrics(run).get("automatic_from") or np.inf)
    assert figures["automatic_share"] == pytest.approx(is_automatic.mean())


def test_both_models_learn_keywords_and_habits_and_the_control_only_habits(run):
    tested = predictions(run).merge(TABLE, on="id")
    is_habit = tested["merchant"] == "market"
    is_new = tested["merchant"].map(TABLE["merchant"].value_counts()) == 1
    for model in ("finetuned", "gbdt", "usual_label"):
        is_right = np.array(TRADES)[np.stack(tested[f"score_{model}"]).argmax(axis=1)] == tested["label"]
        assert is_right[is_habit].mean() > 0.8
        assert (is_right[is_new].mean() > 0.8) == (model != "usual_label")


def test_the_control_is_the_commonest_class_of_the_pair_or_the_merchant_or_the_card(run):
    tested = predictions(run).merge(TABLE, on="id")[::10]
    known = TABLE[TABLE["category"].isin(TRADES)]
    for event in tested.itertuples():
        earlier = known[known["date"] + pd.Timedelta(days=3) < event.date]
        at_merchant = earlier["merchant"] == event.merchant
        of_card = earlier["card"] == event.card
        counts = next(earlier["category"][rows] for rows in (at_merchant & of_card, at_merchant, of_card) if rows.any())
        assert TRADES[event.score_usual_label.argmax()] in set(counts.mode())


def test_the_command_gives_the_runs_predictions_without_the_new_events_labels(run, tmp_path, capfd):
    day = TABLE[TABLE["date"].between("2024-06-08", "2024-06-10")]
    HISTORY.to_csv(tmp_path / "history.csv", index=False)
    day.drop(columns=LABELS).sample(frac=1, random_state=0).to_csv(tmp_path / "new.csv", index=False)
    arguments = ["--model", run.folder, "--history", tmp_path / "history.csv", "-o", tmp_path / "out.csv"]
    code, summary = ask(capfd, "score", tmp_path / "new.csv", *arguments, "--target", "category")
    scored = pd.read_csv(tmp_path / "out.csv")
    assert (code, summary["rows"], summary["warnings"]) == (0, len(day), [])
    assert list(scored) == ["id", "prediction", "probability"]
    both = predictions(run).merge(scored, on="id")
    assert len(both) == day["category"].count() and both["prediction_x"].equals(both["prediction_y"])
    np.testing.assert_allclose(both["probability_x"], both["probability_y"], rtol=1e-4)


@pytest.mark.parametrize(
    ("history", "message"),
    [
        (HISTORY.drop(columns="category"), "None of the .* earlier events have a label"),
        (HISTORY.assign(category=HISTORY["category"].str.upper()), "classes that the model does not have"),
    ],
)
def test_a_history_without_usable_labels_is_refused(run, tmp_path, history, message):
    with pytest.raises(txnflow.TxnflowError, match=message):
        txnflow.load_model(run.folder).score(LIVE.drop(columns=LABELS), history=history)
    with pytest.raises(txnflow.TxnflowError, match=message):
        txnflow.Scorer(run.folder, history=history, state=tmp_path / "state")


def test_reasons_name_the_predicted_class_and_its_evidence(run):
    scored = (
        txnflow.load_model(run.folder).score(LIVE[:40], history=HISTORY, reasons=3).to_pandas().merge(LIVE, on="id")
    )
    texts = scored["reasons"].map(lambda reasons: " | ".join(reason["text"] for reason in reasons))
    is_habit = scored["merchant"] == "market"
    for text, prediction in zip(texts[is_habit], scored["prediction"][is_habit], strict=True):
        assert f"the share of {prediction} in the known labels of this card" in text
    assert texts[~is_habit].str.contains("merchant is|such values").all()


def test_finetune_hands_evaluate_the_networks_outputs_on_validation(run):
    assert_validation_outputs_are_the_networks(run, "category")


def test_a_stopped_target_resumes_to_identical_bits(run, tmp_path):
    inputs = {"prepare": "prepare", "pretrain": "pretrain", "label": "label.category"}
    inputs = {role: run.outputs()[name] for role, name in inputs.items()}
    with pytest.raises(Stopped):
        train("finetune.category", run.config, inputs, tmp_path, Onlooker(stop_after=17))
    train("finetune.category", run.config, inputs, tmp_path)
    for name in ("model.safetensors", "refit.safetensors"):
        assert (tmp_path / name).read_bytes() == (run.outputs()["finetune.category"] / name).read_bytes()


@pytest.mark.slow
def test_labels_that_are_not_yet_known_change_neither_the_model_nor_a_score(run, tmp_path):
    is_unknown = TABLE["date"] + pd.Timedelta(days=3) >= TEST_START
    changed = TABLE.assign(category=TABLE["category"].mask(is_unknown & TABLE["category"].notna(), "vet"))
    evaluated = run_here(Home(tmp_path / "home"), ledger_config(tmp_path, table=changed), "evaluate")[
        "evaluate.category"
    ]
    for name in ("model.safetensors", "gbdt.txt", "arms.json", "linear.safetensors"):
        original = run.folder / "model" / "targets" / "category" / name
        assert (evaluated.path / "model" / name).read_bytes() == original.read_bytes()
    before = np.stack(predictions(run)["score"])
    after = np.stack(pd.read_parquet(evaluated.path / "predictions.parquet")["score"])
    is_first_day = TABLE["date"][predictions(run)["id"]].to_numpy() == TEST_START
    np.testing.assert_array_equal(before[is_first_day], after[is_first_day])
    assert is_first_day.any() and not np.allclose(before[-1], after[-1])


@pytest.mark.slow
def test_every_kind_is_learnt_beside_fraud_and_reported(every_kind):
    disputed = predictions(every_kind, "disputed")
    assert roc_auc_score(disputed["label"], disputed["score"]) > 0.8
    fee = metrics(every_kind, "fee")
    assert fee["test"][fee["shipped"]]["r2"] > max(0.6, fee["test"]["incumbent"]["r2"])
    assert 0.5 < metrics(every_kind)["test"]["incumbent"]["accuracy"] < 0.7
    assert sum(each["examples"] for each in metrics(every_kind)["slices"]) == len(predictions(every_kind))
    report = (every_kind.folder / "report.html").read_text()
    for words in ("Macro F1", "Top-3 accuracy", "commonest confusions", "at 95% precision", "with no known label"):
        assert words in report
    assert "<b>new" not in report


@pytest.mark.slow
def test_the_server_gives_what_batch_scoring_does_however_the_labels_arrive(every_kind, tmp_path):
    """Day by day, labels come with their events, after them, or before them. The server restarts in between."""
    answers = []

    def report(scorer, day):
        for name, target in TARGETS.items():
            labels = day[["id", target["event_label"]]].dropna().set_axis(["id", "label"], axis=1)
            scorer.label(records(labels), target=name)

    days = [day for _, day in LIVE.groupby("date")]
    for stretch in (days[:6], days[6:]):
        with txnflow.Scorer(every_kind.folder, history=HISTORY, state=tmp_path / "state") as scorer:
            for number, day in enumerate(stretch):
                if number % 3 == 1:
                    report(scorer, day)
                events = records(day.drop(columns=LABELS) if number % 3 else day)
                scorer.score(events, targets=["fee"])
                answers += scorer.score(events, targets=list(TARGETS))["scores"]
                if number % 3 == 2:
                    report(scorer, day)

    model = txnflow.load_model(every_kind.folder)
    for name in TARGETS:
        served = pd.DataFrame([{"id": answer["id"]} | answer["targets"][name] for answer in answers])
        batch = model.score(LIVE, history=HISTORY, target=name).to_pandas()
        pd.testing.assert_frame_equal(served, batch, rtol=1e-4, atol=1e-5)
    export_log(tmp_path / "state", tmp_path / "log.parquet")
    logged = pd.read_parquet(tmp_path / "log.parquet").astype({"id": int}).sort_values("id", ignore_index=True)
    pd.testing.assert_frame_equal(logged[LABELS], TABLE[LABELS], check_dtype=False)


@pytest.mark.slow
def test_the_server_waits_for_a_late_label_and_refuses_what_it_cannot_place(run, tmp_path):
    event = {"card": "c00", "merchant": "the new place", "amount": 5}
    with txnflow.Scorer(run.folder, history=HISTORY, state=tmp_path / "state") as scorer:

        def predict(id, date):
            [answer] = scorer.score(event | {"id": id, "date": date}, targets="category", reasons=2)["scores"]
            return " ".join(reason["text"] for reason in answer["targets"]["category"]["reasons"])

        scorer.score([event | {"id": f"early {number}", "date": "2024-06-08"} for number in range(5)])
        labels = [{"id": f"early {number}", "label": "vet", "known_at": "2024-06-14"} for number in range(5)]
        assert scorer.label([label | {"target": "category"} for label in labels]) == {"accepted": 5, "unknown": 0}
        assert "share of vet" not in predict("before", "2024-06-13")
        assert "share of vet" in predict("after", "2024-06-15")
        with pytest.raises(DataError, match='with "target": "category"'):
            scorer.label({"id": "after", "label": 1})
        with pytest.raises(DataError, match="none of the model's targets"):
            scorer.score(event | {"id": "other", "date": "2024-06-15"}, targets=["colour"])
        with pytest.raises(DataError, match="labels events"):
            scorer.target("category", ["c00"])


@pytest.mark.slow
def test_over_http_events_get_their_targets_and_labels_name_theirs(run, tmp_path):
    HISTORY.to_parquet(tmp_path / "history.parquet")
    options = [
        "--model",
        run.folder,
        "--home",
        tmp_path / "home",
        "--history",
        "history.parquet",
        "--port",
        0,
        "--json",
    ]
    with started(tmp_path, "serve", *options) as command:
        address = command.wait_for_answer()["url"].removeprefix("http://")

        def post(path, body):
            with closing(HTTPConnection(address, timeout=100)) as connection:
                connection.request("POST", path, json.dumps(body))
                return json.loads(connection.getresponse().read())

        event = {"id": "x", "card": "c01", "date": "2024-06-08", "merchant": "florist no 77", "amount": 20}
        [answer] = post("/score", {"events": [event], "targets": ["category"]})["scores"]
        assert answer["targets"] == {
            "category": {"prediction": "florist", "probability": pytest.approx(0.75, abs=0.25)}
        }
        labels = [{"id": "x", "label": "florist"}, {"id": "y", "label": "vet"}]
        assert post("/labels", {"target": "category", "labels": labels}) == {"accepted": 1, "unknown": 1}


@pytest.mark.slow
def test_a_study_tries_fewer_labels_and_no_pretraining(tmp_path):
    config = ledger_config(tmp_path, "study={seeds: 1, label_shares: [0.5], controls: [scratch]}", table=TABLE)
    study = Study.create(Home(tmp_path / "home"), config)
    folds = plan_folds(study, ensure_stage)
    trials = [ensure_trial(study, trial, train_trial) for trial in evaluation_trials(config, folds, {})]
    results = summarise(folds, trials, [], [])
    write_results(study, results)
    [budget] = results.targets["category"].budgets
    assert min(budget.arms[model]["accuracy"].mean for model in ("shipped", "scratch")) > 0.6


@pytest.mark.slow
def test_monitor_measures_mature_labels_and_finds_wrong_ones(run, tmp_path, capfd):
    def monitor(table):
        table.to_parquet(tmp_path / "payments.parquet")
        arguments = ["--model", run.folder, "--since", TEST_START.date(), "--as-of", "2024-06-22"]
        return ask(capfd, "monitor", tmp_path / "payments.parquet", *arguments, "-o", tmp_path / "page.html")

    code, report = monitor(TABLE)
    assert (code, report["findings"], report["total"]["ripe"]) == (0, [], len(predictions(run)))
    assert report["total"]["figure"] == pytest.approx(report["test"]["figure"])
    shuffled = np.random.default_rng(0).choice(TRADES, len(TABLE))
    code, report = monitor(TABLE.assign(category=TABLE["category"].mask(TABLE["date"] >= TEST_START, shuffled)))
    assert code == 3 and any("Accuracy has worsened" in finding for finding in report["findings"])


@pytest.mark.slow
def test_a_challenger_is_compared_with_a_champion_that_has_other_classes(run, tmp_path):
    shutil.copytree(run.home.store, tmp_path / "home" / "store")
    renamed = TABLE.assign(category=TABLE["category"].replace({"bakery": "zoo"}))
    challenger = trained(Home(tmp_path / "home"), ledger_config(tmp_path, table=renamed))
    comparison, _ = compare(challenger, "category", StoredModel(run.folder / "model"), ProgressReporter())
    tested = predictions(challenger)
    champion = txnflow.load_model(run.folder).score(renamed, since=TEST_START).to_pandas().set_index("id")
    assert comparison.standing == "better"
    assert comparison.challenger == pytest.approx((tested["prediction"] == tested["label"]).mean())
    assert comparison.champion == pytest.approx(
        (champion["prediction"][tested["id"]].to_numpy() == tested["label"]).mean()
    )


@pytest.mark.slow
def test_a_schedule_labels_each_event_once_and_needs_a_dated_output(run, tmp_path):
    request = ScoreRequest(run.config.data.path, since="{yesterday}", target="category")
    daily = ScheduledScoring(run.home, run.id, request, f"{tmp_path}/scores/{{yesterday}}.csv")
    summaries = [daily.run(date(2024, 6, day)) for day in (9, 12, 12)]
    scored = pd.concat([pd.read_csv(file) for file in sorted(tmp_path.glob("scores/*.csv"))], ignore_index=True)
    events = LIVE[LIVE["date"] < "2024-06-12"]
    expected = txnflow.load_model(run.folder).score(events, history=HISTORY).to_pandas()
    pd.testing.assert_frame_equal(scored, expected, rtol=1e-4)
    assert summaries[-1].rows == 0
    with pytest.raises(ConfigError, match="has no date"):
        replace(daily, output=f"{tmp_path}/latest.csv").run(date(2024, 6, 9))


@pytest.mark.slow
def test_the_mlflow_model_labels_the_events_from_a_time_on(run, tmp_path):
    import mlflow.pyfunc

    save_pyfunc(run.folder / "model", tmp_path / "model")
    model = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    expected = txnflow.load_model(run.folder).score(LIVE, history=HISTORY).to_pandas()
    for params in ({}, {"target": "category"}):
        pd.testing.assert_frame_equal(model.predict(TABLE, params=params | {"since": "2024-06-08"}), expected)


@pytest.mark.slow
def test_a_listed_label_may_be_a_word_that_otherwise_means_missing(tmp_path):
    table = TABLE.assign(outcome=TABLE["outcome"].replace({"paid": "None"}))
    table.to_csv(tmp_path / "payments.csv", index=False)
    target = {"event_label": "outcome", "label_values": {"positive": ["disputed"], "negative": ["none"]}}
    config = ledger_config(tmp_path, f"data.path={tmp_path}/payments.csv", targets={"disputed": target})
    run = trained(Home(tmp_path / "home"), config)
    tested = predictions(run, "disputed").merge(TABLE, on="id").sort_values("id")
    assert len(tested) == TABLE["outcome"][TABLE["date"] >= TEST_START].count()
    assert list(tested["label"]) == list(tested["outcome"] == "disputed")

    live = table[len(HISTORY) :]
    batch = txnflow.load_model(run.folder).score(config.data.path, since="2024-06-08")["score"].to_numpy()
    np.testing.assert_allclose(batch[live["outcome"].notna()], tested["score"][tested["id"].isin(live["id"])], 1e-4)
    with txnflow.Scorer(run.folder, history=table[: len(HISTORY)], state=tmp_path / "state") as scorer:
        answers = scorer.score(records(live), targets=["disputed"])["scores"]
    np.testing.assert_allclose([answer["targets"]["disputed"]["score"] for answer in answers], batch, 1e-4)
