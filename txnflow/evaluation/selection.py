"""Model selection: choosing among the three candidates, and the thresholds. Only validation is seen here."""

from collections.abc import Mapping

import numpy as np

from txnflow.config.targets import direction
from txnflow.evaluation.bootstrap import estimate, number_entities, resample
from txnflow.evaluation.results import AUTOMATIC_PRECISION, CANDIDATES, SelectionRule
from txnflow.prediction.outputs import OutputType
from txnflow.store.executors import SEQUENTIAL, Executor

_RESAMPLES = 200
_NEGLIGIBLE_SHARE = 0.1
_FEWEST_AUTOMATIC = 20


def select_cautiously(
    output: OutputType,
    scores: Mapping[str, np.ndarray],
    label: np.ndarray,
    entity: np.ndarray,
    shares: Mapping[str, float],
    pool: Executor = SEQUENTIAL,
) -> tuple[str, SelectionRule]:
    """The blend, unless one model has nearly all of its `shares` or beats it beyond the 95% interval.

    `scores` may have controls beside the candidates. A model that one of them is ahead of is not selected alone.
    """

    def merit(name: str) -> float:
        return direction(output.metric) * (output.figures(label, scores[name])[output.metric] or 0)

    control_merits = [merit(name) for name in scores if name not in CANDIDATES]
    models = [name for name in ("finetuned", "gbdt") if all(merit(name) >= other for other in control_merits)]
    for name in models:
        if 1 - shares[name] < _NEGLIGIBLE_SHARE:
            return name, "weight"
    entity = number_entities(entity)
    meters = {name: [output.meter(label, scores[name], entity)] for name in (*models, "fused")}
    draws = resample(meters, output.informative(label), entity, _RESAMPLES, 0, pool)
    figures = {name: direction(output.metric) * draws[name][output.metric] for name in meters}
    least_gains = {name: estimate(figures[name] - figures["fused"]).low or 0 for name in meters}
    best = max(least_gains, key=least_gains.__getitem__)
    return (best, "significance") if least_gains[best] > 0 else ("fused", "default")


def select_best(output: OutputType, scores: Mapping[str, np.ndarray], label: np.ndarray) -> tuple[str, SelectionRule]:
    """With few positives several models can rank them all first, so the log loss breaks ties."""

    def merit(name: str) -> tuple[float, float]:
        figures = output.figures(label, scores[name])
        return direction(output.metric) * (figures[output.metric] or 0), -(figures.get("log_loss") or 0)

    return max(scores, key=merit), "best"


def choose_threshold(label: np.ndarray, score: np.ndarray, alert_rate: float | None = None) -> float:
    """The threshold with the best F1, or the lowest that flags no more than `alert_rate` of the examples."""
    negated_scores, level = np.unique(-score, return_inverse=True)
    alerts = np.cumsum(np.bincount(level))
    if alert_rate is not None:
        levels = int(np.searchsorted(alerts, alert_rate * len(score), side="right"))
    elif label.any():
        levels = 1 + int(np.argmax(np.cumsum(np.bincount(level, label)) / (alerts + label.sum())))
    else:
        levels = 0
    # Halfway to the next score, so that rounding on another machine flips no alert.
    edges = np.concatenate([[1.0], -negated_scores, [0.0]])
    return float(edges[levels] + edges[levels + 1]) / 2


def confidence_threshold(probability: np.ndarray, is_right: np.ndarray) -> float | None:
    """The lowest probability from which predicted classes have `AUTOMATIC_PRECISION`, if enough of them ever do."""
    negated, level = np.unique(-probability, return_inverse=True)
    predictions = np.cumsum(np.bincount(level))
    precision = np.cumsum(np.bincount(level, is_right)) / predictions
    [levels] = np.nonzero((precision >= AUTOMATIC_PRECISION) & (predictions >= _FEWEST_AUTOMATIC))
    return float(-negated[levels[-1]]) if len(levels) else None
