"""Intervals by resampling entities: one entity's frauds come together, so events are not independent."""

from collections.abc import Mapping, Sequence

import numpy as np

from txnflow.training.evaluation.metrics import Measured, Meter, defined, ranking_meter
from txnflow.training.evaluation.results import Estimate

_CELLS = 2_000_000
"""The most numbers in one block of resamples."""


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
    meters: Mapping[str, Sequence[Meter]], label: np.ndarray, entity: np.ndarray, resamples: int, seed: int
) -> dict[str, Measured]:
    """Each arm's metrics on the data itself, then on each resample. All arms see the same resamples."""
    entities = int(entity.max(initial=0)) + 1
    if len(np.unique(entity[label == 1])) < 2:
        resamples = 0  # they would all repeat one entity's frauds, and claim certainty
    rng = np.random.default_rng(seed)

    def draw(number: int) -> np.ndarray:
        return np.bincount(rng.integers(entities, size=entities), minlength=entities) if number else np.ones(entities)

    size = max(1, _CELLS // max(entities, int((label == 1).sum())))
    blocks: dict[str, list[Measured]] = {arm: [] for arm in meters}
    for start in range(0, resamples + 1, size):
        numbers = range(start, min(start + size, resamples + 1))
        weights = np.stack([draw(number) for number in numbers], axis=1, dtype=np.float64)
        for arm, own in meters.items():
            blocks[arm].append({name: values for meter in own for name, values in meter(weights).items()})
    return {
        arm: {name: np.concatenate([block[name] for block in own]) for name in own[0]} for arm, own in blocks.items()
    }
