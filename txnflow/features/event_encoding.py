"""Computing a feature group for a whole partition of events, in chunks of bounded size."""

from collections.abc import Iterator

import numpy as np

from txnflow.features.event_aggregates import LATEST_REPORT, GroupedEvents, GroupHistory, sort_keys, stable_order
from txnflow.features.feature_groups import FeatureGroup, compute_parts
from txnflow.features.periods import DAY, NEVER
from txnflow.features.windows import concatenated_ranges

_QUERIES_AT_ONCE = 30_000
"""With a power of two, turning a chunk's columns into rows is five times as slow: they collide in the cache."""
_RECORD = {"row": "i8", "time": "i8", "amount": "f8", "cleared_at": "i8", "fraud_at": "i8", "wanted": "u8"}
Columns = dict[str, np.ndarray]


def event_records(columns: Columns, rows: np.ndarray) -> np.ndarray:
    """A structured array with a record for each of the rows.

    `wanted` says whether an event gets features, or is only history. `keys` has a hash of the entity and of each
    counterparty, or 0 for none.
    """
    records = np.empty(len(rows), [*_RECORD.items(), ("keys", "u8", columns["keys"].shape[1:])])
    for name in (*_RECORD, "keys"):
        records[name] = columns[name].take(rows, axis=0)
    return records


def compute_group(
    feature_group: FeatureGroup, events: np.ndarray, queries: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """In chunks: rows of `queries`, and their features, which aggregate `events`.

    Both are records of whole groups. An entity's events are in order, and for features of pairs they come together.
    """
    assert feature_group.settings
    rows, keys, group = _sort_by_group(queries, feature_group.key_columns)
    event_rows = rows
    event_group = group
    if feature_group.as_entity:  # a counterparty's group is the entity with its key
        event_rows, entity_keys, _ = _sort_by_group(events, [0])
        event_group = entity_keys.searchsorted(entity_keys)
        group = entity_keys.searchsorted(keys)
        group[np.append(entity_keys, np.uint64(0))[group] != keys] = len(event_rows)
    wanted = np.flatnonzero(queries["wanted"][rows])
    if feature_group.as_entity:  # those without an entity are now one group, which has no past
        wanted = wanted[np.lexsort((queries["time"][rows[wanted]], group[wanted]))]
    event_keys = sort_keys(event_group, events["time"][event_rows])

    def grouped(records: np.ndarray, group: np.ndarray) -> GroupedEvents:
        columns = {name: np.ascontiguousarray(records[name]) for name in ("time", "amount", "cleared_at", "fraud_at")}
        return GroupedEvents(group, **columns, counted_keys=records["keys"].take(feature_group.counted, axis=1))

    chunk_size = _QUERIES_AT_ONCE
    while len(wanted):
        chunk, wanted = np.split(wanted, [chunk_size])
        first_group = group[chunk[0]]
        chunk_queries = grouped(queries.take(rows[chunk]), group[chunk] - first_group)
        groups, group_starts, sizes = np.unique(group[chunk], return_index=True, return_counts=True)
        since = chunk_queries.time[group_starts] - feature_group.reach
        bounds = since - feature_group.late_reach, since, chunk_queries.time[group_starts + sizes - 1]
        earliest, start, end = (event_keys.searchsorted(sort_keys(groups, time)) for time in bounds)
        older = concatenated_ranges(earliest, start)
        older_frauds = older[events["fraud_at"][event_rows[older]] < NEVER]
        past = np.sort(np.concatenate([older_frauds, concatenated_ranges(start, end)]), kind="stable")
        past_events = grouped(events.take(event_rows[past]), event_group[past] - first_group)
        stride = _stride(feature_group, chunk_queries)
        history = GroupHistory(feature_group.settings, past_events, chunk_queries, stride)
        yield rows[chunk], compute_parts(feature_group.parts, history)[:, feature_group.columns]
        chunk_size = max(_QUERIES_AT_ONCE, len(past) // 4)  # else a very busy group's past would be read too often


def _stride(feature_group: FeatureGroup, queries: GroupedEvents) -> int:
    """For `sort_keys`: more than the range of the times that the queries look up, or 0 if that would overflow."""
    stride = int(np.ptp(queries.time)) + 2 * (feature_group.reach + feature_group.late_reach + LATEST_REPORT + DAY)
    return stride if (int(queries.group[-1]) + 1) * stride < NEVER else 0


def _sort_by_group(records: np.ndarray, columns: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows that have all of those keys, by group, then time; with each one's first key, and its group."""
    keys = records["keys"][:, columns]
    rows = np.flatnonzero(keys.all(axis=1))
    if 0 not in columns:
        rows = rows[np.argsort(records["time"][rows])]
    rows = rows[stable_order(keys[rows, 0])]  # each entity's events come together, and in order
    keys = keys[rows]
    return rows, keys[:, 0], np.append(0, (keys[1:] != keys[:-1]).any(axis=1).cumsum())[: len(rows)]
