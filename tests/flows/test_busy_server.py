"""Starting a flow while something else writes to the Prefect server's SQLite database."""

import logging
import sqlite3
from contextlib import closing, contextmanager

import pytest

from txnflow.errors import TxnflowError

pytestmark = pytest.mark.slow


@pytest.fixture
def busy_database(own_server, shared_server, caplog, monkeypatch):
    """Inside its block, a writer holds the database whenever a flow run is created, until `times` were refused."""
    from prefect.settings import temporary_settings

    monkeypatch.setattr("txnflow.tasks.server_calls._RETRY_SECONDS", 0)

    @contextmanager
    def refusing(times):
        refusals = []

        def on_response(record):
            _, url, _, status, _ = record.args
            if url.path == "/api/flows/" and len(refusals) < times:  # the request just before the flow run's
                writer.execute("BEGIN IMMEDIATE")
            elif url.path == "/api/flow_runs/" and status == 503:
                refusals.append(record)
                writer.rollback()

        with (
            closing(sqlite3.connect(shared_server.folder / "prefect.db", timeout=60)) as writer,
            temporary_settings({"client.max_retries": 0}),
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
