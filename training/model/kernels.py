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

from txnflow.training.model.dense_embedding import gpu_sum_of_embeddings

NORM_EPSILON = 1e-5
_EPSILON = torch.tensor(NORM_EPSILON, dtype=torch.float32, device="cpu")
_BLOCK = 128


def eager_on_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    if eager_on_cpu(x):
        x = x.float()
        return _RMSNorm.apply(x, weight) if torch.is_grad_enabled() else (x * inverse_rms(x)).mul_(weight)
    return F.rms_norm(x.float(), weight.shape, weight, NORM_EPSILON)


def causal_conv(x: Tensor, taps: Tensor, positions: Tensor) -> Tensor:
    """Depthwise over [B, L, D]; tap k weighs the event k places back, if it is of the same history."""
    taps = taps.to(x.dtype)
    follows = (positions > 0).to(x.dtype)[..., None]
    if eager_on_cpu(x) and not torch.is_grad_enabled():
        return convolve(x.flatten(0, 1), taps, follows.flatten(0, 1)).view_as(x)
    mixed = x * taps[0]
    for tap in taps[1:]:
        x = x.roll(1, dims=1) * follows  # what wraps around lands on position 0, and is dropped there
        mixed = mixed + x * tap
    return mixed


def rotate(x: Tensor, rotations: Tensor) -> Tensor:
    """Rotary embedding: turn each pair of channels by the angle whose cosine and sine are in `rotations`."""
    pairs = x.unflatten(-1, (-1, 2))
    if eager_on_cpu(x):
        return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotations)).flatten(-2)
    real, imaginary = pairs.unbind(-1)
    cos, sin = rotations.unbind(-1)
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1).flatten(-2)


def attend(q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
    """Grouped-query attention over [B, L, heads, width], each event seeing itself and its own history."""
    if q.is_cuda and torch.compiler.is_compiling() and q.shape[1] % _BLOCK == 0 and q.shape[3] in (32, 64, 128):
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        return flex_attention(q, k, v, block_mask=history_blocks(positions), enable_gqa=True).transpose(1, 2)
    return attend_where(q, k, v, history_mask(positions))


def history_mask(positions: Tensor) -> Tensor:
    """[B, 1, L, L]: whether an event sees another."""
    index = torch.arange(positions.shape[1], device=positions.device)
    back = index[:, None] - index
    return (back >= 0) & (back <= positions[:, None, :, None])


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
    q_counts = ((first[..., None, :] <= block[:, None]) & (block >= block[:, None])).sum(-1, dtype=torch.int32)
    keys, queries = ((start[..., None] + block).clamp(max=len(block) - 1) for start in (first, block.expand_as(first)))

    def sees(window: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= starts[window, query])

    # Without a backward pass, torch 2.11 would lay these out as it likes, and its kernel then misread them.
    k_counts, keys, q_counts, queries = (
        tensor.as_strided(tensor.shape, tensor.stride()) for tensor in (block - first + 1, keys, q_counts, queries)
    )
    block_size = (_BLOCK, _BLOCK)
    return BlockMask((length, length), k_counts, keys, None, None, q_counts, queries, None, None, block_size, sees)


def sum_of_embeddings(table: Tensor, tokens: Tensor) -> Tensor:
    """[..., D] from [..., fields] rows of the table."""
    if tokens.is_cuda:
        return gpu_sum_of_embeddings(table, tokens)
    if eager_on_cpu(tokens):
        add_up = _SumOfRows.apply if torch.is_grad_enabled() else _sum_of_rows
        return add_up(table, tokens.flatten(0, -2)).unflatten(0, tokens.shape[:-1])
    return F.embedding(tokens, table).sum(-2)


def sum_of_bags(table: Tensor, tokens: Tensor, offsets: Tensor) -> Tensor:
    """[bags, D]: the sum of the table's rows `tokens`, from each offset to the next."""
    return F.embedding_bag(tokens, table, offsets, mode="sum")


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
    x = x.flatten(0, -2)
    targets = targets.flatten(0, -3)
    weights = weights.flatten()
    if eager_on_cpu(x):
        return _CrossEntropies.apply(autocast_input(x), autocast_input(weight), bias, classes, targets, weights)
    losses = []
    for logits, drawn in zip(F.linear(x, weight, bias).float().split(classes, -1), targets.unbind(-1), strict=True):
        shares = (drawn[..., None] == torch.arange(logits.shape[-1], device=x.device)).float().mean(-2)
        losses.append(logits.logsumexp(-1) - (logits * shares).sum(-1))
    return (torch.stack(losses) * weights).sum(-1)


def autocast_input(x: Tensor) -> Tensor:
    return x.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else x


class _CrossEntropies(torch.autograd.Function):
    """The classes are rows here, so that each field's logits are contiguous in memory however few they are."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, widths: list[int], targets: Tensor, weights: Tensor
    ) -> Tensor:
        logits = (weight @ x.T).float().add_(bias[:, None])
        rows = (targets + torch.tensor([0, *accumulate(widths[:-1])])).permute(2, 1, 0).flatten(0, 1)
        for field in logits.split(widths):
            field.sub_(field.amax(0))
        target_logits = logits.gather(0, rows).view(len(widths), -1, len(x)).mean(1)
        sums = torch.stack([field.sum(0) for field in logits.exp_().split(widths)])
        ctx.save_for_backward(x, weight, logits, sums, rows, weights)
        ctx.widths = widths
        return ((sums.log() - target_logits) * weights).sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, odds, sums, rows, weights = ctx.saved_tensors
        factors = gradient[:, None] * weights
        draws = len(rows) // len(sums)
        for field, scale in zip(odds.split(ctx.widths), factors / sums, strict=True):
            field.mul_(scale)
        odds.scatter_add_(0, rows, (factors / -draws).repeat_interleave(draws, 0))
        logit_gradient = odds.to(x.dtype)
        return logit_gradient.T @ weight, logit_gradient @ x, odds.sum(1), None, None, None


def _sum_of_rows(table: Tensor, tokens: Tensor) -> Tensor:
    return F.embedding_bag(tokens, table.detach(), mode="sum")


class _SumOfRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, tokens: Tensor) -> Tensor:
        ctx.tokens = tokens.numpy()
        ctx.rows = len(table)
        return _sum_of_rows(table, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # It is a sum of rows too: for each token, of the events that have it. numpy sorts narrow integers by radix.
        tokens = ctx.tokens.ravel()
        events = np.argsort(tokens.astype(np.min_scalar_type(ctx.rows)), kind="stable") // ctx.tokens.shape[1]
        counts = np.bincount(tokens, minlength=ctx.rows)
        starts = torch.from_numpy(counts.cumsum() - counts)
        return F.embedding_bag(torch.from_numpy(events), gradient.contiguous(), starts, mode="sum"), None


def inverse_rms(x: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.addcmul(_EPSILON, norm, norm, value=1 / x.shape[-1]).rsqrt_()


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        scale = inverse_rms(x)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        # Layer norm's fused kernel, told that the mean is zero, is off only by the term for centring.
        x, weight, scale = ctx.saved_tensors
        gradient = gradient.contiguous()
        x_gradient, weight_gradient, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        return x_gradient.add_((gradient @ (weight / len(weight)))[..., None].mul_(scale)), weight_gradient


def convolve(x: Tensor, taps: Tensor, follows: Tensor) -> Tensor:
    """This runs over all windows laid end to end. Each starts a history, so nothing crosses between them."""
    current, *earlier = taps.unbind()
    mixed = x * current
    for back, tap in enumerate(earlier, 1):
        x = x[:-1] * follows[back:]
        mixed[back:].addcmul_(x, tap)
    return mixed
