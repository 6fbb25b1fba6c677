"""Importing a history into the state, which it adds to or corrects. It is read as `txnflow score` reads it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
from pydantic_core import from_json

from txnflow.config.added_fields import stable_dump
from txnflow.config.data import DataConfig
from txnflow.data.database import Connection, connect, literal, one
from txnflow.data.events import load_events
from txnflow.data.headers import quoted
from txnflow.data.sources.source import Files, Source
from txnflow.data.table import SourceColumn, is_numeric
from txnflow.features.periods import NEVER
from txnflow.inference.server.clock import CLOCK_EVENTS, Clock
from txnflow.inference.server.request_parser import RequestParser
from txnflow.inference.server.served_model import ServedModel
from txnflow.inference.server.state import SCRATCH, EventBatch, ServerState
from txnflow.store.files import digest

_BATCH_ROWS = 50_000
_HistoryRow = tuple[str, str, int, int | None, str]
"""An event's id, entity, time and label, and its row as JSON."""


def import_history(
    served: ServedModel, state: ServerState, history: str | Source, columns: list[str], warnings: list[str]
) -> bool:
    """Store its events with their `columns`, in place of those with the same ids.

    Returns False, having done nothing, if it is the history that was imported last.
    """
    source = Files.of(served.config.data, history) if isinstance(history, str) else history
    data = served.config.data.model_copy(update={"label_file": None})
    look_back = state.setting("reach")
    checksums = source.identity().checksums
    fingerprint = digest([checksums, look_back, sorted(columns), stable_dump(data)])
    if checksums and fingerprint == state.setting("history"):
        return False
    with connect(state.folder / SCRATCH, served.config.runtime.memory_bytes, None) as con:
        loaded = load_events(con, data, None, given=source, scoring=True, formats=served.model.info.formats)
        warnings += [f"In the history: {warning}" for warning in loaded.warnings]
        query = f"SELECT time FROM events ORDER BY time DESC LIMIT {CLOCK_EVENTS}"
        clock = Clock(sorted(time for (time,) in con.execute(query).fetchall()), data)
        (last_time,) = one(con, "SELECT max(time) FROM events WHERE time <= ?", [clock.watermark])
        since = -NEVER if last_time is None else last_time - look_back
        warnings += _remove_withdrawn(con, state, max(since, loaded.first_time), clock.now)
        corrected = []
        with _events_query(con, data, source, served.parser, columns) as query:
            cursor = con.execute(f"{query} WHERE time >= ? ORDER BY time, length(id), id", [since])
            while rows := cursor.fetchmany(_BATCH_ROWS):
                corrected += _keep_as_sent(served, state, rows)
                state.add_history(rows)
    if corrected:
        warnings.append(
            f"The history corrects {len(corrected):,} events that the server has scored, such as "
            f"{quoted(corrected[0])}. They keep their answers, and the log has what was sent in served_as."
        )
    state.set("history", fingerprint)
    state.record_latest_times(CLOCK_EVENTS)
    return True


def _remove_withdrawn(con: Connection, state: ServerState, after: int, until: int) -> list[str]:
    """Remove the events of earlier histories that the table `events` lacks, if it exports their period again.

    It does so if it has at least half of them. Otherwise it only adds to them, or corrects a few. Returns warnings.
    """
    stored = pa.table({"id": pa.array(state.ids_between(after, until), pa.string())})
    con.register("stored", stored)
    withdrawn = [
        id for (id,) in con.execute("SELECT id FROM stored ANTI JOIN events USING (id) ORDER BY id").fetchall()
    ]
    if not withdrawn or 2 * len(withdrawn) > len(stored):
        return []
    state.remove(withdrawn)
    return [
        f"The history lacks {len(withdrawn):,} events that an earlier one had for the same period, such as "
        f"{quoted(withdrawn[0])}. They no longer count."
    ]


def _keep_as_sent(served: ServedModel, state: ServerState, rows: list[_HistoryRow]) -> list[str]:
    """Copy into its answer each scored event that `rows` are about to change. Returns their ids."""
    scored = set(state.scored_among([id for id, *_ in rows]))
    pairs = [(stored, row) for row in rows if row[0] in scored and (stored := state.find(row[0]))]

    def inputs(events: list[tuple[str, int, dict[str, Any]]]) -> list[tuple[Any, ...]]:
        entities, times, sent_rows = zip(*events, strict=True)
        columns = served.columns(EventBatch(time=times, row=sent_rows), set())
        return list(zip(entities, times, *columns.values(), strict=True))

    if not pairs:
        return []
    # A column that the server had not kept is no correction.
    before = inputs([(stored.entity, stored.time, from_json(row[4]) | stored.row) for stored, row in pairs])
    after = inputs([(row[1], row[2], stored.row | from_json(row[4])) for stored, row in pairs])
    changed = [pair for pair, old, new in zip(pairs, before, after, strict=True) if old != new]
    state.patch_answers(
        (stored.number, {"sent": {"entity": stored.entity, "time": stored.time, "row": stored.row}})
        for stored, _ in changed
        if not stored.as_sent
    )
    return [row[0] for _, row in changed]


@contextmanager
def _events_query(
    con: Connection, data: DataConfig, history: Source, parser: RequestParser, columns: list[str]
) -> Iterator[str]:
    """A query for what the state stores of each event: the model's columns as parsed, and the others as they came."""
    required = parser.required_columns
    names = list(dict.fromkeys([*required, *columns]))
    texts = {column.name for column in data.source_columns if not column.is_number}
    numbers = {column.name for column in data.source_columns if column.is_number}
    parsed_twice = (numbers & texts) | set(data.time)
    aliases = {column.name: column.alias for column in data.source_columns if column.name not in parsed_twice}
    with history.open(con, dict.fromkeys(names, "the model"), set(names) - set(required)) as table:
        names = [name for name in names if name not in table.absent]
        queries = []
        for batch in table.batches:
            sent = "".join(f", {_as_sent(batch.columns[name])} AS sent{index}" for index, name in enumerate(names))
            pairs: list[str] = []
            labels: list[str] = []
            for index, name in enumerate(names):
                value = aliases.get(name, f"sent{index}")
                if name in numbers and name in aliases and batch.columns[name].type == "VARCHAR":
                    is_code = f"regexp_full_match(sent{index}, '0[0-9]+')"  # 01234 may be a code to another model.
                    value = f"CASE WHEN {is_code} THEN to_json(sent{index}) ELSE to_json({value}) END"
                (labels if name in parser.label_columns else pairs).append(f"{literal(name)}, {value}")
            row = f"json_object({', '.join(pairs)})"
            if labels:  # An empty one is left out, so that it undoes no label that was reported.
                row = f"json_merge_patch({row}, json_object({', '.join(labels)}))"
            queries.append(
                f"""SELECT id, entity, time, label, {row}::VARCHAR
                FROM events JOIN (SELECT position {sent} FROM ({batch.query})) USING (position)"""
            )
        yield f"FROM ({' UNION ALL '.join(queries)})"


def _as_sent(column: SourceColumn) -> str:
    if column.type in ("FLOAT", "DOUBLE"):
        return f"CASE WHEN isfinite({column.sql}) THEN {column.sql}::VARCHAR::DOUBLE END"
    return column.sql if is_numeric(column.type) and "DECIMAL" not in column.type else f"{column.sql}::VARCHAR"
