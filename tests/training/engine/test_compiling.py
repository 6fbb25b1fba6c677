import csv
import shutil

import pytest
import torch

from support.commands import ask
from support.tables import small_config_file
from support.training import Onlooker, largest_difference
from txnflow.errors import Stopped
from txnflow.training.engine.forward import autocast, compile_losses, keep_in_fp32, repays_compiling

needs_compiler = pytest.mark.skipif(not (shutil.which("g++") or shutil.which("clang++")), reason="no C++ compiler")


@needs_compiler
@pytest.mark.parametrize("stage", ["pretrain"])
@pytest.mark.slow
def test_a_compiled_stage_follows_the_eager_one_and_their_checkpoints_are_interchangeable(fit):
    eager, onlooker = fit("steps=9"), Onlooker()
    for after, choice in ((2, "off"), (5, "on")):
        with pytest.raises(Stopped):
            fit("steps=9", f"runtime.compile={choice}", folder="mixed", reporter=Onlooker(stop_after=after))
    mixed = fit("steps=9", folder="mixed", reporter=onlooker)
    assert "mode was compiled and is eager" in onlooker.warnings[0]
    assert mixed.column("loss") == pytest.approx(eager.column("loss"), rel=1e-4)
    assert largest_difference(mixed.weights(), eager.weights()) < 1e-3


@needs_compiler
@pytest.mark.slow
def test_a_module_kept_in_fp32_has_fp32_gradients_when_compiled():
    device, network, x = torch.device("cpu"), torch.nn.Sequential(torch.nn.Linear(32, 32)), torch.randn(64, 32)

    def losses(batch):
        return network(batch).square().sum()

    (exact,) = torch.autograd.grad(losses(x), network[0].weight)
    keep_in_fp32(network, ["0"], "pretrain")
    with autocast(torch.bfloat16, device):
        loss = compile_losses(losses)(x)
    torch.testing.assert_close(torch.autograd.grad(loss, network[0].weight)[0], exact, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("stage", ["finetune"])
@pytest.mark.slow
def test_without_a_compiler_training_goes_on_with_a_warning(fit, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    onlooker = Onlooker()
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "no-such-compiler"),)}):
        trained = fit("runtime.compile=on", "freeze=^(embedding|backbone)", reporter=onlooker)
    assert "Training without compiling" in onlooker.warnings[0]
    assert trained.result() == fit("freeze=^(embedding|backbone)").result()


@pytest.mark.parametrize(
    ("device", "steps", "repays"),
    [("cpu", 1_000, False), ("cpu", 50_000, True), ("cuda", 500, False), ("cuda", 50_000, True)],
)
def test_auto_compiles_only_a_stage_that_is_long_enough(device, steps, repays):
    assert repays_compiling(torch.device(device), parameters=120_000, blocks=3, events=2048, steps=steps) == repays


@pytest.mark.slow
def test_compare_trains_both_sides_afresh_and_reports_their_difference(finished_run, tmp_path, capfd):
    shutil.copytree(finished_run.home.store, tmp_path / "home" / "store")
    arguments = [
        small_config_file(tmp_path),
        "--home",
        tmp_path / "home",
        "--steps",
        20,
        "-b",
        "pretrain.optimizer=adamw",
    ]
    code, found = ask(capfd, "compare", *arguments)
    assert code == 0, found
    losses = {}
    for side in "ab":
        with open(found[side]["steps_csv"]) as file:  # noqa: PTH123
            losses[side] = [float(row["loss"]) for row in csv.DictReader(file)]
    assert len(losses["a"]) == 20
    assert losses["a"][0] == losses["b"][0]
    assert found["largest_loss_difference"] == max(abs(a - b) for a, b in zip(*losses.values(), strict=True)) > 0
    assert found["speedup"] == found["a"]["step_time_ms"] / found["b"]["step_time_ms"]
    assert next((tmp_path / "home").glob("comparisons/*/comparison.png")).read_bytes().startswith(b"\x89PNG")
    assert len(list((tmp_path / "home" / "store" / "pretrain").glob("*/manifest.json"))) == 1
