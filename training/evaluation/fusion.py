"""How much the network counts beside LightGBM, and which arm ships, in ways that a few examples cannot mislead."""

from collections.abc import Callable, Mapping

import numpy as np

from txnflow.training.cluster.executors import IN_TURN, Executor
from txnflow.training.config.targets import direction
from txnflow.training.evaluation.assessment import estimate, number_entities, resample
from txnflow.training.evaluation.metrics import target_meter

_SHARES = np.linspace(0, 1, 11)
_RESAMPLES = 200
_DOUBT = 10
"""Equal shares count as much as so many entities."""
_NEGLIGIBLE = 0.1


def network_share(
    losses_at: Callable[[float], np.ndarray], entity_hash: np.ndarray, tells: np.ndarray, tasks: Executor = IN_TURN
) -> float:
    """The mean, over resamples of the entities, of the share with the least loss.

    `tells` marks the examples that carry the evidence: the frauds, or those of the rarer class.
    """
    entity, rng = number_entities(entity_hash), np.random.default_rng(0)
    table = np.stack(list(tasks.map(lambda share: np.bincount(entity, losses_at(share)), _SHARES.tolist())), axis=1)
    table -= table[:, [len(_SHARES) // 2]]
    totals = np.stack([table[rng.integers(len(table), size=len(table))].sum(axis=0) for _ in range(_RESAMPLES)])
    best = totals <= totals.min(axis=1, keepdims=True) + 1e-9
    evidence = len(np.unique(entity[tells]))
    share = ((best * _SHARES).sum(axis=1) / best.sum(axis=1)).mean()
    return round(float(evidence * share + _DOUBT / 2) / (evidence + _DOUBT), 3)


def arm_to_ship(
    share: float,
    kind: str,
    metric: str,
    label: np.ndarray,
    scores: Mapping[str, np.ndarray],
    entity_hash: np.ndarray,
    tasks: Executor = IN_TURN,
) -> str:
    """`fused`, unless one arm is nearly all of it, or beats it beyond the 95% interval."""
    if min(share, 1 - share) < _NEGLIGIBLE:
        return "finetuned" if share > 0.5 else "gbdt"
    entity = number_entities(entity_hash)
    meters = {arm: [target_meter(kind, label, own, entity)] for arm, own in scores.items()}
    draws = resample(meters, label if kind == "binary" else np.ones(len(label)), entity, _RESAMPLES, 0, tasks)
    gains = {arm: estimate(direction(metric) * (own[metric] - draws["fused"][metric])) for arm, own in draws.items()}
    return max(gains, key=lambda arm: (max(gains[arm].low or 0, 0), arm == "fused"))
