"""Side tables, held in memory to be looked up an event at a time."""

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


def supplied(data: DataConfig, model: Path) -> list[list[str]]:
    """For each side table, the columns that it gave in training. The model's copy of it has just those."""
    found = []
    for number, join in enumerate(data.joins):
        names = pq.read_schema(model / JOINS / f"{number}.parquet").names
        found.append([name for name in names if name not in (*join.key.values(), join.valid_from)])
    return found


class Side:
    def __init__(self, join: Join, table: pa.Table, columns: list[str], unit: int | None) -> None:
        self.keys, self.columns = list(join.key), {name: table[name].to_pylist() for name in columns}
        self._since = [-NEVER] * len(table)
        if join.valid_from:
            since = (table[join.valid_from] if unit else table[join.valid_from].cast(pa.int64())).to_pylist()
            self._since = [-NEVER if time is None else round(time * (unit or 1)) for time in since]
        self._rows: dict[tuple[str, ...], list[int]] = {}
        keys = list(zip(*(table[name].to_pylist() for name in join.key.values()), strict=True))
        for row in sorted(range(len(table)), key=self._since.__getitem__):
            self._rows.setdefault(keys[row], []).append(row)

    def fill(self, given: dict[str, list[Any]], times: Sequence[int], text: Callable[[str], list[Any]]) -> None:
        """Where an event has no value of its own, give it that of the row that held at its time."""
        found = []
        for time, key in zip(times, zip(*map(text, self.keys), strict=True), strict=True):
            rows = self._rows.get(key, ())
            place = bisect_right(rows, time, key=self._since.__getitem__)
            found.append(rows[place - 1] if place else None)
        for name, theirs in self.columns.items():
            pairs = zip(given[name], found, strict=True)
            given[name] = [own if own is not None or row is None else theirs[row] for own, row in pairs]


def load_sides(
    con: Connection, data: DataConfig, formats: Mapping[str, str], own: list[str], supplies: list[list[str]]
) -> list[Side]:
    """As scoring reads them, for a table that has the `own` columns and no rows."""
    if not any(supplies):
        return []
    nothing = InMemory("the events", pa.table(dict.fromkeys(own, pa.array([], pa.string()))))
    with tempfile.TemporaryDirectory(dir=scratch_folder(con)) as copies:
        load_events(con, data, None, table="nothing", given=nothing, scoring=True, formats=formats, copies=Path(copies))
        con.execute("DROP TABLE nothing")
        return [
            Side(join, pq.read_table(Path(copies, f"{number}.parquet")), columns, data.time_unit)
            for number, (join, columns) in enumerate(zip(data.joins, supplies, strict=True))
            if columns
        ]
