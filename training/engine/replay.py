"""Recording the operations of a forward pass on a CPU, and replaying them, much as a CUDA graph does on a GPU.

On small inputs a pass spends its time in Python, in views and in allocations. A replay has none of these: every tensor
keeps its memory, so a view stays valid, and whatever depends on the weights alone keeps its value.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

Arrays = dict[str, np.ndarray]
Step = Callable[[], object]

_NAMES_WITH_OUT = """_log_softmax add addcmul addmm bmm cat div gather index_select log log1p mean mm mul
    nan_to_num rsqrt stack sub sum where"""
_WITH_OUT = {name: getattr(torch, name) for name in _NAMES_WITH_OUT.split()}
"""The common operations, as functions that write into `out`. Any other is replayed too, at the cost of a copy."""
_WITH_OUT |= {"linalg_vector_norm": torch.linalg.vector_norm, "silu": torch._C._nn.silu}
_IN_NUMPY: dict[str, np.ufunc] = {
    "add": np.add,
    "div": np.divide,
    "eq": np.equal,
    "isnan": np.isnan,
    "le": np.less_equal,
    "minimum": np.minimum,
    "mul": np.multiply,
    "sub": np.subtract,
}
"""On up to `_MOST_FOR_NUMPY` numbers, these take less time than torch's."""
_MOST_FOR_NUMPY = 2_000


class Replay:
    """`function` takes a dict of tensors for each dict of arrays. Their values must not decide what it does.

    A function that reads them, or makes a shape of them, is refused. The weights must stay as they are, and only one
    thread may call a replay at a time.
    """

    def __init__(self, function: Callable[..., Tensor], *examples: Arrays) -> None:
        self._inputs = [{name: array.copy() for name, array in arrays.items()} for arrays in examples]
        batches = [{name: torch.from_numpy(array) for name, array in arrays.items()} for arrays in self._inputs]
        recorder = _Recorder(batches)
        with torch.inference_mode(), torch.autocast("cpu", enabled=False), _RefusingReads(), recorder:
            output = function(*batches)
        self._output = output.numpy()
        self._steps = recorder.steps

    @torch.inference_mode()
    def __call__(self, *inputs: Arrays) -> np.ndarray:
        """The arrays have the shapes of the examples."""
        for buffers, arrays in zip(self._inputs, inputs, strict=True):
            for name, buffer in buffers.items():
                buffer[...] = arrays[name]
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # on a busy machine, waiting for a second thread takes many times as long as a step
        try:
            with np.errstate(all="ignore"):  # as in torch
                for step in self._steps:
                    step()
        finally:
            torch.set_num_threads(threads)
        return self._output.copy()


class _RefusingReads(TorchFunctionMode):
    """These methods read a tensor's memory without an operation, so `_Recorder` would not see them."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            raise NotImplementedError(f"{function.__name__} hands values to Python, so it cannot be replayed.")
        return function(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    """It sees each operation that runs in its thread, and keeps those whose result depends on the inputs."""

    def __init__(self, inputs: object) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._varying = _storages(inputs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with self:  # an operation that is made of others, such as `linear`, is recorded as those
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        used = _storages((args, kwargs))
        if used.isdisjoint(self._varying) or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        # These aliases keep their shapes, whatever becomes of the originals'.
        kept_args, kept_kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        name = op.overloadpacket.__name__
        if name.endswith("_") and not _storages(args[0]) <= self._varying:  # a constant is about to be overwritten
            self.steps.insert(0, partial(kept_args[0].copy_, kept_args[0].clone()))
        result = op(*args, **kwargs)
        results = [leaf.detach() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if not results or torch.Tag.dynamic_output_shape in op.tags:
            raise NotImplementedError(
                f"{op} hands a value to Python, or makes a shape of it, so it cannot be replayed."
            )
        if op._schema.is_mutable:
            is_method = name.endswith("_") and hasattr(Tensor, name)
            self.steps.append(partial(getattr(Tensor, name) if is_method else op, *kept_args, **kept_kwargs))
        elif not _storages(results) <= used:  # it is no view
            self.steps.append(_writing_into(results, op, kept_args, kept_kwargs))
        self._varying |= _storages(results)
        return result


def _writing_into(results: list[Tensor], op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Step:
    name = op.overloadpacket.__name__
    out = results[0]
    if name in _IN_NUMPY and out.numel() <= _MOST_FOR_NUMPY and not kwargs:
        return partial(_IN_NUMPY[name], *tree_map_only(Tensor, Tensor.numpy, args), out=out.numpy())
    if name in _WITH_OUT:
        return partial(_WITH_OUT[name], *args, **kwargs, out=out)
    if name in ("_to_copy", "clone"):
        return partial(out.copy_, args[0])
    compute = partial(getattr(torch, name, op), *args, **kwargs)  # torch's own functions are quicker to call

    def compute_and_copy() -> None:
        values = compute()
        for result, value in zip(results, [values] if isinstance(values, Tensor) else values, strict=True):
            result.copy_(value)

    return compute_and_copy


def _storages(values: object) -> set[int]:
    """The addresses of the memory of the tensors among some nested values. An empty tensor has none."""
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)} - {0}
