"""The named columns of a table, as numbers, text and times: the same for events, side tables and label files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from txnflow.config.data import Column, DataConfig
from txnflow.data.headers import quoted
from txnflow.data.parsing.numbers import NumberSurvey, decimal_mark, read_number, survey_numbers
from txnflow.data.parsing.text import (
    MISSING,
    find_words,
    mark_clean_columns,
    present,
    read_text,
    space_format,
    with_spellings,
)
from txnflow.data.parsing.timestamps import TimeColumns, is_placeholder, read_time
from txnflow.data.table import RowParser, Table


@dataclass(frozen=True)
class Columns:
    """Columns to parse, with the formats that a survey of their values found."""

    table: Table
    """With the spellings of missing that are values in it."""
    columns: Sequence[Column]
    surveys: Mapping[str, NumberSurvey]
    formats: dict[str, str]
    """What was detected, as in `TableFacts.formats`."""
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
        """`keys` are the columns that identify a row. A model's `formats` settle what the table leaves open."""
        texts = [*keys, *(column.name for column in columns if not column.is_number)]
        table = mark_clean_columns(table, texts)
        words = _words(table, texts, keys, formats)
        for column in columns if formats is None else ():
            if listed := _listed_words(column):
                words[column.name] = sorted(listed.union(words[column.name]))
        table = with_spellings(table, words, folds_spaces=bool(space_format(formats)))
        surveys = survey_numbers(table, list(dict.fromkeys(column.name for column in columns if column.is_number)))
        detected = dict(space_format(formats))
        warnings = []
        for name, survey in surveys.items():
            key = f"decimal:{name}"
            if mark := decimal or decimal_mark(table, name, surveys, (formats or {}).get(key)):
                detected[key] = mark
            if len(survey.currencies) > 1:
                examples = f"{min(survey.currencies)} and {max(survey.currencies)}"
                warnings.append(
                    f"Column {quoted(name)} has several currencies, such as {examples}. They are not converted."
                )
        detected |= {f"text:{name}": " ".join(kept) for name, kept in words.items() if kept}
        return cls(table, columns, surveys, detected, warnings)

    def select(self, parser: RowParser) -> list[str]:
        return [f"{self._read(parser, column)} AS {column.alias}" for column in self.columns]

    def _read(self, parser: RowParser, column: Column) -> str:
        if not column.is_number:
            return read_text(parser, column.name)
        mark = self.formats.get(f"decimal:{column.name}", "point")
        return read_number(parser, column.name, mark, self.surveys[column.name].plain)


def _words(
    table: Table, names: list[str], keys: Sequence[str], formats: Mapping[str, str] | None
) -> dict[str, list[str]]:
    """The spellings of missing that are values, by column. A model reads them as its training did."""
    if formats is not None:
        return {name: formats.get(f"text:{name}", "").split() for name in names}
    # "nan" and "None" are also what a careless cast leaves, and as keys they would give strangers one history.
    words = find_words(table, names)
    return {name: [word for word in words[name] if word == "NA" or name not in keys] for name in names}


def _listed_words(column: Column) -> set[str]:
    """The spellings of missing that the config lists for a column, in the usual letter cases."""
    listed = [word for word in map(str.strip, column.listed) if word and word.lower() in MISSING]
    return {spelling for word in listed for spelling in (word, word.lower(), word.upper(), word.capitalize())}


def other_time(name: str, time_format: str | None, setting: str, data: DataConfig) -> TimeColumns:
    """A time in another file than the events', spelt as theirs unless `setting` says otherwise."""
    time = TimeColumns([name], time_format or data.time_format, data.timezone)
    return replace(time, setting=setting) if time_format or not data.time_format else time


def read_time_or_null(parser: RowParser, time: TimeColumns, order: str | None) -> str:
    given = present(parser, time.names[0])
    earlier_faults = len(parser.faults)
    value = read_time(parser, time, order)
    excuse_faults(parser, earlier_faults, f"{given} IS NULL")
    return value


def read_valid_from(parser: RowParser, time: TimeColumns, order: str | None) -> str:
    """A placeholder such as 1900-01-01 means always, as an empty value does, and one such as 9999-12-31 never."""
    earlier_faults = len(parser.faults)
    value = read_time_or_null(parser, time, order)
    excuse_faults(parser, earlier_faults, is_placeholder(value))
    return parser.let(f"CASE WHEN NOT ({is_placeholder(value)} AND {value} < 0) THEN {value} END")


def excuse_faults(parser: RowParser, first: int, condition: str) -> None:
    """The faults from number `first` on do not apply to a row that meets the condition."""
    parser.faults[first:] = [
        replace(fault, condition=f"NOT ({condition}) AND ({fault.condition})") for fault in parser.faults[first:]
    ]
