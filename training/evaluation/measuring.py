"""From the test's scores and alerts to predictions.parquet, metrics.json and details.json."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from txnflow.training.cluster.executors import IN_TURN, Executor
from txnflow.training.config import Config
from txnflow.training.evaluation import breakdown
from txnflow.training.evaluation.arms import Choices
from txnflow.training.evaluation.assessment import assess, cautions
from txnflow.training.evaluation.events import Scored, known_compromised, read_amounts, write_predictions
from txnflow.training.evaluation.metrics import Figures
from txnflow.training.evaluation.results import INCUMBENT, Counts, Details, Metrics, Reliance
from txnflow.training.features import prepared
from txnflow.training.features.periods import DAY, HOUR, Periods, microseconds
from txnflow.training.features.prepared import UNKNOWN, Examples, PreparedSummary, Sequences
from txnflow.training.features.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prepared:
    folder: Path
    tokenizer: Tokenizer
    periods: Periods
    summary: PreparedSummary
    sequences: Sequences
    examples: Examples

    @classmethod
    def open(cls, folder: Path) -> Self:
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

    @property
    def tested(self) -> np.ndarray:
        return self.examples.between(*self.periods.bounds("test"))

    def scored(self, period: str, scores: dict[str, np.ndarray]) -> Scored:
        """Validation with the labels that may be fitted on, or the test with its labels and amounts."""
        if period != "test":
            return Scored.of(self.sequences, self.examples, self.to_fit(period), self.examples.target, scores)
        test = Scored.of(self.sequences, self.examples, self.tested, self.examples.label, scores)
        return replace(test, amount=read_amounts(self.folder, test.rows)) if self.tokenizer.amount_unit else test

    def write(self, path: Path, events: Scored, shipped: str) -> None:
        write_predictions(path, self.folder, events, shipped, self.summary.integer_ids)


@dataclass(frozen=True)
class Fitting:
    """What is known before the test is looked at."""

    choices: Choices
    """With a threshold for each control too."""
    validation: dict[str, Figures]
    counts: Counts
    warnings: list[str]
    reliance: Reliance
    gbdt_trees: int
    gbdt_choice: str


def measure(
    data: Prepared,
    config: Config,
    fitting: Fitting,
    test: Scored,
    groups: dict[str, np.ndarray] | None = None,
    tasks: Executor = IN_TURN,
) -> tuple[Metrics, Details]:
    """`groups` are further slices: by name, which of the test's events."""
    choices, shipped = fitting.choices, fitting.choices.shipped
    counted, counts = _measurable(data, config, test)
    events = test.only(counted)
    alerts = {
        arm: choices.policy(arm).alerts(own, events.amount) for arm, own in events.scores.items() if arm != INCUMBENT
    }
    if INCUMBENT in events.scores:  # it has no scale, so it gets as many alerts as the arm that ships
        alerts[INCUMBENT] = _highest(events.scores[INCUMBENT], int(alerts[shipped].sum()))
    events = replace(events, alerts=alerts)
    found = assess(events, config.evaluate, choices.costs, tasks)
    own_groups = ((name, which[counted]) for name, which in (groups or {}).items())
    usual_groups = breakdown.usual_groups(data.folder, data.sequences, data.periods, config.data, events, tasks)
    metrics = Metrics(
        shipped=shipped,
        threshold=choices.thresholds[shipped],
        counts={"validation": fitting.counts, **counts},
        unlabelled=int((test.label == UNKNOWN).sum()),
        validation=fitting.validation,
        test=found.figures,
        intervals=found.intervals,
        differences=found.differences,
        warnings=[],
        costs=choices.costs,
        slices=breakdown.measure_slices(events, shipped, own_groups, tasks),
        overlap=breakdown.overlap(events, shipped) if INCUMBENT in alerts else None,
    )
    metrics.warnings = list(dict.fromkeys([*fitting.warnings, *cautions(metrics)]))
    highest, missed = breakdown.cases(data.folder, config.data, events, shipped)
    # The period may reach past the events, which would understate the alerts a day.
    end = int(events.time.max(initial=data.periods.test_start)) + (config.data.time_unit or HOUR)
    return metrics, Details(
        days=(min(data.periods.test_end, end) - data.periods.test_start) / DAY,
        curves=dict(zip(events.scores, tasks.map(partial(breakdown.curve, events), events.scores), strict=True)),
        calibration={arm: breakdown.calibration_bins(events, arm) for arm in events.scores if arm != INCUMBENT},
        by_day=breakdown.by_day(events, shipped, tasks),
        slices=breakdown.measure_slices(events, shipped, usual_groups, tasks),
        highest=highest,
        missed=missed,
        reliance=fitting.reliance,
        resampled=found.resampled,
        gbdt_trees=fitting.gbdt_trees,
        gbdt_choice=fitting.gbdt_choice,
        fusion=choices.blends["fused"].weights,
        costs=breakdown.cost_curve(events, shipped, choices.costs) if choices.costs else [],
    )


def _highest(score: np.ndarray, count: int) -> np.ndarray:
    """Ties go by the order of the rows."""
    return np.argsort(np.argsort(-score, kind="stable")) < count


def _measurable(data: Prepared, config: Config, test: Scored) -> tuple[np.ndarray, dict[str, Counts]]:
    """Which test events count in the metrics, and how many do and do not."""
    labelled, span = test.label != UNKNOWN, config.evaluate.exclude_compromised
    if span is None:
        return labelled, {"test": test.only(labelled).counts()}
    blocked = known_compromised(data.sequences, data.examples, test, data.periods.test_start - microseconds(span))
    kept = labelled & ~blocked
    return kept, {"test": test.only(kept).counts(), "excluded": test.only(labelled & blocked).counts()}
