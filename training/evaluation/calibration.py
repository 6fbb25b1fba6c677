"""From logits to probabilities: a logistic model that calibrates one arm, or fuses two."""

import numpy as np
from pydantic import BaseModel
from scipy.optimize import minimize
from scipy.special import expit

_SMALLEST_WEIGHT = 1e-3
_LINEAR_UP_TO = 20.0


class Blend(BaseModel):
    """A weighted sum of logits. Weights are positive, so a single arm keeps its ranking."""

    weights: dict[str, float]
    bias: float = 0.0

    @classmethod
    def unfitted(cls, inputs: tuple[str, ...]) -> "Blend":
        return cls(weights=dict.fromkeys(inputs, 1 / len(inputs)))

    def probabilities(self, logits: dict[str, np.ndarray]) -> np.ndarray:
        total = np.asarray(self.bias + sum(weight * logits[name] for name, weight in self.weights.items()))
        # Far out, probabilities would round to 0 or 1 and tie; a logarithm keeps them apart.
        inside = total.clip(-_LINEAR_UP_TO, _LINEAR_UP_TO)
        return expit(inside + np.sign(total) * np.log1p(np.abs(total - inside)))


def fit_blend(logits: dict[str, np.ndarray], label: np.ndarray, inputs: tuple[str, ...]) -> Blend:
    """Platt's method, with a pull toward the plain mean that matters only when frauds are few."""
    prior = Blend.unfitted(inputs)
    frauds = int(label.sum())
    if frauds in (0, len(label)):
        return prior
    # Soft targets keep the weights finite when validation is separated perfectly.
    target = np.where(label == 1, (frauds + 1) / (frauds + 2), 1 / (len(label) - frauds + 2))
    centres = [float(logits[name].mean()) for name in inputs]
    columns = [logits[name] - centre for name, centre in zip(inputs, centres, strict=True)]
    start = np.array(list(prior.weights.values()))

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        # Sums, not matrix products, whose rounding would depend on the number of threads.
        total = parameters[-1] + sum(w * column for w, column in zip(parameters, columns, strict=False))
        error, pull = expit(total) - target, parameters[:-1] - start
        value = (np.logaddexp(0, total) - target * total).sum() + (pull**2).sum()
        slopes = np.array([(error * column).sum() for column in columns]) + 2 * pull
        return value / frauds, np.append(slopes, error.sum()) / frauds

    found = minimize(
        loss,
        np.append(start, np.log(frauds / (len(label) - frauds))),
        jac=True,
        method="L-BFGS-B",
        bounds=[(_SMALLEST_WEIGHT, None)] * len(inputs) + [(None, None)],
    ).x
    return Blend(
        weights=dict(zip(inputs, found[:-1].tolist(), strict=True)),
        bias=float(found[-1] - (found[:-1] * centres).sum()),
    )
