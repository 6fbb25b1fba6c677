"""The result of a query, streamed through ADBC."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from txnflow.config.addresses import scheme_of
from txnflow.data.database import identifier
from txnflow.data.sources.snapshots import LocalCopy, Snapshot, import_extra
from txnflow.data.sources.spool import batches_of, spool
from txnflow.errors import ConfigError, DataError, TransientError

Batches = Iterator[pa.RecordBatch]
_Result = tuple[object, int | None, Callable[[], Batches]]
"""The `Snapshot.mark` of a query's result, its number of rows if that is known, and what reads it."""
_ROWS_AT_ONCE = 1 << 16
_SAMPLES = {"TEXT": "''", "REAL": "0.5", "INTEGER": "0", "BLOB": "x'00'"}


@contextmanager
def snapshot_of(uri: str, query: str, name: str) -> Iterator[Snapshot]:
    """The query is only ever a subquery, and PostgreSQL and SQLite are opened for reading alone."""
    query = query.rstrip("; \n")
    query = f"SELECT * FROM {query}" if re.fullmatch(r'[\w."]+', query) else query
    kind = {"postgres": "postgresql"}.get(scheme_of(uri), scheme_of(uri))
    if not kind.isidentifier():
        raise ConfigError(f'"{name}" names no kind of database. Begin its URI with postgresql:// or sqlite:///.')
    package = f"'txnflow[{kind}]'" if kind in ("postgresql", "sqlite") else f"adbc-driver-{kind}"
    driver = import_extra(f"adbc_driver_{kind}.dbapi", package, f'"{name}"')
    read: Callable[[Any, str], _Result] = _of_any
    if kind == "sqlite":
        file = Path(uri.partition(":///")[2])
        if not file.is_file():
            raise DataError(f"{file} does not exist. Write sqlite:///RELATIVE or sqlite:////ABSOLUTE.")
        uri = f"{file.absolute().as_uri()}?mode=ro"
        read = partial(_of_sqlite, file)
    elif kind == "postgresql":
        read = _of_postgresql
    with _translating_errors(driver, name, may_be_transient=True):
        connection = driver.connect(uri.removeprefix("snowflake://"))
        cursor = connection.cursor()
    try:
        with _translating_errors(driver, name, may_be_transient=False):
            mark, expected, batches = read(cursor, f"(\n{query}\n) AS asked")

        def write(folder: Path, last: LocalCopy | None) -> LocalCopy:
            with _translating_errors(driver, name, may_be_transient=True):
                rows = spool(batches(), folder, "query")
            if expected not in (None, rows):
                raise TransientError(f'"{name}" gave {rows:,} rows, and then {expected:,}. Make the query repeatable.')
            return LocalCopy(path=".")

        yield Snapshot(mark, write)
    finally:
        for opened in (cursor, connection):
            with suppress(driver.Error):
                opened.close()


def _streamed(cursor: Any, query: str) -> Batches:
    cursor.execute(query)
    yield from batches_of(cursor.fetch_record_batch())


def _of_any(cursor: Any, subquery: str) -> _Result:
    return None, None, lambda: _streamed(cursor, f"SELECT * FROM {subquery}")


def _of_postgresql(cursor: Any, subquery: str) -> _Result:
    """The server hashes the rows in the transaction that reads them, so an unchanged result is not downloaded."""
    cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
    cursor.execute(f"SELECT * FROM {subquery} LIMIT 0")
    schema = cursor.fetch_arrow_table().schema
    numeric = [index for index, kind in enumerate(schema.types) if getattr(kind, "type_name", "") == "numeric"]
    scales = "".join(f", coalesce(max(scale(c{index})), 0)" for index in numeric)
    named = ", ".join(f"c{index}" for index in range(len(schema)))
    cursor.execute(
        f"SELECT count(*), sum(hashtextextended(ROW(asked.*)::text, 0))::text {scales} FROM {subquery} ({named})"
    )
    [(count, total, *largest_scales)] = cursor.fetchall()
    digits = dict(zip(numeric, largest_scales, strict=True))
    return [str(schema), count, total], count, lambda: _typed(_streamed(cursor, f"SELECT * FROM {subquery}"), digits)


def _typed(batches: Batches, scales: dict[int, int]) -> Batches:
    """The driver gives NUMERIC as text, in which 1.234 could be taken for a thousand."""
    for batch in batches:
        columns = batch.columns
        for index, scale in scales.items():
            text = columns[index].storage
            columns[index] = pc.if_else(pc.equal(pc.utf8_lower(text), "nan"), None, text)
            with suppress(ValueError):  # one that is infinite, or has more than 38 digits, stays text
                columns[index] = columns[index].cast(pa.decimal128(38, scale))
        yield pa.record_batch(columns, names=batch.schema.names)


def _of_sqlite(file: Path, cursor: Any, subquery: str) -> _Result:
    statuses = [path.stat() for path in (file, Path(f"{file}-wal")) if path.exists()]
    mark = [str(file), *((status.st_size, status.st_mtime_ns) for status in statuses if status.st_size)]
    is_repeatable = not re.search(r"(?i)'now'|current_|random|\(\s*\)", subquery)  # as date() is not

    def batches() -> Batches:
        """A column may mix types, and the driver infers one from the first row. So a sample row is put first."""
        cursor.execute(f"SELECT * FROM {subquery} LIMIT 0")
        names = list(map(identifier, cursor.fetch_arrow_table().schema.names))
        large = "typeof({0}) = 'integer' AND {0} NOT BETWEEN -9e15 AND 9e15"
        types = (
            f"coalesce(group_concat(DISTINCT CASE WHEN {large.format(name)} THEN 'large' ELSE typeof({name}) END), '')"
            for name in names
        )
        cursor.execute(f"SELECT {', '.join(types)} FROM {subquery}")
        kinds = [_widest(set(listed.split(",")) - {"null"}) for listed in cursor.fetchall()[0]]
        first = ", ".join(f"{_SAMPLES[kind]} AS {name}" for name, kind in zip(names, kinds, strict=True))
        rest = ", ".join(f"CAST({name} AS {kind})" for name, kind in zip(names, kinds, strict=True))
        cursor.adbc_statement.set_options(**{"adbc.sqlite.query.batch_rows": str(_ROWS_AT_ONCE)})
        for number, batch in enumerate(_streamed(cursor, f"SELECT {first} UNION ALL SELECT {rest} FROM {subquery}")):
            yield batch[1:] if number == 1 else batch

    return mark if is_repeatable else None, None, batches


def _widest(kinds: set[str]) -> str:
    if kinds <= {"integer", "large"}:
        return "INTEGER"
    if kinds <= {"integer", "real"}:
        return "REAL"
    return "BLOB" if kinds == {"blob"} else "TEXT"


@contextmanager
def _translating_errors(driver: Any, name: str, may_be_transient: bool) -> Iterator[None]:
    """With `may_be_transient`, a failure that is not plainly the user's is worth another attempt."""
    try:
        yield
    except (driver.Error, pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the disk's fault
            raise
        reason = " ".join(str(error).partition("Query was")[0].split()).rstrip(".")
        is_users_fault = re.search("authentication|does not exist|no such|syntax|invalid", reason)
        is_permanent = is_users_fault or isinstance(error, driver.ProgrammingError)
        message = f'Cannot read "{name}": {reason}.'
        if re.search("terminat|closed the connection", reason) or (may_be_transient and not is_permanent):
            raise TransientError(f"{message} Check that the database is up, then try again.") from None
        raise DataError(f"{message} Check the query, the URI and the credentials.") from None
