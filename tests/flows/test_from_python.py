"""Flows that a user's own program calls, and a server that goes away under them."""

import json
import os

import pytest

from support.commands import api, started, task_states
from support.stages import STAGES
from txnflow.store.runs import Run
from txnflow.telemetry import TELEMETRY_OFF

PROGRAM = """
import asyncio, json, os, sys
import prefect
from txnflow.flows.scoring import score
from txnflow.flows.training import train

async def cell():  # a notebook runs its cells under an event loop
    return train.with_options(name="mine")("config.yaml", None, None, None, sys.argv[1])

run = asyncio.run(cell())["run"]
rows = score("payments.parquet", run, "scores.csv", home=sys.argv[1])["rows"]
print(json.dumps({"rows": rows, "environment": dict(os.environ)}))
"""


@pytest.mark.slow
def test_with_no_server_configured_flows_use_their_homes_with_telemetry_off(project, embedded, monkeypatch):
    for name in ("TXNFLOW_HOME", *TELEMETRY_OFF):
        monkeypatch.delenv(name)
    (project.folder / "program.py").write_text(PROGRAM)
    own = project.folder / "prefect-home"
    # CI keeps Prefect's own import quiet, and the last setting makes a temporary server an error.
    environment = {"PREFECT_HOME": str(own), "CI": "1", "PREFECT_SERVER_EPHEMERAL_ENABLED": "false"}
    with started(project.folder, project.home.path, module="program", **environment) as program:
        assert program.finish() == 0, program.err.read_text()
        assert program.family() == []
        assert "Error" not in program.err.read_text() and "Warning" not in program.err.read_text()
        answer = json.loads(program.out.read_text())
    assert answer["rows"] == 3000
    assert answer["environment"].items() >= TELEMETRY_OFF.items() and "PREFECT_API_URL" not in answer["environment"]
    assert "PREFECT_API_AUTH_STRING" not in answer["environment"]
    assert not list(own.glob("*.db"))
    (flow_run,) = Run.all(project.home)[0].record().flow_runs
    with embedded.using() as url:
        assert [found["state_name"] for found in api(url, "flow_runs/filter", {})] == ["Completed"] * 2
        assert task_states(url, flow_run) == dict.fromkeys(STAGES, "Reused")
        logs = api(url, "logs/filter", {"logs": {"flow_run_id": {"any_": [flow_run]}}})
        assert any("Finished in state Completed" in log["message"] for log in logs)


@pytest.mark.slow
def test_a_server_and_retries_that_were_set_in_code_are_kept(project, prefect_url, shared_server):
    from prefect.settings import get_current_settings, temporary_settings

    from txnflow.flows.decorator import home_flow

    @home_flow("settings")
    def settings(home=None):
        current = get_current_settings()
        return current.api.url, current.client.max_retries, current.api.request_timeout

    assert "PREFECT_API_URL" not in os.environ
    with temporary_settings({"api.url": f"{prefect_url}/api", "api.auth_string": shared_server.secret}):
        assert settings() == (f"{prefect_url}/api", 2, 20)
        with temporary_settings({"client.max_retries": 9, "api.request_timeout": 90}):
            assert settings()[1:] == (9, 90)
    assert not (project.home.path / "prefect").exists()


@pytest.mark.slow
def test_a_run_whose_server_vanishes_finishes_its_work_and_says_so(project, embedded):
    with embedded.using() as url:
        embedded.wait_until_ready(url)
        users = embedded.users
        users.acquire(shared=True)  # keeps the server, with nobody to start it again
    arguments = ["run", project.config, "--set=finetune.steps=21"]
    try:
        server = {"PREFECT_API_URL": f"{url}/api", "PREFECT_API_AUTH_STRING": embedded.secret}
        with started(project.folder, *arguments, **server) as command:
            command.wait_for(lambda: "finetune" in command.err.read_text(), "fine-tuning")
            embedded.process().kill()
            assert command.finish() == 1
            text = command.err.read_text()
    finally:
        users.release()
    assert "The Prefect server stopped answering" in text and "Traceback" not in text and "Error logging" not in text
    record = Run.all(project.home)[0].record()
    assert record.state == "completed"

    with embedded.using() as url, started(project.folder, "run", project.config) as command:
        assert command.finish() == 0
        assert api(url, f"flow_runs/{record.flow_runs[0]}")["state_name"] == "Crashed"
