"""A parallel map, on local threads or on Ray. Retries, scheduling and transport are left to Ray."""

import logging
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from txnflow.config.root import RuntimeConfig
from txnflow.errors import ConfigError, TransientError, TxnflowError

T = TypeVar("T")
R = TypeVar("R")
_BYTES_PER_TASK = 1_000_000_000
_CGROUP = Path("/sys/fs/cgroup")


def cores() -> int:
    """Those that this process may run on, or a container's quota if that is less."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroups 2 and 1
        with suppress(OSError, ValueError):  # without a quota the first is "max" or -1
            quota, period = map(int, " ".join((_CGROUP / file).read_text() for file in files).split())
            if quota > 0:
                return min(count, math.ceil(quota / period))
    return count


def uses_ray_cluster(runtime: RuntimeConfig) -> bool:
    """Whether Ray Train places the training workers."""
    return runtime.engine == "ray" and runtime.workers > 1 and bool(os.environ.get("RAY_ADDRESS"))


@dataclass(frozen=True)
class Executor:
    width: int
    """How many tasks can run at once."""
    memory_bytes: int
    """The memory that each task may use."""
    ray: ModuleType | None = None

    def for_small_tasks(self, runtime: RuntimeConfig) -> "Executor":
        """An executor with a thread for every core, since memory is no reason to have fewer."""
        return self if self.ray else replace(self, width=runtime.threads or cores())

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yield results in order, never far ahead of the caller. A task may run twice, so it must be idempotent."""
        if self.ray:
            yield from self._on_ray(self.ray, function, items)
        elif self.width == 1:
            yield from map(function, items)
        else:  # DuckDB, numpy, torch and LightGBM all release the GIL while they work
            pool = ThreadPoolExecutor(self.width, "task")
            try:
                yield from self._map_ahead(lambda item: pool.submit(function, item), Future.result, items)
            finally:
                pool.shutdown(cancel_futures=True)

    def _on_ray(self, ray: ModuleType, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        task = ray.remote(num_cpus=1, memory=self.memory_bytes)(_call)
        function_reference = ray.put(function)
        try:
            yield from self._map_ahead(lambda item: task.remote(function_reference, item), ray.get, items)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, FileNotFoundError):
                raise ConfigError(
                    f"A node of the Ray cluster cannot see {error.cause.filename}. Every node needs the home, a local "
                    "table's files, and for score and embed TMPDIR, under the same paths."
                ) from None
            raise error.cause if isinstance(error.cause, TxnflowError | OSError) else error from None
        except ray.exceptions.RayError as error:
            raise TransientError(f"Ray gave up on a task: {str(error).strip().splitlines()[0]}") from None

    def _map_ahead(self, start: Callable[[T], Any], finish: Callable[[Any], R], items: Iterable[T]) -> Iterator[R]:
        started = map(start, items)
        running = deque(islice(started, 8 * self.width))
        while running:
            yield finish(running.popleft())
            running.extend(islice(started, 1))


SEQUENTIAL = Executor(1, _BYTES_PER_TASK)


def _call(function: Callable[[T], R], item: T) -> R:
    return function(item)


@contextmanager
def executor(runtime: RuntimeConfig) -> Iterator[Executor]:
    if runtime.engine == "local":
        width = max(1, min(runtime.threads or cores(), runtime.memory_bytes // _BYTES_PER_TASK))
        yield Executor(width, runtime.memory_bytes // (width + 1) if width > 1 else runtime.memory_bytes)
        return
    with ray_connection(runtime) as ray:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        memory = min(runtime.memory_bytes, min(map(_memory_per_task, nodes), default=_BYTES_PER_TASK))
        yield Executor(max(1, int(ray.cluster_resources().get("CPU", 1))), memory, ray)


def _memory_per_task(node: dict[str, float]) -> int:
    """A core's share of the node's memory. Where that is too little, a task reserves more, and fewer run at once."""
    return int(min(node["memory"], max(node["memory"] / node["CPU"], _BYTES_PER_TASK)))


@contextmanager
def ray_connection(runtime: RuntimeConfig) -> Iterator[ModuleType]:
    """Use the caller's cluster if there is one, else that of RAY_ADDRESS, else one that is started here."""
    address = os.environ.get("RAY_ADDRESS")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if not address:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps it on loopback
    try:
        import ray
    except ImportError:
        raise ConfigError("runtime.engine is ray, which is not installed: pip install 'txnflow[ray]'") from None
    if ray.is_initialized():
        yield ray
        return
    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    if not address:
        options |= {"num_cpus": runtime.threads or cores(), "object_store_memory": 500_000_000}
        options["_memory"] = runtime.memory_bytes  # which its tasks share, as threads would
        options |= {"_node_ip_address": "127.0.0.1", "include_dashboard": False}
    try:
        ray.init(address or "local", **options)
    except ConnectionError as error:
        raise TransientError(f"Cannot reach Ray at {address}: {error} Check RAY_ADDRESS, or unset it.") from None
    try:
        yield ray
    finally:
        ray.shutdown()
