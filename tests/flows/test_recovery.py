"""A deployed flow run in this process, as a worker's would run it, while the test plays the server's other clients."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest

from support.commands import api, task_states, wait_for
from support.pools import new_name, new_pool, set_state, start_deployment, state_names
from support.tables import small_config
from txnflow.errors import ConfigError, DataError, LeaseLostError, Stopped, TransientError
from txnflow.store.home import Home


@pytest.fixture
def attempt(own_server, tmp_path):
    """A function that makes one attempt at the flow run `attempt.id`, whose work is its argument."""
    from prefect import get_client
    from prefect.flow_engine import run_flow

    from txnflow.flows.decorator import home_flow
    from txnflow.flows.placement import register_deployment

    def flow_of(work):
        return home_flow("recovered")(lambda home: work(Home.find(home)))

    config = small_config(tmp_path, f"name={new_name()}", "runtime.lease=2s")
    with get_client(sync_client=True) as client:
        register_deployment(client, config, flow_of(None), client.read_work_pool(new_pool(own_server)))

    def attempt(work):
        with get_client(sync_client=True) as client:
            return run_flow(flow_of(work), flow_run=client.read_flow_run(attempt.id), return_type="state")

    (tmp_path / "home").mkdir()
    attempt.config = config
    attempt.id = start_deployment(own_server, f"recovered/{config.name}", home=str(tmp_path / "home"))
    return attempt


def test_a_deployed_flow_refuses_a_local_home_that_is_not_there(attempt, tmp_path):
    (tmp_path / "home").rmdir()
    with pytest.raises(ConfigError, match="is not on this worker"):
        attempt(lambda home: home.create()).result()
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize(
    ("error", "state_name"),
    [(LeaseLostError("Lost."), "Crashed"), (TransientError("No bucket."), "Crashed"), (DataError("Bad."), "Failed")],
)
def test_only_a_fault_of_the_worker_sends_the_run_to_another(attempt, error, state_name):
    def fail(home):
        raise error

    assert attempt(fail).name == state_name


@pytest.mark.slow
def test_an_attempt_gives_way_to_its_successor_and_sets_no_state(attempt, own_server):
    from prefect.exceptions import Abort

    from txnflow.flows.lifecycle import supervised
    from txnflow.tasks.attempts import run_task
    from txnflow.tasks.observer import raise_if_stopping

    def until_stopped():
        while True:
            raise_if_stopping()
            time.sleep(0.1)

    def work_for_ever(home):
        with supervised(home):
            run_task("first", "", until_stopped, 0)

    def finish(home):
        with supervised(home):
            run_task("second", "", lambda: None, 0)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(copy_context().run, attempt, work_for_ever)
        wait_for(lambda: task_states(own_server, attempt.id) == {"first": "Running"}, "the first attempt", 30)
        set_state(own_server, attempt.id, "CRASHED")  # as the server does when it has missed the heartbeats
        assert attempt(finish).is_completed()
        assert isinstance(first.exception(), Abort)

    assert state_names(own_server, attempt.id) == ["Running", "Crashed", "Running", "Completed"]
    tasks = api(own_server, "task_runs/filter", {"flow_runs": {"id": {"any_": [attempt.id]}}})
    assert len(tasks) == 2 and all(task["state_type"] != "RUNNING" for task in tasks)


@pytest.mark.slow
def test_the_server_retries_silent_flow_runs_and_leaves_the_others_alone(attempt, own_server):
    from prefect import get_client
    from prefect.exceptions import Abort

    from txnflow.flows.automations import HEARTBEAT_SECONDS, register_automations

    with get_client(sync_client=True) as client:
        register_automations(client, attempt.config)

    def another_flow_run(state_type):
        flow_run = start_deployment(own_server, f"recovered/{attempt.config.name}", home="elsewhere")
        set_state(own_server, flow_run, state_type)
        return flow_run

    def wait_for_retry(flow_run):
        wait_for(lambda: state_names(own_server, flow_run)[-2:] == ["Crashed", "AwaitingRetry"], "a retry", 120)

    def outlast_a_silent_one_and_be_evicted(home):
        wait_for_retry(another_flow_run("RUNNING"))
        set_state(own_server, attempt.id, "SCHEDULED")  # as Prefect does before it passes a pod's SIGTERM on
        time.sleep(HEARTBEAT_SECONDS + 1)
        raise Stopped(signal.SIGTERM)

    never_started = another_flow_run("PENDING")
    with pytest.raises(Abort):
        attempt(outlast_a_silent_one_and_be_evicted)
    wait_for_retry(another_flow_run("RUNNING"))
    wait_for_retry(never_started)
    assert state_names(own_server, attempt.id) == ["Running"]
