"""Single values, read as they would be in a file.

The files' own SQL reads them, as prepared statements. That takes milliseconds, so plain spellings are read in Python,
and a test holds the two equal.
"""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from typing import Any
from zoneinfo import ZoneInfo

from txnflow.config.data import MICROSECONDS_PER_UNIT, LabelValues
from txnflow.data.database import Connection, literal
from txnflow.data.fraud_labels import read_label
from txnflow.data.parsing.numbers import LARGEST, read_number
from txnflow.data.parsing.text import MISSING, read_text
from txnflow.data.parsing.timestamps import ORDERS, TimeColumns, read_time
from txnflow.data.table import Batch, RowParser, SourceColumn
from txnflow.features.periods import microseconds

Value = str | int | float | None
_NOT_PLAIN = object()
_REMEMBERED = 20_000
_STATEMENTS = count()
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_PLAIN_TEXT = re.compile(r"[0-9A-Za-z]([ -*\-/-~]{0,200}[0-9A-Za-z])?")
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,15}(\.[0-9]{1,2})?")
_PLAIN_COUNT = re.compile(r"[0-9]{1,16}")
_PLAIN_PATTERN = re.compile(r"(%[YmdHMS][-/.: T])+%[YmdHMS]")
_ISO = re.compile(r"(?a)\d{4}-\d\d-\d\d([ T]([01]\d|2[0-3]):\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+](0\d|1[0-4]):[0-5]\d)?)?")


@dataclass(frozen=True)
class Unreadable:
    reason: str
    """Completes `"value" in "name" ...`."""
    cure: str = "Correct it"


class _Statement:
    """One way to read some columns, on lists of values."""

    def __init__(
        self, con: Connection, names: list[str], words: Sequence[str], read: Callable[[RowParser], str]
    ) -> None:
        columns = {name: SourceColumn(f"v{at}", typed=f"t{at}", words=tuple(words)) for at, name in enumerate(names)}
        given = (
            f"unnest(${2 * at + 1}::VARCHAR[]) AS v{at}, unnest(${2 * at + 2}::BOOLEAN[]) AS t{at}"
            for at in range(len(names))
        )
        self._con, self._read, self._name = con, read, ""
        self._reading = RowParser(Batch(f"SELECT {', '.join(given)}, NULL AS problem", columns))

    def __call__(self, rows: list[tuple[Value, ...]]) -> list[Any]:
        if not self._name:
            query = self._reading.select(self._read(self._reading), self._reading.first_fault())
            self._con.execute(f"PREPARE {(name := f'read_{next(_STATEMENTS)}')} AS {query}")
            self._name = name
        # EXECUTE takes no bound values, and a query that does is planned anew each time.
        lists = (
            f"[{', '.join(literal(None if value is None else str(value)) for value in column)}]::VARCHAR[], "
            f"{[isinstance(value, int | float) for value in column]}::BOOLEAN[]"
            for column in zip(*rows, strict=True)
        )
        found = self._con.execute(f"EXECUTE {self._name}({', '.join(lists)})").fetchall()
        faults = [Unreadable(f.reason, f.cure.replace("Fix the row", "Correct it")) for f in self._reading.faults]
        return [value if fault is None else faults[fault] for value, fault in found]


class Values:
    """Reads a list of values; of tuples, for a time in several columns. What cannot be read becomes `Unreadable`."""

    def __init__(
        self,
        plainly: Callable[[Any], object],
        ways: Mapping[str, _Statement],
        settle: Callable[[Any, dict[str, Any]], object] | None = None,
    ) -> None:
        """`settle` chooses where the ways disagree."""
        self._plainly, self._ways, self._settle = plainly, ways, settle
        self._known: dict[Hashable, Any] = {}

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        found = {value: self._plainly(value) for value in dict.fromkeys(values)}
        if odd := [value for value, read in found.items() if read is _NOT_PLAIN]:
            self._known = self._known if len(self._known) < _REMEMBERED else {}
            if new := [value for value in odd if value not in self._known]:
                self._known.update(zip(new, self.as_in_a_file(new), strict=True))
            found.update((value, self._known[value]) for value in odd)
        return list(map(found.__getitem__, values))

    def as_in_a_file(self, values: list[Any]) -> list[Any]:
        rows, found = [value if isinstance(value, tuple) else (value,) for value in values], []
        for value, *readings in zip(values, *(way(rows) for way in self._ways.values()), strict=True):
            fit = {way: read for way, read in zip(self._ways, readings, strict=True) if type(read) is not Unreadable}
            disagree = self._settle and len(set(fit.values())) > 1
            found.append(
                self._settle(value, fit) if self._settle and disagree else next(iter(fit.values()), readings[0])
            )
        return found


def texts(con: Connection, name: str, formats: Mapping[str, str]) -> Values:
    def plainly(value: Value) -> object:
        if value is None or type(value) is int:
            return value if value is None else str(value)
        is_plain = type(value) is str and _PLAIN_TEXT.fullmatch(value)
        return value if is_plain and str(value).lower() not in (*MISSING, "true", "false") else _NOT_PLAIN

    words = formats.get(f"text:{name}", "").split()
    return Values(plainly, {"": _Statement(con, [name], words, lambda reading: read_text(reading, name))})


def numbers(con: Connection, name: str, decimal: str | None, formats: Mapping[str, str]) -> Values:
    """A value that shows its decimal mark is read by it. Any other has that of the training table."""

    def plainly(value: Value) -> object:
        if not isinstance(value, str):
            return value if value is None else value + 0.0 if abs(value) < LARGEST / 2 else _NOT_PLAIN
        return float(value) + 0.0 if decimal != "comma" and _PLAIN_NUMBER.fullmatch(value) else _NOT_PLAIN

    def settle(value: str, fit: dict[str, float]) -> object:
        ambiguous = Unreadable(
            "is ambiguous, since its mark may set off thousands or decimals",
            "Send it as a JSON number, or serve with --set data.decimal=point or comma",
        )
        return fit.get(formats.get(f"decimal:{name}", "" if "," in value else "point"), ambiguous)

    def by(mark: str) -> _Statement:
        return _Statement(con, [name], (), lambda reading: read_number(reading, name, mark, False))

    return Values(plainly, {mark: by(mark) for mark in ([decimal] if decimal else ["point", "comma"])}, settle)


def labels(con: Connection, name: str, spellings: LabelValues | None) -> Values:
    statement = _Statement(con, [name], (), lambda reading: read_label(reading, name, spellings))
    return Values(
        lambda value: value if not spellings and value in (None, 0, 1) and type(value) is not float else _NOT_PLAIN,
        {"": statement},
    )


def times(con: Connection, time: TimeColumns, trained: str | None) -> Values:
    """A date such as 03/04/2024 has the `trained` order. Without one, it must show its own."""
    unit, zone = MICROSECONDS_PER_UNIT.get(time.format or ""), ZoneInfo(time.timezone) if time.timezone else UTC
    pattern = time.pattern if time.pattern and _PLAIN_PATTERN.fullmatch(time.pattern) else None

    def plainly(value: object) -> object:
        if unit:
            is_count = isinstance(value, str | int) and _PLAIN_COUNT.fullmatch(str(value))
            return found if is_count and (found := int(str(value)) * unit) < 2**53 else _NOT_PLAIN
        moment = None
        with suppress(ValueError):
            if isinstance(value, str) and not time.format and _ISO.fullmatch(value):
                moment = datetime.fromisoformat(value)
            elif isinstance(value, str) and pattern:
                moment = read if (read := datetime.strptime(value, pattern)).strftime(pattern) == value else None
        if moment is None or not 1980 < moment.year < 2038:
            return _NOT_PLAIN
        moment = moment.replace(tzinfo=moment.tzinfo or zone)
        is_near_a_change_of_clocks = moment.utcoffset() != moment.replace(fold=1).utcoffset()
        return _NOT_PLAIN if is_near_a_change_of_clocks else microseconds(moment - _EPOCH)

    def settle(value: object, fit: dict[str, int]) -> object:
        if "dmy" in fit and "ymd" not in fit and re.search(r"\d\.\d\d?\.\d", str(value)):
            return fit["dmy"]  # where dates are written with points, the month never comes first
        return Unreadable(
            "is ambiguous, since its day or its month may come first",
            f"Send it as 2024-03-31T12:00:00Z, or serve with --set {time.setting}=PATTERN",
        )

    def by(order: str) -> _Statement:
        return _Statement(con, time.names, (), lambda reading: read_time(reading, time, order or None))

    orders = [""] if time.format else [trained] if trained else list(ORDERS)
    return Values(plainly, {order: by(order) for order in orders}, settle)
