"""SIGKILL, with real processes. benchmarks/kills.py does the same a hundred times."""

import json
import random
import shutil
import time
from contextlib import suppress

import psutil
import pytest

from support.commands import started, wait_for
from support.stages import STAGES, run_here
from support.tables import small_config
from support.training import Trained
from txnflow.errors import DivergedError
from txnflow.pipeline.child import PROCESS_NAME
from txnflow.pipeline.runner import run_stages
from txnflow.store.checkpoints import checkpoints_in
from txnflow.store.home import Home
from txnflow.store.runs import Run

HARD_TO_RESUME = [
    *("pretrain.steps=200", "pretrain.dropout=0.1", "pretrain.optimizer=muon"),
    *("finetune.steps=200", "finetune.precision=fp16", "finetune.lr=0.05", "finetune.clip_norm=null"),
    *("finetune.plateau={action: reduce_lr, patience: 1, min_delta: 1, max_actions: 99}", "features.bins=16"),
    *("runtime.checkpoint_every=3", "runtime.retries=3", "runtime.parallel=1"),
]


def outcome(folders):
    return [Trained(folders[stage]).result() for stage in ("pretrain", "finetune")], (
        folders["evaluate"] / "predictions.parquet"
    ).read_bytes()


def worker_of(processes):
    for process in processes:
        with suppress(psutil.Error):
            if process.name() == PROCESS_NAME and process.status() != psutil.STATUS_ZOMBIE:
                return process
    return None


@pytest.mark.slow
def test_a_run_that_is_killed_in_every_stage_resumes_to_identical_weights_and_predictions(
    project, own_server, tmp_path
):
    config = small_config(project.folder, *HARD_TO_RESUME)
    calm = {stage: result.path for stage, result in run_here(Home(tmp_path / "calm"), config, "evaluate").items()}
    assert Trained(calm["finetune"]).progress.rate_cuts
    shutil.rmtree(project.home.store / "ingest")
    run, chance = Run.create(project.home, config), random.Random(0)

    def has_begun(stage):
        folder = run.stage_folder(stage)
        return folder and (folder / ".live.json").exists()

    def is_saving(stage):
        """Spins, because a save takes a few milliseconds."""
        folder = run.stage_folder(stage)
        if not (folder and checkpoints_in(folder)):
            return False
        return any((folder / "checkpoints" / ".writing").exists() for _ in range(20_000))

    def kill_child(command, stage, when):
        """Polls often, because a small stage takes a tenth of a second."""
        while not has_begun(stage):
            assert command.process.poll() is None, command.err.read_text()
            time.sleep(0.005)
        child = worker_of(psutil.Process(command.process.pid).children(recursive=True))
        command.wait_for(lambda: when(stage), f"the moment in {stage}")
        child.kill()

    with started(tmp_path, "resume", run.id) as command:
        kill_child(command, "ingest", has_begun)
        kill_child(command, "prepare", has_begun)
        kill_child(command, "pretrain", is_saving)
        command.wait_for(lambda: is_saving("finetune"), "a save in finetune")
        time.sleep(chance.uniform(0, 0.05))
        command.process.kill()
        wait_for(lambda: not command.family(), "every process to end with the command", seconds=60)
    record = run.record()
    assert (record.state, record.stages["pretrain"].status, record.stages["finetune"].status) == (
        "crashed",
        "resumed",
        "failed",
    )

    with started(tmp_path, "resume", "--json") as command:
        kill_child(command, "baseline", has_begun)
        kill_child(command, "evaluate", has_begun)
        kill_child(command, "report", has_begun)
        assert command.finish() == 0, command.err.read_text()
        statuses = [command.answer()["stages"][stage]["status"] for stage in STAGES]
    assert statuses == ["reused", "reused", "reused", "resumed", "computed", "computed", "computed"]
    assert outcome({stage: run.stage_folder(stage) for stage in STAGES}) == outcome(calm)


def test_a_divergence_is_not_retried_and_the_run_says_why_it_failed(finished_run, tmp_path):
    home = Home(tmp_path / "home")
    shutil.copytree(finished_run.home.store, home.store)
    run = Run.create(home, small_config(tmp_path, "finetune.lr=1e30"))
    with pytest.raises(DivergedError):
        run_stages(run)
    folder, record = run.stage_folder("finetune"), run.record()
    assert (folder / "stage.log").read_text().count("started") == 1
    step = json.loads((folder / "dump" / "dump.json").read_text())["step"]
    assert (record.state, record.stages["finetune"].status) == ("failed", "failed")
    assert f"finetune diverged at step {step}" in record.stages["finetune"].reason
