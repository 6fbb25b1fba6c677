"""A second process for `txnflow score`, which imports torch while the first reads and encodes the table.

For a day's events that import takes longer than any of the work. A thread would not help: imports hold the GIL.
"""

import multiprocessing
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from txnflow.config.root import RuntimeConfig
from txnflow.store.executors import cores, executor

if TYPE_CHECKING:
    import numpy as np

_pipe: ContextVar[Connection | None] = ContextVar("network_process", default=None)


@contextmanager
def network_process() -> Iterator[None]:
    """Enter it before importing anything slow. It starts nothing where forking is unsafe or would gain nothing."""
    may_have_threads = threading.active_count() > 1 or "numpy" in sys.modules  # LightGBM's and torch's are not Python's
    if sys.platform != "linux" or may_have_threads or cores() == 1:
        yield
        return
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_answer_once, args=(theirs, ours))
    with theirs:
        process.start()
    token = _pipe.set(ours)
    try:
        yield
    finally:
        _pipe.reset(token)
        process.kill()
        process.join()


def network_outputs(
    task: Path, examples: Path, chunks: "list[np.ndarray]", runtime: RuntimeConfig
) -> "list[np.ndarray] | None":
    """The outputs for each chunk of example numbers, given the folders of the task and of its encoded examples.

    None if there is no such process, or if it fails. The caller then runs the network itself, and meets any error.
    """
    if pipe := _pipe.get():
        with suppress(EOFError, OSError):
            pipe.send((task, examples, chunks, runtime))
            return pipe.recv()
    return None


def _answer_once(pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()  # so that this process ends if its parent is killed
    sys.modules["pandas"] = None  # type: ignore[assignment]  # Arrow imports it if it can, even to read numbers
    with suppress(BaseException):
        import txnflow.training.engine.inference  # noqa: F401
        from txnflow.inference.bundle.networks import load_for_scoring, network_tasks
        from txnflow.prediction.task import PredictionTask
        from txnflow.training.engine.devices import scoring_device

        task, examples, chunks, runtime = pipe.recv()
        network = load_for_scoring(task)
        anchor = PredictionTask.of(task).anchor
        with executor(runtime) as pool, network_tasks(pool, runtime, network) as (workers, task_runtime):

            def outputs_of(chosen: "np.ndarray") -> "np.ndarray":
                return anchor.open(examples).network_outputs(network, chosen, scoring_device(task_runtime))

            pipe.send(list(workers.map(outputs_of, chunks)))
