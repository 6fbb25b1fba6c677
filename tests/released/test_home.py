"""A whole home that a release made keeps its keys, and all in it can still be used."""

import shutil
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
import yaml

import txnflow
from support.stages import run_here
from txnflow.training.config import load_config
from txnflow.training.config.loading import parse_config
from txnflow.training.features.tokenizer import Tokenizer
from txnflow.training.model.spec import fingerprints
from txnflow.training.pipeline.plan import plan_stage
from txnflow.training.pipeline.runner import run_stages
from txnflow.training.store.manifest import read_manifest, verify
from txnflow.training.store.runs import is_finished, newest_unfinished
from txnflow.training.study.state import StudyResults, all_studies

pytestmark = pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
DEFAULTS = [
    ("features", "version", 1),
    *(
        (stage, key, value)
        for stage in ("pretrain", "finetune")
        for key, value in (("steps", 1000), ("eval_every", 100))
    ),
    ("pretrain", "objectives", "next_event"),
    ("finetune", "members", 0),
    ("finetune", "head_width", 128),
    ("finetune", "head_dropout", 0.2),
    ("finetune", "backbone_lr_ratio", 0.05),
    ("evaluate", "choice", "best"),
    ("evaluate", "gbdt.search", False),
    ("evaluate", "gbdt.refit", False),
]


def config_of(made, run, *overrides):
    """The run's config, with its files where they are now."""
    moved = [f"data.path={made.folder / 'payments.csv'}"]
    moved += [f"data.label_file.path={made.folder / 'frauds.csv'}"] if run.config.data.label_file else []
    return parse_config(run.config.model_dump(mode="json"), [*moved, *overrides])


def assert_predicts(scores, expected, tolerance):
    found = dict(zip(scores["id"], scores["score"], strict=True))
    assert len(expected["id"]) > 100
    assert [found[event] for event in expected["id"]] == pytest.approx(expected["score"], abs=tolerance)


@pytest.mark.parametrize(
    ("name", "stages"), [("champion", 5), ("pinned", 5), ("label_file", 4), ("unlabelled", 2), ("stopped", 3)]
)
def test_every_key_and_fingerprint_comes_out_as_recorded(made, name, stages):
    run, folders = made.run(name), {}
    for stage, found in run.record().stages.items():
        if found.key:
            plan = plan_stage(made.home, config_of(made, run), stage, folders)
            assert (stage, plan.key) == (stage, found.key)
            folders[stage] = plan.folder
    assert len(folders) == stages
    weights = folders.get("pretrain") or folders["finetune"]
    tokenizer = Tokenizer.read(folders["prepare"] / "tokenizer.json")
    assert fingerprints(run.config.model, tokenizer) == verify(weights).fingerprints
    assert is_finished(run) == (name != "stopped")


def test_the_config_as_the_user_wrote_it_reuses_every_stage_with_the_defaults_of_then(made):
    written = yaml.safe_load(Path("cards.yaml").read_text())
    then = [f"{section}.{key}={value}" for section, key, value in DEFAULTS if key not in written.get(section, {})]
    results = run_here(made.home, load_config("cards.yaml", then))
    assert {stage: (found.status, found.key) for stage, found in results.items()} == {
        stage: ("reused", found.key) for stage, found in made.run("champion").record().stages.items()
    }


@pytest.mark.parametrize("name", ["champion", "label_file"])
def test_prepare_writes_the_same_files(made, name):
    """Context is left out: its last bits depend on the CPU. The models' scores hold it."""
    run = made.run(name)
    before = read_manifest(run.stage_folder("prepare")).files
    shutil.rmtree(run.stage_folder("prepare"))
    after = read_manifest(run_here(made.home, config_of(made, run), until="prepare")["prepare"].path).files
    assert after.keys() >= before.keys()
    for file in ("tokenizer.json", "periods.json", "summary.json"):
        assert after[file] == before[file], file


def test_a_stopped_run_resumes_to_the_releases_result(made):
    run = newest_unfinished(made.home)
    assert run == made.run("stopped")
    results = run_here(made.home, config_of(made, run), until="evaluate")
    assert [found.status for found in results.values()] == ["reused", "reused", "resumed", "computed"]
    with run.editing() as record:
        record.until = "evaluate"
    run_stages(run)
    assert run.record().stages["finetune"].key == results["finetune"].key
    found, expected = pq.read_table(run.folder / "predictions.parquet").to_pydict(), made.recorded["resumed"]
    assert found["id"] == expected["id"]
    assert found["score_finetuned"] == pytest.approx(expected["score_finetuned"], abs=2e-3)


def test_its_backbone_can_be_pinned(made):
    config = load_config("cards.yaml", ["pretrain.from=cards@champion", "features.bins=8", "finetune.lr=0.03"])
    results = run_here(made.home, config, until="finetune")
    backbone = made.run("champion").folder / "model" / "backbone" / "model.safetensors"
    assert (results["pretrain"].path / "model.safetensors").read_bytes() == backbone.read_bytes()
    assert (results["prepare"].status, results["finetune"].status) == ("computed", "computed")


@pytest.mark.parametrize(
    ("model", "name", "labels"),
    [("cards@champion", "champion", None), ("cards@v2", "pinned", None), ("listed@latest", "label_file", "frauds.csv")],
)
def test_its_registered_models_score_as_they_did(made, model, name, labels):
    expected = pq.read_table(made.run(name).folder / "predictions.parquet").to_pydict()
    shutil.rmtree(made.run(name).folder / "model")  # so that it comes from the registry
    assert_predicts(txnflow.load_model(model).score("payments.csv", labels=labels).to_pydict(), expected, 1e-5)


def test_the_script_that_mlflow_stored_still_runs(made):
    import mlflow.pyfunc

    run = made.run("champion")
    [stored] = [
        file.parents[2]
        for file in made.home.path.glob("mlflow/artifacts/*/artifacts/model/artifacts/model/manifest.json")
        if read_manifest(file.parent) == read_manifest(run.folder / "model")
    ]
    scores = mlflow.pyfunc.load_model(str(stored)).predict(pd.read_csv("payments.csv"))
    assert_predicts(scores, pq.read_table(run.folder / "predictions.parquet").to_pydict(), 1e-5)


def test_its_study_opens(made):
    [study] = all_studies(made.home)
    [trial] = StudyResults.read(study.folder / "results.json").trials
    assert [run.id for run in study.runs().values()] == [trial.run]
