"""The time of an event: from a typed column, a number, text, or several columns.

DuckDB's own casts are too forgiving: they drop a "PM", and put "24-03-04" in the year 24.
"""

import re
from dataclasses import dataclass
from datetime import date

from babel.dates import get_month_names

from txnflow.config.data import DATE_NUMBERS, MICROSECONDS_PER_UNIT
from txnflow.data.database import literal
from txnflow.data.headers import loose, quoted
from txnflow.data.parsing.text import present, read_text
from txnflow.data.table import Batch, RowParser, is_numeric
from txnflow.errors import DataError

# A name's first three letters also name a month, but for French June and July.
_MONTHS = {"mrz": 3} | {
    spelling: number
    for language in ("en", "de", "de_AT", "fr", "es", "pt", "it", "nl")
    for width in ("wide", "abbreviated")
    for number, name in get_month_names(width, locale=language).items()
    for spelling in (name.lower().rstrip("."), name.lower()[:3])
    if spelling != "jui"
}
ZONE_HOURS = {
    **{"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "cet": 1, "cest": 2, "mez": 1, "mesz": 2, "eet": 2},
    **{"eest": 3, "msk": 3, "sast": 2, "sgt": 8, "hkt": 8, "jst": 9, "kst": 9, "aest": 10, "aedt": 11},
    **{"nzst": 12, "nzdt": 13, "est": -5, "edt": -4, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7},
}

_ISO = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d(\.\d+)?)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_SEPARATOR = r"(?:st|nd|rd|th)?(?: de | of |[-/., 年月]+)"
_PARTS = ("a", "b", "c", "hour", "minute", "second", "fraction", "half", "zone")
_DATE_AND_TIME = (
    rf"(?i)^{_WEEKDAY}(\d{{4}}|\d\d?|\pL+){_SEPARATOR}(\d\d?|\pL+){_SEPARATOR}(\d{{4}}|\d\d?)[.日]?"
    r"(?:(?:[ T,_:-]+|,? at )(\d\d?)[:.](\d\d?)(?:[:.](\d\d?)(?:[.,](\d+))?)? ?(?:([ap])\.?m\.?)?"
    r" ?((?:utc|gmt)? ?[-+]\d\d?(?::?\d\d)?|[a-z]{1,4}|[a-z]+/[a-z_/-]+)?)?(?: ?\[.+\]| \(.+\)| utc)?$"
)
COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{4}|\d{6})?"
NUMERIC_DATE = rf"(?i)^{_WEEKDAY}(\d\d?[-/. ]+\d\d?[-/. ]+(?:\d{{4}}|\d\d))(?:\D|$)"
DAY_AND_CLOCK = r"(?i)(-?\d{1,5})(?: days?,?)?[ .]\+?(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)? ?(?:([ap])\.?m\.?)?"
"""A count of days and a time of day, such as `12 03:27:34` or `12 days 03:27:34`."""
_REWRITES = (
    (r"[\pZ\s]+", " "),
    (r"^(\d{4})(\d\d)(\d\d)[ T_]?(\d\d)(\d\d)(\d\d)", r"\1-\2-\3 \4:\5:\6"),
    (r"^(\d{4})(\d\d)(\d\d)[T_]?(\d\d)(\d\d)$", r"\1-\2-\3 \4:\5"),
    (r"^(\d{4})(\d\d)(\d\d)( \d\d?:|$)", r"\1-\2-\3\4"),
    (r"^(\d\d?)([a-zA-Z]{3})(\d{4}|\d\d)\b", r"\1 \2 \3"),  # SAS
    (r"^\pL{3} (\pL{3} \d\d?) (\d\d:\d\d:\d\d)( \S+)? (\d{4})$", r"\1 \4 \2\3"),  # C's ctime
)
_DAY = MICROSECONDS_PER_UNIT["day"]
# Outside 1901 to 2199 a date is a placeholder, such as 9999-12-31, or a misreading.
_EARLIEST, _LATEST = ((date(year, 1, 1) - date(1970, 1, 1)).days * _DAY for year in (1901, 2200))
_LARGEST_COUNT = 2 * 10**17
_DAY_OF_1970 = {"excel": 25_569, "julian": 2_440_587.5}
ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


def from_local(timestamp: str, timezone: str | None) -> str:
    """Microseconds since 1970 in UTC, from a TIMESTAMP on the clocks of `timezone`."""
    return f"epoch_us(timezone({literal(timezone)}, {timestamp}))" if timezone else f"epoch_us({timestamp})"


def full_year(year: str) -> str:
    """Two digits mean 1969 to 2068, as they do in strftime."""
    century = f"CASE WHEN {year} < '69' THEN '20' ELSE '19' END"
    return f"(CASE strlen({year}) WHEN 4 THEN {year} WHEN 2 THEN {century} || {year} END)"


def parse_time_text(parser: RowParser, text: str, order: str | None, timezone: str | None) -> str:
    """Microseconds, or NULL. `order` (`dmy`, `mdy` or `ymd`) settles dates that start with a small number."""
    zone_length = parser.let(
        rf"""CASE WHEN regexp_full_match({text}, '{_ISO}|\d{{4}}-\d\d-\d\d') THEN 0
            WHEN regexp_full_match({text}, '{_ISO}Z') THEN 1
            WHEN regexp_full_match({text}, '{_ISO}[-+]\d\d:\d\d') THEN 6
            WHEN regexp_full_match({text}, '{_ISO}[-+]\d\d') THEN 3 END"""
    )
    rewritten = text
    for pattern, replacement in _REWRITES:
        rewritten = f"regexp_replace({rewritten}, '{pattern}', '{replacement}', 'g')"
    parts = parser.let(
        f"CASE WHEN {zone_length} IS NULL THEN regexp_extract({rewritten}, '{_DATE_AND_TIME}', {list(_PARTS)}) END"
    )
    local = parser.let(
        f"""try_cast(CASE WHEN {zone_length} = 0 THEN {text}
            WHEN {zone_length} > 0 THEN left({text}, -{zone_length})
            WHEN {parts}.a <> '' THEN {_date(parts, order)} || ' ' || {_clock(parts)} END AS TIMESTAMP)"""
    )
    zone = parser.let(
        f"""CASE WHEN {zone_length} = 0 THEN '' WHEN {zone_length} > 0 THEN right({text}, {zone_length})
            ELSE {parts}.zone END"""
    )
    named = " ".join(f"WHEN '{name}' THEN {hours * 60}" for name, hours in ZONE_HOURS.items())
    hours, minutes = (
        rf"try_cast('0' || regexp_extract({zone}, '[-+](\d\d??):?([0-5]\d)?$', {group}) AS INTEGER)" for group in (1, 2)
    )
    offset = parser.let(
        rf"""CASE WHEN {zone} = '' THEN NULL WHEN {zone} IN ('Z', '+00', '+00:00') THEN 0
            WHEN regexp_matches({zone}, '[-+](0?\d|1[0-4])(:?[0-5]\d)?$')
            THEN (CASE WHEN contains({zone}, '-') THEN -1 ELSE 1 END) * ({hours} * 60 + {minutes})
            ELSE CASE lower({zone}) {named} END END"""
    )
    # These name several zones each, so they are read only as the zone that the config gives.
    local_names = "'', 'CST', 'IST', 'BST', 'AST'" if timezone else "''"
    return parser.let(
        f"""CASE WHEN {zone} IN ({local_names}) THEN {from_local(local, timezone)}
            WHEN {offset} IS NOT NULL THEN epoch_us({local}) - {offset} * 60000000::BIGINT
            WHEN contains({zone}, '/')
            THEN epoch_us(try_cast({local}::VARCHAR || ' ' || {zone} AS TIMESTAMPTZ)) END"""
    )


def _date(parts: str, order: str | None) -> str:
    months = "MAP {" + ", ".join(f"'{name}': '{number}'" for name, number in _MONTHS.items()) + "}"

    def written(order: str) -> str:
        year, month, day = (f"{parts}.{'abc'[order.index(letter)]}" for letter in "ymd")
        month = f"(CASE WHEN {month} < ':' THEN {month} ELSE {months}[lower({month})] END)"
        return f"{full_year(year)} || '-' || {month} || '-' || {day}"

    # Digits sort before the colon, and letters after it.
    return f"""CASE WHEN {parts}.a > ':' THEN {written("mdy")}
        WHEN strlen({parts}.a) = 4 THEN {written("ymd")}
        WHEN {parts}.b > ':' THEN {written("ymd" if order == "ymd" else "dmy")}
        ELSE {written(order) if order else "NULL"} END"""


def _clock(parts: str) -> str:
    hour = f"try_cast({parts}.hour AS INTEGER)"
    return f"""(CASE WHEN {parts}.half = '' THEN lpad({parts}.hour, 2, '0')
            WHEN lower({parts}.half) = 'p' AND {hour} > 0 THEN ({hour} + ({hour} < 12)::INTEGER * 12)::VARCHAR
            WHEN {hour} <= 12 THEN ({hour} % 12)::VARCHAR END)
        || ':' || lpad({parts}.minute, 2, '0') || ':' || lpad({parts}.second, 2, '0')
        || '.' || rpad({parts}.fraction, 6, '0')"""


@dataclass(frozen=True)
class TimeColumns:
    names: list[str]
    format: str | None
    timezone: str | None
    setting: str = "data.time_format"

    @property
    def pattern(self) -> str | None:
        return self.format if "%" in (self.format or "") else None

    @property
    def is_counted(self) -> bool:
        """Whether the time is a count, which has no zone."""
        return self.format in (*MICROSECONDS_PER_UNIT, "ns")


def read_time(parser: RowParser, time: TimeColumns, order: str | None) -> str:
    """Microseconds since 1970 in UTC. `order` is what `date_order` found."""
    names = time.names
    unit = MICROSECONDS_PER_UNIT.get(time.format or "")
    column = parser.column(names[0])
    cure = "Fix the row"
    if is_typed(parser.batch, time):
        if unit and unit > MICROSECONDS_PER_UNIT["s"]:
            raise DataError(
                f"Column {quoted(names[0])} holds dates, but {time.setting} is {time.format}. Remove that setting."
            )
        given = column.sql
        reason = "is not a date"
        # A cast would round nanoseconds, and their spelling as text is cut.
        local = f"make_timestamp(epoch_ns({given}) // 1000)" if "_NS" in column.type else f"{given}::TIMESTAMP"
        has_zone = "ZONE" in column.type or "TZ" in column.type
        value = f"epoch_us({local})" if has_zone else from_local(local, time.timezone)
        value = parser.let(f"CASE WHEN isfinite({given}::TIMESTAMP) THEN {value} END")
    elif time.format == "day" or (len(names) == 1 and (unit or time.format in DATE_NUMBERS)):
        if len(names) > 1:
            given = time_text(parser, time)
            value = _parse_day_and_clock(parser, given)
        else:
            given = column.sql if is_numeric(column.type) else present(parser, names[0])
            value = _parse_count(parser, given, time)
        reason = f"is not a number that fits {time.setting}: {time.format}"
        cure = f"Fix the row, correct {time.setting}"
    else:
        given = time_text(parser, time)
        if time.pattern:
            value = _parse_pattern(parser, given, time)
        else:
            value = parse_time_text(parser, given, order, time.timezone)
        reason = f"is not a date in the format {time.format}" if time.format else "is not a date"
        if not time.format:
            parser.refuse(
                f"CASE WHEN {value} IS NULL THEN regexp_matches({given}, ' (CST|IST|BST|AST)$') END",
                names,
                "names its zone by letters that several zones share",
                "Set data.timezone",
            )
            parser.refuse(
                f"CASE WHEN {value} IS NULL THEN regexp_matches({given}, ':.* [A-Z]{{3,5}}$') END",
                names,
                reason,
                f"Fix the row, give its format in {time.setting} and its zone in data.timezone",
            )
        cure = f"Fix the row, give its format in {time.setting}"
    parser.refuse(f"{given} IS NULL", names, "leaves the event without a time")
    parser.refuse(f"{value} IS NULL", names, reason, cure)
    if not unit:
        outside = f"{value} NOT BETWEEN {_EARLIEST} AND {_LATEST - 1}"
        parser.refuse(outside, names, "is not in the years 1901 to 2199")
    return value


def is_typed(batch: Batch, time: TimeColumns) -> bool:
    return len(time.names) == 1 and batch.columns[time.names[0]].type.startswith(("TIMESTAMP", "DATE"))


def time_text(parser: RowParser, time: TimeColumns) -> str:
    """The columns joined: by spaces for a pattern, else as a date and a clock."""
    if len(time.names) == 1 and not is_numeric(parser.column(time.names[0]).type):
        text = present(parser, time.names[0])
        return parser.let(
            rf"CASE WHEN {text} LIKE '%.0' THEN regexp_replace({text}, '^(\d+)\.0$', '\1') ELSE {text} END"
        )
    parts = [read_text(parser, name) for name in time.names]
    if len(parts) > 1:
        if time.format == "excel":
            parts[:2] = _serial_as_text(parser, *parts[:2])
        # A date that was stored as a timestamp loses its midnight to the clock that follows, but not to a zone.
        day = rf"regexp_replace({parts[0]}, '[ T]00:00:00(\.0+)?(Z|\+00|\+00:00)?$', '')"
        parts[0] = parser.let(f"CASE WHEN {parts[1]} BETWEEN '0' AND ':' THEN {day} ELSE {parts[0]} END")
    if time.pattern or len(parts) == 1:
        return parser.let(" || ' ' || ".join(parts))

    def named(*words: str) -> list[int]:
        return [i for i, name in enumerate(time.names) if any(word in loose(name) for word in words)]

    def with_clock(days: str, rest: int) -> str:
        clock = parts[rest:]
        if not clock:
            return days
        if len(clock) == 1 and rest in named("hour", "hh"):
            clock = [f"CASE WHEN strlen({clock[0]}) <= 2 THEN {clock[0]} || ':00' ELSE {clock[0]} END"]
        # A part that is no number, such as PM or a zone, follows after a space.
        return f"{days} || ' ' || {_two_digits(clock[0])}" + "".join(
            f" || CASE WHEN {part} BETWEEN '0' AND ':' THEN ':' || {_two_digits(part)} ELSE ' ' || {part} END"
            for part in clock[1:]
        )

    ymd = [[i for i in named(word) if i < 3] for word in ("year", "month", "day")]
    if sorted(ymd) == [[0], [1], [2]]:
        year, month, day = (_two_digits(parts[index]) for [index] in ymd)
        return parser.let(with_clock(f"{full_year(year)} || '-' || {month} || '-' || {day}", 3))
    if len(parts) == 2:
        return parser.let(with_clock(parts[0], 1))
    in_three = with_clock(" || '-' || ".join(parts[:3]), 3)
    is_date = rf"regexp_matches({parts[0]}, '\d\D|\D\d|\d{{5}}')"
    return parser.let(f"CASE WHEN {is_date} THEN {with_clock(parts[0], 1)} ELSE {in_three} END")


def _serial_as_text(parser: RowParser, day: str, clock: str) -> list[str]:
    """A spreadsheet's serial date as text, and its clock too if that is a fraction of a day."""
    days = parser.let(
        rf"CASE WHEN regexp_full_match({day}, '\d{{1,6}}') THEN {day}::INTEGER - {_DAY_OF_1970['excel']} END"
    )
    share = parser.let(f"try_cast(replace({clock}, ',', '.') AS DOUBLE)")
    since_midnight = f"(TIME '00:00' + to_milliseconds(round({share} * {_DAY // 1000})::BIGINT))::VARCHAR"
    return [
        parser.let(f"coalesce((DATE '1970-01-01' + {days})::VARCHAR, {day})"),
        parser.let(f"CASE WHEN {share} >= 0 AND {share} < 1 THEN {since_midnight} ELSE {clock} END"),
    ]


def _two_digits(text: str) -> str:
    return f"(CASE WHEN strlen({text}) = 1 AND {text} < ':' THEN '0' || {text} ELSE {text} END)"


def _parse_count(parser: RowParser, given: str, time: TimeColumns) -> str:
    column = parser.column(time.names[0])
    unit = MICROSECONDS_PER_UNIT.get(time.format or "")
    as_date = "NULL"
    if is_numeric(column.type):
        source = f"{given}::VARCHAR" if column.type == "FLOAT" and time.format != "ns" else given
    else:
        # "1,234" is left out: it may be a count with its thousands set off.
        source = parser.let(
            rf"""CASE WHEN regexp_full_match({given}, '[-+]?\d+(\.\d*)?([eE][-+]?\d+)?') THEN {given}
                WHEN regexp_full_match({given}, '-?(\d+,(\d\d?|\d{{4,}})|\d{{4,}},\d+)')
                THEN replace({given}, ',', '.')
                WHEN regexp_full_match({given}, '\d{{1,3}}(,\d{{3}}){{2,}}')
                THEN replace({given}, ',', '') END"""
        )
        other = f"CASE WHEN {source} IS NULL THEN {given} END"
        if time.format == "day":
            as_date = _parse_day_and_clock(parser, parser.let(other))
        elif not unit or unit <= MICROSECONDS_PER_UNIT["s"]:  # counted from a known day, so dates compare
            as_date = parse_time_text(parser, parser.let(other), None, time.timezone)
    number = f"try_cast({source} AS DOUBLE)"
    if unit:
        value = f"CASE WHEN abs({number}) * {unit} < {_LARGEST_COUNT} THEN round({number} * {unit})::BIGINT END"
    elif time.format == "ns":
        value = f"try_cast({source} AS BIGINT) // 1000"
    else:
        local = f"make_timestamp(round(({number} - {_DAY_OF_1970[str(time.format)]}) * {_DAY // 1000})::BIGINT * 1000)"
        value = f"CASE WHEN abs({number}) < 3e6 THEN {from_local(local, time.timezone)} END"
    return parser.let(f"coalesce({value}, {as_date})")


def _parse_day_and_clock(parser: RowParser, text: str) -> str:
    parts = parser.let(f"regexp_extract({text}, '^{DAY_AND_CLOCK}$', {['day', *_PARTS[3:-1]]})")
    return parser.let(f"try_cast({parts}.day AS BIGINT) * {_DAY} + epoch_us(try_cast({_clock(parts)} AS TIME))")


def is_placeholder(time: str) -> str:
    """SQL for whether a time is one like 1900-01-01 or 9999-12-31. The years 2 to 999 are misreadings instead."""
    first, last = ((day - date(1970, 1, 1)).days * _DAY for day in (date(2, 1, 1), date(999, 12, 30)))
    is_outside = f"{time} NOT BETWEEN {_EARLIEST} AND {_LATEST - 1}"
    return f"coalesce({is_outside} AND {time} NOT BETWEEN {first} AND {last}, false)"


def _parse_pattern(parser: RowParser, text: str, time: TimeColumns) -> str:
    """The pattern first. Text that it does not fit is still read if it says the same in another spelling."""
    pattern = time.format or ""
    parsed = parser.let(f"try_strptime({_zero_padded(text, pattern)}, {literal(pattern)})")
    has_zone = re.search("%z|Z$", pattern, re.IGNORECASE)
    value = f"epoch_us({parsed})" if has_zone else from_local(parsed, time.timezone)
    value = parser.let(f"CASE WHEN isfinite({parsed}) AND epoch_us({parsed}) >= {_EARLIEST} THEN {value} END")
    order = pattern_order(pattern)
    if order == "ydm":
        return value
    other = parser.let(f"CASE WHEN {value} IS NULL THEN {text} END")
    as_date = parse_time_text(parser, other, order if order in ORDERS else None, time.timezone)
    return parser.let(f"coalesce({value}, {as_date})")


def pattern_order(pattern: str) -> str:
    """`dmy` for `%d/%m/%Y`."""
    return "".join(re.findall("%-?([dmyYbB])", pattern)).lower().replace("b", "m")


def _zero_padded(text: str, pattern: str) -> str:
    """Digits stored as a number have lost their first zeros: 50304 for 050304, 621 for 06:21."""
    words = pattern.split(" ")
    pieces = []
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
