"""Whether to compile the forward and backward passes, and doing it."""

from collections.abc import Callable

import torch
from torch import Tensor

from txnflow.training.model.networks import Batch

Losses = Callable[[Batch], Tensor]

# Rough figures, per device type: an eager step's rate of operations, its least seconds per block, the share of it
# that compiling saves, and the seconds that compiling takes.
_ESTIMATES = {"cpu": (5e10, 0.0, 0.25, 25.0), "cuda": (1e14, 0.004, 0.6, 30.0)}


def repays_compiling(device: torch.device, parameters: int, blocks: int, events: int, steps: int) -> bool:
    """From the size of the whole stage and never the clock, so that a resumed stage decides as before."""
    rate, seconds_per_block, saving, cost = _ESTIMATES[device.type]
    return steps * max(6 * parameters * events / rate, blocks * seconds_per_block) * saving > cost


def compile_losses(losses: Losses, device: torch.device) -> Losses:
    """Only the function is compiled, so weights keep their names and validation stays eager.

    On a GPU both passes are replayed as CUDA graphs.
    """
    torch.compiler.reset()  # another stage in this process may have used up the allowance of recompilations
    if device.type == "cpu":
        return torch.compile(losses, dynamic=False)
    graphed = torch.compile(losses, dynamic=False, mode="reduce-overhead")

    def replay(batch: Batch) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return graphed(batch).clone()  # the next replay writes over the graph's own output

    return replay
