import json
import shutil
import subprocess
import sys

import pytest

import txnflow
from support.models import trained
from support.stages import run_here
from support.tables import small_config
from txnflow.errors import ConfigError, DamagedError, FormatError, MismatchError
from txnflow.store.home import Home
from txnflow.store.manifest import files_under, read_manifest, seal, verify
from txnflow.store.runs import Run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def run(folder):
    return trained(Home(folder / "home"), small_config(folder, "name=other"))


@pytest.fixture(scope="module")
def unlabelled(folder):
    config = small_config(folder, "data.label=null", "split.validation=10d", "split.test=40d")
    return trained(Home(folder / "home"), config, "report")


def test_a_model_is_sealed_data_with_its_lineage_and_no_path(run, folder):
    model = run.folder / "model"
    manifest = verify(model)
    assert sorted(manifest.files) == files_under(model)
    assert {name.rpartition(".")[2] for name in manifest.files} == {"json", "md", "safetensors", "txt"}
    assert not any(str(folder).encode() in (model / name).read_bytes() for name in manifest.files)
    stages = run.record().stages
    assert {parent.stage: parent.key for parent in manifest.parents} == {
        stage: stages[stage].key for stage in ("prepare", "pretrain", "finetune", "baseline")
    }


def test_the_same_table_elsewhere_and_under_another_name_gives_the_same_model(run, finished_run):
    assert read_manifest(finished_run.folder / "model") == read_manifest(run.folder / "model")


def test_a_copy_scores_with_no_home_prefect_or_mlflow(run, folder, tmp_path):
    shutil.copytree(run.folder / "model", tmp_path / "copy")
    script = """
import shutil, sys, txnflow
assert not {"torch", "pyarrow", "pydantic", "numpy"} & set(sys.modules)
model = txnflow.load_model("copy")
shutil.rmtree("copy")
assert not {"prefect", "mlflow"} & set(sys.modules)
print(model.score(sys.argv[1]).num_rows, [name for name in txnflow.__all__ if not hasattr(txnflow, name)])
"""
    command = [sys.executable, "-c", script, folder / "payments.parquet"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "3000 []\n"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["gbdt.txt", "model.safetensors", "model.json", "backbone/model.safetensors"])
def test_a_damaged_or_missing_file_is_named(run, tmp_path, name):
    copy = shutil.copytree(run.folder / "model", tmp_path / "copy")
    (copy / name).write_bytes((copy / name).read_bytes()[:-1])
    with pytest.raises(DamagedError, match=f"{name} fails its checksum"):
        txnflow.load_model(copy)
    (copy / name).unlink()
    with pytest.raises(DamagedError, match=f"{name} is missing"):
        txnflow.load_model(copy)


def test_a_model_from_a_newer_txnflow_asks_for_an_upgrade(run, tmp_path):
    copy = shutil.copytree(run.folder / "model", tmp_path / "copy")
    (copy / "model.json").write_text(json.dumps({"format": 99}))
    seal(copy, read_manifest(copy), files_under(copy))
    with pytest.raises(FormatError, match="Upgrade"):
        txnflow.load_model(copy)


def test_a_model_with_other_context_than_this_txnflow_computes_is_refused(run, folder, tmp_path):
    copy = shutil.copytree(run.folder / "model", tmp_path / "copy")
    card = json.loads((copy / "model.json").read_text())
    card["context"][3] = "entity: phase of the moon"
    (copy / "model.json").write_text(json.dumps(card))
    seal(copy, read_manifest(copy), files_under(copy))
    with pytest.raises(MismatchError, match="phase of the moon"):
        txnflow.load_model(copy).score(folder / "payments.parquet")


def test_a_run_without_a_model_says_how_to_finish_it(run):
    unfinished = Run.create(run.home, run.config)
    with pytest.raises(ConfigError, match=f"txnflow resume {unfinished.id}"):
        txnflow.load_model(unfinished.id, home=run.home.path)


def test_a_run_with_no_labels_embeds_and_does_not_score(unlabelled, folder):
    model = txnflow.load_model(unlabelled.folder)
    assert len(model.embed(folder / "payments.parquet")["embedding"][2999]) == 16
    with pytest.raises(ConfigError, match="only a pretrained backbone"):
        model.score(folder / "payments.parquet")


def test_a_pinned_backbone_is_used_as_it_is_and_can_be_pinned_again(unlabelled, folder, tmp_path):
    def backbone(run):
        return [(run.folder / "model/backbone" / name).read_bytes() for name in ("model.safetensors", "tokenizer.json")]

    pinned = trained(unlabelled.home, small_config(folder, f"pretrain.from={unlabelled.id}"))
    assert backbone(pinned) == backbone(unlabelled)
    assert not (pinned.stage_folder("pretrain") / "checkpoints").exists()
    assert txnflow.load_model(pinned.folder).score(folder / "payments.parquet").num_rows == 3000

    copy = shutil.copytree(pinned.folder / "model", tmp_path / "copy")
    for reference in (copy, pinned.folder, unlabelled.stage_folder("pretrain")):
        again = run_here(Home(tmp_path / "home"), small_config(folder, f"pretrain.from={reference}"), "pretrain")
        assert (again["pretrain"].path / "model.safetensors").read_bytes() == backbone(unlabelled)[0]


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("data.categorical=[category,channel]", "data.categorical is"),
        ("data.amount=null", "data.amount is"),
        ("data.numeric=[transaction_id]", "data.numeric is"),
        ("model.width=32", "model.width is 16 there and 32 here"),
        ("split.test=45d", "in the test period"),
    ],
)
def test_a_backbone_that_does_not_fit_is_refused_with_what_differs(run, folder, override, said):
    with pytest.raises(MismatchError, match=said):
        run_here(run.home, small_config(folder, f"pretrain.from={run.id}", override), "prepare")


def test_only_a_pretrained_model_can_be_pinned(run, folder):
    scratch = trained(run.home, small_config(folder, "pretrain.steps=0"))
    assert txnflow.load_model(scratch.folder).embed(folder / "payments.parquet").num_rows == 3000
    for reference, said in (
        (scratch.id, "no pretrained backbone"),
        ("nothing", "There is no model"),
        (folder, "is not a model"),
        ("small@champion", "is registered"),
    ):
        with pytest.raises(ConfigError, match=f"pretrain.from: .*{said}"):
            run_here(run.home, small_config(folder, f"pretrain.from={reference}"), "prepare")
