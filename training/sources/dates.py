"""SQL that reads dates and times written as text.

DuckDB's own casts are too forgiving: they drop a "PM", and put "24-03-04" in the year 24.
"""

from babel.dates import get_month_names

from txnflow.training.sources.database import literal
from txnflow.training.sources.table import Reading

# A name's first three letters also name a month, but for French June and July.
_MONTHS = {"mrz": 3} | {
    spelling: number
    for language in ("en", "de", "de_AT", "fr", "es", "pt", "it", "nl")
    for width in ("wide", "abbreviated")
    for number, name in get_month_names(width, locale=language).items()
    for spelling in (name.lower().rstrip("."), name.lower()[:3])
    if spelling != "jui"
}
_ZONE_HOURS = {
    **{"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "cet": 1, "cest": 2, "mez": 1, "mesz": 2, "eet": 2},
    **{"eest": 3, "msk": 3, "sast": 2, "sgt": 8, "hkt": 8, "jst": 9, "kst": 9, "aest": 10, "aedt": 11},
    **{"nzst": 12, "nzdt": 13, "est": -5, "edt": -4, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7},
}

_ISO = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d(\.\d+)?)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_APART = r"(?:st|nd|rd|th)?(?: de | of |[-/., 年月]+)"
_PARTS = ("a", "b", "c", "hour", "minute", "second", "fraction", "half", "zone")
_SPELT = (
    rf"(?i)^{_WEEKDAY}(\d{{4}}|\d\d?|\pL+){_APART}(\d\d?|\pL+){_APART}(\d{{4}}|\d\d?)[.日]?"
    r"(?:(?:[ T,_:-]+|,? at )(\d\d?)[:.](\d\d?)(?:[:.](\d\d?)(?:[.,](\d+))?)? ?(?:([ap])\.?m\.?)?"
    r" ?((?:utc|gmt)? ?[-+]\d\d?(?::?\d\d)?|[a-z]{1,4}|[a-z]+/[a-z_/-]+)?)?(?: ?\[.+\]| \(.+\)| utc)?$"
)
COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{4}|\d{6})?"
NUMERIC_DATE = rf"(?i)^{_WEEKDAY}(\d\d?[-/. ]+\d\d?[-/. ]+(?:\d{{4}}|\d\d))(?:\D|$)"
_REWRITES = (
    (r"[\pZ\s]+", " "),
    (r"^(\d{4})(\d\d)(\d\d)[ T_]?(\d\d)(\d\d)(\d\d)", r"\1-\2-\3 \4:\5:\6"),
    (r"^(\d{4})(\d\d)(\d\d)[T_]?(\d\d)(\d\d)$", r"\1-\2-\3 \4:\5"),
    (r"^(\d{4})(\d\d)(\d\d)( \d\d?:|$)", r"\1-\2-\3\4"),
    (r"^(\d\d?)([a-zA-Z]{3})(\d{4}|\d\d)\b", r"\1 \2 \3"),  # SAS
    (r"^\pL{3} (\pL{3} \d\d?) (\d\d:\d\d:\d\d)( \S+)? (\d{4})$", r"\1 \4 \2\3"),  # C's ctime
)


def from_local(timestamp: str, timezone: str | None) -> str:
    """Microseconds since 1970 in UTC, from a TIMESTAMP on the clocks of `timezone`."""
    return f"epoch_us(timezone({literal(timezone)}, {timestamp}))" if timezone else f"epoch_us({timestamp})"


def full_year(year: str) -> str:
    """Two digits mean 1969 to 2068, as they do in strftime."""
    century = f"CASE WHEN {year} < '69' THEN '20' ELSE '19' END"
    return f"(CASE strlen({year}) WHEN 4 THEN {year} WHEN 2 THEN {century} || {year} END)"


def parse_spelt(reading: Reading, text: str, order: str | None, timezone: str | None) -> str:
    """Microseconds, or NULL. `order` (`dmy`, `mdy` or `ymd`) settles dates that start with a small number."""
    zone_length = reading.let(
        rf"""CASE WHEN regexp_full_match({text}, '{_ISO}|\d{{4}}-\d\d-\d\d') THEN 0
            WHEN regexp_full_match({text}, '{_ISO}Z') THEN 1
            WHEN regexp_full_match({text}, '{_ISO}[-+]\d\d:\d\d') THEN 6
            WHEN regexp_full_match({text}, '{_ISO}[-+]\d\d') THEN 3 END"""
    )
    rewritten = text
    for pattern, replacement in _REWRITES:
        rewritten = f"regexp_replace({rewritten}, '{pattern}', '{replacement}', 'g')"
    parts = reading.let(
        f"CASE WHEN {zone_length} IS NULL THEN regexp_extract({rewritten}, '{_SPELT}', {list(_PARTS)}) END"
    )
    local = reading.let(
        f"""try_cast(CASE WHEN {zone_length} = 0 THEN {text}
            WHEN {zone_length} > 0 THEN left({text}, -{zone_length})
            WHEN {parts}.a <> '' THEN {_date(parts, order)} || ' ' || {_clock(parts)} END AS TIMESTAMP)"""
    )
    zone = reading.let(
        f"""CASE WHEN {zone_length} = 0 THEN '' WHEN {zone_length} > 0 THEN right({text}, {zone_length})
            ELSE {parts}.zone END"""
    )
    named = " ".join(f"WHEN '{name}' THEN {hours * 60}" for name, hours in _ZONE_HOURS.items())
    hours, minutes = (
        rf"try_cast('0' || regexp_extract({zone}, '[-+](\d\d??):?([0-5]\d)?$', {group}) AS INTEGER)" for group in (1, 2)
    )
    offset = reading.let(
        rf"""CASE WHEN {zone} = '' THEN NULL WHEN {zone} IN ('Z', '+00', '+00:00') THEN 0
            WHEN regexp_matches({zone}, '[-+](0?\d|1[0-4])(:?[0-5]\d)?$')
            THEN (CASE WHEN contains({zone}, '-') THEN -1 ELSE 1 END) * ({hours} * 60 + {minutes})
            ELSE CASE lower({zone}) {named} END END"""
    )
    # These name several zones each, so they are read only as the zone that the config gives.
    local_names = "'', 'CST', 'IST', 'BST', 'AST'" if timezone else "''"
    return reading.let(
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
