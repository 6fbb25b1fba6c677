"""The named columns of a table, as numbers, text and times: the same for events, side tables and label files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from txnflow.config.data import Column, DataConfig
from txnflow.data.headers import quoted
from txnflow.data.parsing.numbers import NumberSurvey, decimal_mark, read_number, survey_numbers
from txnflow.data.parsing.text import find_words, present, read_text, with_words
from txnflow.data.parsing.timestamps import TimeColumns, read_time
from txnflow.data.table import RowParser, Table


@dataclass(frozen=True)
class Columns:
    table: Table
    """With the spellings of missing that are values in it."""
    columns: Sequence[Column]
    marks: Mapping[str, NumberSurvey]
    formats: dict[str, str]
    """What was detected, as in `Loaded.formats`."""
    warnings: list[str]

    @classmethod
    def survey(
        cls,
        table: Table,
        columns: Sequence[Column],
        keys: Sequence[str],
        decimal: str | None,
        formats: Mapping[str, str] | None,
    ) -> Self:
        """`keys` name whose row it is. `formats` are a model's, and settle what the table leaves open."""
        words = _words(table, [*keys, *(column.name for column in columns if not column.is_number)], keys, formats)
        table, numbers = with_words(table, words), [column.name for column in columns if column.is_number]
        marks, found, warnings = survey_numbers(table, list(dict.fromkeys(numbers))), {}, []
        for name in marks:
            key = f"decimal:{name}"
            if mark := decimal or decimal_mark(table, name, marks, (formats or {}).get(key)):
                found[key] = mark
            if len(signs := sorted(marks[name].currencies)) > 1:
                warnings.append(
                    f"Column {quoted(name)} has several currencies, such as {signs[0]} and {signs[-1]}. "
                    "They are not converted."
                )
        found |= {f"text:{name}": " ".join(kept) for name, kept in words.items() if kept}
        return cls(table, columns, marks, found, warnings)

    def select(self, reading: RowParser) -> list[str]:
        return [f"{self._read(reading, column)} AS {column.alias}" for column in self.columns]

    def _read(self, reading: RowParser, column: Column) -> str:
        if not column.is_number:
            return read_text(reading, column.name)
        mark = self.formats.get(f"decimal:{column.name}", "point")
        return read_number(reading, column.name, mark, self.marks[column.name].plain)


def _words(
    table: Table, names: list[str], keys: Sequence[str], formats: Mapping[str, str] | None
) -> dict[str, list[str]]:
    """The spellings of missing that are values, by column. A model reads them as its training did."""
    if formats is not None:
        return {name: formats.get(f"text:{name}", "").split() for name in names}
    # "nan" and "None" are also what a careless cast leaves, and as keys they would give strangers one history.
    found = find_words(table, names)
    return {name: [word for word in found[name] if word == "NA" or name not in keys] for name in names}


def other_time(name: str, time_format: str | None, setting: str, data: DataConfig) -> TimeColumns:
    """A time in another file than the events', spelt as theirs unless `setting` says otherwise."""
    time = TimeColumns([name], time_format or data.time_format, data.timezone)
    return replace(time, setting=setting) if time_format or not data.time_format else time


def read_time_or_null(reading: RowParser, time: TimeColumns, order: str | None) -> str:
    given, before = present(reading, time.names[0]), len(reading.faults)
    value = read_time(reading, time, order)
    excuse_faults(reading, before, f"{given} IS NULL")
    return value


def excuse_faults(reading: RowParser, first: int, condition: str) -> None:
    """In a row that meets the condition, the faults from number `first` on are none."""
    reading.faults[first:] = [
        replace(fault, condition=f"NOT ({condition}) AND ({fault.condition})") for fault in reading.faults[first:]
    ]
