"""Muon: momentum, orthogonalised.

`torch.optim.Muon` always orthogonalises in bf16, which is very slow on most CPUs, and cannot skip an update
without the host knowing.
"""

import torch
from torch import Tensor

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def orthogonalise(matrix: Tensor) -> Tensor:
    """Bring every singular value close to 1."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix).to(torch.bfloat16 if matrix.is_cuda else torch.float32)
    x = x / x.norm().clamp(min=1e-7)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if tall else x).float()


class Muon(torch.optim.Optimizer):
    """Like torch's fused optimizers, it divides gradients by `grad_scale` and does nothing if `found_inf`."""

    grad_scale: Tensor
    found_inf: Tensor

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        skip = self.found_inf.bool()
        for group in self.param_groups:
            for weight in group["params"]:
                if "momentum" not in self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum, gradient = self.state[weight]["momentum"], weight.grad.div_(self.grad_scale)
                moved = momentum.lerp(gradient, 1 - _MOMENTUM)
                direction = orthogonalise(gradient.lerp(moved, _MOMENTUM))
                direction = direction * max(1, weight.shape[0] / weight.shape[1]) ** 0.5
                updated = weight - group["lr"] * (direction + group["weight_decay"] * weight)
                momentum.copy_(torch.where(skip, momentum, moved))
                weight.copy_(torch.where(skip, weight, updated))
