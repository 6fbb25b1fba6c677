from datetime import date
from importlib.resources import files

import pyarrow.parquet as pq
import pytest
import yaml

from support.commands import api, started
from support.tables import SMALL


@pytest.mark.slow
def test_a_process_worker_runs_both_deployments_of_prefect_yaml(project, own_server, capfd):
    config = SMALL | {"name": "txnflow", "promotion": {"enabled": True}}
    project.config.write_text(yaml.safe_dump(config))
    events = pq.read_table(project.folder / "payments.parquet")
    (project.folder / "events").mkdir()
    pq.write_table(events, project.folder / "events" / "all.parquet")
    (project.folder / ".txnflow").symlink_to(project.home.path)
    elsewhere = project.folder / "elsewhere"
    elsewhere.mkdir()
    # Through the API: Prefect's own command asks GitHub for the kinds of worker.
    api(own_server, "work_pools/", {"name": "txnflow", "type": "process"})

    file = files("txnflow.deployments") / "prefect.yaml"
    arguments = ["--no-prompt", "deploy", "--prefect-file", file, "--all"]
    with started(elsewhere, *arguments, module="prefect", TXNFLOW_PROJECT=str(project.folder)) as deploy:
        assert deploy.finish() == 0, deploy.out.read_text()

    with started(
        elsewhere, "worker", "start", "--pool", "txnflow", module="prefect", PREFECT_WORKER_QUERY_SECONDS="1"
    ) as worker:

        def outcome(name, **state):
            deployment = api(own_server, f"deployments/name/{name}")
            assert deployment["schedules"][0]["active"]
            made = api(
                own_server, f"deployments/{deployment['id']}/create_flow_run", {"state": {"type": "SCHEDULED", **state}}
            )

            def ended():
                found = api(own_server, f"flow_runs/{made['id']}")
                return found["end_time"] and found["state"]

            state = worker.wait_for(ended, f"{name} to end")
            return state["name"], state["message"]

        assert outcome("txnflow-retrain/nightly")[0] == "Promoted"
        assert (
            outcome("txnflow-score/daily", state_details={"scheduled_time": "2025-04-21T06:00:00Z"})[0] == "Completed"
        )

    scores = pq.read_table(project.folder / "scores" / "2025-04-20.parquet")
    assert scores.num_rows == sum(time.date() == date(2025, 4, 20) for time in events["time"].to_pylist()) > 0
