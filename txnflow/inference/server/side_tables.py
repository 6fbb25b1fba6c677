"""Side tables, held in memory for point-in-time lookups of one event at a time."""

import tempfile
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.config.data import DataConfig, Join
from txnflow.data.database import Connection, scratch_folder
from txnflow.data.events import load_events
from txnflow.data.sources.source import InMemory
from txnflow.features.periods import NEVER
from txnflow.features.prepared import JOINS


def columns_by_join(data: DataConfig, model_folder: Path) -> list[list[str]]:
    """For each side table, the columns that it supplied in training. The model's copy of it has only those."""
    columns = []
    for number, join in enumerate(data.joins):
        names = pq.read_schema(model_folder / JOINS / f"{number}.parquet").names
        columns.append([name for name in names if name not in (*join.key.values(), join.valid_from)])
    return columns


class SideTableLookup:
    def __init__(self, join: Join, table: pa.Table, columns: list[str], unit: int | None) -> None:
        self._key_columns = list(join.key)
        self._columns = {name: table[name].to_pylist() for name in columns}
        self._valid_from = [-NEVER] * len(table)
        if join.valid_from:
            times = (table[join.valid_from] if unit else table[join.valid_from].cast(pa.int64())).to_pylist()
            self._valid_from = [-NEVER if time is None else round(time * (unit or 1)) for time in times]
        self._rows_by_key: dict[tuple[str, ...], list[int]] = {}
        keys = list(zip(*(table[name].to_pylist() for name in join.key.values()), strict=True))
        for row in sorted(range(len(table)), key=self._valid_from.__getitem__):
            self._rows_by_key.setdefault(keys[row], []).append(row)

    def fill(self, events: dict[str, list[Any]], times: Sequence[int], parse_key: Callable[[str], list[Any]]) -> None:
        """Where an event has no value, give it that of the row that was valid at its time."""
        keys = zip(*map(parse_key, self._key_columns), strict=True)
        for event, (time, key) in enumerate(zip(times, keys, strict=True)):
            rows = self._rows_by_key.get(key, ())
            position = bisect_right(rows, time, key=self._valid_from.__getitem__)
            for name, values in self._columns.items():
                if position and events[name][event] is None:
                    events[name][event] = values[rows[position - 1]]


def load_side_tables(
    con: Connection, data: DataConfig, formats: Mapping[str, str], event_columns: list[str], joined: list[list[str]]
) -> list[SideTableLookup]:
    """Read them as batch scoring does, by loading a table of events that has no rows."""
    if not any(joined):
        return []
    empty = InMemory("the events", pa.table(dict.fromkeys(event_columns, pa.array([], pa.string()))))
    with tempfile.TemporaryDirectory(dir=scratch_folder(con)) as copies:
        load_events(con, data, None, table="nothing", given=empty, scoring=True, formats=formats, copies=Path(copies))
        con.execute("DROP TABLE nothing")
        return [
            SideTableLookup(join, pq.read_table(Path(copies, f"{number}.parquet")), columns, data.time_unit)
            for number, (join, columns) in enumerate(zip(data.joins, joined, strict=True))
            if columns
        ]
