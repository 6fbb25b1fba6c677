"""Targets through the stages, the store, the report, scoring, promotion, MLflow and studies."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import txnflow
from support.commands import ask, read
from support.models import train_trial, trained
from support.shop import CHURN, SEGMENT, SHOP, SPEND, shop_config, shop_tables
from support.stages import own_signal_handlers, run_here
from support.tables import small_config
from support.training import Onlooker, train
from txnflow.errors import Stopped
from txnflow.ops.promotion import decide
from txnflow.ops.tracking.packaging import save_pyfunc
from txnflow.ops.tracking.registry import Registry
from txnflow.pipeline.runner import ensure_stage
from txnflow.pipeline.study.report import write_results
from txnflow.pipeline.study.state import Study
from txnflow.pipeline.study.summary import summarise
from txnflow.pipeline.study.trials import ensure_trial, evaluation_trials, plan_folds
from txnflow.prediction.calibration import Blend
from txnflow.prediction.outputs.regression import Regression
from txnflow.store.home import Home

AT = "2024-05-06"
ARMS = ("finetuned", "gbdt", "fused")


def predictions(run, name, at=None):
    found = pd.read_parquet(run.folder / "targets" / name / "predictions.parquet")
    return found[found["cutoff"] == pd.Timestamp(at, tz="UTC")] if at else found


def test_the_figures_are_those_of_the_predictions(run):
    found = json.loads((run.folder / "metrics.json").read_text())["targets"]
    churn, spend, segment = (predictions(run, name) for name in ("churn", "spend", "segment"))
    assert list(churn)[:7] == ["entity", "cutoff", "label", "score", *(f"score_{arm}" for arm in ARMS)]
    assert set(found["spend"]["test"]) == {*ARMS, "recency", "frequency", "last_period", "constant", "zero"}
    assert (found["segment"]["kind"], found["segment"]["classes"]) == ("multiclass", ["cook", "maker", "parent"])
    for arm, figures in found["churn"]["test"].items():
        both = churn["label"], churn[f"score_{arm}"]
        expected = metrics.roc_auc_score(*both), metrics.average_precision_score(*both), metrics.log_loss(*both)
        assert (figures["roc_auc"], figures["average_precision"], figures["log_loss"]) == pytest.approx(expected)
    for arm, figures in found["spend"]["test"].items():
        both = spend["label"], spend[f"score_{arm}"]
        expected = metrics.mean_absolute_error(*both), metrics.root_mean_squared_error(*both), metrics.r2_score(*both)
        assert tuple(figures.values()) == pytest.approx(expected)
    for arm, figures in found["segment"]["test"].items():
        chances = np.stack(segment[f"score_{arm}"])
        right = np.array(found["segment"]["classes"])[chances.argmax(axis=1)] == segment["label"]
        assert figures["accuracy"] == pytest.approx(right.mean())
        assert figures["log_loss"] == pytest.approx(metrics.log_loss(segment["label"], chances))
    totals = found["spend"]["totals"]["test"]
    assert (totals["actual"], totals["predicted"]["gbdt"]) == pytest.approx(spend[["label", "score_gbdt"]].sum())
    assert spend.filter(like="score").min().min() >= 0
    for name, own in found.items():
        assert set(own["validation"]) == set(own["test"])
        assert np.array_equal(*(np.stack(predictions(run, name)[c]) for c in ("score", f"score_{own['shipped']}")))


@pytest.mark.slow
def test_models_shows_each_targets_figure_and_period_even_where_the_run_is_not(run, tracked_home, capfd):
    Registry(tracked_home, None, "shop").register(run.folder / "model", None)
    (version,) = ask(capfd, "models", "shop", "--home", tracked_home.path)[1]["models"]
    churn = json.loads((run.folder / "metrics.json").read_text())["targets"]["churn"]
    assert version["targets"]["churn"] == {"roc_auc": churn["test"][churn["shipped"]]["roc_auc"]}
    periods = version["target_test_periods"]
    cutoffs = predictions(run, "churn")["cutoff"]
    assert (
        pd.Timestamp(periods["churn"]["start"])
        == cutoffs.min()
        <= cutoffs.max()
        < pd.Timestamp(periods["churn"]["end"])
    )
    assert periods["segment"] is None
    text = read(capfd, "models", "shop", "--home", tracked_home.path)[1]
    assert f"{cutoffs.min():%Y-%m-%d} to " in next(line for line in text.splitlines() if "churn: ROC AUC" in line)


def test_each_kind_is_learnt(run):
    found = {
        name: own["test"] for name, own in json.loads((run.folder / "metrics.json").read_text())["targets"].items()
    }
    for arm in ARMS:
        assert found["churn"][arm]["roc_auc"] > 0.6
        assert found["spend"][arm]["mae"] < found["spend"]["constant"]["mae"]
        assert found["segment"][arm]["log_loss"] < found["segment"]["constant"]["log_loss"]
    assert found["loan"]["gbdt"]["roc_auc"] > 0.85  # only the label file's own column tells


def test_the_report_speaks_of_targets_and_not_of_fraud(run):
    page = (run.folder / "report.html").read_text()
    for words in (
        "whether an entity has no event in the next 14 days",
        "Lift by decile",
        "Residuals",
        "Predicted total on the test",
        "always predicting 0",
        "parent",
    ):
        assert words in page
    assert "fraud" not in page.lower()
    assert page.index("Can I use the churn model?") < page.index('id="task-1"')


def test_adding_or_changing_a_target_computes_only_its_own_stages(run, folder):
    config = shop_config(folder, "targets.visits={aggregate: count, horizon: 7d}", "targets.loan=null")
    computed = [name for name, found in run_here(run.home, config, "evaluate").items() if found.status == "computed"]
    assert computed == ["ingest", "label.visits", "finetune.visits", "baseline.visits", "evaluate.visits"]


def test_a_stopped_target_resumes_to_identical_bits(run, tmp_path):
    inputs = {"prepare": "prepare", "pretrain": "pretrain", "label": "label.spend"}
    inputs = {role: run.outputs()[name] for role, name in inputs.items()}
    with pytest.raises(Stopped):
        train("finetune.spend", run.config, inputs, tmp_path, Onlooker(stop_after=7))
    train("finetune.spend", run.config, inputs, tmp_path)
    whole = run.outputs()["finetune.spend"]
    assert (tmp_path / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["churn", "spend"])
def test_scoring_at_a_cutoff_gives_the_runs_predictions(run, folder, tmp_path, capfd, name):
    sales = pd.read_parquet(folder / "sales.parquet")
    sales[sales["time"] < "2024-04-10"].to_csv(tmp_path / "history.csv", index=False)
    sales[sales["time"] >= "2024-04-01"].sample(frac=1, random_state=0).to_csv(tmp_path / "new.csv", index=False)
    arguments = ["--model", run.folder, "--history", tmp_path / "history.csv", "-o", tmp_path / "out.csv"]
    code, said = ask(capfd, "score", tmp_path / "new.csv", *arguments, "--target", name, "--at", AT)
    expected = predictions(run, name, AT)
    found = pd.read_csv(tmp_path / "out.csv")
    assert (code, said["rows"], said["warnings"], list(found)) == (0, len(expected), [], ["entity", "score"])
    assert found["entity"].tolist() == expected["entity"].tolist()
    np.testing.assert_allclose(found["score"], expected["score"], rtol=1e-5)


@pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
def test_in_python_a_label_files_targets_are_scored_as_in_the_run(run, folder):
    model, sales = txnflow.load_model(run.folder), folder / "sales.parquet"
    assert model.shipped is None and model.targets["segment"].classes == ["cook", "maker", "parent"]
    expected = predictions(run, "segment")
    found = model.score(sales, target="segment").to_pandas().set_index("entity")["score"]
    known = expected[expected["entity"].isin(found.index)]
    np.testing.assert_allclose(np.stack(found[known["entity"]]), np.stack(known["score"]), atol=1e-5)

    loans = pd.read_csv(folder / "loans.csv").query("'2024-04-22' <= granted < '2024-05-20'").drop(columns="bad")
    found = model.score(sales, target="loan", entities=loans).to_pandas()
    assert found["entity"].tolist() == loans["customer"].tolist()
    np.testing.assert_allclose(sorted(found["score"]), sorted(predictions(run, "loan")["score"]), atol=1e-5)
    with pytest.raises(txnflow.TxnflowError, match='"size" of its label file'):
        model.score(sales, target="loan")


@pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
def test_the_network_copes_with_no_event_one_and_thousands(run, tmp_path):
    shutil.copytree(run.folder / "model", tmp_path / "model")
    model = txnflow.load_model(tmp_path / "model")
    model._stored.targets["churn"].candidates.choices.shipped = "finetuned"
    times = pd.Timestamp(AT) - pd.to_timedelta(np.arange(1, 5002), "min")
    sales = pd.DataFrame(
        {"sale": range(5001), "customer": ["one"] + ["many"] * 5000, "time": times, "product": 1, "amount": 9}
    )

    def scores(sales, at):
        return model.score(sales, target="churn", at=at, entities={"customer": ["new", "one", "many"]}, force=True)[
            "score"
        ].to_numpy()

    found = scores(sales, AT)
    assert ((found > 0) & (found < 1)).all() and len(set(found)) == 3
    assert scores(sales[:0], AT) == pytest.approx([found[0]] * 3)
    assert scores(sales, "2024-05-20")[1] != pytest.approx(found[1])


@pytest.mark.parametrize(
    ("options", "code", "said"),
    [
        ([], 2, "Name one of its targets: --target churn|loan|segment|spend"),
        (["--target", "chrun"], 2, 'no target "chrun". Did you mean'),
        (["--target", "churn", "--since", AT], 2, "--at TIME"),
        (["--target", "churn", "--at", "2024-06-20"], 2, "21 days before the cutoff, so every entity looks idle"),
        (["--target", "churn", "--at", "2020-01-01"], 2, "There is no event in the"),
        (["--target", "churn", "--at", "2020-01-01", "--force"], 0, "No entity was asked about"),
        (["--target", "churn", "--at", "2024-01-03"], 0, "Wrote"),
    ],
)
def test_score_says_what_is_wrong(run, folder, tmp_path, capfd, options, code, said):
    found = read(capfd, "score", folder / "sales.parquet", "--model", run.folder, "-o", tmp_path / "out.csv", *options)
    assert found[0] == code and said in found[1], found[1]


@pytest.mark.filterwarnings("error::txnflow.ScoringWarning")
def test_a_history_as_long_as_in_the_test_is_enough_and_a_longer_one_counts(run, folder):
    model = txnflow.load_model(run.folder)
    sales = pd.read_parquet(folder / "sales.parquet")
    as_tested = sales[sales["time"] >= "2024-01-15"]  # AT is 14 days after the first test cutoff
    scores = model.score(as_tested, target="spend", at=AT)["score"]
    assert scores != model.score(sales, target="spend", at=AT)["score"]
    with pytest.raises(txnflow.TxnflowError, match="was tested with 112 days"):
        model.score(sales[sales["time"] >= "2024-03-01"], target="spend", at=AT)


@pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
def test_embedding_at_a_time_sees_only_earlier_events(run, folder):
    model, sales = txnflow.load_model(run.folder), pd.read_parquet(folder / "sales.parquet")
    earlier = sales[sales["time"] < AT]
    assert model.embed(sales, at=AT) == model.embed(earlier, at=AT)
    assert model.embed(sales, at=AT)["id"] == model.embed(earlier, per="entity")["id"]


@pytest.mark.slow
def test_one_stage_of_a_target_runs_by_itself_without_the_source(run, folder, tmp_path, capfd):
    shop_config(tmp_path, tables={"none.csv": pd.DataFrame()})
    arguments = ["stage", "finetune", tmp_path / "config.yaml", "--home", run.home.path]
    assert "Name one: --target churn|spend|loan|segment" in read(capfd, *arguments)[1]
    given = [word for name in ("prepare", "label.spend") for word in ("--prepared", run.outputs()[name])]
    with own_signal_handlers():
        code, said = ask(capfd, *arguments, "--target", "spend", *given)
    assert (code, said["path"]) == (0, str(run.outputs()["finetune.spend"]))


@pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
def test_the_mlflow_model_takes_a_target_and_a_time(run, folder, tmp_path):
    import mlflow.pyfunc

    save_pyfunc(run.folder / "model", tmp_path / "model")
    model = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    params = {"target": "spend", "at": AT, "since": AT}  # one set of params may serve fraud and targets
    found = model.predict(pd.read_parquet(folder / "sales.parquet"), params=params)
    np.testing.assert_allclose(found["score"], predictions(run, "spend", AT)["score"], rtol=1e-5)

    last_weeks = pd.read_parquet(folder / "sales.parquet").query("time >= '2024-04-15'")
    with pytest.raises(txnflow.TxnflowError, match=r"(?s)only 21 days of history.*in the same table"):
        model.predict(last_weeks, params={"target": "spend", "at": AT})
    assert len(model.predict(last_weeks, params={"target": "spend", "at": AT, "force": True})) > 100


@pytest.mark.slow
def test_a_challenger_must_gain_on_a_target_and_lose_or_drop_none(run, folder, monkeypatch, capfd):
    def judged(*overrides, **targets):
        config = shop_config(folder, "promotion.enabled=true", *overrides, targets=targets)
        decision = decide(trained(run.home, config))
        return decision.promoted, {name: found.standing for name, found in decision.targets.items()}, decision

    # Even one tree does well beside the probe and the controls, so the weak model is made to predict twice too much.
    weak = ("evaluate.gbdt.max_trees=1",)
    with monkeypatch.context() as patch:
        patch.setattr(Regression, "calibration", lambda *_: (2.0, 0.0))
        weak_run = trained(run.home, shop_config(folder, *weak, targets={"spend": SPEND}))
    assert ask(capfd, "promote", weak_run.id, "--home", run.home.path)[0] == 0
    promoted, standings, decision = judged(spend=SPEND)
    assert (promoted, standings) == (True, {"spend": "better"})
    spend = predictions(run, "spend")
    assert decision.targets["spend"].challenger == pytest.approx((spend["label"] - spend["score"]).abs().mean())
    assert judged(*weak, spend=SPEND, churn=CHURN)[:2] == (False, {"spend": "worse", "churn": "new"})
    assert judged(churn=CHURN)[:2] == (False, {"churn": "new", "spend": "dropped"})
    assert judged(spend=SPEND, segment=SEGMENT)[:2] == (True, {"spend": "level", "segment": "new"})
    promoted, standings, decision = judged(**SHOP["targets"])
    assert promoted and decision.targets["segment"].gain == pytest.approx(0, abs=1e-5)


@pytest.mark.slow
def test_a_first_model_that_a_control_beats_is_not_promoted(tmp_path):
    tables = shop_tables()
    sales = tables["sales.parquet"]
    sales.loc[sales["time"] >= SHOP["split"]["test_start"], "amount"] = 0.0
    config = shop_config(tmp_path, "promotion.enabled=true", tables=tables, targets={"spend": SPEND})
    run = trained(Home(tmp_path / "home"), config, "report")
    assert "The spend model is worse than a simple rule" in (run.folder / "report.html").read_text()
    decision = decide(run)
    assert (decision.promoted, decision.qualifies, decision.better_controls["spend"][0]) == (False, False, "zero")
    assert f"txnflow promote {run.id}" in decision.reason


def test_a_study_measures_each_target_by_its_own_metric(run, folder):
    design = ("study.seeds=1", "study.label_shares=1", "study.controls=scratch")
    study = Study.create(run.home, shop_config(folder, *design, targets={"spend": SPEND, "churn": CHURN}))

    folds = plan_folds(study, ensure_stage)
    results = summarise(
        folds, [ensure_trial(study, t, train_trial) for t in evaluation_trials(study.config, folds, {})], [], []
    )
    write_results(study, results)
    [budget] = results.targets["spend"].budgets
    errors = {arm: own["mae"].mean for arm, own in budget.arms.items()}
    assert budget.gain("finetuned", "scratch").value == pytest.approx(errors["scratch"] - errors["finetuned"])
    assert "Label budgets for churn" in (study.folder / "report.html").read_text()


@pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
def test_fraud_and_a_target_share_their_preparation_and_one_model(tmp_path, trained_once):
    home = Home(tmp_path / "home")
    alone = trained_once(home, small_config(tmp_path))
    both = trained(
        home, small_config(tmp_path, "targets.spend={aggregate: sum, column: amount, horizon: 7d}"), "report"
    )
    for stage in ("prepare", "pretrain", "finetune", "evaluate"):
        assert alone.outputs()[stage] == both.outputs()[stage]
    figures = json.loads((both.folder / "metrics.json").read_text())
    assert list(figures.pop("targets")) == ["spend"] and figures == json.loads(
        (alone.folder / "metrics.json").read_text()
    )
    model, table = txnflow.load_model(both.folder), tmp_path / "payments.parquet"
    assert model.score(table) == txnflow.load_model(alone.folder).score(table)
    assert model.score(table, target="spend").column_names == ["entity", "score"]
    assert all(words in (both.folder / "report.html").read_text() for words in ("Permutation importance", "Residuals"))


@pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
@pytest.mark.parametrize(
    ("name", "cause"), [("churn", "timing|volume|days|event|visit"), ("segment", "aisle"), ("loan", "size")]
)
def test_a_targets_reasons_name_what_its_labels_were_made_from(run, folder, name, cause):
    entities = pd.read_csv(folder / "loans.csv").drop(columns="bad") if name == "loan" else None
    found = txnflow.load_model(run.folder).score(folder / "sales.parquet", target=name, entities=entities, reasons=2)
    found = found.to_pandas() if name == "segment" else found.to_pandas().query("alert")
    texts = found["reasons"].map(lambda reasons: " ".join(each["text"] for each in reasons))
    assert len(texts) > 10 and texts.str.contains(cause).mean() > 0.8


@pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
def test_a_control_in_the_blend_scores_as_in_the_run_and_gives_reasons(run, folder):
    model = txnflow.load_model(run.folder)
    choices = model._stored.targets["churn"].candidates.choices
    choices.blends[choices.shipped] = Blend(weights={"gbdt": 0, "frequency": 1})
    choices.thresholds[choices.shipped] = 0  # only alerts get reasons
    found = model.score(folder / "sales.parquet", target="churn", at=AT, reasons=1).to_pandas()
    np.testing.assert_allclose(found["score"], predictions(run, "churn", AT)["score_frequency"])
    assert "active days in all" in found.nlargest(1, "score")["reasons"].item()[0]["text"]


def test_a_target_gives_a_ranked_queue(run, folder):
    model, sales = txnflow.load_model(run.folder), folder / "sales.parquet"
    queue = model.score(sales, target="spend", top=3, reasons=1).to_pandas()
    assert list(queue) == ["rank", "entity", "score", "reasons"]
    assert queue["score"].tolist() == model.score(sales, target="spend").to_pandas()["score"].nlargest(3).tolist()
    with pytest.raises(txnflow.TxnflowError, match="`alerts=` needs a binary"):
        model.score(sales, target="spend", alerts=True)


@pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
def test_a_targets_queue_takes_columns_from_the_entities_or_else_from_the_last_event(run, folder):
    sales = pd.read_parquet(folder / "sales.parquet")
    sales["till"] = sales["note"] = "till " + sales["sale"].astype(str)
    is_recent = sales["time"] >= "2024-05-01"
    customers = [*sales["customer"].unique()[:40], "newcomer"]
    entities = {"customer": customers, "note": [f"call {customer}" for customer in customers]}
    queue = txnflow.load_model(run.folder).score(
        sales[is_recent], history=sales[~is_recent], target="churn", at=AT, entities=entities, columns=["till", "note"]
    )
    assert queue.column_names == ["rank", "entity", "till", "note", "score", "alert"]
    last_sales = sales[sales["time"] < AT].groupby("customer").tail(1).set_index("customer")
    assert 0 < (last_sales["time"][customers[:-1]] >= "2024-05-01").sum() < 40
    for row in queue.to_pylist():
        assert (row["till"], row["note"]) == (last_sales["till"].get(row["entity"]), f"call {row['entity']}")


@pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
def test_classes_take_columns_but_no_ranking(run, folder):
    model = txnflow.load_model(run.folder)
    sales = folder / "sales.parquet"
    assert model.score(sales, target="segment", columns="aisle").column_names == ["entity", "aisle", "score"]
    with pytest.raises(txnflow.TxnflowError, match="Leave out `top=`"):
        model.score(sales, target="segment", top=3)


def test_a_targets_alerts_follow_another_threshold(run, folder, tmp_path, capfd):
    scores = np.sort(predictions(run, "churn", AT)["score"])
    threshold = f"evaluate.threshold={(scores[-5] + scores[-6]) / 2}"
    options = ["--target", "churn", "--at", AT, "--alerts", "--set", threshold, "-o", tmp_path / "queue.csv"]
    _, summary = ask(capfd, "score", folder / "sales.parquet", "--model", run.folder, *options)
    assert summary["alerts"] == len(pd.read_csv(tmp_path / "queue.csv")) == 5
