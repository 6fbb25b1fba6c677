"""What evaluation's views of targets have in common. Each reads its label stage's folder."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from txnflow.config import Config
from txnflow.evaluation.boosting import FittedTrees, TreeFitter
from txnflow.evaluation.controls import USUAL, Control, fit_controls
from txnflow.evaluation.dataset import Dataset, ScoredExamples, Scores
from txnflow.evaluation.results import LEAKAGE, Counts, Metrics
from txnflow.evaluation.search import fit_on_candidates, search_tree_shapes
from txnflow.features.cutoffs import BaseTargetSpec, Cutoffs
from txnflow.features.event_targets import LabelledEvents
from txnflow.features.periods import PartCounts
from txnflow.prediction.task import PredictionTask

_SUSPECT_METRICS = ("roc_auc", "accuracy", "r2")
_TOO_GOOD = 0.995
_ENOUGH_TO_SUSPECT = 100


class TargetDataset(Dataset):
    def __init__(self, config: Config, folder: Path, spec: BaseTargetSpec, labelled: Cutoffs | LabelledEvents) -> None:
        self.config = config
        self.folder = folder
        self.spec = spec
        self.labelled = labelled
        self.task = PredictionTask.of_target(spec)
        self.short_list = spec.short_list
        self.entity_hash = labelled.entity_hash
        self.fit_label = labelled.label

    def examples(self, period: str) -> np.ndarray:
        return self.labelled.of_part(period)

    def scored(self, period: str) -> ScoredExamples:
        chosen = self.examples(period)
        label = self.labelled.label[chosen]
        return ScoredExamples(chosen, label, ~np.isnan(label), self.labelled.entity[chosen], self.labelled.time[chosen])

    def fit_lightgbm(self, fitter: TreeFitter) -> dict[str, FittedTrees]:
        search = fit_on_candidates if self.short_list else search_tree_shapes
        return {"gbdt": search(fitter)}

    def fit_controls(self) -> dict[str, Control]:
        train = self.examples("train")
        fields = self.feature_names.index(self.spec.context[0])  # the columns before the context

        def read_column(column: int) -> np.ndarray:
            return self.labelled.context[train, column - fields]

        return fit_controls(self.task.output, self.feature_names, read_column, self.fit_label[train])

    def control_outputs(self, controls: Mapping[str, Control], chosen: np.ndarray) -> dict[str, np.ndarray]:
        inputs = self.task.anchor.open(self.folder)
        chunks = np.array_split(chosen, 1 + len(chosen) // inputs.chunk_size)
        return {
            name: np.concatenate([control.raw_outputs(inputs.features(chunk)) for chunk in chunks])
            for name, control in controls.items()
        }

    def constant_scores(self, count: int) -> Scores:
        constants = self.task.output.constants(self.fit_label[self.examples("train")])
        return {name: np.array([value] * count) for name, value in constants.items()}

    def measurable(self, test: ScoredExamples) -> tuple[np.ndarray, dict[str, Counts | PartCounts]]:
        return test.is_labelled, {**self.spec.counts}

    def cautions(self, metrics: Metrics) -> Iterator[str]:
        if self.spec.counts["test"].examples < _ENOUGH_TO_SUSPECT:
            return
        for metric in _SUSPECT_METRICS:
            figure = metrics.test[metrics.shipped].get(metric) or 0
            repeats_the_past = any(
                (metrics.test.get(control, {}).get(metric) or 0) >= _TOO_GOOD - 0.02
                for control in ("last_period", USUAL)
            )
            if figure >= _TOO_GOOD and not repeats_the_past:
                yield (
                    f"{LEAKAGE} for {self.task.name}, {metric} of {figure:.3f} is almost never real. "
                    "Check that every column was known when you predict, and that side tables that change have a "
                    "valid_from."
                )
