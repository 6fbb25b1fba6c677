"""Evaluate: fit the boosted baseline, choose among the arms on validation, then measure them on the test."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from txnflow.training.bundle.folder import complete_model
from txnflow.training.engine.devices import setup_torch
from txnflow.training.engine.inference import score_examples
from txnflow.training.evaluation import breakdown, results
from txnflow.training.evaluation.arms import INPUTS, Arms, choose, choose_threshold, fit_blend
from txnflow.training.evaluation.assessment import Assessment, assess, cautions, telling_fields
from txnflow.training.evaluation.breakdown import Scorer, measure_reliance
from txnflow.training.evaluation.events import Scored, known_compromised, read_amounts, write_predictions
from txnflow.training.evaluation.gbdt import Boosted, Fitter, Sample, approaching, gbdt_features, sample_rows
from txnflow.training.evaluation.metrics import headline
from txnflow.training.evaluation.results import RAW, Counts, Details, Metrics, Reliance
from txnflow.training.evaluation.search import search, with_everything
from txnflow.training.features import prepared
from txnflow.training.features.attributes import Attributes
from txnflow.training.features.passes import passes
from txnflow.training.features.periods import DAY, HOUR, Periods, microseconds
from txnflow.training.features.prepared import UNKNOWN, Examples, PreparedSummary, Sequences
from txnflow.training.features.standing import ContextPlan
from txnflow.training.features.tokenizer import Tokenizer
from txnflow.training.model.networks import load_network
from txnflow.training.store.graph import METRICS, MODEL, PREDICTIONS
from txnflow.training.store.job import Job, Outcome

_CHUNK = 1 << 16
_SCREENED_ON = 50_000
# Where on the progress bar each part of the work begins and ends.
_PHASES = {
    "fitting LightGBM": (0.0, 0.5),
    "scoring validation": (0.5, 0.65),
    "scoring the test": (0.65, 0.8),
    "measuring": (0.8, 1.0),
}


@dataclass(frozen=True)
class _Data:
    folder: Path
    tokenizer: Tokenizer
    periods: Periods
    summary: PreparedSummary
    sequences: Sequences
    examples: Examples

    @classmethod
    def open(cls, folder: Path) -> "_Data":
        return cls(
            folder,
            Tokenizer.read(folder / prepared.TOKENIZER),
            Periods.read(folder / prepared.PERIODS_FILE),
            PreparedSummary.read(folder / prepared.SUMMARY),
            Sequences.open(folder),
            Examples.open(folder),
        )

    def to_fit(self, period: str) -> np.ndarray:
        return self.examples.to_fit(*self.periods.bounds(period))


@dataclass(frozen=True)
class _Baselines:
    judged: dict[str, Boosted]
    """`gbdt` and the control `raw`, as validation may judge them."""
    kept: dict[str, Boosted]
    choice: str
    leaks: list[str]
    """A warning for each field that would do their work alone."""


def run(job: Job) -> Outcome:
    data, network = _Data.open(job.inputs["prepare"]), _load(job)
    examples, integer_ids = data.examples, data.summary.integer_ids

    held, settings = data.to_fit("validation"), job.config.evaluate
    baselines = _fit_baselines(job, data, held)
    logits, target = _logits(job, "scoring validation", data, network, baselines.judged, held), examples.target[held]
    choices, compared = choose(logits, target, examples.entity_hash[held], settings)
    arms = Arms(baselines.kept["gbdt"], choices)
    arms.save(job.output / MODEL)
    blends, thresholds = dict(choices.blends), dict(choices.thresholds)
    for control in logits.keys() - INPUTS.keys():
        blends[control] = fit_blend(logits, target, (control,))
        scores = blends[control].probabilities(logits)
        thresholds[control] = choose_threshold(target, scores, settings.alert_rate)
        compared[control] = headline(target, scores)

    def scored(chosen: np.ndarray, label: np.ndarray, logits: dict[str, np.ndarray]) -> Scored:
        scores = {name: blend.probabilities(logits) for name, blend in blends.items()}
        return Scored.of(data.sequences, examples, chosen, label, scores)

    validation = scored(held, examples.target, logits)
    write_predictions(job.output / results.VALIDATION, data.folder, validation, arms.shipped, integer_ids)

    # Everything is chosen and saved by now; only from here on are the test's labels read.
    tested = examples.between(*data.periods.bounds("test"))
    test = scored(tested, examples.label, _logits(job, "scoring the test", data, network, baselines.kept, tested))
    if job.config.data.amount:
        test = replace(test, amount=read_amounts(data.folder, test.rows))
    write_predictions(job.output / PREDICTIONS, data.folder, test, arms.shipped, integer_ids)

    _progress(job, "measuring", 0)
    measured, counts = _measurable(job, data, test)
    found = assess(measured, thresholds, settings)
    metrics = Metrics(
        shipped=arms.shipped,
        threshold=arms.threshold,
        counts={"validation": validation.counts(), **counts},
        unlabelled=int((test.label == UNKNOWN).sum()),
        validation=compared,
        test=found.figures,
        intervals=found.intervals,
        differences=found.differences,
        warnings=baselines.leaks,
    )
    metrics.warnings += cautions(metrics)
    metrics.write(job.output / METRICS)
    _progress(job, "measuring", 0.5)
    reliance = _reliance(job, data, network, Arms(baselines.judged["gbdt"], choices), held)
    details = _details(job, data, arms, measured, found, reliance)
    details.gbdt_choice = baselines.choice
    details.write(job.output / results.DETAILS)
    for warning in metrics.warnings:
        job.watcher.warn(warning)
    complete_model(job.output / MODEL, job.config, job.inputs, job.key)
    return Outcome(fingerprints={"tokenizer": data.tokenizer.fingerprint()})


def _progress(job: Job, doing: str, share: float) -> None:
    start, end = _PHASES[doing]
    job.watcher.progress(start + (end - start) * share, 1, doing)


def _load(job: Job) -> Scorer:
    device = setup_torch(job.config.runtime)
    network = load_network(job.inputs["finetune"])
    return partial(score_examples, network, device=device)


def _fit_baselines(job: Job, data: _Data, validation: np.ndarray) -> _Baselines:
    config, target, train = job.config, data.examples.target, data.to_fit("train")
    settings, threads = config.evaluate.gbdt, config.runtime.threads
    _progress(job, "fitting LightGBM", 0)
    on_tree = approaching(partial(_progress, job, "fitting LightGBM"))

    def sample(chosen: np.ndarray, limit: int) -> Sample:
        chosen, weight = sample_rows(chosen, target[chosen], min(limit, settings.max_rows), config.seed)
        return Sample(gbdt_features(data.sequences, data.examples, chosen), target[chosen], weight)

    def fitter(limit: int) -> Fitter:
        return Fitter(
            sample(train, limit), sample(validation, limit), settings.max_trees, config.seed, threads, on_tree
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
        both = sample(np.union1d(train, validation), settings.max_rows)
        kept = {name: Boosted(whole.again(each, both), threads) for name, each in fitted.items()}
    seen = sample_rows(train, target[train], settings.max_rows, config.seed)[0]
    leaks = list(telling_fields(data.tokenizer, data.sequences, data.examples, seen, validation))
    return _Baselines(judged, kept, fitted["gbdt"].recipe.name if settings.search else "", leaks)


def _logits(
    job: Job, doing: str, data: _Data, network: Scorer, boosted: dict[str, Boosted], chosen: np.ndarray
) -> dict[str, np.ndarray]:
    logits = {name: np.empty(len(chosen)) for name in ("finetuned", *boosted)}
    for start in range(0, len(chosen), _CHUNK):
        _progress(job, doing, start / len(chosen))
        part = slice(start, start + _CHUNK)
        logits["finetuned"][part] = network(data.sequences, data.examples, chosen[part])
        features = gbdt_features(data.sequences, data.examples, chosen[part])
        for name, model in boosted.items():
            logits[name][part] = model.logits(features)
    return logits


def _measurable(job: Job, data: _Data, test: Scored) -> tuple[Scored, dict[str, Counts]]:
    """The test events that count in the metrics, and how many do and do not."""
    labelled, span = test.only(test.label != UNKNOWN), job.config.evaluate.exclude_compromised
    if span is None:
        return labelled, {"test": labelled.counts()}
    blocked = known_compromised(data.sequences, data.examples, labelled, data.periods.test_start - microseconds(span))
    kept = labelled.only(~blocked)
    return kept, {"test": kept.counts(), "excluded": labelled.only(blocked).counts()}


def _reliance(job: Job, data: _Data, network: Scorer, arms: Arms, validation: np.ndarray) -> Reliance:
    def score(sequences: Sequences, examples: Examples, chosen: np.ndarray) -> np.ndarray:
        needed = "finetuned" in INPUTS[arms.shipped]
        logits = network(sequences, examples, chosen) if needed else np.zeros(len(chosen))
        return arms.scores(logits, gbdt_features(sequences, examples, chosen))[arms.shipped]

    fields = [field.name for field in data.tokenizer.fields]
    return measure_reliance(
        score,
        data.sequences,
        data.examples,
        validation,
        fields,
        data.summary.context,
        history=job.config.model.window // 2,
        seed=job.config.seed,
    )


def _details(job: Job, data: _Data, arms: Arms, events: Scored, found: Assessment, reliance: Reliance) -> Details:
    highest, missed = breakdown.cases(data.folder, job.config.data, events, arms)
    # The period may reach past the events, which would understate the alerts a day.
    end = int(events.time.max(initial=data.periods.test_start)) + (job.config.data.time_unit or HOUR)
    return Details(
        days=(min(data.periods.test_end, end) - data.periods.test_start) / DAY,
        curves={arm: breakdown.curve(events, arm) for arm in events.scores},
        calibration={arm: breakdown.calibration_bins(events, arm) for arm in events.scores},
        by_day=breakdown.by_day(events, arms),
        slices=breakdown.slices(data.folder, data.sequences, data.periods, job.config.data, events, arms),
        highest=highest,
        missed=missed,
        reliance=reliance,
        resampled=found.resampled,
        gbdt_trees=arms.gbdt.booster.num_trees(),
        fusion=arms.choices.blends["fused"].weights,
    )
