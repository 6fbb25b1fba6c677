"""Model selection: calibrating the network and LightGBM, blending them, and choosing among the three candidates.

Only validation is seen here, and each choice is made so that a few examples cannot mislead it.
"""

from collections.abc import Callable, Mapping

import numpy as np

from txnflow.config.targets import direction
from txnflow.evaluation.bootstrap import estimate, number_entities, resample
from txnflow.evaluation.results import SelectionRule
from txnflow.prediction.calibration import Blend
from txnflow.prediction.outputs import OutputType
from txnflow.store.executors import SEQUENTIAL, Executor

_NETWORK_SHARES = np.linspace(0, 1, 11)
_RESAMPLES = 200
_PRIOR_ENTITIES = 10
"""The prior of equal shares counts as much as so many entities."""
_NEGLIGIBLE_SHARE = 0.1


def calibrate(output: OutputType, name: str, raw: np.ndarray, label: np.ndarray) -> Blend:
    slope, intercept = output.calibration(raw, label)
    return Blend(weights={name: slope}, bias=intercept)


def fit_blends(
    output: OutputType,
    raw: Mapping[str, np.ndarray],
    label: np.ndarray,
    entity: np.ndarray,
    tasks: Executor = SEQUENTIAL,
) -> tuple[dict[str, Blend], float]:
    """Each candidate's blend of the raw outputs, and the network's share of `fused`."""
    blends = {name: calibrate(output, name, raw[name], label) for name in ("finetuned", "gbdt")}
    network, trees = (blend.total(raw) for blend in blends.values())

    def losses_at(share: float) -> np.ndarray:
        return output.losses(share * network + (1 - share) * trees, label)

    network_share = _best_share(losses_at, number_entities(entity), output.informative(label), tasks)
    shares = {"finetuned": network_share, "gbdt": 1 - network_share}
    mixture = Blend(weights={name: share * blends[name].weights[name] for name, share in shares.items()})
    slope, intercept = output.recalibration(mixture.total(raw), label)
    blends["fused"] = Blend(weights={name: slope * weight for name, weight in mixture.weights.items()}, bias=intercept)
    return blends, network_share


def _best_share(
    losses_at: Callable[[float], np.ndarray], entity: np.ndarray, informative: np.ndarray, tasks: Executor
) -> float:
    """The share with the least loss, averaged over resamples of the entities and shrunk toward a half."""
    random = np.random.default_rng(0)
    by_share = tasks.map(lambda share: np.bincount(entity, losses_at(share)), _NETWORK_SHARES.tolist())
    losses = np.stack(list(by_share), axis=1)
    losses -= losses[:, [len(_NETWORK_SHARES) // 2]]
    totals = np.stack([losses[random.integers(len(losses), size=len(losses))].sum(axis=0) for _ in range(_RESAMPLES)])
    is_best = totals <= totals.min(axis=1, keepdims=True) + 1e-9
    share = ((is_best * _NETWORK_SHARES).sum(axis=1) / is_best.sum(axis=1)).mean()
    evidence = len(np.unique(entity[informative]))
    return round(float(evidence * share + _PRIOR_ENTITIES / 2) / (evidence + _PRIOR_ENTITIES), 3)


def select_cautiously(
    output: OutputType,
    scores: Mapping[str, np.ndarray],
    label: np.ndarray,
    entity: np.ndarray,
    network_share: float,
    tasks: Executor = SEQUENTIAL,
) -> tuple[str, SelectionRule]:
    """The blend, unless one model has nearly all of its weight or beats it beyond the 95% interval."""
    if min(network_share, 1 - network_share) < _NEGLIGIBLE_SHARE:
        return "finetuned" if network_share > 0.5 else "gbdt", "weight"
    entity = number_entities(entity)
    meters = {name: [output.meter(label, score, entity)] for name, score in scores.items()}
    draws = resample(meters, output.informative(label), entity, _RESAMPLES, 0, tasks)
    figures = {name: direction(output.metric) * draws[name][output.metric] for name in scores}
    least_gains = {name: estimate(figures[name] - figures["fused"]).low or 0 for name in scores}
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
