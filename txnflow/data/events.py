"""The user's files as a table of typed events, which is the same whatever form the files had."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from txnflow.config.data import DataConfig
from txnflow.data.amounts import CURRENCIES, find_currencies, foreign_currency, multiply_amount
from txnflow.data.database import Connection, identifier, one
from txnflow.data.fraud_labels import apply_label_file, open_label_file, read_label
from txnflow.data.headers import match_columns, quoted
from txnflow.data.parsing.columns import Columns, excuse_faults
from txnflow.data.parsing.date_order import check_trained_order, date_order
from txnflow.data.parsing.id_spellings import file_spelling_warnings
from txnflow.data.parsing.text import mark_clean_columns, read_key
from txnflow.data.parsing.timestamps import TimeColumns, read_time
from txnflow.data.repeated_ids import VersionColumn, refuse_repeated_ids, superseded_rows
from txnflow.data.row_filter import RowFilter, filtered_fraud_warnings
from txnflow.data.shards import QueryRunner, Shards, local_queries
from txnflow.data.side_tables import Joiner, JoinSummary, SideTable, divide_columns, open_side_tables
from txnflow.data.sources.source import Identity, Source, checksums_of, sources_of
from txnflow.data.table import BadRows, RowParser, Table, parse_rows
from txnflow.errors import ConfigError, DataError

# Their columns come from the events, never from a side table.
_ROW_SETTINGS = ("id", "entity", "time", "where", "updated_at")


@dataclass(frozen=True)
class TableFacts:
    """What reading a table showed."""

    rows: int
    skipped: int
    first_time: int
    last_time: int
    integer_ids: bool
    """Whether every id is a 64-bit integer that is spelt as one, with no zeros in front."""
    checksums: dict[str, list[str]]
    """Of the files behind each source, in path order."""
    warnings: list[str]
    formats: dict[str, str]
    """What was detected: `time` and `known_at` (dmy, mdy, ymd), `decimal:<column>` (point, comma),
    `text:<column>` (the spellings of missing that are values there, with spaces between), `spaces` and `currencies`."""
    joins: list[JoinSummary]
    filtered: int = field(default=0, kw_only=True)
    """The rows that `data.where` left out."""
    superseded: int = field(default=0, kw_only=True)
    """The rows that were left out for a later one with the same id."""


@dataclass(frozen=True)
class EventTable(TableFacts):
    events: Shards
    filtered_rows: Shards | None = None
    """The `id` of each row that `data.where` left out."""


@dataclass(frozen=True)
class OpenTables:
    """The events' table and the side tables, with their values as the files have them."""

    events: Table
    sides: list[SideTable]
    identities: dict[str, Identity]
    """By role. They are taken while the sources are watched for changes, so they describe what was read."""
    label_file: Source | None


def load_events(
    con: Connection,
    data: DataConfig,
    rejects: Path | None,
    *,
    table: str = "events",
    given: Source | None = None,
    scoring: bool = False,
    formats: Mapping[str, str] | None = None,
    copies: Path | None = None,
) -> EventTable:
    """Read the events into `table` of this process. `parse_events` lists its columns and explains the options.

    `given` is read in place of the config's table and label file. `rejects` is written only if rows are skipped.
    """
    bad_rows = BadRows(data.on_bad_rows == "skip", rejects)
    sources = sources_of(data)
    if given:
        sources["data"] = given
        sources.pop("labels", None)
    with local_queries(con) as runner:
        with open_tables(con, data, sources, partial(sources["data"].open, con), scoring) as tables:
            event_table = parse_events(tables, runner, data, bad_rows, scoring, formats, copies)
        rows = event_table.events.all_rows()
        con.execute(f"CREATE TABLE {identifier(table)} AS SELECT * EXCLUDE (fault) FROM {rows}")
        filtered_rows = None
        if event_table.filtered_rows:
            ids = identifier(f"{table}_filtered")
            con.execute(f"CREATE OR REPLACE TABLE {ids} AS SELECT id FROM {event_table.filtered_rows.all_rows()}")
            filtered_rows = Shards.of_table(con, ids)
    return replace(event_table, events=Shards.of_table(con, identifier(table)), filtered_rows=filtered_rows)


@contextmanager
def open_tables(
    con: Connection,
    data: DataConfig,
    sources: Mapping[str, Source],
    open_events: Callable[[Mapping[str, str], Collection[str]], AbstractContextManager[Table]],
    scoring: bool = False,
) -> Iterator[OpenTables]:
    """`open_events` takes the wanted columns, and those of them that the table may lack."""
    with open_side_tables(con, data, sources) as sides:
        keys = {key.name: key.setting for side in sides for key in side.keys}
        required = {name for setting in (*_ROW_SETTINGS, "label") for name in _named(data, setting)}
        wanted = _wanted(data)
        wanted |= {name: setting for name, setting in keys.items() if name not in wanted}
        optional = {name for name in wanted if name in keys or any(side.has(name) for side in sides)} - required
        if scoring:
            needed = {*data.time, *data.where, *(column.name for column in data.source_columns)}
            optional |= {name for name in (data.label, data.updated_at) if name and name not in needed}
            optional |= {column.name for column in data.event_label_columns}
        with open_events(wanted, optional) as events:
            identities = {role: source.identity() for role, source in sources.items() if role != "labels"}
            yield OpenTables(events, sides, identities, sources.get("labels"))


def parse_events(
    tables: OpenTables,
    runner: QueryRunner,
    data: DataConfig,
    bad_rows: BadRows,
    scoring: bool = False,
    formats: Mapping[str, str] | None = None,
    copies: Path | None = None,
) -> EventTable:
    """The good rows as shards, in no promised order:

        position BIGINT     from 0 over the files in path order; a skipped row keeps its number
        id, entity VARCHAR
        time BIGINT         microseconds since 1970 in UTC; a numeric time is the number times its unit
        n0, ... DOUBLE      data.numbers
        c0, ... VARCHAR     data.categorical
        x0, ... VARCHAR     data.text
        p0, ... VARCHAR     data.counterparties
        an0, ac0, ...       data.attributes, and any other of `data.columns`
        price, ...          the rest of `data.source_columns`
        label TINYINT       as in the source; with a label file, 1 if listed and else 0
        known_at BIGINT     only for events in the label file
        fault SMALLINT      NULL. In a shard's file it marks the bad rows, which the shard's query leaves out.

    `formats`, from an earlier `EventTable`, settles what these files leave ambiguous, and says which text is missing.
    With `scoring`, a file may lack the label column or have no rows, and a label file may list other events.
    `copies` is a folder for what was read of the side tables.
    """
    _keep_the_label_out(tables.events, data)
    sides = [replace(side, supplies=[]) for side in tables.sides]
    keys = [*data.entity, *data.counterparties, *(key.name for side in sides for key in side.keys)]
    unlabelled = [  # as events that are being scored may be
        column
        for column in data.event_label_columns
        if scoring and column.name in tables.events.absent and not any(side.has(column.name) for side in sides)
    ]
    present = [column for column in data.source_columns if column not in unlabelled]
    event_columns = divide_columns(tables.events, sides, present)
    table = mark_clean_columns(replace(tables.events, runner=runner), _named(data, "id"))
    columns = Columns.survey(table, event_columns, keys, data.decimal, formats)
    table = columns.table
    warnings = table.warnings + columns.warnings

    time = TimeColumns(data.time, data.time_format, data.timezone)
    trained_order = (formats or {}).get("time")
    if scoring:
        time, order_warnings = check_trained_order(table, time, trained_order)
        warnings += order_warnings
    order = date_order(table, time, trained_order)
    version = VersionColumn.survey(table, data, order or trained_order, formats or {})
    chooses_rows = bool(data.where) or data.on_repeated_ids == "latest"

    def select(parser: RowParser) -> list[str]:
        is_kept = RowFilter.of(data).sql(parser) if chooses_rows else None
        filter_faults = len(parser.faults)
        selected = [
            f"{read_key(parser, [data.id], 'id') if data.id else 'position'}::VARCHAR AS id",
            f"{read_key(parser, data.entity, 'entity')} AS entity",
            f"{read_time(parser, time, order)}::BIGINT AS time",
            *columns.select(parser),
            *(f"NULL::{'DOUBLE' if column.is_number else 'VARCHAR'} AS {column.alias}" for column in unlabelled),
        ]
        label = "0" if data.label_file else "NULL"
        if data.label:
            label = read_label(parser, data.label, data.label_values)
        if is_kept:
            selected += [f"{is_kept} AS is_kept", f"{version.read(parser) if version else 0} AS version"]
            excuse_faults(parser, filter_faults, f"NOT {is_kept}")
        return [*selected, f"{label}::TINYINT AS label", "NULL::BIGINT AS known_at"]

    events, skipped = parse_rows(table, select, bad_rows)
    events = events.select("FROM events WHERE fault IS NULL")
    if skipped:
        warnings.append(f"Skipped {skipped:,} of {table.rows:,} rows. The first: {bad_rows.first}")
    if skipped == table.rows and not scoring:
        cause = f"only bad rows. The first: {bad_rows.first} {bad_rows.cure}."
        raise DataError(f"{table.name} has {cause if skipped else 'no rows. Export it again.'}")
    superseded = 0
    if data.on_repeated_ids == "latest":  # before the filter, so that an event whose latest row is deleted is gone
        events = events.select(f"FROM events ANTI JOIN {superseded_rows(events)} USING (position)")
        superseded = table.rows - skipped - events.count()
    filtered_rows = None
    if chooses_rows:
        filtered_rows = events.select("FROM events WHERE NOT is_kept")
        warnings += filtered_fraud_warnings(events) if data.label and data.where and not scoring else []
        events = events.persist("SELECT * EXCLUDE (is_kept, version) FROM events WHERE is_kept")
    is_integer = "coalesce(try_cast(id AS BIGINT)::VARCHAR = id, false)" if data.id else "true"
    by_shard = events.map(
        f"""SELECT count(*) AS n, min(time) AS earliest, max(time) AS latest, bool_and({is_integer}) AS is_integer,
            count(label) AS labelled FROM events"""
    )
    totals = f"SELECT sum(n), min(earliest), max(latest), bool_and(is_integer), sum(labelled) FROM {by_shard}"
    rows, first, last, integer_ids, labelled = one(table.con, totals)
    if not rows and not scoring:
        raise DataError(f"data.where leaves none of the rows of {table.name}. Spell its values as the table does.")

    joiner = Joiner(events, data, bad_rows, formats if scoring else None, copies)
    joins = joiner.add_all(sides)
    joiner.events = multiply_amount(table, joiner.events, data)
    if data.id and data.on_repeated_ids == "error":
        refuse_repeated_ids(table, joiner.events, data)
    amount_survey = columns.surveys.get(data.amount or "")
    currencies = find_currencies(joiner.events, data, amount_survey.currencies if amount_survey else ())
    for currency in currencies if scoring and data.currency else ():
        if problem := foreign_currency(currency, formats or {}):
            raise DataError(f"An event of {table.name} {problem}.")
    text_columns = {data.id: "id"} if data.id and not integer_ids else {}
    text_columns["|".join(data.entity)] = "entity"
    text_columns |= {column.name: column.alias for column in data.columns if not column.is_number}
    warnings += joiner.warnings + file_spelling_warnings(table, joiner.events, text_columns)
    if data.label_values and rows and not labelled and not scoring:
        warnings.append(f"No value in column {quoted(data.label)} is among data.label_values.")
    warnings += tables.identities["data"].warnings
    checksums = checksums_of(tables.identities)
    detected = joiner.formats | ({"time": order} if order else {}) | columns.formats
    detected |= {"updated_at": version.order} if version and version.order else {}
    detected |= {CURRENCIES: "|".join(currencies)} if currencies else {}

    if data.label_file and tables.label_file:
        likely_order = (formats or {}).get("known_at") or order or trained_order
        with open_label_file(table.con, tables.label_file, data.label_file) as frauds:
            label_warnings, label_order = apply_label_file(frauds, joiner.events, data, bad_rows, likely_order, scoring)
            checksums["labels"] = tables.label_file.identity().checksums
        warnings += label_warnings
        detected |= {"known_at": label_order} if label_order else {}
    return EventTable(
        rows=rows,
        skipped=skipped,
        first_time=first or 0,
        last_time=last or 0,
        integer_ids=integer_ids is not False,
        checksums=checksums,
        warnings=warnings,
        formats=detected,
        joins=joins,
        filtered=filtered_rows.count() if filtered_rows else 0,
        superseded=superseded,
        events=joiner.events,
        filtered_rows=filtered_rows,
    )


def _named(data: DataConfig, setting: str) -> list[str]:
    names = getattr(data, setting) or []
    return [names] if isinstance(names, str) else list(names)


def _wanted(data: DataConfig) -> dict[str, str]:
    """Each column, with the first setting that names it."""
    named = [(name, f"data.{setting}") for setting in _ROW_SETTINGS for name in _named(data, setting)]
    named += [(column.name, column.setting) for column in data.source_columns]
    named += [(name, "data.label") for name in _named(data, "label")]
    return dict(named) | dict(reversed(named))


def _keep_the_label_out(table: Table, data: DataConfig) -> None:
    """Two spellings in the config can name one column, which the config alone cannot show."""
    inputs = [*(column.name for column in data.columns if column not in data.event_label_columns), *data.entity]
    labels = {column.name: column.setting for column in data.event_label_columns}
    if data.label:
        labels[data.label] = "data.label"
    for name, setting in labels.items():
        label, *others = match_columns(table.all_columns, [name, *inputs], table.name)
        if label is not None and label in others:
            raise ConfigError(
                f"{quoted(inputs[others.index(label)])} is the label's column and would reach the model "
                f"as an input. Name it only in {setting}."
            )
