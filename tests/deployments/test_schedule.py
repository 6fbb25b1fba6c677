import os
import signal

import pytest

from support.commands import api, ask, started, wait_for
from txnflow.training.store.outline import checkpoints_in
from txnflow.training.store.runs import Run
from txnflow.training.tracking.registry import champion_of


@pytest.mark.slow
def test_a_cron_tick_trains_a_model_even_if_everything_is_killed_on_the_way(project, embedded, capfd):
    home = project.home
    settings = ["finetune.steps=300", "finetune.eval_every=300", "promotion.enabled=true"]
    arguments = ["schedule", project.config, *(f"--set={setting}" for setting in settings), "--json"]

    def has_checkpoint():
        folders = [run.stage_folder("finetune") for run in Run.all(home)]
        return any(folder and checkpoints_in(folder) for folder in folders)

    with started(project.folder, *arguments, "--cron", "* * * * *") as schedule:
        assert schedule.wait_for_answer()["deployment"] == "txnflow-retrain/small"
        code, answer = ask(capfd, *arguments, "--cron", "* * * * *")
        assert code == 1 and "already scheduled" in answer["error"]["message"]
        schedule.wait_for(has_checkpoint, "a cron tick to reach a checkpoint")
        schedule.kill_family()
    (run,) = Run.all(home)
    (killed,) = run.record().flow_runs
    wait_for(lambda: not run.lock.is_held(), "the kernel to release the dead run's lock", seconds=30)
    assert (run.record().state, run.record().stages["finetune"].status) == ("crashed", "failed")

    # With a cron that is not due, whatever runs now is the recovery.
    with started(project.folder, *arguments, "--cron", "0 0 29 2 *") as schedule:
        answer = schedule.wait_for_answer()
        url, deployment = answer["api_url"].removesuffix("/api"), answer["url"].rpartition("/")[2]
        assert api(url, f"flow_runs/{killed}")["state_name"] == "Crashed"
        schedule.wait_for(lambda: len(run.record().flow_runs) == 2, "the killed run to be taken up")
        overlapping = api(url, f"deployments/{deployment}/create_flow_run", {"state": {"type": "SCHEDULED"}})["id"]
        schedule.wait_for(lambda: "small@v1 is the new champion" in schedule.err.read_text(), "the decision")
        assert api(url, f"flow_runs/{overlapping}")["state_name"] == "Cancelled"
        assert api(url, f"flow_runs/{run.record().flow_runs[1]}")["state_name"] == "Promoted"

        os.killpg(schedule.process.pid, signal.SIGINT)
        assert schedule.finish() == 130
        assert schedule.family() == []
    assert Run.all(home) == [run]
    assert run.record().stages["finetune"].status == "resumed"
    assert champion_of(home, run.config).run == run.id
