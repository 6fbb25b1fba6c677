"""Evaluate: fit the boosted baseline, choose among the arms on validation, then measure them on the test."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from txnflow.training.bundle.computing import device_of, network_tasks
from txnflow.training.bundle.folder import complete_model
from txnflow.training.cluster.executors import Executor, executor
from txnflow.training.config.root import RuntimeConfig
from txnflow.training.engine.devices import setup_torch
from txnflow.training.engine.inference import score_examples
from txnflow.training.evaluation.arms import INPUTS, Arms, choose, choose_threshold, fit_blend
from txnflow.training.evaluation.assessment import telling_fields
from txnflow.training.evaluation.breakdown import measure_reliance
from txnflow.training.evaluation.gbdt import Boosted, Fitter, Sample, approaching, gbdt_features, sample_rows
from txnflow.training.evaluation.measuring import Fitting, Prepared, measure
from txnflow.training.evaluation.metrics import headline
from txnflow.training.evaluation.results import DETAILS, RAW, VALIDATION, Reliance
from txnflow.training.evaluation.search import search, with_everything
from txnflow.training.features.attributes import Attributes
from txnflow.training.features.meanings import column_names
from txnflow.training.features.passes import passes
from txnflow.training.features.periods import microseconds
from txnflow.training.features.prepared import UNKNOWN, Examples, Sequences
from txnflow.training.features.standing import ContextPlan
from txnflow.training.model.networks import Network, load_network
from txnflow.training.store.graph import METRICS, MODEL, PREDICTIONS
from txnflow.training.store.job import Job, Outcome

_CHUNK = 1 << 14
_SCREENED_ON = 50_000
# Where on the progress bar each part of the work begins and ends.
_PHASES = {
    "fitting LightGBM": (0.0, 0.5),
    "scoring validation": (0.5, 0.65),
    "scoring the test": (0.65, 0.8),
    "measuring": (0.8, 1.0),
}


@dataclass(frozen=True)
class _Baselines:
    judged: dict[str, Boosted]
    """`gbdt` and the control `raw`, as validation may judge them."""
    kept: dict[str, Boosted]
    choice: str
    leaks: list[str]
    """A warning for each field that would do their work alone."""
    afresh: Callable[[], Boosted]
    """Fits `gbdt` on all ripe labels."""


def run(job: Job) -> Outcome:
    with executor(job.config.runtime) as tasks:
        return _evaluate(job, tasks.for_small_tasks(job.config.runtime))


def _evaluate(job: Job, tasks: Executor) -> Outcome:
    config = job.config.model_copy(update={"evaluate": job.config.evaluate.before_deciding()})
    data, network, settings = Prepared.open(job.inputs["prepare"]), _load(job), config.evaluate
    held = data.to_fit("validation")
    baselines, target = _fit_baselines(job, data, held, tasks), data.examples.target[held]
    logits = _logits(job, "scoring validation", tasks, network, baselines.judged, held)
    choices, compared = choose(logits, target, data.examples.entity_hash[held], settings, tasks)
    Arms(baselines.kept["gbdt"], choices).save(job.output / MODEL)
    blends, thresholds = dict(choices.blends), dict(choices.thresholds)
    for control in logits.keys() - INPUTS.keys():
        blends[control] = fit_blend(logits, target, (control,))
        scores = blends[control].probabilities(logits)
        thresholds[control] = choose_threshold(target, scores, settings.alert_rate)
        compared[control] = headline(target, scores)
    validation = data.scored("validation", {name: blend.probabilities(logits) for name, blend in blends.items()})
    data.write(job.output / VALIDATION, validation, choices.shipped)
    fitting = Fitting(
        choices.model_copy(update={"thresholds": thresholds}),
        compared,
        validation.counts(),
        baselines.leaks,
        _reliance(job, data, network, Arms(baselines.judged["gbdt"], choices), held),
        baselines.kept["gbdt"].booster.num_trees(),
        baselines.choice,
    )

    # Everything is chosen and saved by now; only from here on are the test's labels read.
    logits = _logits(job, "scoring the test", tasks, network, baselines.kept, data.tested)
    test = data.scored("test", {name: blend.probabilities(logits) for name, blend in blends.items()})
    data.write(job.output / PREDICTIONS, test, choices.shipped)
    _progress(job, "measuring", 0)
    metrics, details = measure(data, config, fitting, test, tasks=tasks)
    metrics.write(job.output / METRICS)
    details.write(job.output / DETAILS)
    for warning in metrics.warnings:
        job.watcher.warn(warning)
    if config.refreshes:
        Arms(baselines.afresh(), choices).save(job.output / MODEL)
    complete_model(job.output / MODEL, config, job.inputs, job.key)
    return Outcome(fingerprints={"tokenizer": data.tokenizer.fingerprint()})


def _progress(job: Job, doing: str, share: float) -> None:
    start, end = _PHASES[doing]
    job.watcher.progress(start + (end - start) * share, 1, doing)


def _load(job: Job) -> Network:
    setup_torch(job.config.runtime)
    return load_network(job.inputs["finetune"])


def _fit_baselines(job: Job, data: Prepared, validation: np.ndarray, tasks: Executor) -> _Baselines:
    config, target, train = job.config, data.examples.target, data.to_fit("train")
    settings, threads = config.evaluate.gbdt, config.runtime.threads
    _progress(job, "fitting LightGBM", 0)
    on_tree = approaching(partial(_progress, job, "fitting LightGBM"))

    def sample(chosen: np.ndarray, limit: int, target: np.ndarray = target) -> Sample:
        chosen, weight = sample_rows(chosen, target[chosen], min(limit, settings.max_rows), config.seed)
        parts = tasks.map(partial(_features, data.folder), np.array_split(chosen, 1 + len(chosen) // _CHUNK))
        return Sample(np.concatenate(list(parts)), target[chosen], weight)

    names = column_names(data.tokenizer, data.summary.context)

    def fitter(limit: int) -> Fitter:
        return Fitter(
            sample(train, limit), sample(validation, limit), settings.max_trees, config.seed, threads, on_tree, names
        )

    whole = fitter(settings.max_rows)
    if settings.search:
        context = passes(config, data.tokenizer, Attributes.of(data.folder), ContextPlan.of(data.folder))
        tiers = [tier for each in context for tier in each.tiers]
        fitted = dict(zip(("gbdt", RAW), search(fitter(_SCREENED_ON), whole, data.tokenizer, tiers), strict=True))
    else:
        fitted = {"gbdt": with_everything(whole, data.tokenizer)}
    kept = judged = {name: Boosted(each.text, threads) for name, each in fitted.items()}
    if settings.refit:
        both = sample(data.examples.to_fit(data.periods.start, data.periods.validation_end), settings.max_rows)
        kept = {name: Boosted(whole.again(each, both), threads) for name, each in fitted.items()}
    seen = sample_rows(train, target[train], settings.max_rows, config.seed)[0]
    leaks = list(telling_fields(data.tokenizer, data.sequences, data.examples, seen, validation))

    def afresh() -> Boosted:
        label = data.examples.label
        later = data.examples.between(
            data.periods.validation_end, data.summary.as_of - microseconds(config.data.label_delay)
        )
        ripe = np.sort(np.concatenate([train, validation, later]))
        return Boosted(
            whole.again(fitted["gbdt"], sample(ripe[label[ripe] != UNKNOWN], settings.max_rows, label)), threads
        )

    return _Baselines(judged, kept, fitted["gbdt"].recipe.name if settings.search else "", leaks, afresh)


def _features(prepared: Path, chosen: np.ndarray) -> np.ndarray:
    return gbdt_features(Sequences.open(prepared), Examples.open(prepared), chosen)


def _logits(
    job: Job, doing: str, tasks: Executor, network: Network, boosted: dict[str, Boosted], chosen: np.ndarray
) -> dict[str, np.ndarray]:
    logits, done = {name: np.empty(len(chosen)) for name in ("finetuned", *boosted)}, 0
    _progress(job, doing, 0)
    with network_tasks(tasks, job.config.runtime, network) as (scoring, runtime):
        chunks = (chosen[start : start + _CHUNK] for start in range(0, len(chosen), _CHUNK))
        for found in scoring.map(partial(_of_a_chunk, job.inputs["prepare"], network, boosted, runtime), chunks):
            part = slice(done, done := done + len(found["finetuned"]))
            for name, values in found.items():
                logits[name][part] = values
            _progress(job, doing, done / len(chosen))
    return logits


def _of_a_chunk(
    prepared: Path, network: Network, boosted: dict[str, Boosted], runtime: RuntimeConfig, chosen: np.ndarray
) -> dict[str, np.ndarray]:
    sequences, examples = Sequences.open(prepared), Examples.open(prepared)
    features = gbdt_features(sequences, examples, chosen)
    logits = {name: model.logits(features, runtime.threads) for name, model in boosted.items()}
    return logits | {"finetuned": score_examples(network, sequences, examples, chosen, device_of(runtime))}


def _reliance(job: Job, data: Prepared, network: Network, arms: Arms, validation: np.ndarray) -> Reliance:
    def score(sequences: Sequences, examples: Examples, chosen: np.ndarray) -> np.ndarray:
        needed = "finetuned" in INPUTS[arms.shipped]
        logits = (
            score_examples(network, sequences, examples, chosen, network.device) if needed else np.zeros(len(chosen))
        )
        return arms.scores(logits, gbdt_features(sequences, examples, chosen))[arms.shipped]

    return measure_reliance(
        score,
        data.sequences,
        data.examples,
        validation,
        data.tokenizer,
        data.summary.context,
        history=job.config.model.window // 2,
        seed=job.config.seed,
    )
