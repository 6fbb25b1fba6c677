import json
import resource
import shutil
import signal

import pytest

from support.training import Onlooker, Trained
from txnflow.errors import FormatError, MismatchError, Stopped
from txnflow.pipeline.child import as_txnflow_error
from txnflow.store.manifest import read_manifest, verify
from txnflow.store.progress import Progress

PLATEAU = ("eval_every=2", "plateau.patience=2", "plateau.min_delta=100")


def interrupt(fit, settings, after, folder="out"):
    with pytest.raises(Stopped):
        fit(*settings, folder=folder, reporter=Onlooker(stop_after=after))


@pytest.mark.parametrize(
    "settings",
    [
        (
            "dropout=0.2",
            "optimizer=muon",
            "weight_averaging=0.9",
            "runtime.micro_batch=3",
            *PLATEAU,
            "plateau.action=reduce_lr",
        ),
        ("precision=fp16", "clip_norm=null", "lr=0.1", *PLATEAU, "plateau.action=grow_batch"),
    ],
    ids=["dropout, Muon and a rate cut", "fp16 and a growing batch"],
)
def test_a_stopped_stage_resumes_to_identical_bits(fit, tmp_path, monkeypatch, settings):
    monkeypatch.setattr("txnflow.training.engine.forward.FIRST_SCALE", 2.0**26)
    settings = ("steps=12", "runtime.diagnostics_every=4", *settings)
    for after in (1, 4, 7):
        interrupt(fit, settings, after)
        assert Trained(tmp_path / "out").checkpoints[-1] in (after, after + 1)  # the step may have overflowed
    onlooker, undisturbed = Onlooker(), fit(*settings)
    assert fit(*settings, folder="out", reporter=onlooker).result() == undisturbed.result()
    assert onlooker.warnings == []
    assert undisturbed.progress.rate_cuts or undisturbed.progress.loss_scale.overflows


def test_a_signal_breaks_off_a_long_validation_and_loses_one_step(fit, tmp_path, monkeypatch):
    class DuringValidation(Onlooker):
        def progress(self, done, total, doing="", events=None):
            self.stop_signal = signal.SIGTERM if doing == "validating" else None

    undisturbed = fit("eval_every=4")
    monkeypatch.setattr("txnflow.training.engine.loop._LONG_VALIDATION_SECONDS", 0)
    with pytest.raises(Stopped):
        fit("eval_every=4", folder="out", reporter=DuringValidation())
    stopped = Trained(tmp_path / "out")
    assert (stopped.checkpoints, stopped.metric("validation/loss")) == ([3], {})
    assert fit("eval_every=4", folder="out").result() == undisturbed.result()


def test_resuming_on_another_micro_batch_sees_the_same_batches_and_says_the_bits_may_differ(fit):
    interrupt(fit, (), after=2)
    onlooker = Onlooker()
    resumed = fit("runtime.micro_batch=2", folder="out", reporter=onlooker)
    assert "micro-batch was 8 and is 2" in onlooker.warnings[0]
    assert resumed.column("loss") == pytest.approx(fit().column("loss"), rel=1e-5)


def test_the_last_few_the_best_and_the_final_checkpoints_are_kept(fit):
    trained = fit("steps=13", *PLATEAU, "plateau.action=none", "runtime.checkpoint_every=3")
    manifests = {step: read_manifest(trained.folder / "checkpoints" / f"step-{step}") for step in trained.checkpoints}
    assert {step: manifest.tags for step, manifest in manifests.items()} == {2: ["best"], 9: [], 12: [], 13: ["final"]}
    assert manifests[13].parents[0].step == 12
    progress = Progress.read(trained.folder / "checkpoints" / "step-12" / "progress.json")
    assert progress.events.model_dump() == {"step": 128, "checkpoint": 3 * 128, "total": 12 * 128}
    assert progress.tokens.total == 7 * progress.events.total


def test_checkpoints_can_go_by_the_clock_or_by_the_epoch(fit):
    keep = ("runtime.keep_checkpoints=99", "eval_every=99")
    assert fit(*keep, "runtime.checkpoint_every=1h").checkpoints == [6]
    assert fit(*keep, "runtime.checkpoint_every=0.000001s").checkpoints == [1, 2, 3, 4, 5, 6]
    assert len(fit(*keep, "epochs=2", "runtime.checkpoints_per_epoch=3").checkpoints) == 6


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("stage", ["finetune"])
@pytest.mark.parametrize(
    ("file", "harm"),
    [
        ("model.safetensors", flip_a_bit),
        ("optimizers.safetensors", truncate),
        ("manifest.json", flip_a_bit),
        ("manifest.json", truncate),
        ("progress.json", lambda path: path.unlink()),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(fit, tmp_path, file, harm):
    settings, onlooker = ["runtime.checkpoint_every=2"], Onlooker()
    interrupt(fit, settings, after=3)
    harm(tmp_path / "out" / "checkpoints" / "step-4" / file)
    resumed = fit(*settings, folder="out", reporter=onlooker)
    assert "step-4 is damaged" in onlooker.warnings[0]
    assert "resumed from step-2" in (resumed.folder / "stage.log").read_text()
    assert resumed.result() == fit(*settings).result()


def test_a_checkpoint_of_a_newer_format_is_refused_and_left_alone(fit, tmp_path):
    interrupt(fit, (), after=2)
    manifest = tmp_path / "out" / "checkpoints" / "step-3" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(FormatError, match=r"step-3/manifest\.json has format 99"):
        fit(folder="out")
    assert manifest.exists()


@pytest.mark.parametrize("stage", ["pretrain"])
def test_a_checkpoint_of_another_architecture_is_refused_by_the_field_that_differs(fit, tmp_path):
    shutil.copytree(fit("model.mlp_width=48").folder, tmp_path / "out")
    with pytest.raises(MismatchError, match=r"architecture fingerprint: model\.mlp_width is 48 there and 32 here"):
        fit(folder="out")


def test_a_write_that_finds_no_room_is_explained_and_leaves_the_last_checkpoint_whole(fit, stage, tmp_path):
    settings = ["runtime.checkpoint_every=2"]
    interrupt(fit, settings, after=1)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(OSError) as failure:
            fit(*settings, folder="out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert "The disk is full" in str(as_txnflow_error(failure.value, stage, tmp_path))
    assert [folder.name for folder in (tmp_path / "out" / "checkpoints").iterdir()] == ["step-2"]
    verify(tmp_path / "out" / "checkpoints" / "step-2")
    assert fit(*settings, folder="out").result() == fit(*settings).result()
