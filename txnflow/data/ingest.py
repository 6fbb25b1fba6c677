"""Reading a config's sources once, into the files that `ingested` describes."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

from txnflow.config import Config
from txnflow.config.data import Column, DataConfig, ExtendedDataConfig
from txnflow.config.targets import data_for, target_columns
from txnflow.data import ingested
from txnflow.data.amounts import refuse_sums_over_currencies
from txnflow.data.database import Connection
from txnflow.data.distributed_query import DistributedQuery, distributed_queries, store
from txnflow.data.events import EventTable, OpenTables, TableFacts, open_tables, parse_events
from txnflow.data.ingested import EarlyTests, IngestRecord, View, shared_columns, view_folder
from txnflow.data.label_files import LabelFileFacts, load_examples
from txnflow.data.label_kinds import infer_output_type
from txnflow.data.leakage import refuse_leaking_fields
from txnflow.data.side_tables import JoinSummary, require_dates_or_static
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
from txnflow.data.time_line import TimeLine
from txnflow.features.periods import NEVER, time_of
from txnflow.features.prepared import JOINS
from txnflow.store.graph import INGEST, STAGE_DEFINITIONS, Node, whole_graph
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
    nodes = [node for node in whole_graph(config) if INGEST in node.after and node.name != "prepare"]
    further_columns = [column for node in nodes for column in _table_columns(config, node)]
    bad_rows = BadRows(data.on_bad_rows == "skip", folder / ingested.BAD_ROWS)

    # The files are opened once, for the columns of all stages, so text is split into values only once.
    all_columns = ExtendedDataConfig.of(data, further_columns)
    table_sources = {role: sources[role] for role in sources_of(data)}
    with open_tables(runner.con, all_columns, table_sources, partial(table_files.open_for_tasks, runner)) as tables:
        require_dates_or_static(tables.sides, data)
        event_table = parse_events(tables, runner, data, bad_rows, copies=folder / JOINS)
        refuse_sums_over_currencies(config, event_table.formats)
        refuse_leaking_fields(event_table.events, event_table.rows, data)
        time_line = TimeLine.of(event_table.events)
        event_table = replace(event_table, warnings=event_table.warnings + time_line.hole_warnings(data.time_unit))
        _write_events(event_table, tables, folder)
        scratch = folder / ".views"  # what a view's tasks make is as large as the table, and is not kept
        scratch.mkdir(exist_ok=True)
        with distributed_queries(runner.con, runner.executor, scratch) as view_runner:
            writer = _ViewWriter(config, sources, tables, event_table, time_line, view_runner, folder)
            results: list[TableFacts] = [event_table, *map(writer.write, nodes)]
        shutil.rmtree(scratch)
    _write_early_tests(runner.con, config, folder)
    checksums = checksums_of({role: source.identity() for role, source in sources.items()})
    warnings = dict.fromkeys(warning for result in results for warning in result.warnings)
    return IngestResult(checksums, list(warnings), max((result.joins for result in results), key=len))


def _table_columns(config: Config, node: Node) -> list[Column]:
    """What a label or decide node reads of the table beyond the columns of `data`."""
    if node.stage.name == "decide":
        return config.columns_to_decide(node.target)[0]
    assert node.target
    return target_columns(node.target, config.targets[node.target])


def _partitions(identities: Iterable[Identity]) -> list[list[str]]:
    return [folders for identity in identities for folders in identity.partitions]


def _write_events(event_table: EventTable, tables: OpenTables, folder: Path) -> None:
    for shard in event_table.events.shards:
        assert shard.file
        # The task cache's key says what the shard holds, so prepare's tasks recognize it in a table that has grown.
        link(shard.file, folder / ingested.SHARDS / f"{shard.file.parent.name}.parquet")
    if event_table.events.reports:
        store(event_table.events.con, f"FROM {event_table.events.reports}", folder / ingested.FRAUDS)
    identities = list(tables.identities.values())
    if tables.label_file:
        identities.append(tables.label_file.identity())
    facts = TableFacts(**{field.name: getattr(event_table, field.name) for field in fields(TableFacts)})
    record = IngestRecord(version=STAGE_DEFINITIONS[INGEST].version, partitions=_partitions(identities), table=facts)
    record.write(folder / ingested.EVENTS)


@dataclass(frozen=True)
class _ViewWriter:
    """Writes what a label or decide node reads beyond the shards."""

    config: Config
    sources: dict[str, Source]
    tables: OpenTables
    event_table: EventTable
    time_line: TimeLine
    runner: DistributedQuery
    folder: Path

    def write(self, node: Node) -> TableFacts:
        folder = view_folder(self.folder, node.name)
        folder.mkdir(parents=True)
        columns = _table_columns(self.config, node)
        event_labels = None
        if node.stage.name == "label" and node.target and self.config.targets[node.target].event_label:
            event_labels = self._survey_event_labels(node.target)
            target = self.config.targets[node.target].model_copy(update={"kind": event_labels.kind})
            columns = target_columns(node.target, target)
        aliases = self._aliases(columns)
        if aliases is None:
            event_table = self._write_difference(columns, folder)
        else:
            event_table = self.event_table
            for file in (self.folder / JOINS).glob("*"):
                link(file, folder / JOINS / file.name)

        identities = dict(self.tables.identities)
        examples = None
        if node.target and self.config.targets[node.target].labels:
            source = self.sources[label_file_role(node.target)]
            bad_rows = BadRows(self.config.data.on_bad_rows == "skip", folder / ingested.BAD_ROWS)
            target = self.config.targets[node.target]
            extra_columns = self.config.columns_to_decide(node.target)[1] if node.stage.name == "decide" else []
            time_line = self.time_line if node.stage.name == "label" else None
            examples = load_examples(
                self.runner.con,
                source,
                self.config.data,
                node.target,
                target,
                bad_rows,
                extra_columns=extra_columns,
                time_line=time_line,
            )
            store(self.runner.con, "FROM listed", folder / ingested.EXAMPLES)
            self.runner.con.execute("DROP TABLE listed")
            identities["examples"] = source.identity()
        View(
            version=STAGE_DEFINITIONS[INGEST].version,
            partitions=_partitions(identities.values()),
            checksums=checksums_of(identities),
            formats={name: value for name, value in event_table.formats.items() if name != "known_at"},
            aliases=aliases,
            examples=examples,
            event_labels=event_labels,
        ).write(folder / ingested.VIEW)
        return event_table

    def _survey_event_labels(self, name: str) -> LabelFileFacts:
        target = self.config.targets[name]
        table = self.tables.events
        assert target.event_label

        def read_answers() -> str:
            data = data_for(self.config.data, name, target)
            events = parse_events(self.tables, self.runner, data, BadRows(True, None)).events
            return f"(SELECT value AS answer FROM {events.all_rows()})"

        output, warnings = infer_output_type(table, target.event_label, name, target, read_answers)
        return LabelFileFacts(table.name, output.kind, {}, warnings)

    def _aliases(self, columns: list[Column]) -> dict[str, str] | None:
        """The shards' names for the columns. None if they lack one, or may lack a row whose only fault is its label."""
        data = self.config.data
        stored = {(column.name, column.is_number): column.alias for column in data.columns}
        if (data.label and self.event_table.skipped) or any((c.name, c.is_number) not in stored for c in columns):
            return None
        return {column.alias: stored[column.name, column.is_number] for column in columns}

    def _write_difference(self, columns: list[Column], folder: Path) -> EventTable:
        data = self.config.data
        unlabelled: DataConfig = ExtendedDataConfig.of(data, columns, label=None, label_values=None, label_file=None)
        bad_rows = BadRows(data.on_bad_rows == "skip", None)
        event_table = parse_events(self.tables, self.runner, unlabelled, bad_rows, copies=folder / JOINS)
        rows = event_table.events.all_rows()
        further = ", ".join(["position", *(column.alias for column in columns)])
        store(self.runner.con, f"SELECT {further} FROM {rows}", folder / ingested.COLUMNS)
        select = f"SELECT {shared_columns(data)} FROM"
        differing = f"{select} {rows} LIMIT 0"
        if bad_rows.count or self.event_table.skipped:
            differing = f"{select} {rows} EXCEPT {select} {self.event_table.events.unlabelled().all_rows()}"
        store(self.runner.con, differing, folder / ingested.ROWS)
        return event_table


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
