"""Replaying a GPU's work as a CUDA graph, which takes one launch in place of a thousand."""

from collections.abc import Callable

import torch

from txnflow.training.model.networks import Batch

Work = Callable[[Batch], None]
"""Reads tensors of fixed shapes, and writes only into tensors that outlive it."""


def without_graph(work: Work, device: torch.device) -> Work:
    """Run the work kernel by kernel, on inputs from the host."""
    return lambda inputs: work({name: tensor.to(device, non_blocking=True) for name, tensor in inputs.items()})


class Graph:
    """The work as a graph, on inputs from the host. Making it runs the work once, on the example."""

    def __init__(self, work: Work, device: torch.device, example: Batch) -> None:
        self._work = work  # the graph has the addresses of all that it holds
        self._inputs = {name: tensor.to(device, copy=True) for name, tensor in example.items()}
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(stream):
                work(self._inputs)  # libraries set themselves up at the first call, which cannot be captured
                # Other threads may go on pinning memory, and watching over NCCL.
                with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                    work(self._inputs)
        finally:
            torch.cuda.synchronize()

    def __call__(self, inputs: Batch) -> None:
        for name, tensor in self._inputs.items():
            tensor.copy_(inputs[name], non_blocking=True)
        self._graph.replay()
