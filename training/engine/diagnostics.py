"""Per-module diagnostics: norms, and whatever a module or a parameter publishes.

To publish, give a module or a parameter a `diagnostics()` that returns a dict of numbers.
"""

from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

import torch
from torch import Tensor, nn


@torch.no_grad()
def diagnostics(network: nn.Module, forward: Callable[[], object]) -> dict[str, float]:
    """`<statistic>/<module>` and `<statistic>/mean`. Gradients are those that the last update used."""
    found: dict[str, dict[str, float]] = defaultdict(dict)
    modules = {name: module for name, module in network.named_modules() if list(module.parameters(recurse=False))}
    for name, module in modules.items():
        weights = list(module.parameters(recurse=False))
        found["weight_norm"][name] = float(nn.utils.get_total_norm(weights))
        if gradients := [weight.grad for weight in weights if weight.grad is not None]:
            found["gradient_norm"][name] = float(nn.utils.get_total_norm(gradients))
    for name, part in (*network.named_modules(), *network.named_parameters()):
        for statistic, value in getattr(part, "diagnostics", dict)().items():
            found[statistic][name or "network"] = float(value)

    def measuring(name: str) -> Callable[..., None]:
        def measure(module: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
            output = torch.cat(output, dim=-1) if isinstance(output, tuple) else output
            found["activation_rms"][name] = float(output.float().square().mean().sqrt())

        return measure

    hooks = [module.register_forward_hook(measuring(name)) for name, module in modules.items()]
    try:
        forward()
    finally:
        for hook in hooks:
            hook.remove()
    return {
        f"{statistic}/{name}": value
        for statistic, values in found.items()
        for name, value in {**values, "mean": fmean(values.values())}.items()
    }
