"""Input validation of the stored events and the side tables, as the history of the events to come."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from txnflow.config.data import DataConfig
from txnflow.data.headers import loose, quoted
from txnflow.errors import argument
from txnflow.features.periods import NEVER
from txnflow.inference.output_file import write_results
from txnflow.inference.request import ExactTime
from txnflow.inference.server.clock import Clock
from txnflow.inference.server.served_model import ServedModel
from txnflow.inference.server.state import SCRATCH, EventBatch, ServerState
from txnflow.inference.server.tables import event_columns, fraud_list, infer_types, label_columns
from txnflow.inference.validation.findings import Finding
from txnflow.inference.validation.history import validate_history

_SIDE_TABLE_EVENTS = 10_000
"""Side tables are validated against this many of the latest events."""


def validate_state(served: ServedModel, state: ServerState, clock: Clock) -> list[Finding]:
    return _validate(served, state, state.oldest_needed(clock.watermark, served.look_back), clock.now)


def validate_side_tables(served: ServedModel, state: ServerState, clock: Clock) -> list[Finding]:
    """This takes the same time however many events are stored."""
    findings = _validate(served, state, state.start_of_latest(_SIDE_TABLE_EVENTS, clock.now), clock.now)
    return [finding for finding in findings if finding.subject == "side table"]


def _validate(served: ServedModel, state: ServerState, since: int, now: int) -> list[Finding]:
    data = served.config.data
    required = served.parser.required_columns
    stored_types = infer_types(batch.row for batch in state.events(since))
    stored_names = {loose(name): name for name in stored_types}
    if stored_types and (absent := [name for name in required if loose(name) not in stored_names]):
        message = (
            f"{served.version} reads {', '.join(map(quoted, absent))}, which the server has not kept. Serve again "
            f"with a {argument('history')} that has it. To keep a column for later models: {argument('columns', 'A,B')}"
        )
        return [Finding("error", "values", message)]
    # Without the events' own values of joined columns, so that the side tables are tried on every event.
    types = served.stored_types(stored_types, [*required, *served.parser.label_columns])
    default_label = served.default_label(state)

    def record_batch(events: EventBatch) -> pa.RecordBatch:
        return pa.record_batch(event_columns(events, data, types) | label_columns(events, data, default_label))

    with tempfile.TemporaryDirectory(dir=state.folder / SCRATCH) as scratch:
        events = f"{scratch}/history.parquet"
        batches = map(record_batch, state.events(since))
        write_results(events, pa.RecordBatchReader.from_batches(record_batch(EventBatch()).schema, batches))
        labels = None
        if data.label_file and (frauds := state.frauds(since)):
            labels = f"{scratch}/labels.parquet"
            write_results(labels, fraud_list(frauds, data).to_reader())
        config = served.config_with_copies(Path(scratch))
        at = None if now == -NEVER else ExactTime(now + (data.time_unit or 1))
        findings = validate_history(served.model, config, events, labels, at)
    return [replace(finding, message=_naming_sources(finding.message, data)) for finding in findings]


def _naming_sources(message: str, data: DataConfig) -> str:
    """Validation reads the copies of the side tables, which are named by their numbers."""
    sources = {f"{number}.parquet": join.path for number, join in enumerate(data.joins)}
    return re.sub(r"\b\d+\.parquet", lambda copy: sources.get(copy[0], copy[0]), message)
