"""Storing labels that come in requests or in a list of frauds. A list is read as `txnflow score` reads it."""

import pyarrow as pa

from txnflow.data.database import connect
from txnflow.data.fraud_labels import (
    bad_report_warnings,
    open_label_file,
    read_label_file,
    refuse_early_reports,
    unread_label_warnings,
)
from txnflow.data.headers import quoted
from txnflow.data.sources.source import Files, Source
from txnflow.data.table import BadRows
from txnflow.features.periods import NEVER
from txnflow.inference.input_tables import label_file_settings
from txnflow.inference.server.label_revisions import AFTER_DELAY, LabelReport, LabelRevision, revise
from txnflow.inference.server.served_model import ServedModel
from txnflow.inference.server.state import SCRATCH, Event, ServerState
from txnflow.inference.server.target_labels import PatchedEvent, patched

_ListedFraud = tuple[str, int]
"""An id and its `known_at`."""


def store_labels(state: ServerState, reports: list[LabelReport], delay: int, now: int | None) -> list[Event]:
    """Return the events that got a label. A label whose event is unknown is stored until the event arrives."""
    relabelled = []
    for id, reported in reports:
        if stored := state.find(id):
            revision = revise(stored.revision, reported, stored.time, delay)
            state.relabel(stored.number, revision)
            relabelled.append(Event(stored.number, id, stored.entity, stored.time, *revision, {}))
        else:
            since = NEVER if now is None else now
            if reported.known_at is not None and reported.known_at != AFTER_DELAY:
                since = max(since, reported.known_at)
            earlier = state.pop_pending_label(id) or LabelRevision()
            state.add_pending_label(id, revise(earlier, reported, None, delay), since)
    return relabelled


def store_target_labels(state: ServerState, patches: list[PatchedEvent], now: int | None) -> list[Event]:
    """The same for the labels of targets. The events come with their new rows."""
    relabelled = []
    for id, patch in patches:
        if stored := state.find(id):
            row = patched(stored.row, patch)
            state.set_row(stored.number, row)
            relabelled.append(Event(stored.number, id, stored.entity, stored.time, *stored.revision, row))
        else:
            state.add_pending_patch(id, patch, NEVER if now is None else now)
    return relabelled


def import_fraud_list(
    served: ServedModel, state: ServerState, labels: str | Source, now: int | None, warnings: list[str]
) -> bool:
    """Return whether it changed anything. A row that was imported before is no news, so it undoes no later report."""
    frauds = _read_fraud_list(served, state, Files(labels) if isinstance(labels, str) else labels, warnings)
    if withdrawn := _withdraw(state, frauds, served.label_delay):
        warnings.append(
            f"The list of frauds drops or redates {len(withdrawn):,} that an earlier one had for the same period, "
            f"such as {quoted(withdrawn[0])}. The new list counts."
        )
    reports = [(id, LabelRevision(1, known_at)) for id, known_at in frauds if state.record_import(id, known_at)]
    store_labels(state, reports, served.label_delay, now)
    return bool(reports or withdrawn)


def _read_fraud_list(
    served: ServedModel, state: ServerState, source: Source, warnings: list[str]
) -> list[_ListedFraud]:
    formats = served.model.info.formats
    with connect(state.folder / SCRATCH, served.config.runtime.memory_bytes, None) as con:
        listing = label_file_settings(con, served.config.data, source)
        data = served.config.data.model_copy(update={"label_file": listing})
        with open_label_file(con, source, listing) as table:
            bad_rows = BadRows(data.on_bad_rows == "skip", None)
            warnings += read_label_file(table, data, bad_rows, formats.get("known_at") or formats.get("time"), True)[0]
            listed = con.execute("SELECT DISTINCT id FROM listed_frauds WHERE id IS NOT NULL").fetchall()
            times = {id: stored.time for (id,) in listed if (stored := state.find(id))}
            known = {"id": pa.array(times, pa.string()), "time": pa.array(times.values(), pa.int64())}
            con.register("listed_events", pa.table(known))
            refuse_early_reports(table, data, bad_rows)
            warnings += bad_report_warnings(table, bad_rows.count) + unread_label_warnings(table)
        query = f"SELECT id, if(fault IS NULL, known_at, {AFTER_DELAY}) FROM listed_frauds WHERE id IS NOT NULL"
        return con.execute(query).fetchall()


def _withdraw(state: ServerState, frauds: list[_ListedFraud], delay: int) -> list[str]:
    """Take back the rows of earlier lists that `frauds` lacks, if it lists their period again. Returns their ids.

    It does so if it has at least half of their ids. A label that a request has revised since stays as it is.
    """
    ids = {id for id, _ in frauds}
    times = [known_at for _, known_at in frauds if known_at != AFTER_DELAY]
    first = min(times, default=NEVER)
    last = max(times, default=-NEVER)
    earlier = [(id, known_at) for id, known_at in state.imported_frauds() if id in ids or first < known_at <= last]
    if 2 * sum(id in ids for id, _ in earlier) < len(earlier):
        return []
    withdrawn = []
    for id, known_at in sorted(set(earlier) - set(frauds)):
        stored = state.find(id)
        if stored and stored.revision == revise(LabelRevision(), LabelRevision(1, known_at), stored.time, delay):
            state.relabel(stored.number, LabelRevision())
            withdrawn.append(id)
    state.forget_imports(withdrawn)
    return withdrawn
