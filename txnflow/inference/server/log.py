"""The server's log: its stored events with their labels and answers, as a table that `run` and `monitor` read."""

import json
import re
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from txnflow.config.added_fields import with_added_fields
from txnflow.config.addresses import local_path
from txnflow.config.data import DataConfig
from txnflow.errors import argument
from txnflow.features.periods import NEVER, show_time
from txnflow.inference.output_file import check_output, write_results
from txnflow.inference.request import TimeArgument, parse_time
from txnflow.inference.server.label_revisions import UNDATED
from txnflow.inference.server.side_tables import SideTables
from txnflow.inference.server.state import SIDE_TABLES, EventBatch, ServerState
from txnflow.inference.server.tables import event_columns, fraud_list, label_columns, typed_batches

_ANSWER_COLUMNS = {
    "served_score": ("score", pa.float64()),
    "served_alert": ("alert", pa.bool_()),
    "served_late": ("late", pa.bool_()),
    "served_by": ("model", pa.string()),
    "shadow_score": ("shadow_score", pa.float64()),
    "shadow_by": ("shadow_model", pa.string()),
}


class LogExport(BaseModel):
    output: str
    rows: int = 0
    scored: int = 0
    since: int | float | str | None = None
    """The time of the earliest event that the server scored."""
    labels: str | None = None
    """The list of frauds, if a label column cannot say when each became known."""
    warnings: list[str] = []


def export_log(folder: Path, output: str | Path, since: TimeArgument | None = None) -> LogExport:
    """Write the stored events in order of arrival, each with its label as known now and its answer."""
    output = check_output(output)
    export = LogExport(output=output)
    with closing(ServerState(local_path(folder, argument("state")))) as state, state.snapshot():
        data = DataConfig.model_validate(with_added_fields(DataConfig, state.setting("data")))
        start = parse_time("since", since, data)
        start = -NEVER if start is None else start
        default_label = state.setting("unlisted")
        side_tables = SideTables.open(data, state.folder / SIDE_TABLES)
        types, batches = typed_batches(lambda: state.events(start), side_tables, state.setting("formats", {}))

        def record_batch(events: EventBatch) -> pa.RecordBatch:
            columns = event_columns(events, data, types) | label_columns(events, data, default_label)
            return pa.record_batch(columns | _answer_columns(state.answers(events)))

        schema = record_batch(EventBatch()).schema
        export.warnings = write_results(output, pa.RecordBatchReader.from_batches(schema, map(record_batch, batches)))
        export.rows, export.scored, first_scored = state.event_counts(start)
        frauds = state.frauds(start)
    if export.scored:
        export.since = show_time(first_scored, data.time_unit)
    if data.label_file or any(known_at not in UNDATED for _, _, known_at in frauds):
        export.labels = re.sub(r"(?i)(\.csv\.gz|\.\w+)$", r".labels\1", output)
        write_results(export.labels, fraud_list(frauds, data).to_reader())
    return export


def _answer_columns(answers: list[dict[str, Any]]) -> dict[str, pa.Array]:
    columns = {}
    for name, (key, dtype) in _ANSWER_COLUMNS.items():
        columns[name] = pa.array([answer.get(key) for answer in answers], dtype)
    as_sent = [json.dumps(answer["sent"]["row"]) if "sent" in answer else None for answer in answers]
    return columns | {"served_as": pa.array(as_sent, pa.string())}
