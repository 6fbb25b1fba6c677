"""A stored model scores as it did. Add a folder for a new format; never change what an old one recorded."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

import txnflow
from released.comparison import assert_unchanged, recorded_cases, recorded_outputs
from released.surface import command_output, model_output, run_command, server_output
from support.released import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")


def assert_scores_match_the_test_predictions(scores, run_folder):
    predictions = pq.read_table(run_folder / "predictions.parquet").to_pydict()
    score_by_id = dict(zip(scores["id"], scores["score"], strict=True))
    assert len(predictions["id"]) > 100
    assert [score_by_id[event] for event in predictions["id"]] == pytest.approx(predictions["score"], abs=1e-5)


@pytest.mark.parametrize(
    ("format_folder", "line"), recorded_cases("commands", ("score", "embed", "monitor", "log"), slow=FORMATS[:-1])
)
def test_a_command_gives_the_recorded_json_and_table(project, format_folder, line):
    assert_unchanged(command_output(project, line), recorded_outputs(format_folder)["commands"][line])


@pytest.mark.parametrize(("format_folder", "model"), recorded_cases("models"))
def test_a_model_has_the_recorded_attributes_and_features(project, format_folder, model):
    assert_unchanged(model_output(model), recorded_outputs(format_folder)["models"][model])


@pytest.mark.parametrize("format_folder", FORMATS[1:], ids=lambda folder: folder.name)
def test_a_server_continues_from_its_stored_state(own_project, format_folder):
    answers = server_output()
    assert_unchanged(answers["repeated"], own_project.recorded["served"])
    assert_unchanged(answers, recorded_outputs(format_folder)["server"])


def test_the_registry_lists_the_recorded_versions(project, format_folder):
    assert_unchanged(command_output(project, "models"), recorded_outputs(format_folder)["commands"]["models"])


def test_a_registered_model_scores_without_its_run(own_project):
    shutil.rmtree(own_project.run_folder("pinned") / "model")
    shutil.rmtree(".txnflow/store")
    shutil.rmtree(".txnflow/models", ignore_errors=True)
    scores = txnflow.load_model("cards@v2").score("payments.csv").to_pydict()
    assert_scores_match_the_test_predictions(scores, own_project.run_folder("pinned"))


@pytest.mark.parametrize("format_folder", FORMATS[1:], ids=lambda folder: folder.name)
def test_a_stored_promotion_can_be_rolled_back(own_project):
    exit_code, answer = run_command("promote cards --rollback")
    assert exit_code == 0, answer
    assert (answer["previous_version"], answer["version"]) == (2, 1)
    assert txnflow.load_model("cards@champion").key == txnflow.load_model(own_project.run_folder("champion")).key


def load_pyfunc(run_folder):
    """The run's model as MLflow stored it, with the release's own loading script."""
    import mlflow.pyfunc

    manifest = (run_folder / "model" / "manifest.json").read_bytes()
    stored_manifests = Path(".txnflow").glob("mlflow/artifacts/*/artifacts/model/artifacts/model/manifest.json")
    [model_folder] = [file.parents[2] for file in stored_manifests if file.read_bytes() == manifest]
    return mlflow.pyfunc.load_model(str(model_folder.absolute()))


def test_the_stored_mlflow_model_scores_fraud(project):
    run_folder = project.run_folder("champion")
    assert_scores_match_the_test_predictions(load_pyfunc(run_folder).predict(pd.read_csv("payments.csv")), run_folder)


@pytest.mark.parametrize("format_folder", FORMATS[1:], ids=lambda folder: folder.name)
def test_the_stored_mlflow_model_scores_a_target(project):
    run_folder = project.run_folder("targets")
    predictions = pd.read_parquet(run_folder / "targets" / "spend" / "predictions.parquet")
    cutoff = predictions["cutoff"].max()
    expected = predictions[predictions["cutoff"] == cutoff].set_index("entity")["score"]
    parameters = {"target": "spend", "at": cutoff.isoformat()}
    scores = load_pyfunc(run_folder).predict(pd.read_csv("payments.csv"), params=parameters)
    assert len(expected) > 50
    assert scores.set_index("entity")["score"].to_dict() == pytest.approx(expected.to_dict(), rel=1e-4)


@pytest.mark.slow
def test_a_stored_backbone_can_be_pinned_and_fine_tuned(own_project):
    settings = "cards.yaml --set pretrain.from=cards@v1 --set features.bins=8 --set finetune.lr=0.03"
    answers = {}
    for stage in ("prepare", "pretrain", "finetune"):
        exit_code, answers[stage] = run_command(f"stage {stage} {settings}")
        assert exit_code == 0, answers[stage]
    assert answers["finetune"]["status"] == "computed"

    def weights(folder):
        return {name: tensor.tolist() for name, tensor in load_file(Path(folder, "model.safetensors")).items()}

    assert weights(answers["pretrain"]["path"]) == weights(own_project.run_folder("champion") / "model" / "backbone")


def test_the_format_1_model_is_served_with_the_scores_of_batch_scoring(tmp_path):
    [model_folder] = FORMATS[0].glob("runs/*/model")
    events = pd.read_csv(FORMATS[0] / "events.csv", dtype=str).to_dict("records")
    history = events[:-20]
    live = events[-20:]
    with txnflow.Scorer(model_folder, history=history, state=tmp_path, force=True) as scorer:
        served = [scorer.score(event)["scores"][0]["score"] for event in live]
    batch = txnflow.load_model(model_folder).score(events, force=True)["score"].to_pylist()
    assert served == pytest.approx(batch[-20:], abs=1e-5)


def test_the_first_releases_model_folder_scores_and_embeds_on_its_own():
    """The recorded events are only the table's last days."""
    [model_folder] = FORMATS[0].glob("runs/*/model")
    expected = json.loads((FORMATS[0] / "expected.json").read_text())
    model = txnflow.load_model(model_folder)
    scores = model.score(FORMATS[0] / "events.csv", force=True)["score"].to_pylist()
    assert scores[-len(expected["scores"]) :] == pytest.approx(expected["scores"], abs=1e-5)
    embeddings = model.embed(FORMATS[0] / "events.csv", force=True)["embedding"].to_pylist()
    assert embeddings[-1] == pytest.approx(expected["embedding"], abs=1e-4)
