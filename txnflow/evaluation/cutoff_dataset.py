"""Evaluation's view of a task on entities at cutoffs, from its label stage's folder."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.config import Config
from txnflow.evaluation.dataset import Dataset, ScoredExamples, Scores
from txnflow.evaluation.gbdt import FittedTrees, TreeFitter
from txnflow.evaluation.results import LEAKAGE, Counts, Metrics
from txnflow.evaluation.search import search_tree_shapes
from txnflow.features.cutoff_aggregates import RECENCY
from txnflow.features.cutoffs import EXAMPLES, TARGET_SPEC, Cutoffs, TargetSpec
from txnflow.features.periods import DAY, PartCounts
from txnflow.prediction.task import PredictionTask

_SUSPECT_METRICS = ("roc_auc", "accuracy", "r2")
_TOO_GOOD = 0.995
_ENOUGH_TO_SUSPECT = 100


class CutoffDataset(Dataset):
    def __init__(self, config: Config, folder: Path) -> None:
        self.config = config
        self.folder = folder
        self.question = TargetSpec.read(folder / TARGET_SPEC)
        self.task = PredictionTask.of_target(self.question)
        self.cutoffs = Cutoffs.open(folder)
        self.feature_names = self.question.context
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
            "cutoff": cutoff if self.question.target.has_cutoffs else pa.nulls(len(scored), cutoff.type),
            "label": self.task.output.label_column(scored.label, as_read["answer"]),
        }

    def fit_lightgbm(self, fitter: Callable[[int], TreeFitter]) -> dict[str, FittedTrees]:
        return {"gbdt": search_tree_shapes(fitter(self.config.evaluate.gbdt.max_rows))}

    def rule_scores(self, chosen: np.ndarray) -> Scores:
        output = self.task.output
        train = self.examples("train")
        label = self.fit_label[train]
        log_days = self.cutoffs.context[:, self.feature_names.index(RECENCY.name)]
        recency = np.nan_to_num(log_days, nan=np.log1p(self.question.plan.reach / DAY))
        recency = recency.astype(np.float64)
        scores = {"recency": output.rule(recency[train], label, recency[chosen])}
        if self.question.target.aggregate:
            last_period = self.cutoffs.last_period
            scores["last_period"] = output.persistence(last_period[train], label, last_period[chosen])
        return scores | {name: np.array([value] * len(chosen)) for name, value in output.constants(label).items()}

    def mature_examples(self) -> tuple[np.ndarray, np.ndarray] | None:
        if not self.question.target.is_split_by_time:  # no later test would be new to the model
            return None
        return np.flatnonzero(~np.isnan(self.fit_label)), self.fit_label

    def measurable(self, test: ScoredExamples) -> tuple[np.ndarray, dict[str, Counts | PartCounts]]:
        return test.is_labelled, {**self.question.counts}

    def cautions(self, metrics: Metrics) -> Iterator[str]:
        if self.question.counts["test"].examples < _ENOUGH_TO_SUSPECT:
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
