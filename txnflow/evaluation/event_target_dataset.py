"""Evaluation's view of a target with a label for each event, from its label stage's folder."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.config import Config
from txnflow.evaluation.controls import USUAL, Control
from txnflow.evaluation.dataset import ScoredExamples
from txnflow.evaluation.target_dataset import TargetDataset
from txnflow.features.cutoffs import EXAMPLES, TARGET_SPEC
from txnflow.features.event_targets import USUAL_LABEL, EventTargetSpec, LabelledEvents, known_labels_name
from txnflow.features.metadata import FEATURE_METADATA, FeatureMetadata
from txnflow.prediction.outputs import UNSEEN
from txnflow.store.executors import Executor


class EventTargetDataset(TargetDataset):
    spec: EventTargetSpec

    def __init__(self, config: Config, folder: Path) -> None:
        super().__init__(config, folder, EventTargetSpec.read(folder / TARGET_SPEC), LabelledEvents.open(folder))
        self.feature_names = [feature.name for feature in FeatureMetadata.read(folder / FEATURE_METADATA).features]

    def key_columns(self, scored: ScoredExamples) -> dict[str, pa.Array]:
        as_read = pq.read_table(self.folder / EXAMPLES, columns=["id", "answer"]).take(scored.numbers)
        return {"id": as_read["id"], "label": self.task.output.label_column(scored.label, as_read["answer"])}

    def prediction_columns(self, score: np.ndarray) -> dict[str, pa.Array]:
        return self.task.output.prediction_columns(score)

    def fit_controls(self) -> dict[str, Control]:
        if self.short_list is None:
            return super().fit_controls()
        return {USUAL: Control(column=self.feature_names.index(f"candidate 1: {USUAL_LABEL}"), rule=self.short_list)}

    def mature_examples(self) -> tuple[np.ndarray, np.ndarray]:
        is_unseen = (self.fit_label == UNSEEN) & bool(self.spec.classes)
        return np.flatnonzero(~is_unseen), self.fit_label

    def details(self, test: ScoredExamples, selected: str, pool: Executor) -> dict[str, Any]:
        """Events without earlier labels to go by are the hard ones."""
        data = self.config.data
        names = {"entity": " and ".join(data.entity)} | {name: name for name in data.counterparties}
        groups = []
        for subject, name in names.items():
            is_new = self.labelled.context[test.numbers, self.spec.context.index(known_labels_name(subject))] == 0
            groups += [(f"{name} with known labels", ~is_new), (f"{name} with no known label", is_new)]
        return {"slices": [self.measure_slice(test, selected, group) for group in groups if group[1].any()]}
