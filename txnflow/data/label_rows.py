"""Rows of a target's label file that can be read, but would give wrong results if they were trained on."""

from dataclasses import dataclass

from txnflow.config.data import Column, DataConfig
from txnflow.config.targets import Labels
from txnflow.data.database import one
from txnflow.data.headers import quoted
from txnflow.data.table import BadRow, BadRows, Table
from txnflow.data.time_line import TimeLine
from txnflow.features.periods import DAY, show_day

_CUTOFF_MARGIN = 14 * DAY
"""A cutoff may lie this far outside the events."""
_FEW_CLASHES = 0.02
"""Up to this share of the rows, those of one entity and cutoff may well be different examples, such as two loans."""


@dataclass(frozen=True)
class LabelRowCheck:
    """Treats such rows of `listed` as bad rows: they are refused, or with `on_bad_rows: skip` deleted."""

    table: Table
    labels: Labels
    data: DataConfig
    bad_rows: BadRows

    def run(self, inputs: list[Column], time_line: TimeLine) -> list[str]:
        """Returns warnings of the clashes that are kept."""
        if self.labels.cutoff_column:
            self._check_cutoffs(self.labels.cutoff_column, time_line)
        same_time = " and cutoff" if self.labels.cutoff_column else ""
        warnings = self._check_clashes(
            [column.alias for column in inputs],
            "coalesce(label::VARCHAR, answer)",
            self.labels.label,
            f"contradicts the label of another row with the same entity{same_time}",
            "Keep one of them",
        )
        if self.labels.part:
            warnings += self._check_clashes(
                [],
                "part",
                self.labels.part,
                f"is not the part of another row with the same entity{same_time}, so the model would be tested on "
                "what it learnt",
                "Keep each entity in one part",
            )
        return warnings

    def _check_cutoffs(self, column: str, time_line: TimeLine) -> None:
        margin = max(_CUTOFF_MARGIN, 2 * time_line.usual_gap)
        first, last = (show_day(day, self.data.time_unit) for day in time_line.days[[0, -1]].tolist())
        self._refuse(
            f"AND cutoff NOT BETWEEN {time_line.start - margin} AND {time_line.end + margin}",
            column,
            f"is far outside the events, which run from {first} to {last}",
            "Bring the events of that time, remove the row",
        )

    def _check_clashes(self, keys: list[str], value: str, column: str, reason: str, cure: str) -> list[str]:
        same_example = ", ".join(["entity", "cutoff", *keys])
        clashes = f"QUALIFY count(DISTINCT {value}) OVER (PARTITION BY {same_example}) > 1"
        (count,) = one(self.table.con, f"SELECT count(*) FROM ({_rows(clashes)})")
        has_unread_columns = len(self.table.all_columns) > len(self.table.columns) - len(self.table.absent)
        if self.labels.cutoff_column and has_unread_columns and 0 < count <= _FEW_CLASHES * self.table.rows:
            return [
                f"{count:,} rows of {self.table.name} share their entity and cutoff with a row that differs in "
                f"column {quoted(column)}. Each counts as an example."
            ]
        self._refuse(clashes, column, reason, cure)
        return []

    def _refuse(self, condition: str, column: str, reason: str, cure: str) -> None:
        con = self.table.con
        rows = _rows(condition)
        positions = [position for (position,) in con.execute(f"{rows} ORDER BY position").fetchall()]
        if not positions:
            return
        texts = (f"SELECT position, {b.columns[column].sql}::VARCHAR FROM ({b.query})" for b in self.table.batches)
        values = dict(con.execute(f"FROM ({' UNION ALL '.join(texts)}) WHERE position IN ({rows})").fetchall())
        bad_rows = (BadRow(position, (column,), values[position], reason, cure) for position in positions)
        self.bad_rows.add(self.table, len(positions), bad_rows)
        con.execute(f"DELETE FROM listed WHERE position IN ({rows})")


def _rows(condition: str) -> str:
    return f"SELECT position FROM listed WHERE answer IS NOT NULL {condition}"
