import itertools
import socket
import stat
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

from support.cases import slow_after
from support.commands import api, login, started, wait_for
from txnflow.errors import TxnflowError
from txnflow.flows.connection import EmbeddedServer
from txnflow.flows.login import LOGIN_PATH, secret_file, using_secret
from txnflow.store.home import Home
from txnflow.store.runs import Run


def fetch(url, **headers):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(urllib.request.Request(url, headers={"Accept": "text/html"} | headers), timeout=120)


def status(url, **headers):
    try:
        return fetch(url, **headers).status
    except urllib.error.HTTPError as error:
        return error.code


def test_a_secret_is_private_and_lasts_for_as_long_as_it_is_in_use(tmp_path):
    home = Home(tmp_path)
    with using_secret(home) as first:
        assert stat.S_IMODE(secret_file(home).stat().st_mode) == 0o600
        for _ in range(2):
            with using_secret(home) as joined:
                assert joined == first
    with using_secret(home) as later:
        assert later != first


def test_a_server_whose_process_is_still_being_loaded_is_joined(tmp_path, monkeypatch):
    cmdline = psutil.Process.cmdline
    looks = itertools.count()
    monkeypatch.setattr(psutil.Process, "cmdline", lambda process: cmdline(process) if next(looks) >= 3 else [])
    home = Home(tmp_path)
    with EmbeddedServer(home).using() as first_url, EmbeddedServer(home).using() as second_url:
        assert second_url == first_url


@pytest.mark.slow
def test_two_commands_share_one_server_and_all_three_uis_show_their_runs(project, embedded):
    with (
        started(project.folder, "run", project.config, "--json") as first,
        started(project.folder, "run", project.config, "--json") as second,
    ):
        assert (first.finish(), second.finish()) == (0, 0)
        assert first.family() + second.family() == []
        run_ids = {first.answer()["run"], second.answer()["run"]}
        link = first.answer()["links"]["mlflow"]
    assert len(run_ids) == 2

    with started(project.folder, "ui", "--json") as ui:
        urls = ui.wait_for_answer()
        assert link.startswith(urls["mlflow"])
        secret = Path(urls["secret_file"]).read_text()
        owner = login(secret)
        behind_our_login = [
            f"{urls['prefect']}/reports/{min(run_ids)}",
            f"{urls['prefect']}{LOGIN_PATH}",
            f"{urls['mlflow']}/",
            f"{urls['mlflow']}/api/2.0/mlflow/registered-models/search",
            f"{urls['tensorboard']}/data/runs",
        ]
        for url in [f"{urls['api_url']}/admin/version", *behind_our_login]:
            assert [status(url), status(url, **login("txnflow:wrong")), status(url, **owner)] == [401, 401, 200], url
        for url in behind_our_login:
            assert status(url, Origin="http://127.0.0.1:1", **owner) == 403
        flow_runs = api(urls["prefect"], "flow_runs/filter", {})
        assert {(found["name"], found["state_name"]) for found in flow_runs} == {
            (f"small {run_id}", "Completed") for run_id in run_ids
        }
        assert b"<html" in fetch(f"{urls['prefect']}/v2/runs").read().lower()
        assert b"average precision" in fetch(f"{urls['prefect']}/reports/{min(run_ids)}", **owner).read().lower()
        elsewhere = fetch(f"{urls['prefect']}/api/health", Origin="http://127.0.0.1:1")
        assert "access-control-allow-origin" not in elsewhere.headers
        tracked = fetch(f"{urls['mlflow']}/api/2.0/mlflow/runs/get?run_id={link.rpartition('/')[2]}", **owner)
        assert b"FINISHED" in tracked.read()
        curve = f"small {Run.all(project.home)[0].id} pretrain".encode()
        wait_for(lambda: curve in fetch(f"{urls['tensorboard']}/data/runs", **owner).read(), "TensorBoard's curves")
        listening = [
            found.laddr.ip
            for process in ui.family()
            for found in process.net_connections()
            if found.status == psutil.CONN_LISTEN
        ]
        assert len(listening) >= 3 and set(listening) == {"127.0.0.1"}

        killed = embedded.process()
        killed.kill()
        wait_for(lambda: embedded.process() not in (None, killed), "the server to be started again")
        assert len(api(urls["prefect"], "flow_runs/filter", {})) == 2

        password = secret.partition(":")[2]
        assert not any(password in " ".join(process.cmdline()) for process in ui.family())
        files = [path for path in project.folder.rglob("*") if path.is_file()]
        assert [path for path in files if password.encode() in path.read_bytes()] == [secret_file(project.home)]

        ui.process.kill()
        wait_for(lambda: not ui.family(), "the servers of a killed command to end")


@pytest.mark.slow
def test_a_server_that_cannot_start_says_why(project, embedded):
    (embedded.folder / "migrated-by.txt").write_text("3.0.0")
    (embedded.folder / "prefect.db").write_bytes(b"not a database" * 100)
    with pytest.raises(TxnflowError, match=r"did not start(?s:.*)server\.log"), embedded.using() as url:
        embedded.wait_until_ready(url)


@pytest.mark.parametrize("place", slow_after(1, ["profile", "dotenv"]))
def test_a_configured_server_is_used_and_one_that_is_down_is_named(project, place):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://ada:hunter2@127.0.0.1:{closed.getsockname()[1]}/api"
        if place == "profile":
            (project.folder / "profiles.toml").write_text(f'active = "a"\n[profiles.a]\nPREFECT_API_URL = "{url}"')
        else:
            (project.folder / ".env").write_text(f"PREFECT_API_URL={url}")
        with started(project.folder, "run", project.config, PREFECT_HOME=str(project.folder)) as command:
            assert command.finish() == 1
            text = command.err.read_text()
    assert "Cannot use the Prefect server at http://***@127.0.0.1" in text
    assert "hunter2" not in text and "Traceback" not in text
    assert not EmbeddedServer(project.home).folder.exists()
