"""MLflow's SQLite database: created whole, and for a home kept in step with MLflow's version and the home's place."""

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote, unquote

from txnflow.errors import DamagedError, FormatError
from txnflow.store.files import replacing

ARTIFACTS = "artifacts"
_LOCATIONS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "logged_models": ["artifact_location"],
    "model_versions": ["source", "storage_location"],
}


def create(database: Path) -> None:
    """Under another name, since a process that is killed on the way leaves tables that nothing can open."""
    from mlflow import MlflowClient

    draft = database.with_name(f".{database.name}.{os.getpid()}.tmp")
    MlflowClient(_uri(draft)).search_experiments()
    draft.replace(database)


def bring_up_to_date(database: Path) -> None:
    try:
        with _connected(database) as connection:
            _migrate(database, connection)
            _follow_the_home(database, connection)
    except sqlite3.Error as error:
        raise DamagedError(
            f"Cannot use MLflow's database {database}: {error}. Check the disk and the file's permissions, or "
            "restore a copy. If you move it away, runs keep their models, but versions and aliases start afresh."
        ) from error


def _migrate(database: Path, connection: sqlite3.Connection) -> None:
    """MLflow's migrations are not transactions, so they work on a copy, which comes back in one."""
    import mlflow.db
    from alembic.script import ScriptDirectory

    migrations = ScriptDirectory(Path(mlflow.__file__).parent / "store" / "db_migrations")
    (revision,) = connection.execute("SELECT max(version_num) FROM alembic_version").fetchone()
    if revision == migrations.get_current_head():
        return
    if revision not in {script.revision for script in migrations.walk_revisions()}:
        raise FormatError(
            f"{database} was written by a newer MLflow than the installed {mlflow.__version__}. Upgrade MLflow, or "
            f"put back the copy from before the upgrade, {database.name}.*.backup."
        )
    backup = database.with_name(f"{database.name}.{revision}.backup")
    with replacing(backup) as temporary, _connected(temporary) as copy:
        connection.backup(copy)
    draft = database.with_name(f".{database.name}.migrating.tmp")
    try:
        with _connected(draft) as copy:
            connection.backup(copy)
            try:
                mlflow.db.upgrade.main([_uri(draft)], standalone_mode=False)
            except Exception as error:
                reason = str(error).partition("\n")[0]
                raise DamagedError(
                    f"MLflow {mlflow.__version__} cannot migrate {database}: {reason}. The database is unchanged. "
                    "Install the MLflow that you had before."
                ) from error
            copy.backup(connection)
    finally:
        draft.unlink(missing_ok=True)


def _follow_the_home(database: Path, connection: sqlite3.Connection) -> None:
    """MLflow stores absolute locations, which after a move or a copy are those of the old home."""
    here = database.with_name(ARTIFACTS)
    stored = connection.execute("SELECT artifact_location FROM experiments UNION SELECT artifact_uri FROM runs")
    places = [found for (uri,) in stored if (found := re.match(rf"(file://.*/mlflow/{ARTIFACTS})(/.*|$)", uri or ""))]
    for old in {place[1] for place in places} - {here.as_uri()}:
        there = unquote(old.removeprefix("file://"))
        folders = (unquote(place[2]) for place in places if place[1] == old and place[2])
        if any(os.path.exists(there + name) and not os.path.exists(f"{here}{name}") for name in folders):  # noqa: PTH110
            continue  # another home uses this database, and keeps its own files
        with connection:
            for table, columns in _LOCATIONS.items():
                for column in columns:
                    connection.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE instr({column} || '/', :old || '/') = 1",
                        {"old": old, "new": here.as_uri()},
                    )


@contextmanager
def _connected(database: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        yield connection


def _uri(database: Path) -> str:
    return f"sqlite:///{quote(str(database))}"
