"""A moving average of the weights, which is what is validated and handed on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class WeightAverage:
    """With a decay of 0 it holds nothing and changes nothing."""

    def __init__(self, parameters: dict[str, nn.Parameter], decay: float) -> None:
        self._decay, self._parameters = decay, parameters if decay else {}
        self._means = {name: weight.detach().clone() for name, weight in self._parameters.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        if self._means:
            # At first it forgets faster, or it would be mostly the untrained weights.
            share = max(1 - self._decay, 9 / (step + 9))
            torch._foreach_lerp_(list(self._means.values()), list(self._parameters.values()), share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> dict[str, Tensor]:
        return self._means

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        for name, mean in self._means.items():
            mean.copy_(tensors[name])

    @torch.no_grad()
    def _swap(self) -> None:
        """By copying: CUDA graphs and optimizers hold on to where the weights are."""
        for name, weight in self._parameters.items():
            mean, self._means[name] = self._means[name], weight.detach().clone()
            weight.copy_(mean)
