"""`data.where`: which rows are events. A filter is lists of values, so users' text is only ever compared."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from txnflow.config.data import DataConfig, Excluded
from txnflow.data.database import literal, one
from txnflow.data.parsing.text import MISSING, fold_spaces, read_text
from txnflow.data.shards import Shards
from txnflow.data.table import RowParser


@dataclass(frozen=True)
class _Condition:
    column: str
    values: tuple[str, ...]
    """In lower case. The empty text stands for a missing value."""
    keeps_listed: bool


@dataclass(frozen=True)
class RowFilter:
    """It judges a file's rows in SQL and a request's in Python, both by their values as `read_text` gives them."""

    conditions: list[_Condition]

    @classmethod
    def of(cls, data: DataConfig) -> Self:
        conditions = []
        for column, listed in data.where.items():
            spellings = listed.values if isinstance(listed, Excluded) else listed
            values = {re.sub(r"^(-?\d+)\.0+$", r"\1", fold_spaces(spelling).strip().lower()) for spelling in spellings}
            if not values.isdisjoint(MISSING):
                values.add("")
            conditions.append(_Condition(column, tuple(sorted(values)), not isinstance(listed, Excluded)))
        return cls(conditions)

    def sql(self, parser: RowParser) -> str:
        """True for a row that is kept."""
        tests = []
        for condition in self.conditions:
            value = f"lower(coalesce({read_text(parser, condition.column)}, ''))"
            operator = "IN" if condition.keeps_listed else "NOT IN"
            tests.append(f"{value} {operator} ({', '.join(map(literal, condition.values))})")
        return parser.let(" AND ".join(tests) or "true")

    def keeps(self, row: Mapping[str, str | None]) -> bool:
        return all(
            ((row[condition.column] or "").lower() in condition.values) == condition.keeps_listed
            for condition in self.conditions
        )


def filtered_fraud_warnings(rows: Shards) -> list[str]:
    """`rows` have `is_kept` and `label`. A column that changes once a fraud is found takes far more than its share."""
    by_shard = rows.map("SELECT is_kept, count(*) AS n, count(*) FILTER (label = 1) AS frauds FROM events GROUP BY 1")
    shares = "sum(n) FILTER (NOT is_kept) / sum(n), sum(frauds) FILTER (NOT is_kept) / nullif(sum(frauds), 0)"
    row_share, fraud_share = one(rows.con, f"SELECT {shares} FROM {by_shard}")
    if not fraud_share or fraud_share <= 2 * row_share:
        return []
    return [
        f"data.where leaves out {row_share:.0%} of the rows, but {fraud_share:.0%} of the frauds. If a column changes "
        "once a fraud is found, take it out of data.where: the model would never learn from those frauds."
    ]
