import time
from pathlib import Path

import pytest

from support.commands import api, ask, read, started
from support.pools import flow_runs_on, new_name, new_pool
from txnflow.ops.tracking.client import open_client
from txnflow.pipeline.tuning.curves import validation_curve
from txnflow.pipeline.tuning.state import Search
from txnflow.store.checkpoints import checkpoints_in
from txnflow.store.runs import Run

pytestmark = [pytest.mark.usefixtures("own_server"), pytest.mark.slow]


def has_checkpoint(home, title):
    runs = (search.run_of(title) for search in Search.all(home) if (search.folder / "study.json").exists())
    folders = (run.stage_folder("finetune") for run in runs if run)
    return any(folder and checkpoints_in(folder) for folder in folders)


def test_a_killed_search_goes_on_from_its_checkpoints_and_is_one_tree_in_mlflow(project, prefect_url, capfd):
    # Both trials need one new backbone, and learn too slowly to lead.
    space = "tune.space={pretrain.lr: [0.002], finetune.lr: [1e-6, 1e-5], finetune.steps: [150]}"
    options = ["--set", space, "--set", "runtime.parallel=2", "--set", "finetune.plateau.action=none", "--budget", "1h"]
    with started(project.folder, "tune", project.config, "-o", "best.yaml", *options) as command:
        # The two run side by side, and either may get far ahead of the other.
        ahead, *_ = command.wait_for(
            lambda: [number for number in (1, 2) if has_checkpoint(project.home, f"trial {number}")], "a checkpoint"
        )
    killed_at = time.monotonic()
    [search] = Search.all(project.home)
    killed = ask(capfd, "status", search.id)[1]
    assert killed["state"] == "crashed"
    assert [trial["state"] for trial in killed["trials"]] == ["completed", "running", "running"]

    code, answer = ask(capfd, "resume")

    assert (code, answer["run"], answer["state"]) == (0, search.id, "completed")
    assert killed["spent_seconds"] < answer["spent_seconds"] < killed["spent_seconds"] + time.monotonic() - killed_at
    assert [trial["state"] for trial in answer["trials"]] == ["completed"] * 3
    first, second, third = (Run(project.home, trial["run"]).record() for trial in answer["trials"])
    assert len(first.flow_runs) == 1 and (first, second, third)[ahead].stages["finetune"].status == "resumed"
    assert second.stages["pretrain"].key == third.stages["pretrain"].key != first.stages["pretrain"].key
    assert api(prefect_url, f"flow_runs/{first.flow_runs[0]}")["parent_task_run_id"]
    assert (project.folder / "best.yaml").read_text() == Path(answer["best_config"]).read_text()

    client = open_client(project.home)
    mirrored = {
        run.info.run_name: run for run in client.search_runs([client.get_experiment_by_name("small").experiment_id])
    }
    parent = mirrored.pop(search.id)
    assert len(mirrored) == len(answer["trials"] + answer["repeats"]) and not client.search_registered_models()
    assert {run.data.tags["mlflow.parentRunId"] for run in mirrored.values()} == {parent.info.run_id}
    assert {run.info.status for run in (parent, *mirrored.values())} == {"FINISHED"}
    assert mirrored["trial 2"].data.metrics["validation/selected/average_precision"] == answer["trials"][2]["value"]
    assert "report.html" in {file.path for file in client.list_artifacts(parent.info.run_id)}

    code, text = read(capfd, "resume", search.id)
    assert code == 0 and "Nothing to resume" in text and f"{answer['best']['value']:.4f}" in text
    assert ask(capfd, "status")[1]["studies"] == [{"run": search.id, "name": "small", "state": "completed"}]


@pytest.mark.networked
def test_a_search_in_a_bucket_follows_its_trial_on_a_work_pool(project, prefect_url, worker, capfd):
    pool = new_pool(prefect_url)
    worker()
    arguments = ["worker", "start", "--pool", pool, "--type", "process"]
    with started(project.folder, *arguments, module="prefect", PREFECT_WORKER_QUERY_SECONDS="1"):
        home = worker()
        settings = [f"name={new_name()}", f"runtime.work_pools={{finetune: {pool}}}", "evaluate.gbdt.search=false"]
        options = [f"--set={setting}" for setting in (*settings, "tune.space={finetune.steps: [0]}")]
        code, answer = ask(capfd, "tune", project.config, "-o", project.folder / "best.yaml", "--home", home, *options)

    assert code == 0 and [trial["state"] for trial in answer["trials"]] == ["completed"] * 2, answer
    assert len(flow_runs_on(prefect_url, pool)) == 2 + len(answer["repeats"])
    elsewhere = worker()
    search = Search.open(elsewhere, answer["run"])
    finetune = search.run_of("trial 0").stage_folder("finetune")
    assert len(search.state().history[0].curve) == 2
    assert validation_curve(elsewhere, finetune, None, "average_precision") == search.state().history[0].curve
    assert ask(capfd, "status", search.id, "--home", elsewhere)[1]["best"] == answer["best"]
