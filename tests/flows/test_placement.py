"""Stages on a work pool, started by `txnflow run` in a home that the worker shares."""

import shutil
from contextlib import contextmanager

import pytest

from support.commands import api, ask, started, task_states, wait_for
from support.pools import events_of, flow_runs_on, new_name, new_pool, state_names
from txnflow.errors import MismatchError
from txnflow.store.checkpoints import CHECKPOINTS
from txnflow.store.runs import Run


def on_pool(pool, stage="pretrain"):
    return [f"--set=name={new_name()}", f"--set=runtime.work_pools={{{stage}: {pool}}}"]


@contextmanager
def worker_of(pool, folder):
    arguments = ["worker", "start", "--pool", pool, "--type", "process"]
    with started(folder, *arguments, module="prefect", PREFECT_WORKER_QUERY_SECONDS="1") as worker:
        yield worker


def test_a_missing_pool_is_refused_before_any_stage(project, own_server, capfd):
    code, answer = ask(capfd, "run", project.config, *on_pool("absent"))

    assert code == 2 and 'no work pool "absent"' in answer["error"]["message"]
    assert {stage["status"] for stage in answer["stages"].values()} == {"pending"}


@pytest.mark.slow
def test_the_embedded_server_is_refused(project, embedded):
    with started(project.folder, "run", project.config, *on_pool("gpu"), "--json") as command:
        assert command.finish() == 2
    assert "PREFECT_API_URL" in command.answer()["error"]["message"]


def test_a_worker_that_would_compute_something_else_refuses_the_stage(finished_run, own_server, tmp_path):
    from txnflow.flows.placement import stage

    shutil.copytree(finished_run.home.path, tmp_path / "home")
    state = stage(str(tmp_path / "home"), finished_run.id, "pretrain", "0" * 20, return_state=True)
    assert state.name == MismatchError.__name__ and "same txnflow on all workers" in state.message


@pytest.mark.slow
def test_a_nan_on_a_pool_is_the_runs_own_error_and_is_not_retried(project, own_server, capfd):
    pool = new_pool(own_server)
    diverging = ["--set=pretrain.optimizer=adamw", "--set=pretrain.lr=1e30", "--set=pretrain.clip_norm=null"]
    with worker_of(pool, project.folder):
        code, answer = ask(capfd, "run", project.config, *on_pool(pool), *diverging)

    assert (code, answer["error"]["kind"]) == (1, "diverged"), answer
    [subflow] = flow_runs_on(own_server, pool)
    assert state_names(own_server, subflow["id"]) == ["Running", "DivergedError"]
    [event] = wait_for(lambda: events_of(own_server, "txnflow.run.failed", f"txnflow.run.{answer['run']}"), "the event")
    assert event["payload"]["kind"] == "diverged"


@pytest.mark.slow
def test_a_resumed_run_adopts_its_stage_and_a_stopped_one_cancels_it(project, own_server):
    pool = new_pool(own_server)
    with started(project.folder, "run", project.config, *on_pool(pool), "--set=pretrain.steps=21") as command:
        [subflow] = command.wait_for(lambda: flow_runs_on(own_server, pool), "the subflow")
    [run] = Run.all(project.home)
    assert api(own_server, f"task_runs/{subflow['parent_task_run_id']}")["flow_run_id"] == run.record().flow_runs[0]

    with started(project.folder, "resume") as command:
        command.wait_for(lambda: "waiting for a worker" in command.err.read_text(), "the wait")
        command.process.terminate()
        assert command.finish() == 143

    assert [(found["id"], found["state_name"]) for found in flow_runs_on(own_server, pool)] == [
        (subflow["id"], "Cancelled")
    ]
    assert task_states(own_server, run.record().flow_runs[0])["pretrain"] == "Crashed"


@pytest.mark.slow
def test_a_preempted_stage_saves_and_goes_on(project, own_server):
    pool = new_pool(own_server)
    settings = ["--set=pretrain.steps=300", "--set=pretrain.eval_every=100", "--until=pretrain", "--json"]
    with (
        worker_of(pool, project.folder) as worker,
        started(project.folder, "run", project.config, *on_pool(pool), *settings) as command,
    ):
        [subflow] = command.wait_for(lambda: flow_runs_on(own_server, pool), "the subflow")
        folder = Run.all(project.home)[0].stage_folder("pretrain")
        command.wait_for(lambda: list(folder.glob(f"{CHECKPOINTS}/step*")), "a checkpoint")
        [flow] = [process for process in worker.family() if "prefect.engine" in process.cmdline()]
        flow.terminate()
        assert command.finish() == 0, command.err.read_text()

    assert command.answer()["stages"]["pretrain"]["status"] == "resumed"
    assert state_names(own_server, subflow["id"]) == ["Running", "Crashed", "AwaitingRetry", "Running", "Resumed"]
