"""Reading a query's result from SQLite, whose columns have no fixed types."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from txnflow.data.database import identifier
from txnflow.data.sources.spool import Batches, streamed
from txnflow.errors import DataError

_ROWS_AT_ONCE = 1 << 16
_LOCK_WAIT_MS = 30_000
_SAMPLES = {"TEXT": "''", "REAL": "0.5", "INTEGER": "0", "BLOB": "x'00'"}
# Each function of dates reads the clock if it is given 'now', or no time at all.
_MAY_VARY = re.compile(
    r"(?i)\bcurrent_(date|time)|\b(date|time|datetime|julianday|unixepoch|strftime|timediff|random|randomblob)\s*\("
)


def wait_for_writers(cursor: Any) -> None:
    cursor.execute(f"PRAGMA busy_timeout = {_LOCK_WAIT_MS}")


def only_table(file: Path, cursor: Any) -> str:
    """The table that a database stands for when it is given by its path."""
    cursor.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*' ORDER BY name")
    names = [name for (name,) in cursor.fetchall()]
    if not names:
        raise DataError(f"The SQLite database {file} has no table. Check the path.")
    if len(names) > 1:
        raise DataError(
            f"The SQLite database {file} has the tables {', '.join(names[:20])}. "
            f"Name the one to read, as in sqlite:///{file}#{names[0]}"
        )
    return identifier(names[0])


def read(file: Path, cursor: Any, subquery: str) -> tuple[object, None, Callable[[], Batches]]:
    file = file.resolve()  # the write-ahead log lies beside the file itself, and not beside a link to it
    statuses = [path.stat() for path in (file, Path(f"{file}-wal")) if path.exists()]
    mark = [str(file), *((status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses if status.st_size)]
    cursor.execute("SELECT name, sql FROM sqlite_master WHERE type = 'view'")
    views = dict(cursor.fetchall())
    reads_views = any(name.lower() in subquery.lower() for name in views)  # which may read the others
    is_repeatable = not any(map(_MAY_VARY.search, [subquery, *(views.values() if reads_views else ())]))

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
        for number, batch in enumerate(streamed(cursor, f"SELECT {first} UNION ALL SELECT {rest} FROM {subquery}")):
            yield batch[1:] if number == 1 else batch

    return mark if is_repeatable else None, None, batches


def _widest(kinds: set[str]) -> str:
    if kinds <= {"integer", "large"}:
        return "INTEGER"
    if kinds <= {"integer", "real"}:
        return "REAL"
    return "BLOB" if kinds == {"blob"} else "TEXT"
