"""Choosing the device, and making torch repeatable on it."""

import ctypes
import os
import platform

import torch

from txnflow.training.config.operations import RuntimeConfig
from txnflow.training.errors import ConfigError


def setup_torch(runtime: RuntimeConfig) -> torch.device:
    """Set the threads and determinism, and return this process's device."""
    workers = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    if runtime.threads or workers > 1:
        torch.set_num_threads(max(1, (runtime.threads or _cores()) // workers))
    # cuBLAS is repeatable only with a fixed workspace, which it reads when it starts.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(runtime.deterministic != "off", warn_only=runtime.deterministic == "warn")
    # Nothing here reads memory that it has not written, and filling each new tensor costs a pass over it.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    if runtime.device == "cpu" or (runtime.device == "auto" and not torch.cuda.is_available()):
        _keep_freed_memory()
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


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    )


def _keep_freed_memory() -> None:
    """Else glibc hands each step's activations back to the kernel, and the next step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 256 << 20)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
