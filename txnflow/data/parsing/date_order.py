"""Which way round a column writes its dates, or why that cannot be known."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

import duckdb

from txnflow.data.database import Connection, literal
from txnflow.data.headers import named_columns, quoted
from txnflow.data.parsing.timestamps import (
    COMPACT_DATE,
    DAY_AND_CLOCK,
    NUMERIC_DATE,
    ORDERS,
    TimeColumns,
    is_typed,
    pattern_order,
    time_text,
)
from txnflow.data.table import RowParser, Table
from txnflow.errors import ConfigError, DataError


class AmbiguousTime(DataError):
    """The values fit several formats, or need a unit."""

    kind = "ambiguoustime"

    def __init__(self, message: str, formats: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.formats = formats


def date_order(table: Table, time: TimeColumns, fallback: str | None) -> str | None:
    """Whether dates such as 03/04/2024 are `dmy`, `mdy` or `ymd`. None where the question does not arise."""
    if time.format:
        _check_pattern(table.con, time)
        return None
    counts, first = _survey(table, time)
    if counts["number"] > (counts.total() - counts["none"]) / 2:
        raise _needs_unit(table, time, *first["number"])
    dates, fitting = _fitting(first)
    readable = set().union(*fitting.values())
    if not readable:
        return None
    orders = [order for order in ORDERS if fitting[order] == readable]
    if not orders:
        ranked = sorted(ORDERS, key=lambda order: -len(fitting[order]))
        outlier = min(readable - fitting[ranked[0]], key=first.__getitem__)
        rival = next(order for order in ranked if outlier in fitting[order])
        typical = min(fitting[ranked[0]] - fitting[rival], key=first.__getitem__)
        examples = [f"{quoted(first[s][1])} ({table.place(first[s][0])})" for s in (typical, outlier)]
        raise DataError(
            f"Dates in {named_columns(time.names)} have the {ORDERS[ranked[0]]}, as in {examples[0]}, and the "
            f"{ORDERS[rival]}, as in {examples[1]}. Write them one way, or set {time.setting}, which makes "
            "the others bad rows."
        )
    # Most dates with a short year also fit backwards; but a table has more days in it than years.
    first_numbers, last_numbers = ({dates[shape][index] for shape in readable} for index in (0, 2))
    if "ymd" in orders and len(orders) > 1 and len(first_numbers) > 3 * len(last_numbers):
        orders.remove("ymd")
    # Where dates are written with points, the month never comes first.
    if {"dmy", "mdy"} <= set(orders) and all("." in shape for shape in readable):
        if fallback == "mdy":
            fallback = None  # that convention and the earlier table disagree
        else:
            orders.remove("mdy")
    if len(orders) == 1:
        return orders[0]
    if fallback in orders:
        return fallback
    shape = min(readable, key=first.__getitem__)
    formats = [_pattern(shape, order) for order in orders]
    choices = " or ".join(f'"{pattern}" ({ORDERS[order]})' for pattern, order in zip(formats, orders, strict=True))
    raise AmbiguousTime(
        f"{table.place(first[shape][0])}: {quoted(first[shape][1])} in {named_columns(time.names)} is ambiguous, "
        f"and no other date settles it. Set {time.setting} to {choices}.",
        formats,
    )


def check_trained_order(table: Table, time: TimeColumns, trained: str | None) -> tuple[TimeColumns, list[str]]:
    """A model's pattern, or the order it was `trained` on, is about other files. Warn if these have another."""
    order = pattern_order(time.format) if time.format else trained
    if not order or order not in ORDERS:
        return time, []
    counts, first = _survey(table, replace(time, format=None))
    dates, fitting = _fitting(first)
    misfits = set().union(*fitting.values()) - fitting[order]
    others = [other for other in ORDERS if other != order and fitting[other] >= misfits | fitting[order]]
    # A few dates that do not fit are bad rows.
    if others and time.format and sum(counts[shape] for shape in misfits) > counts.total() / 20:
        position, text = min(first[shape] for shape in misfits)
        return replace(time, format=None), [
            f"{table.place(position)}: {quoted(text)} cannot have the {ORDERS[order]}, as {time.setting} says "
            f'("{time.format}"), so the order of all dates in {table.name} was taken from the dates themselves.'
        ]
    if others and not misfits and _one_day_of_many_months(dates, order):
        return time, [
            f"The dates in {table.name} were read with the {ORDERS[order]}, as in training, and are then the same day "
            f'of different months. If that is wrong, set {time.setting} to "{_pattern(min(dates), others[0])}".'
        ]
    return time, []


def _survey(table: Table, time: TimeColumns) -> tuple[Counter[str], dict[str, tuple[int, str]]]:
    """For each numeric date, and for `none`, `number` and `other`: its count, and its first position and text."""
    counts: Counter[str] = Counter()
    first: dict[str, tuple[int, str]] = {}
    queries = [_shapes(RowParser(batch), time) for batch in table.batches if not is_typed(batch, time)]
    for shape, count, position, text in chain.from_iterable(table.query_batches(queries)):
        counts[shape] += count
        first[shape] = min((position, text), first.get(shape, (position, text)))
    return counts, first


def _fitting(shapes: Iterable[str]) -> tuple[dict[str, list[str]], dict[str, set[str]]]:
    """The three numbers of each date, and the dates that each order can read."""
    dates = {shape: re.findall(r"\d+", shape) for shape in shapes if shape not in ("none", "number", "other")}

    def fits(shape: str, order: str) -> bool:
        year, month, day = (dates[shape][order.index(letter)] for letter in "ymd")
        return len(year) > 1 and 1 <= int(month) <= 12 and 1 <= int(day) <= 31

    return dates, {order: {shape for shape in dates if fits(shape, order)} for order in ORDERS}


def _one_day_of_many_months(dates: dict[str, list[str]], order: str) -> bool:
    """That is what the first days of one month become if they are read the wrong way round."""
    years, months, days = ({int(numbers[order.index(letter)]) for numbers in dates.values()} for letter in "ymd")
    return len(years) == len(days) == 1 and len(months) > 2


def likely_units(number: float) -> list[str]:
    """The formats that would make a number a recent date."""
    ranges = {
        "excel": (3e4, 6e4),
        "julian": (2.44e6, 2.48e6),
        "s": (3e8, 4e9),
        "ms": (3e11, 4e12),
        "us": (3e14, 4e15),
        "ns": (3e17, 4e18),
    }
    return [unit for unit, (low, high) in ranges.items() if low <= number < high]


def _needs_unit(table: Table, time: TimeColumns, position: int, text: str) -> AmbiguousTime:
    day = re.fullmatch(DAY_AND_CLOCK, text)
    likely = (likely_units(int(day[1])) or ["day"]) if day else likely_units(float(text.replace(",", ".")))
    hint = f" It looks like {likely[0]}." if likely else ""
    return AmbiguousTime(
        f"{table.place(position)}: {quoted(text)} in {named_columns(time.names)} is a number, whose unit cannot "
        f"be known. Set {time.setting} to day, hour, minute, s, ms, us or ns, to excel for a spreadsheet's "
        f'serial dates, to julian, or to a pattern such as "%y%m%d".{hint}',
        likely,
    )


def _pattern(shape: str, order: str) -> str:
    """The strftime pattern that reads a date in this order."""
    year = "%Y" if len(re.findall(r"\d+", shape)[order.index("y")]) == 4 else "%y"
    codes = (year if letter == "y" else f"%{letter}" for letter in order)
    return re.sub(r"\d+", lambda _: next(codes), shape)


def _shapes(parser: RowParser, time: TimeColumns) -> str:
    text = time_text(parser, time)
    shape = parser.let(
        rf"""CASE WHEN {text} IS NULL THEN 'none'
            WHEN {text} LIKE '____-__-__%' AND {text}[3] >= '0' THEN 'other'
            WHEN regexp_full_match({text}, '-?\d+([.,]\d+)?([eE][-+]?\d+)?')
            THEN CASE WHEN regexp_full_match({text}, '{COMPACT_DATE}') THEN 'other' ELSE 'number' END
            WHEN regexp_full_match({text}, '{DAY_AND_CLOCK}') THEN 'number'
            ELSE coalesce(nullif(regexp_extract({text}, '{NUMERIC_DATE}', 1), ''), 'other') END"""
    )
    query = parser.select(f"{shape} AS shape", "count(*)", f"min(position), arg_min({text}, position)")
    return f"{query} GROUP BY 1"


def _check_pattern(con: Connection, time: TimeColumns) -> None:
    if time.pattern:
        try:
            con.execute(f"SELECT try_strptime('', {literal(time.format)})").fetchall()
        except duckdb.Error as error:
            cause = str(error).splitlines()[0].rpartition(": ")[2]
            raise ConfigError(
                f"{time.setting} is {quoted(time.format)}, which is not a strftime pattern ({cause}). "
                'Write it like "%d/%m/%Y %H:%M:%S".'
            ) from None
