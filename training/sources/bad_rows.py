"""Filling a table from a source, and what becomes of the rows that cannot be read."""

import csv
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from txnflow.training.errors import DataError
from txnflow.training.sources.database import one
from txnflow.training.sources.headers import quoted
from txnflow.training.sources.table import Fault, Reading, Table
from txnflow.training.text import as_text

_KEPT_CHARACTERS = 1000


@dataclass(frozen=True)
class BadRow:
    position: int
    columns: tuple[str, ...]
    value: str
    reason: str
    cure: str

    def describe(self, table: Table) -> str:
        where = f" in column{'s' * (len(self.columns) > 1)} {', '.join(map(quoted, self.columns))}"
        value = quoted(self.value) if self.value else "the empty value"
        return f"{table.place(self.position)}: {value}{where if self.columns else ''} {self.reason}."


class BadRows:
    """Refuses the first bad row, or with `skip` counts them all and lists them in a CSV at `path`."""

    def __init__(self, skip: bool, path: Path | None) -> None:
        self.skip, self.path = skip, path
        self.count = 0
        self.first: str | None = None

    def add(self, table: Table, count: int, rows: Iterable[BadRow]) -> None:
        if not count:
            return
        rows = iter(rows)
        first = next(rows)
        if not self.skip:
            others = f" {count:,} rows are bad in all." if count > 1 else ""
            raise DataError(f"{first.describe(table)}{others} {first.cure}, or set data.on_bad_rows: skip.")
        self.first = self.first or first.describe(table)
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # The mark at the start makes Excel read the file as UTF-8.
            with self.path.open("a" if self.count else "w", encoding="utf-8-sig", newline="") as file:
                writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
                if not self.count:
                    writer.writerow(["file", "line", "column", "value", "reason"])
                for row in chain([first], rows):
                    name, _, line = table.locate(row.position)
                    writer.writerow(
                        [as_text(name), line, as_text(", ".join(row.columns)), as_text(row.value), row.reason]
                    )
        self.count += count


def fill(table: Table, target: str, columns: Callable[[Reading], list[str]], bad_rows: BadRows) -> int:
    """Create `target` from `position`, the `columns` and `fault` (NULL in a good row). Count the bad rows."""
    con, readings = table.con, [Reading(batch) for batch in table.batches]
    queries = []
    for reading in readings:
        selected = columns(reading)
        queries.append(reading.select("position::BIGINT AS position", *selected, f"{reading.first_fault()} AS fault"))
    con.execute(f"CREATE TABLE {target} AS {queries[0]}")
    for query in queries[1:]:
        con.execute(f"INSERT INTO {target} {query}")
    (count,) = one(con, f"SELECT count(fault) FROM {target}")
    if count:
        found = _explain(table, target, readings, limit=None if bad_rows.skip and bad_rows.path else 1)
        with closing(found):
            bad_rows.add(table, count, found)
    return count


def _explain(table: Table, target: str, readings: list[Reading], limit: int | None) -> Generator[BadRow, None, None]:
    queries = []
    for index, reading in enumerate(readings):
        values = "".join(f" WHEN {i} THEN {_shown(reading, f)}" for i, f in enumerate(reading.faults))
        value = f"left(CASE fault WHEN -1 THEN unsplit{values} END, {_KEPT_CHARACTERS})"
        queries.append(
            f"""SELECT position, {index}, fault, problem, {value} FROM ({reading.batch.query})
            JOIN (SELECT position, fault FROM {target} WHERE fault IS NOT NULL) USING (position)"""
        )
    # A cursor of its own, since a result that is read in pieces keeps its connection busy.
    with table.con.cursor() as cursor:
        cursor.execute(f"{' UNION ALL '.join(queries)} ORDER BY 1 {f'LIMIT {limit}' if limit else ''}")
        while rows := cursor.fetchmany(10_000):
            for position, index, fault, problem, value in rows:
                if problem:
                    yield BadRow(position, (), value, problem, "Fix the file")
                else:
                    found = readings[index].faults[fault]
                    yield BadRow(position, found.columns, value, found.reason, found.cure)


def _shown(reading: Reading, fault: Fault) -> str:
    return f"concat_ws(' ', {', '.join(f'{reading.column(name).sql}::VARCHAR' for name in fault.columns)})"
