"""The time of day and the zone, where a table keeps them in columns of their own."""

import re
from collections.abc import Sequence
from dataclasses import replace

from txnflow.data.database import one
from txnflow.data.headers import quoted
from txnflow.data.parsing.date_order import date_order
from txnflow.data.parsing.timestamps import ZONE_HOURS
from txnflow.data.table import Table
from txnflow.features.periods import DAY, HOUR
from txnflow.onboarding import names
from txnflow.onboarding.draft import Draft
from txnflow.onboarding.sample import Facts
from txnflow.onboarding.time_columns import part, read_times, time_columns

# A further column is taken into the time if this share of the times can still be read.
_STILL_READ = 0.95


def complete_time(draft: Draft, sample: Table, facts: dict[str, Facts]) -> None:
    """Add a clock and a zone to the time, or say which column may hold one. Needs and renews the table `times`."""
    taken = draft.columns()
    free = [column for name, column in facts.items() if name not in taken and column.present]
    # Local midnights are two times of day in UTC.
    if one(sample.con, f"SELECT count(DISTINCT (time % {DAY} + {DAY}) % {DAY}) <= 2 FROM times")[0]:
        own = [column for column in free if not names.mentions(column.name, names.OTHER_TIME) and column.distinct > 1]
        if not _add_clock(draft, sample, facts, own):
            return
    if half := next((column for column in free if column.values and _is_half(column)), None):
        pattern = draft.data.get("time_format") or ""
        if not _extend(draft, sample, [half], [pattern or None, f"{pattern.replace('%H', '%I')} %p"]):
            _cannot_add(draft, half, "the half of the day", "data.time_format")
    _add_zone(draft, sample, [facts[name] for name in draft.columns("time")], free)


def _is_half(column: Facts) -> bool:
    return {value.lower().replace(".", "") for value in column.values} == {"am", "pm"}


def _add_clock(draft: Draft, sample: Table, facts: dict[str, Facts], free: list[Facts]) -> bool:
    named = [column for column in free if names.is_just(column.name, names.CLOCK, f"{names.BESIDE_TIME} day")]
    shaped = [column for column in free if column.shapes["clock"] > 0.9 and not names.mentions(column.name, names.SPAN)]
    likely = sorted({column.name: column for column in (*named, *shaped)}.values(), key=lambda c: -c.distinct)
    likely.sort(key=lambda column: column not in named)
    day, current = _day_pattern(draft, sample, facts), draft.data.get("time_format")
    for column in likely:
        clock = [column]
        if names.mentions(column.name, "hour") and (minute := part(free, "minute", 59)):
            clock += minute + part(free, "second", 60)
        if column.fractional:
            formats: list[str | None] = ["excel"] if column.most < 1 else []
        else:
            formats = [current, *([f"{day} {_clock_pattern(clock)}"] if day else [])]
        if _extend(draft, sample, clock, formats):
            read = f"{quoted(column.name)}, such as {quoted(column.example)}, is read as the time of day"
            if draft.data.get("time_format") != current:
                draft.doubt("time_format", read)
            elif column not in named or len(likely) > 1:
                draft.doubt("time", read)
            return True
    for column in likely:
        draft.left_out[column.name] = "may be the time of day, which data.time lacks"
    if suspect := next((column for column in (*likely, *filter(_may_be_clock, free))), None):
        _cannot_add(draft, suspect, "the time of day", "data.time_format")
    return False


def _may_be_clock(column: Facts) -> bool:
    if names.mentions(column.name, f"{names.SPAN} {names.AMOUNT} {names.IDENTIFIER}"):
        return False
    is_named = names.mentions(column.name, f"{names.CLOCK} second seconds minute minutes ts")
    has_digits = column.shapes["hhmmss"] > 0.99 and column.distinct > 50 and column.most > 9999
    return has_digits or column.shapes["moment"] > 0.9 or (is_named and column.shapes["digit"] > 0.9)


def _day_pattern(draft: Draft, sample: Table, facts: dict[str, Facts]) -> str | None:
    """How the dates are written, since a pattern for the clock needs one for them. None if they are counted."""
    time = time_columns(draft)
    if time.format:
        return time.pattern
    text = " ".join(re.sub(r"[ T]0?0:00.*", "", facts[name].example) for name in time.names)
    if text.isdigit():
        return "%Y%m%d"
    if len(pieces := re.findall(r"\d+|[^\W\d]+", text)) != 3:
        return None
    if len(time.names) == 3 or re.fullmatch(r"\d{4}", pieces[0]):
        letters = iter("ymd")
    else:
        letters = iter("mdy" if pieces[0].isalpha() else date_order(sample, time, None) or "dmy")

    def directive(piece: re.Match[str]) -> str:
        letter = next(letters)
        if piece[0].isalpha():
            return "%b" if len(piece[0]) == 3 else "%B"
        return "%Y" if len(piece[0]) == 4 else f"%{letter}"

    return re.sub(r"\d+|[^\W\d]+", directive, text.replace("%", "%%"))


def _clock_pattern(clock: list[Facts]) -> str:
    first = clock[0]
    if len(clock) == 1 and first.numbers > 0.9:
        return "%H" if first.most <= 24 else "%H%M" if first.most < 2400 else "%H%M%S"
    text = " ".join(column.example for column in clock).replace("%", "%%")
    text, halves = re.subn(r"(?i)[ap]m", "%p", text)
    directives = iter(["%I" if halves else "%H", "%M", "%S", "%f"])
    return re.sub(r"\d+", lambda digits: next(directives, digits[0]), text)


def _add_zone(draft: Draft, sample: Table, time: list[Facts], free: list[Facts]) -> None:
    said = {word for column in time for word in names.words(column.name)}
    is_counted = time_columns(draft).is_counted
    if is_counted or said & {"utc", "gmt"} or any(column.shapes["zoned"] > 0.5 for column in time):
        return
    for column in sorted(filter(_may_be_zone, free), key=lambda column: len(names.words(column.name))):
        # A device's zone says nothing of the time's, and a bare number may be hours or minutes, east or west.
        is_own = names.is_just(column.name, names.ZONE, f"{names.BESIDE_TIME} time name id")
        pattern = time_columns(draft).pattern
        formats = [draft.data.get("time_format"), *([f"{pattern} %z"] if pattern else [])]
        if is_own and column.shapes["zone"] > 0.9 and _extend(draft, sample, [column], formats):
            draft.doubt("time", f"read in the zone that {quoted(column.name)} names; take that out if they are in UTC")
        elif "timezone" not in draft.given:
            _cannot_add(draft, column, "the zone", "data.timezone")
        return
    if "timezone" not in draft.given and said & {"local", "cst", "ist", "bst", *ZONE_HOURS} - {"z"}:
        draft.doubt("time", "read as UTC, though its name suggests local times; if so, set data.timezone")


def _may_be_zone(column: Facts) -> bool:
    words = {*names.words(column.name)}
    if words & {"tz", "timezone"} or {"time", "zone"} <= words or ("offset" in words and words & {"utc", "gmt"}):
        return True
    is_listed = bool(column.values) and {value.lower() for value in column.values} <= ZONE_HOURS.keys() - {"z", "west"}
    return is_listed or column.shapes["plainly a zone"] > 0.9


def _extend(draft: Draft, sample: Table, columns: list[Facts], formats: Sequence[str | None]) -> bool:
    """Add columns to the time, with the first format that reads them, unless the user has fixed either."""
    time = time_columns(draft)
    if "time" in draft.given or time.is_counted:
        return False
    order = date_order(sample, time, None)
    for candidate in formats:
        if "time_format" in draft.given and candidate != time.format:
            continue
        longer = replace(time, names=[*time.names, *(column.name for column in columns)], format=candidate)
        read_times(sample, longer, order, "tried")
        # No clock or zone moves an event by more than this.
        near, known = one(
            sample.con,
            f"""SELECT count(*) FILTER (abs(tried.time - times.time) <= {DAY + 14 * HOUR}), count(times.time)
            FROM times JOIN tried USING (position)""",
        )
        if near >= _STILL_READ * known > 0:
            draft.data |= {"time": longer.names, **({"time_format": candidate} if candidate else {})}
            sample.con.execute("CREATE OR REPLACE TABLE times AS FROM tried")
            return True
    return False


def _cannot_add(draft: Draft, column: Facts, what: str, setting: str) -> None:
    cure = f"add the column to data.time and give the pattern of all its columns in {setting}, or export them as one"
    if setting == "data.timezone":
        cure = "set data.timezone, or export the times with their offsets; until then they are read as UTC"
    draft.doubt("time", f"{quoted(column.name)} may hold {what}, which is lost")
    draft.warnings.append(
        f"Column {quoted(column.name)}, with values such as {quoted(column.example)}, may hold {what} of the events, "
        f"which is lost. If it does, {cure}."
    )
