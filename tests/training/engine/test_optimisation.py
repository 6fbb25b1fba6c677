import json
import math

import pytest
import torch
from safetensors.torch import load_file

from support.training import Onlooker, largest_difference
from txnflow.errors import ConfigError
from txnflow.training.engine.optimizers import muon
from txnflow.training.model.lfm2 import Lfm2

FLAT = ("warmup_steps=0", "min_lr_ratio=1")
NO_GAIN_COUNTS = ("eval_every=2", "plateau.patience=2", "plateau.min_delta=100")
# Set from the data before training, and stored with the weights.
BUFFERS = {f"head.pieces.{name}" for name in ("starts", "slopes", "means", "gains")}


def never_trained(stage):
    """Fine-tuning keeps the pretrained next-event head as it is, to measure surprise."""
    return BUFFERS | ({"next_event.weight", "next_event.bias"} if stage == "finetune" else set())


def test_training_lowers_the_validation_loss(fit):
    losses = fit("steps=40", "eval_every=5", "lr=0.01", "plateau.action=none").metric("validation/loss")
    assert losses[40] < 0.95 * losses[5]


def test_the_seed_decides_everything(fit):
    assert fit("dropout=0.2").result() == fit("dropout=0.2").result()
    assert fit("dropout=0.2").column("loss") != fit().column("loss") != fit("seed=1").column("loss")


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        (["warmup_steps=2"], [0.5, 1, *(0.1 + 0.45 * (1 + math.cos(math.pi * n / 4)) for n in (1, 2, 3, 4))]),
        (["warmup_ratio=0.5", "schedule=linear", "min_lr_ratio=0.4"], [1 / 3, 2 / 3, 1, 0.8, 0.6, 0.4]),
        (["warmup_steps=0", "schedule=constant", "warmdown_ratio=0.34"], [1, 1, 1, 1, 0.55, 0.1]),
    ],
)
def test_the_rate_follows_its_schedule(fit, settings, shares):
    assert fit("lr=0.01", *settings).column("lr") == pytest.approx([0.01 * share for share in shares])


def test_the_scheduled_rate_is_the_one_that_is_applied(fit):
    # Adam's first update moves every weight that has a gradient by the rate.
    moved = largest_difference(
        fit("steps=0").weights(), fit("steps=1", "lr=0.01", "warmup_steps=4", "weight_decay=0").weights()
    )
    assert moved == pytest.approx(0.0025, rel=1e-3)


def test_decay_shrinks_matrices_and_spares_norms_and_biases(fit, stage):
    start = fit("steps=0").weights()
    plain, decayed = (fit("steps=1", "lr=0.01", *FLAT, f"weight_decay={decay}").weights() for decay in (0, 0.1))
    for name, weight in start.items():
        expected = (
            0.01 * 0.1 * weight if weight.ndim >= 2 and name not in never_trained(stage) else torch.zeros_like(weight)
        )
        torch.testing.assert_close(plain[name] - decayed[name], expected, atol=3e-7, rtol=0)


@pytest.mark.parametrize(("settings", "betas"), [([], (0.9, 0.95)), (["betas=[0.5,0.75]"], (0.5, 0.75))])
def test_gradients_are_clipped_by_their_global_norm_before_adam_averages_them(fit, settings, betas):
    state = fit("steps=1", "clip_norm=0.001", *settings).weights(file="optimizers.safetensors")
    first = sum(value.square().sum() for name, value in state.items() if name.endswith("/exp_avg")) ** 0.5
    second = sum(value.sum() for name, value in state.items() if name.endswith("/exp_avg_sq"))
    assert (float(first), float(second)) == pytest.approx(((1 - betas[0]) * 1e-3, (1 - betas[1]) * 1e-6), rel=1e-3)


def test_muon_takes_the_hidden_matrices_at_its_own_rate(fit, stage):
    start = fit("steps=0").weights()
    slow, fast = (fit("steps=1", "optimizer=muon", *FLAT, f"muon_lr={rate}").weights() for rate in (0.01, 0.03))
    for name, weight in start.items():
        hidden = name.startswith("backbone.") and "_proj." in name
        torch.testing.assert_close(fast[name] - weight, (slow[name] - weight) * (3 if hidden else 1), atol=1e-6, rtol=0)
        assert torch.equal(slow[name], weight) == (name in never_trained(stage))


def test_muon_agrees_with_torchs():
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.ones(24, 8)) for _ in range(2))
    momentum, reference = torch.zeros(24, 8), torch.optim.Muon([theirs], lr=0.1, weight_decay=0.1)
    for _ in range(3):
        theirs.grad = torch.randn(24, 8)
        muon([ours.detach()], [momentum], [theirs.grad.clone()], torch.tensor(0.1), 0.1, torch.tensor(False))
        reference.step()
    assert (ours - 1).abs().max() > 0.1
    torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0)  # torch's works in bf16


def test_a_length_in_epochs_is_that_many_passes(fit):
    one, three = fit("epochs=1").progress, fit("epochs=3", "plateau.action=none").progress
    assert 1 <= one.epoch < 1 + 1 / (one.step - 1)
    assert 3 * one.step - 3 < three.step <= 3 * one.step


@pytest.mark.parametrize(("setting", "windows"), [("micro_batch=3", [3, 3, 3]), ("accumulation=4", [2, 2, 2, 2])])
def test_micro_batches_add_up_to_the_same_global_batch(fit, after_each_forward, setting, windows):
    whole, seen = fit("dropout=0.2"), []
    after_each_forward(
        lambda module, _, out: seen.append(len(out)) if isinstance(module, Lfm2) and out.requires_grad else None
    )
    sliced = fit("dropout=0.2", f"runtime.{setting}")
    assert seen == windows * 6
    assert sliced.column("loss") == pytest.approx(whole.column("loss"), rel=1e-5)
    assert largest_difference(sliced.weights(), whole.weights()) < 1e-4


def test_auto_fits_the_micro_batch_to_the_memory_limit(fit):
    large = ("steps=1", "batch_size=128", "eval_batches=1", "train_eval_batches=1", "model.window=256")
    assert fit(*large, "runtime.memory_limit=200MB").progress.environment["micro-batch"] < 128
    assert fit().progress.environment["micro-batch"] == 8


def test_running_out_of_memory_halves_the_micro_batch_and_keeps_the_global_one(fit, after_each_forward):
    whole, onlooker = fit(), Onlooker()

    def crowd(module, inputs, output):
        if isinstance(module, Lfm2) and output.requires_grad and onlooker.step >= 3 and len(output) > 2:
            torch.empty(2**60, dtype=torch.uint8)

    after_each_forward(crowd)
    halved = fit(reporter=onlooker)
    assert [warning[:39] for warning in onlooker.warnings] == [
        f"Out of memory: the micro-batch is now {n}" for n in (4, 2)
    ]
    assert halved.column("loss") == pytest.approx(whole.column("loss"), rel=1e-5)


def test_a_plateau_stops_early_and_the_best_step_is_handed_on(fit):
    trained = fit("steps=50", "weight_averaging=0", *NO_GAIN_COUNTS)
    progress = trained.progress
    assert (progress.step, progress.best.step, progress.steps_since_best, progress.stopped_early) == (6, 2, 4, True)
    best = trained.folder / "checkpoints" / "step-2" / "model.safetensors"
    assert (trained.folder / "model.safetensors").read_bytes() == best.read_bytes()


def test_the_best_step_is_the_one_with_the_best_validation(fit, stage):
    trained = fit("steps=30", "eval_every=2", "lr=0.2", *FLAT, "plateau.action=none")
    values = trained.metric("validation/loss" if stage == "pretrain" else "validation/calibrated_loss")
    assert trained.progress.best.step == min(values, key=values.get)


def test_a_plateau_can_cut_the_rate(fit):
    trained = fit("steps=50", "lr=0.01", *FLAT, *NO_GAIN_COUNTS, "plateau.action=reduce_lr", "plateau.max_actions=2")
    assert trained.progress.rate_cuts == [6, 10]
    assert trained.column("lr") == pytest.approx([0.01] * 6 + [0.005] * 4 + [0.0025] * 4)


def test_a_plateau_can_grow_the_batch_by_accumulation(fit):
    progress = fit("steps=8", *NO_GAIN_COUNTS, "plateau.action=grow_batch", "plateau.factor=3").progress
    assert (progress.batch_increases, progress.batch_size, progress.windows) == ([6], 24, 6 * 8 + 2 * 24)
    assert progress.environment["micro-batch"] == 8


def test_frozen_parameters_stay_as_they_are_and_are_counted(fit, stage):
    start, trained = fit("steps=0").weights(), fit(r"freeze=['^embedding', 'blocks\.0\.']")
    start, end = {name: weight for name, weight in start.items() if name not in BUFFERS}, trained.weights()
    frozen = {name for name, weight in start.items() if torch.equal(weight, end[name])}
    matched = {name for name in start if name.startswith(("embedding.", "backbone.blocks.0."))}
    assert frozen == matched | (never_trained(stage) - BUFFERS)
    summary = json.loads((trained.folder / "summary.json").read_text())
    assert summary["parameters"] == sum(weight.numel() for weight in start.values())
    assert summary["parameters"] - summary["trainable_parameters"] == sum(start[name].numel() for name in frozen)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("freeze=bakbone", '"bakbone" matches nothing'), ("freeze=.", "nothing to train"), ("fp32_modules=x9", "x9")],
)
def test_a_useless_pattern_is_refused(fit, setting, message):
    with pytest.raises(ConfigError, match=message):
        fit(setting)


def test_a_kernel_that_is_not_deterministic_is_refused_warned_of_or_allowed(fit, after_each_forward, recwarn):
    def unrepeatable(module, inputs, output):
        torch.zeros(3).put_(torch.tensor([0, 0]), torch.ones(2))

    after_each_forward(unrepeatable)
    with pytest.raises(RuntimeError, match="deterministic"):
        fit("steps=1")
    fit("steps=1", "runtime.deterministic=off")
    assert not [warning for warning in recwarn if "deterministic" in str(warning.message)]
    with pytest.warns(UserWarning, match="deterministic"):
        fit("steps=1", "runtime.deterministic=warn")


def test_the_weights_that_are_handed_on_are_a_moving_average_of_those_that_train(fit):
    plain = fit("weight_averaging=0", "runtime.checkpoint_every=1", "runtime.keep_checkpoints=9")
    averaged, mean = fit("weight_averaging=0.3"), fit("steps=0").weights()
    assert largest_difference(averaged.weights(), plain.weights()) == 0
    for step, share in enumerate([9 / 10, 9 / 11, 9 / 12, 0.7, 0.7, 0.7], start=1):
        mean = {name: mean[name].lerp(weight, share) for name, weight in plain.weights(step).items()}
    assert (
        largest_difference(load_file(averaged.folder / "model.safetensors"), mean)
        < 1e-6
        < largest_difference(plain.weights(), mean)
    )


@pytest.mark.parametrize("stage", ["finetune"])
@pytest.mark.parametrize("setting", ["head_dropout=0", "fraud_share=0.75"])
def test_the_heads_own_settings_change_what_it_trains_on(fit, setting):
    assert fit("steps=1", setting).column("loss") != fit("steps=1").column("loss")


@pytest.mark.parametrize("stage", ["finetune"])
def test_a_pretrained_backbone_can_have_a_lower_rate_than_the_head(fit):
    start, moved = (
        fit("steps=0").weights(),
        fit("steps=1", "lr=0.01", *FLAT, "weight_decay=0", "backbone_lr_ratio=0.2").weights(),
    )
    for name, rate in (("embedding.table", 0.002), ("backbone.norm.weight", 0.002), ("head.bias", 0.01)):
        assert float((moved[name] - start[name]).abs().max()) == pytest.approx(rate, rel=1e-2)
