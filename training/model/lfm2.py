"""The LFM2 backbone: gated short convolutions and grouped-query attention, each followed by a SwiGLU MLP.

Shapes: B windows, L events, D width. `positions` [B, L] counts each event's predecessors of the same entity in
its window. Nothing crosses from one entity to the next, so windows may be packed.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from txnflow.config.stages import ModelConfig
from txnflow.training.model.kernels import attend, attend_where, causal_conv, rms_norm, rotate, split_linear
from txnflow.training.model.shared_windows import KERNEL, Alike, Sharing, attention_span

ROPE_BASE = 1_000_000.0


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

    def forward(self, x: Tensor, positions: Tensor | list[Alike[Tensor]]) -> Tensor:
        q, k, v = (part.unflatten(-1, (-1, self.head_width)) for part in self.qkv_proj(x))
        if isinstance(positions, list):
            k = self.k_norm(k[0])
            return self.out_proj(torch.cat([self._in_windows(q[0], k, v[0], group) for group in positions])[None])
        turns = self.turns[: x.shape[1]]
        q, k = rotate(self.q_norm(q), turns).to(v.dtype), rotate(self.k_norm(k), turns).to(v.dtype)
        return self.out_proj(attend(q, k, v, positions).flatten(2))

    def _in_windows(self, q: Tensor, k: Tensor, v: Tensor, group: Alike[Tensor]) -> Tensor:
        (events, asking, real), width = group, group.events.shape[1]
        q = rotate(self.q_norm(_rows(q, events.gather(1, asking))), _rows(self.turns, asking)).to(v.dtype)
        k = rotate(_rows(k, events), self.turns[:width]).to(v.dtype)
        visible = torch.arange(width, device=q.device) <= asking[:, None, :, None]
        return _rows(attend_where(q, k, _rows(v, events), visible).flatten(2).flatten(0, 1), real)


def _rows(x: Tensor, places: Tensor) -> Tensor:
    return x.index_select(0, places.flatten()).unflatten(0, places.shape)


def _asking(x: Tensor, groups: list[Alike[Tensor]]) -> Tensor:
    return _rows(x[0], torch.cat([events.gather(1, asking).flatten()[real] for events, asking, real in groups]))[None]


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

    def forward(self, x: Tensor, positions: Tensor | list[Alike[Tensor]], keep: Tensor | None = None) -> Tensor:
        """Given windows over [1, events, D], an attention block gives only their asking events."""
        mixed = dropped(self.mixer(self.mixer_norm(x), positions), keep, 0)
        x = (_asking(x, positions) if isinstance(positions, list) else x) + mixed
        return x + dropped(self.mlp(self.mlp_norm(x)), keep, 1)


class Lfm2(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(config, kind) for kind in config.blocks)
        self.norm = RMSNorm(config.width)
        self._first, self._last = attention_span(config.blocks)

    def forward(self, x: Tensor, positions: Tensor, keep: Tensor | None = None) -> Tensor:
        """`keep` has two sites per block, then one for the input."""
        x = dropped(x, keep, -1)
        for index, block in enumerate(self.blocks):
            x = block(x, positions, None if keep is None else keep[:, 2 * index :])
        return self.norm(x)

    def shared(self, x: Tensor, plan: Sharing[Tensor]) -> Tensor:
        """[wanted, D] from [events that go in, D]: what `forward` would give in each one's window."""
        x, groups, blocks = x[None], plan.groups, list(self.blocks)
        for block in blocks[: self._first]:
            x = block(x, plan.follows[None])
        if self._first < self._last:  # between two attentions, every window is on its own
            windows, groups = list[Tensor](), []
            for group in plan.groups:
                own, places = _rows(x[0], group.events), torch.arange(group.events.shape[1], device=x.device)
                for block in blocks[self._first : self._last]:
                    own = block(own, places.expand(len(own), -1))
                events = sum(len(earlier) for earlier in windows) + torch.arange(group.events.numel(), device=x.device)
                groups.append(group._replace(events=events.view_as(group.events)))
                windows.append(own.flatten(0, 1))
            x = torch.cat(windows)[None]
        x = blocks[self._last](x, groups) if self._last < len(blocks) else _asking(x, groups)
        for block in blocks[self._last + 1 :]:
            x = block(x, plan.tail_follows[None])
        return self.norm(_rows(x[0], plan.wanted))
