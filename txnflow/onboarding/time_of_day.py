"""The time of day and the zone, where a table keeps them in separate columns."""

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
from txnflow.onboarding.sample import ColumnProfile
from txnflow.onboarding.time_columns import read_times, time_columns, time_part

# A further column is taken into the time if this share of the times can still be read.
_MIN_READABLE_SHARE = 0.95


def complete_time(draft: Draft, sample: Table, profiles: dict[str, ColumnProfile]) -> None:
    """Add a clock and a zone to the time, or say which column may hold one. Needs and updates the table `times`."""
    unassigned = [column for column in draft.unassigned(profiles) if column.present]
    # Local midnights are two times of day in UTC.
    if one(sample.con, f"SELECT count(DISTINCT (time % {DAY} + {DAY}) % {DAY}) <= 2 FROM times")[0]:
        plausible = [column for column in unassigned if not names.mentions(column.name, names.OTHER_TIME)]
        if not _add_clock(draft, sample, profiles, [column for column in plausible if column.distinct > 1]):
            return
    if am_pm := next((column for column in unassigned if _is_am_pm(column)), None):
        pattern = draft.data.get("time_format") or ""
        if not _extend(draft, sample, [am_pm], [pattern or None, f"{pattern.replace('%H', '%I')} %p"]):
            _warn_of_unread_column(draft, am_pm, "the half of the day", "data.time_format")
    _add_zone(draft, sample, [profiles[name] for name in draft.columns("time")], unassigned)


def _is_am_pm(column: ColumnProfile) -> bool:
    return {value.replace(".", "") for value in column.lowercase_values} == {"am", "pm"}


def _add_clock(
    draft: Draft, sample: Table, profiles: dict[str, ColumnProfile], unassigned: list[ColumnProfile]
) -> bool:
    named = [column for column in unassigned if names.is_just(column.name, names.CLOCK, f"{names.TIME_QUALIFIERS} day")]
    clock_like = [
        column for column in unassigned if column.shares["clock"] > 0.9 and not names.mentions(column.name, names.SPAN)
    ]
    likely = [column for column in unassigned if column in named or column in clock_like]
    likely.sort(key=lambda column: (column not in named, -column.distinct))
    day_pattern = _day_pattern(draft, sample, profiles)
    current_format = draft.data.get("time_format")
    for column in likely:
        clock = [column]
        if names.mentions(column.name, "hour") and time_part(unassigned, "minute"):
            clock += time_part(unassigned, "minute") + time_part(unassigned, "second")
        if column.is_fractional:
            formats: list[str | None] = ["excel"] if column.maximum < 1 else []
        else:
            formats = [current_format, f"{day_pattern} {_clock_pattern(clock)}"] if day_pattern else [current_format]
        if _extend(draft, sample, clock, formats):
            guess = f"{quoted(column.name)}, such as {quoted(column.example)}, is read as the time of day"
            if draft.data.get("time_format") != current_format:
                draft.mark_guess("time_format", guess)
            elif column not in named or len(likely) > 1:
                draft.mark_guess("time", guess)
            return True
    for column in likely:
        draft.left_out[column.name] = "may be the time of day, which data.time lacks"
    if suspect := next(iter([*likely, *filter(_may_be_clock, unassigned)]), None):
        _warn_of_unread_column(draft, suspect, "the time of day", "data.time_format")
    return False


def _may_be_clock(column: ColumnProfile) -> bool:
    if names.mentions(column.name, f"{names.SPAN} {names.AMOUNT} {names.IDENTIFIER}"):
        return False
    is_named = names.mentions(column.name, f"{names.CLOCK} second seconds minute minutes ts")
    has_digits = column.shares["hhmmss"] > 0.99 and column.distinct > 50 and column.maximum > 9999
    return has_digits or column.shares["timestamp"] > 0.9 or (is_named and column.shares["digit"] > 0.9)


def _day_pattern(draft: Draft, sample: Table, profiles: dict[str, ColumnProfile]) -> str | None:
    """How the dates are written, since a pattern for the clock needs one for them. None if they are numbers."""
    time = time_columns(draft)
    if time.format:
        return time.pattern
    text = " ".join(re.sub(r"[ T]0?0:00.*", "", profiles[name].example) for name in time.names)
    if text.isdigit():
        return "%Y%m%d"
    tokens = re.findall(r"\d+|[^\W\d]+", text)
    if len(tokens) != 3:
        return None
    if len(time.names) == 3 or re.fullmatch(r"\d{4}", tokens[0]):
        letters = iter("ymd")
    else:
        letters = iter("mdy" if tokens[0].isalpha() else date_order(sample, time, None) or "dmy")

    def directive(token: re.Match[str]) -> str:
        letter = next(letters)
        if token[0].isalpha():
            return "%b" if len(token[0]) == 3 else "%B"
        return "%Y" if len(token[0]) == 4 else f"%{letter}"

    return re.sub(r"\d+|[^\W\d]+", directive, text.replace("%", "%%"))


def _clock_pattern(clock: list[ColumnProfile]) -> str:
    first = clock[0]
    if len(clock) == 1 and first.is_numeric:
        if first.maximum <= 24:
            return "%H"
        return "%H%M" if first.maximum < 2400 else "%H%M%S"
    text = " ".join(column.example for column in clock).replace("%", "%%")
    text, has_am_pm = re.subn(r"(?i)[ap]m", "%p", text)
    directives = iter(["%I" if has_am_pm else "%H", "%M", "%S", "%f"])
    return re.sub(r"\d+", lambda digits: next(directives, digits[0]), text)


def _add_zone(draft: Draft, sample: Table, time: list[ColumnProfile], unassigned: list[ColumnProfile]) -> None:
    time_words = {word for column in time for word in names.words(column.name)}
    has_zone = any(column.shares["zoned"] > 0.5 for column in time)
    if time_columns(draft).is_counted or has_zone or time_words & {"utc", "gmt"}:
        return
    if zones := sorted(filter(_may_be_zone, unassigned), key=lambda column: len(names.words(column.name))):
        zone = zones[0]
        # A device's zone says nothing of the time's, and a bare number may be hours or minutes, east or west.
        is_event_zone = names.is_just(zone.name, names.ZONE, f"{names.TIME_QUALIFIERS} time name id")
        formats = [draft.data.get("time_format")]
        if pattern := time_columns(draft).pattern:
            formats.append(f"{pattern} %z")
        if is_event_zone and zone.shares["zone"] > 0.9 and _extend(draft, sample, [zone], formats):
            draft.mark_guess("time", f"read in the zone that {quoted(zone.name)} names; remove it if they are in UTC")
        elif "timezone" not in draft.fixed_keys:
            _warn_of_unread_column(draft, zone, "the zone", "data.timezone")
    elif "timezone" not in draft.fixed_keys and time_words & {"local", "cst", "ist", "bst", *ZONE_HOURS} - {"z"}:
        draft.mark_guess("time", "read as UTC, though its name suggests local times; if so, set data.timezone")


def _may_be_zone(column: ColumnProfile) -> bool:
    words = set(names.words(column.name))
    if words & {"tz", "timezone"} or {"time", "zone"} <= words or ("offset" in words and words & {"utc", "gmt"}):
        return True
    is_listed = bool(column.value_counts) and column.lowercase_values <= ZONE_HOURS.keys() - {"z", "west"}
    return is_listed or column.shares["certain zone"] > 0.9


def _extend(draft: Draft, sample: Table, columns: list[ColumnProfile], formats: Sequence[str | None]) -> bool:
    """Add columns to the time, with the first format that reads them, unless the user has fixed either."""
    time = time_columns(draft)
    if "time" in draft.fixed_keys or (time.is_counted and time.format != "day"):
        return False
    order = date_order(sample, time, None)
    for candidate in formats:
        if "time_format" in draft.fixed_keys and candidate != time.format:
            continue
        extended = replace(time, names=[*time.names, *(column.name for column in columns)], format=candidate)
        read_times(sample, extended, order, "extended")
        # No clock or zone moves an event by more than this.
        plausible, known = one(
            sample.con,
            f"""SELECT count(*) FILTER (abs(extended.time - times.time) <= {DAY + 14 * HOUR}), count(times.time)
            FROM times JOIN extended USING (position)""",
        )
        if plausible >= _MIN_READABLE_SHARE * known > 0:
            draft.data["time"] = extended.names
            if candidate:
                draft.data["time_format"] = candidate
            sample.con.execute("CREATE OR REPLACE TABLE times AS FROM extended")
            return True
    return False


def _warn_of_unread_column(draft: Draft, column: ColumnProfile, content: str, setting: str) -> None:
    cure = f"add the column to data.time and give the pattern of all its columns in {setting}, or export them as one"
    if setting == "data.timezone":
        cure = "set data.timezone, or export the times with their offsets; until then they are read as UTC"
    draft.mark_guess("time", f"{quoted(column.name)} may hold {content}, which is lost")
    draft.warnings.append(
        f"Column {quoted(column.name)}, with values such as {quoted(column.example)}, may hold {content} of the "
        f"events, which is lost. If it does, {cure}."
    )
