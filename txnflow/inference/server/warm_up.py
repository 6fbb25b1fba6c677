"""Taking a history, and a list of frauds, into the state. They are read as `txnflow score` reads them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from txnflow.config.data import DataConfig
from txnflow.data.database import Connection, connect, literal, one
from txnflow.data.events import load_events
from txnflow.data.fraud_labels import open_label_file, read_label_file, unread_label_warnings
from txnflow.data.headers import match_columns
from txnflow.data.sources.source import Source
from txnflow.data.table import BadRows, SourceColumn, is_numeric
from txnflow.features.periods import NEVER
from txnflow.inference.input_tables import label_listing
from txnflow.inference.server.clock import REMEMBERED, Clock
from txnflow.inference.server.label_revisions import WHEN_DUE
from txnflow.inference.server.request_parser import Label
from txnflow.inference.server.served_model import Served
from txnflow.inference.server.state import State

MOST_COLUMNS = 64
"""Of a wider history only the model's columns are kept."""
_ROWS_AT_ONCE = 50_000


def _database(served: Served, state: State) -> AbstractContextManager[Connection]:
    return connect(state.folder / "scratch", served.config.runtime.memory_bytes, None)


def take_history(served: Served, state: State, history: Source, also_read: list[str]) -> list[str]:
    """Gives warnings. Files from which the same was taken before are passed over."""
    data, reach = served.config.data.model_copy(update={"label_file": None}), state.setting("reach")
    taken = [history.identity().checksums, reach, also_read]
    if taken[0] and taken == state.setting("history"):
        return []
    with _database(served, state) as con:
        loaded = load_events(con, data, None, given=history, scoring=True, formats=served.model.info.formats)
        query = f"SELECT time FROM events ORDER BY time DESC LIMIT {REMEMBERED}"
        newest = sorted(time for (time,) in con.execute(query).fetchall())
        times = sorted([*newest, *state.latest_times(REMEMBERED)])[-REMEMBERED:]
        (last,) = one(con, "SELECT max(time) FROM events WHERE time <= ?", [Clock(newest, data).settled])
        since = -NEVER if last is None else last - reach
        with _rows(con, data, history, served.reader.needed, also_read) as rows:
            found = con.execute(f"{rows} WHERE time >= ? ORDER BY time, length(id), id", [since])
            state.add_history(row for some in iter(lambda: found.fetchmany(_ROWS_AT_ONCE), []) for row in some)
    state.set("history", taken)
    state.set("times with the history", [state.last_number(), times])
    return [f"In the history: {warning}" for warning in loaded.warnings]


@contextmanager
def _rows(con: Connection, data: DataConfig, history: Source, needed: list[str], also_read: list[str]) -> Iterator[str]:
    """A query for what the state takes of each event. What the model reads is as it was read, the rest as it came."""
    with history.open(con, None) as whole:
        others = whole.columns if len(whole.columns) <= MOST_COLUMNS else also_read
    own = list(dict.fromkeys([*needed, *(column.name for column in data.columns)]))
    taken = match_columns(others, own, history.name)
    names = [*own, *(name for place, name in enumerate(others) if place not in taken)]
    as_text = {column.name for column in data.columns if not column.is_number}
    twofold = {column.name for column in data.columns if column.is_number} & as_text | set(data.time)
    read = {column.name: column.alias for column in data.columns if column.name not in twofold}
    numbers = {column.name for column in data.columns if column.is_number} - twofold
    with history.open(con, dict.fromkeys(names, "the model"), set(names) - set(needed)) as table:
        names, parts = [name for name in names if name not in table.absent], []
        for batch in table.batches:
            sent = "".join(f", {_as_sent(batch.columns[name])} AS sent{at}" for at, name in enumerate(names))
            values = {name: read.get(name, f"sent{at}") for at, name in enumerate(names)}
            for at, name in enumerate(names):
                if name in numbers and batch.columns[name].type == "VARCHAR":  # 01234 may be a code to another model
                    is_code = f"regexp_full_match(sent{at}, '0[0-9]+')"
                    values[name] = f"CASE WHEN {is_code} THEN to_json(sent{at}) ELSE to_json({values[name]}) END"
            pairs = ", ".join(f"{literal(name)}, {value}" for name, value in values.items())
            parts.append(
                f"""SELECT id, entity, time, label, json_object({pairs})::VARCHAR
                FROM events JOIN (SELECT position {sent} FROM ({batch.query})) USING (position)"""
            )
        yield f"FROM ({' UNION ALL '.join(parts)})"


def _as_sent(column: SourceColumn) -> str:
    if column.type in ("FLOAT", "DOUBLE"):
        return f"CASE WHEN isfinite({column.sql}) THEN {column.sql}::VARCHAR::DOUBLE END"
    return column.sql if is_numeric(column.type) and "DECIMAL" not in column.type else f"{column.sql}::VARCHAR"


def listed_frauds(served: Served, state: State, source: Source) -> tuple[list[Label], list[str]]:
    """And warnings."""
    data, formats = served.config.data, served.model.info.formats
    with _database(served, state) as con:
        data = data.model_copy(update={"label_file": (listing := label_listing(con, data, source))})
        with open_label_file(con, source, listing) as table:
            bad_rows = BadRows(data.on_bad_rows == "skip", None)
            warnings, _ = read_label_file(table, data, bad_rows, formats.get("known_at") or formats.get("time"), True)
            warnings += unread_label_warnings(table)
        query = f"SELECT id, 1, if(fault IS NULL, known_at, {WHEN_DUE}) FROM listed_frauds WHERE id IS NOT NULL"
        return [Label(*row) for row in con.execute(query).fetchall()], warnings
