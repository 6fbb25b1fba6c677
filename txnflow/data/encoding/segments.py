"""Events in segments of whole days, each sorted and tokenised on its own.

A segment is named by its events, so it is reused whatever files they came in, and however many days have followed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from txnflow.config.data import DataConfig
from txnflow.data.database import Connection, literal
from txnflow.data.distributed_query import DistributedQuery
from txnflow.data.encoding.label_times import DAY_OF_TIME, hash_sql
from txnflow.data.shards import Shard, Shards
from txnflow.data.sources.spool import row_groups
from txnflow.features.column_files import create_columns, write_rows
from txnflow.features.periods import NEVER
from txnflow.features.prepared import EVENTS, UNKNOWN, Sequences
from txnflow.features.tokenizer import Tokenizer

FIELDS = "fields.arrow"
_ENTITIES = "entities.arrow"
BATCH_ROWS = 1 << 17
_FEWEST_ROWS = 500_000
_LEAST_SHARE = 1 / 64
"""A segment ends with the day on which it has both: so many events, and that share of all before it."""
_FEW_SEGMENTS = 4
_FILES_OPEN_AT_ONCE = 4
_UNHASHED_VALUES = 256


@dataclass(frozen=True)
class EventSelection:
    """Which events to encode and what may be known of their labels. The defaults are those of scoring."""

    end: int = NEVER
    """Events from this time on are left out."""
    as_of: int = NEVER
    """Labels from this time on are not known."""
    labels: str = "label, NULL::TINYINT AS target"
    """A select list of `label` and `target`."""
    labelled: str = "true"
    """A condition on the events whose labels enter features."""
    wanted: str = "true"
    """A condition on the events that get features."""
    extra_columns: tuple[str, ...] = ("position",)
    """In events.parquet. Prepare keeps nothing that depends on the order of the source's rows."""


@dataclass(frozen=True)
class Segment:
    """Its folder has events.parquet and fields.arrow, by entity, time, then id; and its entities."""

    folder: Path
    start: int
    """How many events the earlier ones have."""
    rows: int
    first: int
    last: int
    """The times of its first and last events."""

    def entities(self) -> tuple[pa.Array, np.ndarray]:
        """Their names, in order; and the row at which each begins, and at last the number of rows."""
        with pa.memory_map(str(self.folder / _ENTITIES)) as file:
            batch = pa.ipc.open_file(file).get_batch(0)
        return batch["name"][:-1], batch["start"].to_numpy()


def category_hashes(tokenizer: Tokenizer) -> list[str]:
    """A select list for `CategoryField.encode`. MD5 is slow, and the commonest values need none."""
    hashes = []
    for index, field in enumerate(tokenizer.categories):
        common = [literal(value) for value in field.values[:_UNHASHED_VALUES] if "\0" not in value]
        may_be_rare = f"c{index} NOT IN ({', '.join(common)})" if common else "true"
        hashes.append(f"CASE WHEN {may_be_rare} THEN {hash_sql(f'c{index}')} END AS hash{index}")
    return hashes


def sort_into_segments(
    events: Shards, data: DataConfig, tokenizer: Tokenizer, selection: EventSelection, as_one: bool = False
) -> list[Segment]:
    """There must be an event before `selection.end`. The labels in a segment are those of the events' own column."""
    runner = events.runner
    assert isinstance(runner, DistributedQuery)
    events = events.unlabelled()
    kept = ["id", *selection.extra_columns, "entity", "time", *data.field_columns]
    segments, contents = _plan_segments(events.between(end=selection.end), kept, as_one)
    _order_by_time(events, segments)
    # These hashes are only compared with each other.
    aliases = ["entity", *(f"p{index}" for index in range(len(data.counterparties)))]
    keys = [f"CASE WHEN {key} IS NULL THEN 0 ELSE hash({key}) END::UBIGINT AS key{i}" for i, key in enumerate(aliases)]
    wanted = f"({selection.wanted}) AS wanted"
    columns = ", ".join([*kept, *category_hashes(tokenizer), *keys, "label, known_at", wanted])

    tokenizer_digest = tokenizer.fingerprint().digest
    tasks = []
    for segment, content in zip(segments, contents, strict=True):
        shards = events.between(segment.first, segment.last + 1).shards
        queries = [f"SELECT {columns} FROM ({shard.query})" for shard in shards]
        key = runner.key(content, segment.rows, columns, tokenizer_digest)
        tasks.append((key, partial(_sort, queries, segment.rows, kept, len(keys), tokenizer)))
    return [replace(segment, folder=folder) for segment, folder in zip(segments, runner.entries(tasks), strict=True)]


def _plan_segments(events: Shards, columns: list[str], as_one: bool) -> tuple[list[Segment], list[int]]:
    """The segments, as yet without their folders; and for each a sum of its events' hashes."""
    daily = events.map(
        f"""SELECT {DAY_OF_TIME} AS day, count(*) AS n, min(time) AS first, max(time) AS last,
            sum(hash(hash({", ".join(columns)}, label, known_at)))::DECIMAL(38, 0) AS content
        FROM events GROUP BY day"""
    )
    days = events.con.sql(f"SELECT sum(n), min(first), max(last), sum(content) FROM {daily} GROUP BY day ORDER BY day")
    segments: list[Segment] = []
    contents: list[int] = []
    for rows, first, last, content in days.fetchall():
        if segments and (as_one or segments[-1].rows < max(_FEWEST_ROWS, _LEAST_SHARE * segments[-1].start)):
            segments[-1] = replace(segments[-1], rows=segments[-1].rows + rows, last=last)
            contents[-1] += int(content)
        else:
            segments.append(Segment(Path(), sum(segment.rows for segment in segments), rows, first, last))
            contents.append(int(content))
    return segments, contents


def _order_by_time(events: Shards, segments: list[Segment]) -> None:
    """A shard that many segments read is rewritten in time order, so that each can skip the others' rows."""

    def is_wide(shard: Shard) -> bool:
        return sum(segment.first <= shard.last and shard.first <= segment.last for segment in segments) > _FEW_SEGMENTS

    ordered = replace(events, shards=[*filter(is_wide, events.shards)]).persist("FROM events ORDER BY time")
    events.shards = [shard for shard in events.shards if not is_wide(shard)] + ordered.shards


def _sort(
    queries: list[str], rows: int, kept: list[str], keys: int, tokenizer: Tokenizer, con: Connection, folder: Path
) -> None:
    layout = Sequences.layout(tokenizer)
    layout |= {"amount": "f8", "keys": ("u8", (keys,)), "label": "i1", "known_at": "i8", "wanted": "u1"}
    del layout["entity"]
    create_columns(folder / FIELDS, rows, layout, sparse=True)
    reader = _in_order(con, queries)
    names: list[pa.Array] = []
    starts = []

    def encode_batches() -> Iterator[pa.RecordBatch]:
        start = 0
        previous_entity = None
        for batch in reader:
            write_rows(folder / FIELDS, start, _fields(batch, keys, tokenizer))
            entity = batch["entity"]
            changes = pc.not_equal(entity[1:], entity[:-1]).to_numpy(zero_copy_only=False)
            is_first = np.append(entity[0].as_py() != previous_entity, changes)
            names.append(entity.filter(is_first).cast(pa.large_string()))
            starts.append(start + np.flatnonzero(is_first))
            previous_entity = entity[-1].as_py()
            start += len(batch)
            yield batch.select(kept)

    schema = pa.schema([reader.schema.field(name) for name in kept])
    repeating = [name for name in kept if name not in ("id", "position", "time")]
    with pq.ParquetWriter(folder / EVENTS, schema, use_dictionary=repeating) as writer:
        for group in filter(len, row_groups(encode_batches(), schema, BATCH_ROWS)):
            writer.write_table(group)
    name = pa.concat_arrays([*names, pa.nulls(1, pa.large_string())])
    entities = pa.record_batch({"name": name, "start": np.concatenate([*starts, [rows]])})
    with pa.ipc.new_file(str(folder / _ENTITIES), entities.schema) as file:
        file.write_batch(entities)


def _in_order(con: Connection, queries: list[str]) -> pa.RecordBatchReader:
    if len(queries) > _FILES_OPEN_AT_ONCE:
        con.execute(f"CREATE OR REPLACE TEMPORARY TABLE unsorted AS {queries[0]}")
        for query in queries[1:]:
            con.execute(f"INSERT INTO unsorted {query}")
        queries = ["FROM unsorted"]
    # Ordering ids by length first puts whole numbers in numeric order, whatever the other ids look like.
    ordered = f"FROM ({' UNION ALL '.join(queries)}) ORDER BY entity, time, length(id), id"
    return con.sql(ordered).to_arrow_reader(BATCH_ROWS)


def _fields(batch: pa.RecordBatch, keys: int, tokenizer: Tokenizer) -> dict[str, np.ndarray]:
    with np.errstate(over="ignore"):
        unit = tokenizer.amount_unit
        amount = batch["n0"].to_numpy(zero_copy_only=False) / unit if unit else np.full(len(batch), np.nan)
    return {
        "time": batch["time"].to_numpy(),
        **tokenizer.encode(batch),
        "amount": amount,
        "keys": np.stack([batch[f"key{index}"] for index in range(keys)], axis=1),
        "label": batch["label"].fill_null(UNKNOWN).to_numpy(),
        "known_at": batch["known_at"].fill_null(NEVER).to_numpy(),
        "wanted": batch["wanted"].to_numpy(zero_copy_only=False),
    }
