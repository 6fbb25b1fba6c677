"""A query that interprets one batch step by step, and notes what makes a row bad."""

import re
from dataclasses import dataclass

from txnflow.training.sources.table import Batch, Column

INTEGER_TYPES = {f"{sign}{size}" for sign in ("", "U") for size in ("TINYINT", "SMALLINT", "INTEGER", "BIGINT")}


@dataclass(frozen=True)
class Fault:
    condition: str
    columns: tuple[str, ...]
    reason: str
    """Completes `"value" in column "name" ...`."""
    cure: str = "Fix the row"


class Reading:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.faults: list[Fault] = []
        self._names: dict[str, str] = {}
        self._depths: dict[str, int] = {}

    def column(self, name: str) -> Column:
        return self.batch.columns[name]

    def let(self, expression: str) -> str:
        """A name for an expression, which is then worked out once a row however often it is used."""
        if expression not in self._names:
            name = self._names[expression] = f"step_{len(self._names)}"
            used = re.findall(r"step_\d+", expression)
            self._depths[name] = 1 + max((self._depths.get(step, 0) for step in used), default=0)
        return self._names[expression]

    def refuse(self, condition: str, columns: str | list[str], reason: str, cure: str = Fault.cure) -> None:
        fault = Fault(condition, (columns,) if isinstance(columns, str) else tuple(columns), reason, cure)
        if fault not in self.faults:
            self.faults.append(fault)

    def select(self, *columns: str) -> str:
        """Never filter the result on a step: DuckDB would write the steps out in full, exponentially long."""
        query = self.batch.query
        for depth in sorted(set(self._depths.values())):
            steps = (f"{sql} AS {name}" for sql, name in self._names.items() if self._depths[name] == depth)
            query = f"SELECT *, {', '.join(steps)} FROM ({query})"
        return f"SELECT {', '.join(columns)} FROM ({query})"

    def first_fault(self) -> str:
        """SQL for the index of a row's first fault: -1 if the line is no row at all, NULL if it is good."""
        cases = "".join(f" WHEN {fault.condition} THEN {index}" for index, fault in enumerate(self.faults))
        return f"(CASE WHEN problem IS NOT NULL THEN -1{cases} END)::SMALLINT"


def is_numeric(kind: str) -> bool:
    return kind in INTEGER_TYPES or kind in ("FLOAT", "DOUBLE") or kind.startswith("DECIMAL")
