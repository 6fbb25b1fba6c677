"""Stored events as Arrow tables: the log that `run` and `monitor` read, and the histories that a target reads."""

import re
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from txnflow.config.addresses import local_path
from txnflow.config.data import DataConfig
from txnflow.errors import argument
from txnflow.features.periods import microseconds, show_time
from txnflow.inference.output_file import check_output, write_results
from txnflow.inference.server.label_revisions import AFTER_DELAY
from txnflow.inference.server.state import EventBatch, ServerState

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


def infer_types(batches: Iterable[Sequence[dict[str, Any]]]) -> dict[str, pa.DataType]:
    """A column is text unless all of its values are numbers."""
    python_types: dict[str, set[type]] = {}
    for rows in batches:
        for name in dict.fromkeys(name for row in rows for name in row):
            values = [row.get(name) for row in rows]
            types = python_types.setdefault(name, set())
            types.update(str if type(value) is int and abs(value) >= 2**53 else type(value) for value in values)
    return {name: _arrow_type(types) for name, types in python_types.items()}


def _arrow_type(types: set[type]) -> pa.DataType:
    if str in types or types == {type(None)}:
        return pa.string()
    return pa.float64() if float in types else pa.int64()


def typed_columns(rows: Sequence[dict[str, Any]], types: dict[str, pa.DataType]) -> dict[str, pa.Array]:
    columns = {}
    for name, dtype in types.items():
        values = [row.get(name) for row in rows]
        if dtype == pa.string():
            values = [None if value is None else str(value) for value in values]
        columns[name] = pa.array(values, dtype)
    return columns


def event_columns(events: EventBatch, data: DataConfig, types: dict[str, pa.DataType]) -> dict[str, pa.Array]:
    """The columns have the model's names, and the id, the entity and the time are normalised."""
    columns = typed_columns(events.row, types)
    columns[str(data.id)] = pa.array(events.id, pa.string())
    if len(data.entity) == 1:
        columns[data.entity[0]] = pa.array(events.entity, pa.string())
    if len(data.time) == 1:
        columns[data.time[0]] = _time_column(events.time, data)
    return columns


def _time_column(times: Sequence[int], data: DataConfig) -> pa.Array:
    if unit := data.time_unit:
        return pa.array([time / unit for time in times], pa.float64())
    return pa.array(times, pa.timestamp("us", "UTC"))


def example_event(data: DataConfig, required: list[str], now: int | None) -> dict[str, object]:
    """An event of a made-up entity, to show the shape of a request."""
    event: dict[str, object] = dict.fromkeys(required) | dict.fromkeys([str(data.id), *data.entity], "example")
    if data.amount and data.amount in required:
        event[data.amount] = 100
    if len(data.time) == 1:
        event[data.time[0]] = show_time(now or 0, data.time_unit)
    return event


def export_log(folder: Path, output: str | Path) -> LogExport:
    """Write every stored event in order of arrival, with its label as known now and its answer."""
    output = check_output(output)
    export = LogExport(output=output)
    with closing(ServerState(local_path(folder, argument("state")))) as state, state.transaction():
        data = DataConfig.model_validate(state.setting("data"))
        default_label = state.setting("unlisted")
        types = infer_types(batch.row for batch in state.events())
        spellings: dict[int | None, object] = {0: 0, 1: 1}
        if data.label_values:
            spellings = {0: data.label_values.negative[0], 1: data.label_values.positive[0]}

        def record_batch(events: EventBatch, answers: list[dict[str, Any]]) -> pa.RecordBatch:
            columns = event_columns(events, data, types)
            if data.label:
                labels = [spellings.get(default_label if label is None else label) for label in events.label]
                columns[data.label] = pa.array(labels, pa.string() if data.label_values else pa.int8())
            for name, (key, dtype) in _ANSWER_COLUMNS.items():
                columns[name] = pa.array([answer.get(key) for answer in answers], dtype)
            return pa.record_batch(columns)

        schema = record_batch(EventBatch(), []).schema
        batches = (record_batch(events, state.answers(events)) for events in state.events())
        export.warnings = write_results(output, pa.RecordBatchReader.from_batches(schema, batches))
        export.rows, export.scored, first_scored = state.event_counts()
        frauds = state.frauds()
    if export.scored:
        export.since = show_time(first_scored, data.time_unit)
    undated = (None, AFTER_DELAY)
    if data.label_file or any(known_at not in undated for _, _, known_at in frauds):
        delay = microseconds(data.label_delay)
        ids = pa.array([id for id, _, _ in frauds], pa.string())
        times = [time + delay if known_at in undated else known_at for _, time, known_at in frauds]
        names = [data.label_file.id, data.label_file.known_at] if data.label_file else ["id", "known_at"]
        export.labels = re.sub(r"(?i)(\.csv\.gz|\.\w+)$", r".labels\1", output)
        write_results(export.labels, pa.table([ids, _time_column(times, data)], names).to_reader())
    return export
