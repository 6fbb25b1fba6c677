"""Evaluate: fit the boosted baseline, choose among the arms on validation, then measure them on the test."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from txnflow.training.bundle.folder import complete_model
from txnflow.training.engine.devices import setup_torch
from txnflow.training.engine.inference import score_rows
from txnflow.training.evaluation import breakdown, results
from txnflow.training.evaluation.arms import INPUTS, Arms, Boosted
from txnflow.training.evaluation.assessment import Assessment, assess
from txnflow.training.evaluation.cautions import cautions, telling_fields
from txnflow.training.evaluation.events import Scored, known_compromised, read_amounts, write_predictions
from txnflow.training.evaluation.features import category_columns, gbdt_features
from txnflow.training.evaluation.gbdt import Examples, fit_gbdt, sample_rows
from txnflow.training.evaluation.reliance import measure_reliance
from txnflow.training.evaluation.results import Counts, Details, Metrics, Reliance
from txnflow.training.evaluation.selection import choose
from txnflow.training.features import prepared
from txnflow.training.features.periods import DAY, HOUR, Periods, microseconds
from txnflow.training.features.prepared import UNKNOWN, Labels, PreparedSummary, Sequences
from txnflow.training.features.tokenizer import Tokenizer
from txnflow.training.model.stored import load_network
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

Network = Callable[[Sequences, np.ndarray, np.ndarray], np.ndarray]
"""From sequences, context and rows to the network's logits."""


@dataclass(frozen=True)
class _Data:
    folder: Path
    tokenizer: Tokenizer
    periods: Periods
    summary: PreparedSummary
    sequences: Sequences
    labels: Labels

    @classmethod
    def open(cls, folder: Path) -> "_Data":
        return cls(
            folder,
            Tokenizer.read(folder / prepared.TOKENIZER),
            Periods.read(folder / prepared.PERIODS_FILE),
            PreparedSummary.read(folder / prepared.SUMMARY),
            Sequences.open(folder),
            Labels.open(folder),
        )

    def fitting_rows(self, period: str) -> np.ndarray:
        rows = self.sequences.rows_between(*self.periods.bounds(period))
        return rows[self.labels.target[rows] != UNKNOWN]

    def scored(self, rows: np.ndarray, label: np.ndarray, scores: dict[str, np.ndarray], money: bool) -> Scored:
        amount = read_amounts(self.folder, rows) if money else None
        return Scored(rows, label[rows], self.sequences.entity[rows], self.sequences.time[rows], scores, amount)


def run(job: Job) -> Outcome:
    data, network = _Data.open(job.inputs["prepare"]), _load(job)
    labels, integer_ids = data.labels, data.summary.integer_ids

    rows = data.fitting_rows("validation")
    gbdt, leaks = _fit_baseline(job, data, rows)
    logits = _logits(job, "scoring validation", data, network, gbdt, rows)
    choices, compared = choose(logits, labels.target[rows], labels.entity_hash[rows], job.config.evaluate.alert_rate)
    arms = Arms(gbdt, choices)
    arms.save(job.output / MODEL)
    validation = data.scored(rows, labels.target, arms.blend(logits["finetuned"], logits["gbdt"]), money=False)
    write_predictions(job.output / results.VALIDATION, data.folder, validation, arms.shipped, integer_ids)

    # Everything is chosen and saved by now; only from here on are the test's labels read.
    rows = data.sequences.rows_between(*data.periods.bounds("test"))
    logits = _logits(job, "scoring the test", data, network, gbdt, rows)
    scores = arms.blend(logits["finetuned"], logits["gbdt"])
    test = data.scored(rows, labels.label, scores, money=job.config.data.amount is not None)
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
    reliance = _reliance(job, data, network, arms, validation.rows)
    _details(job, data, arms, measured, found, reliance).write(job.output / results.DETAILS)
    for warning in metrics.warnings:
        job.watcher.warn(warning)
    complete_model(job.output / MODEL, job.config, job.inputs, job.key)
    return Outcome(fingerprints={"tokenizer": data.tokenizer.fingerprint()})


def _progress(job: Job, doing: str, share: float) -> None:
    start, end = _PHASES[doing]
    job.watcher.progress(start + (end - start) * share, 1, doing)


def _load(job: Job) -> Network:
    device = setup_torch(job.config.runtime)
    network = load_network(job.inputs["finetune"])
    return lambda sequences, context, rows: score_rows(network, sequences, context, rows, device=device)


def _fit_baseline(job: Job, data: _Data, validation: np.ndarray) -> tuple[Boosted, list[str]]:
    """The boosted model, and a warning for each field that would do its work alone."""
    config, target = job.config, data.labels.target
    settings, threads = config.evaluate.gbdt, config.runtime.threads
    _progress(job, "fitting LightGBM", 0)
    samples = [
        sample_rows(rows, target[rows], settings.max_rows, config.seed)
        for rows in (data.fitting_rows("train"), validation)
    ]
    train, check = (
        Examples(gbdt_features(data.sequences, data.labels.context, rows), target[rows], weight)
        for rows, weight in samples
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
    leaks = telling_fields(data.tokenizer, data.sequences, data.labels, samples[0][0], validation)
    return Boosted(text, threads), list(leaks)


def _logits(
    job: Job, doing: str, data: _Data, network: Network, gbdt: Boosted, rows: np.ndarray
) -> dict[str, np.ndarray]:
    logits = {"finetuned": np.empty(len(rows)), "gbdt": np.empty(len(rows))}
    for start in range(0, len(rows), _CHUNK):
        _progress(job, doing, start / len(rows))
        part = slice(start, start + _CHUNK)
        logits["finetuned"][part] = network(data.sequences, data.labels.context, rows[part])
        logits["gbdt"][part] = gbdt.logits(gbdt_features(data.sequences, data.labels.context, rows[part]))
    return logits


def _measurable(job: Job, data: _Data, test: Scored) -> tuple[Scored, dict[str, Counts]]:
    """The test events that count in the metrics, and how many do and do not."""
    labelled, span = test.only(test.label != UNKNOWN), job.config.evaluate.exclude_compromised
    if span is None:
        return labelled, {"test": labelled.counts()}
    blocked = known_compromised(data.sequences, data.labels, labelled, data.periods.test_start - microseconds(span))
    kept = labelled.only(~blocked)
    return kept, {"test": kept.counts(), "excluded": labelled.only(blocked).counts()}


def _reliance(job: Job, data: _Data, network: Network, arms: Arms, validation: np.ndarray) -> Reliance:
    def score(sequences: Sequences, context: np.ndarray, rows: np.ndarray) -> np.ndarray:
        needed = "finetuned" in INPUTS[arms.shipped]
        logits = network(sequences, context, rows) if needed else np.zeros(len(rows))
        return arms.scores(logits, gbdt_features(sequences, context, rows))[arms.shipped]

    fields = [field.name for field in data.tokenizer.fields]
    return measure_reliance(
        score,
        data.sequences,
        data.labels,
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
