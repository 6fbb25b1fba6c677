"""From the `events` table to the memory-mapped files that training and scoring read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from duckdb import DuckDBPyConnection

from txnflow.training.config.data import DataConfig, FeaturesConfig
from txnflow.training.encoding.grouping import BATCH_ROWS, Timeline, context_names, fill_context, starts_of_groups
from txnflow.training.encoding.labelling import cleared_at, fraud_at, hash_sql
from txnflow.training.features.columns import create_columns
from txnflow.training.features.context import ContextSpec
from txnflow.training.features.habits import fill_habits, habit_names
from txnflow.training.features.periods import NEVER, SECOND, microseconds
from txnflow.training.features.prepared import EVENTS, LABELS, SEQUENCES, UNKNOWN, Sequences
from txnflow.training.features.tokenizer import LONGEST_GAP, MISSING, Tokenizer


@dataclass(frozen=True)
class Selection:
    """Which events to encode and what may be known of their labels. The defaults are those of scoring."""

    end: int = NEVER
    """Events from this time on are left out."""
    as_of: int = NEVER
    """Verdicts from this time on are not known."""
    labels: str = "label, NULL::TINYINT AS target"
    """A select list of `label` and `target`."""
    in_context: str = "true"
    """A condition on the events whose labels enter context."""
    wanted: str = "true"
    """A condition on the events that get context."""


def context_spec(data: DataConfig, features: FeaturesConfig) -> ContextSpec:
    return ContextSpec(features.context_windows, microseconds(data.label_delay), data.amount is not None)


def encode_events(
    con: DuckDBPyConnection,
    data: DataConfig,
    features: FeaturesConfig,
    tokenizer: Tokenizer,
    folder: Path,
    selection: Selection,
    on_progress: Callable[[float], None] = lambda share: None,
) -> list[str]:
    """Write sequences.arrow, labels.arrow and events.parquet; return the names of the context features.

    `events` may be a table or a view, and must have at least one event before `selection.end`.
    """
    spec = context_spec(data, features)
    habits = habit_names([field.name for field in tokenizer.fields])
    names = [*context_names(spec, data.counterparties), *habits]
    count = con.execute("SELECT count(*) FROM events WHERE time < ?", [selection.end]).fetchall()[0][0]

    def create(name: str, **layout: str | tuple[str, tuple[int]]) -> dict[str, np.ndarray]:
        return create_columns(folder / name, count, {column: np.dtype(kind) for column, kind in layout.items()})

    tokens, values = ("i4", (len(tokenizer.fields),)), ("f4", (len(tokenizer.numbers),))
    columns = create(SEQUENCES, entity="i4", time="i8", tokens=tokens, values=values)
    columns |= create(LABELS, label="i1", target="i1", reported="i8", entity_hash="u4", context=("f4", (len(names),)))
    columns |= create(".timeline.arrow", amount="f8", cleared_at="i8", fraud_at="i8", wanted="u1")
    (folder / ".timeline.arrow").unlink()  # the map outlives the name, and a kill leaves nothing behind

    passes = 2 + 2 * len(data.counterparties)
    batches = _sorted_events(con, data, tokenizer, spec.label_delay, selection)
    kept = ["id", "position", "entity", "time", *_source_columns(data)]
    with pq.ParquetWriter(folder / EVENTS, pa.schema([batches.schema.field(name) for name in kept])) as writer:
        start = 0
        for batch, new_entity in starts_of_groups(batches, ["entity"]):
            writer.write_batch(batch.select(kept))
            _encode_batch(batch, new_entity, tokenizer, columns, start)
            start += len(batch)
            on_progress(start / count / passes)

    timeline = Timeline(**{name: columns[name] for name in Timeline.__dataclass_fields__})
    parties, context = len(data.counterparties), columns["context"]
    fill_context(con, spec, timeline, folder / EVENTS, parties, context, lambda done: on_progress((1 + done) / passes))
    sequences = Sequences(**{name: columns[name] for name in Sequences.__dataclass_fields__})
    fill_habits(sequences, context[:, -len(habits) :])
    return names


def _source_columns(data: DataConfig) -> Iterator[str]:
    for prefix, names in (("n", data.numbers), ("c", data.categorical), ("p", data.counterparties)):
        yield from (f"{prefix}{index}" for index in range(len(names)))


def _sorted_events(
    con: DuckDBPyConnection, data: DataConfig, tokenizer: Tokenizer, delay: int, selection: Selection
) -> pa.RecordBatchReader:
    def known(verdict: str, counts: str = selection.in_context) -> str:
        return f"CASE WHEN {counts} AND {verdict} < {selection.as_of} THEN {verdict} ELSE {NEVER} END"

    hashes = [f"{hash_sql(f'c{index}')} AS hash{index}" for index in range(len(tokenizer.categories))]
    # Ordering ids by length first puts whole numbers in numeric order, whatever the other ids look like.
    query = f"""
        SELECT {", ".join(["id", "position", "entity", "time", *_source_columns(data), *hashes])},
            {hash_sql("entity")} AS entity_hash,
            {known(cleared_at(delay))} AS cleared_at,
            {known(fraud_at(delay))} AS fraud_at,
            {known(fraud_at(delay), "true")} AS reported,
            ({selection.wanted})::UTINYINT AS wanted,
            {selection.labels}
        FROM events WHERE time < {selection.end}
        ORDER BY entity, time, length(id), id"""
    return con.sql(query).to_arrow_reader(BATCH_ROWS)


def _encode_batch(
    batch: pa.RecordBatch,
    new_entity: np.ndarray,
    tokenizer: Tokenizer,
    columns: dict[str, np.ndarray],
    start: int,
) -> None:
    rows = slice(start, start + len(batch))
    time = batch["time"].to_numpy()
    for name in ("time", "entity_hash", "cleared_at", "fraud_at", "reported", "wanted"):
        columns[name][rows] = batch[name].to_numpy()
    for name in ("label", "target"):
        columns[name][rows] = batch[name].fill_null(UNKNOWN).to_numpy()
    columns["entity"][rows] = (columns["entity"][start - 1] if start else -1) + np.cumsum(new_entity)

    gap = np.diff(time, prepend=columns["time"][max(start - 1, 0)])
    numbers = [batch[f"n{index}"].to_numpy(zero_copy_only=False) for index in range(len(tokenizer.numbers) - 1)]
    numbers.append(np.where(new_entity | (gap > LONGEST_GAP), np.nan, gap / SECOND))
    with np.errstate(over="ignore"):
        columns["amount"][rows] = numbers[0] / tokenizer.amount_unit if tokenizer.amount_unit else np.nan

    tokens = [field.tokens(column) for field, column in zip(tokenizer.numbers, numbers, strict=True)]
    for index, category in enumerate(tokenizer.categories):
        text = batch[f"c{index}"]
        frequent = pc.index_in(text, pa.array(category.values, text.type)).fill_null(-1).to_numpy()
        bucket = batch[f"hash{index}"].fill_null(0).to_numpy() % category.buckets
        token = 1 + np.where(frequent >= 0, frequent, len(category.values) + bucket)
        tokens.append(np.where(text.is_null().to_numpy(zero_copy_only=False), MISSING, token))
    tokens += [field.tokens(time) for field in tokenizer.calendar]
    columns["tokens"][rows] = np.stack(tokens, axis=1)
    values = [field.values(column) for field, column in zip(tokenizer.numbers, numbers, strict=True)]
    columns["values"][rows] = np.stack(values, axis=1)
