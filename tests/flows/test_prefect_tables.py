import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from txnflow.flows.server import create_database

MIGRATE = """
import asyncio
from prefect.server.database import provide_database_interface
asyncio.run(provide_database_interface().create_db())
"""


def migrated(database):
    """Each table's lines are sorted, since the order of its constraints changes from one process to the next."""
    url = f"sqlite+aiosqlite:///{database}"
    subprocess.run(
        [sys.executable, "-c", MIGRATE], env=os.environ | {"PREFECT_SERVER_DATABASE_CONNECTION_URL": url}, check=True
    )
    with closing(sqlite3.connect(database)) as connection:
        return sorted(sorted(line.strip(" \t,") for line in sql.splitlines()) for sql in connection.iterdump())


@pytest.mark.slow
def test_a_new_database_ends_as_if_prefect_had_run_all_its_migrations(tmp_path):
    create_database(tmp_path / "started.db")
    assert migrated(tmp_path / "started.db") == migrated(tmp_path / "empty.db")
