"""Side tables: which columns each supplies, and adding them to the events without ever doubling one."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from txnflow.config.data import Column, DataConfig, Join
from txnflow.data.database import Connection, identifier, one
from txnflow.data.headers import missing_column, quoted
from txnflow.data.parsing.columns import Columns, other_time, read_time_or_null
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


@dataclass
class SideTable:
    number: int
    join: Join
    table: Table
    supplies: list[Column] = field(default_factory=list)

    def has(self, name: str) -> bool:
        return name in self.table.columns and name not in self.table.absent

    @property
    def keys(self) -> list[Column]:
        """As the events have them."""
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
            offered = dict.fromkeys([*(column.name for column in data.columns), *later_keys], "data")
            opened = sources[f"join {number}"].open(con, offered | needed, offered.keys() - needed.keys())
            sides.append(SideTable(number, join, stack.enter_context(opened)))
        yield sides


def divide_columns(events: Table, sides: list[SideTable], columns: list[Column]) -> list[Column]:
    """Give each side the columns that it supplies. Those that are left come from the events, keys among them."""
    own = []

    def place(column: Column, before: list[SideTable]) -> None:
        side = next((side for side in before if side.has(column.name)), None)
        if column.name not in events.absent:
            own.append(column)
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
    return own


@dataclass
class Joining:
    events: Shards
    data: DataConfig
    bad_rows: BadRows
    trained: Mapping[str, str] | None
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
        con, name, keys = side.table.con, side.table.name, [key.alias for key in side.keys]
        self._load(side)
        same, listed = " AND ".join(f"event.{key} = side.{key}" for key in keys), ", ".join(keys)
        present = " AND ".join(f"{key} IS NOT NULL" for key in keys)
        con.execute(
            f"""CREATE TABLE side AS FROM side_rows WHERE fault IS NULL AND {present}
            QUALIFY row_number() OVER (PARTITION BY {listed}, valid_from ORDER BY position) = 1"""
        )
        repeated, example = one(
            con,
            f"""SELECT count(*), arg_min(concat_ws('|', {listed}), position)
            FROM side_rows ANTI JOIN side USING (position) WHERE fault IS NULL AND {present}""",
        )
        if repeated:
            cure = "Remove them." if side.join.valid_from else "If they held at different times, set valid_from."
            self.warnings.append(
                f"{repeated:,} rows of {name} repeat a key, such as {quoted(example)}. The first row counts. {cure}"
            )
        if self.copies:
            self._copy(side)
        added = ", ".join(f"side.{column.alias}" for column in side.supplies)
        how = f"LEFT JOIN {self.events.broadcast('FROM side ORDER BY position')} side ON {same}"
        how = f"ASOF {how} AND event.time >= side.valid_from" if side.join.valid_from else how
        joined = f"SELECT event.*, {added}, side.position IS NOT NULL AS matched FROM events event {how}"
        self.events = self.events.persist(joined)
        unmatched = self._unmatched(side, listed)
        self.events = self.events.select(f"SELECT * EXCLUDE ({listed}, matched) FROM events")
        con.execute("DROP TABLE side; DROP TABLE side_rows")
        supplied = list(dict.fromkeys(column.name for column in side.supplies))
        return JoinSummary(name=name, columns=supplied, rows=side.table.rows, repeated=repeated, unmatched=unmatched)

    def _load(self, side: SideTable) -> None:
        join, theirs = side.join, list(side.join.key.values())
        keys = [key._replace(name=name) for key, name in zip(side.keys, theirs, strict=True)]
        columns = Columns.survey(side.table, [*keys, *side.supplies], theirs, self.data.decimal, self.trained)
        setting, remembered = f"data.joins.{side.number}.time_format", f"valid_from:{side.number}"
        time = other_time(join.valid_from, join.time_format, setting, self.data) if join.valid_from else None
        order = date_order(columns.table, time, (self.trained or {}).get(remembered)) if time else None

        def select(reading: RowParser) -> list[str]:
            since = read_time_or_null(reading, time, order) if time else "NULL"
            return [*columns.select(reading), f"coalesce({since}::BIGINT, {-NEVER}) AS valid_from"]

        if skipped := parse_into(columns.table, "side_rows", select, self.bad_rows):
            self.warnings.append(f"Skipped {skipped:,} bad rows of {side.table.name}.")
        self.formats |= columns.formats | ({remembered: order} if order else {})
        self.warnings += [*side.table.warnings, *columns.warnings]

    def _unmatched(self, side: SideTable, keys: str) -> int:
        con, name, key = side.table.con, side.table.name, f"concat_ws('|', {keys})"
        keyed = f"FILTER (NOT matched AND {key} <> '')"
        counted = self.events.map(
            f"""SELECT count(*) AS total, count(*) FILTER (NOT matched) AS unmatched,
                arg_min({key}, position) {keyed} AS example, min(position) {keyed} AS position FROM events"""
        )
        events, unmatched, ours = one(
            con, f"SELECT sum(total), sum(unmatched), arg_min(example, position) FROM {counted}"
        )
        if not unmatched or (self.trained is not None and unmatched < _MANY_UNMATCHED * events):
            return unmatched
        listed = con.sql(f"SELECT {key} AS key FROM side ORDER BY position").to_arrow_table()["key"].combine_chunks()
        found = f"{unmatched:,} of {events:,} events have no row in {name}"
        if ours is None:
            found += ", since they have no key"
        elif listed.index(ours).as_py() >= 0:
            found += f", such as one with the key {quoted(ours)}, which comes before its first valid_from"
        else:
            found += f", such as the key {quoted(ours)}"
            if (alike := normalized_ids(listed).index(normalized_ids(pa.array([ours]))[0]).as_py()) >= 0:
                found += f", which it spells {quoted(listed[alike])}"
            elif unmatched == events and len(listed):
                found += f"; it has keys such as {quoted(listed[0])}"
        if unmatched == events and self.trained is None:
            raise DataError(f"{found}. Check data.joins.{side.number}, and export the keys alike.")
        self.warnings.append(f"{found}. Its columns are missing for them.")
        return unmatched

    def _copy(self, side: SideTable) -> None:
        join, unit = side.join, self.data.time_unit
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
