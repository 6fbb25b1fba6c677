"""The result of a query, streamed through ADBC."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from txnflow.config.addresses import scheme_of
from txnflow.data.sources import postgresql, sqlite
from txnflow.data.sources.snapshots import LocalCopy, Snapshot, import_extra
from txnflow.data.sources.spool import Batches, spool, streamed, table_title
from txnflow.errors import ConfigError, DataError, TransientError

_Result = tuple[object, int | None, Callable[[], Batches]]
"""The `Snapshot.mark` of a query's result, its number of rows if that is known, and what reads it."""
# The SQLSTATE classes of a lost connection, a rollback, a lack of resources and an operator's intervention; and a lock.
_TRANSIENT_STATES = ("08", "40", "53", "57", "55P03")
# A driver gives no SQLSTATE when it cannot connect, or once rows have begun to arrive.
_TRANSIENT_MESSAGE = re.compile(
    r"(?i)is locked|timeout|timed out|cancel|terminat|closed the connection|connection (refused|reset|slots)|too many"
    r"|system is (starting|shutting|in recovery|not yet)|could not (translate host|receive|send)|unreachable|no route"
    r"|SSL SYSCALL|unavailable"
)


@contextmanager
def snapshot_of(uri: str, query: str | None, name: str) -> Iterator[Snapshot]:
    """The query is only ever a subquery, and PostgreSQL and SQLite are opened for reading alone.

    Without a query, an SQLite database's only table is read.
    """
    kind = {"postgres": "postgresql"}.get(scheme_of(uri), scheme_of(uri))
    if not kind.isidentifier():
        raise ConfigError(f'"{name}" names no kind of database. Begin its URI with postgresql:// or sqlite:///.')
    package = f"'txnflow[{kind}]'" if kind in ("postgresql", "sqlite") else f"adbc-driver-{kind}"
    driver = import_extra(f"adbc_driver_{kind}.dbapi", package, f'"{name}"')
    read: Callable[[Any, str], _Result] = postgresql.read if kind == "postgresql" else _read_any
    if kind == "sqlite":
        file = Path(uri.partition(":///")[2])
        if not file.is_file():
            raise DataError(f"{file} does not exist. Write sqlite:///RELATIVE or sqlite:////ABSOLUTE.")
        uri = f"{file.absolute().as_uri()}?mode=ro"
        read = partial(sqlite.read, file)
    with _translating_errors(driver, name):
        connection = driver.connect(uri.removeprefix("snowflake://"))
        cursor = connection.cursor()
    try:
        with _translating_errors(driver, name):
            if kind == "sqlite":
                sqlite.wait_for_writers(cursor)
            query = sqlite.only_table(file, cursor) if query is None else query.rstrip("; \n")
            is_table = re.fullmatch(r'(\w|\.|"[^"]*")+', query)
            title = table_title(query) if is_table else "the query"
            query = f"SELECT * FROM {query}" if is_table else query
            mark, expected, batches = read(cursor, f"(\n{query}\n) AS asked")

        def write(folder: Path, last: LocalCopy | None) -> LocalCopy:
            with _translating_errors(driver, name):
                rows = spool(batches(), folder, title)
            if expected not in (None, rows):
                raise TransientError(f'"{name}" gave {rows:,} rows, and then {expected:,}. Make the query repeatable.')
            return LocalCopy(path=".")

        yield Snapshot(mark, write)
    finally:
        for opened in (cursor, connection):
            with suppress(driver.Error):
                opened.close()


def _read_any(cursor: Any, subquery: str) -> _Result:
    return None, None, lambda: streamed(cursor, f"SELECT * FROM {subquery}")


@contextmanager
def _translating_errors(driver: Any, name: str) -> Iterator[None]:
    try:
        yield
    except (driver.Error, pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the disk's fault
            raise
        reason = " ".join(re.split("Query was|\nquery:", str(error))[0].split()).rstrip(".")
        message = f'Cannot read "{name}": {reason}.'
        state = getattr(error, "sqlstate", None)
        own_words = re.sub(r'"[^"]*"|no such .*', "", reason)  # without the user's names
        if state.startswith(_TRANSIENT_STATES) if state else _TRANSIENT_MESSAGE.search(own_words):
            raise TransientError(f"{message} Check that the database is up and not busy, then try again.") from None
        raise DataError(f"{message} Check the query, the URI and the credentials.") from None
