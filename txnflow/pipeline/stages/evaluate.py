"""Evaluate a task: select a model on validation, and then measure every candidate on the test."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from txnflow.evaluation.baseline import BaselineFitter, StoredBaseline, boosted_trees, lightgbm_names
from txnflow.evaluation.blending import calibrate, fit_blends
from txnflow.evaluation.candidates import CandidateModels, ModelSelection
from txnflow.evaluation.dataset import Dataset, ScoredExamples
from txnflow.evaluation.gbdt import BoostedTrees
from txnflow.evaluation.importance import SelectedModel
from txnflow.evaluation.measurement import ValidationResults, measure, open_dataset, write_predictions
from txnflow.evaluation.results import VALIDATION
from txnflow.evaluation.selection import choose_threshold, select_best, select_cautiously
from txnflow.inference.bundle.networks import network_tasks
from txnflow.inference.bundle.writing import complete_model, complete_target
from txnflow.prediction.anchors import raw_outputs
from txnflow.prediction.calibration import Blend
from txnflow.store.executors import Executor, executor
from txnflow.store.graph import MODEL
from txnflow.store.job import Job, Outcome
from txnflow.store.manifest import read_manifest
from txnflow.training.engine.devices import setup_torch
from txnflow.training.model.loading import load_network
from txnflow.training.model.spec import VALIDATION_OUTPUTS, final_weights

if TYPE_CHECKING:
    from txnflow.training.model.networks import Network

# Where on the progress bar each part of the work begins and ends.
_PHASES = {"scoring validation": (0.0, 0.3), "scoring the test": (0.3, 0.6), "measuring": (0.6, 1.0)}
_ENOUGH_TASKS = 16
"""A short period gets smaller chunks, or it would keep only one core busy. They must not depend on the number of
cores, since they settle the last bits of the network's outputs."""


def run(job: Job) -> Outcome:
    runtime = job.config.runtime
    with executor(runtime) as pool:
        return _evaluate(job, pool.for_small_tasks(runtime))


def _evaluate(job: Job, pool: Executor) -> Outcome:
    # Without the alert policy, the incumbent and the slices, which only the decide stage's key covers.
    config = job.config.model_copy(update={"evaluate": job.config.evaluate.before_deciding()})
    dataset = open_dataset(config, job.target, job.inputs)
    baseline = StoredBaseline(job.inputs["baseline"])
    finetuned = job.inputs["finetune"]

    selection, blends = select_on_validation(dataset, job.inputs, pool, partial(_progress, job, "scoring validation"))
    write_predictions(job.output / VALIDATION, dataset, selection.validation, selection.choices.shipped)
    judged = CandidateModels(baseline.trees(dataset, final=False)["gbdt"], selection.choices)
    network = load_network(finetuned)
    with network_tasks(pool, config.runtime, network) as (workers, runtime):
        warnings, details = dataset.inspect(SelectedModel(network, judged, runtime), workers)

    # Both models have been refitted with validation's labels. They keep the blend and the threshold.
    boosters = baseline.trees(dataset, final=True)
    network = load_network(finetuned, final_weights(finetuned))
    recipe = baseline.recipes()["gbdt"]
    choices = selection.choices.of_candidates()
    CandidateModels(boosters["gbdt"], choices).save(job.output / MODEL)
    details.update(
        fusion=choices.blends["fused"].weights,
        gbdt_trees=boosters["gbdt"].booster.num_trees(),
        gbdt_choice=recipe.name,
        features=boosters["gbdt"].largest_gains(lightgbm_names(dataset)),
    )
    selection = replace(selection, warnings=warnings, details=details)

    # Everything is chosen and saved by now. Only from here on are the test's labels read.
    chosen = dataset.examples("test")
    raw = _raw_outputs(dataset, chosen, network, boosters, pool, partial(_progress, job, "scoring the test"))
    test = _scored(dataset, "test", raw | dataset.control_outputs(choices.controls, chosen), blends)
    _progress(job, "measuring", 0)
    metrics = measure(job.output, dataset, selection, test, pool=pool)

    # With `evaluate.fresh`, the stored trees also learn from the test's labels, now that it has been measured. The
    # figures stay those of the trees above.
    mature = dataset.mature_examples() if config.refreshes else None
    if mature:
        text = BaselineFitter(dataset, pool).refit({"gbdt": recipe}, *mature)["gbdt"]
        CandidateModels(boosted_trees(dataset, text), choices).save(job.output / MODEL)
    if job.target:
        complete_target(job.output / MODEL, config, job.inputs, is_fresh=bool(mature))
    else:
        complete_model(job.output / MODEL, config, job.inputs, job.key)
    return Outcome(warnings=metrics.warnings, fingerprints=read_manifest(finetuned).fingerprints)


def select_on_validation(
    dataset: Dataset,
    stages: Mapping[str, Path],
    pool: Executor,
    on_progress: Callable[[float], None] = lambda share: None,
) -> tuple[ValidationResults, dict[str, Blend]]:
    """Calibrate and blend the candidates, and select one. It reads nothing of the test period, and writes nothing.

    `stages` has the task's `finetune` and `baseline` folders. The results have no warnings or details yet. Beside them
    is the blend of each candidate, boosted baseline and control.
    """
    config = dataset.config
    output = dataset.task.output
    chosen = dataset.examples("validation")
    label = dataset.fit_label[chosen]
    entity = dataset.entity_hash[chosen]
    controls = dataset.fit_controls()
    setup_torch(config.runtime)
    of_trees = StoredBaseline(stages["baseline"]).validation_outputs()
    if dataset.task.target:
        raw = {"finetuned": np.load(stages["finetune"] / VALIDATION_OUTPUTS).astype(np.float64)}
    else:
        raw = _raw_outputs(dataset, chosen, load_network(stages["finetune"]), {}, pool, on_progress)
    raw |= of_trees | dataset.control_outputs(controls, chosen)

    candidates, shares = fit_blends(output, raw, label, entity, list(controls), pool)
    baselines = {name: calibrate(output, name, raw[name], label) for name in of_trees if name not in candidates}
    baselines |= {name: Blend(weights={name: 1}) for name in controls}
    validation = _scored(dataset, "validation", raw, candidates | baselines)

    scores = {name: validation.scores[name] for name in candidates}
    if config.evaluate.choice == "cautious":
        of_controls = {name: validation.scores[name] for name in controls}
        selected, rule = select_cautiously(output, scores | of_controls, label, entity, shares, pool)
    else:
        selected, rule = select_best(output, scores, label)
    thresholds = {}
    if output.has_alerts:
        thresholds = {name: choose_threshold(label, score) for name, score in validation.scores.items()}
    choices = ModelSelection(shipped=selected, blends=candidates, thresholds=thresholds, controls=controls)
    choices.short_list = dataset.short_list
    return ValidationResults(choices, rule, shares, validation, [], {}), candidates | baselines


def _scored(dataset: Dataset, period: str, raw: dict[str, np.ndarray], blends: dict[str, Blend]) -> ScoredExamples:
    examples = dataset.scored(period)
    scores = {name: dataset.task.output.link(blend.total(raw)) for name, blend in blends.items()}
    return replace(examples, scores=scores | dataset.constant_scores(len(examples)))


def _raw_outputs(
    dataset: Dataset,
    chosen: np.ndarray,
    network: "Network",
    boosters: dict[str, BoostedTrees],
    pool: Executor,
    on_progress: Callable[[float], None],
) -> dict[str, np.ndarray]:
    anchor = dataset.task.anchor
    output = dataset.task.output
    shape = (len(chosen),) if output.is_scalar else (len(chosen), output.width)
    raw = {name: np.empty(shape) for name in ("finetuned", *boosters)}
    chunk_size = int(np.clip(len(chosen) // _ENOUGH_TASKS, anchor.chunk_size // 4, anchor.chunk_size))
    starts = range(0, len(chosen), chunk_size)
    chunks = (chosen[start : start + chunk_size] for start in starts)
    with network_tasks(pool, dataset.config.runtime, network) as (workers, runtime):
        score_chunk = partial(raw_outputs, anchor, dataset.folder, network, boosters, runtime)
        for start, outputs in zip(starts, workers.map(score_chunk, chunks), strict=True):
            on_progress(start / len(chosen))
            for name, values in outputs.items():
                raw[name][start : start + len(values)] = values
    return raw | {name: output.from_lightgbm(raw[name]) for name in boosters}


def _progress(job: Job, phase: str, share: float) -> None:
    start, end = _PHASES[phase]
    job.reporter.progress(start + (end - start) * share, 1, phase)
