"""Rows that share an id: refusing them, or keeping the latest of each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from txnflow.config.data import DataConfig
from txnflow.data.database import one
from txnflow.data.headers import quoted
from txnflow.data.parsing.columns import read_time_or_null
from txnflow.data.parsing.date_order import date_order
from txnflow.data.parsing.numbers import read_number, survey_numbers
from txnflow.data.parsing.timestamps import TimeColumns
from txnflow.data.shards import Shard, Shards
from txnflow.data.table import RowParser, Table
from txnflow.errors import DataError
from txnflow.features.periods import DAY

# A payment settles within days. Equal amounts that are further apart, such as a subscription's, are different events.
SETTLING_TIME = 6 * DAY


class RepeatedIds(DataError):
    """Two events have the same id."""

    kind = "repeatedids"

    def __init__(self, message: str, extent: str = "", same_entity: bool = False, same_event: bool = False) -> None:
        super().__init__(message)
        self.extent = extent
        """How many ids repeat, and with how much of the amount."""
        self.same_entity = same_entity
        """Whether each id belongs to one entity."""
        self.same_event = same_event
        """Whether, besides, nearly every id has one amount and about one time, unlike the lines of an order."""


@dataclass(frozen=True)
class VersionColumn:
    """`data.updated_at`, which holds numbers or times."""

    time: TimeColumns
    is_number: bool
    order: str | None

    @classmethod
    def survey(cls, table: Table, data: DataConfig, order: str | None, formats: Mapping[str, str]) -> Self | None:
        """`order` is that of the events' dates."""
        name = data.updated_at
        if not name or name in table.absent:
            return None
        time = TimeColumns([name], data.time_format if [name] == data.time else None, data.timezone)
        if survey_numbers(table, [name])[name].plain:
            return cls(time, True, None)
        return cls(time, False, date_order(table, time, formats.get("updated_at") or order))

    def read(self, parser: RowParser) -> str:
        if self.is_number:
            return read_number(parser, self.time.names[0], "point", plain=True)
        return f"{read_time_or_null(parser, self.time, self.order)}::BIGINT"


def superseded_rows(rows: Shards) -> str:
    """A relation for the shards' queries: the `position` of each row whose id has one with a later `version`."""
    candidates = _candidates(rows, "id, position, version")
    place = "position" if _is_newest_first(rows) else "position DESC"
    return rows.broadcast(
        f"""SELECT position FROM {candidates}
        QUALIFY row_number() OVER (PARTITION BY id ORDER BY version DESC NULLS LAST, {place}) > 1 ORDER BY 1"""
    )


def _is_newest_first(rows: Shards) -> bool:
    """Whether the table begins with its latest time and ends with its earliest, as many statements do."""
    ends = rows.map(
        """SELECT min(position) AS start, arg_min(time, position) AS opens, arg_max(time, position) AS closes,
            min(time) AS earliest, max(time) AS latest FROM events"""
    )
    is_reversed = "arg_min(opens, start) = max(latest) AND arg_max(closes, start) = min(earliest)"
    return bool(one(rows.con, f"SELECT {is_reversed} AND min(earliest) < max(latest) FROM {ends}")[0])


def refuse_repeated_ids(table: Table, events: Shards, data: DataConfig) -> None:
    content = ", ".join(["entity", *data.field_columns[: 1 if data.amount else None]])
    amount = "abs(n0)" if data.amount else "0"
    longest_gap = SETTLING_TIME if data.amount else 0
    candidates = _candidates(events, f"id, position, entity, time, hash({content}) AS content, {amount} AS amount")
    count, value, positions, same_entity, same_share, extra_amount = one(
        table.con,
        f"""SELECT count(*), arg_min(id, positions[1]), min(positions), bool_and(same_entity), avg(same_event::INTEGER),
            sum(extra_amount)
        FROM (
            SELECT id, min(position, 2) AS positions, min(entity) = max(entity) AS same_entity,
                min(content) = max(content) AND max(time) - min(time) <= {longest_gap} AS same_event,
                sum(amount) - avg(amount) AS extra_amount
            FROM {candidates} GROUP BY id HAVING count(*) > 1
        )""",
    )
    if not count:
        return
    same_event = same_entity and same_share >= 0.9
    first, second = map(table.place, positions)
    extent = f"{count:,} ids are repeated in all" if count > 1 else "1 id is repeated"
    if extra_amount:
        (total,) = one(
            table.con, f"SELECT sum(amount) FROM {events.map(f'SELECT sum({amount}) AS amount FROM events')}"
        )
        extent += f", with {extra_amount / total:.1%} of the amount in their extra rows"
    cure = "Remove the repeated rows, or leave data.id out if it does not name single events."
    if same_entity:
        cure += f" {'They look like' if same_event else 'If they are'} versions of one event"
        cure += ": data.on_repeated_ids: latest keeps the last of each."
    message = (
        f"{second}: the id {quoted(value)} in column {quoted(data.id)} is a duplicate of {first}. {extent}. {cure}"
    )
    raise RepeatedIds(message, extent, same_entity, same_event)


def _candidates(rows: Shards, columns: str) -> str:
    """A relation with the `columns` of the rows whose id may repeat."""
    # Counting hashes is several times faster than grouping text, and nearly always settles it.
    repeated_hashes = "SELECT hashed FROM events GROUP BY hashed HAVING count(*) > 1"
    hashes = "SELECT hash(id) AS hashed FROM events WHERE id IS NOT NULL"
    if _have_disjoint_ids(rows):
        suspects = rows.map(Shard(hashes).apply(repeated_hashes))
    else:
        suspects = rows.shuffle(hashes, repeated_hashes)
    if not one(rows.con, f"SELECT count(*) FROM {suspects}")[0]:
        return f"({rows.shards[0].apply(f'SELECT {columns} FROM events LIMIT 0')})"
    suspects = rows.broadcast(f"FROM {suspects}")
    return rows.map(f"SELECT {columns} FROM events WHERE hash(id) IN (FROM {suspects})")


def _have_disjoint_ids(events: Shards) -> bool:
    """Whether no two shards' ranges of equally long ids overlap, as when ids rise with time."""
    if len(events.shards) == 1:
        return True
    ranges = events.map("SELECT strlen(id) AS size, min(id) AS low, max(id) AS high FROM events GROUP BY size")
    overlaps = f"SELECT low <= lag(high) OVER (PARTITION BY size ORDER BY low) AS overlap FROM {ranges}"
    return not one(events.con, f"SELECT bool_or(overlap) FROM ({overlaps})")[0]
