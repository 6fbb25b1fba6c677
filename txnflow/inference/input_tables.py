"""Reading the events to score, their history and their labels into one table, which has each event once.

It creates these tables in DuckDB:

given       the rows of `data`
chosen      the positions in `given` that get a result, each with its `place` in the output
history     the rows of `history`
duplicates  the pairs of a row in `given` and a row in `history` that are the same event
merged      both, as far as they can matter; `position` is the place in the output, or -1
"""

from dataclasses import dataclass, field, replace
from pathlib import Path

from txnflow.config import Config
from txnflow.config.data import DataConfig, LabelFile
from txnflow.data.database import Connection, one
from txnflow.data.encoding.label_times import DAY_OF_TIME
from txnflow.data.events import EventTable, load_events
from txnflow.data.file_listing import table_suffix
from txnflow.data.fraud_labels import apply_label_file, open_label_file, read_label_file
from txnflow.data.headers import match_columns, quoted
from txnflow.data.shards import Shard, Shards, local_queries
from txnflow.data.side_tables import JoinSummary
from txnflow.data.sources.source import Source
from txnflow.data.table import BadRows
from txnflow.data.time_line import TimeLine
from txnflow.errors import ConfigError, DataError, argument, override_argument
from txnflow.features.feature_groups import FeatureGroup
from txnflow.features.periods import DAY, NEVER, show_time
from txnflow.features.windows import FORTNIGHT
from txnflow.inference.request import ScoreRequest, parse_time

ALL_EVENTS = """(
    SELECT entity, time FROM given
    UNION ALL SELECT entity, time FROM history ANTI JOIN duplicates ON in_history = position
)"""
"""SQL for every event that was read, whether or not it can matter."""


@dataclass(frozen=True)
class InputEvents:
    table: EventTable
    """The request's `data` as it was read."""
    rows: int = 0
    """How many rows are chosen, and the times of the first and the last."""
    first: int = 0
    last: int = 0
    warnings: list[str] = field(default_factory=list)
    labels: str = ""
    """The name of the list of frauds, if one was given."""
    unmatched_frauds: int = 0
    """If that list names none of the events, how many of its frauds were reported in the later half of their time."""
    history_joins: list[JoinSummary] = field(default_factory=list)


class InputReader:
    """Reads the tables of one request. Its constructor checks the arguments before anything slow is done."""

    def __init__(self, request: ScoreRequest, data: DataConfig, formats: dict[str, str]) -> None:
        self._request = request
        self._data = data
        self._formats = formats
        self.force = request.force
        self.last_event_only = request.last_event_only
        self.since = parse_time("since", request.since, data)
        self.until = parse_time("until", request.until, data)
        self.at = parse_time("at", request.at, data)
        if request.labels is not None and not data.id:
            raise ConfigError(
                f"{argument('labels')} lists events by id, and the model was trained without data.id. Put the labels "
                f"in the label column, or name the id column: {override_argument('data.id=COLUMN')}"
            )
        self.sources = request.sources(data)

    def read_period(self, con: Connection, reach: int, earliest: int | None = None) -> InputEvents:
        """Choose the rows that get a result, and merge them with the events up to `reach` before them.

        If an `earliest` cutoff lies before them, `reach` counts from that.
        """
        source = self._load_given(con)
        start = source.first_time if self.since is None else self.since
        end = min(time for time in (self.at, self.until, NEVER) if time is not None)
        is_chosen = f"time >= {start} AND time < {end}"
        if self._request.event_filter:
            is_chosen = self._request.event_filter(con, self._data, is_chosen)
        latest = "QUALIFY row_number() OVER (PARTITION BY entity ORDER BY time DESC, length(id) DESC, id DESC) = 1"
        con.execute(
            f"""CREATE TABLE chosen AS SELECT position, time, row_number() OVER (ORDER BY position) - 1 AS place FROM (
                SELECT position, time FROM given WHERE {is_chosen}
                {latest if self.last_event_only else ""}
            )"""
        )
        rows, first, last = one(con, "SELECT count(*), min(time), max(time) FROM chosen")
        if not rows:
            return InputEvents(source, warnings=[*source.warnings, self._why_none_is_chosen(source)])

        events = self._load_history(con, source)
        _merge(con, self._data, (first if earliest is None else min(first, earliest)) - reach, last)
        return self._with_labels(con, replace(events, rows=rows, first=first, last=last))

    def read_before(
        self, con: Connection, reach: int, earliest: int | None, latest: int | None, may_be_empty: bool = False
    ) -> tuple[InputEvents, int]:
        """Merge the events from `reach` before the earliest cutoff until the latest, and return the latest.

        Without cutoffs there is one, just after the last event. The last day's events count as chosen, so that input
        validation has something to compare with training.
        """
        source = self._load_given(con)
        if latest is None and not source.rows and not may_be_empty:
            name = self.sources["data"].name
            raise DataError(f"{name} has no events, so there is no default cutoff. Give one: {argument('at', 'TIME')}")
        if latest is None:
            source = self._without_strays(con, source)
            latest = source.last_time + (self._data.time_unit or 1)
        events = self._load_history(con, source)
        con.execute("CREATE TABLE chosen AS SELECT position, position AS place FROM given LIMIT 0")
        _merge(con, self._data, (latest if earliest is None else earliest) - reach, latest - 1)
        con.execute(f"UPDATE merged SET position = 0 WHERE time > (SELECT max(time) FROM merged) - {DAY}")
        rows, first, last = one(con, "SELECT count(*), min(time), max(time) FROM merged WHERE position = 0")
        return self._with_labels(con, replace(events, rows=rows, first=first or 0, last=last or 0)), latest

    def _without_strays(self, con: Connection, source: EventTable) -> EventTable:
        """With the `last_time` of the ordinary events. One wrong date would otherwise make every entity look idle."""
        if not source.rows:
            return source
        # Entities are counted and not events, so that a table of a few entities has no strays.
        query = f"SELECT {DAY_OF_TIME} AS day, count(DISTINCT entity) AS entities FROM given GROUP BY day ORDER BY day"
        daily = con.sql(query).fetchnumpy()
        end = TimeLine(daily["day"], daily["entities"]).end_before_strays
        if source.last_time < end:
            return source
        (last_time,) = one(con, "SELECT max(time) FROM given WHERE time < ?", [end])
        last, stray = (show_time(time, self._data.time_unit) for time in (last_time, source.last_time))
        warning = (
            f"The events end at {last}, but for a few that are dated until {stray}. The cutoff is before those. "
            f"If their dates are right, give a later one: {argument('at', 'TIME')}"
        )
        return replace(source, last_time=last_time, warnings=[*source.warnings, warning])

    def _with_labels(self, con: Connection, events: InputEvents) -> InputEvents:
        labels = self.sources.get("labels")
        if not labels:
            return events
        warnings, unmatched = _apply_labels(con, self._data, labels, self._formats | events.table.formats)
        name = Path(labels.name).name
        return replace(events, warnings=events.warnings + warnings, labels=name, unmatched_frauds=unmatched)

    def _why_none_is_chosen(self, source: EventTable) -> str:
        if not source.rows:
            cause = "data.where leaves out all of its rows" if source.filtered else "it has no events"
        elif self.at is not None:
            cause = f"none is before {argument('at')}"
        elif self.since is None or source.last_time >= self.since:
            cause = "the period has no new events"
        else:
            last_time = show_time(source.last_time, self._data.time_unit)
            cause = f"its last event, at {last_time}, is before {argument('since')}"
        return f"No row of {Path(self.sources['data'].name).name} was taken: {cause}."

    def _load(self, con: Connection, table: str, source: Source, rejects: Path | None) -> EventTable:
        data = self._data.model_copy(update={"label_file": None})
        return load_events(con, data, rejects, table=table, given=source, scoring=True, formats=self._formats)

    def _load_given(self, con: Connection) -> EventTable:
        source = self._load(con, "given", self.sources["data"], self._request.rejects)
        if not source.rows:
            _refuse_blank_files(self.sources["data"].files())
        return source

    def _load_history(self, con: Connection, given: EventTable) -> InputEvents:
        """The result has no chosen rows yet."""
        warnings = list(given.warnings)
        joins = []
        if "history" in self.sources:
            history = self._load(con, "history", self.sources["history"], None)
            warnings += [f"In the history: {warning}" for warning in history.warnings]
            joins = history.joins
            if self._data.id and given.filtered_rows:  # DATA's row wins here too, as when it marks a deletion.
                con.execute(f"DELETE FROM history WHERE id IN (FROM {given.filtered_rows.all_rows()})")
        else:
            con.execute("CREATE TABLE history AS FROM given LIMIT 0")
        warnings += _find_duplicates(con, self._data, given)
        return InputEvents(given, warnings=warnings, history_joins=joins)


def _refuse_blank_files(files: list[Path]) -> None:
    """A quiet day's file still has its header, unless it is JSON Lines. A failed export has nothing."""
    if files and not any(file.stat().st_size or "json" in table_suffix(file) for file in files):
        raise DataError(f"{files[0]} is empty, without even the names of its columns. Export it again.")


def _find_duplicates(con: Connection, data: DataConfig, source: EventTable) -> list[str]:
    """Pair the rows of `given` with those of `history` that are the same event."""
    columns = "newer.position AS in_given, older.position AS in_history, older.label"
    event_labels = [column.alias for column in data.event_label_columns]
    columns += "".join(f", older.{alias} AS older_{alias}" for alias in event_labels)
    if data.id:
        con.execute(
            f"""CREATE TABLE duplicates AS SELECT {columns}, id, newer.entity <> older.entity AS clashes
            FROM given newer JOIN history older USING (id)"""
        )
        count, example = one(con, "SELECT count(*), arg_min(id, in_given) FROM duplicates WHERE clashes")
        clash = (
            f"{count:,} ids, such as {quoted(example)}, belong to another entity in the history. Those rows of "
            f"the history are left out. If each file numbers its rows anew, use {override_argument('data.id=null')}."
        )
        return [clash] if count else []
    # Without ids, equal rows are paired off one to one: two equal payments in one file stay two.
    content = ["entity", "time", *(alias for alias in data.field_columns if alias not in event_labels)]
    numbered = f"SELECT *, row_number() OVER (PARTITION BY {', '.join(content)} ORDER BY position) AS copy"
    equal = " AND ".join(f"newer.{name} IS NOT DISTINCT FROM older.{name}" for name in [*content, "copy"])
    con.execute(
        f"""CREATE TABLE duplicates AS SELECT {columns}
        FROM ({numbered} FROM history WHERE time BETWEEN $first AND $last) older
        JOIN ({numbered} FROM given WHERE time <= (SELECT max(time) FROM history)) newer ON {equal}""",
        {"first": source.first_time, "last": source.last_time},
    )
    return []


def _merge(con: Connection, data: DataConfig, start: int, end: int) -> None:
    # Ids order simultaneous events. Positions do so as in one file with the history first.
    after = "(SELECT coalesce(max(position), -1) + 1 FROM history)"
    given_id = "given.id" if data.id else f"coalesce(in_history, given.position + {after})::VARCHAR"
    fields = "".join(f", {name}" for name in data.field_columns)
    labels = [column.alias for column in data.event_label_columns]
    given_fields = "".join(
        f", coalesce({name}, older_{name}) AS {name}" if name in labels else f", {name}" for name in data.field_columns
    )
    con.execute(
        f"""CREATE TABLE merged AS
        SELECT coalesce(place, -1) AS position, {given_id} AS id, entity, given.time,
            coalesce(given.label, duplicates.label) AS label, known_at{given_fields}
        FROM given LEFT JOIN chosen USING (position) LEFT JOIN duplicates ON in_given = given.position
        WHERE given.time BETWEEN $start AND $end
        UNION ALL
        SELECT -1, id, entity, time, label, known_at{fields}
        FROM history ANTI JOIN duplicates ON in_history = position WHERE time BETWEEN $start AND $end""",
        {"start": start, "end": end},
    )


def _apply_labels(con: Connection, data: DataConfig, source: Source, formats: dict[str, str]) -> tuple[list[str], int]:
    """A listed event is a fraud from its `known_at`. The others are not, unless a label column says so.

    Returns warnings and `InputEvents.unmatched_frauds`.
    """
    con.execute("UPDATE merged SET label = 0 WHERE label IS NULL")
    listing = label_file_settings(con, data, source)
    with open_label_file(con, source, listing) as table, local_queries(con) as runner:
        bad_rows = BadRows(data.on_bad_rows == "skip", None)
        order = formats.get("known_at") or formats.get("time")
        listed = data.model_copy(update={"label_file": listing})
        events = Shards(con, [Shard("FROM merged")], runner)
        warnings, _ = apply_label_file(table, events, listed, bad_rows, order, scoring=True)
        if not events.reports:
            return warnings, 0
        marked = f"SET label = 1, known_at = reported FROM {events.reports} frauds WHERE frauds.id = merged.id"
        (matched,) = one(con, f"UPDATE merged {marked}")
        if matched:
            return warnings, 0
        read_label_file(table, listed, BadRows(True, None), order, scoring=True)
    (unmatched,) = one(
        con,
        """SELECT count(*) FROM listed_frauds, (SELECT min(time) AS first, max(time) AS last FROM merged)
        WHERE known_at BETWEEN (first + last) // 2 AND last""",
    )
    return warnings, unmatched


def label_file_settings(con: Connection, data: DataConfig, source: Source) -> LabelFile:
    """A model that was trained on a label column takes a list with the table's id column, or with `id`."""
    if data.label_file:
        return data.label_file
    id_column = str(data.id)
    with source.open(con, {id_column: "data.id"}, optional=[id_column]) as table:
        is_absent = match_columns(table.all_columns, [id_column], table.name) == [None]
    return LabelFile(path=source.name, id="id" if is_absent else id_column)


def select_relevant_events(con: Connection, config: Config, groups: list[FeatureGroup]) -> None:
    """Create `events` from `merged`: the chosen events, and those in their windows or their point-in-time features.

    Only those are encoded, so a day costs the same after any history.
    """
    # A feature group by several columns sees no more than one by the first of them would.
    keys = dict.fromkeys(["entity", *(group.by[0] for group in groups)])
    for key in keys:
        con.execute(
            f"""CREATE TABLE span_{key} AS SELECT {key}, min(time) AS first, max(time) AS last,
                min(time) - (min(time) % {FORTNIGHT} + {FORTNIGHT}) % {FORTNIGHT} AS fortnight
            FROM merged WHERE position >= 0 AND {key} IS NOT NULL GROUP BY {key}"""
        )
    # A window takes at most half of its events from before the fortnight. One more gives the first its gap.
    depth = max(config.model.max_window - config.model.max_window // 2 + 1, *(group.depth or 0 for group in groups))
    con.execute(
        """CREATE TABLE window_start AS SELECT entity, min(time) AS time FROM (
            SELECT entity, time FROM merged JOIN span_entity USING (entity) WHERE time < fortnight
            QUALIFY row_number() OVER (PARTITION BY entity ORDER BY time DESC) <= ?
        ) GROUP BY entity""",
        [depth],
    )
    conditions = ["merged.time BETWEEN coalesce(window_start.time, span_entity.fortnight) AND span_entity.last"]
    joins = {"span_entity": "LEFT JOIN span_entity ON span_entity.entity = merged.entity"}
    for group in groups:
        if group.depth is not None:
            continue
        key = group.by[0]
        reach = f"CASE WHEN label = 1 THEN {group.reach + group.late_reach} ELSE {group.reach} END"
        span = f"payee_{key}" if group.as_entity else f"of_{key}"
        column = "entity" if group.as_entity else key
        conditions.append(f"merged.time BETWEEN {span}.first - {reach} AND {span}.last")
        joins[span] = f"LEFT JOIN span_{key} {span} ON {span}.{key} = merged.{column}"
    con.execute(
        f"""CREATE TABLE events AS SELECT merged.* FROM merged {" ".join(joins.values())}
        LEFT JOIN window_start ON window_start.entity = merged.entity WHERE {" OR ".join(conditions)}"""
    )
    con.execute("DROP TABLE merged")
