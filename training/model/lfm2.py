"""The LFM2 backbone: gated short convolutions and grouped-query attention, each followed by a SwiGLU MLP.

Shapes: B windows, L events, D width. `positions` [B, L] counts each event's predecessors of the same entity in
its window. Nothing crosses from one entity to the next, so windows may be packed.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from txnflow.training.config.stages import ModelConfig
from txnflow.training.model.kernels import attend, causal_conv, rms_norm, rotate, split_linear

ROPE_BASE = 1_000_000.0
KERNEL = 3


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight)


class Projections(nn.Linear):
    """Several projections of one input, kept as one matrix."""

    def __init__(self, width: int, widths: list[int], bias: bool = False) -> None:
        super().__init__(width, sum(widths), bias)
        self.widths = widths

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return split_linear(x, self.weight, self.bias, self.widths)


class ShortConv(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.in_proj = Projections(width, [width] * 3)
        self.taps = nn.Parameter(torch.empty(KERNEL, width).uniform_(-1, 1) * KERNEL**-0.5)
        self.out_proj = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        in_gate, out_gate, x = self.in_proj(x)
        return self.out_proj(out_gate * causal_conv(in_gate * x, self.taps, positions))

    def diagnostics(self) -> dict[str, Tensor]:
        return {"weight_on_the_past": self.taps[1:].abs().sum() / self.taps.abs().sum()}


class Attention(nn.Module):
    turns: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_width = config.width // config.heads
        self.qkv_proj = Projections(config.width, [config.width, *[config.kv_heads * self.head_width] * 2])
        self.q_norm, self.k_norm = RMSNorm(self.head_width), RMSNorm(self.head_width)
        self.out_proj = nn.Linear(config.width, config.width, bias=False)
        # By the place in the window: only differences of places matter, so packing needs no reset.
        frequencies = ROPE_BASE ** -(torch.arange(0, self.head_width, 2) / self.head_width)
        angles = torch.outer(torch.arange(config.window), frequencies)[:, None]
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()], -1), persistent=False)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (-1, self.head_width)) for part in self.qkv_proj(x))
        turns = self.turns[: x.shape[1]]
        q, k = rotate(self.q_norm(q), turns).to(v.dtype), rotate(self.k_norm(k), turns).to(v.dtype)
        return self.out_proj(attend(q, k, v, positions).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.in_proj = Projections(width, [hidden] * 2)
        self.out_proj = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, x = self.in_proj(x)
        return self.out_proj(F.silu(gate) * x)


def dropped(x: Tensor, keep: Tensor | None, site: int) -> Tensor:
    """Dropout by masks that come with the batch: `keep` is [B, sites, D], one mask for a whole window."""
    return x if keep is None else x * keep[:, site, None]


class Block(nn.Module):
    def __init__(self, config: ModelConfig, kind: str) -> None:
        super().__init__()
        self.mixer_norm = RMSNorm(config.width)
        self.mixer = ShortConv(config.width) if kind == "conv" else Attention(config)
        self.mlp_norm = RMSNorm(config.width)
        self.mlp = SwiGLU(config.width, config.mlp_width)

    def forward(self, x: Tensor, positions: Tensor, keep: Tensor | None) -> Tensor:
        x = x + dropped(self.mixer(self.mixer_norm(x), positions), keep, 0)
        return x + dropped(self.mlp(self.mlp_norm(x)), keep, 1)


class Lfm2(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(config, kind) for kind in config.blocks)
        self.norm = RMSNorm(config.width)

    def forward(self, x: Tensor, positions: Tensor, keep: Tensor | None = None) -> Tensor:
        """`keep` has two sites per block, then one for the input."""
        x = dropped(x, keep, -1)
        for index, block in enumerate(self.blocks):
            x = block(x, positions, None if keep is None else keep[:, 2 * index :])
        return self.norm(x)
