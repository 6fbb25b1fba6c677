import numpy as np
import pytest
import torch
import torch.nn.functional as F

from support.tables import small_config
from support.training import Onlooker, train
from txnflow.errors import Stopped
from txnflow.features.periods import Periods
from txnflow.features.prepared import PERIODS_FILE, Examples, Sequences
from txnflow.store.job import Job, ProgressReporter
from txnflow.training.engine.inference import CPU, head_states, on_device, score_examples
from txnflow.training.engine.stepper import Stepper
from txnflow.training.model.loading import load_network
from txnflow.training.objectives import fraud
from txnflow.training.objectives.fraud import FraudObjective


def test_batches_come_from_the_given_periods(pretrained, tmp_path):
    table, inputs = pretrained
    job = Job("finetune", small_config(table), inputs, tmp_path, reporter=ProgressReporter())
    split = Periods.read(inputs["prepare"] / PERIODS_FILE)
    time = Examples.open(inputs["prepare"]).time
    usual = FraudObjective(job)
    refit = FraudObjective(job)
    refit.plan(refit.config, ("train", "validation"))

    def latest_drawn(objective):
        return time[objective.sampler.rows(0, objective.sampler.windows_per_epoch)].max()

    assert latest_drawn(usual) < split.validation_start <= latest_drawn(refit) < split.validation_end
    assert len(refit.sampler.frauds) > len(usual.sampler.frauds)


@pytest.fixture(scope="module")
def finetuned(pretrained, tmp_path_factory):
    table, inputs = pretrained
    config = small_config(table, "finetune.steps=4")
    return load_network(train("finetune", config, inputs, tmp_path_factory.mktemp("finetuned")).folder)


def test_surprise_is_the_pretrained_heads_loss_on_each_field_and_zero_for_a_first_event(pretrained, finetuned):
    _, inputs = pretrained
    next_event = load_network(inputs["pretrain"]).next_event
    sequences = Sequences.open(inputs["prepare"])
    rows = np.arange(4)
    assert sequences.entity[rows].max() == 0
    width = finetuned.spec.model.width
    states, surprise = np.split(head_states(finetuned, sequences, rows), [width], axis=1)

    classes = torch.from_numpy(np.minimum(sequences.tokens[rows[1:]], np.array(finetuned.spec.classes) - 1))
    with torch.no_grad():
        logits = next_event(torch.from_numpy(states[:-1]))
    losses = [F.cross_entropy(*field, reduction="none") for field in zip(logits, classes.T, strict=True)]
    expected = torch.stack(losses, dim=1).log1p().numpy() - 1
    assert surprise[1:] * finetuned.spec.state_gain == pytest.approx(expected, abs=1e-4)
    assert not surprise[0].any()


def test_training_and_scoring_give_events_the_same_logits(pretrained, finetuned, tmp_path):
    table, inputs = pretrained
    objective = FraudObjective(Job("finetune", small_config(table), inputs, tmp_path, reporter=ProgressReporter()))
    objective.network = finetuned
    sequences = Sequences.open(inputs["prepare"])
    rows = np.concatenate([np.flatnonzero(sequences.entity == entity)[:4] for entity in range(4)])
    batch = on_device(objective.arrays(rows[None]), CPU)
    scored = score_examples(finetuned, sequences, Examples.open(inputs["prepare"]), rows)

    outputs = []
    with finetuned.head.register_forward_hook(lambda _, __, output: outputs.append(output)), torch.no_grad():
        objective.losses(batch)
    assert outputs[0].mean(dim=(-2, -1))[0].numpy() == pytest.approx(scored[batch["asked"][0]], abs=1e-4)


def test_without_a_pretrained_next_event_head_there_is_no_surprise(pretrained, tmp_path):
    table, inputs = pretrained
    job = Job("finetune", small_config(table), {"prepare": inputs["prepare"]}, tmp_path, reporter=ProgressReporter())
    network = FraudObjective(job).network
    states = head_states(network, Sequences.open(inputs["prepare"]), np.arange(4))
    assert states.shape == (4, network.spec.model.width)


@pytest.mark.parametrize("stage", ["finetune"])
def test_the_work_that_a_frozen_backbone_is_spared_changes_no_result(fit, monkeypatch):
    """It is frozen for 4 of the 10 steps. A compiled or captured step computes its gradients, and then drops them."""
    settings = ("steps=10", "backbone_lr_ratio=auto", "eval_every=2", "runtime.diagnostics_every=1")
    spared = fit(*settings)
    norms = spared.metric("diagnostics/gradient_norm/backbone.norm")
    assert [step for step, norm in norms.items() if norm == 0] == [1, 2, 3, 4]
    assert spared.weights(file="optimizers.safetensors")["adamw/backbone.norm.weight/step"] == 6
    with pytest.raises(Stopped):
        fit(*settings, folder="resumed", reporter=Onlooker(stop_after=2))
    assert fit(*settings, folder="resumed").result() == spared.result()
    monkeypatch.setattr(Stepper, "mode", "graphed")
    monkeypatch.setattr(fraud, "_MAX_KEPT_NUMBERS", 0)
    assert fit(*settings).result() == spared.result()


@pytest.mark.parametrize("stage", ["finetune"])
def test_a_frozen_head_waits_for_the_backbone_to_train(fit):
    start = fit("steps=0").weights()
    end = fit("freeze=^head", "backbone_lr_ratio=auto").weights()
    moved = {name.partition(".")[0] for name in start if not torch.equal(start[name], end[name])}
    assert moved == {"embedding", "backbone"}
