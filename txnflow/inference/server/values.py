"""Parsing single values as they would be parsed in a file.

The SQL that parses files parses them too, as prepared statements. That takes milliseconds, so plain spellings have a
fast path in Python. A test checks that the two agree.
"""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count
from typing import Any
from zoneinfo import ZoneInfo

from txnflow.config.data import MICROSECONDS_PER_UNIT, LabelValues
from txnflow.data.database import Connection, literal
from txnflow.data.fraud_labels import read_label
from txnflow.data.parsing.numbers import LARGEST, read_number
from txnflow.data.parsing.text import MISSING, read_text, space_format
from txnflow.data.parsing.timestamps import ORDERS, TimeColumns, read_time
from txnflow.data.table import Batch, RowParser, SourceColumn
from txnflow.errors import override_argument
from txnflow.features.periods import microseconds

Value = str | int | float | None
_NOT_PLAIN = object()
_CACHE_SIZE = 20_000
_LONGEST_CACHED = 200
_STATEMENT_NUMBERS = count()
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_PLAIN_TEXT = re.compile(r"[0-9A-Za-z]([ -*\-/-~]{0,200}[0-9A-Za-z])?")
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,15}(\.[0-9]{1,2})?")
_PLAIN_COUNT = re.compile(r"[0-9]{1,16}")
_PLAIN_PATTERN = re.compile(r"(%[YmdHMS][-/.: T])+%[YmdHMS]")
_ISO = re.compile(r"(?a)\d{4}-\d\d-\d\d([ T]([01]\d|2[0-3]):\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+](0\d|1[0-4]):[0-5]\d)?)?")


@dataclass(frozen=True)
class InvalidValue:
    reason: str
    """Completes `"value" in "name" ...`."""
    cure: str = "Correct it"


class _SqlParser:
    """A prepared statement that parses lists of values in one way."""

    def __init__(self, con: Connection, names: list[str], sql: Callable[[RowParser], str], **spellings: Any) -> None:
        """`spellings` are further fields of `SourceColumn`."""
        columns = {name: SourceColumn(f"v{i}", typed=f"t{i}", **spellings) for i, name in enumerate(names)}
        parameters = (
            f"unnest(${2 * i + 1}::VARCHAR[]) AS v{i}, unnest(${2 * i + 2}::BOOLEAN[]) AS t{i}"
            for i in range(len(names))
        )
        self._con = con
        self._sql = sql
        self._statement = ""
        self._row_parser = RowParser(Batch(f"SELECT {', '.join(parameters)}, NULL AS problem", columns))

    def __call__(self, rows: list[tuple[Value, ...]]) -> list[Any]:
        if not self._statement:
            statement = f"read_{next(_STATEMENT_NUMBERS)}"
            query = self._row_parser.select(self._sql(self._row_parser), self._row_parser.first_fault())
            self._con.execute(f"PREPARE {statement} AS {query}")
            self._statement = statement
        # EXECUTE takes no bound values, and a query that does is planned anew each time.
        lists = (
            f"[{', '.join(literal(None if value is None else str(value)) for value in column)}]::VARCHAR[], "
            f"{[isinstance(value, int | float) for value in column]}::BOOLEAN[]"
            for column in zip(*rows, strict=True)
        )
        results = self._con.execute(f"EXECUTE {self._statement}({', '.join(lists)})").fetchall()
        faults = self._row_parser.faults
        invalid = [InvalidValue(fault.reason, fault.cure.replace("Fix the row", "Correct it")) for fault in faults]
        return [value if fault is None else invalid[fault] for value, fault in results]


@dataclass
class ValueParser:
    """Parses a list of values, or of tuples for a time in several columns. It never raises for an `InvalidValue`."""

    fast_path: Callable[[Any], object]
    sql_parsers: Mapping[str, _SqlParser]
    """One for each format that the values may have."""
    resolve_ambiguity: Callable[[Any, dict[str, Any]], object] | None = None
    _cache: dict[Hashable, Any] = field(default_factory=dict)

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        parsed = {value: self.fast_path(value) for value in dict.fromkeys(values)}
        if unusual := [value for value, result in parsed.items() if result is _NOT_PLAIN]:
            if len(self._cache) >= _CACHE_SIZE:
                self._cache = {}
            if uncached := [value for value in unusual if value not in self._cache]:
                self._cache.update(zip(uncached, self.parse_with_sql(uncached), strict=True))
            for value in unusual:
                parsed[value] = self._cache[value] if len(str(value)) <= _LONGEST_CACHED else self._cache.pop(value)
        return list(map(parsed.__getitem__, values))

    def parse_with_sql(self, values: list[Any]) -> list[Any]:
        rows = [value if isinstance(value, tuple) else (value,) for value in values]
        parsed = []
        for value, *results in zip(values, *(parser(rows) for parser in self.sql_parsers.values()), strict=True):
            by_format = zip(self.sql_parsers, results, strict=True)
            valid = {name: result for name, result in by_format if type(result) is not InvalidValue}
            if self.resolve_ambiguity and len(set(valid.values())) > 1:
                parsed.append(self.resolve_ambiguity(value, valid))
            else:
                parsed.append(next(iter(valid.values()), results[0]))
        return parsed


def text_parser(con: Connection, name: str, formats: Mapping[str, str], is_id: bool = False) -> ValueParser:
    def fast_path(value: Value) -> object:
        if value is None or type(value) is int:
            return value if value is None else str(value)
        is_plain = type(value) is str and _PLAIN_TEXT.fullmatch(value)
        return value if is_plain and str(value).lower() not in (*MISSING, "true", "false") else _NOT_PLAIN

    words = tuple(formats.get(f"text:{name}", "").split())
    folds_spaces = bool(space_format(formats)) and not is_id
    sql_parser = _SqlParser(con, [name], lambda row: read_text(row, name), words=words, folds_spaces=folds_spaces)
    return ValueParser(fast_path, {"": sql_parser})


def number_parser(con: Connection, name: str, decimal: str | None, formats: Mapping[str, str]) -> ValueParser:
    """A value whose decimal mark is ambiguous has that of the training table."""

    def fast_path(value: Value) -> object:
        if value is None:
            return None
        if not isinstance(value, str):
            return value + 0.0 if abs(value) < LARGEST / 2 else _NOT_PLAIN
        return float(value) + 0.0 if decimal != "comma" and _PLAIN_NUMBER.fullmatch(value) else _NOT_PLAIN

    def resolve_ambiguity(value: str, by_mark: dict[str, float]) -> object:
        ambiguous = InvalidValue(
            "is ambiguous, since its mark may set off thousands or decimals",
            f"Send it as a JSON number, or serve with {override_argument('data.decimal=point')} or comma",
        )
        return by_mark.get(formats.get(f"decimal:{name}", "" if "," in value else "point"), ambiguous)

    def sql_parser(mark: str) -> _SqlParser:
        return _SqlParser(con, [name], lambda row: read_number(row, name, mark, False))

    marks = [decimal] if decimal else ["point", "comma"]
    return ValueParser(fast_path, {mark: sql_parser(mark) for mark in marks}, resolve_ambiguity)


def label_parser(con: Connection, name: str, spellings: LabelValues | None) -> ValueParser:
    def fast_path(value: Value) -> object:
        return value if not spellings and value in (None, 0, 1) and type(value) is not float else _NOT_PLAIN

    sql_parser = _SqlParser(con, [name], lambda row: read_label(row, name, spellings))
    return ValueParser(fast_path, {"": sql_parser})


def time_parser(con: Connection, time: TimeColumns, trained_order: str | None) -> ValueParser:
    """A date such as 03/04/2024 is read in `trained_order`. Without one, a date must be unambiguous."""
    unit = MICROSECONDS_PER_UNIT.get(time.format or "")
    zone = ZoneInfo(time.timezone) if time.timezone else UTC
    pattern = time.pattern if time.pattern and _PLAIN_PATTERN.fullmatch(time.pattern) else None

    def fast_path(value: object) -> object:
        if unit:
            is_count = isinstance(value, str | int) and _PLAIN_COUNT.fullmatch(str(value))
            return int(str(value)) * unit if is_count and int(str(value)) * unit < 2**53 else _NOT_PLAIN
        moment = None
        with suppress(ValueError):
            if isinstance(value, str) and not time.format and _ISO.fullmatch(value):
                moment = datetime.fromisoformat(value)
            elif isinstance(value, str) and pattern:
                parsed = datetime.strptime(value, pattern)
                moment = parsed if parsed.strftime(pattern) == value else None
        if moment is None or not 1980 < moment.year < 2038:
            return _NOT_PLAIN
        moment = moment.replace(tzinfo=moment.tzinfo or zone)
        is_near_a_change_of_clocks = moment.utcoffset() != moment.replace(fold=1).utcoffset()
        return _NOT_PLAIN if is_near_a_change_of_clocks else microseconds(moment - _EPOCH)

    def resolve_ambiguity(value: object, by_order: dict[str, int]) -> object:
        if "dmy" in by_order and "ymd" not in by_order and re.search(r"\d\.\d\d?\.\d", str(value)):
            return by_order["dmy"]  # Where dates are written with points, the month never comes first.
        return InvalidValue(
            "is ambiguous, since its day or its month may come first",
            f"Send it as 2024-03-31T12:00:00Z, or serve with {override_argument(f'{time.setting}=PATTERN')}",
        )

    def sql_parser(order: str) -> _SqlParser:
        return _SqlParser(con, time.names, lambda row: read_time(row, time, order or None))

    if time.format:
        return ValueParser(fast_path, {"": sql_parser("")})
    orders = [trained_order] if trained_order else list(ORDERS)
    return ValueParser(fast_path, {order: sql_parser(order) for order in orders}, resolve_ambiguity)
