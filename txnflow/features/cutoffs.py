"""What a target's label stage writes.

question.json     the target's spec: what is predicted, and how an example becomes features
sequences.arrow   the events that its examples see, as prepare's file has them
cutoffs.arrow     a row per example, ordered by entity, then cutoff
examples.parquet  the same rows as read: entity, cutoff, answer (the label as text), and the label file's columns
item_factors.safetensors    the low-rank summary of each large category, if there is one
candidates.arrow, linear.safetensors    with many classes: each example's short list, and the model that chose it
"""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

import numpy as np

from txnflow.config.added_fields import Added
from txnflow.config.targets import Kind, Target
from txnflow.features.attributes import AttributeEncoder
from txnflow.features.column_files import open_columns
from txnflow.features.cutoff_aggregates import CutoffFeaturePlan
from txnflow.features.periods import PERIODS, PartCounts
from txnflow.features.short_list import ShortList
from txnflow.store.files import Document

TARGET_SPEC = "question.json"
CUTOFFS = "cutoffs.arrow"
EXAMPLES = "examples.parquet"


class BaseTargetSpec(Document):
    """What question.json has for any target."""

    name: str
    target: Target
    """Its settings, with a label file's path left blank."""
    kind: Kind
    classes: list[str] | None
    metric: str
    one_signed_mean: Annotated[float, Added(was=0.0)] = 0.0
    """As in `OutputType`."""
    counts: dict[str, PartCounts]
    context: list[str] = []
    """The name of each feature."""
    formula_versions: Annotated[dict[str, int], Added(was={})] = {}
    """Those of the features whose formula is not at version 1."""
    short_list: Annotated[ShortList | None, Added(was=None)] = None
    """If LightGBM scores candidate classes."""
    test_start: int
    formats: dict[str, str]
    """How the table spells what the target reads, as in `PreparedSummary`."""
    warnings: list[str]


class TargetSpec(BaseTargetSpec):
    """That of a target on entities at cutoffs."""

    plan: CutoffFeaturePlan
    columns: AttributeEncoder
    """It encodes the label file's own columns."""
    quiet: int
    """The longest time that the whole table had no event before a cutoff that was fitted on."""
    tested_history: Annotated[int | None, Added(was=None)] = None
    """From the table's start to the first test cutoff."""
    file_formats: dict[str, str]
    file: list[str]
    """The checksums of the label file, if it has one."""

    @property
    def history_needed(self) -> int:
        """A shorter history is shorter than the model had in its test, and than it can look back."""
        return min(self.tested_history or self.plan.reach, self.plan.reach)


@dataclass(frozen=True)
class Cutoffs:
    time: np.ndarray
    """[examples] int64."""
    first: np.ndarray
    end: np.ndarray
    """[examples] int64: it sees the rows [first, end), which may be none."""
    entity: np.ndarray
    """[examples] int32, counting entities from 0."""
    entity_hash: np.ndarray
    part: np.ndarray
    """[examples] int8: the place in PERIODS."""
    label: np.ndarray
    """[examples] float64: 0 or 1, a number, or the place in `classes`. NaN for a class that only the test has."""
    context: np.ndarray
    """[examples, features] float32, of order one, NaN where there is nothing to know."""

    @classmethod
    def open(cls, folder: Path) -> "Cutoffs":
        columns = open_columns(folder / CUTOFFS)
        return cls(**{field.name: columns[field.name] for field in fields(cls)})

    def of_part(self, part: str) -> np.ndarray:
        return np.flatnonzero(self.part == PERIODS.index(part))
