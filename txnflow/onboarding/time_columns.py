"""Which columns hold the time, and in what format."""

import math
from dataclasses import replace

from txnflow.config.data import MICROSECONDS_PER_UNIT
from txnflow.data.database import one
from txnflow.data.headers import quoted
from txnflow.data.parsing.date_order import AmbiguousTime, date_order, likely_units
from txnflow.data.parsing.timestamps import TimeColumns, read_time
from txnflow.data.table import Table
from txnflow.errors import DataError
from txnflow.features.periods import DAY, HOUR
from txnflow.onboarding import names
from txnflow.onboarding.draft import Draft
from txnflow.onboarding.sample import ColumnProfile, create_table

_TYPICAL_HISTORY = 120 * DAY
_PART_MAXIMUMS = {"year": 2199, "month": 12, "day": 31, "minute": 59, "second": 60}
_DATE_NUMBERS = {"excel": "a spreadsheet's serial dates", "julian": "Julian days"}
_UNIT_WORDS = {
    "day": "day days",
    "hour": "hour hours",
    "minute": "minute minutes",
    "s": "second seconds sec secs",
    "ms": "ms millis milliseconds",
}


def time_columns(draft: Draft) -> TimeColumns:
    return TimeColumns(draft.columns("time"), draft.data.get("time_format"), draft.data.get("timezone"))


def propose_time(draft: Draft, sample: Table, profiles: dict[str, ColumnProfile]) -> None:
    """The column or columns with the date, or with a count of time."""
    if "time" in draft.fixed_keys:
        return
    usable = [column for column in profiles.values() if column.present >= column.rows / 2]
    plausible = [column for column in usable if not names.mentions(column.name, names.OTHER_TIME)]
    calendar = time_part(plausible, "year") + time_part(plausible, "month") + time_part(plausible, "day")
    named = [column for column in plausible if names.mentions(column.name, names.TIME)]
    numeric = [column for column in named if column.is_numeric and column.distinct > 1]
    numeric.sort(
        key=lambda column: (not _units(column) and not _is_yymmdd(column), not column.is_complete, -column.distinct)
    )
    unreadable = [column for column in plausible if looks_like_time(column) and not column.is_date]
    counted = [column for column in plausible if column.shares["day and clock"] > 0.9]
    counted = [column for column in counted if not names.mentions(column.name, names.SPAN)]
    is_epoch = numeric and _units(numeric[0])
    if dates := _dates(plausible):
        chosen = _with_clock(sample, dates[0], [*dates[1:], *numeric])
        several = len(dates) > 1 or chosen != dates[0] or any(column.shares["timestamp"] > 0.5 for column in unreadable)
        guess = "the table has several times; this should be when the event happened"
        draft.propose("time", [chosen.name], guess if several else None)
    elif len(calendar) == 3:
        draft.propose("time", [column.name for column in calendar])
    elif counted and not is_epoch:
        draft.propose("time", [max(counted, key=lambda column: (column in named, column.distinct)).name])
    elif unreadable and not is_epoch:
        column = min(unreadable, key=lambda column: (column not in named, -column.distinct))
        has_fixed_zone = "timezone" in draft.fixed_keys and column.shares["zoned"] > 0.5
        if "time_format" not in draft.fixed_keys and not has_fixed_zone:
            raise DataError(
                f"Column {quoted(column.name)} of {sample.name} may say when an event happened, but "
                f"{quoted(column.unreadable_example)} cannot be read as a time. Give its pattern with "
                '--set data.time_format=PATTERN, such as "%d/%m/%Y %H:%M", where other text stands for itself, and its '
                "zone with --set data.timezone=ZONE; or name another column with --set data.time=COLUMN."
            )
        draft.propose("time", [column.name])
    elif numeric:
        is_plain = names.has_only(numeric[0].name, f"{names.TIME} {names.TIME_QUALIFIERS}")
        draft.propose("time", [numeric[0].name], None if is_plain else "its name may mean something else")
    elif dates := _dates(usable):
        draft.propose("time", [dates[0].name], "its name suggests another time than the event's")


def looks_like_time(column: ColumnProfile) -> bool:
    """Text with a date in it, whether or not it can be read."""
    if column.number_share > 0.5 or column.shares["clock"] > 0.5:
        return False
    is_named = names.is_just(column.name, names.TIME, names.TIME_QUALIFIERS) and column.shares["digit"] > 0.5
    return is_named or column.date_share > 0.2 or min(column.shares["date"], column.shares["timestamp"]) > 0.5


def time_part(columns: list[ColumnProfile], part: str) -> list[ColumnProfile]:
    """The column, if there is one, that holds the year, the minute or the like."""
    named = [column for column in columns if names.is_just(column.name, part, names.TIME_QUALIFIERS)]
    integers = [column for column in named if column.is_integer and column.is_numeric]
    return [column for column in integers if column.maximum <= _PART_MAXIMUMS[part]][:1]


def _dates(columns: list[ColumnProfile]) -> list[ColumnProfile]:
    """The date columns, the likeliest first. One that lies on a single day is a clock stored as a timestamp."""

    def rank(column: ColumnProfile) -> tuple[int, ...]:
        return not column.is_complete, column.days == 1, not names.mentions(column.name, names.EVENT), -column.distinct

    return sorted((column for column in columns if column.is_date), key=rank)


def _with_clock(sample: Table, day: ColumnProfile, others: list[ColumnProfile]) -> ColumnProfile:
    """A column that has the same days, give or take a zone, and their times too; else `day` itself."""
    if day.distinct != day.days:
        return day
    for other in others:
        unit = next((MICROSECONDS_PER_UNIT.get(unit) for unit in _units(other)), None)
        if other.distinct > day.distinct and other.present >= day.present and (other.is_date or unit):
            time = "other.date" if other.is_date else f"other.number * {unit}"
            (share,) = one(
                sample.con,
                f"""SELECT avg(({time} - day.date BETWEEN {-14 * HOUR} AND {DAY + 14 * HOUR})::INTEGER)
                FROM {day.table} day JOIN {other.table} other USING (position)""",
            )
            if (share or 0) > 0.95:
                return other
    return day


def propose_time_format(draft: Draft, sample: Table, profiles: dict[str, ColumnProfile]) -> None:
    """Propose `time_format` where the reader would ask for it, and create `times(position, time)`."""
    time = time_columns(draft)
    order = None
    first = profiles[time.names[0]]
    if len(time.names) > 1 and _units(first) == ["excel"]:
        draft.propose("time_format", *_guess_format(first))
    try:
        order = date_order(sample, time_columns(draft), None)
    except AmbiguousTime as error:
        if len(time.names) == 1 and first.number_share > 0.5:
            draft.propose("time_format", *_guess_format(first))
        elif not error.formats:
            raise
        elif len(error.formats) == 1:
            draft.propose("time_format", error.formats[0], "the number before the clock is read as a count of days")
        else:
            # Read the wrong way round, the days of one month spread over a year.
            spans = {pattern: read_times(sample, replace(time, format=pattern), None) for pattern in error.formats}
            chosen, *others = sorted(spans, key=spans.__getitem__)
            draft.propose("time_format", chosen, f"the dates also fit {' and '.join(others)}")
    read_times(sample, time_columns(draft), order)


def _units(column: ColumnProfile) -> list[str]:
    return [unit for unit in likely_units(column.minimum) if unit in likely_units(column.maximum)]


def _is_yymmdd(column: ColumnProfile) -> bool:
    return column.shares["yymmdd"] > 0.99 and column.maximum > 9999


def _guess_format(column: ColumnProfile) -> tuple[str, str]:
    """A `time_format` for a column of numbers, and the reason for it."""
    if _is_yymmdd(column):
        return "%y%m%d", "six digits, read as year, month and day"
    likely = _units(column)
    if likely:
        return likely[0], f"the numbers look like {_DATE_NUMBERS.get(likely[0], 'this unit since 1970')}"
    guess = "a number's unit cannot be known; it is one of day, hour, minute, s and ms"
    for unit, spellings in _UNIT_WORDS.items():
        if names.mentions(column.name, spellings):
            return unit, guess
    span = max(column.maximum - column.minimum, 1)
    units = ("day", "hour", "s", "ms")
    return min(units, key=lambda unit: abs(math.log(span * MICROSECONDS_PER_UNIT[unit] / _TYPICAL_HISTORY))), guess


def read_times(sample: Table, time: TimeColumns, order: str | None, table: str = "times") -> int:
    """Create `table(position, time)`, and return the span of its times."""
    create_table(sample, table, lambda parser: f"{read_time(parser, time, order)} AS time")
    return one(sample.con, f"SELECT coalesce(max(time) - min(time), 0) FROM {table}")[0]
