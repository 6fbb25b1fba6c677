"""The flows that score and monitor on a schedule."""

import pandas as pd
import pytest

from support.commands import api, wait_for
from support.pools import events_of
from txnflow.errors import DataError
from txnflow.flows.scoring import monitor, score


@pytest.mark.slow
def test_a_repeated_flow_run_scores_nothing_twice(project, own_server, finished_run):
    output = str(project.folder / "scores" / "{yesterday}.parquet")
    arguments = [str(project.folder / "payments.parquet"), str(finished_run.folder), output]
    first = score(*arguments, since="2025-04-20")
    assert len(pd.read_parquet(project.folder / "scores")) == first["rows"] > 0
    assert score(*arguments, since="2025-04-20")["rows"] == 0
    assert len(pd.read_parquet(project.folder / "scores")) == first["rows"]


@pytest.mark.slow
def test_events_without_their_history_fail_the_flow_unless_it_is_forced(project, own_server, finished_run):
    output = project.folder / "scores.parquet"
    pd.read_parquet(project.folder / "payments.parquet").tail(30).to_parquet(project.folder / "new.parquet")
    arguments = [str(project.folder / "new.parquet"), str(finished_run.folder), str(output)]
    with pytest.raises(DataError, match="history"):
        score(*arguments)
    assert not output.exists()
    assert "history" in score(*arguments, force=True)["warnings"][0]
    assert len(pd.read_parquet(output)) == 30


@pytest.mark.slow
def test_an_unhealthy_model_names_the_state_emits_an_event_and_returns_its_report(project, own_server, finished_run):
    arguments = [str(project.folder / "payments.parquet"), str(finished_run.folder), str(project.folder / "page.html")]
    assert monitor(*arguments, since="2025-04-10", as_of="2025-05-01", return_state=True).name == "Completed"

    report = monitor(*arguments, since="2025-04-10", as_of="2025-05-21")
    assert report["healthy"] is False
    [flow_run] = api(own_server, "flow_runs/filter", {"sort": "START_TIME_DESC", "limit": 1})
    assert (flow_run["state_type"], flow_run["state_name"]) == ("COMPLETED", "Unhealthy")
    assert "The events have stopped" in flow_run["state"]["message"]
    event_name = "txnflow.monitor.unhealthy"
    [event] = wait_for(lambda: events_of(own_server, event_name, "txnflow.model.small"), "the event", 60)
    assert event["resource"] == {"prefect.resource.id": "txnflow.model.small", "prefect.resource.name": "small"}
    assert event["payload"]["findings"] == report["findings"]
