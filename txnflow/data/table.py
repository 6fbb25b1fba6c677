"""A source as a table in DuckDB, the queries that interpret it, and what becomes of rows that cannot be read."""

import csv
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from txnflow.data.database import Connection, another
from txnflow.data.headers import named_columns, quoted
from txnflow.data.shards import LocalQuery, QueryRunner, Shards, local_queries
from txnflow.errors import DataError
from txnflow.text import escape_formula

INTEGER_TYPES = {f"{sign}{size}" for sign in ("", "U") for size in ("TINYINT", "SMALLINT", "INTEGER", "BIGINT")}
_KEPT_CHARACTERS = 1000


@dataclass(frozen=True)
class SourceColumn:
    """How a batch's query gives one of the user's columns."""

    sql: str
    type: str = "VARCHAR"
    typed: str = "false"
    """SQL that is true where text is the plain spelling of a number or a time that the file stored as one."""
    words: tuple[str, ...] = ()
    """Spellings of missing that are values in this column, such as Namibia's `NA`."""
    folds_spaces: bool = True
    """Whether a no-break space, or the like, inside a text is read as an ordinary one."""
    is_clean: bool = False
    """Whether every text in it is empty or is read just as it is spelt, which saves most of the time of parsing."""


@dataclass(frozen=True)
class Batch:
    """Rows whose columns have the same types.

    The query also gives `position`, and for a line that is no row, its `problem` and its `unsplit` text.
    """

    query: str
    columns: dict[str, SourceColumn]
    has_nulls: bool = False
    """Whether the format can store a missing value, so that no text needs to stand for one."""


@dataclass(frozen=True)
class Table:
    con: Connection
    name: str
    columns: list[str]
    batches: list[Batch]
    rows: int
    points_are_decimal: bool
    """Whether `1.234` is safe to read as it stands: no file is delimited as decimal-comma countries do."""
    notes: dict[str, str]
    """Warnings, by what they are about: of files that share a fault, only the first is named."""
    all_columns: list[str]
    locate: Callable[[int], tuple[str, str, int]]
    """For a position: the file, `line` or `row`, and its number from 1."""
    starts: list[int] = field(default_factory=list)
    """The position at which each file starts."""
    unread: dict[str, str] = field(default_factory=dict)
    """Where every column was asked for: those that no config can name, and why."""
    absent: frozenset[str] = frozenset()
    """The optional columns that no file has."""
    runner: QueryRunner | None = None
    """What reads the batches, if not `con` itself."""

    @property
    def warnings(self) -> list[str]:
        return list(self.notes.values())

    def query_batches(self, queries: Sequence[str]) -> list[list[tuple]]:
        """The rows of each query, which reads one batch."""
        results = (self.runner or LocalQuery(self.con)).results(queries)
        return [self.con.execute(f"FROM {relation}").fetchall() for relation in results]

    def value(self, column: str, position: int) -> str:
        queries = (
            f"SELECT {batch.columns[column].sql}::VARCHAR FROM ({batch.query}) WHERE position = {position}"
            for batch in self.batches
        )
        return next(value for query in queries for (value,) in self.con.execute(query).fetchall())

    def place(self, position: int) -> str:
        """Such as `cards.csv line 1042`."""
        return "{} {} {}".format(*self.locate(position))


@dataclass(frozen=True)
class Fault:
    """A condition in SQL that makes a row bad."""

    condition: str
    columns: tuple[str, ...]
    reason: str
    """Completes `"value" in column "name" ...`."""
    cure: str = "Fix the row"


class RowParser:
    """Builds the query that parses a batch, and collects the faults that its rows may have."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.faults: list[Fault] = []
        self._names: dict[str, str] = {}
        self._depths: dict[str, int] = {}

    def column(self, name: str) -> SourceColumn:
        return self.batch.columns[name]

    def let(self, expression: str) -> str:
        """A name for an expression, which is then computed once per row however often it is used."""
        if expression not in self._names:
            name = f"step_{len(self._names)}"
            self._names[expression] = name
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


def is_numeric(sql_type: str) -> bool:
    return sql_type in INTEGER_TYPES or sql_type in ("FLOAT", "DOUBLE") or sql_type.startswith("DECIMAL")


@dataclass(frozen=True)
class BadRow:
    position: int
    columns: tuple[str, ...]
    value: str
    reason: str
    cure: str

    def describe(self, table: Table) -> str:
        where = f" in {named_columns(self.columns)}" if self.columns else ""
        value = quoted(self.value) if self.value else "the empty value"
        return f"{table.place(self.position)}: {value}{where} {self.reason}."


@dataclass
class BadRows:
    """Refuses the first bad row, or with `skip` counts them all and lists them in a CSV at `path`."""

    skip: bool
    path: Path | None
    may_skip: bool = True
    count: int = 0
    first: str = ""
    """A description of the first bad row, to which `cure` belongs."""
    cure: str = ""

    def add(self, table: Table, count: int, rows: Iterable[BadRow]) -> None:
        if not count:
            return
        rows = iter(rows)
        first = next(rows)
        if not self.skip:
            skipping = ", or set data.on_bad_rows: skip" if self.may_skip else ""
            others = f" {count:,} rows are bad in all." if count > 1 else ""
            raise DataError(f"{first.describe(table)}{others} {first.cure}{skipping}.")
        if not self.first:
            self.first = first.describe(table)
            self.cure = first.cure
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # The byte order mark makes Excel read the file as UTF-8.
            with self.path.open("a" if self.count else "w", encoding="utf-8-sig", newline="") as file:
                writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
                if not self.count:
                    writer.writerow(["file", "line", "column", "value", "reason"])
                for row in chain([first], rows):
                    name, _, line = table.locate(row.position)
                    writer.writerow(map(escape_formula, [name, line, ", ".join(row.columns), row.value, row.reason]))
        self.count += count


SelectList = Callable[[RowParser], list[str]]


def parse_rows(table: Table, columns: SelectList, bad_rows: BadRows) -> tuple[Shards, int]:
    """A shard per batch of `position`, the `columns` and `fault` (NULL in a good row), and how many rows are bad."""
    assert table.runner
    parsers = [RowParser(batch) for batch in table.batches]
    queries = []
    for parser in parsers:
        selected = columns(parser)
        queries.append(parser.select("position::BIGINT AS position", *selected, f"{parser.first_fault()} AS fault"))
    parsed = Shards(table.con, table.runner.stored(queries), table.runner)
    count = parsed.count("fault IS NOT NULL")
    if count:
        limit = None if bad_rows.skip and bad_rows.path else 1
        with closing(_bad_rows_of(parsed, parsers, limit)) as rows:
            bad_rows.add(table, count, rows)
    return parsed, count


def parse_into(table: Table, target: str, columns: SelectList, bad_rows: BadRows) -> int:
    """`parse_rows` into the new table `target` of this process. Returns the count of bad rows."""
    with local_queries(table.con) as runner:
        parsed, count = parse_rows(replace(table, runner=runner), columns, bad_rows)
        table.con.execute(f"CREATE TABLE {target} AS FROM {parsed.all_rows()}")
    return count


def _bad_rows_of(parsed: Shards, parsers: list[RowParser], limit: int | None) -> Generator[BadRow, None, None]:
    in_order = f"ORDER BY 1 LIMIT {limit}" if limit else "ORDER BY 1"
    queries = []
    for index, (parser, shard) in enumerate(zip(parsers, parsed.shards, strict=True)):
        values = "".join(f" WHEN {i} THEN {_value_sql(parser, fault)}" for i, fault in enumerate(parser.faults))
        value = f"left(CASE fault WHEN -1 THEN unsplit{values} END, {_KEPT_CHARACTERS})"
        queries.append(
            f"""SELECT position, {index} AS batch, fault, problem, {value} AS shown FROM ({parser.batch.query})
            JOIN (SELECT position, fault FROM ({shard.query}) WHERE fault IS NOT NULL) USING (position) {in_order}"""
        )
    with another(parsed.con) as cursor:
        cursor.execute(f"FROM {parsed.runner.union(queries)} {in_order}")
        while rows := cursor.fetchmany(10_000):
            for position, index, fault_number, problem, value in rows:
                if problem:
                    yield BadRow(position, (), value, problem, "Fix the file")
                else:
                    fault = parsers[index].faults[fault_number]
                    yield BadRow(position, fault.columns, value, fault.reason, fault.cure)


def _value_sql(parser: RowParser, fault: Fault) -> str:
    return f"concat_ws(' ', {', '.join(f'{parser.column(name).sql}::VARCHAR' for name in fault.columns)})"
