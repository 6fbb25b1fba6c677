"""`data.where`: which rows are events. A filter is lists of values, so users' text is only ever compared."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from txnflow.config.data import DataConfig, Excluded
from txnflow.data.database import literal
from txnflow.data.parsing.text import MISSING, read_text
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
            values = {re.sub(r"^(-?\d+)\.0+$", r"\1", spelling.strip().lower()) for spelling in spellings}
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
