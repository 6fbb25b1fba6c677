"""Side tables: which columns each supplies, and adding them to the events without ever doubling one."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field

from txnflow.config.data import Column, DataConfig, Join
from txnflow.config.values import same_column
from txnflow.data.database import Connection, identifier, one
from txnflow.data.headers import missing_column, quoted
from txnflow.data.parsing.columns import Columns, other_time, read_valid_from
from txnflow.data.parsing.date_order import date_order
from txnflow.data.shards import Shards
from txnflow.data.sources.source import Source
from txnflow.data.table import BadRows, RowParser, Table, parse_into
from txnflow.errors import DataError
from txnflow.features.periods import NEVER
from txnflow.text import normalized_ids

_MANY_UNMATCHED = 0.05
"""From this share on, a model that scores warns of them too."""


class JoinSummary(BaseModel):
    name: str
    columns: list[str]
    """Those that it supplied."""
    rows: int
    repeated: int
    """Rows that were left out, because an earlier one has the same key and `valid_from`."""
    unmatched: int
    """Events that found no row."""
    mismatch: str = Field("", exclude=True)
    """If they are many, a clause that counts them and shows a key."""
    has_values: bool = Field(True, exclude=True)
    """Whether any row has a value in any of its `columns`."""


@dataclass
class SideTable:
    number: int
    join: Join
    table: Table
    supplies: list[Column] = field(default_factory=list)

    def has(self, name: str) -> bool:
        return name in self.table.columns and name not in self.table.absent

    def is_keyed_by_entity(self, data: DataConfig) -> bool:
        return any(same_column(key, name) for key in self.join.key for name in data.entity)

    @property
    def keys(self) -> list[Column]:
        """The key columns, under the events' names for them."""
        setting = f"data.joins.{self.number}.key"
        return [Column(f"key{self.number}_{index}", name, setting) for index, name in enumerate(self.join.key)]


@contextmanager
def open_side_tables(con: Connection, data: DataConfig, sources: Mapping[str, Source]) -> Iterator[list[SideTable]]:
    with ExitStack() as stack:
        sides = []
        for number, join in enumerate(data.joins):
            needed = dict.fromkeys(join.key.values(), f"data.joins.{number}.key")
            needed |= {join.valid_from: f"data.joins.{number}.valid_from"} if join.valid_from else {}
            later_keys = [name for other in data.joins[number + 1 :] for name in other.key]
            offered = dict.fromkeys([*(column.name for column in data.source_columns), *later_keys], "data")
            opened = sources[f"join {number}"].open(con, offered | needed, offered.keys() - needed.keys())
            sides.append(SideTable(number, join, stack.enter_context(opened)))
        yield sides


def require_dates_or_static(sides: list[SideTable], data: DataConfig) -> None:
    """For training. An export of today's values would tell every past example what became of its entity."""
    for side in sides:
        if side.join.valid_from or side.join.static:
            continue
        if any(same_column(name, "valid_from") for name in side.table.all_columns):
            raise _undated(side, f"has a column valid_from, which data.joins.{side.number} does not name")
        if side.is_keyed_by_entity(data):
            raise _undated(side, "is keyed by the entity and has no valid_from")


def _undated(side: SideTable, cause: str) -> DataError:
    setting = f"data.joins.{side.number}"
    return DataError(
        f"{side.table.name} {cause}, so past events could get values that were set later, such as today's status. "
        f"Name the column with the time from which each row holds in {setting}.valid_from. If the values do not "
        f"depend on what happened later, as a year of birth does not, set {setting}.static: true."
    )


def divide_columns(events: Table, sides: list[SideTable], columns: list[Column]) -> list[Column]:
    """Give each side the columns that it supplies. Those that are left come from the events, keys among them."""
    event_columns = []

    def place(column: Column, before: list[SideTable]) -> None:
        side = next((side for side in before if side.has(column.name)), None)
        if column.name not in events.absent:
            event_columns.append(column)
        elif side:
            side.supplies.append(column)
        else:
            tables = [events, *(side.table for side in before)]
            names = [name for table in tables for name in table.all_columns]
            raise missing_column(column.name, column.setting, names, " with ".join(table.name for table in tables))

    for column in columns:
        place(column, sides)
    for side in reversed(sides):
        for key in side.keys if side.supplies else ():
            place(key, sides[: side.number])
    return event_columns


def _refuse_contradictions(side: SideTable, keys: str, present: str) -> None:
    """For training. Which of such rows comes first in an export is chance."""
    values = ", ".join(column.alias for column in side.supplies)
    count, example = one(
        side.table.con,
        f"""SELECT count(*), arg_min(key, position) FROM (
            SELECT concat_ws('|', {keys}) AS key, min(position) AS position FROM side_rows
            WHERE fault IS NULL AND {present} GROUP BY {keys}, valid_from HAVING count(DISTINCT row({values})) > 1
        )""",
    )
    if count:
        setting = f"data.joins.{side.number}.valid_from"
        cure = (
            "give each its own valid_from"
            if side.join.valid_from
            else f"if they held at different times, set {setting}"
        )
        raise DataError(
            f"{side.table.name} has rows with one key and different values, such as {quoted(example)} "
            f"({count:,} in all). Keep the right row of each, or {cure}."
        )


@dataclass
class Joiner:
    """Adds the side tables' columns to `events`, one table after another."""

    events: Shards
    data: DataConfig
    bad_rows: BadRows
    model_formats: Mapping[str, str] | None
    """A model's formats, when it scores."""
    copies: Path | None
    """A folder for what was read of each side table, in a form that reads the same again."""
    formats: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def add_all(self, sides: list[SideTable]) -> list[JoinSummary]:
        for side in (side for side in sides if not side.supplies and self.copies):
            names = filter(None, [*side.join.key.values(), side.join.valid_from])
            self._write(side, pa.table(dict.fromkeys(names, pa.array([], pa.string()))))
        return [self._add(side) for side in sides if side.supplies]

    def _add(self, side: SideTable) -> JoinSummary:
        con = side.table.con
        name = side.table.name
        if not side.table.rows and self.model_formats is None:
            raise DataError(f"{name} has no rows, so no event would get its columns. Export it again.")
        keys = [key.alias for key in side.keys]
        key_list = ", ".join(keys)
        self._load(side)
        present = " AND ".join(f"{key} IS NOT NULL" for key in keys)
        con.execute(
            f"""CREATE TABLE side AS FROM side_rows WHERE fault IS NULL AND {present}
            QUALIFY row_number() OVER (PARTITION BY {key_list}, valid_from ORDER BY position) = 1"""
        )
        if self.model_formats is None:
            self._refuse_empty_dates(side)
        repeated, example = one(
            con,
            f"""SELECT count(*), arg_min(concat_ws('|', {key_list}), position)
            FROM side_rows ANTI JOIN side USING (position) WHERE fault IS NULL AND {present}""",
        )
        if repeated and self.model_formats is None:
            _refuse_contradictions(side, key_list, present)
        if repeated:
            cure = "Remove them." if side.join.valid_from else "If they held at different times, set valid_from."
            self.warnings.append(
                f"{repeated:,} rows of {name} repeat a key, such as {quoted(example)}. The first row counts. {cure}"
            )
        if self.copies:
            self._copy(side)
        added = ", ".join(f"side.{column.alias}" for column in side.supplies)
        same_key = " AND ".join(f"event.{key} = side.{key}" for key in keys)
        join = f"LEFT JOIN {self.events.broadcast('FROM side ORDER BY position')} side ON {same_key}"
        if side.join.valid_from:
            join = f"ASOF {join} AND event.time >= side.valid_from"
        joined = f"SELECT event.*, {added}, side.position IS NOT NULL AS matched FROM events event {join}"
        self.events = self.events.persist(joined)
        unmatched, mismatch = self._count_unmatched(side, key_list)
        self.events = self.events.select(f"SELECT * EXCLUDE ({key_list}, matched) FROM events")
        value_counts = one(con, f"SELECT {', '.join(f'count({column.alias})' for column in side.supplies)} FROM side")
        con.execute("DROP TABLE side; DROP TABLE side_rows")
        supplied = list(dict.fromkeys(column.name for column in side.supplies))
        return JoinSummary(
            name=name,
            columns=supplied,
            rows=side.table.rows,
            repeated=repeated,
            unmatched=unmatched,
            mismatch=mismatch,
            has_values=any(value_counts),
        )

    def _refuse_empty_dates(self, side: SideTable) -> None:
        """If every row has always held, naming `valid_from` has told nothing."""
        column = side.join.valid_from
        if not column or side.join.static or not side.is_keyed_by_entity(self.data):
            return
        (is_undated,) = one(side.table.con, f"SELECT max(valid_from) = {-NEVER} FROM side")
        if is_undated:
            raise _undated(side, f"is keyed by the entity and has no real date in {quoted(column)}")

    def _load(self, side: SideTable) -> None:
        join = side.join
        key_names = list(side.join.key.values())
        keys = [key._replace(name=name) for key, name in zip(side.keys, key_names, strict=True)]
        columns = Columns.survey(side.table, [*keys, *side.supplies], key_names, self.data.decimal, self.model_formats)
        setting = f"data.joins.{side.number}.time_format"
        format_key = f"valid_from:{side.number}"
        time = other_time(join.valid_from, join.time_format, setting, self.data) if join.valid_from else None
        order = date_order(columns.table, time, (self.model_formats or {}).get(format_key)) if time else None

        def select(parser: RowParser) -> list[str]:
            since = read_valid_from(parser, time, order) if time else "NULL"
            return [*columns.select(parser), f"coalesce({since}::BIGINT, {-NEVER}) AS valid_from"]

        if skipped := parse_into(columns.table, "side_rows", select, self.bad_rows):
            self.warnings.append(f"Skipped {skipped:,} bad rows of {side.table.name}.")
        self.formats |= columns.formats | ({format_key: order} if order else {})
        self.warnings += [*side.table.warnings, *columns.warnings]

    def _count_unmatched(self, side: SideTable, keys: str) -> tuple[int, str]:
        """Counts the events that have no row in the side table, and warns of them."""
        con = side.table.con
        key = f"concat_ws('|', {keys})"
        keyed = f"FILTER (NOT matched AND {key} <> '')"
        counted = self.events.map(
            f"""SELECT count(*) AS total, count(*) FILTER (NOT matched) AS unmatched,
                arg_min({key}, position) {keyed} AS example, min(position) {keyed} AS position FROM events"""
        )
        totals = f"SELECT sum(total), sum(unmatched), arg_min(example, position) FROM {counted}"
        events, unmatched, example = one(con, totals)
        if not unmatched or (self.model_formats is not None and unmatched < _MANY_UNMATCHED * events):
            return unmatched, ""
        side_keys = con.sql(f"SELECT {key} FROM side ORDER BY position").to_arrow_table()[0].combine_chunks()
        message = f"{unmatched:,} of {events:,} events have no row in {side.table.name}"
        if example is None:
            message += ", since they have no key"
        elif side_keys.index(example).as_py() >= 0:
            message += f", such as one with the key {quoted(example)}, which comes before its first valid_from"
        else:
            message += f", such as the key {quoted(example)}"
            similar = normalized_ids(side_keys).index(normalized_ids(pa.array([example]))[0]).as_py()
            if similar >= 0:
                message += f", which it spells {quoted(side_keys[similar])}"
            elif unmatched == events and len(side_keys):
                message += f"; it has keys such as {quoted(side_keys[0])}"
        if unmatched == events and self.model_formats is None:
            raise DataError(f"{message}. Check data.joins.{side.number}, and export the keys alike.")
        self.warnings.append(f"{message}. Its columns are missing for them.")
        return unmatched, message

    def _copy(self, side: SideTable) -> None:
        join = side.join
        unit = self.data.time_unit
        # A column that is read both as a number and as text is kept as text, which gives the number too.
        named = {column.name: column.alias for column in sorted(side.supplies, key=lambda c: not c.is_number)}
        named |= {name: key.alias for key, name in zip(side.keys, join.key.values(), strict=True)}
        if join.valid_from:
            since = f"nullif(valid_from, {-NEVER})"
            named[join.valid_from] = f"{since} / {unit}" if unit else f"make_timestamp({since})::TIMESTAMPTZ"
        selected = ", ".join(f"{sql} AS {identifier(name)}" for name, sql in named.items())
        rows = side.table.con.sql(f"SELECT {selected} FROM side ORDER BY side.position").to_arrow_table()
        self._write(side, rows.combine_chunks())

    def _write(self, side: SideTable, rows: pa.Table) -> None:
        assert self.copies
        self.copies.mkdir(parents=True, exist_ok=True)
        pq.write_table(rows, self.copies / f"{side.number}.parquet")
