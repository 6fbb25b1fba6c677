"""A task's labelled examples as evaluation sees them. Each anchor has its own `Dataset`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from txnflow.config import Config
from txnflow.evaluation.controls import Control
from txnflow.evaluation.results import INCUMBENT, Counts, Metrics, Slice
from txnflow.features.periods import PartCounts
from txnflow.features.short_list import ShortList
from txnflow.prediction.metrics import NEED_PROBABILITIES, Figures, Meter
from txnflow.prediction.task import PredictionTask
from txnflow.store.executors import Executor

if TYPE_CHECKING:
    from txnflow.evaluation.boosting import FittedTrees, TreeFitter
    from txnflow.evaluation.importance import SelectedModel

Scores = dict[str, np.ndarray]
"""By model."""
Group = tuple[str, np.ndarray]
"""A slice's name, and which examples are in it."""


@dataclass(frozen=True)
class ScoredExamples:
    """Examples in the order of their numbers, with each model's scores."""

    numbers: np.ndarray
    label: np.ndarray
    is_labelled: np.ndarray
    entity: np.ndarray
    time: np.ndarray
    amount: np.ndarray | None = None
    """The money at stake: without its sign, and 0 where it is missing."""
    scores: Scores = field(default_factory=dict)
    alerts: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.numbers)

    def only(self, which: np.ndarray) -> "ScoredExamples":
        return ScoredExamples(
            self.numbers[which],
            self.label[which],
            self.is_labelled[which],
            self.entity[which],
            self.time[which],
            None if self.amount is None else self.amount[which],
            {model: score[which] for model, score in self.scores.items()},
            {model: alerts[which] for model, alerts in self.alerts.items()},
        )

    @property
    def by_time(self) -> np.ndarray:
        """The order of predictions.parquet, which does not depend on how the source was ordered."""
        return np.argsort(self.time, kind="stable")


class Dataset(ABC):
    config: Config
    task: PredictionTask
    folder: Path
    """The stage folder with the encoded examples."""
    feature_names: list[str]
    entity_hash: np.ndarray
    """For each example, from the entity's name alone, so that other entities cannot disturb a resample."""
    fit_label: np.ndarray
    """For each example, the label as it was known when the test started."""
    short_list: ShortList | None = None
    """If the last of the features are candidate classes, which LightGBM scores one by one."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A task on another machine maps the files again, instead of being sent them."""
        return type(self), (self.config, self.folder)

    @abstractmethod
    def examples(self, period: str) -> np.ndarray:
        """The numbers of the test's examples, or of those in `train` or `validation` that may be fitted on."""

    @abstractmethod
    def scored(self, period: str) -> ScoredExamples:
        """Those examples, as yet without scores."""

    @abstractmethod
    def key_columns(self, scored: ScoredExamples) -> dict[str, pa.Array]:
        """What names each example in predictions.parquet, and then its `label`."""

    def prediction_columns(self, score: np.ndarray) -> dict[str, pa.Array]:
        """What predictions.parquet has of the selected model beside its scores."""
        return {}

    # Fitting

    @abstractmethod
    def fit_lightgbm(self, fitter: "TreeFitter") -> dict[str, "FittedTrees"]:
        """`gbdt`, and any boosted baseline."""

    def fit_controls(self) -> dict[str, Control]:
        """The rules on one feature, fitted on the training examples."""
        return {}

    def control_outputs(self, controls: Mapping[str, Control], chosen: np.ndarray) -> dict[str, np.ndarray]:
        """Their raw outputs."""
        return {}

    def constant_scores(self, count: int) -> Scores:
        """The scores of the controls that predict the same for all, for so many examples."""
        return {}

    @abstractmethod
    def mature_examples(self) -> tuple[np.ndarray, np.ndarray] | None:
        """For `evaluate.fresh`: every example with a mature label, the test's too, and the labels of all examples."""

    def inspect(self, model: "SelectedModel", pool: Executor) -> tuple[list[str], dict[str, Any]]:
        """What validation shows about the inputs: warnings, and fields of `Details`."""
        return [], {}

    # Measuring

    @abstractmethod
    def measurable(self, test: ScoredExamples) -> tuple[np.ndarray, dict[str, Counts | PartCounts]]:
        """Which test examples count in the metrics, and the counts for metrics.json."""

    def meters(self, test: ScoredExamples, entity: np.ndarray, model: str) -> list[Meter]:
        """What is measured of a model's scores on the test."""
        return [self.task.output.meter(test.label, test.scores[model], entity)]

    def measure_slice(self, test: ScoredExamples, selected: str, group: Group) -> Slice:
        name, members = group
        examples = test.only(members)
        output = self.task.output
        figures = {
            model: model_figures(self.task, model, examples.label, score)[output.metric]
            for model, score in examples.scores.items()
        }
        result = Slice(name=name, examples=len(examples), figures=figures)
        if output.has_alerts:
            result.positives = int((examples.label == 1).sum())
            result.alerts = int(examples.alerts[selected].sum())
            result.caught = int((examples.alerts[selected] & (examples.label == 1)).sum())
        return result

    def details(self, test: ScoredExamples, selected: str, pool: Executor) -> dict[str, Any]:
        """Its fields of `Details`."""
        return {}

    @abstractmethod
    def cautions(self, metrics: Metrics) -> Iterator[str]:
        """Warnings about figures that rest on too little, or that look like leakage."""


def model_figures(task: PredictionTask, model: str, label: np.ndarray, score: np.ndarray) -> Figures:
    """The incumbent's scores are no probabilities, so it has no figure that would need them to be."""
    figures = task.output.figures(label, score)
    return {name: None if model == INCUMBENT and name in NEED_PROBABILITIES else figures[name] for name in figures}
