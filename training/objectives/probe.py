"""Fitting the linear probe: a generalised linear model with an L2 penalty, which validation chooses."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Loss = Callable[[Tensor], Tensor]
"""From the linear outputs of the training examples to their mean loss."""

PENALTIES = (10.0 ** np.arange(1.5, -4.1, -0.5)).tolist()
_ITERATIONS = 15
_CURVATURE = 0.15
"""About that of the losses in their outputs. It only preconditions the optimiser."""


class ProbeFit(NamedTuple):
    columns: slice
    """The inputs that it reads."""
    penalty: float
    weight: Tensor
    bias: Tensor


def regularization_path(
    inputs: Tensor, columns: slice, loss: Loss, bias: Tensor, penalties: Sequence[float]
) -> Iterator[ProbeFit]:
    """A fit for each penalty in turn, each starting from the one before.

    The inputs are rotated to their principal components, where a diagonal preconditioner lets L-BFGS converge in a few
    iterations. The penalty is the same in any rotation.
    """
    used = inputs[:, columns]
    variances, rotation = torch.linalg.eigh((used.T @ used).double() / len(used))
    rotation = rotation.float()
    components = used @ rotation
    rotated_weight = components.new_zeros(components.shape[1], len(bias))
    for penalty in penalties:
        scale = (_CURVATURE * variances.float().clamp(min=0) + penalty).rsqrt()[:, None]
        rotated_weight, bias = _minimize(components, loss, penalty, scale, rotated_weight, bias)
        weight = inputs.new_zeros(inputs.shape[1], len(bias))
        weight[columns] = rotation @ rotated_weight
        yield ProbeFit(columns, penalty, weight, bias)


@torch.enable_grad()
def _minimize(
    inputs: Tensor, loss: Loss, penalty: float, scale: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    from scipy.optimize import minimize  # torch's optimizers take seconds to import the compiler

    scale = torch.cat([scale, scale.new_full((1, 1), _CURVATURE**-0.5)])

    def unscaled(flat: np.ndarray) -> Tensor:
        return torch.from_numpy(flat).float().view(len(scale), -1) * scale

    def value_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = unscaled(flat).requires_grad_()
        value = loss(inputs @ parameters[:-1] + parameters[-1]) + penalty / 2 * parameters[:-1].square().sum()
        [gradient] = torch.autograd.grad(value, parameters)
        return value.item(), (gradient * scale).double().numpy().ravel()

    start = (torch.cat([weight, bias[None]]) / scale).double().numpy().ravel()
    result = minimize(
        value_and_gradient, start, jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS, "ftol": 1e-6}
    )
    parameters = unscaled(result.x)
    return parameters[:-1], parameters[-1]


def best_on_path(path: Iterator[ProbeFit], validation_loss: Callable[[ProbeFit], float]) -> tuple[float, ProbeFit]:
    """The least validation loss and its fit. The path is left once two fits in a row have been worse."""
    losses: list[float] = []
    fits = []
    for fit in path:
        losses.append(validation_loss(fit))
        fits.append(fit)
        if len(losses) - np.argmin(losses) > 2:
            break
    return min(losses), fits[np.argmin(losses)]
