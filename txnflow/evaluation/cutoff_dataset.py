"""Evaluation's view of a task on entities at cutoffs, from its label stage's folder."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.config import Config
from txnflow.evaluation.dataset import ScoredExamples
from txnflow.evaluation.target_dataset import TargetDataset
from txnflow.features.cutoff_candidates import candidate_features
from txnflow.features.cutoffs import EXAMPLES, TARGET_SPEC, Cutoffs, TargetSpec


class CutoffDataset(TargetDataset):
    spec: TargetSpec

    def __init__(self, config: Config, folder: Path) -> None:
        super().__init__(config, folder, TargetSpec.read(folder / TARGET_SPEC), Cutoffs.open(folder))
        self.feature_names = [*self.spec.context, *(feature.name for feature in candidate_features(self.spec))]

    def key_columns(self, scored: ScoredExamples) -> dict[str, pa.Array]:
        as_read = pq.read_table(self.folder / EXAMPLES, columns=["entity", "answer"]).take(scored.numbers)
        unit = self.config.data.time_unit
        cutoff = pa.array(scored.time / unit) if unit else pa.array(scored.time, pa.timestamp("us", "UTC"))
        return {
            "entity": as_read["entity"].cast(pa.string()),
            "cutoff": cutoff if self.spec.target.has_cutoffs else pa.nulls(len(scored), cutoff.type),
            "label": self.task.output.label_column(scored.label, as_read["answer"]),
        }

    def mature_examples(self) -> tuple[np.ndarray, np.ndarray] | None:
        if not self.spec.target.is_split_by_time:  # no later test would be new to the model
            return None
        return np.flatnonzero(~np.isnan(self.fit_label)), self.fit_label
