"""A source as a table in DuckDB, and the queries that interpret its values."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from txnflow.training.sources.database import Connection, one

INTEGER_TYPES = {f"{sign}{size}" for sign in ("", "U") for size in ("TINYINT", "SMALLINT", "INTEGER", "BIGINT")}


@dataclass(frozen=True)
class Column:
    sql: str
    type: str = "VARCHAR"
    typed: str = "false"
    """SQL that is true where text is the plain spelling of a number or a time that the file stored as one."""


@dataclass(frozen=True)
class Batch:
    """Rows whose columns have the same types. Its query also gives `position`, and `problem` and `unsplit`:
    why a line is no row, and its text."""

    query: str
    columns: dict[str, Column]


@dataclass(frozen=True)
class Table:
    con: Connection
    name: str
    columns: list[str]
    batches: list[Batch]
    rows: int
    points_are_decimal: bool
    """Whether `1.234` is safe to read as it stands: no file is delimited as decimal-comma countries do."""
    warnings: list[str]
    all_columns: list[str]
    locate: Callable[[int], tuple[str, str, int]]
    """For a position: the file, `line` or `row`, and its number from 1."""

    def value(self, column: str, position: int) -> str:
        queries = (
            f"SELECT {batch.columns[column].sql}::VARCHAR FROM ({batch.query}) WHERE position = {position}"
            for batch in self.batches
        )
        return one(self.con, " UNION ALL ".join(queries))[0]

    def place(self, position: int) -> str:
        return "{} {} {}".format(*self.locate(position))


@dataclass(frozen=True)
class Fault:
    condition: str
    columns: tuple[str, ...]
    reason: str
    """Completes `"value" in column "name" ...`."""
    cure: str = "Fix the row"


class Reading:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.faults: list[Fault] = []
        self._names: dict[str, str] = {}
        self._depths: dict[str, int] = {}

    def column(self, name: str) -> Column:
        return self.batch.columns[name]

    def let(self, expression: str) -> str:
        """A name for an expression, which is then worked out once a row however often it is used."""
        if expression not in self._names:
            name = self._names[expression] = f"step_{len(self._names)}"
            used = re.findall(r"step_\d+", expression)
            self._depths[name] = 1 + max((self._depths.get(step, 0) for step in used), default=0)
        return self._names[expression]

    def refuse(self, condition: str, columns: str | list[str], reason: str, cure: str = Fault.cure) -> None:
        fault = Fault(condition, (columns,) if isinstance(columns, str) else tuple(columns), reason, cure)
        if fault not in self.faults:
            self.faults.append(fault)

    def select(self, *columns: str) -> str:
        """Never filter the result on a step: DuckDB would write the steps out in full, exponentially long."""
        query = self.batch.query
        for depth in sorted(set(self._depths.values())):
            steps = (f"{sql} AS {name}" for sql, name in self._names.items() if self._depths[name] == depth)
            query = f"SELECT *, {', '.join(steps)} FROM ({query})"
        return f"SELECT {', '.join(columns)} FROM ({query})"

    def first_fault(self) -> str:
        """SQL for the index of a row's first fault: -1 if the line is no row at all, NULL if it is good."""
        cases = "".join(f" WHEN {fault.condition} THEN {index}" for index, fault in enumerate(self.faults))
        return f"(CASE WHEN problem IS NOT NULL THEN -1{cases} END)::SMALLINT"


def is_numeric(kind: str) -> bool:
    return kind in INTEGER_TYPES or kind in ("FLOAT", "DOUBLE") or kind.startswith("DECIMAL")
