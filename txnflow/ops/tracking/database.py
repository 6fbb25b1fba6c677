"""MLflow's SQLite database: creating it atomically, migrating it, and following a home that has moved."""

import os
import re
import sqlite3
from contextlib import closing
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
    """It is built under a temporary name, since a process that is killed midway leaves tables that cannot be opened."""
    from mlflow import MlflowClient

    draft = database.with_name(f".{database.name}.{os.getpid()}.tmp")
    MlflowClient(sqlite_uri(draft)).search_experiments()
    draft.replace(database)


def upgrade(database: Path) -> None:
    try:
        with _connect(database) as connection:
            _migrate(database, connection)
            _relocate_artifacts(database, connection)
    except sqlite3.Error as error:
        raise DamagedError(
            f"Cannot use MLflow's database {database}: {error}. Check the disk and the file's permissions, or "
            "restore a copy. If you move it away, runs keep their models, but versions and aliases start afresh."
        ) from error


def _migrate(database: Path, connection: sqlite3.Connection) -> None:
    """MLflow's migrations are not transactions, so they work on a copy, which is copied back in one."""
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
    with replacing(backup) as temporary, _connect(temporary) as copy:
        connection.backup(copy)
    draft = database.with_name(f".{database.name}.migrating.tmp")
    try:
        with _connect(draft) as copy:
            connection.backup(copy)
            try:
                mlflow.db.upgrade.main([sqlite_uri(draft)], standalone_mode=False)
            except Exception as error:
                reason = str(error).partition("\n")[0]
                raise DamagedError(
                    f"MLflow {mlflow.__version__} cannot migrate {database}: {reason}. The database is unchanged. "
                    "Install the MLflow that you had before."
                ) from error
            copy.backup(connection)
    finally:
        draft.unlink(missing_ok=True)


def _relocate_artifacts(database: Path, connection: sqlite3.Connection) -> None:
    """MLflow stores absolute locations, which after a move or a copy are those of the old home."""
    new_root = database.with_name(ARTIFACTS)
    stored = connection.execute("SELECT artifact_location FROM experiments UNION SELECT artifact_uri FROM runs")
    matches = [re.match(rf"(file://.*/mlflow/{ARTIFACTS})(/.*|$)", uri or "") for (uri,) in stored]
    locations = [match.groups() for match in matches if match]
    for old_uri in {root for root, _ in locations} - {new_root.as_uri()}:
        old_root = unquote(old_uri.removeprefix("file://"))
        folders = (unquote(folder) for root, folder in locations if root == old_uri and folder)
        if any(os.path.exists(old_root + name) and not os.path.exists(f"{new_root}{name}") for name in folders):  # noqa: PTH110
            continue  # Another home uses this database, and keeps its own files.
        with connection:
            for table, columns in _LOCATIONS.items():
                for column in columns:
                    connection.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE instr({column} || '/', :old || '/') = 1",
                        {"old": old_uri, "new": new_root.as_uri()},
                    )


def _connect(database: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(database, timeout=60))


def sqlite_uri(database: Path) -> str:
    return f"sqlite:///{quote(str(database), safe='/ ')}"
