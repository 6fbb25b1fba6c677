import json
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest

import txnflow
from support.commands import ask
from support.models import shipping, trained
from support.tables import small_config
from txnflow.cli.main import execute
from txnflow.features.prepared import Sequences
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.request import ScoreRequest
from txnflow.inference.scorer import run_model
from txnflow.onboarding.simulator import simulate
from txnflow.store.home import Home
from txnflow.store.job import ProgressReporter

# Late in the test period of 300 days of events, so that most of the history is out of the model's reach.
DAY = datetime(2025, 10, 12)
LISTED = "data.label_file={path: %s, id: transaction_id}"


class World:
    """A table, a model that ships both arms, and the scores that evaluation gave."""

    def __init__(self, folder, *overrides, change=lambda table: table):
        simulate(folder / "payments.parquet", 4000, days=300, customers=25, label_file=folder / "frauds.parquet")
        self.table = change(pd.read_parquet(folder / "payments.parquet"))
        self.table.to_parquet(folder / "payments.parquet")
        self.folder, self.frauds = folder, folder / "frauds.parquet"
        config = small_config(folder, "split.validation=50d", "split.test=40d", *overrides)
        self.run = trained(Home(folder / "home"), config)
        self.model = shipping(self.run, "fused", folder / "model")
        self.evaluated = pd.read_parquet(self.run.folder / "predictions.parquet").set_index("id")
        self.time = self.table["time"].dt.tz_localize(None)

    def split(self, day=DAY):
        return self.table[(self.time >= day) & (self.time < day + timedelta(1))], self.table[self.time < day]

    def expected(self, ids, arm="fused"):
        return pytest.approx(self.evaluated.loc[ids, f"score_{arm}"].to_numpy(), rel=1e-5)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("column"))


@pytest.fixture
def score(world, tmp_path, capfd):
    """`txnflow score --json` on tables; the answer's `scores` is the file that it wrote."""

    def score(data, *options, model=world.model, output="scores.parquet", code=0, **tables):
        arguments = ["score", "--model", str(model), "-o", str(tmp_path / output), "--json", *options]
        for name, table in {"data": data, **tables}.items():
            if isinstance(table, pd.DataFrame):
                table.to_parquet(tmp_path / f"{name}.parquet", index=False)
                table = tmp_path / f"{name}.parquet"
            arguments += [str(table)] if name == "data" else [f"--{name}", str(table)]
        capfd.readouterr()
        assert execute(arguments) == code
        answer = json.loads(capfd.readouterr().out)
        if code:
            return answer["error"]["message"]
        read = pd.read_parquet if output.endswith(".parquet") else pd.read_csv
        return answer | {"scores": read(tmp_path / output)}

    return score


@pytest.mark.parametrize("arm", ["finetuned", "gbdt", "fused"])
def test_a_day_with_its_history_scores_as_in_evaluation_and_in_input_order(world, score, tmp_path, arm):
    today, history = world.split()
    today = today.sample(frac=1, random_state=0).drop(columns="is_fraud")
    answer = score(today, history=history, model=shipping(world.run, arm, tmp_path / "model"))
    assert list(answer["scores"]) == ["id", "score"]
    assert answer["scores"]["id"].tolist() == today["transaction_id"].tolist()
    assert answer["scores"]["id"].dtype == world.evaluated.index.dtype
    assert answer["scores"]["score"].to_numpy() == world.expected(today["transaction_id"], arm)
    assert answer["alerts"] == (answer["scores"]["score"] >= answer["threshold"]).sum()
    assert (answer["rows"], answer["warnings"]) == (len(today), [])


def test_a_run_scores_with_the_arm_that_it_shipped_from_since_on(world, score):
    home = ["--home", str(world.run.home.path)]
    scores = score(world.table, "--since", "2025-09-20", *home, model=world.run.id)["scores"].set_index("id")
    assert scores.index.tolist() == world.table["transaction_id"][world.time >= "2025-09-20"].tolist()
    both = scores.index.intersection(world.evaluated.index)
    assert len(both) > 300
    assert scores["score"][both].to_numpy() == pytest.approx(world.evaluated["score"][both].to_numpy(), rel=1e-5)


def test_rows_in_both_files_count_once_and_later_history_is_not_seen(world, score):
    today, _ = world.split()
    assert score(today, history=world.table)["scores"]["score"].to_numpy() == world.expected(today["transaction_id"])


def test_a_label_file_gives_evaluations_scores_even_for_single_events(tmp_path, score):
    (folder := tmp_path / "listed").mkdir()
    world = World(folder, LISTED % (folder / "frauds.parquet"), "features.context_windows=[1d,5d]")
    today, history = world.split()
    answer = score(today, history=history, labels=world.frauds, model=world.model)
    assert answer["scores"]["score"].to_numpy() == world.expected(today["transaction_id"])
    # One event keeps the least of the past, so it is the test of what is left out.
    model = txnflow.load_model(world.model)
    for event in world.evaluated.sample(12, random_state=0).index:
        one = world.table[world.table["transaction_id"] == event]
        found = model.score(one, history=folder / "payments.parquet", labels=world.frauds)
        assert found["score"].to_numpy() == world.expected([event])

    assert "Pass --labels." in score(today, history=history, model=world.model, code=2)
    unlabelled = score(today, "--force", history=history, model=world.model)
    assert unlabelled["warnings"] == [
        "No earlier event has a label, so the scores know of no earlier fraud. Pass --labels."
    ]
    assert unlabelled["scores"]["score"].to_numpy() != world.expected(today["transaction_id"])


@pytest.mark.parametrize("column", ["id", "transaction_id"])
def test_a_model_of_a_label_column_takes_a_list_of_frauds(world, score, column):
    today, history = (part.drop(columns="is_fraud") for part in world.split())
    frauds = world.table[world.table["is_fraud"] == 1]
    listed = pd.DataFrame({column: frauds["transaction_id"], "known_at": frauds["time"] + timedelta(7)})
    found = score(today, history=history, labels=listed)["scores"]
    assert found["score"].to_numpy() == world.expected(today["transaction_id"])


def test_without_ids_rows_are_numbered_and_equal_rows_pair_off(tmp_path, score):
    def in_whole_days_with_doubles(table):
        table = pd.concat([table, table.iloc[::5]]).sort_index().reset_index(drop=True)
        return table.assign(time=table["time"].dt.floor("D"), transaction_id=table.index)

    (folder := tmp_path / "no-id").mkdir()
    world = World(folder, "data.id=null", "split.label_share=0.8", change=in_whole_days_with_doubles)
    today, history = world.split()
    for past in (history, world.table):
        found = score(today, history=past, model=world.model)["scores"]
        assert found["id"].tolist() == list(range(len(today)))
        assert found["score"].to_numpy() == world.expected(today.index)
    assert "without data.id" in score(today, labels=world.frauds, model=world.model, code=2)


def test_more_history_than_the_model_reaches_adds_no_work(world, tmp_path):
    today, history = world.split()
    today.to_parquet(tmp_path / "today.parquet")
    model, encoded = StoredModel(world.model), []
    for days in (110, 280):
        history[world.time[history.index] >= DAY - timedelta(days)].to_parquet(tmp_path / "history.parquet")
        request = ScoreRequest(str(tmp_path / "today.parquet"), str(tmp_path / "history.parquet"))
        with run_model(model, model.info.config(), request, ProgressReporter()) as results:
            encoded.append(len(Sequences.open(results.folder)))
            assert results.values == world.expected(today["transaction_id"])
            assert results.warnings == []
    assert encoded[0] == encoded[1] < len(history) / 5


def test_new_entities_new_categories_and_missing_values_score_and_are_counted(world, score):
    today, history = world.split()
    familiar = today[today["customer"].isin(history["customer"])].head(10).reset_index(drop=True)
    odd = familiar.astype({"customer": str, "merchant": str}).assign(category=history["category"].mode()[0])
    odd.loc[0, "customer"] = "newcomer"
    odd.loc[1:2, "category"] = "spaceflight"
    odd.loc[3:5, "amount"] = None
    odd.loc[6:9, "merchant"] = None
    answer = score(odd, history=history)
    assert answer["scores"]["score"].between(0, 1, inclusive="neither").all()
    assert (answer["new_entities"], answer["new_categories"]["category"]) == (0.1, 0.2)
    assert (answer["missing"]["amount"], answer["missing"]["merchant"]) == (0.3, 0.4)


@pytest.mark.parametrize("output", ["scores.parquet", "new/folder/scores.csv", "scores.csv.gz"])
@pytest.mark.parametrize("rows", [0, 1])
def test_tiny_files_score(world, score, rows, output):
    found = score(world.table.head(rows), output=output)["scores"]
    assert list(found) == ["id", "score"]
    assert found["id"].tolist() == world.table["transaction_id"].head(rows).tolist()


def test_csv_keeps_every_digit_and_runs_no_formula(world, score):
    ids = ["007", "-a_b", 'x,"y', "=cmd()", "-2+3"]
    today = world.table.head(5).assign(transaction_id=ids)
    exact, answer = score(today)["scores"], score(today, output="scores.csv")
    assert exact["id"].tolist() == ids
    assert answer["scores"]["id"].tolist() == [*ids[:3], "'=cmd()", "'-2+3"]
    assert answer["scores"]["score"].to_numpy() == pytest.approx(exact["score"].to_numpy(), rel=1e-12)
    assert "2 values" in answer["warnings"][0]


def test_a_days_ambiguous_dates_are_read_as_in_training(tmp_path, score):
    (folder := tmp_path / "day-first").mkdir()
    simulate(folder / "payments.parquet", 3000)
    table = pd.read_parquet(folder / "payments.parquet")
    table["time"] = table["time"].dt.floor("s")
    written = table.assign(time=table["time"].dt.strftime("%d/%m/%Y %H:%M:%S"))
    written.to_parquet(folder / "payments.parquet")
    model = trained(Home(folder / "home"), small_config(folder)).folder / "model"
    day = written["time"].str.startswith("03/04/2025")
    found = score(written[day], "--since", "2025-04-03", history=table, model=model)["scores"]
    assert len(found) == day.sum() > 0
    assert found.equals(score(table[day], history=table, model=model)["scores"])


def test_bad_rows_stop_it_unless_they_may_be_skipped(world, score, tmp_path):
    today = world.table.head(4).astype({"amount": str})
    today.loc[2, "amount"] = "lots"
    assert '"lots" in column "amount"' in score(today, code=2)
    answer = score(today, "--set", "data.on_bad_rows=skip")
    assert (answer["skipped"], answer["scores"]["id"].tolist()) == (1, today["transaction_id"].drop(2).tolist())
    assert "lots" in (tmp_path / "scores.parquet.bad_rows.csv").read_text()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ([], 'no column "merchant"'),
        (["--since", "yesterday"], '--since is "yesterday"'),
        (["--since", "5"], "holds dates"),
        (["--history", "nowhere.csv"], "nowhere.csv does not exist"),
        (["--history", "a.csv", "--history", "b.csv"], "given 2 times"),
        (["--set", "data.label_delay=0"], "can only be told how to read"),
        (["--model", "nothing"], 'There is no model "nothing"'),
        (["-o", "scores.xlsx"], "End it in .parquet or .csv"),
    ],
)
def test_a_refusal_leaves_the_earlier_output_alone(world, score, tmp_path, options, said):
    (tmp_path / "scores.parquet").write_text("yesterday's")
    assert said in score(world.table.head(3).drop(columns="merchant"), *options, code=2)
    assert (tmp_path / "scores.parquet").read_text() == "yesterday's"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.parquet", "scores.parquet"]


@pytest.mark.parametrize("command", ["score", "embed"])
def test_a_day_without_its_history_writes_nothing_unless_forced(world, tmp_path, capfd, command):
    world.split()[0].to_parquet(tmp_path / "today.parquet")
    output = tmp_path / "out.csv"
    arguments = [command, tmp_path / "today.parquet", "--model", world.model, "-o", output]
    code, answer = ask(capfd, *arguments)
    assert (code, output.exists()) == (2, False)
    assert all(words in answer["error"]["message"] for words in ("There is no history", "--history", "--force"))
    code, answer = ask(capfd, *arguments, "--force")
    assert (code, output.exists()) == (0, True)
    assert "There is no history" in answer["warnings"][0]


def test_a_message_names_an_argument_as_its_caller_spells_it(world, score):
    assert score(world.table.head(3), "--top", "0", code=2).startswith("--top is 0")
    with pytest.raises(txnflow.TxnflowError, match=r"^`top=` is 0"):
        txnflow.load_model(world.model).score(world.table.head(3), top=0)


def test_a_failed_export_is_not_taken_for_a_quiet_day(score, tmp_path):
    (tmp_path / "today.csv").touch()
    assert "Export it again" in score(tmp_path / "today.csv", code=2)


def test_the_input_is_never_overwritten(world, score):
    assert "would be lost" in score(world.table.head(3), output="data.parquet", code=2)


def test_ids_that_start_again_in_each_file_are_called_out(world, score):
    today, history = world.split()
    today = today.assign(transaction_id=history["transaction_id"].head(len(today)).to_numpy())
    assert "belong to another entity" in score(today, history=history)["warnings"][0]
    assert score(today, "--set", "data.id=null", history=history)["warnings"] == []


def test_python_scores_paths_frames_and_arrow_tables_alike(world):
    import pyarrow as pa

    today, history = world.split()
    model = txnflow.load_model(world.run.id, home=world.run.home.path)
    messy = today.assign(note=[{"a": 1}, 2.5, *["x"] * (len(today) - 2)]).set_index("transaction_id")
    for data in (messy, pa.table(today), today.to_dict("list")):
        for past in (history, world.folder / "payments.parquet"):
            found = model.score(data, history=past)
            assert found["score"].to_numpy() == world.expected(today["transaction_id"], model.shipped)
    with pytest.raises(txnflow.TxnflowError, match="no history"):
        model.score(today)
    with pytest.warns(txnflow.ScoringWarning, match="no history"):
        assert len(model.score(today, force=True)) == len(today)
    with pytest.raises(txnflow.TxnflowError, match='no column "amount"'):
        model.score(today.drop(columns="amount"))


def test_a_vector_depends_only_on_the_entitys_own_past(world, tmp_path):
    today, history = world.split()
    model = txnflow.load_model(world.model)
    everything = model.embed(world.table).to_pandas().set_index("id")["embedding"]
    found = model.embed(today.drop(columns=["merchant", "is_fraud"]), history=history).to_pandas()
    assert np.stack(found["embedding"]).shape == (len(today), 16)
    np.testing.assert_allclose(np.stack(found["embedding"]), np.stack(everything[found["id"]]), atol=1e-5)

    output = tmp_path / "entities.csv"
    data = str(world.folder / "payments.parquet")
    assert execute(["embed", data, "--model", str(world.model), "-o", str(output), "--per", "entity"]) == 0
    written, last = pd.read_csv(output), world.table.groupby("customer").tail(1)
    assert written["id"].tolist() == last["transaction_id"].tolist()
    assert written["entity"].tolist() == last["customer"].tolist()
    np.testing.assert_allclose(written.filter(like="embedding_"), np.stack(everything[written["id"]]), atol=1e-5)
