"""From sorted events to arrays: their fields, their labels, and the context of their groups."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from txnflow.training.features.context import GroupedEvents, Past, pairs
from txnflow.training.features.passes import BY_ENTITY, Pass, context_names, described
from txnflow.training.features.periods import NEVER, SECOND
from txnflow.training.features.prepared import UNKNOWN
from txnflow.training.features.tokenizer import LONGEST_GAP, MISSING, Tokenizer
from txnflow.training.features.windows import spans

BATCH_ROWS = 1 << 17
_ASKING_AT_ONCE = 1 << 15
_LABELS = {"label": "i1", "target": "i1", "reported": "i8", "entity_hash": "u4"}
_TIMELINE = {"row": "i8", "time": "i8", "amount": "f8", "cleared_at": "i8", "fraud_at": "i8", "wanted": "u8"}
Columns = dict[str, np.ndarray]


def encode(
    batches: Iterable[pa.RecordBatch], count: int, tokenizer: Tokenizer, context: list[Pass]
) -> tuple[Columns, Columns, np.ndarray, np.ndarray]:
    """From batches as `ordered_events` gives them: the columns of both files but the context; a timeline; attributes.

    A timeline has a record for each event. `wanted` says whether it gets context, or is only someone's past. `keys` has
    a hash of the entity and of each counterparty, or 0 for none.
    """
    attributes, keys = context[-1].attributes, 1 + max(column for each in context for column in each.key_columns)
    inputs = {name: np.zeros(count, kind) for name, kind in sequence_layout(tokenizer).items()}
    labels = {name: np.zeros(count, kind) for name, kind in _LABELS.items()}
    timeline = np.zeros(count, [*_TIMELINE.items(), ("keys", "u8", (keys,))])
    encoded, start = np.zeros((count, len(attributes.names) if attributes else 0), np.float32), 0
    for batch, new_entity in starts_of_groups(batches, BY_ENTITY):
        encode_fields(batch, new_entity, tokenizer, inputs, start)
        rows = slice(start, start := start + len(batch))
        for name in _LABELS:
            labels[name][rows] = (
                batch[name].fill_null(UNKNOWN).to_numpy() if name in ("label", "target") else batch[name]
            )
        for name in ("time", "cleared_at", "fraud_at", "wanted"):
            timeline[name][rows] = batch[name].to_numpy()
        with np.errstate(over="ignore"):
            unit = tokenizer.amount_unit
            timeline["amount"][rows] = batch["n0"].to_numpy(zero_copy_only=False) / unit if unit else np.nan
        timeline["keys"][rows] = np.stack([batch[f"key{index}"] for index in range(keys)], axis=1)
        if attributes:
            encoded[rows] = attributes.encode(batch)
    timeline["row"] = np.arange(count)
    return inputs, labels, timeline, encoded


def label_layout(context: list[Pass]) -> dict[str, np.dtype]:
    layout = {name: np.dtype(kind) for name, kind in _LABELS.items()}
    return layout | {"context": np.dtype(("f4", (len(context_names(context)),)))}


def grouped_context(each: Pass, events: np.ndarray, asking: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of `asking` that get the pass's columns, and those. Each timeline has whole groups, by row."""
    assert each.spec
    places, keys, group = _in_groups(asking, each.key_columns)
    theirs, their_group = places, group
    if each.as_entity:  # a counterparty's group is the entity with its key
        theirs, their_keys, _ = _in_groups(events, [0])
        their_group, group = their_keys.searchsorted(their_keys), their_keys.searchsorted(keys)
        group[np.append(their_keys, np.uint64(0))[group] != keys] = len(theirs)
    is_asked = asking["wanted"][places] > 0
    places, group = places[is_asked], group[is_asked]
    if each.as_entity:  # those without an entity are now one group, which has no past
        places, group = (own[np.lexsort((asking["time"][places], group))] for own in (places, group))
    line, times = pairs(their_group, events["time"][theirs]), asking["time"][places]

    def grouped(timeline: np.ndarray, chosen: np.ndarray, group: np.ndarray) -> GroupedEvents:
        own = timeline.take(chosen)
        columns = (np.ascontiguousarray(own[name]) for name in ("time", "amount", "cleared_at", "fraud_at"))
        return GroupedEvents(group, *columns, own["keys"].take(each.others, axis=1))  # type: ignore[call-arg]

    ordered = np.sort(places)
    values, start, size = np.empty((len(places), len(each.names)), np.float32), 0, _ASKING_AT_ONCE
    while start < len(places):
        part = slice(start, start := start + size)
        opens = np.flatnonzero(np.diff(group[part], prepend=-1))
        first, last = times[part][opens], times[part][np.append(opens[1:], 0) - 1]
        bounds = first - each.reach - each.late_reach, first - each.reach, last
        earliest, since, end = (line.searchsorted(pairs(group[part][opens], time)) for time in bounds)
        older = spans(earliest, since)
        past = np.sort(
            np.concatenate([older[events["fraud_at"][theirs[older]] < NEVER], spans(since, end)]), kind="stable"
        )
        seen = Past(
            each.spec, grouped(events, theirs[past], their_group[past]), grouped(asking, places[part], group[part])
        )
        values[ordered.searchsorted(places[part])] = described(each.parts, seen)
        size = max(_ASKING_AT_ONCE, len(past) // 4)  # else a very busy group would have its past gone over too often
    return asking["row"][ordered], values


def _in_groups(timeline: np.ndarray, columns: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The places that have all of those keys, by group, then time; with each one's first key, and its group."""
    keys = timeline["keys"][:, columns]
    places = np.flatnonzero(keys.all(axis=1))
    if 0 not in columns:
        places = places[np.argsort(timeline["time"][places])]
    places = places[np.argsort(keys[places, 0], kind="stable")]  # each entity's events come together, and in order
    keys = keys[places]
    return places, keys[:, 0], np.append(0, (keys[1:] != keys[:-1]).any(axis=1).cumsum())[: len(places)]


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
