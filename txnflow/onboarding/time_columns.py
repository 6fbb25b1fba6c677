"""Which columns hold the time, and in what format."""

import math
from dataclasses import replace

from txnflow.config.data import MICROSECONDS_PER_UNIT
from txnflow.data.database import one
from txnflow.data.headers import quoted
from txnflow.data.parsing.date_order import AmbiguousTime, date_order, likely_units
from txnflow.data.parsing.timestamps import TimeColumns, read_time
from txnflow.data.table import RowParser, Table
from txnflow.errors import DataError
from txnflow.features.periods import DAY, HOUR
from txnflow.onboarding import names
from txnflow.onboarding.draft import Draft
from txnflow.onboarding.sample import Facts

_USUAL_HISTORY = 120 * DAY
_UNIT_WORDS = {
    "day": "day days",
    "hour": "hour hours",
    "minute": "minute minutes",
    "s": "second seconds sec secs",
    "ms": "ms millis milliseconds",
}


def time_columns(draft: Draft) -> TimeColumns:
    return TimeColumns(draft.columns("time"), draft.data.get("time_format"), draft.data.get("timezone"))


def propose_time(draft: Draft, sample: Table, facts: dict[str, Facts]) -> None:
    """The column or columns with the date, or with a count of time."""
    if "time" in draft.given:
        return
    usable = [column for column in facts.values() if column.present >= column.rows / 2]
    own = [column for column in usable if not names.mentions(column.name, names.OTHER_TIME)]
    calendar = part(own, "year", 2199) + part(own, "month", 12) + part(own, "day", 31)
    counted = [f for f in own if f.numbers > 0.9 and f.distinct > 1 and names.mentions(f.name, names.TIME)]
    counted.sort(key=lambda f: (not (_units(f) or _is_yymmdd(f)), not f.complete, -f.distinct))
    unread = [column for column in own if looks_like_time(column) and not column.is_date]
    if dates := _dates(own):
        chosen = _with_clock(sample, dates[0], [*dates[1:], *counted])
        several = len(dates) > 1 or chosen != dates[0] or any(column.shapes["moment"] > 0.5 for column in unread)
        doubt = "the table has several times; this should be when the event happened"
        draft.propose("time", [chosen.name], doubt if several else None)
    elif len(calendar) == 3:
        draft.propose("time", [column.name for column in calendar])
    elif unread and not (counted and _units(counted[0])):
        column = min(unread, key=lambda f: (not names.mentions(f.name, names.TIME), -f.distinct))
        if "time_format" not in draft.given and not ("timezone" in draft.given and column.shapes["zoned"] > 0.5):
            raise DataError(
                f"Column {quoted(column.name)} of {sample.name} may say when an event happened, but "
                f"{quoted(column.odd)} cannot be read as a time. Give its pattern with --set data.time_format=PATTERN, "
                'such as "%d/%m/%Y %H:%M", where other text stands for itself, and its zone with '
                "--set data.timezone=ZONE; or name another column with --set data.time=COLUMN."
            )
        draft.propose("time", [column.name])
    elif counted:
        is_plain = names.only(counted[0].name, f"{names.TIME} {names.BESIDE_TIME}")
        draft.propose("time", [counted[0].name], None if is_plain else "its name may mean something else")
    elif dates := _dates(usable):
        draft.propose("time", [dates[0].name], "its name suggests another time than the event's")


def looks_like_time(column: Facts) -> bool:
    """Text with a date in it, whether or not it can be read."""
    if column.numbers > 0.5 or column.shapes["clock"] > 0.5:
        return False
    is_named = names.is_just(column.name, names.TIME, names.BESIDE_TIME) and column.shapes["digit"] > 0.5
    return is_named or column.dates > 0.2 or min(column.shapes["date"], column.shapes["moment"]) > 0.5


def part(columns: list[Facts], word: str, most: int) -> list[Facts]:
    """The column, if there is one, that holds the year, the minute or the like."""
    fitting = (column for column in columns if column.whole and column.numbers > 0.9 and column.most <= most)
    return [column for column in fitting if names.is_just(column.name, word, names.BESIDE_TIME)][:1]


def _dates(columns: list[Facts]) -> list[Facts]:
    # A clock that was stored as a timestamp lies on one day.
    return sorted(
        (column for column in columns if column.is_date),
        key=lambda f: (not f.complete, f.days == 1, not names.mentions(f.name, names.EVENT), -f.distinct),
    )


def _with_clock(sample: Table, day: Facts, others: list[Facts]) -> Facts:
    """A column that has the same days, give or take a zone, and their times too; else `day` itself."""
    for other in others if day.distinct == day.days else ():
        unit = next((MICROSECONDS_PER_UNIT.get(unit) for unit in _units(other)), None)
        if other.distinct > day.distinct and other.present >= day.present and (other.is_date or unit):
            lag = f"{'other.date' if other.is_date else f'other.number * {unit}'} - day.date"
            (share,) = one(
                sample.con,
                f"""SELECT avg(({lag} BETWEEN {-14 * HOUR} AND {DAY + 14 * HOUR})::INTEGER)
                FROM column_{day.index} day JOIN column_{other.index} other USING (position)""",
            )
            if (share or 0) > 0.95:
                return other
    return day


def settle_format(draft: Draft, sample: Table, facts: dict[str, Facts]) -> None:
    """Propose `time_format` where the reader would ask for it, and create `times(position, time)`."""
    time, order = time_columns(draft), None
    first = facts[time.names[0]]
    if len(time.names) > 1 and _units(first) == ["excel"]:
        draft.propose("time_format", *_unit(first))
    try:
        order = date_order(sample, time_columns(draft), None)
    except AmbiguousTime as doubt:
        if len(time.names) == 1 and first.numbers > 0.5:
            draft.propose("time_format", *_unit(first))
        elif not doubt.formats:
            raise
        else:
            # Read the wrong way round, the days of one month spread over a year.
            spans = {pattern: read_times(sample, replace(time, format=pattern), None) for pattern in doubt.formats}
            chosen, *others = sorted(spans, key=spans.__getitem__)
            draft.propose("time_format", chosen, f"the dates also fit {' and '.join(others)}")
    read_times(sample, time_columns(draft), order)


def _units(column: Facts) -> list[str]:
    return [unit for unit in likely_units(column.least) if unit in likely_units(column.most)]


def _is_yymmdd(column: Facts) -> bool:
    return column.shapes["yymmdd"] > 0.99 and column.most > 9999


def _unit(column: Facts) -> tuple[str, str]:
    if _is_yymmdd(column):
        return "%y%m%d", "six digits, read as year, month and day"
    likely = _units(column)
    if likely == ["excel"]:
        return "excel", "the numbers look like a spreadsheet's serial dates"
    if likely:
        return likely[0], "the numbers look like this unit since 1970"
    doubt = "a number's unit cannot be known; it is one of day, hour, minute, s and ms"
    for unit, spellings in _UNIT_WORDS.items():
        if names.mentions(column.name, spellings):
            return unit, doubt
    span = max(column.most - column.least, 1)
    units = ("day", "hour", "s", "ms")
    return min(units, key=lambda u: abs(math.log(span * MICROSECONDS_PER_UNIT[u] / _USUAL_HISTORY))), doubt


def read_times(sample: Table, time: TimeColumns, order: str | None, table: str = "times") -> int:
    """Create `table(position, time)`, and give the span of its times."""
    readings = [RowParser(batch) for batch in sample.batches]
    queries = [reading.select("position", f"{read_time(reading, time, order)} AS time") for reading in readings]
    sample.con.execute(f"CREATE OR REPLACE TABLE {table} AS {' UNION ALL '.join(queries)}")
    return one(sample.con, f"SELECT coalesce(max(time) - min(time), 0) FROM {table}")[0]
