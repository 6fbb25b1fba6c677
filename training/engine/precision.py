"""Mixed precision over fp32 weights, and fp16's loss scale."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from txnflow.training.config.training import TrainingConfig
from txnflow.training.engine.optimizers import matching
from txnflow.training.store.progress import LossScale

FIRST_SCALE = 65_536.0
GROWTH_INTERVAL = 2_000
MOST_OVERFLOWS = 50
_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_type(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bf16 only where that is sure to be faster: CPUs and older GPUs emulate it."""
    if precision != "auto":
        return _TYPES[precision]
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def autocast(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)


def keep_in_fp32(network: nn.Module, patterns: list[str], stage: str) -> None:
    modules = {name: module for name, module in network.named_modules() if name}
    for name in matching(modules, patterns, f"{stage}.fp32_modules"):
        modules[name].forward = functools.partial(_in_fp32, modules[name].forward)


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
