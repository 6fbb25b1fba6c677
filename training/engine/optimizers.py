"""The optimizers, the learning-rate schedule, actions on a plateau, and the moving average of the weights."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from txnflow.config.stages import PlateauConfig, TrainingConfig
from txnflow.errors import ConfigError
from txnflow.store.progress import BestValidation, Progress

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_STATE = ["exp_avg", "exp_avg_sq", "step"]
_BACKBONE = ("embedding.", "backbone.")
_ALIGNMENT = 16
"""Fused kernels use vector loads only on tensors that start at a multiple of this many elements."""


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring every singular value of each matrix close to 1, by Newton-Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices).to(torch.bfloat16 if matrices.is_cuda else torch.float32)
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).float()


def muon(
    weights: list[Tensor], momenta: list[Tensor], gradients: list[Tensor], rate: Tensor, decay: float, skip: Tensor
) -> None:
    """Momentum, orthogonalised, for matrices of one shape at once.

    `torch.optim.Muon` always orthogonalises in bf16, which is very slow on most CPUs, and cannot skip an update
    without the host knowing.
    """
    weight, momentum, gradient = map(torch.stack, (weights, momenta, gradients))
    new_momentum = momentum.lerp(gradient, 1 - _MOMENTUM)
    direction = orthogonalise(gradient.lerp(new_momentum, _MOMENTUM)) * max(1, weight.shape[1] / weight.shape[2]) ** 0.5
    updated = weight - rate * direction.add_(weight, alpha=decay)
    torch._foreach_copy_(momenta, torch.where(skip, momentum, new_momentum).unbind())
    torch._foreach_copy_(weights, torch.where(skip, weight, updated).unbind())


def matching(names: Iterable[str], patterns: list[str], setting: str) -> set[str]:
    """The names that any pattern matches. A pattern that matches none is an error."""
    names = list(names)
    for pattern in patterns:
        if not any(re.search(pattern, name) for name in names):
            examples = ", ".join(names[:: max(1, len(names) // 4)])
            raise ConfigError(f'{setting}: "{pattern}" matches nothing. The names are like these: {examples}.')
    return {name for name in names if any(re.search(pattern, name) for pattern in patterns)}


def freeze(network: nn.Module, patterns: list[str], stage: str) -> None:
    parameters = dict(network.named_parameters())
    frozen = matching(parameters, patterns, f"{stage}.freeze")
    if frozen >= {name for name, weight in parameters.items() if weight.requires_grad}:
        raise ConfigError(f"{stage}.freeze leaves nothing to train. Narrow its patterns.")
    for name in frozen:
        parameters[name].requires_grad_(False)


class _ParameterGroup(NamedTuple):
    peak_lr: float
    weight_decay: float
    is_backbone: bool
    muon_shape: torch.Size | None


class Optimizers:
    """AdamW, and Muon for the backbone's hidden matrices if it is chosen.

    The gradients and the losses are views of one buffer, `sums`, which one call clears or adds up over the ranks.
    It uses torch's functions and not its classes, which take seconds to import the compiler.
    """

    def __init__(self, network: nn.Module, config: TrainingConfig, backbone_lr_ratio: float, losses: int) -> None:
        self.parameters = {name: value for name, value in network.named_parameters() if value.requires_grad}
        self._weights: list[Any] = list(self.parameters.values())
        sizes = [math.ceil(weight.numel() / _ALIGNMENT) * _ALIGNMENT for weight in self._weights]
        self.sums = torch.zeros(sum(sizes) + losses, device=self._weights[0].device)
        self._flat_gradients, self.losses = self.sums.split([sum(sizes), losses])
        for weight, part in zip(self._weights, self._flat_gradients.split(sizes), strict=True):
            weight.grad = part[: weight.numel()].view_as(weight)
        self._backbone: list[Any] = [weight for name, weight in self.parameters.items() if name.startswith(_BACKBONE)]

        self._adamw_options: dict[str, Any] = {"beta1": config.betas[0], "beta2": config.betas[1], "eps": 1e-8}
        self._adamw_options |= {"fused": True, "amsgrad": False, "maximize": False}
        self.state: dict[str, Tensor] = {}
        self._groups: dict[_ParameterGroup, list[str]] = defaultdict(list)
        for name, weight in self.parameters.items():
            is_muon = config.optimizer == "muon" and name.startswith("backbone.") and name.endswith("_proj.weight")
            is_backbone = name.startswith(_BACKBONE)
            peak_lr = (config.muon_lr if is_muon else config.lr) * (backbone_lr_ratio if is_backbone else 1)
            decay = config.weight_decay if weight.ndim >= 2 else 0.0
            self._groups[_ParameterGroup(peak_lr, decay, is_backbone, weight.shape if is_muon else None)].append(name)
            if is_muon:
                self.state[f"muon/{name}/momentum"] = weight.new_zeros(weight.shape)
            else:
                for key in _ADAMW_STATE:
                    self.state[f"adamw/{name}/{key}"] = weight.new_zeros(() if key == "step" else weight.shape)

    def add(self, losses: Tensor, factors: Tensor) -> None:
        """Accumulate the losses, and the gradients of their sum weighted by the factors."""
        weights = [weight for weight in self._weights if weight.requires_grad]
        gradients = torch.autograd.grad(losses, weights, factors, materialize_grads=True) if weights else ()
        torch._foreach_add_([*(weight.grad for weight in weights), self.losses], [*gradients, losses.detach()])

    @contextmanager
    def backbone_frozen(self, is_eager: bool) -> Iterator[None]:
        """Passes within it leave the backbone's gradients at zero. Compiled or captured ones still compute them."""
        for weight in self._backbone:
            weight.requires_grad_(not is_eager)
        try:
            yield
        finally:
            for weight in self._backbone:
                weight.requires_grad_(True)
        if self._backbone and not is_eager:
            torch._foreach_zero_([weight.grad for weight in self._backbone])

    def gradient_norm(self) -> Tensor:
        return torch.linalg.vector_norm(self._flat_gradients)

    def rates(self, factor: float, freeze_backbone: bool) -> list[float]:
        return [0.0 if freeze_backbone and group.is_backbone else group.peak_lr * factor for group in self._groups]

    @torch.no_grad()
    def step(self, rates: Tensor, divisor: Tensor, skip: Tensor) -> None:
        """Update with the gradients divided by `divisor`, unless `skip`. The arguments stay on the device."""
        self._flat_gradients.div_(divisor)
        for (group, names), rate in zip(self._groups.items(), rates, strict=True):
            weights: list[Any] = [self.parameters[name] for name in names]
            gradients = [weight.grad for weight in weights]
            # A frozen backbone's moments must not count its zero gradients, or its first updates would be too large.
            skip_group = skip | (rate == 0) if group.is_backbone else skip
            if group.muon_shape:
                momenta = [self.state[f"muon/{name}/momentum"] for name in names]
                muon(weights, momenta, gradients, rate, group.weight_decay, skip_group)
            else:
                means, squares, steps = ([self.state[f"adamw/{name}/{key}"] for name in names] for key in _ADAMW_STATE)
                options = {"lr": rate, "weight_decay": group.weight_decay, "found_inf": skip_group.float()}
                adamw(weights, gradients, means, squares, [], steps, **(self._adamw_options | options))


def total_steps(config: TrainingConfig, progress: Progress, windows_per_epoch: int, auto_steps: int) -> int:
    """With a length in epochs, a batch that grows leaves fewer steps to go."""
    if config.epochs is None:
        return auto_steps if config.steps == "auto" else config.steps or 0
    windows_left = max(0, round(config.epochs * windows_per_epoch) - progress.windows)
    # A stage ends on an update, never on a batch that overflowed.
    needs_an_update = progress.step == 0 or progress.loss_scale.overflows_in_a_row > 0
    return progress.step + max(needs_an_update, math.ceil(windows_left / progress.batch_size))


def rate_factor(config: TrainingConfig, step: int, total: int) -> float:
    """The share of the peak rate for update number `step`, counted from 1."""
    warmup = config.warmup_steps if config.warmup_steps is not None else round((config.warmup_ratio or 0) * total)
    if step <= warmup:
        return step / warmup
    # The decay starts from the last step at the peak.
    peak = max(warmup, 1)
    if config.schedule == "constant":
        peak = max(peak, total - round(config.warmdown_ratio * total))
    elapsed = min(1, max(0, step - peak) / max(1, total - peak))
    decay = (1 + math.cos(math.pi * elapsed)) / 2 if config.schedule == "cosine" else 1 - elapsed
    return config.min_lr_ratio + (1 - config.min_lr_ratio) * decay


def track_validation(plateau: PlateauConfig, progress: Progress, value: float, higher_is_better: bool) -> bool:
    """Note a validation's result, act on a plateau, and return whether the result is the best so far."""
    direction = 1 if higher_is_better else -1
    gain = math.inf if progress.best is None else direction * (value - progress.best.value)
    if gain > plateau.min_delta:
        progress.best = BestValidation(value=value, step=progress.step, epoch=progress.epoch)
        progress.stale_validations = progress.steps_since_best = 0
        return True
    progress.stale_validations += 1
    if plateau.action == "none" or progress.stale_validations < plateau.patience:
        return False
    progress.stale_validations = 0
    actions = progress.rate_cuts if plateau.action == "reduce_lr" else progress.batch_increases
    if plateau.action == "stop" or len(actions) >= plateau.max_actions:
        progress.stopped_early = True
        return False
    actions.append(progress.step)
    if plateau.action == "grow_batch":
        progress.batch_size *= plateau.factor
    return False


class WeightAverage:
    """An exponential moving average of the weights. With a decay of 0 it holds nothing and changes nothing."""

    def __init__(self, parameters: dict[str, nn.Parameter], decay: float) -> None:
        self._decay = decay
        self._parameters = parameters if decay else {}
        self.state = {name: weight.detach().clone() for name, weight in self._parameters.items()}

    def rate(self, step: int) -> float:
        """At first the average forgets faster, or it would be mostly the untrained weights."""
        return max(1 - self._decay, 9 / (step + 9))

    @torch.no_grad()
    def update(self, rate: Tensor) -> None:
        if means := list(self.state.values()):
            moves = torch._foreach_sub(list(self._parameters.values()), means)
            torch._foreach_mul_(moves, rate)
            torch._foreach_add_(means, moves)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        """This copies, because CUDA graphs and optimizers hold on to the weights' addresses."""
        for name, weight in self._parameters.items():
            mean = self.state[name].clone()
            self.state[name].copy_(weight)
            weight.copy_(mean)
