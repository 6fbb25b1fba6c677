"""The kept events as one model encodes them, in memory, and what its arms read of those that arrive."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from txnflow.config import Config
from txnflow.data.encoding.label_times import is_keeping_labels
from txnflow.features.event_aggregates import RECENT_EVENTS, GroupedEvents, GroupHistory, compare_with_recent_events
from txnflow.features.feature_groups import FeatureGroup, compute_parts, distinct_parts
from txnflow.features.periods import NEVER, microseconds
from txnflow.features.prepared import Examples, Sequences
from txnflow.features.tokenizer import Tokenizer
from txnflow.features.windows import FORTNIGHT
from txnflow.inference.server.label_revisions import verdict_times
from txnflow.inference.server.state import Events

_NO_ROWS = np.zeros(0, np.int64)


class _Groups:
    """For each key, its rows in order. Those that were there at the start share one array."""

    def __init__(self, keys: np.ndarray, order: np.ndarray) -> None:
        self._order, self._starts = order, np.append(0, np.cumsum(np.bincount(keys)))
        self.changed: dict[int, np.ndarray] = {}

    def __getitem__(self, key: int) -> np.ndarray:
        if key in self.changed:
            return self.changed[key]
        return self._order[self._starts[key] : self._starts[key + 1]] if key + 1 < len(self._starts) else _NO_ROWS


class Memory:
    """Rows are in order of arrival. Fill it with `append` and `index`; from then on use `add`."""

    def __init__(self, config: Config, tokenizer: Tokenizer, context: list[FeatureGroup], unlisted: int | None) -> None:
        self._config, self._tokenizer, self._context, self._unlisted = config, tokenizer, context, unlisted
        self._delay, self._parties = microseconds(config.data.label_delay), len(config.data.counterparties)
        self._keys: dict[str | None, int] = {None: 0}
        """One number for each name, whether of an entity or a counterparty."""
        self._parts, self._columns = distinct_parts(context)
        self._ids: list[str] = []
        self._groups: list[_Groups] = []
        self.number, self.time, self.cleared_at, self.fraud_at = (np.zeros(0, np.int64) for _ in range(4))
        self.amount, self.keys = np.zeros(0), np.zeros((0, 1 + self._parties), np.int64)
        self.is_overdue = np.zeros(0, bool)
        """Whether a verdict comes after the label delay, and so matters for longer."""
        self.tokens = np.zeros((0, len(tokenizer.fields)), np.int32)
        self.values = np.zeros((0, len(tokenizer.numbers)), np.float32)

    def __len__(self) -> int:
        return len(self._ids)

    def append(self, events: Events, columns: dict[str, list[Any]]) -> np.ndarray:
        """The gap is left out, since an event that comes late changes it."""
        tokenizer, time, start = self._tokenizer, np.array(events.time, np.int64), len(self)
        rows = slice(start, start + len(time))
        if rows.stop > len(self.time):
            for name, old in [(name, own) for name, own in vars(self).items() if isinstance(own, np.ndarray)]:
                setattr(self, name, np.zeros((max(2 * rows.stop, 1024), *old.shape[1:]), old.dtype))
                getattr(self, name)[:start] = old[:start]
        self.number[rows], self.time[rows] = events.number, time
        for at, names in enumerate(self._names(events, columns)):
            for party in dict.fromkeys(names):
                self._keys.setdefault(party, len(self._keys))
            self.keys[rows, at] = list(map(self._keys.__getitem__, names))
        self.tokens[rows], self.values[rows] = tokenizer.encode(columns | {"time": time})
        with np.errstate(over="ignore"):
            unit = tokenizer.amount_unit
            self.amount[rows] = np.array(columns["n0"], np.float64) / unit if unit else np.nan
        self._label(rows, events.entity, events.label, events.known_at)
        self._ids += events.id
        return np.arange(start, rows.stop)

    def index(self) -> None:
        time, keys = self.time[: len(self)], self.keys[: len(self)]
        by_time = np.argsort(time, kind="stable")
        orders = [by_time[np.argsort(column[by_time], kind="stable")] for column in keys.T]
        own, is_tied = orders[0], np.zeros(len(self) + 1, bool)
        is_tied[1:-1] = (np.diff(keys[own, 0]) == 0) & (np.diff(time[own]) == 0)
        for first, last in np.flatnonzero(np.diff(is_tied)).reshape(-1, 2).tolist():
            own[first : last + 1] = sorted(own[first : last + 1].tolist(), key=self._turn)
        self._groups = [_Groups(column, order) for column, order in zip(keys.T, orders, strict=True)]

    def add(self, events: Events, columns: dict[str, list[Any]], replaced: Sequence[int]) -> np.ndarray:
        """`replaced` are the numbers of events that these take the place of."""
        for row in self._rows_of(replaced).tolist():
            for groups, key in zip(self._groups, self.keys[row].tolist(), strict=True):
                groups.changed[key] = groups[key][groups[key] != row]
        rows = self.append(events, columns)
        for row, keys in zip(rows.tolist(), self.keys[rows].tolist(), strict=True):
            for groups, key in zip(self._groups, keys, strict=True):
                if key:
                    own = groups[key]
                    place = bisect_right(own, self._turn(row), key=self._turn)
                    groups.changed[key] = np.concatenate([own[:place], [row], own[place:]])
        return rows

    def undoing(self, events: Events, columns: dict[str, list[Any]], replaced: Sequence[int]) -> Callable[[], None]:
        """Called before `add`, it gives what takes that back."""
        count, before = len(self), []
        named = self._names(events, columns)
        for groups, names, old in zip(self._groups, named, self.keys[self._rows_of(replaced)].T.tolist(), strict=True):
            keys = [*old, *(self._keys.setdefault(name, len(self._keys)) for name in names)]
            before.append({key: groups[key] for key in keys})

        def undo() -> None:
            del self._ids[count:]
            for groups, own in zip(self._groups, before, strict=True):
                groups.changed |= own

        return undo

    def relabel(self, events: Events) -> None:
        self._label(self._rows_of(events.number), events.entity, events.label, events.known_at)

    def has_later(self, entity: str, time: int, until: int) -> bool:
        own = self._groups[0][self._keys[entity]] if entity in self._keys else _NO_ROWS
        place = bisect_right(own, time, key=self.time.item)
        return place < len(own) and self.time.item(own[place]) <= until

    def inputs(self, rows: np.ndarray, attributes: np.ndarray) -> tuple[Sequences, Examples, np.ndarray]:
        """Their entities' latest events, an example for each row, and which of the rows each example is."""
        entities, keys = self.keys[rows, 0].tolist(), self.keys[rows]
        order = np.array(sorted(range(len(rows)), key=lambda at: (entities[at], self._turn(rows[at]))))
        rows, keys = rows[order], keys[order]
        sequences, places = self._sequences(rows)
        context = self._described(rows, keys)
        for group in self._context[len(context) :]:
            values = (
                attributes[order]
                if group.attributes
                else np.concatenate(list(compare_with_recent_events(sequences, places)))
            )
            context.append(values[:, group.columns])
        examples = Examples(self.time[rows], *[_NO_ROWS] * 4, np.concatenate(context, axis=1), places)  # type: ignore[call-arg]
        return sequences, examples, order

    def _sequences(self, rows: np.ndarray) -> tuple[Sequences, np.ndarray]:
        """The rows are by entity, then in turn. Each gets as much of its past as windows and habits can read."""
        window, asked = self._config.model.window, dict[int, list[int]]()
        for row, entity in zip(rows.tolist(), self.keys[rows, 0].tolist(), strict=True):
            asked.setdefault(entity, []).append(row)
        parts, places, done = [], [], 0
        for entity, its in asked.items():
            own, fortnight = self._groups[0][entity], self.time.item(its[0]) // FORTNIGHT * FORTNIGHT
            found = [bisect_left(own, self._turn(row), key=self._turn) for row in its]
            start = max(0, found[0] - max(window, RECENT_EVENTS) - 1)
            # Windows are counted from the fortnight's first event, so only whole strides of it may be left out.
            start -= max(0, start - bisect_left(own, fortnight, key=self.time.item)) % (window // 2)
            parts.append(own[start : found[-1] + 1])
            places += [done + place - start for place in found]
            done += len(parts[-1])
        near, entity = np.concatenate(parts), np.repeat(np.arange(len(parts)), list(map(len, parts)))
        sequences = Sequences(entity, self.time[near], self.tokens.take(near, axis=0), self.values.take(near, axis=0))
        is_first = np.diff(entity, prepend=-1) != 0
        self._tokenizer.encode_gaps(sequences.tokens, sequences.values, np.diff(sequences.time, prepend=0), is_first)
        return sequences, np.array(places)

    def _described(self, rows: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
        """The columns of each feature group that aggregates a past. Calls cost the time, so all are made at once."""
        aggregating = [feature_group for feature_group in self._context if feature_group.parts]
        times = self.time[rows].tolist()
        pasts = []
        asked = []
        others = []
        places: list[list[int]] = [[] for _ in aggregating]
        for feature_group, answered in zip(aggregating, places, strict=True):
            by = feature_group.key_columns
            groups: dict[tuple[int, ...], list[int]] = {}
            for at, group in enumerate(map(tuple, keys[:, by].tolist())):
                if all(group):
                    groups.setdefault(group, []).append(at)
            column = 0 if feature_group.as_entity else by[-1]
            for group, members in groups.items():
                past = self._past(feature_group, column, group[-1], [times[at] for at in members])
                pasts.append(past[self.keys[:, by[0]][past] == group[0]] if len(by) > 1 else past)
                asked.append(rows[members])
                others.append([*feature_group.others, *[0] * (self._parties - len(feature_group.others))])
                answered += members
        assert aggregating[0].spec
        counted = np.array(others, np.int64).reshape(len(others), self._parties)
        seen = GroupHistory(aggregating[0].spec, self._grouped(pasts, counted), self._grouped(asked, counted))
        values = compute_parts(self._parts, seen)
        blocks = []
        start = 0
        for answered, columns in zip(places, self._columns, strict=True):
            block = np.full((len(rows), len(columns)), np.nan, np.float32)
            block[answered] = values[start : start + len(answered), columns]
            blocks.append(block)
            start += len(answered)
        return blocks

    def _past(self, feature_group: FeatureGroup, column: int, key: int, times: list[int]) -> np.ndarray:
        rows = self._groups[column][key]
        since = min(times) - feature_group.reach
        bounds = since - feature_group.late_reach, since, max(times) + 1
        earliest, first, end = (bisect_left(rows, time, key=self.time.item) for time in bounds)
        older = rows[earliest:first]
        return np.concatenate([older[self.is_overdue[older]], rows[first:end]])

    def _grouped(self, groups: list[np.ndarray], counted: np.ndarray) -> GroupedEvents:
        """`counted` has each group's columns of `keys` whose distinct values count."""
        rows, group = np.concatenate(groups), np.arange(len(groups)).repeat(list(map(len, groups)))
        others = self.keys.take(rows[:, None] * self.keys.shape[1] + counted.take(group, axis=0))
        return GroupedEvents(
            group, self.time[rows], self.amount[rows], self.cleared_at[rows], self.fraud_at[rows], others
        )

    def _label(
        self, rows: slice | np.ndarray, entity: Sequence[str], label: Sequence[Any], known_at: Sequence[Any]
    ) -> None:
        time = self.time[rows]
        cleared_at, fraud_at = verdict_times(time, label, known_at, self._delay, self._unlisted)
        if self._config.split.label_share < 1:
            keeps = {name: is_keeping_labels(self._config, name) for name in set(entity)}
            cleared_at, fraud_at = np.where([keeps[name] for name in entity], [cleared_at, fraud_at], NEVER)
        self.cleared_at[rows], self.fraud_at[rows] = cleared_at, fraud_at
        self.is_overdue[rows] = np.where(fraud_at < NEVER, fraud_at, cleared_at % NEVER) > time + self._delay

    def _names(self, events: Events, columns: dict[str, list[Any]]) -> list[Sequence[str | None]]:
        """For each column of `keys`."""
        return [events.entity, *(columns[f"p{index}"] for index in range(self._parties))]

    def _rows_of(self, numbers: Sequence[int]) -> np.ndarray:
        return self.number[: len(self)].searchsorted(np.array(numbers, np.int64))

    def _turn(self, row: int) -> tuple[int, int, str]:
        """As in a file, an entity's simultaneous events go by their ids, and whole numbers in numeric order."""
        return self.time.item(row), len(self._ids[row]), self._ids[row]
