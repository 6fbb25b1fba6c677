"""The online feature state: the stored events as one model encodes them, in memory, and the inputs of new events."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from txnflow.config import Config
from txnflow.data.encoding.label_times import is_keeping_labels
from txnflow.features.event_aggregates import RECENT_EVENTS, GroupedEvents, GroupHistory
from txnflow.features.feature_groups import FeatureGroup, compute_parts, distinct_parts
from txnflow.features.label_history import MOST_LABELS, KeyedEvents, KnownLabels
from txnflow.features.periods import NEVER, microseconds
from txnflow.features.prepared import Examples, Sequences
from txnflow.features.tokenizer import Tokenizer, text_hash
from txnflow.features.windows import FORTNIGHT
from txnflow.inference.server.label_revisions import label_times
from txnflow.inference.server.state import Event, EventBatch

_NO_ROWS = np.zeros(0, np.int64)


class _RowIndex:
    """For each key, its rows in order of time. The rows that were there at the warm-up share one array."""

    def __init__(self, keys: np.ndarray, order: np.ndarray) -> None:
        self._order = order
        self._starts = np.append(0, np.cumsum(np.bincount(keys)))
        self.changed: dict[int, np.ndarray] = {}

    def __getitem__(self, key: int) -> np.ndarray:
        if key in self.changed:
            return self.changed[key]
        return self._order[self._starts[key] : self._starts[key + 1]] if key + 1 < len(self._starts) else _NO_ROWS


class OnlineFeatureState:
    """Rows are in order of arrival. Warm it up with `append` and `build_indexes`, and from then on use `add`."""

    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer,
        feature_groups: list[FeatureGroup],
        default_label: int | None,
        targets: int = 0,
    ) -> None:
        """`targets` is the number of those with a label for each event."""
        self._config = config
        self._tokenizer = tokenizer
        self._feature_groups = feature_groups
        self._default_label = default_label
        self._label_delay = microseconds(config.data.label_delay)
        self._counterparty_count = len(config.data.counterparties)
        self._parts, self._columns_by_group = distinct_parts(feature_groups)
        self._aggregating = [feature_group for feature_group in feature_groups if feature_group.parts]
        padding = [0] * self._counterparty_count
        self._counted_by_group = [[*group.counted, *padding][: len(padding)] for group in self._aggregating]
        """Each group's `counted`, padded to one length."""
        self._key_by_name: dict[str | None, int] = {None: 0}
        """One number for each name, whether of an entity or of a counterparty."""
        self._ids: list[str] = []
        self.number = self.time = self.cleared_at = self.fraud_at = _NO_ROWS
        self.amount = np.zeros(0)
        self.keys = np.zeros((0, 1 + self._counterparty_count), np.int64)
        """The key of the entity, then those of the counterparties. Each column has an index."""
        self.is_overdue = np.zeros(0, bool)
        """Whether the label came after the label delay, and so matters for longer."""
        self.target_labels = np.zeros((0, targets))
        """NaN where unknown."""
        self.reported_at = np.zeros((0, targets), np.int64)
        self.entity_hash = np.zeros(0, np.uint32)
        """Only for targets."""
        self.tokens = np.zeros((0, len(tokenizer.fields)), np.int32)
        self.values = np.zeros((0, len(tokenizer.numbers)), np.float32)
        self.ngrams = np.zeros((0, len(tokenizer.ngram_fields)), np.uint16)

    def __len__(self) -> int:
        return len(self._ids)

    def append(self, events: EventBatch, columns: dict[str, list[Any]]) -> np.ndarray:
        """Return the new rows. The gap to the previous event is not encoded here, since a late event changes it."""
        time = np.array(events.time, np.int64)
        rows = slice(len(self), len(self) + len(time))
        if rows.stop > len(self.time):
            self._grow(max(2 * rows.stop, 1024))
        self.number[rows] = events.number
        self.time[rows] = time
        counterparties = [columns[f"p{index}"] for index in range(self._counterparty_count)]
        for column, names in enumerate([events.entity, *counterparties]):
            for name in dict.fromkeys(names):
                self._key_by_name.setdefault(name, len(self._key_by_name))
            self.keys[rows, column] = list(map(self._key_by_name.__getitem__, names))
        for name, encoded in self._tokenizer.encode(columns | {"time": time}).items():
            getattr(self, name)[rows] = encoded
        unit = self._tokenizer.amount_unit
        with np.errstate(over="ignore"):
            self.amount[rows] = np.array(columns["n0"], np.float64) / unit if unit else np.nan
        self._set_labels(rows, events)
        self._ids += events.id
        return np.arange(rows.start, rows.stop)

    def _grow(self, capacity: int) -> None:
        for name, array in list(vars(self).items()):
            if isinstance(array, np.ndarray):
                grown = np.zeros((capacity, *array.shape[1:]), array.dtype)
                grown[: len(self)] = array[: len(self)]
                setattr(self, name, grown)

    def build_indexes(self) -> None:
        keys = self.keys[: len(self)]
        by_time = np.argsort(self.time[: len(self)], kind="stable")
        orders = [by_time[np.argsort(column[by_time], kind="stable")] for column in keys.T]
        by_entity = orders[0]
        is_tied = np.zeros(len(self) + 1, bool)
        is_tied[1:-1] = (np.diff(keys[by_entity, 0]) == 0) & (np.diff(self.time[by_entity]) == 0)
        for first, last in np.flatnonzero(np.diff(is_tied)).reshape(-1, 2).tolist():
            by_entity[first : last + 1] = sorted(by_entity[first : last + 1].tolist(), key=self._sort_key)
        self._indexes = [_RowIndex(column, order) for column, order in zip(keys.T, orders, strict=True)]

    def add(self, events: EventBatch, columns: dict[str, list[Any]], replaced: Sequence[int]) -> np.ndarray:
        """Return the new rows. `replaced` has the numbers of the events that these take the place of."""
        self._length_before_add = len(self)
        self._key_count_before_add = len(self._key_by_name)
        self._undo_log: dict[tuple[_RowIndex, int], np.ndarray] = {}
        try:
            return self._add(events, columns, replaced)
        except Exception:
            self.undo_add()
            raise

    def _add(self, events: EventBatch, columns: dict[str, list[Any]], replaced: Sequence[int]) -> np.ndarray:
        for number in filter(self.holds, replaced):
            row = self.rows_of([number]).item()
            for index, key in zip(self._indexes, self.keys[row].tolist(), strict=True):
                self._undo_log.setdefault((index, key), index[key])
                index.changed[key] = index[key][index[key] != row]
        rows = self.append(events, columns)
        for row, keys in zip(rows.tolist(), self.keys[rows].tolist(), strict=True):
            for index, key in zip(self._indexes, keys, strict=True):
                if key:
                    history = index[key]
                    self._undo_log.setdefault((index, key), history)
                    position = self._position(history, row)
                    index.changed[key] = np.concatenate([history[:position], [row], history[position:]])
        return rows

    def undo_add(self) -> None:
        """Take back the last `add`."""
        del self._ids[self._length_before_add :]
        while len(self._key_by_name) > self._key_count_before_add:
            self._key_by_name.popitem()
        for (index, key), rows in self._undo_log.items():
            if key < self._key_count_before_add:
                index.changed[key] = rows
            else:
                index.changed.pop(key, None)

    def relabel(self, events: EventBatch) -> None:
        held = [Event(*fields) for fields in zip(*events, strict=True) if self.holds(fields[0])]
        if held:
            batch = EventBatch.of(held)
            self._set_labels(self.rows_of(batch.number), batch)

    def set_target_labels(self, events: EventBatch, labels: Iterable[tuple[np.ndarray, list[int]]]) -> None:
        """For events that it holds: each target's labels, and the times at which they were reported."""
        rows = self.rows_of(events.number)
        hashes = {name: text_hash(name) for name in set(events.entity)}
        has_labels = {name: is_keeping_labels(self._config, name) for name in hashes}
        self.entity_hash[rows] = list(map(hashes.__getitem__, events.entity))
        is_kept = list(map(has_labels.__getitem__, events.entity))
        for target, (label, reported_at) in enumerate(labels):
            self.target_labels[rows, target] = np.where(is_kept, label, np.nan)
            self.reported_at[rows, target] = reported_at

    def keyed_events(self, rows: np.ndarray) -> KeyedEvents:
        return KeyedEvents(self.keys[rows].astype(np.uint64), self.time[rows], self.amount[rows])

    def known_labels(self, rows: np.ndarray, target: int, delay: int) -> KnownLabels:
        """All of a target's labels that the features of `rows` may read."""
        until = self.time[rows] - delay
        pasts = [_NO_ROWS]
        for column, index in enumerate(self._indexes):
            for key in set(self.keys[rows, column].tolist()) - {0}:
                times = until[self.keys[rows, column] == key]
                history = index[key]
                history = history[~np.isnan(self.target_labels[history, target])]
                first, end = self.time[history].searchsorted([times.min(), times.max()])
                # A busy counterparty's older labels do not count. An entity's may, with one of its counterparties.
                since = self.time[history[first - MOST_LABELS]] if column and first > MOST_LABELS else -NEVER
                pasts.append(history[self.time[history].searchsorted(since) : end])
        past = np.unique(np.concatenate(pasts))
        label = self.target_labels[past, target]
        return KnownLabels(self.keyed_events(past), label, self.entity_hash[past], self.reported_at[past, target])

    def has_event_between(self, entity: str, after: int, until: int) -> bool:
        history = self._indexes[0][self._key_by_name[entity]] if entity in self._key_by_name else _NO_ROWS
        position = bisect_right(history, after, key=self.time.item)
        return position < len(history) and self.time.item(history[position]) <= until

    def inputs(self, rows: np.ndarray, attributes: np.ndarray) -> tuple[Sequences, Examples, np.ndarray]:
        """The latest events of the rows' entities, an example for each row, and each example's position in `rows`."""
        entities = self.keys[rows, 0].tolist()
        order = np.array(sorted(range(len(rows)), key=lambda index: (entities[index], self._sort_key(rows[index]))))
        rows = rows[order]
        sequences, positions = self._sequences(rows)
        blocks = self._aggregates(rows)
        for group in self._feature_groups[len(blocks) :]:
            if group.from_sequences:
                values = np.concatenate(list(group.from_sequences(sequences, positions)))
            else:
                values = attributes[order]
            blocks.append(values[:, group.columns])
        features = np.concatenate(blocks, axis=1)
        return sequences, Examples(self.time[rows], _NO_ROWS, _NO_ROWS, _NO_ROWS, _NO_ROWS, features, positions), order

    def _sequences(self, rows: np.ndarray) -> tuple[Sequences, np.ndarray]:
        """As much history as the windows and features of `rows` read. They are sorted by entity, then by time."""
        window = self._config.model.max_window
        rows_by_entity: dict[int, list[int]] = {}
        for row, entity in zip(rows.tolist(), self.keys[rows, 0].tolist(), strict=True):
            rows_by_entity.setdefault(entity, []).append(row)
        histories = []
        positions = []
        offset = 0
        for entity, entity_rows in rows_by_entity.items():
            history = self._indexes[0][entity]
            in_history = [self._position(history, row) - 1 for row in entity_rows]
            start = max(0, in_history[0] - max(window, RECENT_EVENTS) - 1)
            # Windows are counted from the fortnight's first event, so only whole strides of it may be left out.
            fortnight = self.time.item(entity_rows[0]) // FORTNIGHT * FORTNIGHT
            start -= max(0, start - bisect_left(history, fortnight, key=self.time.item)) % (window // 2)
            histories.append(history[start : in_history[-1] + 1])
            positions += [offset + position - start for position in in_history]
            offset += len(histories[-1])
        recent = np.concatenate(histories)
        entities = np.arange(len(histories)).repeat(list(map(len, histories)))
        tokens = self.tokens.take(recent, axis=0)
        values = self.values.take(recent, axis=0)
        time = self.time[recent]
        previous = np.arange(-1, len(recent) - 1)
        is_first = entities != entities[previous]
        is_first[0] = True
        self._tokenizer.encode_gaps(tokens, values, time - time[previous], is_first)
        ngrams = self.ngrams.take(recent, axis=0) if self._tokenizer.texts else None
        return Sequences(entities, time, tokens, values, ngrams=ngrams), np.array(positions)

    def _aggregates(self, rows: np.ndarray) -> list[np.ndarray]:
        """The columns of each feature group that aggregates a past. Calls cost the time, so one computes them all."""
        aggregating = self._aggregating
        keys = self.keys[rows].tolist()
        times = self.time[rows].tolist()
        pasts = []
        queries = []
        others = []
        examples_by_group: list[list[int]] = [[] for _ in aggregating]
        for feature_group, counts, examples in zip(aggregating, self._counted_by_group, examples_by_group, strict=True):
            by = feature_group.key_columns
            examples_by_key: dict[tuple[int, ...], list[int]] = {}
            for example, of_example in enumerate(keys):
                if all(key := tuple(map(of_example.__getitem__, by))):
                    examples_by_key.setdefault(key, []).append(example)
            index = self._indexes[0 if feature_group.as_entity else by[-1]]
            for key, members in examples_by_key.items():
                past = self._past(feature_group, index[key[-1]], [times[example] for example in members])
                pasts.append(past[self.keys[:, by[0]][past] == key[0]] if len(by) > 1 else past)
                queries.append(rows[members])
                others.append(counts)
                examples += members
        assert aggregating[0].settings
        counted = np.array(others, np.int64).reshape(len(others), self._counterparty_count)
        history = GroupHistory(aggregating[0].settings, self._grouped(pasts, counted), self._grouped(queries, counted))
        values = compute_parts(self._parts, history)
        blocks = []
        start = 0
        in_order = list(range(len(rows)))
        for examples, columns in zip(examples_by_group, self._columns_by_group, strict=True):
            block = values[start : start + len(examples)].take(columns, axis=1)
            if examples != in_order:
                block, unordered = np.full((len(rows), len(columns)), np.nan, np.float32), block
                block[examples] = unordered
            blocks.append(block)
            start += len(examples)
        return blocks

    def _past(self, feature_group: FeatureGroup, history: np.ndarray, times: list[int]) -> np.ndarray:
        """The rows of `history` that the group's features at `times` depend on."""
        since = min(times) - feature_group.reach
        bounds = since - feature_group.late_reach, since, max(times) + 1
        earliest, first, end = (bisect_left(history, time, key=self.time.item) for time in bounds)
        older = history[earliest:first]
        return np.concatenate([older[self.is_overdue[older]], history[first:end]])

    def _grouped(self, groups: list[np.ndarray], counted: np.ndarray) -> GroupedEvents:
        """`counted` has, for each group, the columns of `keys` whose distinct values are counted."""
        rows = np.concatenate(groups)
        group = np.arange(len(groups)).repeat(list(map(len, groups)))
        others = self.keys.take(rows[:, None] * self.keys.shape[1] + counted.take(group, axis=0))
        return GroupedEvents(
            group, self.time[rows], self.amount[rows], self.cleared_at[rows], self.fraud_at[rows], others
        )

    def _set_labels(self, rows: slice | np.ndarray, events: EventBatch) -> None:
        time = self.time[rows]
        cleared_at, fraud_at = label_times(time, events.label, events.known_at, self._label_delay, self._default_label)
        if self._config.split.label_share < 1:
            has_labels = {name: is_keeping_labels(self._config, name) for name in set(events.entity)}
            cleared_at, fraud_at = np.where([has_labels[name] for name in events.entity], [cleared_at, fraud_at], NEVER)
        self.cleared_at[rows] = cleared_at
        self.fraud_at[rows] = fraud_at
        self.is_overdue[rows] = np.where(fraud_at < NEVER, fraud_at, cleared_at % NEVER) > time + self._label_delay

    def holds(self, number: int) -> bool:
        """The stored state may also have older events, for targets."""
        (row,) = self.rows_of([number])
        return bool(row < len(self) and self.number[row] == number)

    def rows_of(self, numbers: Sequence[int]) -> np.ndarray:
        return self.number[: len(self)].searchsorted(np.array(numbers, np.int64))

    def _position(self, history: np.ndarray, row: int) -> int:
        """How many rows of `history` are not after `row`. Mostly all are."""
        key = self._sort_key(row)
        if len(history) and self._sort_key(history.item(-1)) <= key:
            return len(history)
        return bisect_right(history, key, key=self._sort_key)

    def _sort_key(self, row: int) -> tuple[int, int, str]:
        """As in a file, an entity's simultaneous events are ordered by id, and integer ids numerically."""
        return self.time.item(row), len(self._ids[row]), self._ids[row]
