"""From a task's test scores to predictions.parquet, metrics.json and details.json."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.config import Config
from txnflow.evaluation.bootstrap import estimate, number_entities, resample
from txnflow.evaluation.candidates import ModelSelection
from txnflow.evaluation.cutoff_dataset import CutoffDataset
from txnflow.evaluation.dataset import Dataset, Group, ScoredExamples, model_figures
from txnflow.evaluation.event_dataset import EventDataset
from txnflow.evaluation.event_target_dataset import EventTargetDataset
from txnflow.evaluation.results import (
    CANDIDATES,
    DETAILS,
    INCUMBENT,
    RAW,
    Details,
    Estimate,
    Metrics,
    Overlap,
    SelectionRule,
    Totals,
)
from txnflow.evaluation.selection import confidence_threshold
from txnflow.prediction.metrics import NEED_PROBABILITIES, Meter, MetricDraws, alert_meter, automation_meter, defined
from txnflow.prediction.outputs import OutputType, score_array, score_column
from txnflow.store.executors import SEQUENTIAL, Executor
from txnflow.store.graph import METRICS, PREDICTIONS


def open_dataset(config: Config, target: str | None, folders: Mapping[str, Path]) -> Dataset:
    """`folders` has the task's own stages, by the stage's name."""
    if target is None:
        return EventDataset(config, folders["prepare"])
    return (EventTargetDataset if config.targets[target].event_label else CutoffDataset)(config, folders["label"])


def write_predictions(path: Path, dataset: Dataset, scored: ScoredExamples, selected: str) -> None:
    scores = {"score": scored.scores[selected]} | {f"score_{model}": score for model, score in scored.scores.items()}
    columns = dataset.key_columns(scored) | dataset.prediction_columns(scores["score"])
    table = pa.table(columns | {name: score_column(score) for name, score in scores.items()})
    pq.write_table(table.take(scored.by_time).combine_chunks(), path)


def read_predictions(path: Path, dataset: Dataset, period: str) -> ScoredExamples:
    scored = dataset.scored(period)
    table = pq.read_table(path).take(np.argsort(scored.by_time))
    columns = [name for name in table.column_names if name.startswith("score_")]
    return replace(scored, scores={name.removeprefix("score_"): score_array(table[name]) for name in columns})


@dataclass(frozen=True)
class ValidationResults:
    """All that is settled on validation, before the test is looked at."""

    choices: ModelSelection
    """With a threshold for each baseline too."""
    rule: SelectionRule | None
    shares: dict[str, float]
    """Of the blend, as in `Metrics`."""
    validation: ScoredExamples
    warnings: list[str]
    details: dict[str, Any]
    """The fields of `Details` that do not depend on the test."""


def measure(
    folder: Path,
    dataset: Dataset,
    selection: ValidationResults,
    test: ScoredExamples,
    groups: Iterable[Group] = (),
    pool: Executor = SEQUENTIAL,
) -> Metrics:
    """Write the three files into `folder`. `groups` are the user's slices of the test."""
    output = dataset.task.output
    choices = selection.choices
    selected = choices.shipped
    write_predictions(folder / PREDICTIONS, dataset, test, selected)
    is_counted, counts = dataset.measurable(test)
    counted = test.only(is_counted)
    if output.has_alerts:
        counted = replace(counted, alerts=_alerts(counted, choices))

    confidence_thresholds = _confidence_thresholds(output, selection.validation)
    draws = _resample(dataset, counted, confidence_thresholds, pool)
    estimates = {model: {name: estimate(values) for name, values in draws[model].items()} for model in draws}
    differences: dict[str, dict[str, dict[str, Estimate]]] = {model: {} for model in draws}
    for model, other in permutations(draws, 2):
        differences[model][other] = {name: estimate(draws[model][name] - draws[other][name]) for name in draws[model]}
    validation = selection.validation
    groups = ((name, members[is_counted]) for name, members in groups)
    metrics = Metrics(
        kind=output.kind,
        classes=output.classes,
        metric=output.metric,
        shipped=selected,
        selected_by=selection.rule,
        threshold=choices.thresholds.get(selected),
        counts=counts,
        unlabelled=int((~test.is_labelled).sum()),
        validation={
            model: model_figures(dataset.task, model, validation.label, score)
            for model, score in validation.scores.items()
        },
        test={model: {name: figure.value for name, figure in estimates[model].items()} for model in draws},
        intervals={model: {name: figure.interval for name, figure in estimates[model].items()} for model in draws},
        differences=differences,
        warnings=[],
        costs=choices.costs,
        slices=list(pool.map(partial(dataset.measure_slice, counted, selected), groups)),
        overlap=_overlap(counted, selected) if INCUMBENT in counted.alerts else None,
        totals={"validation": _totals(validation), "test": _totals(counted)} if output.has_totals else {},
        shares=selection.shares,
        automatic_from=confidence_thresholds.get(selected),
    )
    metrics.warnings = list(dict.fromkeys([*selection.warnings, *dataset.cautions(metrics)]))
    metrics.write(folder / METRICS)

    charted = {model: score for model, score in counted.scores.items() if model in (*CANDIDATES, RAW, INCUMBENT)}
    details = selection.details | dataset.details(counted, selected, pool)
    details |= output.diagnostics(counted.label, charted, selected, counted.amount)
    for name in ("calibration", "confidence"):  # the incumbent's scores are no probabilities
        details.get(name, {}).pop(INCUMBENT, None)
    details["resampled"] = {model: [*map(defined, draws[model][output.metric][1:].round(6))] for model in draws}
    Details(**details).write(folder / DETAILS)
    return metrics


def _alerts(test: ScoredExamples, choices: ModelSelection) -> dict[str, np.ndarray]:
    alerts = {
        model: choices.policy(model).alerts(score, test.amount)
        for model, score in test.scores.items()
        if model != INCUMBENT
    }
    if INCUMBENT in test.scores:  # it has no scale, so it gets as many alerts as the selected model
        rank = np.argsort(np.argsort(-test.scores[INCUMBENT], kind="stable"))
        alerts[INCUMBENT] = rank < alerts[choices.shipped].sum()
    return alerts


def _confidence_thresholds(output: OutputType, validation: ScoredExamples) -> dict[str, float | None]:
    """By model, if it predicts a class."""
    confidences = {model: output.confidence(validation.label, score) for model, score in validation.scores.items()}
    return {model: confidence_threshold(*confidence) for model, confidence in confidences.items() if confidence}


def _resample(
    dataset: Dataset, test: ScoredExamples, confidence_thresholds: dict[str, float | None], pool: Executor
) -> dict[str, MetricDraws]:
    entity = number_entities(test.entity)
    meters = dict(zip(test.scores, pool.map(partial(_meters, dataset, test, entity), test.scores), strict=True))
    for model, score in test.scores.items():
        if confidence := dataset.task.output.confidence(test.label, score):
            probability, is_right = confidence
            meters[model].append(
                automation_meter(probability >= (confidence_thresholds[model] or np.inf), is_right, entity)
            )
    informative = dataset.task.output.informative(test.label)
    # The seed is not the run's: every run on the same test gets the same resamples, so that a study can pair them.
    draws = resample(meters, informative, entity, dataset.config.evaluate.resamples, 0, pool)
    for name in draws.get(INCUMBENT, {}).keys() & NEED_PROBABILITIES:
        draws[INCUMBENT][name][:] = np.nan
    return draws


def _meters(dataset: Dataset, test: ScoredExamples, entity: np.ndarray, model: str) -> list[Meter]:
    meters = dataset.meters(test, entity, model)
    if test.alerts:
        meters.append(alert_meter(test.label, test.alerts[model], entity))
    return meters


def _totals(examples: ScoredExamples) -> Totals:
    return Totals(
        actual=examples.label.sum(), predicted={model: score.sum() for model, score in examples.scores.items()}
    )


def _overlap(test: ScoredExamples, selected: str) -> Overlap:
    by_selected = test.alerts[selected][test.label == 1]
    by_incumbent = test.alerts[INCUMBENT][test.label == 1]
    return Overlap(
        alerts=int(test.alerts[selected].sum()),
        both=int((by_selected & by_incumbent).sum()),
        only_shipped=int((by_selected & ~by_incumbent).sum()),
        only_incumbent=int((~by_selected & by_incumbent).sum()),
        neither=int((~by_selected & ~by_incumbent).sum()),
    )
