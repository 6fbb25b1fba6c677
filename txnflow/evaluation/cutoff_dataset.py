"""Evaluation's view of a task on entities at cutoffs, from its label stage's folder."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.config import Config
from txnflow.evaluation.controls import Control, fit_controls
from txnflow.evaluation.dataset import Dataset, ScoredExamples, Scores
from txnflow.evaluation.gbdt import FittedTrees, TreeFitter
from txnflow.evaluation.results import LEAKAGE, Counts, Metrics
from txnflow.evaluation.search import search_tree_shapes
from txnflow.features.cutoffs import EXAMPLES, TARGET_SPEC, Cutoffs, TargetSpec
from txnflow.features.periods import PartCounts
from txnflow.prediction.task import PredictionTask

_SUSPECT_METRICS = ("roc_auc", "accuracy", "r2")
_TOO_GOOD = 0.995
_ENOUGH_TO_SUSPECT = 100


class CutoffDataset(Dataset):
    def __init__(self, config: Config, folder: Path) -> None:
        self.config = config
        self.folder = folder
        self.spec = TargetSpec.read(folder / TARGET_SPEC)
        self.task = PredictionTask.of_target(self.spec)
        self.cutoffs = Cutoffs.open(folder)
        self.feature_names = self.spec.context
        self.entity_hash = self.cutoffs.entity_hash
        self.fit_label = self.cutoffs.label

    def examples(self, period: str) -> np.ndarray:
        return self.cutoffs.of_part(period)

    def scored(self, period: str) -> ScoredExamples:
        chosen = self.examples(period)
        label = self.cutoffs.label[chosen]
        return ScoredExamples(chosen, label, ~np.isnan(label), self.cutoffs.entity[chosen], self.cutoffs.time[chosen])

    def key_columns(self, scored: ScoredExamples) -> dict[str, pa.Array]:
        as_read = pq.read_table(self.folder / EXAMPLES, columns=["entity", "answer"]).take(scored.numbers)
        unit = self.config.data.time_unit
        cutoff = pa.array(scored.time / unit) if unit else pa.array(scored.time, pa.timestamp("us", "UTC"))
        return {
            "entity": as_read["entity"].cast(pa.string()),
            "cutoff": cutoff if self.spec.target.has_cutoffs else pa.nulls(len(scored), cutoff.type),
            "label": self.task.output.label_column(scored.label, as_read["answer"]),
        }

    def fit_lightgbm(self, fitter_for: Callable[[int], TreeFitter]) -> dict[str, FittedTrees]:
        return {"gbdt": search_tree_shapes(fitter_for(self.config.evaluate.gbdt.max_rows))}

    def fit_controls(self) -> dict[str, Control]:
        train = self.examples("train")
        context = self.cutoffs.context
        return fit_controls(
            self.task.output, self.feature_names, lambda column: context[train, column], self.fit_label[train]
        )

    def control_outputs(self, controls: Mapping[str, Control], chosen: np.ndarray) -> dict[str, np.ndarray]:
        return {name: control.raw_outputs(self.cutoffs.context)[chosen] for name, control in controls.items()}

    def constant_scores(self, count: int) -> Scores:
        constants = self.task.output.constants(self.fit_label[self.examples("train")])
        return {name: np.array([value] * count) for name, value in constants.items()}

    def mature_examples(self) -> tuple[np.ndarray, np.ndarray] | None:
        if not self.spec.target.is_split_by_time:  # no later test would be new to the model
            return None
        return np.flatnonzero(~np.isnan(self.fit_label)), self.fit_label

    def measurable(self, test: ScoredExamples) -> tuple[np.ndarray, dict[str, Counts | PartCounts]]:
        return test.is_labelled, {**self.spec.counts}

    def cautions(self, metrics: Metrics) -> Iterator[str]:
        if self.spec.counts["test"].examples < _ENOUGH_TO_SUSPECT:
            return
        for metric in _SUSPECT_METRICS:
            figure = metrics.test[metrics.shipped].get(metric) or 0
            repeats_the_past = (metrics.test.get("last_period", {}).get(metric) or 0) >= _TOO_GOOD - 0.02
            if figure >= _TOO_GOOD and not repeats_the_past:
                yield (
                    f"{LEAKAGE} for {self.task.name}, {metric} of {figure:.3f} is almost never real. "
                    "Check that every column was known at the cutoff, and that side tables that change have a "
                    "valid_from."
                )
