"""A shop with baskets and many products, from pretraining on visits to scores and embeddings."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml
from safetensors.numpy import load_file
from sklearn.metrics import roc_auc_score

import txnflow
from support.shop import CHURN, SPEND, START
from support.stages import run_here
from support.tables import SMALL
from support.training import Onlooker, assert_validation_outputs_are_the_networks, train
from txnflow.config import load_config
from txnflow.errors import Stopped
from txnflow.store.home import Home

pytestmark = pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
AT = "2024-04-22"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Odd customers buy odd products, of which there are too many for any to stand out."""
    folder = tmp_path_factory.mktemp("baskets")
    random = np.random.default_rng(0)
    customer = np.repeat(np.arange(200), random.poisson(random.lognormal(2.6, 0.6, 200)))
    minutes = random.integers(130, size=len(customer)) * 1440 + random.integers(480, 1200, len(customer))
    lines = random.integers(1, 12, len(customer))
    customer = customer.repeat(lines)
    seconds = minutes.repeat(lines) * 60 + random.integers(120, size=len(customer))
    sales = {
        "customer": customer,
        "time": START + pd.to_timedelta(seconds, "s"),
        "product": 2 * random.integers(600, size=len(customer)) + customer % 2,
        "amount": random.lognormal(1, 0.5, len(customer)).round(2),
    }
    pd.DataFrame(sales).to_parquet(folder / "sales.parquet")
    config = {name: SMALL[name] for name in ("model", "evaluate", "runtime")} | {
        "data": {
            "path": "sales.parquet",
            "entity": "customer",
            "time": "time",
            "amount": "amount",
            "categorical": ["product"],
        },
        "split": {"validation_start": "2024-03-25", "test_start": AT, "test_end": "2024-04-23"},
        "features": {"min_count": 2},
        "pretrain": {"steps": 80, "lr": 0.02, "objectives": ["next_event", "next_items"], "eval_every": 80},
        "finetune": {"steps": 20, "head_width": 8},
        "targets": {"churn": CHURN, "spend": SPEND},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder


@pytest.fixture(scope="module")
def run(folder, trained_once):
    return trained_once(Home(folder / "home"), load_config(folder / "config.yaml"), "evaluate")


def test_baskets_are_read_as_visits_and_scored_as_in_the_run(run, folder):
    assert json.loads((run.folder / "model/targets/churn/network.json").read_text())["model"]["position"] == "visit"
    model = txnflow.load_model(run.folder)
    model._stored.targets["churn"].candidates.choices.shipped = "finetuned"
    scores = model.score(folder / "sales.parquet", target="churn", at=AT)["score"]
    expected = pd.read_parquet(run.folder / "targets/churn/predictions.parquet")["score_finetuned"]
    np.testing.assert_allclose(scores, expected, rtol=1e-4)


def test_an_embedding_at_a_time_knows_rare_products_and_nothing_later(run, folder):
    model = txnflow.load_model(run.folder)
    sales = pd.read_parquet(folder / "sales.parquet")
    embedded = model.embed(sales, at=AT).to_pandas().set_index("entity").sort_index()
    from_the_past = model.embed(sales[sales["time"] < AT], at=AT).to_pandas().set_index("entity").sort_index()
    vectors = np.stack(embedded["embedding"])
    np.testing.assert_allclose(vectors, np.stack(from_the_past["embedding"]), atol=1e-4)
    is_odd = embedded.index.astype(int) % 2 == 1
    direction = vectors[:100][is_odd[:100], :-4].mean(0) - vectors[:100][~is_odd[:100], :-4].mean(0)
    assert roc_auc_score(is_odd[100:], vectors[100:, :-4] @ direction) > 0.9
    assert len(model.embed(sales.head(5), history=sales)["embedding"][0]) == SMALL["model"]["width"]


def test_targets_with_the_same_cutoffs_share_their_frozen_states(run, shared_home):
    stages = run_here(shared_home, run.config, "finetune")
    files = [
        {file.stat().st_ino for file in stages[f"finetune.{name}"].path.glob(".shelf/*/states.arrow")}
        for name in ("churn", "spend")
    ]
    assert files[0] & files[1]


def test_validation_chooses_the_network_and_the_model_gets_the_refitted_one(run):
    finetuned = run.outputs()["finetune.churn"]
    summary = json.loads((finetuned / "summary.json").read_text())
    losses = summary["network_losses"]
    assert losses[summary["network"]] == min(losses.values())
    assert ("tuned head" in losses) == (
        losses["frozen head"] < 0.995 * min(losses["frozen probe"], losses["frozen probe and head"])
    )
    stored = (run.folder / "model/targets/churn/model.safetensors").read_bytes()
    assert stored == (finetuned / "refit.safetensors").read_bytes() != (finetuned / "model.safetensors").read_bytes()


@pytest.mark.parametrize("target", ["churn", "spend"])
def test_finetune_hands_evaluate_the_chosen_networks_outputs_on_validation(run, target):
    assert_validation_outputs_are_the_networks(run, target)


def test_a_stop_in_a_later_run_of_the_loop_resumes_to_identical_bits(folder, run, tmp_path):
    class StopsInTheSecondRun(Onlooker):
        def progress(self, done, total, doing="", events=None):
            if (tmp_path / "stopped/checkpoints/head/steps.csv").exists() and doing == "training" and done == 3:
                self.stop_signal = 15

    config = load_config(folder / "config.yaml", ["finetune.backbone_lr_ratio=1"])
    inputs = {
        role: run.outputs()[name]
        for role, name in {"prepare": "prepare", "pretrain": "pretrain", "label": "label.churn"}.items()
    }
    whole = train("finetune.churn", config, inputs, tmp_path / "whole").folder
    with pytest.raises(Stopped):
        train("finetune.churn", config, inputs, tmp_path / "stopped", StopsInTheSecondRun())
    resumed = train("finetune.churn", config, inputs, tmp_path / "stopped").folder
    for name in ("model.safetensors", "refit.safetensors", "validation.npy"):
        assert (resumed / name).read_bytes() == (whole / name).read_bytes()
    tables = [load_file(stage / "model.safetensors")["embedding.table"] for stage in (whole, inputs["pretrain"])]
    assert not np.array_equal(*tables)


@pytest.mark.slow
def test_a_backbone_of_visits_can_be_pinned_for_fraud(folder, run, tmp_path):
    sales = pd.read_parquet(folder / "sales.parquet")
    sales.assign(fraud=sales["amount"] > 7).to_parquet(tmp_path / "labelled.parquet")
    overrides = [
        f"data.path={tmp_path / 'labelled.parquet'}",
        "data.label=fraud",
        "data.label_delay=0d",
        "targets=null",
    ]
    config = load_config(folder / "config.yaml", [*overrides, f"pretrain.from={run.folder}", "finetune.steps=60"])
    evaluated = run_here(Home(tmp_path), config, "evaluate")["evaluate"].path
    assert json.loads((evaluated / "metrics.json").read_text())["test"]["finetuned"]["roc_auc"] > 0.9


@pytest.mark.slow
def test_every_pretext_task_trains_on_visits_whatever_the_micro_batch(folder, run, tmp_path):
    settings = [
        "pretrain={steps: 4, objectives: [next_event, future, past, next_items, contrastive, masked], batch_size: 64}"
    ]
    losses = [
        train(
            "pretrain",
            load_config(folder / "config.yaml", [*settings, f"runtime.micro_batch={size}"]),
            run.outputs(),
            tmp_path / str(size),
        ).column("loss")
        for size in (64, 32)
    ]
    assert losses[0][-1] < losses[0][0]
    np.testing.assert_allclose(*losses, rtol=1e-4)
