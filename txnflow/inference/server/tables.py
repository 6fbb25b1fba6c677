"""Stored events as Arrow tables: for the log, for input validation, and as the histories that a target reads."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from txnflow.config.data import DataConfig
from txnflow.features.periods import microseconds, show_time
from txnflow.inference.server.label_revisions import UNDATED
from txnflow.inference.server.side_tables import SideTables
from txnflow.inference.server.state import EventBatch


def typed_batches(
    read: Callable[[], Iterable[EventBatch]], side_tables: SideTables, formats: Mapping[str, str]
) -> tuple[dict[str, pa.DataType], Iterable[EventBatch]]:
    """The types of the events' columns, and the events.

    A table's own column hides that of a side table. So if any event brought a joined value, all get theirs.
    """
    types = infer_types(batch.row for batch in read())
    if types.keys().isdisjoint(side_tables.columns):
        return types, read()
    types = infer_types(batch.row for batch in side_tables.filled(read(), formats))
    return types, side_tables.filled(read(), formats)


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


def label_columns(events: EventBatch, data: DataConfig, default_label: int | None) -> dict[str, pa.Array]:
    """The label column, if the model has one, with the labels as known now."""
    if not data.label:
        return {}
    spellings: dict[int | None, object] = {0: 0, 1: 1}
    if data.label_values:
        spellings = {0: data.label_values.negative[0], 1: data.label_values.positive[0]}
    labels = [spellings.get(default_label if label is None else label) for label in events.label]
    return {data.label: pa.array(labels, pa.string() if data.label_values else pa.int8())}


def fraud_list(frauds: list[tuple[str, int, Any]], data: DataConfig) -> pa.Table:
    """A label file, from the id, the time and the `known_at` of each fraud."""
    delay = microseconds(data.label_delay)
    ids = pa.array([id for id, _, _ in frauds], pa.string())
    times = [time + delay if known_at in UNDATED else known_at for _, time, known_at in frauds]
    names = [data.label_file.id, data.label_file.known_at] if data.label_file else ["id", "known_at"]
    return pa.table([ids, _time_column(times, data)], names)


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
