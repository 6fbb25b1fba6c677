"""Confidence intervals from a paired bootstrap over entities.

Entities are resampled, and not examples, because the examples of one entity are not independent.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from txnflow.evaluation.results import Estimate
from txnflow.prediction.metrics import Meter, MetricDraws, defined
from txnflow.store.executors import SEQUENTIAL, Executor

_MOST_WEIGHTS_AT_ONCE = 2_000_000


def estimate(draws: np.ndarray) -> Estimate:
    """From a figure followed by its resamples."""
    resampled = draws[1:][np.isfinite(draws[1:])]
    if not np.isfinite(draws[0]) or not len(resampled):
        return Estimate(value=defined(draws[0]))
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    return Estimate(value=float(draws[0]), low=low, high=high)


def number_entities(entity: np.ndarray) -> np.ndarray:
    return np.unique(entity, return_inverse=True)[1].astype(np.int32)


def resample(
    meters: Mapping[str, Sequence[Meter]],
    informative: np.ndarray,
    entity: np.ndarray,
    resamples: int,
    seed: int,
    pool: Executor = SEQUENTIAL,
) -> dict[str, MetricDraws]:
    """Each model's metrics on the data itself, and then on each resample. All models see the same resamples."""
    entities = int(entity.max(initial=0)) + 1
    if len(np.unique(entity[informative])) < 2:
        resamples = 0  # they would all repeat one entity's positives, and claim certainty
    random = np.random.default_rng(seed)

    def draw(number: int) -> np.ndarray:
        if number == 0:
            return np.ones(entities)
        return np.bincount(random.integers(entities, size=entities), minlength=entities)

    block_size = max(1, _MOST_WEIGHTS_AT_ONCE // max(entities, int(informative.sum())))
    numbers = range(resamples + 1)
    weights = (np.array([*map(draw, numbers[start : start + block_size])], np.int32) for start in numbers[::block_size])
    blocks = list(pool.map(partial(_measure_block, meters), weights))
    return {
        model: {metric: np.concatenate([block[model][metric] for block in blocks]) for metric in blocks[0][model]}
        for model in meters
    }


def _measure_block(meters: Mapping[str, Sequence[Meter]], draws: np.ndarray) -> dict[str, MetricDraws]:
    weights = np.ascontiguousarray(draws.T, np.float64)
    return {
        model: {metric: values for meter in meters[model] for metric, values in meter(weights).items()}
        for model in meters
    }
