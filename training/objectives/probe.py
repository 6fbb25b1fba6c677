"""Fitting the linear probe: a generalised linear model of the pooled states and the features, with an L2 penalty.

One model is fitted to the states, one to the features and one to both. Validation chooses each one's penalty, and which
of them to average. The states alone can mislead a fit, because pretraining has seen what followed the training cutoffs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

PENALTIES = (10.0 ** np.arange(1, -4.1, -0.5)).tolist()
_ITERATIONS = 15
_CURVATURE = 0.15
"""About that of the losses in their outputs. It only preconditions the optimiser."""
_MIN_GAIN = 0.15


class Recipe(NamedTuple):
    columns: slice
    """The inputs that it reads."""
    penalty: float


class Probe(NamedTuple):
    """The average of the models of some recipes."""

    recipes: list[Recipe]
    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class ProbeFitter:
    inputs: Tensor
    """[examples, states + features], standardized."""
    correlates: np.ndarray
    """[examples, columns]: see `OutputType.correlates`."""
    loss: Callable[[Tensor], Tensor]
    """From the examples' linear outputs to their mean loss."""
    initial_bias: Tensor

    def select(self, states: int, validation_loss: Callable[[Probe], float]) -> Probe:
        """`states` is the number of inputs that are states."""
        fits = []
        for columns in (slice(None), slice(states), slice(states, None)):
            losses: list[float] = []
            path = []
            for probe in self._path(columns, PENALTIES):
                losses.append(validation_loss(probe))
                path.append(probe)
                if len(losses) - np.argmin(losses) > 2:  # two in a row were worse
                    break
            fits.append(path[np.argmin(losses)])
        averages = (_average(subset) for size in (3, 2, 1) for subset in combinations(fits, size))
        return min(averages, key=validation_loss)

    def fit(self, recipes: Sequence[Recipe]) -> Probe:
        fits = []
        for columns, penalty in recipes:
            *_, probe = self._path(columns, [10 * penalty, penalty])
            fits.append(probe)
        return _average(fits)

    def _path(self, columns: slice, penalties: Sequence[float]) -> Iterator[Probe]:
        """A fit for each penalty in turn, each starting from the one before.

        The inputs are rotated to their principal components, where a diagonal preconditioner lets L-BFGS converge in a
        few iterations. The penalty is the same in any rotation.
        """
        inputs = self.inputs[:, columns]
        gains = _gains(inputs, self.correlates)
        variances, rotation = torch.linalg.eigh((inputs.T @ inputs).double() * torch.outer(gains, gains) / len(inputs))
        projection = (gains[:, None] * rotation).float()
        components = inputs @ projection
        parameters = torch.cat([components.new_zeros(len(gains), len(self.initial_bias)), self.initial_bias[None]])
        for penalty in penalties:
            curvatures = torch.cat([_CURVATURE * variances.clamp(min=0) + penalty, torch.tensor([_CURVATURE])])
            parameters = self._minimize(components, penalty, curvatures.float().rsqrt()[:, None], parameters)
            weight = inputs.new_zeros(self.inputs.shape[1], len(self.initial_bias))
            weight[columns] = projection @ parameters[:-1]
            yield Probe([Recipe(columns, penalty)], weight, parameters[-1])

    @torch.enable_grad()
    def _minimize(self, inputs: Tensor, penalty: float, scale: Tensor, start: Tensor) -> Tensor:
        """The parameters are the weights, and in their last row the bias. The optimiser sees them over `scale`."""
        from scipy.optimize import minimize  # torch's optimizers take seconds to import the compiler

        def unscaled(flat: np.ndarray) -> Tensor:
            return torch.from_numpy(flat).float().view_as(start) * scale

        def value_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = unscaled(flat).requires_grad_()
            weight = parameters[:-1]
            value = self.loss(inputs @ weight + parameters[-1]) + penalty / 2 * weight.square().sum()
            [gradient] = torch.autograd.grad(value, parameters)
            return value.item(), (gradient * scale).double().numpy().ravel()

        options = {"maxiter": _ITERATIONS, "ftol": 1e-6}
        flat_start = (start / scale).double().numpy().ravel()
        return unscaled(minimize(value_and_gradient, flat_start, jac=True, method="L-BFGS-B", options=options).x)


def _gains(inputs: Tensor, correlates: np.ndarray) -> Tensor:
    """An input that correlates with the label is scaled up, and so penalised less than the many irrelevant ones."""
    labels = (correlates - correlates.mean(axis=0)) / correlates.std(axis=0).clip(1e-9)
    correlations = (inputs.T @ torch.from_numpy(labels).float()).double() / len(inputs)
    strength = (correlations.square().amax(1) - 2 / len(inputs)).clamp(min=0).sqrt()
    gains = _MIN_GAIN + strength / strength.max().clamp(min=1e-6)
    return gains / gains.square().mean().sqrt()


def _average(probes: Sequence[Probe]) -> Probe:
    weight = torch.stack([probe.weight for probe in probes]).mean(0)
    bias = torch.stack([probe.bias for probe in probes]).mean(0)
    return Probe([recipe for probe in probes for recipe in probe.recipes], weight, bias)
