"""What MLflow gets of single events."""

import json

import pandas as pd
import pytest

from support.models import trained
from support.tables import small_config
from txnflow.evaluation.report.wording import without_events
from txnflow.evaluation.results import DETAILS, Details
from txnflow.onboarding.simulator import simulate
from txnflow.ops.tracking.client import mlflow_folder
from txnflow.ops.tracking.entries import ERROR_TAG, entries_of_run
from txnflow.ops.tracking.launcher import run_assignments
from txnflow.ops.tracking.tracker import Tracker
from txnflow.store.runs import Run


def send(run):
    """Every byte that the home's MLflow holds afterwards, by file."""
    (assignment,) = run_assignments(run)
    assignment.folder.mkdir(exist_ok=True)
    Tracker(assignment).send_all("computed")
    return {path: path.read_bytes() for path in mlflow_folder(run.home).rglob("*") if path.is_file()}


@pytest.mark.slow
def test_no_id_or_value_of_an_event_reaches_mlflow_unless_asked_for(tracked_home, tmp_path):
    simulate(tmp_path / "payments.parquet", 3000)
    table = pd.read_parquet(tmp_path / "payments.parquet").astype({"amount": str})
    table["transaction_id"] = "PRIVATE-" + table["transaction_id"].astype(str)
    table["customer"] = "PRIVATE-" + table["customer"]
    table.loc[7, "amount"] = "PRIVATE amount"
    table.to_parquet(tmp_path / "payments.parquet")
    examples = table.loc[::4, ["customer", "time"]].assign(label=lambda rows: rows.index // 4 % 2)
    examples.loc[400, "customer"] = "PRIVATE-nobody"
    examples.to_parquet(tmp_path / "examples.parquet")
    target = f"targets.odd={json.dumps({'labels': {'path': str(tmp_path / 'examples.parquet'), 'cutoff': 'time'}})}"
    settings = ["data.on_bad_rows=skip", target]
    run = trained(tracked_home, small_config(tmp_path, *settings), "report")
    own_report = (run.folder / "report.html").read_text()
    assert all(text in own_report for text in ("PRIVATE amount", "PRIVATE-nobody", "PRIVATE-C"))

    sent = send(run)
    assert [path for path, content in sent.items() if b"PRIVATE" in content] == []
    assert {"report.html", "metrics.json", "model.safetensors"} <= {path.name for path in sent}
    assert "samples.csv" not in {path.name for path in sent}

    asked = trained(tracked_home, small_config(tmp_path, *settings, "tracking.send_events=true"), "report")
    sent = send(asked)
    assert (asked.folder / "report.html").read_bytes() in sent.values()
    assert "samples.csv" in {path.name for path in sent}


def test_the_shared_report_keeps_its_results_and_loses_its_events(finished_run):
    report = (finished_run.folder / "report.html").read_text()
    details = Details.read(finished_run.stage_folder("evaluate") / DETAILS)
    entities = [case.entity for case in details.highest + details.missed]
    assert entities and all(entity in report for entity in entities)
    shared = without_events(report)
    assert not any(entity in shared for entity in entities)
    assert "Permutation importance" in shared and shared.count("<svg") == report.count("<svg")
    assert without_events("<p>An earlier release's report, whose events cannot be told apart.</p>") == ""


@pytest.mark.parametrize("send_events", [False, True])
def test_an_error_that_may_quote_a_row_is_sent_only_if_asked_for(tracked_home, tmp_path, send_events):
    run = Run.create(tracked_home, small_config(tmp_path, f"tracking.send_events={send_events}"))
    with run.editing() as record:
        record.state = "failed"
        record.error = 'line 7: "4111 1111" is not a date'
    assert ("4111" in entries_of_run(run, run.config)[0].tags[ERROR_TAG]) == send_events
