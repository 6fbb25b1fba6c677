"""Reading a config's sources once, into the files that `ingested` describes."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

from txnflow.config import Config
from txnflow.config.data import Column, DataConfig, ReadingAlso
from txnflow.config.targets import aggregated_columns
from txnflow.data import ingested
from txnflow.data.database import Connection
from txnflow.data.distributed_query import DistributedQuery, distributed_queries, store
from txnflow.data.events import EventTable, OpenTables, TableFacts, open_tables, parse_events, with_label_file
from txnflow.data.ingested import EarlyTests, IngestRecord, View, shared_columns, view_folder
from txnflow.data.label_files import load_examples
from txnflow.data.side_tables import JoinSummary
from txnflow.data.sources.source import (
    Files,
    Identity,
    Source,
    checksums_of,
    label_file_role,
    sources_of,
    sources_read,
)
from txnflow.data.table import BadRows
from txnflow.features.periods import NEVER, time_of
from txnflow.features.prepared import JOINS
from txnflow.store.graph import INGEST, STAGE_DEFINITIONS, Node, graph
from txnflow.store.task_cache import link


@dataclass(frozen=True)
class IngestResult:
    checksums: dict[str, list[str]]
    """Of every source, as it was read."""
    warnings: list[str]
    """About the table. A label stage warns of its own label file."""
    joins: list[JoinSummary]
    """The side tables that supply a column to some stage."""


def ingest(runner: DistributedQuery, config: Config, folder: Path) -> IngestResult:
    data = config.data
    sources = sources_read(config)
    table_files = sources["data"]
    assert isinstance(table_files, Files)
    nodes = [node for node in graph(config) if INGEST in node.after and node.name != "prepare"]
    further_columns = [column for node in nodes for column in _table_columns(config, node)]
    bad_rows = BadRows(data.on_bad_rows == "skip", folder / ingested.BAD_ROWS)

    # The files are opened once, for the columns of all stages, so text is split into values only once.
    everything = ReadingAlso.of(data, further_columns)
    of_the_table = {role: sources[role] for role in sources_of(data)}
    with open_tables(runner.con, everything, of_the_table, partial(table_files.open_for_tasks, runner)) as tables:
        loaded = parse_events(tables, runner, data, bad_rows, copies=folder / JOINS)
        loaded = with_label_file(loaded, sources, data, bad_rows)
        _write_events(loaded, tables, sources, folder)
        scratch = folder / ".views"  # what a view's tasks make is as large as the table, and is not kept
        scratch.mkdir(exist_ok=True)
        with distributed_queries(runner.con, runner.executor, scratch) as view_runner:
            writer = _ViewWriter(config, sources, tables, loaded, view_runner, folder)
            readings = [loaded, *(writer.write(node) for node in nodes)]
        shutil.rmtree(scratch)
    _write_early_tests(runner.con, config, folder)
    checksums = checksums_of({role: source.identity() for role, source in sources.items()})
    warnings = dict.fromkeys(warning for reading in readings for warning in reading.warnings)
    return IngestResult(checksums, list(warnings), max((reading.joins for reading in readings), key=len))


def _table_columns(config: Config, node: Node) -> list[Column]:
    """What a label or decide node reads of the table beyond the columns of `data`."""
    if node.stage.name == "decide":
        return config.columns_to_decide(node.target)[0]
    assert node.target
    return aggregated_columns(node.target, config.targets[node.target])


def _partitions(identities: Sequence[Identity]) -> list[list[str]]:
    return [folders for identity in identities for folders in identity.partitions]


def _write_events(loaded: EventTable, tables: OpenTables, sources: dict[str, Source], folder: Path) -> None:
    for shard in loaded.events.shards:
        assert shard.file
        # The task cache's key says what the shard holds, so prepare's tasks know it again in a table that has grown.
        link(shard.file, folder / ingested.SHARDS / f"{shard.file.parent.name}.parquet")
    if loaded.events.reports:
        store(loaded.events.con, f"FROM {loaded.events.reports}", folder / ingested.FRAUDS)
    identities = [*tables.identities.values(), *([sources["labels"].identity()] if "labels" in sources else [])]
    facts = TableFacts(**{field.name: getattr(loaded, field.name) for field in fields(TableFacts)})
    IngestRecord(version=STAGE_DEFINITIONS[INGEST].version, partitions=_partitions(identities), table=facts).write(
        folder / ingested.EVENTS
    )


@dataclass(frozen=True)
class _ViewWriter:
    config: Config
    sources: dict[str, Source]
    tables: OpenTables
    loaded: EventTable
    runner: DistributedQuery
    folder: Path

    def write(self, node: Node) -> TableFacts:
        folder = view_folder(self.folder, node.name)
        folder.mkdir(parents=True)
        columns = _table_columns(self.config, node)
        aliases = self._aliases(columns)
        if aliases is None:
            loaded = self._write_difference(columns, folder)
        else:
            loaded = self.loaded
            for file in (self.folder / JOINS).glob("*"):
                link(file, folder / JOINS / file.name)

        identities = dict(self.tables.identities)
        examples = None
        if node.target and self.config.targets[node.target].labels:
            source = self.sources[label_file_role(node.target)]
            bad_rows = BadRows(self.config.data.on_bad_rows == "skip", folder / ingested.BAD_ROWS)
            target = self.config.targets[node.target]
            extra_columns = self.config.columns_to_decide(node.target)[1] if node.stage.name == "decide" else []
            examples = load_examples(
                self.runner.con, source, self.config.data, node.target, target, bad_rows, extra_columns=extra_columns
            )
            store(self.runner.con, "FROM listed", folder / ingested.EXAMPLES)
            self.runner.con.execute("DROP TABLE listed")
            identities["examples"] = source.identity()
        View(
            version=STAGE_DEFINITIONS[INGEST].version,
            partitions=_partitions(list(identities.values())),
            checksums=checksums_of(identities),
            formats={name: value for name, value in loaded.formats.items() if name != "known_at"},
            aliases=aliases,
            examples=examples,
        ).write(folder / ingested.VIEW)
        return loaded

    def _aliases(self, columns: list[Column]) -> dict[str, str] | None:
        """The shards' names for the columns. None if they lack one, or may lack a row whose only fault is its label."""
        data = self.config.data
        stored = {(column.name, column.is_number): column.alias for column in data.columns}
        if (data.label and self.loaded.skipped) or any((c.name, c.is_number) not in stored for c in columns):
            return None
        return {column.alias: stored[column.name, column.is_number] for column in columns}

    def _write_difference(self, columns: list[Column], folder: Path) -> EventTable:
        data = self.config.data
        unlabelled: DataConfig = ReadingAlso.of(data, columns, label=None, label_values=None, label_file=None)
        bad_rows = BadRows(data.on_bad_rows == "skip", None)
        loaded = parse_events(self.tables, self.runner, unlabelled, bad_rows, copies=folder / JOINS)
        rows = loaded.events.all_rows()
        further = ", ".join(["position", *(column.alias for column in columns)])
        store(self.runner.con, f"SELECT {further} FROM {rows}", folder / ingested.COLUMNS)
        select = f"SELECT {shared_columns(data)} FROM"
        if bad_rows.count or self.loaded.skipped:
            differing = f"{select} {rows} EXCEPT {select} {self.loaded.events.unlabelled().all_rows()}"
        else:
            differing = f"{select} {rows} LIMIT 0"
        store(self.runner.con, differing, folder / ingested.ROWS)
        return loaded


def _write_early_tests(con: Connection, config: Config, folder: Path) -> None:
    test_start = config.split.test_start
    start = NEVER if test_start is None else time_of(test_start, config.data.time_unit, "split.test_start")
    files = [
        str(view_folder(folder, f"label.{name}") / ingested.EXAMPLES)
        for name, target in config.targets.items()
        if target.has_own_test_cutoffs
    ]
    query = """SELECT entity, min(cutoff) FROM read_parquet(?, union_by_name = true, hive_partitioning = false)
        WHERE part = 2 AND answer IS NOT NULL AND cutoff < ? GROUP BY entity ORDER BY entity"""
    cutoffs = dict(con.execute(query, [files, start]).fetchall()) if files else {}
    if cutoffs:
        EarlyTests(cutoffs=cutoffs).write(folder / ingested.EARLY_TESTS)
