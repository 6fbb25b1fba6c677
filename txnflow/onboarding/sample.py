"""A sample of a table, and the facts about each column from which its role is guessed."""

from dataclasses import dataclass, replace

from txnflow.data.database import Connection, one
from txnflow.data.parsing.numbers import NumberSurvey, read_number, survey_numbers
from txnflow.data.parsing.text import LOST_DIGITS, read_text
from txnflow.data.parsing.timestamps import COMPACT_DATE, ORDERS, TimeColumns, parse_time_text, read_time
from txnflow.data.table import Batch, RowParser, Table
from txnflow.features.periods import DAY
from txnflow.onboarding import names

_ROWS = 100_000
_CELLS = 2_000_000
_FEW = 12
_OFFSET = r"[-+]\d\d:?\d\d"
_SHAPES = {
    "digit": r".*\d.*",
    "list": r"(?s)\[.*\]",
    "cents": r"\D*\d[\d,. ]*[.,]\d\d?\D*|\D*\d+\D*",
    "money": r"\D{0,9}\d[\d, ]*\.\d\d\D{0,9}|\D{0,9}\d[\d. ]*,\d\d\D{0,9}",
    "measure": r"[-+]?\d[\d,.]* \D{1,9}",
    "clock": rf"(?i)\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]\.?m\.?)? ?(z|{_OFFSET}|[a-z]{{3,4}})?",
    "hhmmss": r"((1?\d|0\d|2[0-3])?[0-5]\d|\d)?[0-5]\d|\d",
    "moment": r".*\d.*\D\d\d?:\d\d.*",
    "zoned": r".*\d:\d\d.*(Z|[-+]\d\d?(:?\d\d)?| [A-Z]{3,4}| \pL+/\S+|\])",
    "zone": rf"\pL.*|{_OFFSET}",
    "plainly a zone": r"(Africa|America|Asia|Australia|Europe|Pacific|Etc|US)/\S+|((UTC|GMT) ?[-+].*|[-+]\d\d:\d\d)",
    "code": r"0\d+|-?\d{12,}",
    "date": rf"{COMPACT_DATE}(\D.*)?|.*(\d[-/., \pL]+[\d\pL]+[-/., \pL]+\d\d|\pL\.? \d+\pL*,? \d\d).*",
    "personal": r"[^@ ]+@[^@ ]+\.\w+|\d{4,6}[*xX#]{4,}\d{4}|\d{3}-\d\d-\d{4}|[A-Z]{2}\d\d[A-Z0-9]{4}\d{7}[A-Z0-9]*",
    "yymmdd": r"\d?\d?(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])",
}
_FEWEST_FRAUDS = 5
_PURE = 0.98


@dataclass(frozen=True)
class Facts:
    """About one column of the sample. Shares are of the values that are present."""

    name: str
    index: int
    rows: int
    present: int
    distinct: int
    values: dict[str, int]
    """With their counts, if there are few."""
    example: str
    """The first value."""
    odd: str
    """The first that is neither a number nor a date, if there is one."""
    mean_length: float
    numbers: float
    whole: bool
    least: float
    most: float
    dates: float
    days: int
    """On how many days its dates fall."""
    shapes: dict[str, float]
    """The share that has each of the looks in `_SHAPES`."""
    marks: NumberSurvey
    lost_digits: bool

    @property
    def complete(self) -> bool:
        return self.present >= 0.95 * self.rows

    @property
    def unique(self) -> bool:
        return self.distinct == self.rows

    @property
    def is_date(self) -> bool:
        # Eight digits are a date only if the name agrees.
        return self.dates >= 0.8 and (self.numbers < 0.5 or names.mentions(self.name, names.TIME))

    @property
    def fractional(self) -> bool:
        return self.numbers > 0.9 and not self.whole


def take_sample(table: Table) -> Table:
    """Rows drawn evenly from the whole table, the same ones every time."""
    every = -(-table.rows // min(_ROWS, _CELLS // max(1, len(table.columns))))
    batches = []
    for index, batch in enumerate(table.batches):
        table.con.execute(
            f"""CREATE TABLE drawn_{index} AS FROM ({batch.query})
            WHERE problem IS NULL AND (position * 2654435761 >> 12) % {every} = 0"""
        )
        batches.append(Batch(f"FROM drawn_{index}", batch.columns))
    return replace(table, batches=batches)


def describe_columns(sample: Table) -> list[Facts]:
    """Also creates `column_0`, ..., each with `position`, `value`, `number` and `date`."""
    marks = survey_numbers(sample, sample.columns)
    facts = []
    for index, name in enumerate(sample.columns):
        # Dates are slow to read, so only a column that looks the part is tried as one.
        for as_dates in (False, True):
            queries = [_read(batch, name, marks[name], as_dates) for batch in sample.batches]
            sample.con.execute(f"CREATE OR REPLACE TABLE column_{index} AS {' UNION ALL '.join(queries)}")
            found = _describe(sample.con, name, index, marks[name])
            if found.shapes["date"] < 0.5:
                break
        facts.append(found)
    return facts


def _read(batch: Batch, name: str, marks: NumberSurvey, as_dates: bool) -> str:
    reading, date = RowParser(batch), "NULL"
    text = read_text(reading, name)
    lost = " OR ".join(fault.condition for fault in reading.faults if fault.reason == LOST_DIGITS) or "false"
    if batch.columns[name].type.startswith(("TIMESTAMP", "DATE")):
        date = read_time(reading, TimeColumns([name], None, None), None)
    elif as_dates:
        date = f"coalesce({', '.join(parse_time_text(reading, text, order, None) for order in ORDERS)})"
    number = read_number(reading, name, "comma" if marks.proven == ["comma"] else "point", marks.plain)
    return reading.select(
        "position", f"{text} AS value", f"{number} AS number", f"{date}::BIGINT AS date", f"{lost} AS lost"
    )


def _describe(con: Connection, name: str, index: int, marks: NumberSurvey) -> Facts:
    shapes = ", ".join(f"count(*) FILTER (regexp_full_match(value, '{shape}'))" for shape in _SHAPES.values())
    rows, present, distinct, length, numbers, whole, least, most, dates, days, lost, example, odd, *shaped = one(
        con,
        f"""SELECT count(*), count(value), count(DISTINCT value), avg(length(value)), count(number),
            bool_and(number = floor(number)), min(number) FILTER (isfinite(number)),
            max(number) FILTER (isfinite(number)), count(date), count(DISTINCT floor(date / {DAY})),
            bool_or(lost), arg_min(value, position), arg_min(value, position) FILTER (number IS NULL AND date IS NULL),
            {shapes}
        FROM column_{index}""",
    )
    counting = f"SELECT value, count(value) FROM column_{index} GROUP BY 1 HAVING count(value) > 0 ORDER BY 2, 1"
    values = dict(con.execute(counting).fetchall()) if distinct <= _FEW else {}
    given = max(present, 1)
    return Facts(
        name=name,
        index=index,
        rows=rows,
        present=present,
        distinct=distinct,
        values=values,
        example=example or "",
        odd=odd or example or "",
        mean_length=length or 0,
        numbers=numbers / given,
        whole=bool(whole),
        least=least or 0,
        most=most or 0,
        dates=dates / given,
        days=days,
        shapes={shape: count / given for shape, count in zip(_SHAPES, shaped, strict=True)},
        marks=marks,
        lost_digits=bool(lost),
    )


def share_given_away(con: Connection, labelled: str, value: str, number: str = "NULL::DOUBLE") -> float:
    """The share of frauds that one rule on a column finds with next to no false alarms.

    A reason code that is filled in once a fraud is confirmed gives the label away like this.

    `labelled` is a relation with `label`. The rules are: some repeated values, any value, no value, and a
    `number` above or below that of all other events.
    """
    rows = f"(SELECT {value} AS value, {number} AS number, label FROM {labelled} WHERE label IS NOT NULL)"
    frauds, others, *found = one(
        con,
        f"""WITH groups AS (
            SELECT value, any_value(number) AS number, sum(label) AS frauds, count(*) - sum(label) AS others
            FROM {rows} GROUP BY value
        )
        SELECT sum(frauds), sum(others),
            sum(frauds) FILTER (frauds >= {_FEWEST_FRAUDS} AND frauds >= {_PURE} * (frauds + others)),
            CASE WHEN sum(frauds) FILTER (value IS NOT NULL) >= {_PURE} * sum(frauds + others)
                FILTER (value IS NOT NULL) THEN sum(frauds) FILTER (value IS NOT NULL) END,
            sum(frauds) FILTER (number > (SELECT max(number) FROM groups WHERE others > 0)),
            sum(frauds) FILTER (number < (SELECT min(number) FROM groups WHERE others > 0))
        FROM groups""",
    )
    if not frauds or frauds < _FEWEST_FRAUDS or others < frauds / 2:
        return 0.0
    return max(count or 0 for count in found) / frauds
