"""Which scores are alerts, and what that costs."""

from dataclasses import dataclass

import numpy as np

from txnflow.config.stages import Costs


@dataclass(frozen=True)
class Policy:
    threshold: float
    costs: Costs | None = None
    """They decide instead of the threshold."""

    def alerts(self, score: np.ndarray, amount: np.ndarray | None) -> np.ndarray:
        return score * at_stake(self.costs, amount) > self.costs.review if self.costs else score >= self.threshold

    def describe(self) -> str:
        if self.costs:
            return f"where the score times the amount plus {self.costs.miss:g} is above {self.costs.review:g}"
        return f"at or above the threshold of {self.threshold:.4g}"


def at_stake(costs: Costs, amount: np.ndarray | None) -> np.ndarray | float:
    """What a missed fraud costs. An amount counts without its sign, and as 0 where it is missing."""
    return costs.miss + (0 if amount is None else np.abs(np.nan_to_num(amount)))


def costs_by_event(costs: Costs, alerts: np.ndarray, label: np.ndarray, amount: np.ndarray | None) -> np.ndarray:
    """On each event: a review, a missed fraud, or nothing."""
    return np.where(alerts, costs.review, (label == 1) * at_stake(costs, amount))
