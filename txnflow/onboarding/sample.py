"""A sample of a table, and a profile of each column, from which its role is guessed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from txnflow.data.database import Connection, one
from txnflow.data.fraud_labels import NEGATIVE, POSITIVE
from txnflow.data.parsing.numbers import CURRENCY_SIGN, LARGEST, NumberSurvey, read_number, survey_numbers
from txnflow.data.parsing.text import LOST_DIGITS, read_text
from txnflow.data.parsing.timestamps import COMPACT_DATE, DAY_AND_CLOCK, ORDERS, TimeColumns, parse_time_text, read_time
from txnflow.data.table import Batch, RowParser, Table
from txnflow.features.periods import DAY
from txnflow.onboarding import names

_ROWS = 100_000
_CELLS = 2_000_000
_FEW_VALUES = 12
_OFFSET = r"[-+]\d\d:?\d\d"
_PATTERNS = {
    "digit": r".*\d.*",
    "round": r"\d+0",
    "list": r"(?s)\[.*\]",
    "cents": r"\D*\d[\d,. ]*[.,]\d\d?\D*|\D*\d+\D*",
    "money": r"\D{0,9}\d[\d, ]*\.\d\d\D{0,9}|\D{0,9}\d[\d. ]*,\d\d\D{0,9}",
    "currency": f"(?i){CURRENCY_SIGN}",
    "measure": r"[-+]?\d[\d,.]* \D{1,9}",
    "clock": rf"(?i)\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]\.?m\.?)? ?(z|{_OFFSET}|[a-z]{{3,4}})?",
    "day and clock": DAY_AND_CLOCK,
    "hhmmss": r"((1?\d|0\d|2[0-3])?[0-5]\d|\d)?[0-5]\d|\d",
    "timestamp": r".*\d.*\D\d\d?:\d\d.*",
    "zoned": r".*\d:\d\d.*(Z|[-+]\d\d?(:?\d\d)?| [A-Z]{3,4}| \pL+/\S+|\])",
    "zone": rf"\pL.*|{_OFFSET}",
    "certain zone": r"(Africa|America|Asia|Australia|Europe|Pacific|Etc|US)/\S+|((UTC|GMT) ?[-+].*|[-+]\d\d:\d\d)",
    "code": r"0\d+|-?\d{12,}|\d{8,}\.\d{9,}|[\pL#]+[-_]?\d[-\w]*",
    "date": rf"{COMPACT_DATE}(\D.*)?|.*(\d[-/., \pL]+[\d\pL]+[-/., \pL]+\d\d|\pL\.? \d+\pL*,? \d\d).*",
    "personal": r"[^@ ]+@[^@ ]+\.\w+|\d{4,6}[*xX#]{4,}\d{4}|\d{3}-\d\d-\d{4}|[A-Z]{2}\d\d ?\w{4}( ?\d){7}[A-Z0-9 ]*",
    "words": r"(?s).*(\pL[\pL\pM].*\s.*\pL[\pL\pM]|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{3}).*",
    "yymmdd": r"\d?\d?(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])",
}
_MIN_FRAUDS = 5
_MIN_PRECISION = 0.98


@dataclass(frozen=True)
class ColumnProfile:
    """One column of the sample. Shares are of the values that are present."""

    name: str
    table: str
    """The SQL table with its `position`, `value`, `number` and `date`."""
    rows: int
    table_rows: int
    present: int
    distinct: int
    value_counts: dict[str, int]
    """The rarest value comes first. It is empty unless there are few values."""
    example: str
    unreadable_example: str
    """The first value that is neither a number nor a date, or else `example`."""
    number_share: float
    is_integer: bool
    minimum: float
    maximum: float
    date_share: float
    days: int
    """The number of days on which its dates fall."""
    shares: dict[str, float]
    """The share that matches each of `_PATTERNS`."""
    number_format: NumberSurvey
    lost_digits: bool
    numbers: np.ndarray = field(compare=False)
    """In the order of the rows, with NaN for what is no number."""

    def rank(self, vocabulary: str) -> tuple[float, int]:
        """Lowest for the name with the earliest word of `vocabulary`, and then for the shortest."""
        words = names.words(self.name)
        return next((index for index, word in enumerate(vocabulary.split()) if word in words), math.inf), len(words)

    def growth_with(self, other: "ColumnProfile") -> float:
        """The slope between their logarithms: 1 if this column is proportional to the other, and 0 if unrelated."""
        is_usual = abs(other.numbers) <= np.quantile(np.nan_to_num(abs(other.numbers)), 0.95)
        both = is_usual & (abs(self.numbers * other.numbers) > 0)
        x, y = (np.log(abs(column.numbers[both])) for column in (other, self))
        return float(np.cov(x, y, bias=True)[0, 1] / x.var()) if len(set(x)) > 1 else math.nan

    @property
    def sample_note(self) -> str:
        """For a statement about every row, which holds only for those of the sample."""
        return f" in a sample of {self.rows:,} rows" if self.rows < 0.9 * self.table_rows else ""

    @property
    def lowercase_values(self) -> set[str]:
        return {value.lower() for value in self.value_counts}

    @property
    def is_complete(self) -> bool:
        return self.present >= 0.95 * self.rows

    @property
    def is_unique(self) -> bool:
        return self.distinct == self.rows

    @property
    def is_date(self) -> bool:
        # Eight digits are a date only if the name agrees.
        return self.date_share >= 0.8 and (self.number_share < 0.5 or names.mentions(self.name, names.TIME))

    @property
    def is_numeric(self) -> bool:
        return self.number_share > 0.9

    @property
    def is_fractional(self) -> bool:
        return self.is_numeric and not self.is_integer and self.shares["code"] < 0.5

    @property
    def is_key(self) -> bool:
        return self.date_share < 0.5 and (not self.is_fractional or names.ends_with(self.name, "id"))

    @property
    def is_flag(self) -> bool:
        return bool(self.value_counts) and self.lowercase_values <= {*POSITIVE, *NEGATIVE}

    @property
    def is_money(self) -> bool:
        return bool(self.number_format.currencies) or (self.is_fractional and self.shares["cents"] == 1)

    @property
    def is_code(self) -> bool:
        """Whether its digits name something. Those of a postcode are always as many, and are not rounded."""
        is_count = names.words(self.name)[:1] in (["num"], ["number"], ["no"], ["nr"])  # as in `num_items`
        is_quantity = is_count or names.mentions(
            self.name, f"age count days limit balance income salary {names.AMOUNT}"
        )
        is_named = names.mentions(self.name, f"{names.CODE} {names.INSTRUMENT}")
        has_one_width = self.is_integer and self.minimum >= 10 ** int(math.log10(max(self.maximum, 1)))
        is_postcode = has_one_width and self.maximum > 2200 and self.distinct > 5 and self.shares["round"] < 0.5
        return self.is_key and (self.shares["code"] > 0.05 or (not is_quantity and (is_named or is_postcode)))


def take_sample(table: Table) -> Table:
    """Rows drawn evenly from the whole table, the same ones every time."""
    stride = math.ceil(table.rows / min(_ROWS, _CELLS // max(1, len(table.columns))))
    batches = []
    for index, batch in enumerate(table.batches):
        table.con.execute(
            f"""CREATE TABLE sample_batch_{index} AS FROM ({batch.query})
            WHERE problem IS NULL AND (position * 2654435761 >> 12) % {stride} = 0"""
        )
        batches.append(Batch(f"FROM sample_batch_{index}", batch.columns))
    return replace(table, batches=batches)


def create_table(sample: Table, name: str, columns: Callable[[RowParser], str]) -> None:
    """Create a table of the sample's `position` and the select list that `columns` builds for each batch."""
    queries = [parser.select("position", columns(parser)) for parser in map(RowParser, sample.batches)]
    sample.con.execute(f"CREATE OR REPLACE TABLE {name} AS {' UNION ALL '.join(queries)}")


def profile_columns(sample: Table) -> dict[str, ColumnProfile]:
    number_formats = survey_numbers(sample, sample.columns)
    profiles = {}
    for index, name in enumerate(sample.columns):
        table = f"column_{index}"
        # Dates are slow to parse, so only a column that looks like dates is tried as such.
        for parse_dates in (False, True):
            create_table(sample, table, partial(_parse_column, name, number_formats[name], parse_dates))
            profiles[name] = _profile(sample, name, table, number_formats[name])
            if profiles[name].shares["date"] < 0.5:
                break
    return profiles


def _parse_column(name: str, number_format: NumberSurvey, parse_dates: bool, parser: RowParser) -> str:
    text = read_text(parser, name)
    lost = " OR ".join(fault.condition for fault in parser.faults if fault.reason == LOST_DIGITS) or "false"
    date = "NULL"
    if parser.column(name).type.startswith(("TIMESTAMP", "DATE")):
        date = read_time(parser, TimeColumns([name], None, None), None)
    elif parse_dates:
        date = f"coalesce({', '.join(parse_time_text(parser, text, order, None) for order in ORDERS)})"
    number = read_number(parser, name, "comma" if number_format.proven == ["comma"] else "point", number_format.plain)
    return f"{text} AS value, {number} AS number, {date}::BIGINT AS date, {lost} AS lost"


def _profile(sample: Table, name: str, table: str, number_format: NumberSurvey) -> ColumnProfile:
    con = sample.con
    shares = ", ".join(
        f"'{key}': count(*) FILTER (regexp_full_match(value, '{pattern}')) / greatest(present, 1)"
        for key, pattern in _PATTERNS.items()
    )
    (statistics,) = one(
        con,
        f"""SELECT statistics FROM (
            SELECT count(*) AS rows, count(value) AS present, count(DISTINCT value) AS distinct,
                coalesce(arg_min(value, position), '') AS example,
                coalesce(nullif(arg_min(value, position) FILTER (number IS NULL AND date IS NULL), ''), example)
                    AS unreadable_example,
                count(number) / greatest(present, 1) AS number_share,
                coalesce(bool_and(number = floor(number)), false) AS is_integer,
                coalesce(min(number) FILTER (isfinite(number)), 0) AS minimum,
                coalesce(max(number) FILTER (isfinite(number)), 0) AS maximum,
                count(date) / greatest(present, 1) AS date_share, count(DISTINCT floor(date / {DAY})) AS days,
                {{{shares}}} AS shares, coalesce(bool_or(lost), false) AS lost_digits, {sample.rows} AS table_rows
            FROM {table}
        ) statistics""",
    )
    counts_query = f"SELECT value, count(value) FROM {table} GROUP BY 1 HAVING count(value) > 0 ORDER BY 2, 1"
    value_counts = dict(con.execute(counts_query).fetchall()) if statistics["distinct"] <= _FEW_VALUES else {}
    numbers_query = f"SELECT if(abs(number) < {LARGEST}, number, 'nan') AS x FROM {table} ORDER BY position"
    statistics["numbers"] = con.sql(numbers_query).fetchnumpy()["x"]
    return ColumnProfile(name, table, value_counts=value_counts, number_format=number_format, **statistics)


def single_rule_recall(con: Connection, labelled: str, value: str, number: str) -> float:
    """The share of frauds that one rule on a column finds with almost no false positives.

    A high share suggests leakage, as from a reason code that is filled in once a fraud is confirmed.

    `labelled` is a relation with `label`. The rules are: some repeated values, any value, no value, and a
    `number` above or below that of all other events.
    """
    rows = f"(SELECT {value} AS value, {number} AS number, label FROM {labelled} WHERE label IS NOT NULL)"
    frauds, negatives, *frauds_by_rule = one(
        con,
        f"""WITH groups AS (
            SELECT value, any_value(number) AS number, sum(label) AS frauds, count(*) - sum(label) AS others
            FROM {rows} GROUP BY value
        )
        SELECT sum(frauds), sum(others),
            sum(frauds) FILTER (frauds >= {_MIN_FRAUDS} AND frauds >= {_MIN_PRECISION} * (frauds + others)),
            CASE WHEN sum(frauds) FILTER (value IS NOT NULL) >= {_MIN_PRECISION} * sum(frauds + others)
                FILTER (value IS NOT NULL) THEN sum(frauds) FILTER (value IS NOT NULL) END,
            sum(frauds) FILTER (number > (SELECT max(number) FROM groups WHERE others > 0)),
            sum(frauds) FILTER (number < (SELECT min(number) FROM groups WHERE others > 0))
        FROM groups""",
    )
    if not frauds or frauds < _MIN_FRAUDS or negatives < frauds / 2:
        return 0.0
    return max(count or 0 for count in frauds_by_rule) / frauds
