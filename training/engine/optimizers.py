"""How weights move: the optimizers, their rate at each step, and the moving average that is handed on."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from txnflow.training.config.stages import PlateauConfig, TrainingConfig
from txnflow.training.errors import ConfigError
from txnflow.training.store.progress import Best, Progress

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
    """Momentum, orthogonalised. Like torch's fused optimizers, it honours `grad_scale` and `found_inf`.

    `torch.optim.Muon` always orthogonalises in bf16, which is very slow on most CPUs, and cannot skip an update
    without the host knowing.
    """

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


class Optimizers:
    """AdamW, and Muon for the backbone's hidden matrices if it is chosen."""

    def __init__(self, network: nn.Module, config: TrainingConfig, backbone_lr_ratio: float) -> None:
        self.parameters = {name: value for name, value in network.named_parameters() if value.requires_grad}
        groups: dict[tuple[str, float, float, bool], list[Tensor]] = defaultdict(list)
        for name, parameter in self.parameters.items():
            is_muon = config.optimizer == "muon" and name.startswith("backbone.") and name.endswith("_proj.weight")
            kind, peak = ("muon", config.muon_lr) if is_muon else ("adamw", config.lr)
            peak *= backbone_lr_ratio if (shared := name.startswith(("embedding.", "backbone."))) else 1
            groups[kind, peak, config.weight_decay if parameter.ndim >= 2 else 0.0, shared].append(parameter)

        by_kind = defaultdict(list)
        for (kind, peak, decay, shared), members in groups.items():
            by_kind[kind].append(
                {"params": members, "lr": peak, "peak_lr": peak, "weight_decay": decay, "shared": shared}
            )
        self.parts: dict[str, torch.optim.Optimizer] = {
            kind: Muon(own, {}) if kind == "muon" else torch.optim.AdamW(own, betas=config.betas, fused=True)
            for kind, own in by_kind.items()
        }

    def gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm([value.grad for value in self.parameters.values() if value.grad is not None])

    def step(self, rate_factor: float, divisor: Tensor, skip: Tensor, hold_backbone: bool) -> None:
        """Update with the gradients over `divisor`, unless `skip`. Both stay on the device."""
        for optimizer in self.parts.values():
            for group in optimizer.param_groups:
                group["lr"] = 0.0 if hold_backbone and group["shared"] else group["peak_lr"] * rate_factor
            optimizer.grad_scale, optimizer.found_inf = divisor, skip.float()  # type: ignore[attr-defined]
            optimizer.step()

    def zero_grad(self, keep_buffers: bool = False) -> None:
        """Under CUDA graphs a gradient needs a buffer of its own, which the next replay does not write over."""
        for parameter in self.parameters.values():
            if not keep_buffers:
                parameter.grad = None
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if keep_buffers:
            torch._foreach_zero_([weight.grad for weight in self.parameters.values() if weight.grad is not None])

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{kind}/{name}/{key}": value
            for kind, optimizer in self.parts.items()
            for name, parameter in self.parameters.items()
            for key, value in optimizer.state.get(parameter, {}).items()
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        for path, value in tensors.items():
            kind, name, key = path.split("/")
            parameter = self.parameters[name]
            self.parts[kind].state[parameter][key] = value.to(parameter.device, copy=True)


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
        progress.best = Best(value=value, step=progress.step, epoch=progress.epoch)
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
