"""Evaluate a target: fit its boosted baseline, choose among the arms on validation, then measure them on the test."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.training.engine.devices import World, setup_torch
from txnflow.training.engine.inference import answers
from txnflow.training.evaluation.arms import INPUTS, Arms
from txnflow.training.evaluation.assessment import estimate, number_entities, resample
from txnflow.training.evaluation.gbdt import Boosted
from txnflow.training.evaluation.metrics import defined, target_meter
from txnflow.training.evaluation.results import DETAILS, VALIDATION, Decile, TargetDetails, TargetMetrics
from txnflow.training.evaluation.target_arms import Controls, Outputs, choose, combine, fit_baseline
from txnflow.training.features.cutoffs import EXAMPLES, QUESTION, Cutoffs, Question
from txnflow.training.features.meanings import MEANINGS, TYPICAL_OF, Meanings
from txnflow.training.features.periods import PERIODS
from txnflow.training.features.prepared import JOINS, Sequences
from txnflow.training.model.networks import load_network
from txnflow.training.model.spec import NETWORK, WEIGHTS
from txnflow.training.store.graph import METRICS, MODEL, PREDICTIONS
from txnflow.training.store.job import Job, Outcome

Scores = dict[str, np.ndarray]
_CHUNK = 1 << 12
_TOO_GOOD = {"roc_auc": 0.995, "accuracy": 0.995, "r2": 0.995}
_ENOUGH_TO_SUSPECT = 100
_LISTED_FEATURES = 10


def run(job: Job) -> Outcome:
    config, labelled, model = job.config, job.inputs["label"], job.output / MODEL
    question, cutoffs, sequences = Question.read(labelled / QUESTION), Cutoffs.open(labelled), Sequences.open(labelled)
    network = load_network(job.inputs["finetune"]).to(setup_torch(config.runtime))

    def fitting(share: float) -> None:
        job.watcher.progress(0.7 * share, 1, "fitting LightGBM")

    judged, again = fit_baseline(question, cutoffs, config, fitting)
    gbdt = again("train", "validation") if config.evaluate.gbdt.refit else judged

    def outputs_of(part: str, begins: float, gbdt: Boosted) -> Outputs:
        chosen, found = cutoffs.of_part(part), []
        for at in range(0, len(chosen), _CHUNK):
            job.watcher.progress(begins + 0.1 * at / len(chosen), 1, f"scoring the {part} examples")
            some = chosen[at : at + _CHUNK]
            found.append((answers(network, sequences, cutoffs, some, World()), gbdt.logits(cutoffs.context[some])))
        return dict(zip(INPUTS["fused"], map(np.concatenate, zip(*found, strict=True)), strict=True))

    def written(path: Path, chosen: np.ndarray, outputs: Outputs) -> Scores:
        scores = {arm: combine(question, blend, outputs) for arm, blend in choices.blends.items()}
        scores |= Controls(question, cutoffs).scores(chosen)
        _write_predictions(path, job, question, cutoffs, chosen, {"": scores[choices.shipped]} | scores)
        return scores

    held, outputs = cutoffs.of_part("validation"), outputs_of("validation", 0.7, judged)
    choices, compared = choose(question, outputs, cutoffs.label[held], cutoffs.entity_hash[held], config.evaluate)
    Arms(gbdt, choices).save(model)
    written(job.output / VALIDATION, held, outputs)
    for folder, name in ((labelled, QUESTION), (job.inputs["finetune"], NETWORK), (job.inputs["finetune"], WEIGHTS)):
        shutil.copyfile(folder / name, model / name)
    if (labelled / JOINS).exists():
        shutil.copytree(labelled / JOINS, model / JOINS)

    # Everything is chosen and saved by now; only from here on are the test's labels read.
    tested = cutoffs.of_part("test")
    scores = written(job.output / PREDICTIONS, tested, outputs_of("test", 0.8, gbdt))
    job.watcher.progress(0.9, 1, "measuring")
    known = ~np.isnan(cutoffs.label[tested])
    label, entity = cutoffs.label[tested][known], number_entities(cutoffs.entity[tested][known])
    scores = {name: own[known] for name, own in scores.items()}
    meters = {name: [target_meter(question.kind, label, own, entity)] for name, own in scores.items()}
    # Not the run's seed: every run on the same test gets the same resamples, so a study can pair them.
    draws = resample(
        meters, label if question.kind == "binary" else np.ones(len(label)), entity, config.evaluate.resamples, 0
    )
    found = {name: {metric: estimate(values) for metric, values in own.items()} for name, own in draws.items()}
    metrics = TargetMetrics(
        kind=question.kind,
        classes=question.classes,
        metric=question.metric,
        shipped=choices.shipped,
        threshold=choices.thresholds.get(choices.shipped),
        counts=question.counts,
        validation=compared,
        test={name: {metric: each.value for metric, each in own.items()} for name, own in found.items()},
        intervals={name: {metric: each.interval for metric, each in own.items()} for name, own in found.items()},
        differences={
            arm: {
                other: {metric: estimate(values - theirs[metric]) for metric, values in draws[arm].items()}
                for other, theirs in draws.items()
                if other != arm
            }
            for arm in INPUTS
        },
        warnings=[],
    )
    metrics.warnings += _cautions(question, metrics)
    metrics.write(job.output / METRICS)
    gains = gbdt.booster.feature_importance("gain")
    TargetDetails(
        deciles={} if question.classes else {arm: _deciles(label, scores[arm]) for arm in INPUTS},
        confidence=_confidence(label, scores) if question.classes else {},
        confusion=_confusion(label, scores[choices.shipped]) if question.classes else [],
        features={
            question.context[at]: float(gains[at] / gains.sum())
            for at in np.argsort(-gains, kind="stable")[:_LISTED_FEATURES]
            if gains[at] > 0
        },
        resampled={name: list(map(defined, own[question.metric][1:].round(6))) for name, own in draws.items()},
        gbdt_trees=gbdt.booster.num_trees(),
        fusion=choices.blends["fused"].weights,
    ).write(job.output / DETAILS)
    if config.refreshes and question.target.is_split_by_time:  # else no later test would be new to it
        Arms(again(*PERIODS), choices).save(model)
        question.model_copy(update={"test_start": int(cutoffs.time.max()) + 1}).write(model / QUESTION)
    train = cutoffs.of_part("train")
    Meanings.of(question.context, cutoffs.context[train[:: 1 + len(train) // TYPICAL_OF]]).write(model / MEANINGS)
    return Outcome(warnings=metrics.warnings)


def _write_predictions(
    path: Path, job: Job, question: Question, cutoffs: Cutoffs, chosen: np.ndarray, scores: Scores
) -> None:
    read = pq.read_table(job.inputs["label"] / EXAMPLES, columns=["entity", "answer"]).take(chosen)
    time, unit, label = cutoffs.time[chosen], job.config.data.time_unit, cutoffs.label[chosen]
    cutoff = pa.array(time / unit) if unit else pa.array(time, pa.timestamp("us", "UTC"))
    table = {
        "entity": read["entity"].cast(pa.string()),
        "cutoff": cutoff if question.target.has_cutoffs else pa.nulls(len(time), cutoff.type),
        "label": read["answer"] if question.classes else label.astype(np.int8) if question.kind == "binary" else label,
    }
    for name, values in scores.items():
        listed = pa.FixedSizeListArray.from_arrays(values.reshape(-1), question.outputs) if question.classes else values
        table[f"score_{name}" if name else "score"] = listed
    pq.write_table(pa.table(table).take(np.argsort(time, kind="stable")).combine_chunks(), path)


def _deciles(label: np.ndarray, score: np.ndarray) -> list[Decile]:
    """From the highest scores down."""
    groups = np.array_split(np.argsort(-score, kind="stable"), 10)
    return [
        Decile(
            examples=len(own),
            score=score[own].mean(),
            label=label[own].mean(),
            residuals=tuple(np.quantile(label[own] - score[own], [0.25, 0.5, 0.75])),
        )
        for own in groups
        if len(own)
    ]


def _confidence(label: np.ndarray, scores: Scores) -> dict[str, list[Decile]]:
    return {arm: _deciles(1.0 * (scores[arm].argmax(axis=1) == label), scores[arm].max(axis=1)) for arm in INPUTS}


def _confusion(label: np.ndarray, score: np.ndarray) -> list[list[int]]:
    classes = score.shape[1]
    cells = np.bincount(label.astype(int) * classes + score.argmax(axis=1), minlength=classes**2)
    return cells.reshape(classes, classes).tolist()


def _cautions(question: Question, metrics: TargetMetrics) -> Iterator[str]:
    own, rule = metrics.test[metrics.shipped], metrics.test.get("last_period", {})
    for metric, bound in _TOO_GOOD.items():
        is_new = (rule.get(metric) or 0) < bound - 0.02  # else it only repeats what the past says
        if (own.get(metric) or 0) >= bound and is_new and question.counts["test"].examples >= _ENOUGH_TO_SUSPECT:
            yield (
                f"This looks like a leak: for {question.name}, {metric} of {own[metric]:.3f} is almost never real. "
                "Check that every column was known at the cutoff, and that side tables that change have a valid_from."
            )
