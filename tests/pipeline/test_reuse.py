import json
import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.stages import STAGES, run_here
from support.tables import small_config
from support.training import train
from txnflow.errors import DataError, FormatError, MismatchError
from txnflow.features.tokenizer import Tokenizer
from txnflow.pipeline.plan import execute, plan_stage
from txnflow.pipeline.runner import run_stages
from txnflow.store.checkpoints import describe
from txnflow.store.home import Home
from txnflow.store.manifest import read_manifest, seal
from txnflow.store.runs import Run


@pytest.fixture
def home(finished_run, tmp_path):
    """A copy of a home with every stage in it, and of its table."""
    shutil.copytree(finished_run.home.path.parent, tmp_path, dirs_exist_ok=True)
    return Home(tmp_path / "home")


def statuses(home, *overrides, until="finetune"):
    return [result.status for result in run_here(home, small_config(home.path.parent, *overrides), until).values()]


def test_a_second_run_reuses_every_stage_wherever_and_however_it_runs(home):
    overrides = (
        "name=other",
        "runtime.workers=4",
        "runtime.micro_batch=1",
        "tracking.experiment=x",
        "data.label_delay=1w",
    )
    run = Run.create(home, small_config(home.path.parent, *overrides))
    run_stages(run)
    assert [stage.status for stage in run.record().stages.values()] == ["reused"] * 7
    assert "other" in (run.folder / "report.html").read_text()
    assert (home.path / "summary.csv").read_text().count("completed") == 2


@pytest.mark.parametrize(
    ("override", "reused"),
    [
        ("finetune.lr=0.001", ["prepare", "pretrain"]),
        ("finetune.precision=fp32", ["prepare", "pretrain"]),
        ("pretrain.batch_size=4", ["prepare"]),
        ("seed=1", ["prepare"]),
        ("features.context_windows=[2d]", ["pretrain"]),
        ("split.labels_from=2025-02-01", ["pretrain"]),
        ("split.label_share=0.8", ["pretrain"]),
        ("features.bins=8", []),
    ],
)
def test_a_changed_setting_recomputes_only_what_it_shapes(home, override, reused):
    expected = ["reused" if stage in ("ingest", *reused) else "computed" for stage in STAGES[:4]]
    assert statuses(home, override) == expected


def test_a_corrected_label_reuses_pretraining(home):
    path = home.path.parent / "payments.parquet"
    table = pq.read_table(path)
    labels = table["is_fraud"].to_pylist()
    labels[10] = not labels[10]
    pq.write_table(table.drop("is_fraud").append_column("is_fraud", pa.array(map(int, labels))), path)
    assert statuses(home) == ["computed", "computed", "reused", "computed"]


@pytest.mark.parametrize(
    ("stage", "file", "status"),
    [
        ("ingest", "events.json", "computed"),
        ("prepare", "labels.arrow", "computed"),
        ("pretrain", "model.safetensors", "resumed"),
        ("finetune", "steps.csv", "resumed"),
        ("baseline", "gbdt.refit.txt", "computed"),
        ("evaluate", "predictions.parquet", "computed"),
    ],
)
def test_a_damaged_or_deleted_output_is_rebuilt_the_same(home, finished_run, stage, file, status):
    path = Run(home, finished_run.id).stage_folder(stage) / file
    content = path.read_bytes()
    for harm in (lambda: path.write_bytes(content[:-1] + bytes([content[-1] ^ 1])), path.unlink):
        harm()
        results = run_here(home, small_config(home.path.parent), until="evaluate")
        assert {name: result.status for name, result in results.items() if result.status != "reused"} == {stage: status}
        assert file in results[stage].warnings[0]
        assert path.read_bytes() == content


def test_a_stage_of_a_newer_format_is_refused_and_left_alone(home, finished_run):
    manifest = Run(home, finished_run.id).stage_folder("prepare") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    with pytest.raises(FormatError, match="has format 2"):
        statuses(home)
    assert (manifest.parent / "labels.arrow").exists()


def test_a_run_keeps_its_prepared_data_when_the_source_is_gone(home, finished_run):
    (home.path.parent / "payments.parquet").unlink()
    run = Run(home, finished_run.id)
    (run.folder / "config.yaml").write_text((run.folder / "config.yaml").read_text().replace("payments.", "gone."))
    run_stages(run)
    assert run.record().state == "completed"


def test_a_source_that_changes_after_its_key_was_made_is_refused(tmp_path):
    plan = plan_stage(Home(tmp_path / "home"), small_config(tmp_path), "ingest", {})
    pq.write_table(pq.read_table(tmp_path / "payments.parquet").slice(1), tmp_path / "payments.parquet")
    with pytest.raises(DataError, match="changed while it was read"):
        execute(plan)
    assert not (plan.folder / "manifest.json").exists()


def test_without_labels_a_run_ends_after_pretraining(home):
    config = small_config(home.path.parent, "data.label=null")
    run_here(home, config)
    run = Run.create(home, config)
    run_stages(run)
    assert [stage.status for stage in run.record().stages.values()] == ["reused"] * 3 + ["skipped"] * 4


def test_no_positives_to_train_on_is_refused(home):
    with pytest.raises(DataError, match="training period has no positives"):
        statuses(home, "data.label_values={positive: [yes], negative: [0, 1]}")


@pytest.fixture
def finetune_from(home, finished_run, tmp_path):
    run = Run(home, finished_run.id)
    inputs = {stage: run.stage_folder(stage) for stage in ("prepare", "pretrain")}
    return inputs, lambda *overrides: train("finetune", small_config(tmp_path, *overrides), inputs, tmp_path / "out")


def test_at_step_0_of_fine_tuning_the_backbone_equals_its_parent(finetune_from):
    inputs, finetune = finetune_from
    parent, start = load_file(inputs["pretrain"] / "model.safetensors"), finetune("finetune.steps=0").weights(0)
    assert {name.partition(".")[0] for name in parent.keys() - start.keys()} == {"pretext"}
    assert {name.partition(".")[0] for name in start.keys() - parent.keys()} == {"head"}
    assert all(torch.equal(parent[name], start[name]) for name in parent.keys() & start.keys())


def test_a_renamed_backbone_weight_is_refused_by_name(finetune_from):
    inputs, finetune = finetune_from
    weights, manifest = load_file(inputs["pretrain"] / "model.safetensors"), read_manifest(inputs["pretrain"])
    weights["_orig_mod.backbone.norm.weight"] = weights.pop("backbone.norm.weight")
    save_file(weights, inputs["pretrain"] / "renamed")
    (inputs["pretrain"] / "renamed").replace(inputs["pretrain"] / "model.safetensors")
    seal(inputs["pretrain"], manifest, manifest.files)
    with pytest.raises(MismatchError, match=r"backbone\.norm\.weight is missing; _orig_mod\.\S+ is unexpected"):
        finetune()


def test_a_wrong_fingerprint_is_refused_by_name(finetune_from):
    inputs, finetune = finetune_from
    # The weights would fit in both cases, and mean something else.
    with pytest.raises(MismatchError, match=r"architecture fingerprint: model\.heads is 2 there and 4 here"):
        finetune("model.heads=4", "model.kv_heads=2")
    tokenizer = Tokenizer.read(inputs["prepare"] / "tokenizer.json")
    tokenizer.categories[1].values.reverse()
    tokenizer.write(inputs["prepare"] / "tokenizer.json")
    with pytest.raises(MismatchError, match='tokenizer fingerprint: field "channel" is'):
        finetune()


def test_a_checkpoint_names_its_step_fingerprints_and_parents(finished_run):
    stages = finished_run.record().stages
    described = describe(finished_run.home, str(finished_run.stage_folder("finetune") / "checkpoints" / "step-20"))
    assert (described["step"], described["whole"]) == (20, True)
    assert set(described["fingerprints"]) == {"tokenizer", "architecture"}
    assert [parent["key"] for parent in described["parents"]] == [
        stages[name].key for name in ("finetune", "prepare", "pretrain")
    ]


@pytest.mark.slow
def test_a_bare_node_fine_tunes(home):
    script = """
import sys
sys.modules.update(dict.fromkeys(["prefect", "mlflow", "duckdb", "lightgbm"]))
from txnflow.config import load_config
from txnflow.pipeline.runner import run_standalone
from txnflow.store.home import Home
config = load_config("config.yaml", ["finetune.lr=0.02"])
print(run_standalone(Home.find("home"), config, "finetune").status)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=home.path.parent, capture_output=True, text=True)
    assert done.stdout == "computed\n", done.stderr
