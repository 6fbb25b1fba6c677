import csv
import json
import math
import shutil

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.training import Onlooker
from txnflow.config import load_config
from txnflow.config.loading import parse_config
from txnflow.errors import Stopped
from txnflow.features.periods import Periods
from txnflow.features.prepared import Examples, Sequences
from txnflow.features.windows import ScoringWindows
from txnflow.training.engine.inference import score_examples
from txnflow.training.engine.objective import EvaluationSet
from txnflow.training.engine.recorder import diagnostics
from txnflow.training.model.loading import load_network

FIELDS = ["amount", "gap", "category", "channel", "country", "hour", "weekday"]


def test_a_stage_leaves_its_records(fit, stage):
    trained = fit("eval_every=3", "runtime.diagnostics_every=6")
    folder = trained.folder
    assert load_config(folder / "config.yaml") == parse_config(json.loads((folder / "config.json").read_text()))
    assert "ShortConv" in (folder / "architecture.txt").read_text()
    assert "step 6, epoch" in (folder / "stage.log").read_text()
    assert trained.column("step") == [1, 2, 3, 4, 5, 6]
    assert min(trained.column("step_time_ms")) > 0
    with (folder / "samples.csv").open() as file:
        samples = list(csv.DictReader(file))
    assert len(samples) >= 20
    assert len({sample["truth"] for sample in samples}) > 1 < len({sample["prediction"] for sample in samples})

    summary = json.loads((folder / "summary.json").read_text())
    names = [f"{kind}/{field}" for kind in ("perplexity", "accuracy") for field in FIELDS]
    for period in ("train_eval", "validation"):
        for name in ["loss", *(names if stage == "pretrain" else ["accuracy", "average_precision"])]:
            assert summary["metrics"][f"{period}/{name}"] == trained.metric(f"{period}/{name}")[summary["best_step"]]
    for statistic in ("weight_norm", "gradient_norm", "activation_rms"):
        assert trained.metric(f"diagnostics/{statistic}/backbone.blocks.1.mixer.qkv_proj")[6] > 0
    assert 0 < trained.metric("diagnostics/weight_on_the_past/mean")[6] < 1


@pytest.mark.parametrize("stage", ["pretrain"])
def test_the_objectives_count_alike_and_naive_predictors_are_measured_beside_it(fit):
    trained = fit("objectives=[next_event,future,past]")
    by_field = [trained.metric(f"train/loss/{field}")[6] for field in FIELDS]
    others = [trained.metric(f"train/loss/objective/{name}")[6] for name in ("future", "past")]
    assert trained.column("loss")[-1] == pytest.approx(np.mean([np.mean(by_field), *others]))
    metrics = json.loads((trained.folder / "summary.json").read_text())["metrics"]
    assert metrics["validation/perplexity/hour"] == pytest.approx(math.exp(metrics["validation/loss/hour"]))
    assert metrics["baseline/most_frequent/weekday"] == pytest.approx(math.log(7), abs=0.1)
    assert metrics["baseline/same_as_last/weekday"] < metrics["baseline/most_frequent/weekday"]


@pytest.mark.parametrize("stage", ["pretrain"])
def test_a_targets_classes_are_capped(fit):
    assert fit("max_classes=5").weights()["next_event.weight"].shape[0] == 5 * len(FIELDS)


@pytest.mark.parametrize("stage", ["finetune"])
def test_validation_without_a_cap_measures_the_scores_that_the_model_gives(fit, pretrained):
    trained, prepared = fit("eval_batches=null"), pretrained[1]["prepare"]
    sequences, labels = Sequences.open(prepared), Examples.open(prepared)
    rows = sequences.rows_between(*Periods.read(prepared / "periods.json").bounds("validation"))
    scores = score_examples(load_network(trained.folder), sequences, labels, rows)
    found = trained.metric("validation/average_precision")[trained.progress.best.step]
    assert found == pytest.approx(average_precision_score(labels.target[rows], scores))
    assert fit("eval_batches=1").progress.best.value != trained.progress.best.value


def test_a_capped_evaluation_keeps_the_rare_rows_and_weighs_the_rest_up():
    edges = np.arange(0, 10_000, 10)
    drawn = EvaluationSet.draw(ScoringWindows(edges, edges, edges + 10), 100, seed=0, rare=np.array([5, 4321]))
    assert len(drawn.rows) == 1000
    assert drawn.weights.sum() == pytest.approx(10_000)
    assert drawn.weights[np.isin(drawn.rows, [5, 4321])].tolist() == [1, 1]


def test_tensorboard_has_each_step_once_after_steps_were_replayed(fit, tmp_path):
    settings = ("runtime.log_every=1", "runtime.checkpoint_every=2")
    with pytest.raises(Stopped):
        fit(*settings, folder="out", reporter=Onlooker(stop_after=4))
    shutil.rmtree(tmp_path / "out" / "checkpoints" / "step-5")
    trained = fit(*settings, folder="out")
    board = EventAccumulator(str(trained.folder / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == trained.column("step") == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(trained.column("loss"))
    assert b"batch_size: 8" in board.Tensors("config/text_summary")[0].tensor_proto.string_val[0]


def test_modules_and_parameters_can_publish_diagnostics():
    network = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    network[0].diagnostics = lambda: {"sparsity": 0.25}
    network[1].bias.diagnostics = lambda: {"sparsity": torch.tensor(0.75)}
    found = diagnostics(network, lambda: network(torch.ones(2)))
    assert (found["sparsity/0"], found["sparsity/1.bias"], found["sparsity/mean"]) == (0.25, 0.75, 0.5)
