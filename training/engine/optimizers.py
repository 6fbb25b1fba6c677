"""How weights move: the optimizers, their rate at each step, and the moving average that is handed on."""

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
_ADAMW = ["exp_avg", "exp_avg_sq", "step"]
_ALIGNMENT = 16
"""Fused kernels read whole vectors only from tensors that start at one."""


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring every singular value of each close to 1."""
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
    moved = momentum.lerp(gradient, 1 - _MOMENTUM)
    direction = orthogonalise(gradient.lerp(moved, _MOMENTUM)) * max(1, weight.shape[1] / weight.shape[2]) ** 0.5
    updated = weight - rate * direction.add_(weight, alpha=decay)
    torch._foreach_copy_(momenta, torch.where(skip, momentum, moved).unbind())
    torch._foreach_copy_(weights, torch.where(skip, weight, updated).unbind())


def matching(names: Iterable[str], patterns: list[str], setting: str) -> set[str]:
    """The names that any pattern finds. A pattern that finds none is a mistake."""
    names, found = list(names), set()
    for pattern in patterns:
        matches = {name for name in names if re.search(pattern, name)}
        if not matches:
            examples = ", ".join(names[:: max(1, len(names) // 4)])
            raise ConfigError(f'{setting}: "{pattern}" matches nothing. The names are like these: {examples}.')
        found |= matches
    return found


def freeze(network: nn.Module, patterns: list[str], stage: str) -> None:
    parameters = dict(network.named_parameters())
    frozen = matching(parameters, patterns, f"{stage}.freeze")
    if frozen == set(parameters):
        raise ConfigError(f"{stage}.freeze leaves nothing to train. Narrow its patterns.")
    for name in frozen:
        parameters[name].requires_grad_(False)


class _Group(NamedTuple):
    peak: float
    decay: float
    is_shared: bool
    muon_shape: torch.Size | None


class Optimizers:
    """AdamW, and Muon for the backbone's hidden matrices if it is chosen.

    The gradients and the losses are views of one buffer, `sums`, which one call clears or adds up over the ranks.
    It uses torch's functions and not its classes, which take seconds to import the compiler.
    """

    def __init__(self, network: nn.Module, config: TrainingConfig, backbone_lr_ratio: float, losses: int) -> None:
        self.parameters = {name: value for name, value in network.named_parameters() if value.requires_grad}
        self._weights, device = list(self.parameters.values()), next(network.parameters()).device
        room = [-(-weight.numel() // _ALIGNMENT) * _ALIGNMENT for weight in self._weights]
        self.sums = torch.zeros(sum(room) + losses, device=device)
        self._flat, self.losses = self.sums.split([sum(room), losses])
        self._gradients = [
            part[: weight.numel()].view_as(weight)
            for part, weight in zip(self._flat.split(room), self._weights, strict=True)
        ]
        for weight, gradient in zip(self._weights, self._gradients, strict=True):
            weight.grad = gradient

        self._betas, self._state = config.betas, dict[str, Tensor]()
        self._groups: dict[_Group, list[str]] = defaultdict(list)
        for name, weight in self.parameters.items():
            is_muon = config.optimizer == "muon" and name.startswith("backbone.") and name.endswith("_proj.weight")
            is_shared = name.startswith(("embedding.", "backbone."))
            peak = (config.muon_lr if is_muon else config.lr) * (backbone_lr_ratio if is_shared else 1)
            decay = config.weight_decay if weight.ndim >= 2 else 0.0
            self._groups[_Group(peak, decay, is_shared, weight.shape if is_muon else None)].append(name)
            kind, keys = ("muon", ["momentum"]) if is_muon else ("adamw", _ADAMW)
            for key in keys:
                self._state[f"{kind}/{name}/{key}"] = weight.new_zeros(() if key == "step" else weight.shape)

    def add(self, losses: Tensor, factors: Tensor) -> None:
        """Add the losses, and the gradients of their sum by the factors."""
        found = torch.autograd.grad(losses, self._weights, factors, materialize_grads=True)
        torch._foreach_add_([*self._gradients, self.losses], [*found, losses.detach()])

    def gradient_norm(self) -> Tensor:
        return torch.linalg.vector_norm(self._flat)

    def rates(self, factor: float, hold_backbone: bool) -> list[float]:
        return [0.0 if hold_backbone and group.is_shared else group.peak * factor for group in self._groups]

    @torch.no_grad()
    def step(self, rates: Tensor, divisor: Tensor, skip: Tensor) -> None:
        """Update with the gradients over `divisor`, unless `skip`. All stay on the device."""
        self._flat.div_(divisor)
        for (group, names), rate in zip(self._groups.items(), rates, strict=True):
            weights: list[Any] = [self.parameters[name] for name in names]
            gradients = [weight.grad for weight in weights]
            if group.muon_shape:
                muon(
                    weights,
                    [self._state[f"muon/{name}/momentum"] for name in names],
                    gradients,
                    rate,
                    group.decay,
                    skip,
                )
                continue
            means, squares, steps = ([self._state[f"adamw/{name}/{key}"] for name in names] for key in _ADAMW)
            settings: dict[str, Any] = {"beta1": self._betas[0], "beta2": self._betas[1], "eps": 1e-8, "amsgrad": False}
            settings |= {"fused": True, "found_inf": skip.float(), "maximize": False}
            adamw(weights, gradients, means, squares, [], steps, lr=rate, weight_decay=group.decay, **settings)

    def state_dict(self) -> dict[str, Tensor]:
        return self._state

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        for path, value in tensors.items():
            self._state[path].copy_(value)


def total_steps(config: TrainingConfig, progress: Progress, windows_per_epoch: int, suitable: int) -> int:
    """With a length in epochs, a batch that grows leaves fewer steps to go."""
    if config.epochs is None:
        return suitable if config.steps == "auto" else config.steps or 0
    windows_left = max(0, round(config.epochs * windows_per_epoch) - progress.windows)
    # A stage ends on an update, never on a batch that overflowed.
    owed = progress.step == 0 or progress.loss_scale.overflows_in_a_row > 0
    return progress.step + max(owed, math.ceil(windows_left / progress.batch_size))


def rate_factor(config: TrainingConfig, step: int, total: int) -> float:
    """The share of the peak rate for update number `step`, counted from 1."""
    warmup = config.warmup_steps if config.warmup_steps is not None else round((config.warmup_ratio or 0) * total)
    if step <= warmup:
        return step / warmup
    # The decay starts from the last step at the peak.
    peak = max(warmup, 1)
    if config.schedule == "constant":
        peak = max(peak, total - round(config.warmdown_ratio * total))
    done = min(1, max(0, step - peak) / max(1, total - peak))
    left = (1 + math.cos(math.pi * done)) / 2 if config.schedule == "cosine" else 1 - done
    return config.min_lr_ratio + (1 - config.min_lr_ratio) * left


def judge(plateau: PlateauConfig, progress: Progress, value: float, higher_is_better: bool) -> bool:
    """Note a validation's result, and act on a plateau. Returns whether it is the best so far."""
    gain = math.inf if progress.best is None else (value - progress.best.value) * (1 if higher_is_better else -1)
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
    """With a decay of 0 it holds nothing and changes nothing."""

    def __init__(self, parameters: dict[str, nn.Parameter], decay: float) -> None:
        self._decay, self._parameters = decay, parameters if decay else {}
        self._means = {name: weight.detach().clone() for name, weight in self._parameters.items()}

    def share(self, step: int) -> float:
        """At first it forgets faster, or it would be mostly the untrained weights."""
        return max(1 - self._decay, 9 / (step + 9))

    @torch.no_grad()
    def update(self, share: Tensor) -> None:
        if means := list(self._means.values()):
            moves = torch._foreach_sub(list(self._parameters.values()), means)
            torch._foreach_mul_(moves, share)
            torch._foreach_add_(means, moves)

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
            mean = self._means[name].clone()
            self._means[name].copy_(weight)
            weight.copy_(mean)
