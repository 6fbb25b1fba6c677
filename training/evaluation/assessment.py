"""Every test figure of every arm, with its interval, and the differences between arms."""

from dataclasses import dataclass
from itertools import permutations

from txnflow.training.config.evaluation import EvaluateConfig
from txnflow.training.evaluation.bootstrap import estimate, number_entities, resample
from txnflow.training.evaluation.events import Scored
from txnflow.training.evaluation.metrics import (
    Figures,
    calibration_meter,
    defined,
    ranking_meter,
    review_meter,
    threshold_meter,
)
from txnflow.training.evaluation.results import Estimate
from txnflow.training.features.periods import DAY


@dataclass(frozen=True)
class Assessment:
    figures: dict[str, Figures]
    intervals: dict[str, dict[str, tuple[float, float] | None]]
    differences: dict[str, dict[str, dict[str, Estimate]]]
    resampled: dict[str, list[float | None]]


def assess(events: Scored, thresholds: dict[str, float], settings: EvaluateConfig) -> Assessment:
    label, entity = events.label, number_entities(events.entity)
    meters = {
        arm: [
            ranking_meter(label, score, entity, events.amount, settings.false_positive_rates),
            review_meter(label, score, entity, events.time // DAY, settings.alerts_per_day),
            threshold_meter(label, score, entity, thresholds[arm]),
            calibration_meter(label, score, entity),
        ]
        for arm, score in events.scores.items()
    }
    # Not the run's seed: every run on the same test gets the same resamples, so a study can pair them.
    draws = resample(meters, label, entity, settings.resamples, seed=0)

    result = Assessment({}, {}, {arm: {} for arm in draws}, {})
    for arm, own in draws.items():
        found = {name: estimate(values) for name, values in own.items()}
        result.figures[arm] = {name: figure.value for name, figure in found.items()}
        result.intervals[arm] = {name: figure.interval for name, figure in found.items()}
        result.resampled[arm] = [defined(value) for value in own["average_precision"][1:].round(6)]
    for arm, other in permutations(draws, 2):
        result.differences[arm][other] = {
            name: estimate(values - draws[other][name]) for name, values in draws[arm].items()
        }
    return result
