import json
import math

import pytest
import torch
from safetensors.torch import load_file

from support.training import Onlooker, Trained, largest_difference
from txnflow.errors import DivergedError
from txnflow.training.engine import forward
from txnflow.training.model.lfm2 import Lfm2, ShortConv, SwiGLU


def spoil(onlooker, steps, how):
    """A hook that makes the loss or the gradient infinite, once at each of the given steps."""
    steps = list(steps)

    def hook(module, inputs, output):
        if isinstance(module, Lfm2) and output.requires_grad and len(output) > 1 and onlooker.step + 1 in steps:
            steps.remove(onlooker.step + 1)
            if how == "loss":
                return output * math.nan
            output.register_hook(lambda gradient: gradient * math.inf)
        return None

    return hook


@pytest.mark.parametrize(
    ("name", "dtype"), [("auto", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_each_precision_follows_fp32_over_fp32_weights(fit, after_each_forward, name, dtype):
    exact, types = fit("precision=fp32"), {ShortConv: set(), SwiGLU: set()}
    after_each_forward(lambda module, _, output: types.get(type(module), set()).add(getattr(output, "dtype", None)))
    mixed = fit(f"precision={name}", "loss_scale=256", "fp32_modules=mlp$")
    assert types == {ShortConv: {dtype}, SwiGLU: {torch.float32}}
    assert {weight.dtype for weight in mixed.weights().values()} == {torch.float32}
    assert mixed.column("loss") == pytest.approx(exact.column("loss"), rel=0.02)
    assert mixed.metric("train/gradient_norm") == pytest.approx(exact.metric("train/gradient_norm"), rel=0.1)


@pytest.mark.parametrize(("setting", "scale"), [("dynamic", 16_384), ("512", 512)])
def test_an_overflow_uses_up_its_batch_but_not_a_step_of_the_schedule(fit, after_each_forward, setting, scale):
    calm, onlooker = fit("precision=fp16", f"loss_scale={setting}", "fp32_modules=head$|next_event"), Onlooker()
    after_each_forward(spoil(onlooker, [3, 3], "gradient"))
    rough = fit("precision=fp16", f"loss_scale={setting}", "fp32_modules=head$|next_event", reporter=onlooker)
    assert (rough.column("step"), rough.column("lr")) == (calm.column("step"), calm.column("lr"))
    assert (rough.progress.windows, rough.progress.loss_scale.scale) == (8 * 8, scale)
    assert rough.column("loss")[:2] == calm.column("loss")[:2]
    assert rough.column("loss")[2] != calm.column("loss")[2]
    state = rough.weights(file="optimizers.safetensors")
    assert {float(value) for name, value in state.items() if name.endswith("/step")} == {6}


def test_the_loss_scale_grows_after_enough_clean_steps(fit, monkeypatch):
    monkeypatch.setattr(forward, "FIRST_SCALE", 8.0)
    monkeypatch.setattr(forward, "GROWTH_INTERVAL", 3)
    assert fit("precision=fp16").progress.loss_scale.scale == 32


def test_fifty_overflows_in_a_row_stop_the_stage(fit, tmp_path):
    with pytest.raises(DivergedError, match="overflowed 50 times in a row"):
        fit("precision=fp16", "loss_scale=1e30", folder="out")
    assert (tmp_path / "out" / "stage.log").read_text().count("fp16 overflow") == 50


@pytest.mark.parametrize(("how", "optimizer"), [("loss", "adamw"), ("gradient", "muon")])
def test_a_nan_reaches_neither_weights_nor_checkpoints_and_leaves_a_dump(
    fit, after_each_forward, tmp_path, how, optimizer
):
    settings = ("steps=12", f"optimizer={optimizer}", "runtime.keep_checkpoints=20")
    healthy, onlooker = fit(*settings, "runtime.checkpoint_every=1"), Onlooker()
    after_each_forward(spoil(onlooker, [6], how))
    with pytest.raises(DivergedError, match=f"at step 6: the {how} is not finite") as failure:
        fit(*settings, "runtime.checkpoint_every=4", folder="out", reporter=onlooker)
    assert not failure.value.retryable

    # Steps 7 and 8 ran before anyone looked at step 6, and must not have changed anything either.
    spoilt, dump = Trained(tmp_path / "out"), tmp_path / "out" / "dump"
    assert (spoilt.checkpoints, spoilt.column("step")) == ([4], [1, 2, 3, 4, 5])
    assert largest_difference(load_file(dump / "model.safetensors"), healthy.weights(5)) == 0
    facts = json.loads((dump / "dump.json").read_text())
    assert facts["step"] == 6
    assert {value == "nan" for value in facts["losses"].values()} == {how == "loss"}
    assert load_file(dump / "batch.safetensors")["tokens"].shape[:2] == (8, 16)


@pytest.mark.parametrize("stage", ["pretrain"])
def test_a_batch_of_visits_is_dumped_too(fit, tmp_path):
    with pytest.raises(DivergedError, match="pretrain diverged"):
        fit("lr=1e39", "model.position=visit", folder="out")
    assert "bag_tokens" in load_file(tmp_path / "out" / "dump" / "batch.safetensors")


def test_an_update_that_overflows_the_weights_is_not_saved(fit, tmp_path):
    with pytest.raises(DivergedError):
        fit("lr=1e39", "runtime.checkpoint_every=1", folder="out")
    assert Trained(tmp_path / "out").checkpoints == []
