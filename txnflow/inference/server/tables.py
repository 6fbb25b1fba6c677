"""Kept events as tables again: the log that `run` and `monitor` read, and the histories that a target is asked on."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from txnflow.config.data import DataConfig
from txnflow.features.periods import microseconds, show_time
from txnflow.inference.output_file import check_output, write_results
from txnflow.inference.server.label_revisions import WHEN_DUE
from txnflow.inference.server.state import Events, State

_ANSWERED = {
    "served_score": ("score", pa.float64()),
    "served_alert": ("alert", pa.bool_()),
    "served_late": ("late", pa.bool_()),
    "served_by": ("model", pa.string()),
    "shadow_score": ("shadow_score", pa.float64()),
    "shadow_by": ("shadow_model", pa.string()),
}


class Exported(BaseModel):
    output: Path
    rows: int
    scored: int
    since: int | float | str | None
    """The time of the earliest event that the server scored."""
    labels: Path | None
    """The list of frauds, if a label column cannot say all."""
    warnings: list[str]


def kinds_of(chunks: Iterable[Sequence[dict[str, Any]]]) -> dict[str, pa.DataType]:
    """A column that is not all numbers is text."""
    seen: dict[str, set[type]] = {}
    for rows in chunks:
        for name in dict.fromkeys(name for row in rows for name in row):
            values = [row.get(name) for row in rows]
            kinds = seen.setdefault(name, set())
            kinds.update(str if type(value) is int and abs(value) >= 2**53 else type(value) for value in values)
    return {
        name: pa.string() if str in kinds or kinds == {type(None)} else pa.float64() if float in kinds else pa.int64()
        for name, kinds in seen.items()
    }


def table_of(events: Events, data: DataConfig, kinds: dict[str, pa.DataType]) -> dict[str, pa.Array]:
    """With the model's names, and the id, the entity and the time in one spelling."""
    columns = {name: column_of([row.get(name) for row in events.row], kind) for name, kind in kinds.items()}
    columns[str(data.id)] = pa.array(events.id, pa.string())
    if len(data.entity) == 1:
        columns[data.entity[0]] = pa.array(events.entity, pa.string())
    if len(data.time) == 1:
        columns[data.time[0]] = _times(events.time, data)
    return columns


def column_of(values: list[Any], kind: pa.DataType) -> pa.Array:
    return pa.array(
        [value if value is None else str(value) for value in values] if kind == pa.string() else values, kind
    )


def _times(times: Sequence[int], data: DataConfig) -> pa.Array:
    if unit := data.time_unit:
        return pa.array([time / unit for time in times], pa.float64())
    return pa.array(times, pa.timestamp("us", "UTC"))


def example_event(data: DataConfig, needed: list[str], now: int | None) -> dict[str, object]:
    """One of nobody's, to show a request's shape."""
    event: dict[str, object] = dict.fromkeys(needed) | dict.fromkeys([str(data.id), *data.entity], "example")
    event |= {data.amount: 100} if data.amount in needed and data.amount else {}
    return event | {data.time[0]: show_time(now or 0, data.time_unit)} if len(data.time) == 1 else event


def export_log(folder: Path, output: Path) -> Exported:
    """Every kept event in order of arrival, with its label as known now, and what it was answered."""
    check_output(output)
    with closing(State(folder)) as state, state.transaction():
        data, unlisted = DataConfig.model_validate(state.setting("data")), state.setting("unlisted")
        kinds, frauds = kinds_of(own.row for own in state.events()), dict[str, tuple[int, bool]]()
        delay, times, rows = microseconds(data.label_delay), list[int](), 0
        spelt = (
            {0: data.label_values.negative[0], 1: data.label_values.positive[0]} if data.label_values else {0: 0, 1: 1}
        )

        def batch(events: Events, answers: list[dict[str, Any]]) -> pa.RecordBatch:
            columns = table_of(events, data, kinds)
            if data.label:
                labels = [spelt.get(unlisted if label is None else label) for label in events.label]
                columns[data.label] = pa.array(labels, pa.string() if data.label_values else pa.int8())
            for name, (key, kind) in _ANSWERED.items():
                columns[name] = pa.array([answer.get(key) for answer in answers], kind)
            return pa.record_batch(columns)

        def batches() -> Iterator[pa.RecordBatch]:
            nonlocal rows
            for events in state.events():
                answers, rows = state.answers(events.number[0], events.number[-1]), rows + len(events.id)
                times.extend(time for time, answer in zip(events.time, answers, strict=True) if answer)
                for _, id, _, time, label, known_at, _ in zip(*events, strict=True):
                    if label == 1:
                        frauds[id] = (time + delay, False) if known_at in (None, WHEN_DUE) else (known_at, True)
                yield batch(events, answers)

        schema = batch(Events.none(), []).schema
        warnings = write_results(output, pa.RecordBatchReader.from_batches(schema, batches()))

    listing, labels = data.label_file, None
    if listing or any(is_dated for _, is_dated in frauds.values()):
        labels, names = (
            output.with_suffix(f".labels{output.suffix}"),
            [listing.id, listing.known_at] if listing else None,
        )
        known = _times([time for time, _ in frauds.values()], data)
        write_results(labels, pa.table([pa.array(frauds, pa.string()), known], names or ["id", "known_at"]).to_reader())
    since = show_time(min(times), data.time_unit) if times else None
    labels = labels and labels.absolute()
    return Exported(
        output=output.absolute(), rows=rows, scored=len(times), since=since, labels=labels, warnings=warnings
    )
