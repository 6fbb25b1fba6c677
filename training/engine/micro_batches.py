"""Slicing the global batch by rank and into forward passes of one fixed shape."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from txnflow.training.config.operations import RuntimeConfig
from txnflow.training.engine.world import World
from txnflow.training.features.windows import PADDING
from txnflow.training.store.files import write_text

_CEILING = ".micro_batch"
# Gradients of activations and the allocator's slack come on top of what the forward pass keeps.
_HEADROOM = 2


def slices(rows: np.ndarray, micro_batch: int, world: World) -> list[tuple[int, np.ndarray]]:
    """This rank's micro-batches, each with its offset in the global batch. What does not divide is padding."""
    passes = math.ceil(len(rows) / (micro_batch * world.size))
    padded = np.full((passes * micro_batch * world.size, rows.shape[1]), PADDING)
    padded[: len(rows)] = rows
    offsets = (micro_batch * (world.rank * passes + number) for number in range(passes))
    return [(offset, padded[offset : offset + micro_batch]) for offset in offsets]


def choose_micro_batch(
    runtime: RuntimeConfig,
    batch_size: int,
    world: World,
    device: torch.device,
    one_window: Callable[[], object],
) -> int:
    """`one_window` runs a forward pass, to measure what `auto` has to fit."""
    share = math.ceil(batch_size / world.size)
    if runtime.accumulation:
        return math.ceil(share / runtime.accumulation)
    if isinstance(runtime.micro_batch, int):
        return min(runtime.micro_batch, share)
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = runtime.memory_bytes // runtime.workers
    fitting = max(1, memory // (_HEADROOM * _kept_bytes(one_window)))
    return math.ceil(share / math.ceil(share / fitting))


def _kept_bytes(forward: Callable[[], object]) -> int:
    """What a forward pass keeps for the backward one, weights aside."""
    kept = {}

    def count(tensor: torch.Tensor) -> torch.Tensor:
        base = tensor if tensor._base is None else tensor._base
        if not isinstance(base, torch.nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        forward()
    return max(1, sum(kept.values()))


def read_ceiling(folder: Path) -> int | None:
    """The micro-batch that workers fell back to when they last ran out of memory."""
    try:
        return int((folder / _CEILING).read_text())
    except (OSError, ValueError):
        return None


def write_ceiling(folder: Path, micro_batch: int) -> None:
    write_text(folder / _CEILING, str(micro_batch))
