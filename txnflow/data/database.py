"""The DuckDB connection, and the one place where names and text are quoted for SQL."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb

from txnflow.errors import DataError
from txnflow.store.files import writing

Connection = duckdb.DuckDBPyConnection

# Each thread holds buffers that cannot spill, so many threads would exhaust a small limit.
_BYTES_PER_THREAD = 200_000_000


@contextmanager
def connect(scratch: Path, memory_bytes: int, threads: int | None) -> Iterator[Connection]:
    """A database in UTC that spills into a folder of its own under `scratch`, removed at the end."""
    scratch.mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix=".duckdb-", dir=scratch.absolute())
    con = duckdb.connect(
        config={
            "memory_limit": f"{memory_bytes}B",
            "temp_directory": folder,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
        }
    )
    try:
        threads = threads or thread_count(con)
        con.execute(f"SET threads = {max(1, min(threads, memory_bytes // _BYTES_PER_THREAD))}")
        con.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'")
        with writing(scratch):
            yield _without_progress_bar(con)
    except duckdb.OutOfMemoryException as error:
        raise DataError(
            f"The data does not fit in {memory_bytes / 1e9:g} GB of working memory and the free disk under "
            f"{scratch} ({str(error).splitlines()[0]}). Raise runtime.memory_limit, or free some disk."
        ) from None
    finally:
        con.close()
        shutil.rmtree(folder, ignore_errors=True)


def another(con: Connection) -> Connection:
    """A connection to the same database, for another thread or for streaming a result. The caller closes it."""
    return _without_progress_bar(con.cursor())


def _without_progress_bar(con: Connection) -> Connection:
    # In a notebook without ipywidgets DuckDB has no bar to draw, and refuses the setting.
    with suppress(duckdb.InvalidInputException):
        con.execute("SET enable_progress_bar = false")
    return con


def thread_count(con: Connection) -> int:
    return int(one(con, "SELECT current_setting('threads')")[0])


def scratch_folder(con: Connection) -> Path:
    """Where the connection's temporary files go."""
    return Path(one(con, "SELECT current_setting('temp_directory')")[0])


def one(con: Connection, query: str, parameters: object = None) -> tuple:
    """The single row of a query."""
    # A result that is only partly fetched keeps the connection busy.
    return con.execute(query, parameters).fetchall()[0]


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str | None) -> str:
    """Text for places where a value cannot be bound, such as views and generated select lists."""
    if text is None:
        return "NULL::VARCHAR"
    return "'" + text.replace("\0", "").replace("'", "''") + "'"
