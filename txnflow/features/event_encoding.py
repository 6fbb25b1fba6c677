"""From sorted events to arrays: their fields, their labels, and the context of their groups."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from txnflow.features.event_aggregates import LATEST_REPORT, GroupedEvents, GroupHistory, pairs
from txnflow.features.feature_groups import FeatureGroup, compute_parts
from txnflow.features.periods import DAY, NEVER
from txnflow.features.tokenizer import Tokenizer
from txnflow.features.windows import concatenated_ranges

BATCH_ROWS = 1 << 17
_ASKING_AT_ONCE = 1 << 15
_TIMELINE = {"row": "i8", "time": "i8", "amount": "f8", "cleared_at": "i8", "fraud_at": "i8", "wanted": "u8"}
Columns = dict[str, np.ndarray]


def timeline_of(columns: Columns, chosen: np.ndarray) -> np.ndarray:
    """A record for each chosen event.

    `wanted` says whether it gets context, or is only someone's past. `keys` has a hash of the entity and of each
    counterparty, or 0 for none.
    """
    timeline = np.empty(len(chosen), [*_TIMELINE.items(), ("keys", "u8", columns["keys"].shape[1:])])
    for name in (*_TIMELINE, "keys"):
        timeline[name] = columns[name].take(chosen, axis=0)
    return timeline


def grouped_context(
    feature_group: FeatureGroup, events: np.ndarray, asking: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some at a time: places in `asking`, and their columns of the feature group.

    Each timeline has whole groups. An entity's events are in order, and for features of pairs they come together.
    """
    assert feature_group.spec
    places, keys, group = _in_groups(asking, feature_group.key_columns)
    past_places = places
    past_group = group
    if feature_group.as_entity:  # a counterparty's group is the entity with its key
        past_places, entity_keys, _ = _in_groups(events, [0])
        past_group = entity_keys.searchsorted(entity_keys)
        group = entity_keys.searchsorted(keys)
        group[np.append(entity_keys, np.uint64(0))[group] != keys] = len(past_places)
    is_asked = asking["wanted"][places] > 0
    places = places[is_asked]
    group = group[is_asked]
    if feature_group.as_entity:  # those without an entity are now one group, which has no past
        places, group = (column[np.lexsort((asking["time"][places], group))] for column in (places, group))
    line = pairs(past_group, events["time"][past_places])
    times = asking["time"][places]

    def grouped(timeline: np.ndarray, chosen: np.ndarray, group: np.ndarray) -> GroupedEvents:
        records = timeline.take(chosen)
        columns = (np.ascontiguousarray(records[name]) for name in ("time", "amount", "cleared_at", "fraud_at"))
        return GroupedEvents(group, *columns, records["keys"].take(feature_group.others, axis=1))  # type: ignore[call-arg]

    start = 0
    size = _ASKING_AT_ONCE
    while start < len(places):
        part = slice(start, start + size)
        start = part.stop
        opens = np.flatnonzero(np.diff(group[part], prepend=-1))
        first = times[part][opens]
        last = times[part][np.append(opens[1:], 0) - 1]
        bounds = first - feature_group.reach - feature_group.late_reach, first - feature_group.reach, last
        earliest, since, end = (line.searchsorted(pairs(group[part][opens], time)) for time in bounds)
        older = concatenated_ranges(earliest, since)
        past = np.sort(
            np.concatenate([older[events["fraud_at"][past_places[older]] < NEVER], concatenated_ranges(since, end)]),
            kind="stable",
        )
        lowest = group[part][0]
        stride = _stride(feature_group, first, last, group[part][-1] - group[part][0])
        past_events = grouped(events, past_places[past], past_group[past] - lowest)
        seen = GroupHistory(
            feature_group.spec, past_events, grouped(asking, places[part], group[part] - lowest), stride
        )
        yield places[part], compute_parts(feature_group.parts, seen)[:, feature_group.columns]
        size = max(_ASKING_AT_ONCE, len(past) // 4)  # else a very busy group would have its past gone over too often


def _stride(feature_group: FeatureGroup, first: np.ndarray, last: np.ndarray, groups: int) -> int:
    """For `pairs`: beyond all times that are looked up for events between those, or 0 if that would overflow."""
    stride = int(last.max() - first.min()) + 2 * (feature_group.reach + feature_group.late_reach + LATEST_REPORT + DAY)
    return stride if (int(groups) + 1) * stride < NEVER else 0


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
    tokens = np.dtype(("i4", (len(tokenizer.fields),)))
    values = np.dtype(("f4", (len(tokenizer.numbers),)))
    return {"entity": np.dtype("i4"), "time": np.dtype("i8"), "tokens": tokens, "values": values}


def encode_fields(
    batch: pa.RecordBatch, new_entity: np.ndarray, tokenizer: Tokenizer, columns: Columns, start: int
) -> None:
    """Fill in the columns of `Sequences` but `entity`, from row `start` on."""
    fields = own_fields(batch, tokenizer)
    elapsed = np.diff(fields["time"], prepend=columns["time"][max(start - 1, 0)])
    tokenizer.encode_gaps(fields["tokens"], fields["values"], elapsed, new_entity)
    for name, values in fields.items():
        columns[name][start : start + len(batch)] = values


def own_fields(batch: pa.RecordBatch, tokenizer: Tokenizer) -> Columns:
    """`time`, `tokens` and `values`, as far as no other event has a part in them: the gap is left missing."""
    tokens, values = tokenizer.encode(batch)
    return {"time": batch["time"].to_numpy(), "tokens": tokens, "values": values}
