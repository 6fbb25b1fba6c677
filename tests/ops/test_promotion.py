import json
import shutil
import socket

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import txnflow
from support.models import trained
from support.registry import champion_of, register_model
from support.stages import run_here
from support.tables import small_config
from txnflow.cli.main import execute
from txnflow.errors import TransientError
from txnflow.evaluation.dataset import ScoredExamples
from txnflow.onboarding.simulator import simulate
from txnflow.ops.comparison import judge
from txnflow.ops.promotion import Decision, decide
from txnflow.ops.tracking.client import home_uri, mlflow_folder, open_client
from txnflow.ops.tracking.registry import Registry
from txnflow.prediction.outputs import Binary
from txnflow.store.home import Home

ON = "promotion.enabled=true"
EARLIER = "data.as_of=2025-04-15"
BLIND = ("data.amount=null", "data.categorical=[]", "data.counterparties=[]", "pretrain.steps=0", "finetune.steps=1")
ODD = "<b>|*country*"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, mlflow_template):
    """In the last month, a third of the events have lost their country."""
    folder = tmp_path_factory.mktemp("promotion")
    shutil.copytree(mlflow_template, mlflow_folder(Home(folder / "home")))
    simulate(folder / "payments.parquet", 6000, fraud_rate=0.07, label_file=folder / "frauds.parquet")
    table = pd.read_parquet(folder / "payments.parquet")
    table.loc[(table["time"] >= "2025-04-01") & (table.index % 3 == 0), "country"] = None
    table.rename(columns={"country": ODD}).to_parquet(folder / "payments.parquet")
    return folder


@pytest.fixture
def train(folder, request):
    """The tests share a home, and so its stages and MLflow. Each has a name of its own there."""

    def train(*overrides, until="evaluate"):
        own = (f"name={request.node.name[:60]}", f'data.categorical=[category, channel, "{ODD}"]')
        return trained(Home(folder / "home"), small_config(folder, *own, *overrides), until)

    return train


@pytest.fixture
def promote(folder, capfd):
    def promote(*arguments, code=0):
        capfd.readouterr()
        assert execute(["promote", *map(str, arguments), "--home", str(folder / "home"), "--json"]) == code
        answer = json.loads(capfd.readouterr().out)
        return answer["error"]["message"] if code else answer

    return promote


def champion(run):
    found = champion_of(run)
    return found and found.run


def test_the_first_model_is_champion_and_a_bad_challenger_is_turned_down_with_evidence(train, folder):
    first = train(ON, EARLIER)
    assert decide(first).promoted
    assert champion_of(first).prepare_key == first.record().stages["prepare"].key

    bad = train(ON, *BLIND, until="report")
    decision = decide(bad)
    assert (decision.promoted, champion(bad)) == (False, first.id)
    assert decision == Decision.read(bad.folder / "promotion.json") == decide(bad)

    test = pd.read_parquet(bad.folder / "predictions.parquet")
    theirs = txnflow.load_model(first.folder).score(folder / "payments.parquet").to_pandas().set_index("id")["score"]
    found = decision.comparison
    assert (found.events, found.frauds) == (len(test), test["label"].sum())
    assert found.challenger == pytest.approx(average_precision_score(test["label"], test["score"]))
    assert found.champion == pytest.approx(average_precision_score(test["label"], theirs[test["id"]]))
    assert found.at_least < found.difference < 0

    drift = {found.field: found for found in decision.drift}
    assert (drift[ODD].level, drift[ODD].values, drift["amount"].level) == ("large", "missing", "small")
    report = (bad.folder / "report.html").read_text()
    assert report.count("stays the champion") == 1
    assert "&lt;b&gt;|*country*" in report and ODD not in report
    assert r"| \<b\>\|\*country\* | large |" in decision.markdown()

    client = open_client(bad.home)
    version = client.get_model_version(decision.challenger.name, "2")
    assert version.tags["txnflow.promotion.reason"] == decision.reason
    assert client.get_run(version.run_id).data.metrics["promotion/difference"] == found.difference
    assert "promotion.json" in [file.path for file in client.list_artifacts(version.run_id)]


def test_a_better_challenger_gets_the_alias_only_if_enabled_and_by_the_margin(train):
    assert not decide(train(EARLIER, *BLIND)).promoted
    weak = train(ON, EARLIER, *BLIND)
    assert champion(weak) is None
    decide(weak)
    holder = champion(weak)

    off = decide(train())
    assert (off.qualifies, off.promoted, champion(weak)) == (True, False, holder)
    assert "Promotion is off" in off.reason
    assert not decide(train(ON, f"promotion.margin={off.comparison.at_least + 0.01}")).qualifies
    assert "too few" in decide(train(ON, "promotion.min_frauds=5000")).reason
    assert champion(weak) == holder
    assert decide(train(ON)).promoted
    assert champion_of(weak).number == 2
    assert "very model" in decide(train(ON)).reason


def test_events_that_the_champion_was_fitted_on_are_left_out(train):
    newer, older = train(ON), train(ON, EARLIER)
    decide(newer)
    found, fitted_until = decide(older).comparison, json.loads((newer.folder / "model/model.json").read_text())
    times = pd.read_parquet(newer.config.data.path).set_index("transaction_id")["time"].dt.tz_localize(None)
    tested = times[pd.read_parquet(older.folder / "predictions.parquet")["id"]]
    unseen = tested >= pd.Timestamp(fitted_until["periods"]["validation_end"], unit="us")
    assert 0 < found.events == unseen.sum() < len(tested)


def test_with_no_event_that_is_new_to_both_the_champion_stays(train):
    decide(train(ON))
    decision = decide(train(ON, "data.as_of=2025-03-25"))
    assert not decision.promoted and "cannot be compared" in decision.reason


def test_frauds_reported_early_do_not_stand_for_days_that_have_not_matured(train, folder):
    listed = f"data.label_file={{path: {folder / 'frauds.parquet'}, id: transaction_id}}"
    decide(train(ON, EARLIER))
    found = decide(train(ON, listed, "split.test_end=2025-05-01")).comparison
    assert found.end.startswith("2025-04-23")


def test_a_champion_that_cannot_read_the_new_table_stays_and_says_why(train, folder, tmp_path):
    decide(train(ON, EARLIER))
    pd.read_parquet(folder / "payments.parquet").drop(columns="merchant").to_parquet(tmp_path / "new.parquet")
    decision = decide(train(ON, *BLIND, f"data.path={tmp_path / 'new.parquet'}"))
    assert not decision.promoted and 'no column "merchant"' in decision.warnings[0]


def test_a_kill_after_the_alias_has_moved_loses_no_evidence(train, monkeypatch):
    decide(train(ON, EARLIER, *BLIND))
    run, move = train(ON), Registry.move

    def move_and_die(*arguments, **options):
        move(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Registry, "move", move_and_die)
        decide(run)
    decision = decide(run)
    assert decision.promoted and decision.champion.number == 1 and decision.comparison.at_least > 0


def test_an_alias_that_someone_moves_during_the_comparison_is_not_overwritten(train, promote):
    decide(train(ON, EARLIER, *BLIND))
    by_hand, run = train(EARLIER), train(ON)
    pending = [by_hand.id]
    with pytest.raises(TransientError, match="was moved"):
        decide(run, lambda live: pending and promote(pending.pop()))
    assert champion(run) == by_hand.id


def test_the_bound_decides_and_a_loss_is_called_a_loss(folder):
    random = np.random.default_rng(0)
    label = (random.random(2000) < 0.1).astype(np.int8)
    strong, weak = (strength * label + random.normal(size=2000) for strength in (2, 1))

    def compared(challenger, champion, *settings):
        numbers = np.arange(2000)
        test = ScoredExamples(numbers, label, label >= 0, numbers // 5, numbers)
        test.scores.update(challenger=challenger, champion=champion)
        return judge(small_config(folder, *settings), Binary("average_precision"), test)

    better = compared(strong, weak)
    assert better.standing == "better" and "a gain of" in better.reason
    assert compared(strong, weak, f"promotion.margin={(better.at_least + better.gain) / 2}").standing == "level"
    worse = compared(weak, strong)
    assert worse.standing == "worse" and f"a loss of {better.gain:.3f}" in worse.reason and "gain" not in worse.reason


def test_fraud_is_promoted_by_the_metric_that_is_chosen(train):
    decide(train(ON, EARLIER, *BLIND))
    run = train(ON, "evaluate.metric=roc_auc")
    test = pd.read_parquet(run.folder / "predictions.parquet")
    comparison = decide(run).comparison
    assert comparison.metric == json.loads((run.folder / "metrics.json").read_text())["metric"] == "roc_auc"
    assert comparison.challenger == pytest.approx(roc_auc_score(test["label"], test["score"]))


def test_aliases_are_set_and_rolled_back_by_hand(train, promote):
    runs = [train(EARLIER, *BLIND), train(EARLIER), train()]
    name = runs[0].config.name
    assert [promote(run.id)["version"] for run in (*runs, runs[2])] == [1, 2, 3, 3]
    assert promote(f"{name}@v1", "--alias", "shadow")["run"] == runs[0].id
    assert [promote(name, "--rollback")["version"] for _ in range(2)] == [2, 1]
    assert "nothing to roll back" in promote(name, "--rollback", code=2)
    assert promote(f"{name}@latest") == {
        "name": name,
        "alias": "champion",
        "version": 3,
        "run": runs[2].id,
        "previous_version": 1,
    }
    open_client(runs[0].home).set_registered_model_alias(name, "champion", "2")  # as MLflow's UI does
    assert promote(name, "--rollback")["version"] == 3
    assert "Its aliases are champion, shadow" in promote(f"{name}@best", code=2)
    assert 'has no "v9"' in promote(f"{name}@v9", code=2)
    assert 'has no model "other"' in promote("other@champion", code=2)
    assert "cannot be an alias" in promote(runs[0].id, "--alias", "v2", code=2)
    assert "--name" in promote(runs[0].folder / "model", code=2)
    assert promote(runs[0].folder / "model", "--name", "it's a/b")["name"] == "it's a-b"
    assert promote("it's a/b@champion", "--alias", "live")["version"] == 1


def test_a_run_that_only_pretrained_can_be_pinned_by_alias_but_is_never_the_champion(train, promote):
    monthly = train(until="pretrain")
    assert "cannot be the champion" in promote(monthly.id, code=2)
    name = promote(monthly.id, "--alias", "backbone")["name"]
    nightly = train(f"pretrain.from={name}@backbone", "pretrain.steps=999", until="finetune")
    pinned, original = (run.stage_folder("pretrain") / "model.safetensors" for run in (nightly, monthly))
    assert pinned.read_bytes() == original.read_bytes()


def test_another_machine_scores_with_an_alias_and_pins_it(train, promote, folder, tmp_path, monkeypatch):
    run, data = train(EARLIER), folder / "payments.parquet"
    promote(run.id)
    expected, reference = txnflow.load_model(run.folder).score(data), f"{run.config.name}@champion"
    shutil.rmtree(run.folder)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", home_uri(run.home))
    assert txnflow.load_model(reference, home=tmp_path / "home").score(data) == expected
    config = small_config(folder, f"pretrain.from={reference}", f'data.categorical=[category, channel, "{ODD}"]')
    assert run_here(Home(tmp_path / "home"), config, "pretrain")["pretrain"].status == "reused"


@pytest.mark.parametrize("listed", [False, True])
def test_mlflow_loads_a_registered_model_and_gets_evaluations_scores(train, folder, monkeypatch, listed):
    import mlflow.pyfunc

    labels = f"data.label_file={{path: {folder / 'frauds.parquet'}, id: transaction_id}}"
    run = train(labels, "split.test_end=2025-05-01") if listed else train()
    version = register_model(run)
    assert register_model(run) == version
    monkeypatch.setenv("MLFLOW_TRACKING_URI", home_uri(run.home))
    model = mlflow.pyfunc.load_model(f"models:/{version.name}/{version.number}")
    assert model.metadata.get_output_schema().input_names() == ["id", "score"]

    table = pd.read_parquet(run.config.data.path)
    if listed:
        table = table.drop(columns="is_fraud").merge(pd.read_parquet(folder / "frauds.parquet"), how="left")
    found = model.predict(table, params={"since": "2025-04-01"}).set_index("id")["score"]
    assert len(found) == (table["time"] >= "2025-04-01").sum()
    test = pd.read_parquet(run.folder / "predictions.parquet")
    assert found[test["id"]].to_numpy() == pytest.approx(test["score"].to_numpy(), rel=1e-5)
    assert not [path for path in (run.home.path / "mlflow").rglob("*") if "pkl" in path.name]


def test_an_mlflow_that_is_down_is_a_fault_to_retry_and_its_password_stays_hidden(train, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = train(f"tracking.uri=http://me:hunter2@127.0.0.1:{closed.getsockname()[1]}", "name=down")
        with pytest.raises(TransientError, match="Check that it is up") as raised:
            decide(run)
    assert "hunter2" not in str(raised.value)
