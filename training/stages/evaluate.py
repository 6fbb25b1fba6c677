"""Evaluate: fit the boosted baseline, choose among the arms on validation, then measure them on the test."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from txnflow.training.bundle.folder import complete_model
from txnflow.training.engine.devices import setup_torch
from txnflow.training.engine.inference import score_examples
from txnflow.training.evaluation import breakdown, results
from txnflow.training.evaluation.arms import INPUTS, Arms, choose
from txnflow.training.evaluation.assessment import Assessment, assess, cautions, telling_fields
from txnflow.training.evaluation.breakdown import Scorer, measure_reliance
from txnflow.training.evaluation.events import Scored, known_compromised, read_amounts, write_predictions
from txnflow.training.evaluation.gbdt import Boosted, Sample, category_columns, fit_gbdt, gbdt_features, sample_rows
from txnflow.training.evaluation.results import Counts, Details, Metrics, Reliance
from txnflow.training.features import prepared
from txnflow.training.features.periods import DAY, HOUR, Periods, microseconds
from txnflow.training.features.prepared import UNKNOWN, Examples, PreparedSummary, Sequences
from txnflow.training.features.tokenizer import Tokenizer
from txnflow.training.model.networks import load_network
from txnflow.training.store.graph import METRICS, MODEL, PREDICTIONS
from txnflow.training.store.job import Job, Outcome

_CHUNK = 1 << 16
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


def run(job: Job) -> Outcome:
    data, network = _Data.open(job.inputs["prepare"]), _load(job)
    examples, integer_ids = data.examples, data.summary.integer_ids

    held = data.to_fit("validation")
    gbdt, leaks = _fit_baseline(job, data, held)
    logits = _logits(job, "scoring validation", data, network, gbdt, held)
    alert_rate = job.config.evaluate.alert_rate
    choices, compared = choose(logits, examples.target[held], examples.entity_hash[held], alert_rate)
    arms = Arms(gbdt, choices)
    arms.save(job.output / MODEL)
    scores = arms.blend(logits["finetuned"], logits["gbdt"])
    validation = Scored.of(data.sequences, examples, held, examples.target, scores)
    write_predictions(job.output / results.VALIDATION, data.folder, validation, arms.shipped, integer_ids)

    # Everything is chosen and saved by now; only from here on are the test's labels read.
    tested = examples.between(*data.periods.bounds("test"))
    logits = _logits(job, "scoring the test", data, network, gbdt, tested)
    scores = arms.blend(logits["finetuned"], logits["gbdt"])
    test = Scored.of(data.sequences, examples, tested, examples.label, scores)
    if job.config.data.amount:
        test = replace(test, amount=read_amounts(data.folder, test.rows))
    write_predictions(job.output / PREDICTIONS, data.folder, test, arms.shipped, integer_ids)

    _progress(job, "measuring", 0)
    measured, counts = _measurable(job, data, test)
    found = assess(measured, choices.thresholds, job.config.evaluate)
    metrics = Metrics(
        shipped=arms.shipped,
        threshold=arms.threshold,
        counts={"validation": validation.counts(), **counts},
        unlabelled=int((test.label == UNKNOWN).sum()),
        validation=compared,
        test=found.figures,
        intervals=found.intervals,
        differences=found.differences,
        warnings=leaks,
    )
    metrics.warnings += cautions(metrics)
    metrics.write(job.output / METRICS)
    _progress(job, "measuring", 0.5)
    reliance = _reliance(job, data, network, arms, held)
    _details(job, data, arms, measured, found, reliance).write(job.output / results.DETAILS)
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


def _fit_baseline(job: Job, data: _Data, validation: np.ndarray) -> tuple[Boosted, list[str]]:
    """The boosted model, and a warning for each field that would do its work alone."""
    config, target = job.config, data.examples.target
    settings, threads = config.evaluate.gbdt, config.runtime.threads
    _progress(job, "fitting LightGBM", 0)
    samples = [
        sample_rows(chosen, target[chosen], settings.max_rows, config.seed)
        for chosen in (data.to_fit("train"), validation)
    ]
    train, check = (
        Sample(gbdt_features(data.sequences, data.examples, chosen), target[chosen], weight)
        for chosen, weight in samples
    )
    text = fit_gbdt(
        train,
        check,
        category_columns(data.tokenizer),
        max_trees=settings.max_trees,
        seed=config.seed,
        threads=threads,
        on_progress=lambda share: _progress(job, "fitting LightGBM", share),
    )
    leaks = telling_fields(data.tokenizer, data.sequences, data.examples, samples[0][0], validation)
    return Boosted(text, threads), list(leaks)


def _logits(
    job: Job, doing: str, data: _Data, network: Scorer, gbdt: Boosted, chosen: np.ndarray
) -> dict[str, np.ndarray]:
    logits = {"finetuned": np.empty(len(chosen)), "gbdt": np.empty(len(chosen))}
    for start in range(0, len(chosen), _CHUNK):
        _progress(job, doing, start / len(chosen))
        part = slice(start, start + _CHUNK)
        logits["finetuned"][part] = network(data.sequences, data.examples, chosen[part])
        logits["gbdt"][part] = gbdt.logits(gbdt_features(data.sequences, data.examples, chosen[part]))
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
