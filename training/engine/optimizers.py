"""Which parameters are trained, by which optimizer, and how their state is stored."""

import re
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from txnflow.training.config.training import TrainingConfig
from txnflow.training.engine.muon import Muon
from txnflow.training.errors import ConfigError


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
        groups: dict[tuple[str, float, float], list[Tensor]] = defaultdict(list)
        for name, parameter in self.parameters.items():
            is_muon = config.optimizer == "muon" and name.startswith("backbone.") and name.endswith("_proj.weight")
            kind, peak = ("muon", config.muon_lr) if is_muon else ("adamw", config.lr)
            peak *= backbone_lr_ratio if name.startswith(("embedding.", "backbone.")) else 1
            groups[kind, peak, config.weight_decay if parameter.ndim >= 2 else 0.0].append(parameter)

        by_kind = defaultdict(list)
        for (kind, peak, decay), members in groups.items():
            by_kind[kind].append({"params": members, "lr": peak, "peak_lr": peak, "weight_decay": decay})
        self.parts: dict[str, torch.optim.Optimizer] = {
            kind: Muon(own, {}) if kind == "muon" else torch.optim.AdamW(own, betas=config.betas, fused=True)
            for kind, own in by_kind.items()
        }

    def gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm([value.grad for value in self.parameters.values() if value.grad is not None])

    def step(self, rate_factor: float, divisor: Tensor, skip: Tensor) -> None:
        """Update with the gradients over `divisor`, unless `skip`. Both stay on the device."""
        for optimizer in self.parts.values():
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * rate_factor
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
