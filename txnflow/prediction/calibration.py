"""Weighted sums of models' raw outputs, and Platt scaling, which fits one to binary labels."""

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import BaseModel
from scipy.special import expit

_SMALLEST_WEIGHT = 1e-3
_LINEAR_UP_TO = 20.0


class Blend(BaseModel):
    """A weighted sum of raw outputs. No weight is negative, so a single model keeps its ranking."""

    weights: dict[str, float]
    bias: float = 0.0

    def total(self, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.asarray(self.bias + sum(weight * outputs[name] for name, weight in self.weights.items()))


def probability(logit: np.ndarray) -> np.ndarray:
    """The sigmoid. Far out, where probabilities would round to 0 or 1 and tie, a logarithm keeps them apart."""
    clipped = logit.clip(-_LINEAR_UP_TO, _LINEAR_UP_TO)
    return expit(clipped + np.sign(logit) * np.log1p(np.abs(logit - clipped)))


def platt_scaling(logit: np.ndarray, label: np.ndarray) -> tuple[float, float]:
    """The slope and the intercept that turn a logit into a calibrated one."""
    positives = int(label.sum())
    negatives = len(label) - positives
    if not positives or not negatives:
        return 1.0, 0.0
    # Platt's soft targets keep the slope finite when the classes are separated perfectly.
    target = np.where(label == 1, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    centre = float(logit.mean())
    slope, intercept, _ = fit_logistic(logit - centre, target, 1.0, positives, (1.0, np.log(positives / negatives)))
    return slope, intercept - slope * centre


def fit_logistic(
    logit: np.ndarray, target: np.ndarray, weights: np.ndarray | float, positives: float, start: Sequence[float]
) -> tuple[float, float, float]:
    """Logistic regression on one input: the slope, the intercept and the summed log loss.

    A penalty pulls the slope toward 1, which matters only when there are few positives.
    """
    from scipy.optimize import minimize  # slow to import, and scoring does not need it

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        # These are sums and not matrix products, whose rounding would depend on the number of threads.
        slope, intercept = parameters
        total = intercept + slope * logit
        loss = (weights * (np.logaddexp(0, total) - target * total)).sum() + (slope - 1) ** 2
        error = weights * (expit(total) - target)
        gradient = np.array([(error * logit).sum() + 2 * (slope - 1), error.sum()])
        return loss / positives, gradient / positives

    bounds = [(_SMALLEST_WEIGHT, None), (None, None)]
    result = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds)
    return float(result.x[0]), float(result.x[1]), float(result.fun * positives)
