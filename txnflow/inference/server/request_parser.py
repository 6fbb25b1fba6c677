"""Parsing a request into events and labels, and stored events into a model's columns."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from functools import lru_cache
from itertools import compress, repeat
from numbers import Integral, Real
from typing import Any

import numpy as np

from txnflow.config.data import Column, DataConfig
from txnflow.data.amounts import amount_problem, product_of
from txnflow.data.database import Connection
from txnflow.data.headers import loose, match_columns, quoted
from txnflow.data.parsing.columns import other_time
from txnflow.data.parsing.timestamps import TimeColumns
from txnflow.data.row_filter import RowFilter
from txnflow.errors import DataError, did_you_mean
from txnflow.features.periods import NEVER
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.server.label_revisions import AFTER_DELAY, LabelReport, LabelRevision
from txnflow.inference.server.side_tables import SideTables, columns_by_join, with_target_columns
from txnflow.inference.server.state import Event
from txnflow.inference.server.target_labels import PatchedEvent, TargetLabelParser
from txnflow.inference.server.values import (
    InvalidValue,
    Value,
    ValueParser,
    label_parser,
    number_parser,
    text_parser,
    time_parser,
)

Row = dict[str, Value]
ParsedEvent = tuple[Event | None, str | int]
"""An event, or None if `data.where` leaves it out, and its id as it was sent."""
_LONGEST_PARENT = 200


class RequestParser:
    def __init__(self, con: Connection, model: StoredModel, data: DataConfig) -> None:
        assert data.id
        self._data = data
        self._id = data.id
        self._model_columns = data.source_columns
        self._is_product = {column.alias: data.is_product(column) for column in data.columns}
        """For each of the model's columns, whether it is the amount as a product of other columns."""
        formats = model.info.formats
        for target in model.targets.values():
            formats = target.spec.formats | formats
        self.formats = formats
        supplied = columns_by_join(model, data)
        keys = [name for join, columns in zip(data.joins, supplied, strict=True) if columns for name in join.key]
        self._joined = [name for columns in supplied for name in columns]
        columns = with_target_columns(model, data).source_columns
        texts = [
            data.id,
            *data.entity,
            *data.where,
            *keys,
            *(column.name for column in columns if not column.is_number),
        ]
        numbers = [column.name for column in columns if column.is_number]
        self._texts = {name: text_parser(con, name, formats, is_id=name == data.id) for name in texts}
        self._numbers = {name: number_parser(con, name, data.decimal, formats) for name in numbers}
        names = dict.fromkeys([*texts, *data.time, *numbers])
        self.target_labels = {name: TargetLabelParser(con, task) for name, task in model.event_targets.items()}
        self.label_columns = [parser.column for parser in self.target_labels.values()]
        self.required_columns = [name for name in names if name not in (*self._joined, *self.label_columns)]
        self.known_columns = list(dict.fromkeys([*self.required_columns, *self._joined, *self.label_columns]))
        """The columns that the model and its targets read, whether required or not."""
        self._matched = list(dict.fromkeys([*self.known_columns, *filter(None, [data.label])]))
        self._inputs = list(dict.fromkeys([*(column.name for column in data.source_columns), *keys, *self._joined]))
        self._row_filter = RowFilter.of(data)
        self._time = time_parser(con, TimeColumns(data.time, data.time_format, data.timezone), formats.get("time"))
        self._configured_labels = label_parser(con, "label", data.label_values)
        self._standard_labels = label_parser(con, "label", None)
        time_format = data.label_file.time_format if data.label_file else None
        known_at = other_time("known_at", time_format, "data.label_file.time_format", data)
        self._known_at = time_parser(con, known_at, formats.get("known_at") or formats.get("time"))
        self.keep([])

    def keep(self, columns: Sequence[str]) -> None:
        """From now on an event's row has these columns beside the model's. All others are dropped."""
        self._kept = list(dict.fromkeys([*self._matched, *columns]))
        self._parents = parents_of(self._kept)
        self._cached_keys_by_column = lru_cache(64)(self._keys_by_column)

    def events(self, objects: Sequence[object], side_tables: SideTables) -> list[ParsedEvent]:
        """An event's `row` is normalised, so that it always parses the same way."""
        data = self._data
        rows = [self._row(f"events[{index}]", event) for index, event in enumerate(objects)]
        indices = list(range(len(rows)))

        def parse(names: list[str], parser: ValueParser, required: str = "") -> list[Any]:
            raw = [row.get(names[0]) if len(names) == 1 else tuple(row[name] for name in names) for row in rows]
            return _validated("events", names, raw, parser(raw), required, indices)

        ids = parse([self._id], self._texts[self._id], "an id")
        sent_ids = [row[self._id] for row in rows]
        echoed_ids = [sent if isinstance(sent, str | int) else id for sent, id in zip(sent_ids, ids, strict=True)]
        if data.where:  # As in a file, the other values of a filtered row need not be valid.
            filter_values = zip(*(parse([name], self._texts[name]) for name in data.where), strict=True)
            is_kept = [self._row_filter.keeps(dict(zip(data.where, values, strict=True))) for values in filter_values]
            indices = list(compress(indices, is_kept))
            rows = list(compress(rows, is_kept))
            ids = list(compress(ids, is_kept))
        entities = _entity_names([parse([name], self._texts[name], "an entity") for name in data.entity])
        times = parse(data.time, self._time, "a time")
        labels = parse([data.label], self._configured_labels) if data.label else [None] * len(rows)
        normalised = {name: parse([name], parser) for name, parser in self._texts.items()}
        for of_target in self.target_labels.values():
            if not of_target.is_number:
                spellings = normalised[of_target.column]
                _validated("events", [of_target.column], spellings, of_target.checked(spellings), "", indices)
        for name, parser in self._numbers.items():
            normalised[name] = parse([name], parser)
            if name in self._texts:  # Only the original spelling gives both the text and the number.
                del normalised[name]
        for name in normalised.keys() - set(data.time):
            for row, value in zip(rows, normalised[name], strict=True):
                if name in row and not (type(row[name]) is str and str(row[name]).isdigit()):  # 01234 may be a code.
                    row[name] = value
        if data.currency or any(self._is_product.values()):
            columns = self._source_columns(rows, times, side_tables, set())
            for index, values in zip(indices, _by_row(columns), strict=True):
                if problem := amount_problem(data, values, self.formats):
                    raise DataError(f"events[{index}] {problem}.")
        events = dict(
            zip(indices, map(Event, repeat(0), ids, entities, times, labels, repeat(None), rows), strict=True)
        )
        return [(events.get(index), id) for index, id in enumerate(echoed_ids)]

    def amount(self, row: Row) -> float | None:
        """In the event's own currency, so that a retry has the same whatever has become of the rates."""
        names = filter(None, [self._data.amount, self._data.quantity])
        factors = [self._numbers[name]([row.get(name)])[0] for name in names]
        return math.prod(factors) if factors and all(type(factor) is float for factor in factors) else None

    def labels(self, objects: Sequence[object], target: str | None) -> tuple[list[LabelReport], list[PatchedEvent]]:
        """Those of fraud, and those of targets. `target` is that of a label that names none."""
        rows = [flatten(f"labels[{index}]", label) for index, label in enumerate(objects)]
        indices_by_target: dict[Value, list[int]] = {}
        for index, row in enumerate(rows):
            for key in row.keys() - {"id", "label", "known_at", "target"}:
                raise DataError(
                    f"labels[{index}] has {quoted(key)}. A label has id, label and, if you like, known_at and target."
                )
            indices_by_target.setdefault(row.get("target") or target, []).append(index)
        raw_ids, raw_labels, raw_times = ([row.get(key) for row in rows] for key in ("id", "label", "known_at"))
        ids = _validated("labels", ["id"], raw_ids, self._texts[self._id](raw_ids), "an id")
        parsed_times = zip(raw_times, self._known_at(raw_times), strict=True)
        times = [AFTER_DELAY if raw is None else time for raw, time in parsed_times]
        _validated("labels", ["known_at"], raw_times, times)

        reports = []
        patches: dict[int, PatchedEvent] = {}
        for name, indices in indices_by_target.items():
            raw = [raw_labels[index] for index in indices]
            if name is None:
                for index, label in zip(indices, self._fraud_labels(raw, indices), strict=True):
                    reports.append((ids[index], LabelRevision(label, times[index])))
                continue
            parser = self.target_labels[self.event_target(str(name))]
            values = _validated("labels", ["label"], raw, self._parser_of(parser)(raw), "a label", indices)
            labels = _validated("labels", ["label"], raw, parser.as_stored(values), "a label", indices)
            for index, label in zip(indices, labels, strict=True):
                patches[index] = ids[index], {parser.column: label, parser.known_at_column: raw_times[index]}
        return reports, [patches[index] for index in sorted(patches)]

    def _fraud_labels(self, raw: list[Value], indices: list[int]) -> list[int]:
        if self.target_labels and not self._data.labelled:
            names = " or ".join(map(quoted, self.target_labels))
            raise DataError(f'The model has no fraud labels. Say whose labels these are, with "target": {names}.')
        readings = zip(self._configured_labels(raw), self._standard_labels(raw), strict=True)
        labels = [standard if configured is None else configured for configured, standard in readings]
        return _validated("labels", ["label"], raw, labels, "a label", indices)

    def event_target(self, name: str) -> str:
        """The name, if it is that of a target with a label for each event."""
        if name not in self.target_labels:
            known = f"Those are {', '.join(self.target_labels)}." if self.target_labels else "It has none."
            raise DataError(
                f"{quoted(name)} is none of the model's targets with an event_label. {known} "
                "For a target on entities, use POST /targets/NAME."
            )
        return name

    def _parser_of(self, labels: TargetLabelParser) -> ValueParser:
        return (self._numbers if labels.is_number else self._texts)[labels.column]

    def stored_labels(
        self, rows: Sequence[Row], times: Sequence[int], side_tables: SideTables
    ) -> Iterator[tuple[np.ndarray, list[int]]]:
        """For each target on events: the rows' labels as numbers, and when each was reported, if that was said."""
        for parser in self.target_labels.values():
            column = Column("label", parser.column, "", parser.is_number)
            values = self._source_columns(rows, times, side_tables, set(), [column])["label"]
            raw_times = [row.get(parser.known_at_column) for row in rows]
            reported = zip(raw_times, self._known_at(raw_times) if any(raw_times) else raw_times, strict=True)
            yield parser.numbers(values), [time if raw and type(time) is int else -NEVER for raw, time in reported]

    def entities(self, rows: list[Row], keys: list[str]) -> list[str]:
        """`keys` are what the rows call the columns of `data.entity`. Their other columns must hold single values."""
        for key in set().union(*rows):
            raw = [row.get(key) for row in rows]
            _validated("entities", [key], raw, raw)
        columns = []
        for name, key in zip(self._data.entity, keys, strict=True):
            raw = [row.get(key) for row in rows]
            columns.append(_validated("entities", [key], raw, self._texts[name](raw), "an entity"))
        return _entity_names(columns)

    def columns(
        self, rows: Sequence[Row], times: Sequence[int], side_tables: SideTables, incomplete: set[str]
    ) -> dict[str, list[Any]]:
        """The model's columns by alias. One that is absent or has invalid values is added to `incomplete`."""
        columns = self._source_columns(rows, times, side_tables, incomplete)
        return {
            alias: [product_of(self._data, values) for values in _by_row(columns)] if is_product else columns[alias]
            for alias, is_product in self._is_product.items()
        }

    def _source_columns(
        self,
        rows: Sequence[Row],
        times: Sequence[int],
        side_tables: SideTables,
        incomplete: set[str],
        labels: Sequence[Column] = (),
    ) -> dict[str, list[Any]]:
        """Those of the model, or else the `labels`."""
        keys = set().union(*rows)
        raw = {}
        for name in [*self._inputs, *(column.name for column in labels)]:
            raw[name] = [row.get(name) for row in rows]
            for key in keys.difference(self._matched):
                if loose(key) == loose(name):  # It was stored under its sent name, before any model read it.
                    pairs = zip(rows, raw[name], strict=True)
                    raw[name] = [value if name in row else row.get(key, value) for row, value in pairs]
                    keys.add(name)
            if name not in keys and name not in self._joined:
                incomplete.add(name)

        def parse(name: str, is_number: bool = False) -> list[Any]:
            values = (self._numbers if is_number else self._texts)[name](raw[name])
            if InvalidValue not in set(map(type, values)):
                return values
            incomplete.add(name)
            return [None if type(value) is InvalidValue else value for value in values]

        side_tables.fill(raw, times, parse)
        return {column.alias: parse(column.name, column.is_number) for column in labels or self._model_columns}

    def _row(self, location: str, event: object) -> Row:
        row = flatten(location, event, self._parents)
        try:
            return {name: row[key] for name, key in self._cached_keys_by_column(tuple(row)).items()}
        except DataError as error:
            raise DataError(f"{location}{error}") from None

    def _keys_by_column(self, keys: tuple[str, ...]) -> dict[str, str]:
        """For each column that is kept, the key that holds it. A key may spell its name loosely."""
        keys_by_column = {}
        for name, position in zip(self._kept, match_columns(keys, self._kept, ""), strict=True):
            if position is not None:
                keys_by_column[name] = keys[position]
            elif name in self.required_columns:
                suggestion = did_you_mean(name, map(quoted, set(keys) - set(self._matched)), 0.6)
                required = ", ".join(map(quoted, self.required_columns))
                raise DataError(
                    f" has no {quoted(name)}.{suggestion} Send each of {required}, "
                    "with null for a value that is missing."
                )
        return keys_by_column


def _by_row(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _entity_names(columns: list[list[str]]) -> list[str]:
    if len(columns) == 1:
        return columns[0]
    escaped = [[part.replace("\\", "\\\\").replace("|", "\\|") for part in column] for column in columns]
    return list(map("|".join, zip(*escaped, strict=True)))


def parents_of(columns: Iterable[str]) -> set[str]:
    """The nested objects that may hold these columns, such as `outer` for `outer.inner`, spelt loosely."""
    return {loose(name[:end]) for name in columns for end, character in enumerate(name) if character == "."}


def flatten(location: str, event: object, parents: Collection[str] = (), prefix: str = "") -> Row:
    """A nested key becomes the column `outer.inner`. Only `parents` are opened, so no row outgrows its request."""
    if not isinstance(event, Mapping):
        raise DataError(f'{location} is not a plain object. Send each as {{"column": value, ...}}.')
    row: Row = {}
    for key, value in event.items():
        name = f"{prefix}{key}"
        if value is None or type(value) in (str, int, float):
            row[name] = value
        elif isinstance(value, Mapping) and len(name) <= _LONGEST_PARENT and loose(name) in parents:
            row |= flatten(location, value, parents, f"{name}.")
        else:
            row[name] = _scalar(value)
    return row


class _ListAsText(str):
    """A list or an object. It may be stored with its event, but no model may read it."""


def _scalar(value: Any) -> Value:
    if str(value) in ("True", "False"):
        return str(value).lower()
    if str(value) in ("NaT", "<NA>"):  # These are pandas' missing values.
        return None
    if isinstance(value, Real | Decimal):
        return int(value) if isinstance(value, Integral) else float(str(value))
    is_text = isinstance(value, str | date | time) or not isinstance(value, Iterable)
    return str(value) if is_text else _ListAsText(value)


def _validated(
    location: str, names: list[str], raw: list[Any], parsed: list[Any], required: str = "", indices: Sequence[int] = ()
) -> list[Any]:
    """Return `parsed`, or raise for its first invalid value. `required` names a value that may not be missing.

    `indices` are the values' places in the request, if some were left out.
    """
    for index, value, result in zip(indices or range(len(raw)), raw, parsed, strict=True):
        if type(value) is _ListAsText or (type(value) is str and "\0" in value.strip("\0")):
            result = InvalidValue("is not a single value", "Send text, a number or null")
        elif required and (result is None or value is None):
            result = InvalidValue(f"leaves it without {required}", "Give one")
        if type(result) is InvalidValue:
            text = " ".join(map(str, value)) if type(value) is tuple else value
            shown = "null" if value is None else quoted(text)
            columns = ", ".join(map(quoted, names))
            raise DataError(f"{location}[{index}]: {shown} in {columns} {result.reason}. {result.cure}.")
    return parsed
