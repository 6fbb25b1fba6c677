"""Side tables, held in memory for point-in-time lookups of one event at a time, and watched for changes."""

import tempfile
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.config.addresses import is_address, scheme_of
from txnflow.config.data import DataConfig, ExtendedDataConfig, Join
from txnflow.config.targets import target_columns
from txnflow.data.database import Connection, connect, scratch_folder
from txnflow.data.events import load_events
from txnflow.data.file_listing import file_states, source_files
from txnflow.data.sources.local_copies import needs_a_copy, version_of
from txnflow.data.sources.source import InMemory
from txnflow.errors import TxnflowError
from txnflow.features.periods import NEVER
from txnflow.features.prepared import JOINS
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.server.state import EventBatch
from txnflow.inference.server.values import ValueParser, text_parser
from txnflow.store.files import replacing

_REMOTE_POLL_SECONDS = 5
_PARSER_BYTES = 200_000_000


def _value_columns(join: Join, names: Iterable[str]) -> list[str]:
    return [name for name in names if name not in (*join.key.values(), join.valid_from)]


def columns_by_join(model: StoredModel, data: DataConfig) -> list[list[str]]:
    """For each side table, the columns that it supplied in training. The model's copies of it have only those."""
    folders = [model.folder, *(target.folder for target in model.targets.values())]
    columns = []
    for number, join in enumerate(data.joins):
        names = [name for folder in folders for name in pq.read_schema(folder / JOINS / f"{number}.parquet").names]
        columns.append(_value_columns(join, dict.fromkeys(names)))
    return columns


def with_target_columns(model: StoredModel, data: DataConfig) -> DataConfig:
    """How the table is read for all of the model's tasks at once."""
    columns = []
    for name, task in model.targets.items():
        columns += target_columns(name, task.spec.target)
    return ExtendedDataConfig.of(data, [column._replace(alias=f"t{index}") for index, column in enumerate(columns)])


class _Lookup:
    def __init__(self, join: Join, table: pa.Table, unit: int | None) -> None:
        self.key_columns = list(join.key)
        self.columns = {name: table[name].to_pylist() for name in _value_columns(join, table.column_names)}
        self._valid_from = [-NEVER] * len(table)
        if join.valid_from and len(table):
            times = (table[join.valid_from] if unit else table[join.valid_from].cast(pa.int64())).to_pylist()
            self._valid_from = [-NEVER if time is None else round(time * (unit or 1)) for time in times]
        self._rows_by_key: dict[tuple[str, ...], list[int]] = {}
        keys = list(zip(*(table[name].to_pylist() for name in join.key.values()), strict=True))
        for row in sorted(range(len(table)), key=self._valid_from.__getitem__):
            self._rows_by_key.setdefault(keys[row], []).append(row)

    def fill(self, events: dict[str, list[Any]], times: Sequence[int], parse_key: Callable[[str], list[Any]]) -> None:
        keys = zip(*map(parse_key, self.key_columns), strict=True)
        for event, (event_time, key) in enumerate(zip(times, keys, strict=True)):
            rows = self._rows_by_key.get(key, ())
            position = bisect_right(rows, event_time, key=self._valid_from.__getitem__)
            for name, values in self.columns.items():
                if position and events[name][event] is None:
                    events[name][event] = values[rows[position - 1]]


class SideTables:
    """One state of a model's side tables. It stays as it is, whatever becomes of their sources."""

    def __init__(self, data: DataConfig, tables: list[pa.Table]) -> None:
        self.tables = tables
        lookups = (_Lookup(join, table, data.time_unit) for join, table in zip(data.joins, tables, strict=False))
        self._lookups = [lookup for lookup in lookups if lookup.columns]
        self.columns = [name for lookup in self._lookups for name in lookup.columns]

    @classmethod
    def open(cls, data: DataConfig, folder: Path) -> Self:
        """Those that `save` wrote. A state of format 1 has none."""
        return cls(data, list(map(pq.read_table, _paths(folder, len(data.joins)))) if folder.exists() else [])

    def save(self, folder: Path) -> list[Path]:
        folder.mkdir(mode=0o700, exist_ok=True)
        paths = _paths(folder, len(self.tables))
        for path, table in zip(paths, self.tables, strict=True):
            with replacing(path) as temporary:
                pq.write_table(table, temporary)
        return paths

    def are_saved_in(self, folder: Path) -> bool:
        return [pq.read_table(path) for path in _paths(folder, len(self.tables)) if path.exists()] == self.tables

    def fill(self, events: dict[str, list[Any]], times: Sequence[int], parse_key: Callable[[str], list[Any]]) -> None:
        """Where an event has no value, give it that of the row that was valid at its time."""
        for lookup in self._lookups:
            lookup.fill(events, times, parse_key)

    def filled(self, batches: Iterable[EventBatch], formats: Mapping[str, str]) -> Iterator[EventBatch]:
        """Stored events, with their rows filled as they are for scoring."""
        keys = [name for lookup in self._lookups for name in lookup.key_columns]
        with tempfile.TemporaryDirectory(prefix="txnflow-") as scratch, connect(Path(scratch), _PARSER_BYTES, 1) as con:
            parsers = {name: text_parser(con, name, formats) for name in keys}
            for batch in batches:
                self._fill_rows(batch, parsers)
                yield batch

    def _fill_rows(self, batch: EventBatch, key_parsers: dict[str, ValueParser]) -> None:
        columns = {name: [row.get(name) for row in batch.row] for name in [*key_parsers, *self.columns]}
        self.fill(columns, batch.time, lambda name: key_parsers[name](columns[name]))
        for name in self.columns:
            for row, value in zip(batch.row, columns[name], strict=True):
                row[name] = value


def _paths(folder: Path, count: int) -> list[Path]:
    return [folder / f"{number}.parquet" for number in range(count)]


def read_side_tables(
    con: Connection, data: DataConfig, formats: Mapping[str, str], event_columns: list[str]
) -> list[pa.Table]:
    """Read them as batch scoring does, by loading a table of events that has no rows."""
    empty = InMemory("the events", pa.table(dict.fromkeys(event_columns, pa.array([], pa.string()))))
    with tempfile.TemporaryDirectory(dir=scratch_folder(con)) as copies:
        load_events(con, data, None, table="nothing", given=empty, scoring=True, formats=formats, copies=Path(copies))
        return list(map(pq.read_table, _paths(Path(copies), len(data.joins))))


def source_versions(joins: list[Join]) -> list[object]:
    """Equal only while the tables are, or while they cannot be read for the same reason. No rows are fetched."""
    return [_version(join.path) for join in joins]


def _version(path: str) -> object:
    try:
        if needs_a_copy(path):
            return version_of(path) or time.time_ns()  # A source that cannot tell is read each time.
        return file_states(source_files(path))
    except TxnflowError as error:
        return str(error)


def poll_seconds(joins: list[Join]) -> float:
    """The least time between two looks at the sources."""
    is_remote = any(is_address(join.path) and scheme_of(join.path) != "sqlite" for join in joins)
    return _REMOTE_POLL_SECONDS if is_remote else 0
