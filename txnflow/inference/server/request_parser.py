"""From what a caller sends to events and labels, and from kept events to a model's columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from functools import lru_cache
from itertools import repeat
from numbers import Integral, Real
from typing import Any

from txnflow.config.data import DataConfig
from txnflow.config.targets import data_for
from txnflow.data.database import Connection
from txnflow.data.headers import loose, match_columns, quoted
from txnflow.data.parsing.columns import other_time
from txnflow.data.parsing.timestamps import TimeColumns
from txnflow.errors import DataError, did_you_mean
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.server import values
from txnflow.inference.server.label_revisions import WHEN_DUE
from txnflow.inference.server.side_tables import load_sides, supplied
from txnflow.inference.server.state import Event
from txnflow.inference.server.values import Unreadable, Value

Row = dict[str, Value]
_DEEPEST = 20


@dataclass(frozen=True)
class Label:
    id: str
    label: int
    known_at: int


class Reader:
    def __init__(self, con: Connection, model: StoredModel, data: DataConfig) -> None:
        assert data.id
        self._data, self._id, formats = data, data.id, model.info.formats
        supplies = supplied(data, model.folder)
        keys = [name for join, columns in zip(data.joins, supplies, strict=True) if columns for name in join.key]
        self._joined = [name for columns in supplies for name in columns]
        columns, joined = list(data.columns), set(self._joined)
        for name, target in model.targets.items():
            columns += data_for(data, name, target.target_spec.target).columns
            formats = target.target_spec.formats | formats
            joined.update(*supplied(data, target.folder))
        as_text = [data.id, *data.entity, *keys, *(column.name for column in columns if not column.is_number)]
        self._texts = {name: values.texts(con, name, formats) for name in as_text}
        self._numbers = {c.name: values.numbers(con, c.name, data.decimal, formats) for c in columns if c.is_number}
        self.needed = [name for name in dict.fromkeys([*self._texts, *data.time, *self._numbers]) if name not in joined]
        """The columns that every event must have."""
        self._wanted = list(dict.fromkeys([*self.needed, *self._joined, *filter(None, [data.label])]))
        self.read = list(dict.fromkeys([*self.needed, *self._joined, *self._texts, *self._numbers]))
        """Those that an event may have for the model and its targets."""
        self._fields = list(dict.fromkeys([*(column.name for column in data.columns), *keys]))
        self._time = values.times(con, TimeColumns(data.time, data.time_format, data.timezone), formats.get("time"))
        self._own_labels = values.labels(con, "label", data.label_values)
        self._plain_labels = values.labels(con, "label", None)
        listing = data.label_file
        known_at = other_time("known_at", listing.time_format if listing else None, "data.label_file.time_format", data)
        self._known_at = values.times(con, known_at, formats.get("known_at") or formats.get("time"))
        self._sides = load_sides(con, data, formats, self.needed, supplies)
        self._renamed = lru_cache(64)(self._rename)

    def events(self, sent: Sequence[object]) -> tuple[list[Event], list[str | int]]:
        """Also their ids as sent. What the model reads is spelt plainly in each `row`, to read the same ever after."""
        data, rows = self._data, [self._named(f"events[{at}]", event) for at, event in enumerate(sent)]

        def read(names: list[str], reader: values.Values, role: str = "") -> list[Any]:
            given = [row.get(names[0]) if len(names) == 1 else tuple(row[name] for name in names) for row in rows]
            return _checked("events", names, given, reader(given), role)

        ids = read([self._id], self._texts[self._id], "an id")
        as_sent = [
            own if isinstance(own := row[self._id], str | int) else id for row, id in zip(rows, ids, strict=True)
        ]
        parts = [read([name], self._texts[name], "an entity") for name in data.entity]
        times = read(data.time, self._time, "a time")
        labels = read([data.label], self._own_labels) if data.label else [None] * len(rows)
        plain = {name: read([name], reader) for name, reader in self._texts.items()}
        for name, reader in self._numbers.items():
            plain[name] = read([name], reader)
            if name in self._texts:  # only its own spelling gives both
                del plain[name]
        for name in plain.keys() - set(data.time):
            for row, value in zip(rows, plain[name], strict=True):
                if name in row and not (type(row[name]) is str and str(row[name]).isdigit()):  # 01234 may be a code
                    row[name] = value
        entities = map(entity_of, zip(*parts, strict=True))
        return list(map(Event, repeat(0), ids, entities, times, labels, repeat(None), rows)), as_sent

    def labels(self, sent: Sequence[object]) -> list[Label]:
        rows = [flat(f"labels[{at}]", label) for at, label in enumerate(sent)]
        for at, row in enumerate(rows):
            for key in row.keys() - {"id", "label", "known_at"}:
                raise DataError(f"labels[{at}] has {quoted(key)}. A label has id, label and, if you like, known_at.")
        ids, verdicts, times = ([row.get(key) for row in rows] for key in ("id", "label", "known_at"))
        spelt = zip(self._own_labels(verdicts), self._plain_labels(verdicts), strict=True)
        known = [WHEN_DUE if given is None else time for given, time in zip(times, self._known_at(times), strict=True)]
        return list(
            map(
                Label,
                _checked("labels", ["id"], ids, self._texts[self._id](ids), "an id"),
                _checked(
                    "labels", ["label"], verdicts, [plain if own is None else own for own, plain in spelt], "a verdict"
                ),
                _checked("labels", ["known_at"], times, known),
            )
        )

    def entities(self, rows: list[Row], names: list[str]) -> list[str]:
        parts = []
        for ours, theirs in zip(self._data.entity, names, strict=True):
            given = [row.get(theirs) for row in rows]
            parts.append(_checked("entities", [theirs], given, self._texts[ours](given), "an entity"))
        return list(map(entity_of, zip(*parts, strict=True)))

    def columns(self, rows: Sequence[Row], times: Sequence[int], lacking: set[str]) -> dict[str, list[Any]]:
        """By alias, from kept rows. A column that some lack, or that cannot be read, is noted and missing there."""
        keys, given = set().union(*rows), {}
        for name in self._fields:
            given[name] = [row.get(name) for row in rows]
            for other in keys.difference(self._wanted):
                if loose(other) == loose(name):  # as it was sent, before any model read it
                    given[name] = [
                        own if name in row else row.get(other, own) for row, own in zip(rows, given[name], strict=True)
                    ]
                    keys.add(name)
            if name not in keys and name not in self._joined:
                lacking.add(name)

        def read(name: str, is_number: bool = False) -> list[Any]:
            found = (self._numbers if is_number else self._texts)[name](given[name])
            if Unreadable not in set(map(type, found)):
                return found
            lacking.add(name)
            return [None if type(value) is Unreadable else value for value in found]

        for side in self._sides:
            side.fill(given, times, read)
        return {column.alias: read(column.name, column.is_number) for column in self._data.columns}

    def _named(self, whose: str, event: object) -> Row:
        row = flat(whose, event)
        try:
            return dict(zip(self._renamed(tuple(row)), row.values(), strict=True))
        except DataError as error:
            raise DataError(f"{whose}{error}") from None

    def _rename(self, keys: tuple[str, ...]) -> list[str]:
        """The keys, with the model's columns spelt as in its config."""
        names = list(keys)
        for name, place in zip(self._wanted, match_columns(keys, self._wanted, ""), strict=True):
            if place is not None:
                names[place] = name
            elif name in self.needed:
                near = did_you_mean(name, map(quoted, set(keys) - set(self._wanted)), 0.6)
                raise DataError(
                    f" has no {quoted(name)}.{near} Send each of {', '.join(map(quoted, self.needed))}, "
                    "with null for a value that is missing."
                )
        return names


def entity_of(parts: tuple[str, ...]) -> str:
    return parts[0] if len(parts) == 1 else "|".join(part.replace("\\", "\\\\").replace("|", "\\|") for part in parts)


def flat(whose: str, event: object, prefix: str = "") -> Row:
    """A nested key is the column `outer.inner`."""
    if not isinstance(event, Mapping) or prefix.count(".") > _DEEPEST:
        raise DataError(f'{whose} is not a plain object. Send each as {{"column": value, ...}}.')
    row: Row = {}
    for key, value in event.items():
        if isinstance(value, Mapping):
            row |= flat(whose, value, f"{prefix}{key}.")
        else:
            row[f"{prefix}{key}"] = value if value is None or type(value) in (str, int, float) else _single(value)
    return row


class _Several(str):
    """A list, as text. It is kept, and no model may read it."""


def _single(value: Any) -> Value:
    if str(value) in ("True", "False"):
        return str(value).lower()
    if str(value) in ("NaT", "<NA>"):  # pandas' ways to say missing
        return None
    if isinstance(value, Real | Decimal):
        return int(value) if isinstance(value, Integral) else float(str(value))
    is_text = isinstance(value, str | date | time) or not isinstance(value, Iterable)
    return str(value) if is_text else _Several(value)


def _checked(what: str, names: list[str], given: list[Any], found: list[Any], role: str = "") -> list[Any]:
    """With a `role`, none may be missing."""
    for at, (value, read) in enumerate(zip(given, found, strict=True)):
        if type(value) is _Several or (type(value) is str and "\0" in value.strip("\0")):
            read = Unreadable("is not a single value", "Send text, a number or null")
        elif role and (read is None or value is None):
            read = Unreadable(f"leaves it without {role}", "Give one")
        if type(read) is Unreadable:
            shown = "null" if value is None else quoted(" ".join(map(str, value)) if type(value) is tuple else value)
            raise DataError(f"{what}[{at}]: {shown} in {', '.join(map(quoted, names))} {read.reason}. {read.cure}.")
    return found
