import pytest

from support.commands import ask
from support.tables import SMALL
from txnflow.config import dump_config, parse_config
from txnflow.errors import ConfigError
from txnflow.ops.tracking.client import open_client
from txnflow.store import runs
from txnflow.store.home import Home
from txnflow.store.runs import Run, reopen


def new_run(folder, uri="null"):
    return Run.create(Home(folder), parse_config(SMALL, [f"tracking.uri={uri}"]))


def in_a_later_process(run):
    runs._unmasked_uris.clear()
    return Run(run.home, run.id)


@pytest.mark.parametrize(
    "uri",
    [
        "https://ada:hunter2@127.0.0.1/ml",
        "https://hunter2@127.0.0.1",
        "https://127.0.0.1/?access_token=hunter2",
        "postgresql://ada@corp:hunter2@127.0.0.1/db",
        "postgresql://:hunter2@127.0.0.1/db?sslmode=require",
        "mysql://127.0.0.1/db?user=ada&password=hunter2",
        "mssql+pyodbc:///?odbc_connect=Driver%3Dx%3BPWD%3Dhunter2",
    ],
)
def test_a_secret_is_not_stored_and_a_later_process_takes_it_from_the_environment(tmp_path, monkeypatch, uri):
    run = new_run(tmp_path, uri)
    assert run.config.tracking.uri == uri and "hunter2" not in repr(run.config)
    assert "hunter2" not in (run.folder / "config.yaml").read_text()

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://bob:other@127.0.0.2")
    with pytest.raises(ConfigError, match="Set MLFLOW_TRACKING_URI to the whole URI"):
        open_client(run.home, in_a_later_process(run).config.tracking)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert in_a_later_process(run).config.tracking.uri == uri


@pytest.mark.parametrize(
    "uri", ["postgresql://ada@127.0.0.1:5432/db?sslmode=require", "sqlite:////a@b/m.db?timeout=9", "http://127.0.0.1:1"]
)
def test_a_uri_without_a_secret_is_stored_whole(tmp_path, uri):
    assert in_a_later_process(new_run(tmp_path, uri)).config.tracking.uri == uri


def test_a_secret_given_on_resume_is_used_and_not_stored(tmp_path):
    uri = "https://ada:hunter2@127.0.0.1"
    run = reopen(in_a_later_process(new_run(tmp_path, uri)), [f"tracking.uri={uri}"])
    assert run.config.tracking.uri == uri
    assert "hunter2" not in (run.folder / "config.yaml").read_text()


def test_an_older_run_that_stored_its_password_still_has_it(tmp_path):
    run, config = new_run(tmp_path), parse_config(SMALL, ["tracking.uri=https://ada:hunter2@127.0.0.1"])
    (run.folder / "config.yaml").write_text(dump_config(config))
    assert in_a_later_process(reopen(run)).config == config


@pytest.mark.parametrize("command", [["status"], ["resume"], ["promote"]])
def test_a_run_is_suggested_only_when_it_is_near(tmp_path, capfd, command):
    run = new_run(tmp_path)

    def message(given):
        return ask(capfd, *command, given, "--home", tmp_path)[1]["error"]["message"]

    assert f"Did you mean {run.id}?" in message(run.id[:-1])
    assert "Did you mean" not in message(f"{run.id[:9]}zzzzzz-zzzz") + message("banana")
