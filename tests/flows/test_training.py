import shutil
import signal
import threading
from contextlib import suppress

import psutil
import pytest

from support.commands import api, ask, read, task_states, wait_for
from support.stages import STAGES
from txnflow.ops.tracking.client import open_client
from txnflow.pipeline.child import PROCESS_NAME
from txnflow.store.runs import Run

pytestmark = pytest.mark.usefixtures("own_server")


def statuses(answer):
    return [answer["stages"][stage]["status"] for stage in STAGES]


def test_a_second_run_reuses_every_stage_and_publishes_what_it_made(project, prefect_url, capfd):
    code, answer = ask(capfd, "run", project.config, "--set", "name=Cards <b>/EU")

    assert code == 0
    assert statuses(answer) == ["reused"] * 7
    run = Run.open(project.home, answer["run"])
    assert answer["run_dir"] == str(run.folder)
    assert answer["stages"]["finetune"]["path"] == str(run.stage_folder("finetune"))

    (flow_run,) = run.record().flow_runs
    assert api(prefect_url, f"flow_runs/{flow_run}")["state_name"] == "Completed"
    assert task_states(prefect_url, flow_run) == dict.fromkeys(STAGES, "Reused")
    tasks = api(prefect_url, "task_runs/filter", {"flow_runs": {"id": {"any_": [flow_run]}}})
    names = {task["id"]: task["name"] for task in tasks}
    edges = {
        task["name"]: {names[earlier["id"]] for earlier in task["task_inputs"]["wait_for"]}
        for task in tasks
        if task["name"] != "ingest"
    }
    assert edges["finetune"] == {"prepare", "pretrain"} and edges["prepare"] == {"ingest"}
    of_this_run = {
        "filter": {"resource": {"id": [f"txnflow.run.{run.id}"]}, "event": {"name": ["txnflow.stage.completed"]}}
    }
    wait_for(
        lambda: api(prefect_url, "events/filter", of_this_run)["total"] == len(STAGES), "an event of each stage", 30
    )
    found = api(prefect_url, "artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [flow_run]}}})
    artifacts = {artifact["key"].removeprefix("cards-b-eu-"): artifact["data"] for artifact in found}
    assert set(artifacts) == {"ingest", "prepare", "pretrain", "finetune", "baseline", "metrics", "report"}
    _, inspected = ask(capfd, "inspect", run.id)
    assert inspected["fingerprints"]["tokenizer"]["digest"] in artifacts["finetune"]
    assert f"{answer['test']['gbdt']['average_precision']:.4f}" in artifacts["metrics"]
    assert answer["report"] in artifacts["report"] and answer["links"]["mlflow"] in artifacts["report"]

    client = open_client(project.home)
    parent = client.get_run(answer["links"]["mlflow"].rpartition("/")[2])
    assert parent.info.status == "FINISHED" and parent.data.tags["txnflow.flow_run"].endswith(flow_run)
    (version,) = client.search_model_versions()
    assert (answer["model"], version.run_id) == (f"{version.name}@v1", parent.info.run_id)
    assert parent.data.metrics["test/gbdt/average_precision"] == answer["test"]["gbdt"]["average_precision"]
    children = client.search_runs([parent.info.experiment_id], f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    assert sorted(child.info.run_name for child in children) == sorted(STAGES)

    assert ask(capfd, "resume") == (0, {"run": None, "run_dir": None, "stages": {}})
    code, text = read(capfd, "resume", run.id)
    assert code == 0 and "Nothing to resume" in text and run.record().flow_runs == [flow_run]


@pytest.mark.slow
def test_a_run_ended_by_until_resumes_with_its_own_data(project, capfd):
    code, text = read(capfd, "run", project.config, "--until", "pretrain")
    (run,) = Run.all(project.home)
    assert code == 0
    assert "finetune  skipped" in text and f"txnflow resume {run.id}" in text

    (project.folder / "payments.parquet").unlink()
    code, answer = ask(capfd, "resume", "--set", "runtime.retries=0")
    assert (code, answer["run"], statuses(answer)) == (0, run.id, ["reused"] * 7)
    assert Run.open(project.home, run.id).config.runtime.retries == 0


def test_bad_data_fails_once_and_says_why(project, prefect_url, capfd):
    code, answer = ask(capfd, "run", project.config, "--set", "data.entity=nobody")

    assert code == 2
    assert "nobody" in answer["error"]["message"] and "resume" not in answer["error"]["message"]
    (flow_run,) = Run.open(project.home, answer["run"]).record().flow_runs
    assert api(prefect_url, f"flow_runs/{flow_run}")["state_name"] == "Failed"
    (task,) = api(prefect_url, "task_runs/filter", {"flow_runs": {"id": {"any_": [flow_run]}}})
    assert (task["state_name"], task["run_count"]) == ("Failed", 1)
    assert "nobody" in read(capfd, "status")[1]


def kill_next_stage_process():
    def find():
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if child.status() != psutil.STATUS_ZOMBIE and child.name() == PROCESS_NAME:
                    return child

    thread = threading.Thread(target=lambda: wait_for(find, "a stage's process").send_signal(signal.SIGKILL))
    thread.start()
    return thread


@pytest.mark.slow
def test_a_killed_stage_is_retried(project, prefect_url, capfd):
    shutil.rmtree(project.home.store / "report")
    killer = kill_next_stage_process()
    code, text = read(capfd, "run", project.config)
    killer.join()

    assert code == 0
    assert "killed by SIGKILL" in text and "Trying report again" in text and "average precision" in text
    (flow_run,) = Run.all(project.home)[0].record().flow_runs
    tasks = api(prefect_url, "task_runs/filter", {"flow_runs": {"id": {"any_": [flow_run]}}})
    assert {task["name"]: task["run_count"] for task in tasks} == dict.fromkeys(STAGES, 1) | {"report": 2}


@pytest.mark.slow
def test_a_subflow_that_is_retried_from_prefect_continues_its_run(project, prefect_url, capfd):
    from prefect import flow, get_client
    from prefect.flow_engine import run_flow
    from prefect.states import Scheduled

    from txnflow.flows.training import train

    @flow
    def users_own():
        return train(str(project.config), ["runtime.retries=0"], return_state=True).name

    shutil.rmtree(project.home.store / "report")
    killer = kill_next_stage_process()
    assert users_own() == "Failed"
    killer.join()
    (run,) = Run.all(project.home)
    (flow_run,) = run.record().flow_runs
    assert api(prefect_url, f"flow_runs/{flow_run}")["parent_task_run_id"]
    assert "report    failed: report was killed by SIGKILL" in read(capfd, "status", run.id)[1]

    with get_client(sync_client=True) as client:  # what the Retry button and a worker do
        client.set_flow_run_state(flow_run, Scheduled(name="AwaitingRetry"), force=True)
        retried = client.read_flow_run(flow_run)
    answer = run_flow(train, flow_run=retried, parameters=retried.parameters)

    assert Run.all(project.home) == [run]
    assert statuses(answer) == ["reused"] * 6 + ["computed"]
