"""The LFM2 backbone: gated short convolutions and grouped-query attention, each followed by a SwiGLU MLP.

Shapes: B windows, L events, D width. `positions` [B, L] counts each event's predecessors of the same entity in
its window. Nothing crosses from one entity to the next, so windows may be packed.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from txnflow.training.config.model import ModelConfig

NORM_EPSILON = 1e-5
ROPE_BASE = 1_000_000.0
KERNEL = 3


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight, NORM_EPSILON)


class ShortConv(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.in_proj = nn.Linear(width, 3 * width, bias=False)
        self.taps = nn.Parameter(torch.empty(KERNEL, width).uniform_(-1, 1) * KERNEL**-0.5)
        """Row k weighs the event k places back."""
        self.out_proj = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        in_gate, out_gate, x = self.in_proj(x).chunk(3, dim=-1)
        x = in_gate * x
        taps = self.taps.to(x.dtype)
        mixed = x * taps[0]
        follows = (positions > 0).to(x.dtype)[..., None]
        for tap in taps[1:]:
            x = x.roll(1, dims=1) * follows  # what wraps around lands on position 0, and is dropped there
            mixed = torch.addcmul(mixed, x, tap)
        return self.out_proj(out_gate * mixed)

    def diagnostics(self) -> dict[str, Tensor]:
        return {"weight_on_the_past": self.taps[1:].abs().sum() / self.taps.abs().sum()}


class Attention(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_counts = [config.heads, config.kv_heads, config.kv_heads]
        self.head_width = config.width // config.heads
        self.qkv_proj = nn.Linear(config.width, sum(self.head_counts) * self.head_width, bias=False)
        self.q_norm, self.k_norm = RMSNorm(self.head_width), RMSNorm(self.head_width)
        self.out_proj = nn.Linear(config.width, config.width, bias=False)
        frequencies = ROPE_BASE ** -(torch.arange(0, self.head_width, 2) / self.head_width)
        angles = torch.outer(torch.arange(config.window), frequencies)[:, None]
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], -1), persistent=False)
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], -1), persistent=False)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        q, k, v = self.qkv_proj(x).unflatten(-1, (-1, self.head_width)).split(self.head_counts, dim=2)
        q, k = self._rotate(self.q_norm(q)).to(v.dtype), self._rotate(self.k_norm(k)).to(v.dtype)
        index = torch.arange(x.shape[1], device=x.device)
        back = index[:, None] - index
        visible = (back >= 0) & (back <= positions[:, None, :, None])
        # Repeating the shared heads keeps every fused kernel eligible; not all take a mask with grouped heads.
        groups = self.head_counts[0] // self.head_counts[1]
        k, v = (part[:, :, :, None].expand(-1, -1, -1, groups, -1).flatten(2, 3) for part in (k, v))
        mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), visible)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))

    def _rotate(self, x: Tensor) -> Tensor:
        """By the place in the window: only differences of places matter, so packing needs no reset."""
        length = x.shape[1]
        return x * self.cos[:length] + x.roll(self.head_width // 2, dims=-1) * self.sin[:length]


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.in_proj = nn.Linear(width, 2 * hidden, bias=False)
        self.out_proj = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, x = self.in_proj(x).chunk(2, dim=-1)
        return self.out_proj(F.silu(gate) * x)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, kind: str, dropout: float) -> None:
        super().__init__()
        self.mixer_norm = RMSNorm(config.width)
        self.mixer = ShortConv(config.width) if kind == "conv" else Attention(config)
        self.mlp_norm = RMSNorm(config.width)
        self.mlp = SwiGLU(config.width, config.mlp_width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        x = x + self.dropout(self.mixer(self.mixer_norm(x), positions))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Lfm2(nn.Module):
    def __init__(self, config: ModelConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(config, kind, dropout) for kind in config.blocks)
        self.norm = RMSNorm(config.width)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, positions)
        return self.norm(x)
