"""What the ingest stage writes, and how later stages read it.

events.json        what was read: counts, formats, warnings and the sources' checksums
shards/            the typed events, with the columns that `data` names
frauds.parquet     the frauds of the label file, if there is one
joins/             what was read of each side table
bad_rows.csv       the rows that were skipped, if any
early_tests.json   the test examples that a `part` column puts before the test period, if any
views/NODE/        the table as a label or decide node reads it, stored as its difference from the shards:
    view.json          its formats and the sources' checksums
    columns.parquet    `position` and its further columns, for each of its rows
    rows.parquet       those of its rows that the shards lack or have otherwise, because other rows were skipped
    examples.parquet   a target's label file
    joins/, bad_rows.csv

A later stage's key hashes the JSON files and not the shards, whose bytes also depend on what other stages read.
"""

import shutil
from pathlib import Path
from typing import Annotated

from txnflow.config.added_fields import Added
from txnflow.config.data import DataConfig
from txnflow.data.database import Connection
from txnflow.data.distributed_query import scan
from txnflow.data.events import EventTable, TableFacts
from txnflow.data.label_files import LabelFileFacts
from txnflow.data.shards import QueryRunner, Shard, Shards
from txnflow.features.prepared import JOINS
from txnflow.store.files import Document

EVENTS = "events.json"
SHARDS = "shards"
FRAUDS = "frauds.parquet"
BAD_ROWS = "bad_rows.csv"
EARLY_TESTS = "early_tests.json"
VIEW = "view.json"
COLUMNS = "columns.parquet"
ROWS = "rows.parquet"
EXAMPLES = "examples.parquet"


class _Origin(Document):
    version: int
    """The version of the ingest stage."""
    partitions: list[list[str]]
    """For each file that was read, the folders whose names hold columns."""


class IngestRecord(_Origin):
    table: TableFacts


class View(_Origin):
    checksums: dict[str, list[str]]
    """Those of a target's label file are under `examples`."""
    formats: dict[str, str]
    aliases: dict[str, str] | None
    """If the shards hold all that it reads: the shards' name for each of its further columns."""
    examples: LabelFileFacts | None = None
    event_labels: Annotated[LabelFileFacts | None, Added(was=None)] = None
    """What reading a target's `event_label` showed."""


class EarlyTests(Document):
    cutoffs: dict[str, int] = {}
    """Each entity's first test cutoff, where that may be before the test period."""

    @classmethod
    def of(cls, folder: Path) -> "EarlyTests":
        return cls.read(folder / EARLY_TESTS) if (folder / EARLY_TESTS).exists() else cls()


def view_folder(folder: Path, node: str) -> Path:
    return folder / "views" / node


def copy_side_tables_and_bad_rows(origin: Path, stage: Path) -> None:
    """From the ingest folder or a view into that of a later stage, where models and users look for them."""
    if (origin / JOINS).exists():
        shutil.copytree(origin / JOINS, stage / JOINS)
    if (origin / BAD_ROWS).exists():
        shutil.copyfile(origin / BAD_ROWS, stage / BAD_ROWS)


def shared_columns(data: DataConfig) -> str:
    """A select list of the shards' columns that every stage reads alike."""
    return ", ".join(["position", "id", "entity", "time", *data.field_columns])


def _shard_files(folder: Path) -> list[Path]:
    return sorted((folder.absolute() / SHARDS).iterdir())


def open_events(con: Connection, runner: QueryRunner, folder: Path, data: DataConfig) -> EventTable:
    """The events with their fraud labels. `runner` must be able to read the folder's shards."""
    columns = f"{shared_columns(data)}, label, known_at"
    shards = [Shard(f"SELECT {columns} FROM {scan([file])} WHERE fault IS NULL") for file in _shard_files(folder)]
    events = Shards(con, shards, runner).with_time_ranges()
    if (folder / FRAUDS).exists():
        events.report(f"FROM {scan([folder / FRAUDS])}")
    return EventTable(**vars(IngestRecord.read(folder / EVENTS).table), events=events)


def load_view(con: Connection, folder: Path, node: str, data: DataConfig) -> View:
    """Create the tables of a label or decide node: `events`, which has no fraud labels, and any `listed`."""
    node_folder = view_folder(folder, node)
    view = View.read(node_folder / VIEW)
    shards = f"SELECT {shared_columns(data)} FROM {scan(_shard_files(folder))} WHERE fault IS NULL"
    if view.aliases is None:
        differing = scan([node_folder / ROWS])
        rows = f"FROM ({shards}) ANTI JOIN {differing} USING (position) UNION ALL FROM {differing}"
        events = f"FROM ({rows}) JOIN {scan([node_folder / COLUMNS])} USING (position)"
    else:
        further = "".join(f", {column} AS {alias}" for alias, column in view.aliases.items())
        events = f"SELECT *{further} FROM ({shards})"
    con.execute(f"CREATE OR REPLACE TABLE events AS {events}")
    if view.examples:
        con.execute(f"CREATE OR REPLACE TABLE listed AS FROM {scan([node_folder / EXAMPLES])}")
    return view
