"""From sorted events to arrays, in bounded memory: one pass encodes them, and each further pass adds context."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from txnflow.training.features.passes import BY_ENTITY, Encoded, Pass, context_names
from txnflow.training.features.periods import SECOND
from txnflow.training.features.prepared import LABELS, SEQUENCES, UNKNOWN, Examples, Sequences
from txnflow.training.features.tokenizer import LONGEST_GAP, MISSING, Tokenizer

BATCH_ROWS = 1 << 17
TIMELINE = ".timeline.arrow"
_REGION_BYTES = 128 << 20
_MOST_REGIONS = 200
"""Each has an open file, and macOS allows a process 256."""

Allocate = Callable[[str, dict[str, np.dtype]], dict[str, np.ndarray]]
"""From a file's name and its columns' types to a row of zeros for each event, mapped or in memory."""
Ordered = Iterable[tuple[np.ndarray, np.ndarray]]
"""Batches of rows, sorted by group, time and row, each with whether a row starts a new group."""


def encode(
    batches: Iterable[pa.RecordBatch], tokenizer: Tokenizer, context: list[Pass], allocate: Allocate
) -> tuple[Encoded, Examples]:
    """From batches as `ordered_events` gives them. The examples' context is left for `fill_context`."""

    def create(name: str, **layout: str | tuple[str, tuple[int]]) -> dict[str, np.ndarray]:
        return allocate(name, {column: np.dtype(kind) for column, kind in layout.items()})

    attributes, width = context[-1].attributes, len(context_names(context))
    parties = len({each.by[0] for each in context} - {"entity"})
    own = {"keys": ("u8", (1 + parties,))} | ({"attributes": ("f4", (len(attributes.names),))} if attributes else {})
    inputs = allocate(SEQUENCES, sequence_layout(tokenizer))
    labels = create(LABELS, label="i1", target="i1", reported="i8", entity_hash="u4", context=("f4", (width,)))
    working = create(TIMELINE, amount="f8", cleared_at="i8", fraud_at="i8", wanted="u1", **own)
    start = 0
    for batch, new_entity in starts_of_groups(batches, BY_ENTITY):
        encode_fields(batch, new_entity, tokenizer, inputs, start)
        rows = slice(start, start := start + len(batch))
        for name in ("entity_hash", "cleared_at", "fraud_at", "reported", "wanted"):
            (labels | working)[name][rows] = batch[name].to_numpy()
        for name in ("label", "target"):
            labels[name][rows] = batch[name].fill_null(UNKNOWN).to_numpy()
        with np.errstate(over="ignore"):
            unit = tokenizer.amount_unit
            working["amount"][rows] = batch["n0"].to_numpy(zero_copy_only=False) / unit if unit else np.nan
        working["keys"][rows] = np.stack([batch[f"key{index}"] for index in range(1 + parties)], axis=1)
        if attributes:
            working["attributes"][rows] = attributes.encode(batch)
    sequences = Sequences(**inputs)
    return Encoded(sequences, **working), Examples.of_events(sequences, labels)


def fill_context(
    context: list[Pass],
    encoded: Encoded,
    target: np.ndarray,
    order: Callable[[tuple[str, ...]], Ordered],
    scratch: Path,
    on_progress: Callable[[float], None],
) -> None:
    """`order` sorts the rows by any other `by` than the entity. Progress counts passes over the events."""

    def computed(number: int, each: Pass, ordered: Ordered) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        done = 0
        for rows, group, first in _with_their_past(ordered, encoded.sequences.time, each.reach + each.late_reach):
            if len(asking := first + np.flatnonzero(encoded.wanted[rows[first:]])):
                yield rows[asking], each.compute(encoded, rows, group, asking)
            done += len(rows) - first
            on_progress(number + done / len(target))

    start = 0
    for number, each in enumerate(context):
        columns = target[:, start : (start := start + len(each.names))]
        if each.by == BY_ENTITY:  # the order of the rows themselves
            for rows, values in computed(number, each, _by_entity(encoded.sequences.entity)):
                columns[rows] = values
        else:
            _scatter(columns, computed(number, each, order(each.by)), scratch)


def starts_of_groups(
    batches: Iterable[pa.RecordBatch], keys: Sequence[str]
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Each batch, with whether a row's keys differ from those of the row before it."""
    last = None
    for batch in batches:
        starts = np.zeros(len(batch), bool)
        starts[0] = [batch[key][0] for key in keys] != last
        for key in keys:
            starts[1:] |= pc.not_equal(batch[key][1:], batch[key][:-1]).to_numpy(zero_copy_only=False)
        last = [batch[key][-1] for key in keys]
        yield batch, starts


def sequence_layout(tokenizer: Tokenizer) -> dict[str, np.dtype]:
    tokens, values = np.dtype(("i4", (len(tokenizer.fields),))), np.dtype(("f4", (len(tokenizer.numbers),)))
    return {"entity": np.dtype("i4"), "time": np.dtype("i8"), "tokens": tokens, "values": values}


def encode_fields(
    batch: pa.RecordBatch,
    new_entity: np.ndarray,
    tokenizer: Tokenizer,
    columns: dict[str, np.ndarray],
    start: int,
) -> None:
    """Fill in the columns of `Sequences`, from row `start` on."""
    rows = slice(start, start + len(batch))
    columns["time"][rows] = time = batch["time"].to_numpy()
    columns["entity"][rows] = (columns["entity"][start - 1] if start else -1) + np.cumsum(new_entity)

    gap = np.diff(time, prepend=columns["time"][max(start - 1, 0)])
    numbers = [batch[f"n{index}"].to_numpy(zero_copy_only=False) for index in range(len(tokenizer.numbers) - 1)]
    numbers.append(gaps(gap, new_entity))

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


def gaps(since_the_last: np.ndarray, new_entity: np.ndarray) -> np.ndarray:
    return np.where(new_entity | (since_the_last > LONGEST_GAP), np.nan, since_the_last / SECOND)


def _by_entity(entity: np.ndarray) -> Ordered:
    for start in range(0, len(entity), BATCH_ROWS):
        rows = np.arange(start, min(start + BATCH_ROWS, len(entity)))
        yield rows, (rows == 0) | (entity[rows] != entity[rows - 1])


def _with_their_past(ordered: Ordered, time: np.ndarray, reach: int) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Rows, their groups, and how many of them are only the recent past of the group that the last batch cut."""
    rows, starts, first = np.zeros(0, np.int64), np.zeros(0, bool), 0
    for new_rows, new_starts in ordered:
        rows, starts = np.concatenate([rows, new_rows]), np.concatenate([starts, new_starts])
        if len(rows) < 1.5 * first:  # else a very busy group would have its past gone over again and again
            continue
        group = np.cumsum(starts)
        yield rows, group, first
        rows = rows[group == group[-1]]
        rows = rows[time[rows] >= time[rows[-1]] - reach]
        starts, first = np.zeros(len(rows), bool), len(rows)
    if len(rows) > first:
        yield rows, np.cumsum(starts), first


def _scatter(target: np.ndarray, batches: Iterable[tuple[np.ndarray, np.ndarray]], scratch: Path) -> None:
    """`target[rows] = values` for each batch, and NaN in the rows that no batch has.

    Scattered over a large map, every batch would dirty every page, and the kernel would write the whole file out
    again and again. So rows are first dealt into a file per region, and then each region is written once.
    """
    size = max(_REGION_BYTES // target.strides[0], -(-len(target) // _MOST_REGIONS))
    record = np.dtype([("row", np.int64), ("values", target.dtype, target.shape[1:])])
    with ExitStack() as stack:
        starts = range(0, len(target), size)
        files = [stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in starts]
        for rows, values in batches:
            order = np.argsort(rows)
            records = np.empty(len(rows), record)
            records["row"], records["values"] = rows[order], values[order]
            for file, own in zip(files, np.split(records, np.searchsorted(records["row"], starts[1:])), strict=True):
                file.write(own.tobytes())
        for start, file in zip(starts, files, strict=True):
            file.seek(0)
            records = np.frombuffer(file.read(), record)
            file.close()
            target[start : start + size] = np.nan
            target[records["row"]] = records["values"]
