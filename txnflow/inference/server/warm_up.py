"""Importing a history and a list of frauds into the state. They are read as `txnflow score` reads them."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from txnflow.config.data import DataConfig
from txnflow.data.database import Connection, connect, literal, one
from txnflow.data.events import load_events
from txnflow.data.fraud_labels import open_label_file, read_label_file, unread_label_warnings
from txnflow.data.headers import match_columns
from txnflow.data.sources.source import Files, Source
from txnflow.data.table import BadRows, SourceColumn, is_numeric
from txnflow.features.periods import NEVER
from txnflow.inference.input_tables import label_file_settings
from txnflow.inference.server.clock import CLOCK_EVENTS, Clock
from txnflow.inference.server.label_revisions import AFTER_DELAY, LabelReport, LabelRevision
from txnflow.inference.server.served_model import ServedModel
from txnflow.inference.server.state import ServerState

MAX_COLUMNS = 64
"""Of a wider history, only the models' columns are stored."""
_BATCH_ROWS = 50_000


def import_history(served: ServedModel, state: ServerState, history: str | Source, columns: list[str]) -> list[str]:
    """Return warnings. `columns` are those that any model reads. Files that were imported before are skipped."""
    source = Files.of(served.config.data, history) if isinstance(history, str) else history
    data = served.config.data.model_copy(update={"label_file": None})
    look_back = state.setting("reach")
    checksums = source.identity().checksums
    fingerprint = [checksums, look_back, columns]
    if checksums and fingerprint == state.setting("history"):
        return []
    with connect(state.folder / "scratch", served.config.runtime.memory_bytes, None) as con:
        loaded = load_events(con, data, None, given=source, scoring=True, formats=served.model.info.formats)
        query = f"SELECT time FROM events ORDER BY time DESC LIMIT {CLOCK_EVENTS}"
        newest = sorted(time for (time,) in con.execute(query).fetchall())
        clock_times = sorted([*newest, *state.latest_times(CLOCK_EVENTS)])[-CLOCK_EVENTS:]
        (last_time,) = one(con, "SELECT max(time) FROM events WHERE time <= ?", [Clock(newest, data).watermark])
        since = -NEVER if last_time is None else last_time - look_back
        with _events_query(con, data, source, served.parser.required_columns, columns) as query:
            cursor = con.execute(f"{query} WHERE time >= ? ORDER BY time, length(id), id", [since])
            state.add_history(chain.from_iterable(iter(lambda: cursor.fetchmany(_BATCH_ROWS), [])))
    state.set("history", fingerprint)
    state.set("times with the history", [state.last_number(), clock_times])
    return [f"In the history: {warning}" for warning in loaded.warnings]


@contextmanager
def _events_query(
    con: Connection, data: DataConfig, history: Source, required: list[str], model_columns: list[str]
) -> Iterator[str]:
    """A query for what the state stores of each event: the model's columns as parsed, and the others as they came."""
    with history.open(con, None) as table:
        candidates = table.columns if len(table.columns) <= MAX_COLUMNS else model_columns
    names = list(dict.fromkeys([*required, *(column.name for column in data.columns)]))
    matched = match_columns(candidates, names, history.name)
    names += [name for position, name in enumerate(candidates) if position not in matched]
    texts = {column.name for column in data.columns if not column.is_number}
    numbers = {column.name for column in data.columns if column.is_number}
    parsed_twice = (numbers & texts) | set(data.time)
    aliases = {column.name: column.alias for column in data.columns if column.name not in parsed_twice}
    with history.open(con, dict.fromkeys(names, "the model"), set(names) - set(required)) as table:
        names = [name for name in names if name not in table.absent]
        queries = []
        for batch in table.batches:
            sent = "".join(f", {_as_sent(batch.columns[name])} AS sent{index}" for index, name in enumerate(names))
            pairs = []
            for index, name in enumerate(names):
                value = aliases.get(name, f"sent{index}")
                if name in numbers and name in aliases and batch.columns[name].type == "VARCHAR":
                    is_code = f"regexp_full_match(sent{index}, '0[0-9]+')"  # 01234 may be a code to another model.
                    value = f"CASE WHEN {is_code} THEN to_json(sent{index}) ELSE to_json({value}) END"
                pairs.append(f"{literal(name)}, {value}")
            queries.append(
                f"""SELECT id, entity, time, label, json_object({", ".join(pairs)})::VARCHAR
                FROM events JOIN (SELECT position {sent} FROM ({batch.query})) USING (position)"""
            )
        yield f"FROM ({' UNION ALL '.join(queries)})"


def _as_sent(column: SourceColumn) -> str:
    if column.type in ("FLOAT", "DOUBLE"):
        return f"CASE WHEN isfinite({column.sql}) THEN {column.sql}::VARCHAR::DOUBLE END"
    return column.sql if is_numeric(column.type) and "DECIMAL" not in column.type else f"{column.sql}::VARCHAR"


def import_fraud_reports(
    served: ServedModel, state: ServerState, labels: str | Source
) -> tuple[list[LabelReport], list[str]]:
    """Return the reports that were not imported before, and warnings."""
    source = Files(labels) if isinstance(labels, str) else labels
    formats = served.model.info.formats
    with connect(state.folder / "scratch", served.config.runtime.memory_bytes, None) as con:
        listing = label_file_settings(con, served.config.data, source)
        data = served.config.data.model_copy(update={"label_file": listing})
        with open_label_file(con, source, listing) as table:
            bad_rows = BadRows(data.on_bad_rows == "skip", None)
            warnings, _ = read_label_file(table, data, bad_rows, formats.get("known_at") or formats.get("time"), True)
            warnings += unread_label_warnings(table)
        query = f"SELECT id, if(fault IS NULL, known_at, {AFTER_DELAY}) FROM listed_frauds WHERE id IS NOT NULL"
        reports = []
        for id, known_at in con.execute(query).fetchall():
            if state.record_import(id, known_at):
                reports.append((id, LabelRevision(1, known_at)))
    return reports, warnings
