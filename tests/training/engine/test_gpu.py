"""The fast path on a GPU: bf16, compiled, replayed as CUDA graphs."""

import math

import pytest
import torch
from safetensors.torch import load_file

from support.training import Onlooker, Trained, largest_difference
from txnflow.training.engine.stepper import Stepper
from txnflow.training.errors import DivergedError, Stopped

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
FAST = ("runtime.device=cuda", "runtime.compile=on", "steps=40", "plateau.action=none")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_the_loss_curve_of_eager_fp32(fit, precision):
    onlooker = Onlooker()
    exact = fit(*FAST, "runtime.compile=off", "precision=fp32")
    fast = fit(*FAST, f"precision={precision}", "loss_scale=256", "runtime.micro_batch=4", watcher=onlooker)
    assert onlooker.warnings == []
    assert fast.column("loss") == pytest.approx(exact.column("loss"), rel=0.05)


def test_a_stopped_stage_resumes_to_identical_bits_and_can_finish_on_a_cpu(fit):
    settings = (*FAST, "dropout=0.1", "optimizer=muon")
    for folder in ("gpu", "cpu"):
        with pytest.raises(Stopped):
            fit(*settings, folder=folder, watcher=Onlooker(stop_after=17))
    assert fit(*settings, folder="gpu").result()[:3] == fit(*settings).result()[:3]
    assert fit(*settings, "runtime.device=cpu", "runtime.compile=off", folder="cpu").progress.step == 40


def test_an_overflow_under_the_graph_skips_the_update(fit, monkeypatch):
    monkeypatch.setattr("txnflow.training.engine.forward.FIRST_SCALE", 2.0**40)
    progress = fit(*FAST, "precision=fp16").progress
    assert progress.loss_scale.overflows > 0
    assert progress.windows == 8 * (40 + progress.loss_scale.overflows)


def test_a_nan_under_the_graph_never_reaches_the_weights(fit, monkeypatch, tmp_path):
    healthy, batch = fit(*FAST, "runtime.checkpoint_every=1", "runtime.keep_checkpoints=99"), Stepper.batch

    def spoilt(stepper, *arguments):
        made = batch(stepper, *arguments)
        return made | {"values": made["values"] * (math.nan if stepper.progress.step == 13 else 1)}

    monkeypatch.setattr(Stepper, "batch", spoilt)
    with pytest.raises(DivergedError, match="at step 14"):
        fit(*FAST, folder="out")
    assert Trained(tmp_path / "out").checkpoints == [10]
    assert largest_difference(load_file(tmp_path / "out" / "dump" / "model.safetensors"), healthy.weights(13)) == 0


def test_running_out_of_memory_recovers(fit):
    onlooker = Onlooker()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)
    try:
        large = ("steps=2", "batch_size=4096", "model.window=256", "runtime.micro_batch=4096")
        trained = fit("runtime.device=cuda", *large, watcher=onlooker)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory" in onlooker.warnings[0]
    assert trained.progress.windows == 2 * 4096
