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
from txnflow.data.sources.spool import spool
from txnflow.errors import ConfigError, DataError, TransientError

Batches = Iterator[pa.RecordBatch]
_ROWS_AT_ONCE = 1 << 16
_SAMPLES = {"TEXT": "''", "REAL": "0.5", "INTEGER": "0", "BLOB": "x'00'"}


@contextmanager
def state_of(uri: str, query: str, name: str) -> Iterator[Snapshot]:
    """The query is only ever a subquery, and PostgreSQL and SQLite are opened for reading alone."""
    query = query.rstrip("; \n")
    query = f"SELECT * FROM {query}" if re.fullmatch(r'[\w."]+', query) else query
    kind = {"postgres": "postgresql"}.get(scheme_of(uri), scheme_of(uri))
    if not kind.isidentifier():
        raise ConfigError(f'"{name}" names no kind of database. Begin its URI with postgresql:// or sqlite:///.')
    package = f"'txnflow[{kind}]'" if kind in ("postgresql", "sqlite") else f"adbc-driver-{kind}"
    driver = import_extra(f"adbc_driver_{kind}.dbapi", package, f'"{name}"')
    read: Callable[..., tuple[object, int | None, Callable[[], Batches]]] = _of_any
    if kind == "sqlite":
        if not (file := Path(uri.partition(":///")[2])).is_file():
            raise DataError(f"{file} does not exist. Write sqlite:///RELATIVE or sqlite:////ABSOLUTE.")
        uri, read = f"{file.absolute().as_uri()}?mode=ro", partial(_of_sqlite, file)
    elif kind == "postgresql":
        read = _of_postgresql
    with _asking(driver, name, True):
        connection = driver.connect(uri.removeprefix("snowflake://"))
        cursor = connection.cursor()
    try:
        with _asking(driver, name, False):
            mark, expected, batches = read(cursor, f"(\n{query}\n) AS asked")

        def write(folder: Path, last: LocalCopy | None) -> LocalCopy:
            with _asking(driver, name, True):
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
    reader = cursor.fetch_record_batch()
    yield pa.RecordBatch.from_pylist([], reader.schema)
    yield from reader


def _of_any(cursor: Any, rows: str) -> tuple[object, None, Callable[[], Batches]]:
    return None, None, lambda: _streamed(cursor, f"SELECT * FROM {rows}")


def _of_postgresql(cursor: Any, rows: str) -> tuple[object, int, Callable[[], Batches]]:
    """The server sums up the rows, in the snapshot that they are then read from, so unchanged ones do not travel."""
    cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
    cursor.execute(f"SELECT * FROM {rows} LIMIT 0")
    schema = cursor.fetch_arrow_table().schema
    numeric = [at for at, kind in enumerate(schema.types) if getattr(kind, "type_name", "") == "numeric"]
    scales = "".join(f", coalesce(max(scale(c{at})), 0)" for at in numeric)
    named = ", ".join(f"c{at}" for at in range(len(schema)))
    cursor.execute(
        f"SELECT count(*), sum(hashtextextended(ROW(asked.*)::text, 0))::text {scales} FROM {rows} ({named})"
    )
    [(count, total, *found)] = cursor.fetchall()
    digits = dict(zip(numeric, found, strict=True))
    return [str(schema), count, total], count, lambda: _typed(_streamed(cursor, f"SELECT * FROM {rows}"), digits)


def _typed(batches: Batches, scales: dict[int, int]) -> Batches:
    """The driver gives NUMERIC as text, in which 1.234 could be taken for a thousand."""
    for batch in batches:
        columns = batch.columns
        for at, scale in scales.items():
            columns[at] = pc.if_else(pc.equal(pc.utf8_lower(text := columns[at].storage), "nan"), None, text)
            with suppress(ValueError):  # one that is infinite, or has more than 38 digits, stays text
                columns[at] = columns[at].cast(pa.decimal128(38, scale))
        yield pa.record_batch(columns, names=batch.schema.names)


def _of_sqlite(file: Path, cursor: Any, rows: str) -> tuple[object, None, Callable[[], Batches]]:
    files = [own for own in (file, Path(f"{file}-wal")) if own.exists() and own.stat().st_size]
    mark = [str(file), *((own.stat().st_size, own.stat().st_mtime_ns) for own in files)]

    is_repeatable = not re.search(r"(?i)'now'|current_|random|\(\s*\)", rows)  # as date() is not

    def batches() -> Batches:
        """A column may hold values of several types, and the driver goes by the first rows. So those are given it."""
        cursor.execute(f"SELECT * FROM {rows} LIMIT 0")
        names = list(map(identifier, cursor.fetch_arrow_table().schema.names))
        large = "typeof({0}) = 'integer' AND {0} NOT BETWEEN -9e15 AND 9e15"
        found = (
            f"coalesce(group_concat(DISTINCT CASE WHEN {large.format(name)} THEN 'large' ELSE typeof({name}) END), '')"
            for name in names
        )
        cursor.execute(f"SELECT {', '.join(found)} FROM {rows}")
        kinds = [_widest(set(own.split(",")) - {"null"}) for own in cursor.fetchall()[0]]
        first = ", ".join(f"{_SAMPLES[kind]} AS {name}" for name, kind in zip(names, kinds, strict=True))
        rest = ", ".join(f"CAST({name} AS {kind})" for name, kind in zip(names, kinds, strict=True))
        cursor.adbc_statement.set_options(**{"adbc.sqlite.query.batch_rows": str(_ROWS_AT_ONCE)})
        for number, batch in enumerate(_streamed(cursor, f"SELECT {first} UNION ALL SELECT {rest} FROM {rows}")):
            yield batch[1:] if number == 1 else batch

    return mark if is_repeatable else None, None, batches


def _widest(kinds: set[str]) -> str:
    if kinds <= {"integer", "large"}:
        return "INTEGER"
    return "REAL" if kinds <= {"integer", "real"} else "BLOB" if kinds == {"blob"} else "TEXT"


@contextmanager
def _asking(driver: Any, name: str, may_pass: bool) -> Iterator[None]:
    """With `may_pass`, a failure that is not plainly the user's is worth another attempt."""
    try:
        yield
    except (driver.Error, pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the disk's fault
            raise
        reason = " ".join(str(error).partition("Query was")[0].split()).rstrip(".")
        is_ours = isinstance(error, driver.ProgrammingError) or re.search(
            "authentication|does not exist|no such|syntax|invalid", reason
        )
        if re.search("terminat|closed the connection", reason) or (may_pass and not is_ours):
            raise TransientError(
                f'Cannot read "{name}": {reason}. Check that the database is up, then try again.'
            ) from None
        raise DataError(f'Cannot read "{name}": {reason}. Check the query, the URI and the credentials.') from None
