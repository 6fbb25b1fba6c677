"""From sorted events to arrays, in bounded memory: one pass encodes them, and each further pass adds context."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from txnflow.training.config import Config
from txnflow.training.features.attributes import Attributes
from txnflow.training.features.context import (
    HABIT_EVENTS,
    HABIT_SPAN,
    LATEST_REPORT,
    ContextSpec,
    Features,
    GroupedEvents,
    acquaintance,
    habit_names,
    habits,
    standing,
)
from txnflow.training.features.periods import HOUR, SECOND, microseconds
from txnflow.training.features.prepared import LABELS, SEQUENCES, UNKNOWN, Examples, Sequences
from txnflow.training.features.tokenizer import LONGEST_GAP, MISSING, Tokenizer
from txnflow.training.features.windows import FORTNIGHT

BATCH_ROWS = 1 << 17
TIMELINE = ".timeline.arrow"
BY_ENTITY = ("entity",)
_REGION_BYTES = 128 << 20
_MOST_REGIONS = 200
"""Each has an open file, and macOS allows a process 256."""

Allocate = Callable[[str, dict[str, np.dtype]], dict[str, np.ndarray]]
"""From a file's name and its columns' types to a row of zeros for each event, mapped or in memory."""
Ordered = Iterable[tuple[np.ndarray, np.ndarray]]
"""Batches of rows, sorted by group, time and row, each with whether a row starts a new group."""


@dataclass(frozen=True)
class Timeline:
    """What context is computed from, by row."""

    sequences: Sequences
    amount: np.ndarray
    cleared_at: np.ndarray
    fraud_at: np.ndarray
    wanted: np.ndarray
    """Whether the row gets context. The others are only someone's past."""
    attributes: np.ndarray | None = None


@dataclass(frozen=True)
class Pass:
    """Some columns of context, computed within each group of events."""

    by: tuple[str, ...]
    """The columns that make a group: `entity`, and `p0`, `p1`, ... for the counterparties."""
    names: list[str]
    compute: Callable[[Timeline, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    """From the timeline, rows in order, their groups and the places among them that ask, to [asking, names]."""
    reach: int
    """No event further back than this changes a value."""
    late_reach: int = 0
    """How much further back a fraud can, by being reported late."""
    depth: int | None = None
    """For a pass by entity that looks at no more than this many earlier events."""
    attributes: Attributes | None = None
    """For the pass that only hands these on."""


def passes(config: Config, tokenizer: Tokenizer, attributes: Attributes | None = None) -> list[Pass]:
    """In the order of the context's columns, which released models depend on."""
    data = config.data
    spec = ContextSpec(config.features.context_windows, microseconds(data.label_delay), data.amount is not None)

    def grouped(by: tuple[str, ...], whose: str, features: Callable[..., Features], *reach: int) -> Pass:
        def compute(timeline: Timeline, rows: np.ndarray, group: np.ndarray, asking: np.ndarray) -> np.ndarray:
            columns = timeline.sequences.time, timeline.amount, timeline.cleared_at, timeline.fraud_at
            found = features(spec, GroupedEvents(group, *(column[rows] for column in columns)), asking)
            return np.stack([values.astype(np.float32) for _, values in found], axis=1)

        none = np.zeros(0, np.int64)
        named = features(spec, GroupedEvents(none, none, np.zeros(0), none, none), none)
        return Pass(by, [f"{whose}: {name}" for name, _ in named], compute, *reach)

    # Any verdict but a late report of fraud comes after exactly the label delay.
    with_labels = max(spec.longest, HOUR) + spec.label_delay, LATEST_REPORT
    found = [grouped(BY_ENTITY, "entity", standing, *with_labels)]
    for index, name in enumerate(data.counterparties):
        found.append(grouped((f"p{index}",), name, standing, *with_labels))
        found.append(grouped((f"p{index}", "entity"), f"entity with {name}", acquaintance, spec.longest))

    def own_habits(timeline: Timeline, rows: np.ndarray, group: np.ndarray, asking: np.ndarray) -> np.ndarray:
        return np.concatenate(list(habits(timeline.sequences, rows[asking])))

    names = habit_names([field.name for field in tokenizer.fields])
    # The earliest of those events has a gap, which is measured to one more.
    found.append(Pass(BY_ENTITY, names, own_habits, HABIT_SPAN + LONGEST_GAP, depth=HABIT_EVENTS + 1))

    def own_attributes(timeline: Timeline, rows: np.ndarray, group: np.ndarray, asking: np.ndarray) -> np.ndarray:
        assert timeline.attributes is not None
        return timeline.attributes[rows[asking]]

    if attributes and attributes.names:
        found.append(Pass(BY_ENTITY, attributes.names, own_attributes, 0, depth=0, attributes=attributes))
    return found


def context_names(context: list[Pass]) -> list[str]:
    return [name for each in context for name in each.names]


def history_needed(config: Config, context: list[Pass]) -> int:
    """No event further back than this before another changes its score."""
    windows = FORTNIGHT + microseconds(config.model.lookback) + LONGEST_GAP
    return max(windows, *(each.reach + each.late_reach for each in context))


def encode(
    batches: Iterable[pa.RecordBatch], tokenizer: Tokenizer, context: list[Pass], allocate: Allocate
) -> tuple[Timeline, Examples]:
    """From batches as `ordered_events` gives them. The examples' context is left for `fill_context`."""

    def create(name: str, **layout: str | tuple[str, tuple[int]]) -> dict[str, np.ndarray]:
        return allocate(name, {column: np.dtype(kind) for column, kind in layout.items()})

    attributes, width = context[-1].attributes, len(context_names(context))
    own = {"attributes": ("f4", (len(attributes.names),))} if attributes else {}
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
        if attributes:
            working["attributes"][rows] = attributes.encode(batch)
    sequences = Sequences(**inputs)
    return Timeline(sequences, **working), Examples.of_events(sequences, labels)


def fill_context(
    context: list[Pass],
    timeline: Timeline,
    target: np.ndarray,
    order: Callable[[tuple[str, ...]], Ordered],
    scratch: Path,
    on_progress: Callable[[float], None],
) -> None:
    """`order` sorts the rows by any other `by` than the entity. Progress counts passes over the events."""

    def computed(number: int, each: Pass, ordered: Ordered) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        done = 0
        for rows, group, first in _with_their_past(ordered, timeline.sequences.time, each.reach + each.late_reach):
            if len(asking := first + np.flatnonzero(timeline.wanted[rows[first:]])):
                yield rows[asking], each.compute(timeline, rows, group, asking)
            done += len(rows) - first
            on_progress(number + done / len(target))

    start = 0
    for number, each in enumerate(context):
        columns = target[:, start : (start := start + len(each.names))]
        if each.by == BY_ENTITY:  # the order of the rows themselves
            for rows, values in computed(number, each, _by_entity(timeline.sequences.entity)):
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
    numbers.append(np.where(new_entity | (gap > LONGEST_GAP), np.nan, gap / SECOND))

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
