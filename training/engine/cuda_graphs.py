"""Replaying a GPU's work as a CUDA graph, which takes one launch in place of a thousand."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from txnflow.training.model.networks import Batch

Work = Callable[[Batch], None]
"""Reads tensors of fixed shapes, and writes only into tensors that outlive it."""


def without_graph(work: Work, device: torch.device) -> Work:
    """Run the work kernel by kernel, on inputs from the host."""
    return lambda inputs: work({name: tensor.to(device, non_blocking=True) for name, tensor in inputs.items()})


class Graph:
    """The work as a graph, on inputs from the host. Making it runs the work twice, on the example."""

    def __init__(self, work: Work, device: torch.device, example: Batch) -> None:
        self._work = work  # the graph has the addresses of all that it holds
        self._inputs = {name: tensor.to(device, copy=True) for name, tensor in example.items()}
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(stream):
                work(self._inputs)  # libraries set themselves up at the first call, which cannot be captured
                with _refusing_to_synchronize():
                    work(self._inputs)
                with _capturing(self._graph, stream):
                    work(self._inputs)
        finally:
            torch.cuda.synchronize()

    def __call__(self, inputs: Batch) -> None:
        for name, tensor in self._inputs.items():
            tensor.copy_(inputs[name], non_blocking=True)
        self._graph.replay()


@contextmanager
def _refusing_to_synchronize() -> Iterator[None]:
    """Waiting for the GPU would invalidate a capture, from which torch recovers badly. Here it is an ordinary error."""
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> Iterator[None]:
    """Up to 2.13.0, torch for CUDA keeps an invalidated capture's memory for good, unless it is released here."""
    pool = torch.cuda.graph_pool_handle()
    try:
        # Other threads may go on pinning memory, and watching over NCCL.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            yield
    except Exception:
        if torch.version.cuda and torch.__version__ < "2.13.1" and not _was_captured(graph):
            with suppress(RuntimeError):  # some of those versions have ended it already
                torch._C._cuda_endAllocateToPool(stream.device_index, pool)
            with suppress(RuntimeError):  # a capture that never began has no pool
                torch._C._cuda_releasePool(stream.device_index, pool)
        raise


def _was_captured(graph: torch.cuda.CUDAGraph) -> bool:
    """A capture may end well though its work raised an error. The graph then releases its pool itself."""
    with suppress(RuntimeError):
        graph.pool()
        return True
    return False
