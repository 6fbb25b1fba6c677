"""How a forward pass is made: in micro-batches of one fixed shape, in mixed precision, and compiled if that pays."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor, nn

from txnflow.config.root import RuntimeConfig
from txnflow.config.stages import TrainingConfig
from txnflow.store.progress import LossScale
from txnflow.training.engine.devices import World, device_name
from txnflow.training.engine.optimizers import matching
from txnflow.training.model.lfm2 import Block
from txnflow.training.model.networks import Batch

# Gradients of activations and the allocator's slack come on top of what the forward pass keeps.
_HEADROOM = 2
_MIN_WIDTH_FOR_BF16 = 64
FIRST_SCALE = 65_536.0
GROWTH_INTERVAL = 2_000
MAX_OVERFLOWS = 50
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Losses = Callable[[Batch], Tensor]

# Rough figures, per device type: an eager step's rate of operations, its least seconds per block, the share of it
# that compiling saves, and the seconds that compiling takes.
_ESTIMATES = {"cpu": (7e10, 0.0, 0.25, 25.0), "cuda": (5e13, 0.001, 0.6, 30.0)}


def choose_micro_batch(
    runtime: RuntimeConfig, batch_size: int, world: World, device: torch.device, forward: Callable[[int], object]
) -> int:
    """`forward` runs a pass over a given number of windows, so that `auto` can measure their memory."""
    rows_per_rank = math.ceil(batch_size / world.size)
    if runtime.accumulation:
        return math.ceil(rows_per_rank / runtime.accumulation)
    if isinstance(runtime.micro_batch, int):
        return min(runtime.micro_batch, rows_per_rank)
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = runtime.memory_bytes // runtime.workers
    # The difference leaves out what is saved only once, such as the weights in half precision.
    one, two = (_saved_bytes(functools.partial(forward, windows)) for windows in (1, 2))
    fitting = max(1, memory // (_HEADROOM * max(1, two - one)))
    return math.ceil(rows_per_rank / math.ceil(rows_per_rank / fitting))


def _saved_bytes(forward: Callable[[], object]) -> int:
    """What a forward pass keeps for the backward one, weights aside."""
    sizes = {}

    def count(tensor: torch.Tensor) -> torch.Tensor:
        base = tensor if tensor._base is None else tensor._base
        if not isinstance(base, torch.nn.Parameter):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        forward()
    return max(1, sum(sizes.values()))


def compute_type(precision: str, device: torch.device, width: int, before: Mapping[str, str | int]) -> torch.dtype:
    """`auto` is bf16 only where that is faster: with instructions for it, and on a CPU for wide enough matrices.

    `before` is the environment of a stage that resumes. One that began in fp32 on this device stays in it.
    """
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    began_in_fp32 = before.get("device") == device_name(device) and before.get("precision", "float32") == "float32"
    is_faster = torch.cpu._is_avx512_bf16_supported() and width >= _MIN_WIDTH_FOR_BF16
    return torch.bfloat16 if is_faster and not began_in_fp32 else torch.float32


def autocast(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)


def keep_in_fp32(network: nn.Module, patterns: list[str], stage: str) -> None:
    modules = {name: module for name, module in network.named_modules() if name}
    kept = matching(modules, patterns, f"{stage}.fp32_modules")
    for name, module in modules.items():
        if name in kept:
            module.forward = functools.partial(_in_fp32, module.forward)
        if isinstance(module, Block):
            module.may_fuse = not any(inner.startswith(f"{name}.") for inner in kept)


def _in_fp32(forward: Callable[..., Any], *inputs: Any) -> Any:
    with torch.autocast(inputs[0].device.type, enabled=False):
        return forward(*(x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs))


def first_loss_scale(config: TrainingConfig) -> LossScale:
    if config.precision != "fp16":
        return LossScale()
    return LossScale(scale=FIRST_SCALE if config.loss_scale == "dynamic" else config.loss_scale)


def update_loss_scale(config: TrainingConfig, state: LossScale, overflowed: bool) -> None:
    state.overflows += overflowed
    state.overflows_in_a_row = state.overflows_in_a_row + 1 if overflowed else 0
    state.clean_steps = 0 if overflowed else state.clean_steps + 1
    if config.loss_scale == "dynamic" and (overflowed or state.clean_steps % GROWTH_INTERVAL == 0):
        state.scale *= 0.5 if overflowed else 2.0


def repays_compiling(device: torch.device, parameters: int, blocks: int, events: int, steps: int) -> bool:
    """This goes by the size of the whole stage and never by the clock, so that a resumed stage decides as before."""
    rate, seconds_per_block, saving, cost = _ESTIMATES[device.type]
    return steps * max(6 * parameters * events / rate, blocks * seconds_per_block) * saving > cost


def compile_losses(losses: Losses) -> Losses:
    """Only the function is compiled, so weights keep their names and validation stays eager."""
    torch.compiler.reset()  # another stage in this process may have used up the allowance of recompilations
    # `setup_torch` has chosen determinism without telling the compiler.
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(torch.are_deterministic_algorithms_enabled(), warn_only=warn_only)
    # By default the backward pass is traced under the caller's autocast, which would undo `fp32_modules`.
    torch._functorch.config.backward_pass_autocast = "off"
    return torch.compile(losses, dynamic=False, fullgraph=True)  # else a part may stay eager, and nobody is told
