"""The time of an event: from a typed column, a number, text, or several columns."""

import re
from dataclasses import dataclass
from datetime import date

from txnflow.training.config.data import DATE_NUMBERS, MICROSECONDS_PER_UNIT
from txnflow.training.errors import DataError
from txnflow.training.sources.database import literal
from txnflow.training.sources.dates import from_local, full_year, parse_spelt
from txnflow.training.sources.headers import loose, quoted
from txnflow.training.sources.table import Batch, Reading, is_numeric
from txnflow.training.sources.text import present, read_text

_DAY = MICROSECONDS_PER_UNIT["day"]
# Outside 1901 to 2199 a date is a placeholder, such as 9999-12-31, or a misreading.
_EARLIEST, _LATEST = ((date(year, 1, 1) - date(1970, 1, 1)).days * _DAY for year in (1901, 2200))
_LARGEST_COUNT = 2 * 10**17
_EXCEL_1970 = 25_569
ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


@dataclass(frozen=True)
class TimeColumns:
    names: list[str]
    format: str | None
    timezone: str | None
    setting: str = "data.time_format"


def read_time(reading: Reading, time: TimeColumns, order: str | None) -> str:
    """Microseconds since 1970 in UTC. `order` is what `date_order` found."""
    names, unit = time.names, MICROSECONDS_PER_UNIT.get(time.format or "")
    column = reading.column(names[0])
    cure = "Fix the row"
    if is_typed(reading.batch, time):
        if unit and unit > MICROSECONDS_PER_UNIT["s"]:
            raise DataError(
                f"Column {quoted(names[0])} holds dates, but {time.setting} is {time.format}. Remove that setting."
            )
        given, reason = column.sql, "is not a date"
        # A cast would round nanoseconds, and their spelling as text is cut.
        local = f"make_timestamp(epoch_ns({given}) // 1000)" if "_NS" in column.type else f"{given}::TIMESTAMP"
        has_zone = "ZONE" in column.type or "TZ" in column.type
        value = f"epoch_us({local})" if has_zone else from_local(local, time.timezone)
        value = reading.let(f"CASE WHEN isfinite({given}::TIMESTAMP) THEN {value} END")
    elif unit or time.format in DATE_NUMBERS:
        given = column.sql if is_numeric(column.type) else present(reading, names[0])
        value = _counted(reading, given, time)
        reason = f"is not a number that fits {time.setting}: {time.format}"
        cure = f"Fix the row, correct {time.setting}"
    else:
        given = time_text(reading, time)
        value = _patterned(reading, given, time) if time.format else parse_spelt(reading, given, order, time.timezone)
        reason = f"is not a date in the format {time.format}" if time.format else "is not a date"
        if not time.format:
            reading.refuse(
                f"CASE WHEN {value} IS NULL THEN regexp_matches({given}, ' (CST|IST|BST|AST)$') END",
                names,
                "names its zone by letters that several zones share",
                "Set data.timezone",
            )
        cure = f"Fix the row, give its format in {time.setting}"
    reading.refuse(f"{given} IS NULL", names, "leaves the event without a time")
    reading.refuse(f"{value} IS NULL", names, reason, cure)
    if not unit:
        outside = f"{value} NOT BETWEEN {_EARLIEST} AND {_LATEST - 1}"
        reading.refuse(outside, names, "is not in the years 1901 to 2199")
    return value


def is_typed(batch: Batch, time: TimeColumns) -> bool:
    return len(time.names) == 1 and batch.columns[time.names[0]].type.startswith(("TIMESTAMP", "DATE"))


def time_text(reading: Reading, time: TimeColumns) -> str:
    """The columns joined: by spaces for a pattern, else as a date and a clock."""
    if len(time.names) == 1 and not is_numeric(reading.column(time.names[0]).type):
        text = present(reading, time.names[0])
        return reading.let(
            rf"CASE WHEN {text} LIKE '%.0' THEN regexp_replace({text}, '^(\d+)\.0$', '\1') ELSE {text} END"
        )
    parts = [read_text(reading, name) for name in time.names]
    if len(parts) > 1:  # a date that was stored as a timestamp
        parts[0] = rf"regexp_replace({parts[0]}, '[ T]00:00:00(\.0+)?(Z|\+00|\+00:00)?$', '')"
    if time.format or len(parts) == 1:
        return reading.let(" || ' ' || ".join(parts))

    def named(*words: str) -> list[int]:
        return [i for i, name in enumerate(time.names) if any(word in loose(name) for word in words)]

    def with_clock(days: str, rest: int) -> str:
        if not (clock := parts[rest:]):
            return days
        if len(clock) == 1 and rest in named("hour", "hh"):
            clock = [f"CASE WHEN strlen({clock[0]}) <= 2 THEN {clock[0]} || ':00' ELSE {clock[0]} END"]
        # A part that is no number, such as PM or a zone, follows after a space.
        return f"{days} || ' ' || {_two(clock[0])}" + "".join(
            f" || CASE WHEN {part} BETWEEN '0' AND ':' THEN ':' || {_two(part)} ELSE ' ' || {part} END"
            for part in clock[1:]
        )

    ymd = [[i for i in named(word) if i < 3] for word in ("year", "month", "day")]
    if all(len(found) == 1 for found in ymd) and len({found[0] for found in ymd}) == 3:
        year, month, day = (_two(parts[found[0]]) for found in ymd)
        return reading.let(with_clock(f"{full_year(year)} || '-' || {month} || '-' || {day}", 3))
    if len(parts) == 2:
        return reading.let(with_clock(parts[0], 1))
    in_three = with_clock(" || '-' || ".join(parts[:3]), 3)
    is_date = rf"regexp_matches({parts[0]}, '\d\D|\D\d|\d{{5}}')"
    return reading.let(f"CASE WHEN {is_date} THEN {with_clock(parts[0], 1)} ELSE {in_three} END")


def _two(text: str) -> str:
    return f"(CASE WHEN strlen({text}) = 1 THEN '0' || {text} ELSE {text} END)"


def _counted(reading: Reading, given: str, time: TimeColumns) -> str:
    column = reading.column(time.names[0])
    unit = MICROSECONDS_PER_UNIT.get(time.format or "")
    spelt = "NULL"
    if is_numeric(column.type):
        source = f"{given}::VARCHAR" if column.type == "FLOAT" and time.format != "ns" else given
    else:
        # "1,234" is left out: it may be a count with its thousands set off.
        source = reading.let(
            rf"""CASE WHEN regexp_full_match({given}, '[-+]?\d+(\.\d*)?([eE][-+]?\d+)?') THEN {given}
                WHEN regexp_full_match({given}, '-?(\d+,(\d\d?|\d{{4,}})|\d{{4,}},\d+)')
                THEN replace({given}, ',', '.')
                WHEN regexp_full_match({given}, '\d{{1,3}}(,\d{{3}}){{2,}}')
                THEN replace({given}, ',', '') END"""
        )
        if not unit or unit <= MICROSECONDS_PER_UNIT["s"]:  # counted from a known day, so dates compare
            other = reading.let(f"CASE WHEN {source} IS NULL THEN {given} END")
            spelt = parse_spelt(reading, other, None, time.timezone)
    number = f"try_cast({source} AS DOUBLE)"
    if unit:
        value = f"CASE WHEN abs({number}) * {unit} < {_LARGEST_COUNT} THEN round({number} * {unit})::BIGINT END"
    elif time.format == "ns":
        value = f"try_cast({source} AS BIGINT) // 1000"
    else:
        local = f"make_timestamp(round(({number} - {_EXCEL_1970}) * {_DAY // 1000})::BIGINT * 1000)"
        value = f"CASE WHEN abs({number}) < 3e6 THEN {from_local(local, time.timezone)} END"
    return reading.let(f"coalesce({value}, {spelt})")


def _patterned(reading: Reading, text: str, time: TimeColumns) -> str:
    """The pattern first. Text that it does not fit is still read if it says the same in another spelling."""
    pattern = time.format or ""
    parsed = reading.let(f"try_strptime({_padded(text, pattern)}, {literal(pattern)})")
    has_zone = re.search("%z|Z$", pattern, re.IGNORECASE)
    value = f"epoch_us({parsed})" if has_zone else from_local(parsed, time.timezone)
    value = reading.let(f"CASE WHEN isfinite({parsed}) AND epoch_us({parsed}) >= {_EARLIEST} THEN {value} END")
    order = "".join(re.findall("%-?([dmyYbB])", pattern)).lower().replace("b", "m")
    if order == "ydm":
        return value
    other = reading.let(f"CASE WHEN {value} IS NULL THEN {text} END")
    return reading.let(
        f"coalesce({value}, {parse_spelt(reading, other, order if order in ORDERS else None, time.timezone)})"
    )


def _padded(text: str, pattern: str) -> str:
    """Digits stored as a number have lost their first zeros: 50304 for 050304, 621 for 06:21."""
    words, pieces = pattern.split(" "), []
    for index, word in enumerate(words, 1):
        piece = text if len(words) == 1 else f"split_part({text}, ' ', {index})"
        if re.fullmatch("(%[YymdHMS]){2,}", word):
            width = len(word) + 2 * word.count("Y")
            short = rf"strlen({piece}) < {width} AND regexp_full_match({piece}, '\d+')"
            piece = f"CASE WHEN {short} THEN lpad({piece}, {width}, '0') ELSE {piece} END"
        pieces.append(piece)
    if len(words) == 1:
        return pieces[0]
    if not any(piece.startswith("CASE") for piece in pieces):
        return text
    joined = " || ' ' || ".join(pieces)
    return f"CASE WHEN len(string_split({text}, ' ')) = {len(words)} THEN {joined} ELSE {text} END"
