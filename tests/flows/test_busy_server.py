"""Starting a flow while something else writes to the Prefect server's SQLite database."""

import logging
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from support.commands import api, ask, wait_for
from support.pools import flow_runs_on, new_name, new_pool, set_state
from txnflow.errors import TxnflowError

pytestmark = pytest.mark.slow


@pytest.fixture
def busy_database(own_server, shared_server, caplog, monkeypatch):
    """Inside its block, a writer holds the database whenever a flow run is created, until `times` were refused.

    It begins to hold it after a request to `preceding_path`.
    """
    from prefect.settings import temporary_settings

    monkeypatch.setattr("txnflow.tasks.server_calls._RETRY_SECONDS", 0)

    @contextmanager
    def refusing(times, preceding_path="/api/flows/", client_retries=0):
        refusals = []

        def on_response(record):
            _, url, _, status, _ = record.args
            if not writer.in_transaction:
                # The server's own writes can make it refuse the preceding request too, which is then sent again.
                if url.path == preceding_path and status < 300 and len(refusals) < times:
                    writer.execute("BEGIN IMMEDIATE")
            elif url.path.endswith(("/flow_runs/", "/create_flow_run")) and status >= 500:
                refusals.append(record)
                writer.rollback()

        with (
            closing(sqlite3.connect(shared_server.folder / "prefect.db", 60, check_same_thread=False)) as writer,
            temporary_settings({"client.max_retries": client_retries}),
            caplog.at_level(logging.INFO, "httpx"),
            monkeypatch.context() as patch,
        ):
            patch.setattr(logging.getLogger("httpx"), "filters", [on_response])
            yield
        assert len(refusals) >= times

    return refusing


@pytest.fixture
def flows():
    """A parent that calls its child inside a block, the child, and the names of those that began."""
    from txnflow.flows.decorator import home_flow

    began = []

    @home_flow("busy-child")
    def child():
        began.append("child")
        return 7

    def parent_within(block):
        @home_flow("busy-parent")
        def parent():
            began.append("parent")
            with block:
                return child()

        return parent

    return parent_within, child, began


def test_a_flow_waits_for_a_busy_database_and_runs_once(busy_database, flows):
    _, child, began = flows
    with busy_database(times=4):
        assert child() == 7
    assert began == ["child"]


def test_a_subflow_waits_too(busy_database, flows):
    parent_within, _, began = flows
    assert parent_within(busy_database(times=4))() == 7
    assert began == ["parent", "child"]


def test_a_database_that_stays_busy_is_named_and_no_flow_runs_twice(busy_database, flows, monkeypatch):
    parent_within, _, began = flows
    monkeypatch.setattr("txnflow.tasks.server_calls._BUSY_SECONDS", 0)
    with pytest.raises(TxnflowError, match=r"too busy to start a flow run.*PostgreSQL"):
        parent_within(busy_database(times=1))()
    assert began == ["parent"]


def test_a_stage_that_is_sent_to_a_pool_again_leaves_no_second_task_run(busy_database, project, own_server, capfd):
    pool = new_pool(own_server)
    settings = [f"--set=name={new_name()}", f"--set=runtime.work_pools={{pretrain: {pool}}}", "--set=pretrain.steps=21"]

    def cancel_the_stage():
        [subflow] = wait_for(lambda: flow_runs_on(own_server, pool), "the subflow")
        set_state(own_server, subflow["id"], "CANCELLED")
        return subflow

    with ThreadPoolExecutor(1) as threads, busy_database(times=2, preceding_path="/api/task_runs/", client_retries=5):
        cancelling = threads.submit(cancel_the_stage)
        ask(capfd, "run", project.config, *settings)

    link = api(own_server, f"task_runs/{cancelling.result()['parent_task_run_id']}")
    task_runs = api(own_server, "task_runs/filter", {"flow_runs": {"id": {"any_": [link["flow_run_id"]]}}})
    links = [(found["name"], found["state_name"]) for found in task_runs if found["task_key"] == link["task_key"]]
    assert links == [(f"pretrain on {pool}", "Cancelled")]
