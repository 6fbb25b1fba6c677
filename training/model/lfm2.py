"""The LFM2 backbone: gated short convolutions and grouped-query attention, each followed by a SwiGLU MLP.

Shapes: B windows, L events, D width. `positions` [B, L] counts each event's predecessors of the same entity in
its window. Nothing crosses from one entity to the next, so windows may be packed.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from txnflow.config.stages import Architecture
from txnflow.training.model.fused_branches import ATTENTION, GATED_CONV, SWIGLU, ResidualBranch
from txnflow.training.model.kernels import (
    attend,
    attend_where,
    causal_conv,
    eager_on_cpu,
    history_mask,
    rms_norm,
    rotate,
)
from txnflow.training.model.shared_windows import KERNEL, SharingPlan, WindowGroup, attention_span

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
        return F.linear(x, self.weight, self.bias).split(self.widths, dim=-1)


class ShortConv(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.in_proj = Projections(width, [width] * 3)
        self.taps = nn.Parameter(torch.empty(KERNEL, width).uniform_(-1, 1) * KERNEL**-0.5)
        self.out_proj = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        in_gate, out_gate, x = self.in_proj(x)
        return self.out_proj(out_gate * causal_conv(in_gate * x, self.taps, positions))

    def add_fused(self, x: Tensor, norm: RMSNorm, mask: Tensor | None, positions: Tensor) -> Tensor:
        weights = norm.weight, self.in_proj.weight, self.out_proj.weight
        return ResidualBranch.apply(GATED_CONV, self.in_proj.widths, mask, x, *weights, self.taps, positions)

    def diagnostics(self) -> dict[str, Tensor]:
        return {"weight_on_the_past": self.taps[1:].abs().sum() / self.taps.abs().sum()}


class Attention(nn.Module):
    rotations: Tensor

    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.head_width = config.width // config.heads
        self.qkv_proj = Projections(config.width, [config.width, *[config.kv_heads * self.head_width] * 2])
        self.q_norm = RMSNorm(self.head_width)
        self.k_norm = RMSNorm(self.head_width)
        self.out_proj = nn.Linear(config.width, config.width, bias=False)
        # Rotary embedding uses the index in the window. Only differences matter, so packing needs no reset.
        frequencies = ROPE_BASE ** -(torch.arange(0, self.head_width, 2) / self.head_width)
        angles = torch.outer(torch.arange(config.window), frequencies)[:, None]
        self.register_buffer("rotations", torch.stack([angles.cos(), angles.sin()], -1), persistent=False)

    def forward(self, x: Tensor, positions: Tensor | list[WindowGroup[Tensor]]) -> Tensor:
        q, k, v = (part.unflatten(-1, (-1, self.head_width)) for part in self.qkv_proj(x))
        if isinstance(positions, list):
            k = self.k_norm(k[0])
            return self.out_proj(torch.cat([self._in_windows(q[0], k, v[0], group) for group in positions])[None])
        rotations = self.rotations[: x.shape[1]]
        q = rotate(self.q_norm(q), rotations).to(v.dtype)
        k = rotate(self.k_norm(k), rotations).to(v.dtype)
        return self.out_proj(attend(q, k, v, positions).flatten(2))

    def add_fused(self, x: Tensor, norm: RMSNorm, mask: Tensor | None, positions: Tensor) -> Tensor:
        q_width, k_width, v_width = self.qkv_proj.widths
        weights = norm.weight, self.qkv_proj.weight, self.out_proj.weight
        q_norms = self.q_norm.weight.expand(q_width // self.head_width, -1)
        k_norms = self.k_norm.weight.expand(k_width // self.head_width, -1)
        core_inputs = torch.cat([q_norms, k_norms]), self.rotations[: x.shape[1]], history_mask(positions)
        return ResidualBranch.apply(ATTENTION, [q_width + k_width, v_width], mask, x, *weights, *core_inputs)

    def _in_windows(self, q: Tensor, k: Tensor, v: Tensor, group: WindowGroup[Tensor]) -> Tensor:
        events, queries, unpadded = group
        width = events.shape[1]
        q = rotate(self.q_norm(_take(q, events.gather(1, queries))), _take(self.rotations, queries)).to(v.dtype)
        k = rotate(_take(k, events), self.rotations[:width]).to(v.dtype)
        visible = torch.arange(width, device=q.device) <= queries[:, None, :, None]
        return _take(attend_where(q, k, _take(v, events), visible).flatten(2).flatten(0, 1), unpadded)


def _take(x: Tensor, indices: Tensor) -> Tensor:
    return x.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def _query_rows(x: Tensor, groups: list[WindowGroup[Tensor]]) -> Tensor:
    indices = [_take(events.gather(1, queries).flatten(), unpadded) for events, queries, unpadded in groups]
    return _take(x[0], torch.cat(indices))[None]


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.in_proj = Projections(width, [hidden] * 2)
        self.out_proj = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, x = self.in_proj(x)
        return self.out_proj(F.silu(gate) * x)

    def add_fused(self, x: Tensor, norm: RMSNorm, mask: Tensor | None) -> Tensor:
        weights = norm.weight, self.in_proj.weight, self.out_proj.weight
        return ResidualBranch.apply(SWIGLU, self.in_proj.widths, mask, x, *weights)


def apply_dropout(x: Tensor, masks: Tensor | None, site: int) -> Tensor:
    """Dropout by masks that come with the batch: `masks` is [B, sites, D], one mask for a whole window."""
    return x if masks is None else x * masks[:, site, None]


class Block(nn.Module):
    may_fuse = True
    """False if `fp32_modules` names one of its modules: a fused branch reads their weights and never calls them."""

    def __init__(self, config: Architecture, kind: str) -> None:
        super().__init__()
        self.mixer_norm = RMSNorm(config.width)
        self.mixer = ShortConv(config.width) if kind == "conv" else Attention(config)
        self.mlp_norm = RMSNorm(config.width)
        self.mlp = SwiGLU(config.width, config.mlp_width)

    def forward(
        self,
        x: Tensor,
        positions: Tensor | list[WindowGroup[Tensor]],
        masks: Tensor | None = None,
        selection: Tensor | None = None,
    ) -> Tensor:
        """Given groups of windows over [1, events, D], an attention block returns only their queries."""
        if self.may_fuse and eager_on_cpu(x) and torch.is_grad_enabled() and not isinstance(positions, list):
            mixer_mask, mlp_mask = (None, None) if masks is None else masks[:, :2].split(1, dim=1)
            x = self.mixer.add_fused(x, self.mixer_norm, mixer_mask, positions)
            return self.mlp.add_fused(_selected(x, selection), self.mlp_norm, mlp_mask)
        mixed = apply_dropout(self.mixer(self.mixer_norm(x), positions), masks, 0)
        x = _selected((_query_rows(x, positions) if isinstance(positions, list) else x) + mixed, selection)
        return x + apply_dropout(self.mlp(self.mlp_norm(x)), masks, 1)


def _selected(x: Tensor, selection: Tensor | None) -> Tensor:
    """A product, whose gradient needs no scatter. The residual stream stays in fp32 under autocast."""
    if selection is None:
        return x
    with torch.autocast(x.device.type, enabled=False):
        return selection @ x.float()


class Lfm2(nn.Module):
    def __init__(self, config: Architecture) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(config, kind) for kind in config.blocks)
        self.norm = RMSNorm(config.width)
        self._first_attention, self._last_attention = attention_span(config.blocks)

    def forward(
        self, x: Tensor, positions: Tensor, masks: Tensor | None = None, selection: Tensor | None = None
    ) -> Tensor:
        """`masks` has two sites per block, then one for the input.

        Given a one-hot [B, chosen, L] `selection`, it returns only those states, and spares the others the last MLP.
        """
        x = apply_dropout(x, masks, -1)
        for index, block in enumerate(self.blocks):
            is_last = index == len(self.blocks) - 1
            x = block(x, positions, None if masks is None else masks[:, 2 * index :], selection if is_last else None)
        return self.norm(x)

    def forward_shared(self, x: Tensor, plan: SharingPlan[Tensor]) -> Tensor:
        """[wanted, D] from [input events, D]: the states that `forward` would give in each event's window."""
        x = x[None]
        groups = plan.groups
        blocks = list(self.blocks)
        for block in blocks[: self._first_attention]:
            x = block(x, plan.follows[None])
        if self._first_attention < self._last_attention:  # between two attentions, windows share nothing
            outputs: list[Tensor] = []
            groups = []
            for group in plan.groups:
                windows = _take(x[0], group.events)
                positions = torch.arange(group.events.shape[1], device=x.device).expand(len(windows), -1)
                for block in blocks[self._first_attention : self._last_attention]:
                    windows = block(windows, positions)
                events = sum(map(len, outputs)) + torch.arange(group.events.numel(), device=x.device)
                groups.append(group._replace(events=events.view_as(group.events)))
                outputs.append(windows.flatten(0, 1))
            x = torch.cat(outputs)[None]
        x = blocks[self._last_attention](x, groups) if self._last_attention < len(blocks) else _query_rows(x, groups)
        for block in blocks[self._last_attention + 1 :]:
            x = block(x, plan.tail_follows[None])
        return self.norm(_take(x[0], plan.wanted))
