"""Every test figure of every arm with its interval, the differences between arms, and what looks suspect.

Intervals resample entities: one entity's frauds come together, so events are not independent.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations

import numpy as np

from txnflow.training.cluster.executors import IN_TURN, Executor
from txnflow.training.config.stages import Costs, EvaluateConfig
from txnflow.training.evaluation.events import Scored
from txnflow.training.evaluation.metrics import (
    Figures,
    Measured,
    Meter,
    calibration_meter,
    cost_meter,
    defined,
    headline,
    ranking_meter,
    review_meter,
    threshold_meter,
)
from txnflow.training.evaluation.policy import spent
from txnflow.training.evaluation.results import INCUMBENT, Counts, Estimate, Metrics
from txnflow.training.features.periods import DAY
from txnflow.training.features.prepared import Examples, Sequences
from txnflow.training.features.tokenizer import Tokenizer

_CELLS = 2_000_000
"""The most numbers in one block of resamples."""
FEW_FRAUDS = 50
FEW_ENTITIES = 10
_ENOUGH_TO_SUSPECT = 10
_FIELD_ALONE = 0.9
_TOO_GOOD = 0.995


def estimate(draws: np.ndarray) -> Estimate:
    """From a figure followed by its resamples."""
    resampled = draws[1:][np.isfinite(draws[1:])]
    if not np.isfinite(draws[0]) or not len(resampled):
        return Estimate(value=defined(draws[0]))
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    return Estimate(value=float(draws[0]), low=low, high=high)


def paired_bootstrap(
    label: np.ndarray,
    entity: np.ndarray,
    challenger: np.ndarray,
    champion: np.ndarray,
    *,
    metric: str = "average_precision",
    resamples: int = 1000,
    seed: int = 0,
) -> Estimate:
    """How much better `challenger` scores the same events than `champion`, by average precision or `roc_auc`.

    Labels other than 0 and 1 are left out. `entity` may hold any values that can be sorted. There is no
    interval unless at least two entities have a fraud.
    """
    known = (label == 0) | (label == 1)
    label, entity = label[known], number_entities(entity[known])
    scores = {"challenger": challenger, "champion": champion}
    meters = {name: [ranking_meter(label, score[known], entity)] for name, score in scores.items()}
    draws = resample(meters, label, entity, resamples, seed)
    return estimate(draws["challenger"][metric] - draws["champion"][metric])


def number_entities(entity: np.ndarray) -> np.ndarray:
    return np.unique(entity, return_inverse=True)[1].astype(np.int32)


def resample(
    meters: Mapping[str, Sequence[Meter]],
    label: np.ndarray,
    entity: np.ndarray,
    resamples: int,
    seed: int,
    tasks: Executor = IN_TURN,
) -> dict[str, Measured]:
    """Each arm's metrics on the data itself, then on each resample. All arms see the same resamples."""
    entities = int(entity.max(initial=0)) + 1
    if len(np.unique(entity[label == 1])) < 2:
        resamples = 0  # they would all repeat one entity's frauds, and claim certainty
    rng = np.random.default_rng(seed)

    def draw(number: int) -> np.ndarray:
        return np.bincount(rng.integers(entities, size=entities), minlength=entities) if number else np.ones(entities)

    size = max(1, _CELLS // max(entities, int((label == 1).sum())))
    numbers = (range(start, min(start + size, resamples + 1)) for start in range(0, resamples + 1, size))
    weights = (np.array([draw(number) for number in own], np.int32) for own in numbers)
    blocks = list(tasks.map(partial(_measured, meters), weights))
    return {
        arm: {name: np.concatenate([own[arm][name] for own in blocks]) for name in blocks[0][arm]} for arm in meters
    }


def _measured(meters: Mapping[str, Sequence[Meter]], draws: np.ndarray) -> dict[str, Measured]:
    weights = np.ascontiguousarray(draws.T, np.float64)
    return {
        arm: {name: values for meter in own for name, values in meter(weights).items()} for arm, own in meters.items()
    }


@dataclass(frozen=True)
class Assessment:
    figures: dict[str, Figures]
    intervals: dict[str, dict[str, tuple[float, float] | None]]
    differences: dict[str, dict[str, dict[str, Estimate]]]
    resampled: dict[str, list[float | None]]


def _meters(events: Scored, entity: np.ndarray, settings: EvaluateConfig, costs: Costs | None, arm: str) -> list[Meter]:
    label, score = events.label, events.scores[arm]
    return [
        ranking_meter(label, score, entity, events.amount, settings.false_positive_rates),
        review_meter(label, score, entity, events.time // DAY, settings.alerts_per_day),
        threshold_meter(label, events.alerts[arm], entity, True),
        calibration_meter(label, score * np.nan if arm == INCUMBENT else score, entity),  # which is no probability
        *([cost_meter(spent(costs, events.alerts[arm], label, events.amount), entity)] if costs else []),
    ]


def assess(events: Scored, settings: EvaluateConfig, costs: Costs | None, tasks: Executor = IN_TURN) -> Assessment:
    label, entity = events.label, number_entities(events.entity)
    found_meters = tasks.map(partial(_meters, events, entity, settings, costs), events.scores)
    meters = dict(zip(events.scores, found_meters, strict=True))
    # Not the run's seed: every run on the same test gets the same resamples, so a study can pair them.
    draws = resample(meters, label, entity, settings.resamples, 0, tasks)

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


def telling_fields(
    tokenizer: Tokenizer, sequences: Sequences, examples: Examples, train: np.ndarray, validation: np.ndarray
) -> Iterator[str]:
    """Fields whose fraud rate by token, taken from training, all but gives validation's labels away."""
    known, label = examples.target[train], examples.target[validation]
    if label.sum() < _ENOUGH_TO_SUSPECT:
        return
    for column, field in enumerate(tokenizer.fields):
        tokens = sequences.tokens[examples.rows(train), column]
        frauds, events = (np.bincount(tokens, values, field.size) for values in (known, None))
        rate = (frauds + known.mean()) / (events + 1)
        precision = (
            headline(label, rate[sequences.tokens[examples.rows(validation), column]])["average_precision"] or 0.0
        )
        # Where most events are fraud, any guess has a high average precision.
        if precision - label.mean() >= _FIELD_ALONE * (1 - label.mean()):
            yield (
                f'This looks like a leak: the field "{field.name}" alone has an average precision of '
                f"{precision:.3f} on validation. If it is filled in after the event, leave it out."
            )


def cautions(metrics: Metrics) -> Iterator[str]:
    validation, test = metrics.counts["validation"], metrics.counts["test"]
    if _thin(validation):
        yield (
            f"Validation has only {_frauds(validation)}, so the choice of arm, its calibration and its "
            "threshold are uncertain. Lengthen the validation period."
        )
    if not test.events:
        yield "The test period has no labelled events, so nothing was measured. Check split and data.as_of."
    elif not test.frauds:
        yield "The test period has no frauds, so the arms cannot be compared on it. Lengthen or move it."
    elif _thin(test):
        yield (
            f"The test figures rest on only {_frauds(test)}; even their intervals may be too narrow. "
            "Lengthen the test period, or measure several with txnflow study."
        )
    precision = metrics.test[metrics.shipped]["average_precision"] or 0.0
    if precision >= _TOO_GOOD and test.frauds >= _ENOUGH_TO_SUSPECT:
        yield (
            f"This looks like a leak: an average precision of {precision:.3f} is almost never real. Check "
            "that every field was known at its event's time, and that data.label_delay is not too short."
        )


def _thin(counts: Counts) -> bool:
    return counts.frauds < FEW_FRAUDS or counts.entities_with_fraud < FEW_ENTITIES


def _frauds(counts: Counts) -> str:
    frauds = "1 fraud" if counts.frauds == 1 else f"{counts.frauds:,} frauds"
    entities = counts.entities_with_fraud
    return f"{frauds} in {'1 entity' if entities == 1 else f'{entities:,} entities'}"
