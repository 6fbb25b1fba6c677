"""One run is stopped in every way there is, and continued each time."""

import json
import os
import signal

import pytest

from support.commands import api, started, task_states, wait_for
from txnflow.ops.tracking.client import open_client
from txnflow.store.checkpoints import checkpoints_in, step_of
from txnflow.store.progress import read_journal
from txnflow.store.runs import Run

# So long that it never ends, and with no checkpoint but those that a stop asks for.
ENDLESS = ["--set", "pretrain.steps=1000000", "--set", "runtime.checkpoint_every=1000000"]
ONE_AT_A_TIME = ["--set", "runtime.parallel=1"]


def logged_step(home):
    runs = Run.all(home)
    folder = runs[0].stage_folder("pretrain") if runs else None
    return max((line["step"] for line in read_journal(folder)), default=0) if folder else 0


def saved_step(run):
    return step_of(checkpoints_in(run.stage_folder("pretrain"))[-1])


def wait_for_training(command, home, after):
    return command.wait_for(lambda: (step := logged_step(home)) > after and step, "a training step")


@pytest.mark.slow
def test_every_stop_saves_and_leaves_true_states(project, embedded):
    home = project.home

    with started(project.folder, "run", project.config, *ENDLESS, *ONE_AT_A_TIME, "--json") as command:
        seen = wait_for_training(command, home, 0)
        os.killpg(command.process.pid, signal.SIGINT)
        assert command.finish() == 130
        assert command.family() == []
        (run,) = Run.all(home)
        assert f"txnflow resume {run.id}" in command.answer()["error"]["message"]
        assert command.answer()["stages"]["pretrain"]["status"] == "stopped"
        assert "Traceback" not in command.err.read_text()
    assert saved_step(run) >= seen

    with embedded.using() as url:

        def newest_flow_run():
            return run.record().flow_runs[-1]

        def state(flow_run):
            return api(url, f"flow_runs/{flow_run}")["state_name"]

        assert state(newest_flow_run()) == "Cancelled"
        assert task_states(url, newest_flow_run()) == {"ingest": "Reused", "prepare": "Reused", "pretrain": "Cancelled"}

        with started(project.folder, "resume") as command:
            wait_for_training(command, home, saved_step(run))
            command.process.kill()
            wait_for(lambda: not command.family(), "the children of a killed command to end")
        killed = newest_flow_run()
        assert (run.record().state, state(killed)) == ("crashed", "Running")

        with started(project.folder, "resume", "--set", "runtime.log_every=5") as command:
            seen = wait_for_training(command, home, logged_step(home))
            command.process.terminate()
            assert command.finish() == 143
            assert command.family() == []
        assert saved_step(run) >= seen
        assert (state(killed), state(newest_flow_run())) == ("Crashed", "Cancelled")
        assert task_states(url, killed)["pretrain"] == "Crashed"

        with started(project.folder, "resume", "--json") as command:
            seen = wait_for_training(command, home, saved_step(run))
            api(url, f"flow_runs/{newest_flow_run()}/set_state", {"state": {"type": "CANCELLING"}})
            assert command.finish() == 143
            assert command.family() == []
            assert "cancelled in Prefect" in json.loads(command.out.read_text())["error"]["message"]
        assert saved_step(run) >= seen
        assert (run.record().state, state(newest_flow_run())) == ("stopped", "Cancelled")

    client = open_client(home)
    tracked = client.search_runs([client.get_experiment_by_name("small").experiment_id])
    assert sorted(found.info.run_name for found in tracked) == [run.id, "ingest", "prepare", "pretrain"]
    pretrain = next(found for found in tracked if found.info.run_name == "pretrain")
    steps = [point.step for point in client.get_metric_history(pretrain.info.run_id, "train/loss")]
    assert steps and len(steps) == len(set(steps))
