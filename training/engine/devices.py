"""Where training runs: the device, making torch repeatable on it, and the processes that train together."""

import ctypes
import gc
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.utils.deterministic

from txnflow.config.root import RuntimeConfig
from txnflow.errors import ConfigError
from txnflow.store.executors import cores, uses_ray_cluster
from txnflow.store.job import RENDEZVOUS_VARIABLE
from txnflow.training.engine.cpu_contention import yield_cores_when_contended

T = TypeVar("T")
_PEER_TIMEOUT = timedelta(minutes=30)
_OUT_OF_MEMORY = re.compile(r"out of memory|DefaultCPUAllocator|bad_alloc|_STATUS_\w*ALLOC(ATION)?_FAILED")


def setup_torch(runtime: RuntimeConfig) -> torch.device:
    """Set the threads and determinism, and return this process's device."""
    workers = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    alone = runtime.threads or min(torch.get_num_threads(), cores())  # torch ignores a container's quota
    set_threads(max(1, (runtime.threads or cores()) // workers) if workers > 1 else alone)
    # cuBLAS is repeatable only with a fixed workspace, which it reads when it starts.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # `torch.use_deterministic_algorithms` also tells the compiler, which takes seconds to import.
    torch._C._set_deterministic_algorithms(runtime.deterministic != "off", warn_only=runtime.deterministic == "warn")
    # Nothing here reads memory that it has not written, and filling each new tensor costs a pass over it.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    _keep_freed_memory()

    if runtime.device == "cpu" or not (_needs_a_gpu(runtime) or torch.cuda.is_available()):
        if torch.get_num_threads() > 1:
            yield_cores_when_contended()
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK") or 0)
    if torch.cuda.device_count() == 1 and "SLURM_LOCALID" in os.environ and "LOCAL_WORLD_SIZE" not in os.environ:
        index = 0  # Slurm has shown this task its own GPU and no other
    if index >= torch.cuda.device_count():
        raise ConfigError(
            f"Training needs {max(workers, index + 1)} GPU(s), and torch finds {torch.cuda.device_count()}. "
            "Lower runtime.workers, or set runtime.device: cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _needs_a_gpu(runtime: RuntimeConfig) -> bool:
    """On a Ray cluster, `cuda` is for the workers. The machine that runs the command, and evaluates, may have none."""
    return runtime.device == "cuda" and ("RANK" in os.environ or not uses_ray_cluster(runtime))


def set_threads(count: int | None) -> None:
    """None leaves torch's choice. Beside LightGBM on macOS only one is safe: see `evaluation/gbdt.py`."""
    if sys.platform == "darwin" and "lightgbm" in sys.modules:
        count = 1
    if count:
        torch.set_num_threads(count)


def scoring_device(runtime: RuntimeConfig) -> torch.device:
    """Unlike `setup_torch`, this changes only what the calling program has asked to change."""
    set_threads(runtime.threads)
    if _needs_a_gpu(runtime) and not torch.cuda.is_available():
        raise ConfigError("runtime.device is cuda, and torch finds no GPU. Leave the setting out.")
    return torch.device("cuda" if runtime.device != "cpu" and torch.cuda.is_available() else "cpu")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"


def is_out_of_memory(error: BaseException | None) -> bool:
    """This also recognises other libraries' allocation failures, and those behind a compiler's or a capture's error."""
    if error is None:
        return False
    has_message = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None
    cause = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or has_message or is_out_of_memory(cause)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _keep_freed_memory() -> None:
    """Otherwise glibc hands each step's batch and activations back to the kernel, and the next faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
        libc.mallopt(-1, 256 << 20)  # M_TRIM_THRESHOLD


@dataclass(frozen=True)
class World:
    """The processes that train together, and this one's rank among them."""

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "World":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    @property
    def is_leader(self) -> bool:
        """Whether this is the one process that writes."""
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """The leader's value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, device=torch.device("cpu"))
        return values[0]

    def all_max(self, *numbers: int) -> list[int]:
        """Each number's maximum over the ranks. It goes over gloo, so it does not wait for a GPU."""
        if self.size == 1:
            return list(numbers)
        maxima = torch.tensor(numbers)
        dist.all_reduce(maxima, dist.ReduceOp.MAX)
        return maxima.tolist()

    def all_sum(self, values: torch.Tensor | np.ndarray) -> None:
        """Replace the values by their sum over the ranks."""
        if self.size > 1:
            dist.all_reduce(torch.as_tensor(values))

    def barrier(self) -> None:
        self.all_max(0)


@contextmanager
def process_group(device: torch.device) -> Iterator[World]:
    """Join the group that torchrun, or another launcher, describes in RANK and WORLD_SIZE."""
    file = os.environ.get(RENDEZVOUS_VARIABLE)
    size = int(os.environ["WORLD_SIZE"])
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        store=dist.FileStore(file, size) if file else None,
        rank=int(os.environ["RANK"]),
        world_size=size,
        timeout=_PEER_TIMEOUT,
    )
    yield World.current()
    dist.destroy_process_group()  # not after a failure, when it could wait for a dead rank
