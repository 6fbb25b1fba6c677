"""Evaluation's view of a task on events, from the prepare stage's folder."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from txnflow.config import Config
from txnflow.evaluation import breakdown
from txnflow.evaluation.boosting import FittedTrees, TreeFitter
from txnflow.evaluation.dataset import Dataset, Group, ScoredExamples
from txnflow.evaluation.events import known_compromised, read_amounts, read_rows
from txnflow.evaluation.gbdt import sample_rows
from txnflow.evaluation.importance import SelectedModel, leaking_fields, permutation_importance
from txnflow.evaluation.policy import costs_by_event
from txnflow.evaluation.results import FEW_ENTITIES, FEW_EXAMPLES, LEAKAGE, RAW, Counts, EventSlice, Metrics
from txnflow.evaluation.search import fit_on_all_features, search_features
from txnflow.features import prepared
from txnflow.features.feature_groups import event_features, feature_specs, prepared_groups
from txnflow.features.periods import DAY, HOUR, PartCounts, Periods, microseconds
from txnflow.features.prepared import UNKNOWN, PreparedSummary
from txnflow.features.tokenizer import Tokenizer
from txnflow.prediction.anchors import EventInputs
from txnflow.prediction.metrics import Meter, calibration_meter, cost_meter, ranking_meter, review_meter
from txnflow.prediction.outputs.binary import log_loss_meter
from txnflow.prediction.task import PredictionTask
from txnflow.store.executors import Executor

_ENOUGH_TO_SUSPECT = 10
"""With fewer frauds, a near-perfect figure may be luck, so there is no warning of leakage."""
_TOO_GOOD = 0.995


class EventDataset(Dataset):
    def __init__(self, config: Config, folder: Path) -> None:
        self.config = config
        self.task = PredictionTask.fraud(config.evaluate.metric)
        self.folder = folder
        self.inputs = EventInputs.open(folder)
        self.tokenizer = Tokenizer.read(folder / prepared.TOKENIZER)
        self.periods = Periods.read(folder / prepared.PERIODS_FILE)
        self.summary = PreparedSummary.read(folder / prepared.SUMMARY)
        self.feature_groups = prepared_groups(config, folder)
        self.features = event_features(self.tokenizer, self.feature_groups)
        self.feature_names = [feature.name for feature in self.features]
        self.entity_hash = self.inputs.examples.entity_hash
        self.fit_label = self.inputs.examples.target

    def examples(self, period: str) -> np.ndarray:
        start, end = self.periods.bounds(period)
        return self.inputs.examples.between(start, end) if period == "test" else self.inputs.examples.to_fit(start, end)

    def scored(self, period: str) -> ScoredExamples:
        chosen = self.examples(period)
        is_test = period == "test"
        label = (self.inputs.examples.label if is_test else self.fit_label)[chosen]
        amount = read_amounts(self.folder, chosen) if is_test and self.tokenizer.amount_unit else None
        sequences = self.inputs.sequences
        return ScoredExamples(chosen, label, label != UNKNOWN, sequences.entity[chosen], sequences.time[chosen], amount)

    def key_columns(self, scored: ScoredExamples) -> dict[str, pa.Array]:
        ids = read_rows(self.folder, scored.numbers, ["id"])["id"]
        return {
            "id": ids.cast(pa.int64() if self.summary.integer_ids else pa.string()),
            "label": pa.array(scored.label, mask=~scored.is_labelled),
        }

    def fit_lightgbm(self, fitter: TreeFitter) -> dict[str, FittedTrees]:
        if not self.config.evaluate.gbdt.search:
            return {"gbdt": fit_on_all_features(fitter, self.tokenizer)}
        best, raw = search_features(fitter, self.tokenizer, self.features)
        return {"gbdt": best, RAW: raw}

    def mature_examples(self) -> tuple[np.ndarray, np.ndarray]:
        label = self.inputs.examples.label
        mature_until = self.summary.as_of - microseconds(self.config.data.label_delay)
        later = self.inputs.examples.between(self.periods.validation_end, mature_until)
        chosen = np.sort(np.concatenate([self.examples("train"), self.examples("validation"), later]))
        return chosen[label[chosen] != UNKNOWN], label

    def inspect(self, model: SelectedModel, pool: Executor) -> tuple[list[str], dict[str, Any]]:
        config = self.config
        train = self.examples("train")
        validation = self.examples("validation")
        sample, _ = sample_rows(train, self.fit_label[train] == 1, config.evaluate.gbdt.max_rows, config.seed)
        context = feature_specs(self.feature_groups)
        importance = permutation_importance(
            model, self.inputs, validation, self.tokenizer, context, config.model.max_window // 2, config.seed, pool
        )
        return list(leaking_fields(self.tokenizer, self.inputs, sample, validation)), {"reliance": importance}

    def measurable(self, test: ScoredExamples) -> tuple[np.ndarray, dict[str, Counts | PartCounts]]:
        counted = test.is_labelled
        excluded = {}
        if (span := self.config.evaluate.exclude_compromised) is not None:
            is_blocked = known_compromised(self.inputs, test, self.periods.test_start - microseconds(span))
            excluded["excluded"] = count_events(test.only(counted & is_blocked))
            counted = counted & ~is_blocked
        validation = self.scored("validation")
        return counted, {"validation": count_events(validation), "test": count_events(test.only(counted)), **excluded}

    def meters(self, test: ScoredExamples, entity: np.ndarray, model: str) -> list[Meter]:
        settings = self.config.evaluate
        score = test.scores[model]
        meters = [
            ranking_meter(test.label, score, entity, test.amount, settings.false_positive_rates),
            review_meter(test.label, score, entity, test.time // DAY, settings.alerts_per_day),
            log_loss_meter(test.label, score, entity),
            calibration_meter(test.label, score, entity),
        ]
        if settings.costs:
            meters.append(
                cost_meter(costs_by_event(settings.costs, test.alerts[model], test.label, test.amount), entity)
            )
        return meters

    def measure_slice(self, test: ScoredExamples, selected: str, group: Group) -> EventSlice:
        result = super().measure_slice(test, selected, group)
        members = group[1]
        precisions = result.figures
        if self.task.output.metric != "average_precision":
            precisions = {
                model: self.task.output.figures(test.label[members], score[members])["average_precision"]
                for model, score in test.scores.items()
            }
        return EventSlice(
            **dict(result), events=result.examples, frauds=result.positives or 0, average_precision=precisions
        )

    def details(self, test: ScoredExamples, selected: str, pool: Executor) -> dict[str, Any]:
        data = self.config.data
        costs = self.config.evaluate.costs
        measure = partial(self.measure_slice, test, selected)
        spans = breakdown.spans_of_days(test)
        groups = breakdown.standard_groups(self.folder, self.inputs.sequences, self.periods, data, test, pool)
        highest, missed = breakdown.cases(self.folder, data, test, selected)
        # The period may reach past the events, which would understate the alerts a day.
        end = int(test.time.max(initial=self.periods.test_start)) + (data.time_unit or HOUR)
        return {
            "days": (min(self.periods.test_end, end) - self.periods.test_start) / DAY,
            "by_day": dict(zip(spans, pool.map(measure, spans.values()), strict=True)),
            "slices": list(pool.map(measure, groups)),
            "highest": highest,
            "missed": missed,
            "costs": breakdown.cost_curve(test, selected, costs) if costs else [],
        }

    def cautions(self, metrics: Metrics) -> Iterator[str]:
        validation = metrics.counts["validation"]
        test = metrics.counts["test"]
        assert isinstance(validation, Counts) and isinstance(test, Counts)
        if _has_few_frauds(validation):
            yield (
                f"Validation has only {_describe(validation)}, so the choice of model, its calibration and its "
                "threshold are uncertain. Lengthen the validation period."
            )
        if not test.events:
            yield "The test period has no labelled events, so nothing was measured. Check split and data.as_of."
        elif not test.frauds:
            yield "The test period has no frauds, so the models cannot be compared on it. Lengthen or move it."
        elif _has_few_frauds(test):
            yield (
                f"The test figures rest on only {_describe(test)}; even their intervals may be too narrow. "
                "Lengthen the test period, or measure several with txnflow study."
            )
        precision = metrics.test[metrics.shipped]["average_precision"] or 0.0
        if precision >= _TOO_GOOD and test.frauds >= _ENOUGH_TO_SUSPECT:
            yield (
                f"{LEAKAGE} an average precision of {precision:.3f} is almost never real. Check "
                "that every field was known at its event's time, and that data.label_delay is not too short."
            )


def count_events(events: ScoredExamples) -> Counts:
    is_fraud = events.label == 1
    return Counts(
        events=len(events),
        frauds=int(is_fraud.sum()),
        entities=len(np.unique(events.entity)),
        entities_with_fraud=len(np.unique(events.entity[is_fraud])),
    )


def _has_few_frauds(counts: Counts) -> bool:
    return counts.frauds < FEW_EXAMPLES or counts.entities_with_fraud < FEW_ENTITIES


def _describe(counts: Counts) -> str:
    frauds = "1 fraud" if counts.frauds == 1 else f"{counts.frauds:,} frauds"
    entities = "1 entity" if counts.entities_with_fraud == 1 else f"{counts.entities_with_fraud:,} entities"
    return f"{frauds} in {entities}"
