"""The labels of a target on events. They are stored in their event's row, in the column that training read."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from txnflow.config.targets import target_columns
from txnflow.data.database import Connection
from txnflow.inference.bundle.task import StoredTask
from txnflow.inference.server.values import InvalidValue, Value, label_parser

RowPatch = dict[str, Value]
"""New values for some columns of a stored row. None removes one."""
PatchedEvent = tuple[str, RowPatch]
"""With the event's id."""


def patched(row: dict[str, Value], patch: RowPatch) -> dict[str, Value]:
    return {name: value for name, value in (row | patch).items() if value is not None or name not in patch}


class TargetLabelParser:
    """It takes values that have been parsed as their column's text or numbers."""

    def __init__(self, con: Connection, task: StoredTask) -> None:
        target = task.event_spec.target
        assert target.event_label
        self.column = target.event_label
        self.known_at_column = f"{self.column}_known_at"
        self.is_number = target_columns(task.event_spec.name, target)[0].is_number
        self._spellings = target.label_values
        self._places: Mapping[Any, int] = {name: place for place, name in enumerate(task.output.classes or ())}
        self._yes_or_no = label_parser(con, self.column, self._spellings) if task.output.has_alerts else None
        self._standard = label_parser(con, self.column, None)

    def of_row(self, row: dict[str, Value]) -> RowPatch:
        """A row's label, if it has one, as a patch for another."""
        has_label = row.get(self.column) is not None
        return {name: row.get(name) for name in (self.column, self.known_at_column)} if has_label else {}

    def checked(self, values: list[Any]) -> list[Any]:
        """The labels, with an `InvalidValue` for one that is misspelt and None for one that is unknown."""
        return self._yes_or_no(values) if self._yes_or_no else values

    def as_stored(self, values: list[Any]) -> list[Any]:
        """Reported labels as their column spells them. A report may always say 1 or 0."""
        if not self._spellings:
            pairs = zip(values, self.checked(values), strict=True)
            return [label if type(label) is InvalidValue else value for value, label in pairs]
        spelt = {1: self._spellings.positive[0], 0: self._spellings.negative[0]}
        readings = zip(self.checked(values), self._standard(values), strict=True)
        labels = [standard if configured is None else configured for configured, standard in readings]
        return [spelt.get(label, label) for label in labels]

    def numbers(self, values: Sequence[Any]) -> np.ndarray:
        """The labels as features read them: NaN where unknown, or of a class that the model does not have."""
        labels = map(self._places.get, values) if self._places else self.checked(list(values))
        return np.array([None if type(label) is InvalidValue else label for label in labels], np.float64)
