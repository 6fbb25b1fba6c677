import os
import signal
from datetime import UTC, datetime

import pytest

from support.commands import api, ask, started, wait_for
from support.registry import champion_of
from txnflow.deployments.schedule import next_tick
from txnflow.errors import ConfigError
from txnflow.store.checkpoints import checkpoints_in
from txnflow.store.runs import Run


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
        assert api(url, f"flow_runs/{overlapping}")["state_name"] == "Busy"
        assert api(url, f"flow_runs/{run.record().flow_runs[1]}")["state_name"] == "Promoted"

        os.killpg(schedule.process.pid, signal.SIGINT)
        assert schedule.finish() == 130
        assert schedule.family() == []
    assert Run.all(home) == [run]
    assert run.record().stages["finetune"].status == "resumed"
    assert champion_of(run).run == run.id


@pytest.mark.slow
def test_a_tick_that_falls_due_during_a_reboot_runs_once_and_holds_no_lease(project, own_server):
    def scheduled(cron):
        return started(project.folder, "schedule", project.config, "--set=name=rebooted", "--cron", cron, "--json")

    def ticks():
        return api(own_server, "flow_runs/filter", {"deployments": {"name": {"any_": ["rebooted"]}}})

    def shut_down(schedule):
        schedule.process.terminate()
        assert schedule.finish() == 143

    with scheduled("* * * * *") as schedule:
        deployment = schedule.wait_for_answer()["url"].rpartition("/")[2]
        shut_down(schedule)
    due = next_tick("* * * * *", "UTC")
    api(own_server, f"deployments/{deployment}", {"concurrency_limit": 1}, "PATCH")  # as the first release left it
    wait_for(lambda: datetime.now(UTC) > due, "a tick to fall due")

    with scheduled("0 0 29 2 *") as schedule:
        schedule.wait_for(lambda: "Trained." in schedule.err.read_text(), "the missed tick")
        shut_down(schedule)
        assert "| INFO" not in schedule.err.read_text()
    (tick,) = [found for found in ticks() if found["state_name"] == "Trained"]
    states = api(own_server, f"flow_run_states/?flow_run_id={tick['id']}")
    assert {state["state_details"]["deployment_concurrency_lease_id"] for state in states} == {None}

    before = {found["id"] for found in ticks()}
    with scheduled("0 0 29 2 *") as schedule:
        schedule.wait_for_answer()
        shut_down(schedule)
    assert {found["id"] for found in ticks()} == before


@pytest.mark.parametrize(
    ("cron", "zone", "due"),
    [
        ("0 2 1-7 * */7", "UTC", "2025-03-09T02:00+00:00"),  # those days or any Sunday, not the first Sunday
        ("0 2 * * L5", "UTC", "2025-03-28T02:00+00:00"),
        ("0 2 L * *", "Europe/Paris", "2025-03-31T02:00+02:00"),
    ],
)
def test_a_cron_falls_due_when_prefect_will_run_it(cron, zone, due):
    assert next_tick(cron, zone, datetime(2025, 3, 7, 2, tzinfo=UTC)) == datetime.fromisoformat(due)


@pytest.mark.parametrize("cron", ["0 2 LW * *", "0 2 * * 5L"])
def test_a_cron_that_only_other_schedulers_read_is_refused_with_prefects_spelling(cron):
    with pytest.raises(ConfigError, match=r"Prefect cannot read it.*L5"):
        next_tick(cron, "UTC")
