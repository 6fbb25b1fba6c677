"""Evaluate a task: fit LightGBM, select a model on validation, and then measure every candidate on the test."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np

from txnflow.evaluation.blending import calibrate, fit_blends
from txnflow.evaluation.candidates import CandidateModels, ModelSelection
from txnflow.evaluation.dataset import Dataset, ScoredExamples
from txnflow.evaluation.gbdt import (
    BoostedTrees,
    TreeFitter,
    WeightedSample,
    candidate_sample,
    concatenated,
    sample_rows,
    tree_counter,
)
from txnflow.evaluation.measurement import ValidationResults, measure, open_dataset, write_predictions
from txnflow.evaluation.results import VALIDATION
from txnflow.evaluation.selection import choose_threshold, select_best, select_cautiously
from txnflow.inference.bundle.networks import network_tasks
from txnflow.inference.bundle.writing import complete_model, complete_target
from txnflow.prediction.anchors import Inputs, raw_outputs
from txnflow.prediction.calibration import Blend
from txnflow.prediction.outputs import Binary
from txnflow.store.executors import Executor, executor
from txnflow.store.graph import MODEL
from txnflow.store.job import Job, Outcome
from txnflow.store.manifest import read_manifest
from txnflow.training.engine.devices import setup_torch
from txnflow.training.model.loading import load_network
from txnflow.training.model.spec import final_weights

# Where on the progress bar each part of the work begins and ends.
_PHASES = {
    "fitting LightGBM": (0.0, 0.5),
    "scoring validation": (0.5, 0.65),
    "scoring the test": (0.65, 0.8),
    "measuring": (0.8, 1.0),
}
_ROWS_OF_A_SHORT_LIST = 2
"""An example with a short list counts as so many of `evaluate.gbdt.max_rows`."""


def run(job: Job) -> Outcome:
    runtime = job.config.runtime
    with executor(runtime) as pool:
        return _Evaluation(job, pool.for_small_tasks(runtime)).run()


class _Evaluation:
    def __init__(self, job: Job, pool: Executor) -> None:
        self.job = job
        self.pool = pool
        # Without the alert policy, the incumbent and the slices, which only the decide stage's key covers.
        self.config = job.config.model_copy(update={"evaluate": job.config.evaluate.before_deciding()})
        self.dataset: Dataset = open_dataset(self.config, job.target, job.inputs)
        self.output = self.dataset.task.output
        self.controls = self.dataset.fit_controls()
        setup_torch(self.config.runtime)
        self.network = load_network(job.inputs["finetune"])

    def run(self) -> Outcome:
        job = self.job
        dataset = self.dataset
        settings = self.config.evaluate.gbdt
        trees = partial(BoostedTrees, threads=self.config.runtime.threads, short_list=dataset.short_list)

        self._progress("fitting LightGBM", 0)
        fitter_for = cache(self._fitter)
        fitted = dataset.fit_lightgbm(lambda limit: fitter_for(min(limit, settings.max_rows)))
        boosters = {name: trees(model.text) for name, model in fitted.items()}
        selection, blends = self._select(boosters)
        if settings.refit:
            # Validation has made its choices, and its labels are the latest. So the trees that are tested and stored
            # learn from them too, with the same settings, blend and threshold.
            chosen = np.sort(np.concatenate([dataset.examples("train"), dataset.examples("validation")]))
            both = self._sample(chosen, dataset.fit_label, settings.max_rows)
            refit = fitter_for(settings.max_rows).refit
            boosters = {name: trees(refit(model, both)) for name, model in fitted.items()}
        finetuned = job.inputs["finetune"]
        self.network = load_network(finetuned, final_weights(finetuned))  # finetune has refitted it in the same way
        choices = selection.choices.of_candidates()
        CandidateModels(boosters["gbdt"], choices).save(job.output / MODEL)
        selection.details.update(
            fusion=choices.blends["fused"].weights,
            gbdt_trees=boosters["gbdt"].booster.num_trees(),
            gbdt_choice=fitted["gbdt"].recipe.name,
            features=boosters["gbdt"].largest_gains(self._lightgbm_names),
        )

        # Everything is chosen and saved by now. Only from here on are the test's labels read.
        raw = self._raw_outputs("scoring the test", dataset.examples("test"), boosters)
        test = self._scored("test", raw, blends)
        self._progress("measuring", 0)
        metrics = measure(job.output, dataset, selection, test, pool=self.pool)

        # With `evaluate.fresh`, the stored trees also learn from the test's labels, now that it has been measured. The
        # figures stay those of the trees above.
        mature = dataset.mature_examples() if self.config.refreshes else None
        if mature:
            text = fitter_for(settings.max_rows).refit(fitted["gbdt"], self._sample(*mature, settings.max_rows))
            CandidateModels(trees(text), choices).save(job.output / MODEL)
        if job.target:
            complete_target(job.output / MODEL, self.config, job.inputs, is_fresh=bool(mature))
        else:
            complete_model(job.output / MODEL, self.config, job.inputs, job.key)
        return Outcome(warnings=metrics.warnings, fingerprints=read_manifest(finetuned).fingerprints)

    def _select(self, boosters: dict[str, BoostedTrees]) -> tuple[ValidationResults, dict[str, Blend]]:
        """Also gives the blend of each candidate, boosted baseline and control."""
        output = self.output
        chosen = self.dataset.examples("validation")
        label = self.dataset.fit_label[chosen]
        entity = self.dataset.entity_hash[chosen]
        raw = self._raw_outputs("scoring validation", chosen, boosters)
        candidates, shares = fit_blends(output, raw, label, entity, list(self.controls), self.pool)
        baselines = {name: calibrate(output, name, raw[name], label) for name in boosters if name not in candidates}
        baselines |= {name: Blend(weights={name: 1}) for name in self.controls}
        validation = self._scored("validation", raw, candidates | baselines)

        scores = {name: validation.scores[name] for name in candidates}
        if self.config.evaluate.choice == "cautious":
            of_controls = {name: validation.scores[name] for name in self.controls}
            selected, rule = select_cautiously(output, scores | of_controls, label, entity, shares, self.pool)
        else:
            selected, rule = select_best(output, scores, label)
        thresholds = {}
        if output.has_alerts:
            thresholds = {name: choose_threshold(label, score) for name, score in validation.scores.items()}
        choices = ModelSelection(shipped=selected, blends=candidates, thresholds=thresholds, controls=self.controls)
        choices.short_list = self.dataset.short_list
        write_predictions(self.job.output / VALIDATION, self.dataset, validation, selected)
        warnings, details = self.dataset.inspect(self.network, CandidateModels(boosters["gbdt"], choices))
        return ValidationResults(choices, rule, shares, validation, warnings, details), candidates | baselines

    def _scored(self, period: str, raw: dict[str, np.ndarray], blends: dict[str, Blend]) -> ScoredExamples:
        examples = self.dataset.scored(period)
        scores = {name: self.output.link(blend.total(raw)) for name, blend in blends.items()}
        return replace(examples, scores=scores | self.dataset.constant_scores(len(examples)))

    def _raw_outputs(self, phase: str, chosen: np.ndarray, boosters: dict[str, BoostedTrees]) -> dict[str, np.ndarray]:
        anchor = self.dataset.task.anchor
        shape = (len(chosen),) if self.output.is_scalar else (len(chosen), self.output.width)
        raw = {name: np.empty(shape) for name in ("finetuned", *boosters)}
        starts = range(0, len(chosen), anchor.chunk_size)
        chunks = (chosen[start : start + anchor.chunk_size] for start in starts)
        with network_tasks(self.pool, self.config.runtime, self.network) as (workers, runtime):
            score_chunk = partial(raw_outputs, anchor, self.dataset.folder, self.network, boosters, runtime)
            for start, outputs in zip(starts, workers.map(score_chunk, chunks), strict=True):
                self._progress(phase, start / len(chosen))
                for name, values in outputs.items():
                    raw[name][start : start + len(values)] = values
        raw |= {name: self.output.from_lightgbm(raw[name]) for name in boosters}
        return raw | self.dataset.control_outputs(self.controls, chosen)

    def _fitter(self, limit: int) -> TreeFitter:
        dataset = self.dataset
        return TreeFitter(
            train=self._sample(dataset.examples("train"), dataset.fit_label, limit),
            validation=self._sample(dataset.examples("validation"), dataset.fit_label, limit),
            max_trees=self.config.evaluate.gbdt.max_trees,
            seed=self.config.seed,
            threads=self.config.runtime.threads,
            on_tree=self._on_tree,
            names=self._lightgbm_names,
            objective=(Binary("log_loss") if dataset.short_list else self.output).lightgbm_parameters(),
        )

    @property
    def _lightgbm_names(self) -> list[str]:
        dataset = self.dataset
        return dataset.short_list.row_names(dataset.feature_names) if dataset.short_list else dataset.feature_names

    @cached_property
    def _on_tree(self) -> Callable[[], None]:
        return tree_counter(partial(self._progress, "fitting LightGBM"))

    def _sample(self, chosen: np.ndarray, label: np.ndarray, limit: int) -> WeightedSample:
        anchor = self.dataset.task.anchor
        short_list = self.dataset.short_list
        seed = self.config.seed
        limit = limit // _ROWS_OF_A_SHORT_LIST if short_list else limit
        chosen, weight = sample_rows(chosen, self.output.informative(label[chosen]), limit, seed)
        chunks = np.array_split(np.arange(len(chosen)), 1 + len(chosen) // anchor.chunk_size)
        features = self.pool.map(partial(_features, anchor, self.dataset.folder), [chosen[chunk] for chunk in chunks])
        label = self.output.lightgbm_labels(label[chosen])
        if not short_list:
            return WeightedSample(np.concatenate(list(features)), label, weight)
        return concatenated(
            candidate_sample(short_list, WeightedSample(table, label[chunk], weight[chunk]), [seed, chunk[0]])
            for table, chunk in zip(features, chunks, strict=True)
        )

    def _progress(self, phase: str, share: float) -> None:
        start, end = _PHASES[phase]
        self.job.reporter.progress(start + (end - start) * share, 1, phase)


def _features(anchor: type[Inputs], folder: Path, chosen: np.ndarray) -> np.ndarray:
    return anchor.open(folder).features(chosen)
