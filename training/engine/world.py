"""The processes that train together. With one process, every method here does nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from txnflow.training.store.launch import RENDEZVOUS

T = TypeVar("T")
_SILENCE = timedelta(minutes=30)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "World":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes."""
        return self.rank == 0

    def share(self, value: T) -> T:
        """The leader's value."""
        box: list[Any] = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]

    def highest(self, *numbers: int) -> list[int]:
        """Each number's maximum over the ranks. It goes over gloo, so it does not wait for a GPU."""
        if self.size == 1:
            return list(numbers)
        agreed = torch.tensor(numbers)
        dist.all_reduce(agreed, dist.ReduceOp.MAX)
        return agreed.tolist()

    def add_up(self, values: torch.Tensor | np.ndarray) -> None:
        """Replace the values by their sum over the ranks."""
        if self.size > 1:
            dist.all_reduce(torch.as_tensor(values))


@contextmanager
def joined(device: torch.device) -> Iterator[World]:
    """Join the group that torchrun, or another launcher, describes in RANK and WORLD_SIZE."""
    file, rank, size = os.environ.get(RENDEZVOUS), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        store=dist.FileStore(file, size) if file else None,
        rank=rank,
        world_size=size,
        timeout=_SILENCE,
    )
    yield World.current()
    dist.destroy_process_group()  # not after a failure, when it could wait for a dead rank
