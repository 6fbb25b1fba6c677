import json
import socket
import time
from pathlib import Path

import pytest

from support.cases import slow_after
from support.tables import SMALL
from txnflow.config.loading import parse_config
from txnflow.ops.tracking.client import open_client, run_url
from txnflow.ops.tracking.entries import entries_of_run
from txnflow.ops.tracking.launcher import links, mirroring, run_assignments, unsent
from txnflow.ops.tracking.sinks import clean_name
from txnflow.ops.tracking.tracker import Tracker
from txnflow.store.home import Home
from txnflow.store.progress import JOURNAL
from txnflow.store.runs import Run, StageRecord


def new_run(home, *overrides):
    run = Run.create(home, parse_config(SMALL, overrides))
    with run.editing() as record:
        record.stages["pretrain"] = StageRecord(status="running", key="abc")
    run.stage_folder("pretrain").mkdir(parents=True)
    return run


def write_journal(run, steps, names=("train/loss",)):
    lines = [{"step": step, "time": time.time(), "metrics": dict.fromkeys(names, 1 / step)} for step in steps]
    (run.stage_folder("pretrain") / JOURNAL).write_text("".join(json.dumps(line) + "\n" for line in lines))


def new_tracker(run):
    (assignment,) = run_assignments(run)
    assignment.folder.mkdir(exist_ok=True)
    return Tracker(assignment)


def tracked(home):
    client = open_client(home)
    found = client.search_runs([client.get_experiment_by_name("small").experiment_id])
    assert len(found) == 2
    return sorted(found, key=lambda run: "mlflow.parentRunId" in run.data.tags)


def steps_of(home, name="train/loss"):
    return sorted(point.step for point in open_client(home).get_metric_history(tracked(home)[1].info.run_id, name))


def test_replayed_steps_are_sent_once_by_this_tracker_or_the_next(tracked_home):
    run = new_run(tracked_home)
    tracker = new_tracker(run)
    for steps in ([10, 20, 30], [10], [10, 20, 30, 40]):
        write_journal(run, steps)
        tracker.send_all(None)
    write_journal(run, range(10, 20_001, 10))
    new_tracker(run).send_all("stopped")

    assert steps_of(tracked_home) == list(range(10, 20_001, 10))


def test_a_deleted_run_gets_a_new_one_with_its_whole_curve(tracked_home):
    run = new_run(tracked_home)
    tracker = new_tracker(run)
    write_journal(run, [10])
    tracker.send_all(None)
    deleted = [found.info.run_id for found in tracked(tracked_home)]
    for run_id in deleted:
        open_client(tracked_home).delete_run(run_id)
    write_journal(run, [10, 20])
    tracker.send_all(None)

    parent, child = tracked(tracked_home)
    assert parent.info.run_id not in deleted and child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert steps_of(tracked_home) == [10, 20]
    assert links(run_assignments(run))["mlflow"].endswith(parent.info.run_id)


def test_a_setting_changed_on_resume_becomes_a_tag(tracked_home):
    run = new_run(tracked_home, "tracking.run_name=monday")
    new_tracker(run).send_all("stopped")
    tracker = new_tracker(run)
    tracker.assignment.config = parse_config(SMALL, ["tracking.run_name=monday", "runtime.workers=2"])
    tracker.send_all("stopped")

    parent, _ = tracked(tracked_home)
    assert parent.info.run_name == "monday"
    assert (parent.data.params["runtime.workers"], parent.data.params["model.width"]) == ("1", "16")
    assert parent.data.tags["resumed_with.runtime.workers"] == "2"


def test_any_field_name_gets_a_curve_of_its_own(tracked_home):
    fields = ["a@b", "a%b", "a_b", "Betrag (€)", "../x", "", "/", "é" * 300, "é" * 301, "line\nbreak"]
    run = new_run(tracked_home)
    write_journal(run, [10], [f"train/loss/{field}" for field in fields])
    new_tracker(run).send_all(None)

    assert len(tracked(tracked_home)[1].data.metrics) == len(fields)
    assert clean_name("train/loss/a_b") == "train/loss/a_b"


def test_a_password_in_the_uri_reaches_neither_parameters_nor_artifacts(tracked_home):
    run = new_run(tracked_home, "tracking.uri=postgresql://ada:hunter2@127.0.0.1/db")
    with run.editing() as record:
        record.state = "completed"
    assert "hunter2" not in str(entries_of_run(run, run.config))
    tracker = new_tracker(run)
    tracker.assignment.config = parse_config(SMALL)
    tracker.send_all("computed")

    (sent,) = (tracked_home.path / "mlflow").rglob("config.yaml")
    assert "postgresql://***@127.0.0.1/db" in sent.read_text()


def test_a_link_has_no_password():
    tracking = parse_config(SMALL, ["tracking.uri=https://ada:hunter2@host:8/ml/"]).tracking
    assert run_url(Home(Path("/h")), tracking, "3", "f") == "https://host:8/ml/#/experiments/3/runs/f"


@pytest.mark.parametrize("is_silent", slow_after(1, [False, True]))
def test_a_dead_or_silent_server_costs_a_warning(tmp_path, is_silent):
    warnings = []
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if is_silent:
            server.listen()
        run = new_run(Home(tmp_path), f"tracking.uri=http://ada:hunter2@127.0.0.1:{server.getsockname()[1]}")
        with mirroring(run_assignments(run), warnings.append):
            write_journal(run, [10])

    assert f"To send the rest later: txnflow resume {run.id}" in warnings[-1]
    assert "hunter2" not in str(warnings)
    assert unsent(run_assignments(run))


@pytest.mark.slow
def test_two_trackers_can_create_the_database_at_once_in_an_odd_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    home, warnings = Home(tmp_path / "50% of? #é"), []
    runs = [Run.create(home, parse_config(SMALL)) for _ in range(2)]
    with mirroring([*run_assignments(runs[0]), *run_assignments(runs[1])], warnings.append):
        pass

    assert warnings == []
    assert {found.info.run_name for found in tracked(home)} == {run.id for run in runs}
    assert list(tmp_path.iterdir()) == [home.path] and (home.path / "mlflow" / "mlflow.db").exists()


@pytest.mark.slow
def test_wandb_gets_each_step_once_when_it_has_a_key(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    run, warnings = new_run(Home(tmp_path)), []
    assert [assignment.sink for assignment in run_assignments(run)] == ["mlflow"]
    for name, value in {"API_KEY": "0" * 40, "MODE": "offline", "BASE_URL": "http://127.0.0.1:1"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    with run.editing() as record:
        record.state, record.stages["pretrain"].status = "stopped", "stopped"

    for steps in ([10, 20], [10, 20, 30]):
        write_journal(run, steps)
        with mirroring(run_assignments(run)[1:], warnings.append):
            pass

    assert warnings == []
    assert sorted(step for path in run.folder.rglob("*.wandb") for step in wandb_steps(path)) == [10, 20, 30]


def wandb_steps(path):
    """The `step` of each history record in a small offline log: a header, then records with 7-byte prefixes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position = path.read_bytes(), 7
    while position < len(content):
        end = position + 7 + int.from_bytes(content[position + 4 : position + 6], "little")
        for item in Record.FromString(content[position + 7 : end]).history.item:
            if (item.key or ".".join(item.nested_key)) == "step":
                yield int(item.value_json)
        position = end
