"""The operations that dominate a step, each in the form that is fastest where it runs.

The compiler fuses plain formulas best. Run eagerly on a CPU, a step's time goes into passes over memory, and
gradients written by hand need half as many. A test holds the forms equal.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

NORM_EPSILON = 1e-5
_EPSILON = torch.tensor(NORM_EPSILON, dtype=torch.float32, device="cpu")
_LARGEST_DENSE_TABLE = 8_192
_BLOCK = 128


def eager_on_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    if eager_on_cpu(x):
        x = x.float()
        return _RMSNorm.apply(x, weight) if torch.is_grad_enabled() else (x * _inverse_rms(x)).mul_(weight)
    return F.rms_norm(x.float(), weight.shape, weight, NORM_EPSILON)


def split_linear(x: Tensor, weight: Tensor, bias: Tensor | None, widths: list[int]) -> tuple[Tensor, ...]:
    """A linear map whose output is split. On a CPU, a product per part spares joining their gradients."""
    if not eager_on_cpu(x) or not torch.is_grad_enabled():
        return F.linear(x, weight, bias).split(widths, dim=-1)
    x, weight = _as_computed(x), _as_computed(weight)  # else each product would convert them anew
    biases = [None] * len(widths) if bias is None else bias.split(widths)
    return tuple(F.linear(x, *part) for part in zip(weight.split(widths), biases, strict=True))


def causal_conv(x: Tensor, taps: Tensor, positions: Tensor) -> Tensor:
    """Depthwise over [B, L, D]; tap k weighs the event k places back, if it is of the same history."""
    taps, follows = taps.to(x.dtype), (positions > 0).to(x.dtype)[..., None]
    if eager_on_cpu(x):
        convolve = _CausalConv.apply if torch.is_grad_enabled() else _convolved
        return convolve(x.flatten(0, 1), taps, follows.flatten(0, 1)).view_as(x)
    mixed = x * taps[0]
    for tap in taps[1:]:
        x = x.roll(1, dims=1) * follows  # what wraps around lands on position 0, and is dropped there
        mixed = mixed + x * tap
    return mixed


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Turn each pair of neighbouring channels by the angle whose cosine and sine are in `turns`."""
    pairs = x.unflatten(-1, (-1, 2))
    if eager_on_cpu(x):
        return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns)).flatten(-2)
    (real, imaginary), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1).flatten(-2)


def attend(q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
    """Grouped-query attention over [B, L, heads, width], each event seeing itself and its own history."""
    if q.is_cuda and torch.compiler.is_compiling() and q.shape[1] % _BLOCK == 0 and q.shape[3] in (32, 64, 128):
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        return flex_attention(q, k, v, block_mask=history_blocks(positions), enable_gqa=True).transpose(1, 2)
    index = torch.arange(q.shape[1], device=q.device)
    back = index[:, None] - index
    return attend_where(q, k, v, (back >= 0) & (back <= positions[:, None, :, None]))


def attend_where(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    if q.is_cuda:  # the fused GPU kernels that take a mask do not all take grouped heads
        groups = q.shape[2] // k.shape[2]
        k, v = (part[:, :, :, None].expand(-1, -1, -1, groups, -1).flatten(2, 3) for part in (k, v))
    elif q.dtype != torch.float32:  # on a CPU its gradient is five times slower in half precision
        with torch.autocast("cpu", enabled=False):
            return attend_where(q.float(), k.float(), v.float(), visible)
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=not q.is_cuda).transpose(1, 2)


def history_blocks(positions: Tensor) -> BlockMask:
    """The blocks in which some event sees another. Histories are contiguous, so the blocks are runs."""
    length = positions.shape[1]
    starts = (torch.arange(length, device=positions.device) - positions).int()
    block = torch.arange(length // _BLOCK, device=positions.device, dtype=torch.int32)
    first = starts[:, None, ::_BLOCK] // _BLOCK
    onlookers = ((first[..., None, :] <= block[:, None]) & (block >= block[:, None])).sum(-1, dtype=torch.int32)
    keys, queries = ((own[..., None] + block).clamp(max=len(block) - 1) for own in (first, block.expand_as(first)))

    def sees(window: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= starts[window, query])

    # Without a backward pass, torch 2.11 would lay these out as it likes, and its kernel then misread them.
    rows, keys, onlookers, queries = (
        own.as_strided(own.shape, own.stride()) for own in (block - first + 1, keys, onlookers, queries)
    )
    return BlockMask((length, length), rows, keys, None, None, onlookers, queries, None, None, (_BLOCK, _BLOCK), sees)


def sum_of_embeddings(table: Tensor, tokens: Tensor) -> Tensor:
    """[..., D] from [..., fields] rows of the table."""
    if tokens.is_cuda and len(table) <= _LARGEST_DENSE_TABLE and torch.is_grad_enabled():
        return dense_sum_of_embeddings(table, tokens)
    if eager_on_cpu(tokens):
        add_up = _SumOfRows.apply if torch.is_grad_enabled() else _sum_of_rows
        return add_up(table, tokens.flatten(0, -2)).unflatten(0, tokens.shape[:-1])
    return F.embedding(tokens, table).sum(-2)


def dense_sum_of_embeddings(table: Tensor, tokens: Tensor) -> Tensor:
    """As a matrix product, whose gradient needs no scatter: a deterministic one is slow on a GPU."""
    rows = torch.arange(len(table), device=table.device)
    counts = (tokens[..., 0, None] == rows).to(table.dtype)
    for field in range(1, tokens.shape[-1]):
        counts = counts + (tokens[..., field, None] == rows)
    return (counts @ table).float()  # the residual stream stays in fp32 under autocast


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """[...] from [..., classes] logits."""
    if eager_on_cpu(logits):
        return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none").view_as(targets)
    is_target = targets[..., None] == torch.arange(logits.shape[-1], device=logits.device)  # again, no scatter
    return logits.logsumexp(-1) - (logits * is_target).sum(-1)


def cross_entropies(logits: Sequence[Tensor], targets: Tensor) -> Tensor:
    """[..., fields], from each field's [..., classes] logits."""
    return torch.stack([cross_entropy(*field) for field in zip(logits, targets.unbind(-1), strict=True)], dim=-1)


def linear_cross_entropies(
    x: Tensor, weight: Tensor, bias: Tensor, classes: list[int], targets: Tensor, weights: Tensor
) -> Tensor:
    """[fields]: a linear map's losses, each a weighted sum over events and a mean over [..., draws, fields] targets."""
    x, targets, weights = x.flatten(0, -2), targets.flatten(0, -3), weights.flatten()
    if eager_on_cpu(x):
        return _CrossEntropies.apply(_as_computed(x), _as_computed(weight), bias, classes, targets, weights)
    losses = []
    for logits, drawn in zip(F.linear(x, weight, bias).float().split(classes, -1), targets.unbind(-1), strict=True):
        shares = (drawn[..., None] == torch.arange(logits.shape[-1], device=x.device)).float().mean(-2)
        losses.append(logits.logsumexp(-1) - (logits * shares).sum(-1))
    return (torch.stack(losses) * weights).sum(-1)


def _as_computed(x: Tensor) -> Tensor:
    return x.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else x


class _CrossEntropies(torch.autograd.Function):
    """With the classes as rows, so that each field's logits are one piece of memory however few they are."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, widths: list[int], targets: Tensor, weights: Tensor
    ) -> Tensor:
        logits = (weight @ x.T).float().add_(bias[:, None])
        rows = (targets + torch.tensor([0, *accumulate(widths[:-1])])).permute(2, 1, 0).flatten(0, 1)
        for own in logits.split(widths):
            own.sub_(own.amax(0))
        chosen = logits.gather(0, rows).view(len(widths), -1, len(x)).mean(1)
        sums = torch.stack([own.sum(0) for own in logits.exp_().split(widths)])
        ctx.save_for_backward(x, weight, logits, sums, rows, weights)
        ctx.widths = widths
        return ((sums.log() - chosen) * weights).sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, odds, sums, rows, weights = ctx.saved_tensors
        factors, draws = gradient[:, None] * weights, len(rows) // len(sums)
        for own, scale in zip(odds.split(ctx.widths), factors / sums, strict=True):
            own.mul_(scale)
        odds.scatter_add_(0, rows, (factors / -draws).repeat_interleave(draws, 0))
        for_logits = odds.to(x.dtype)
        return for_logits.T @ weight, for_logits @ x, odds.sum(1), None, None, None


def _sum_of_rows(table: Tensor, tokens: Tensor) -> Tensor:
    return F.embedding_bag(tokens, table.detach(), mode="sum")


class _SumOfRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, tokens: Tensor) -> Tensor:
        ctx.tokens, ctx.rows = tokens.numpy(), len(table)
        return _sum_of_rows(table, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # It is a sum of rows too: for each token, of the events that have it. numpy sorts narrow integers by radix.
        tokens = ctx.tokens.ravel()
        events = np.argsort(tokens.astype(np.min_scalar_type(ctx.rows)), kind="stable") // ctx.tokens.shape[1]
        counts = np.bincount(tokens, minlength=ctx.rows)
        starts = torch.from_numpy(counts.cumsum() - counts)
        return F.embedding_bag(torch.from_numpy(events), gradient.contiguous(), starts, mode="sum"), None


def _inverse_rms(x: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.addcmul(_EPSILON, norm, norm, value=1 / x.shape[-1]).rsqrt_()


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        scale = _inverse_rms(x)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        # Layer norm's fused kernel, told that the mean is zero, is off only by the term for centring.
        x, weight, scale = ctx.saved_tensors
        gradient = gradient.contiguous()
        for_x, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        return for_x.add_((gradient @ (weight / len(weight)))[..., None].mul_(scale)), for_weight


def _convolved(x: Tensor, taps: Tensor, follows: Tensor) -> Tensor:
    own, *earlier = taps.unbind()
    mixed = x * own
    for back, tap in enumerate(earlier, 1):
        x = x[:-1] * follows[back:]
        mixed[back:].addcmul_(x, tap)
    return mixed


class _CausalConv(torch.autograd.Function):
    """Over all windows laid end to end: each starts a history, so nothing crosses between them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, follows: Tensor) -> Tensor:
        ctx.save_for_backward(x, taps, follows)
        return _convolved(x, taps, follows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, taps, follows = ctx.saved_tensors
        for_x, for_taps = gradient * taps[0], [(gradient * x).sum(0)]
        for back in range(1, len(taps)):
            gradient = gradient[1:] * follows[1 : len(gradient)]
            for_x[:-back].addcmul_(gradient, taps[back])
            for_taps.append((gradient * x[:-back]).sum(0))
        return for_x, torch.stack(for_taps), None
