"""Loading a network and choosing its device inside someone else's program, which must not be disturbed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from txnflow.config.root import RuntimeConfig
from txnflow.store.executors import Executor

if TYPE_CHECKING:
    from txnflow.training.model.networks import Network


def load_for_scoring(folder: Path) -> "Network":
    import torch

    from txnflow.training.engine.devices import set_threads
    from txnflow.training.model.loading import load_network

    set_threads(None)
    with torch.random.fork_rng(devices=[]):  # building it draws weights, which must not disturb the caller
        return load_network(folder)


@contextmanager
def network_tasks(
    tasks: Executor, runtime: RuntimeConfig, network: "Network | None"
) -> Iterator[tuple[Executor, RuntimeConfig]]:
    """Yield the executor that scores chunks of examples, and the settings for its tasks.

    Each task has one thread, since the last bits of a network's output depend on their number. A GPU gets one worker.
    """
    single_threaded = runtime.model_copy(update={"threads": 1, "device": "cpu"})
    tasks = tasks.for_small_tasks(runtime)
    if network is None:
        yield tasks, single_threaded
        return
    import torch

    from txnflow.training.engine.devices import scoring_device

    if scoring_device(runtime).type == "cuda":
        yield Executor(1, tasks.memory_bytes), runtime
        return
    threads = torch.get_num_threads()
    try:
        yield tasks, single_threaded
    finally:
        torch.set_num_threads(threads)
