"""Fixtures for tests that need Prefect and MLflow. Their databases take long to create, so that is done once."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.commands import SERVERS
from support.tables import small_config_file
from txnflow.flows.connection import EmbeddedServer
from txnflow.ops.tracking.client import mlflow_folder, open_client
from txnflow.store.home import Home


@dataclass(frozen=True)
class Project:
    """A folder with the small table, its config, and a home whose store already has all its stages."""

    folder: Path
    config: Path
    home: Home


@pytest.fixture(scope="session")
def empty_databases(tmp_path_factory):
    return tmp_path_factory.mktemp("databases")


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    SERVERS.append(EmbeddedServer(Home(tmp_path_factory.mktemp("server"))))
    return SERVERS[-1]


@pytest.fixture(scope="session")
def prefect_url(shared_server, empty_databases):
    """One real server for all tests, in the role of the user's own. Its clients need `shared_server.secret`."""
    server = shared_server
    with server.using() as url:
        server.wait_until_ready(url)
        (empty_databases / "prefect").mkdir()
        with (
            closing(sqlite3.connect(server.folder / "prefect.db")) as source,
            closing(sqlite3.connect(empty_databases / "prefect" / "prefect.db")) as copy,
        ):
            source.backup(copy)
        shutil.copy(server.folder / "migrated-by.txt", empty_databases / "prefect")
        yield url


@pytest.fixture(scope="session")
def mlflow_template(shared_home):
    open_client(shared_home)
    return mlflow_folder(shared_home)


@pytest.fixture
def tracked_home(tmp_path, mlflow_template):
    home = Home(tmp_path / "home")
    shutil.copytree(mlflow_template, mlflow_folder(home))
    return home


@pytest.fixture
def project(tmp_path, finished_run, tracked_home, monkeypatch):
    shutil.copytree(finished_run.home.store, tracked_home.store)
    shutil.copy(finished_run.config.data.path, tmp_path)
    monkeypatch.setenv("TXNFLOW_HOME", str(tracked_home.path))
    return Project(tmp_path, small_config_file(tmp_path), tracked_home)


@pytest.fixture
def embedded(project, prefect_url, empty_databases):
    """The project's own server, not yet started."""
    server = EmbeddedServer(project.home)
    shutil.copytree(empty_databases / "prefect", server.folder)
    SERVERS.append(server)
    yield server
    SERVERS.remove(server)


@pytest.fixture
def own_server(prefect_url, shared_server, monkeypatch):
    """Points this process and its children at the shared server."""
    from prefect.settings import temporary_settings

    monkeypatch.setenv("PREFECT_API_URL", f"{prefect_url}/api")
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", shared_server.secret)
    with temporary_settings({"api.url": f"{prefect_url}/api", "api.auth_string": shared_server.secret}):
        yield prefect_url
