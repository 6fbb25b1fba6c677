"""Running a run's stages in the order of its graph, side by side where they do not depend on each other."""

import shutil
import signal
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path

from txnflow.config.root import RuntimeConfig
from txnflow.errors import DamagedInputError
from txnflow.pipeline.child import StopSignal
from txnflow.pipeline.fork_server import sharing_imports
from txnflow.store.executors import cores
from txnflow.store.graph import BASELINE, Node, graph
from txnflow.store.runs import Run

NodeRunner = Callable[[Node, StopSignal], object]
"""It takes the run through one stage. The signal asks it to stop because another stage has failed."""
_CONTAINER_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def run_graph(run: Run, run_node: NodeRunner) -> None:
    """After a failure, the other stages save and stop, and then the first error is raised."""
    try:
        _run_nodes(run, run_node)
    except DamagedInputError:  # the stage that made the input is no longer complete, so this pass builds it again
        _run_nodes(run, run_node)


def _run_nodes(run: Run, run_node: NodeRunner) -> None:
    runtime = run.config.runtime
    slots = stages_at_once(runtime)
    has_baseline_slot = _has_baseline_slot(runtime)
    waiting = graph(run.config)
    running: dict[Future[object], Node] = {}
    is_ending = threading.Event()

    def stop_signal() -> int | None:
        return signal.SIGTERM if is_ending.is_set() else None

    def can_start(node: Node) -> bool:
        unfinished = {other.name for other in (*waiting, *running.values())} - {node.name}
        if unfinished if node.name == "report" else unfinished & set(node.after.values()):
            return False
        local = [other for other in running.values() if not runtime.work_pool_of(other.name)]
        if has_baseline_slot:
            local = [other for other in local if (other.stage.name == BASELINE) == (node.stage.name == BASELINE)]
        return len(local) < slots or bool(runtime.work_pool_of(node.name))

    with sharing_imports(), ThreadPoolExecutor(len(waiting), "stage") as pool:
        try:
            while waiting or running:
                for node in filter(can_start, list(waiting)):
                    waiting.remove(node)
                    running[pool.submit(copy_context().run, run_node, node, stop_signal)] = node
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    del running[future]
                    future.result()
        finally:
            is_ending.set()


def stages_at_once(runtime: RuntimeConfig) -> int:
    """A stage has the same threads however many run beside it, since the last bits of weights depend on them."""
    if runtime.parallel != "auto":
        return runtime.parallel
    if _has_gpu(runtime) or runtime.workers > 1 or runtime.engine == "ray":  # one stage fills the GPUs or the cluster
        return 1
    # A stage that has every core leaves them idle while it starts and in its serial parts, which a second one fills.
    by_cores = cores() // runtime.threads if runtime.threads else min(2, cores())
    return max(1, min(by_cores, _free_memory() // runtime.memory_bytes))


def _has_baseline_slot(runtime: RuntimeConfig) -> bool:
    """Whether a baseline may run beside the one stage that has the GPUs, on the cores that it leaves idle."""
    is_one_gpu_stage = runtime.parallel == "auto" and runtime.engine == "local" and _has_gpu(runtime)
    return is_one_gpu_stage and _free_memory() >= 2 * runtime.memory_bytes


def _has_gpu(runtime: RuntimeConfig) -> bool:
    return runtime.device != "cpu" and shutil.which("nvidia-smi") is not None


def _free_memory() -> int:
    import psutil

    amounts = [psutil.virtual_memory().available]
    for limit in _CONTAINER_MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # "max" means that there is none
            amounts.append(int(Path(limit).read_text()))
    return min(amounts)
