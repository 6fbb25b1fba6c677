"""The home's MLflow database, after MLflow is upgraded and after the home is moved."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from support.released import FORMATS, Released
from txnflow.errors import ConfigError, DamagedError, FormatError, TxnflowError
from txnflow.ops.tracking.client import experiment_id, home_uri, mlflow_folder, open_client
from txnflow.ops.tracking.registry import Registry
from txnflow.store.home import Home
from txnflow.store.manifest import verify


def database(home):
    return mlflow_folder(home) / "mlflow.db"


def execute(home, statement):
    with closing(sqlite3.connect(database(home))) as connection, connection:
        connection.execute(statement)


def dump(path):
    with closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump())


@pytest.fixture
def released(tmp_path):
    return Released.unpack(FORMATS[0], tmp_path / "50% é").home


@pytest.fixture
def outdated(released):
    """As the MLflow before the release's left it."""
    from alembic import command
    from mlflow.store.db.utils import _get_alembic_config

    command.downgrade(_get_alembic_config(home_uri(released)), "-1")
    return released


def test_an_older_database_is_backed_up_and_migrated(outdated):
    before = dump(database(outdated))
    assert Registry(outdated, None, "cards").resolve("champion").number == 1
    [backup] = mlflow_folder(outdated).glob("mlflow.db.*.backup")
    assert dump(backup) == before != dump(database(outdated))


def test_a_migration_that_fails_leaves_the_database_as_it_was(outdated):
    execute(outdated, "UPDATE alembic_version SET version_num = '451aebb31d03'")  # the first, so columns clash
    before = dump(database(outdated))
    with pytest.raises(DamagedError, match="The database is unchanged"):
        open_client(outdated)
    assert dump(database(outdated)) == before
    assert not list(mlflow_folder(outdated).glob("*.tmp*"))


def test_a_database_outside_the_home_is_left_to_its_owner(outdated, tmp_path, monkeypatch):
    before = dump(database(outdated))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", home_uri(outdated))
    with pytest.raises(TxnflowError, match="mlflow db upgrade"):
        Registry(Home(tmp_path / "other"), None, "cards")
    assert dump(database(outdated)) == before


def test_a_newer_database_is_refused_by_name(tracked_home):
    execute(tracked_home, "UPDATE alembic_version SET version_num = 'future'")
    with pytest.raises(FormatError, match="written by a newer MLflow"):
        open_client(tracked_home)


def test_a_damaged_database_is_named(tracked_home):
    database(tracked_home).write_text("not a database" * 100)
    with pytest.raises(DamagedError, match=r"mlflow\.db"):
        open_client(tracked_home)


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_home_reads_and_writes_its_own_artifacts(released, tmp_path, carry):
    open_client(released)
    shutil.rmtree(released.runs)  # so that models come from the registry
    before = sorted(released.path.rglob("*")) if carry is shutil.copytree else []
    carry(released.path, tmp_path / "new #1")
    home = Home(tmp_path / "new #1")

    registry = Registry(home, None, "cards")
    version = registry.resolve("champion")
    assert verify(registry.fetch(version)).checksum == version.checksum
    assert registry.client.get_run(version.mlflow_run).info.artifact_uri.startswith(home.path.as_uri())
    registry.client.log_text(registry.mlflow_run("new"), "text", "note.txt")
    assert len(list(home.path.rglob("note.txt"))) == 1
    assert sorted(released.path.rglob("*")) == before


def test_the_artifacts_of_another_home_that_shares_the_database_stay_there(tracked_home, tmp_path):
    client, other = open_client(tracked_home), Home(tmp_path / "other")
    run = client.create_run(experiment_id(client, other, "theirs")).info.run_id
    client.log_text(run, "text", "note.txt")
    assert [found.path for found in open_client(tracked_home).list_artifacts(run)] == ["note.txt"]
    assert open_client(tracked_home).get_run(run).info.artifact_uri.startswith(other.path.as_uri())


def test_a_model_is_suggested_only_when_it_is_near(released):
    with pytest.raises(ConfigError, match=r"Did you mean cards\?"):
        Registry(released, None, "carsd").resolve("champion")
    with pytest.raises(ConfigError, match=r'"banana"\. It has cards, '):
        Registry(released, None, "banana").resolve("champion")
