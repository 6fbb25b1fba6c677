"""A block's residual branches with gradients written by hand, for training eagerly on a CPU.

Each branch is a norm, some projections, a *core* that combines them, and one more projection. As one operation that
works in place, it takes fewer calls and passes over memory than autograd does. A test holds it equal to the modules of
lfm2.py. The backward pass overwrites what the forward pass saved, so it can run only once.

Shapes: N events, which are B windows of L laid end to end, and D width.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from txnflow.training.model.kernels import autocast_input, convolve, inverse_rms


class Core(NamedTuple):
    forward: Callable[..., tuple[Tensor, Sequence[Tensor]]]
    """From the projections and its further inputs, to its [N, width] output and the tensors to save."""
    backward: Callable[..., tuple[Sequence[Tensor], Sequence[Tensor | None]]]
    """From the output's gradient and those tensors, to the gradients of the projections and of its further inputs."""


class ResidualBranch(torch.autograd.Function):
    """[B, L, D]: `x` plus the branch's output, after any [B, 1, D] dropout mask."""

    @staticmethod
    def forward(
        ctx: Any,
        core: Core,
        widths: list[int],
        mask: Tensor | None,
        x: Tensor,
        norm_weight: Tensor,
        in_weight: Tensor,
        out_weight: Tensor,
        *core_inputs: Tensor,
    ) -> Tensor:
        events = x.flatten(0, 1).float()
        scale = inverse_rms(events)
        normed = events * scale
        inputs = autocast_input(normed)
        in_matrix = autocast_input(in_weight * norm_weight)  # it is smaller than the events
        out_matrix = autocast_input(out_weight)
        hidden, saved = core.forward(*(F.linear(inputs, part) for part in in_matrix.split(widths)), *core_inputs)
        ctx.save_for_backward(
            mask, scale, normed, inputs, hidden, norm_weight, in_weight, in_matrix, out_matrix, *saved
        )
        ctx.core = core
        ctx.widths = widths
        output = F.linear(hidden, out_matrix).float().view_as(x)
        return (output if mask is None else output.mul_(mask)).add_(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        mask, scale, normed, inputs, hidden, norm_weight, in_weight, in_matrix, out_matrix, *saved = ctx.saved_tensors
        output_gradient = (gradient if mask is None else gradient * mask).flatten(0, 1).to(hidden.dtype)
        out_weight_gradient = output_gradient.T @ hidden
        part_gradients, core_gradients = ctx.core.backward(output_gradient @ out_matrix, *saved)
        matrix_gradient = torch.cat([part.T @ inputs for part in part_gradients]).float()
        parts = in_matrix.split(ctx.widths)
        normed_gradient = part_gradients[0] @ parts[0]
        for part_gradient, part in zip(part_gradients[1:], parts[1:], strict=True):
            normed_gradient.addmm_(part_gradient, part)
        x_gradient = _norm_backward(normed_gradient.float(), normed, scale).view_as(gradient).add_(gradient)
        weight_gradients = (matrix_gradient * in_weight).sum(0), matrix_gradient * norm_weight, out_weight_gradient
        return None, None, None, x_gradient, *weight_gradients, *core_gradients


def _norm_backward(gradient: Tensor, normed: Tensor, scale: Tensor) -> Tensor:
    """For an RMS norm without a weight."""
    along_input = (gradient * normed).sum(-1, keepdim=True)
    return gradient.addcmul_(normed, along_input, value=-1 / normed.shape[-1]).mul_(scale)


def _swiglu(gate: Tensor, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
    sigmoid = gate.sigmoid()
    silu = gate.mul_(sigmoid)
    return silu * x, (sigmoid, silu, x)


def _swiglu_backward(gradient: Tensor, *saved: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor | None]]:
    sigmoid, silu, x = saved
    slope = torch.lerp(silu, silu.new_ones(()), sigmoid, out=sigmoid)
    return (slope.mul_(x).mul_(gradient), silu.mul_(gradient)), ()


def _gated_conv(
    in_gate: Tensor, out_gate: Tensor, x: Tensor, taps: Tensor, positions: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    taps = taps.to(x.dtype)
    follows = (positions > 0).to(x.dtype).reshape(-1, 1)
    gated = in_gate * x
    mixed = convolve(gated, taps, follows)
    return out_gate * mixed, (in_gate, out_gate, x, taps, follows, gated, mixed)


def _gated_conv_backward(gradient: Tensor, *saved: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor | None]]:
    in_gate, out_gate, x, taps, follows, gated, mixed = saved
    out_gate_gradient = mixed.mul_(gradient)
    mixed_gradient = out_gate.mul_(gradient)
    gated_gradient = torch.mul(mixed_gradient, taps[0], out=gradient)
    tap_gradients = [(mixed_gradient * gated).sum(0)]
    for back in range(1, len(taps)):
        mixed_gradient = mixed_gradient[1:].mul_(follows[1 : len(mixed_gradient)])
        gated_gradient[:-back].addcmul_(mixed_gradient, taps[back])
        tap_gradients.append((mixed_gradient * gated[:-back]).sum(0))
    return (x.mul_(gated_gradient), out_gate_gradient, in_gate.mul_(gated_gradient)), (torch.stack(tap_gradients), None)


def _attention(
    qk: Tensor, v: Tensor, head_norm_weights: Tensor, rotations: Tensor, visible: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    """Queries and keys are normalised and rotated together, with a row of `head_norm_weights` for each of their heads.

    It computes in fp32, because the kernel's gradient is five times slower in half precision.
    """
    windows, _, length, _ = visible.shape
    heads, head_width = head_norm_weights.shape
    normed = qk.float().view(windows, length, heads, head_width)
    scale = inverse_rms(normed)
    rotated = normed.mul_(scale) * head_norm_weights
    turns = torch.view_as_complex(rotations)
    rotated.view(torch.complex64).mul_(turns)
    v = v.float().view(windows, length, -1, head_width).transpose(1, 2)
    q, k = rotated.transpose(1, 2).split([heads - v.shape[1], v.shape[1]], dim=1)
    bias = torch.where(visible, 0.0, -torch.inf)
    mixed, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias)
    hidden = mixed.transpose(1, 2).reshape(len(qk), -1).to(qk.dtype)
    return hidden, (normed, scale, head_norm_weights, turns, bias, q, k, v, mixed, logsumexp)


def _attention_backward(gradient: Tensor, *saved: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor | None]]:
    normed, scale, head_norm_weights, turns, bias, q, k, v, mixed, logsumexp = saved
    mixed_gradient = gradient.float().view_as(mixed.transpose(1, 2)).transpose(1, 2)
    by_head = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        mixed_gradient, q, k, v, mixed, logsumexp, dropout_p=0.0, is_causal=False, attn_mask=bias
    )
    q_gradient, k_gradient, v_gradient = (part.transpose(1, 2) for part in by_head)
    qk_gradient = torch.cat([q_gradient, k_gradient], dim=2)
    qk_gradient.view(torch.complex64).mul_(turns.conj())
    weight_gradient = (qk_gradient * normed).sum((0, 1))
    qk_gradient = _norm_backward(qk_gradient.mul_(head_norm_weights), normed, scale)
    part_gradients = [part.reshape(len(gradient), -1).to(gradient.dtype) for part in (qk_gradient, v_gradient)]
    return part_gradients, (weight_gradient, None, None)


SWIGLU = Core(_swiglu, _swiglu_backward)
GATED_CONV = Core(_gated_conv, _gated_conv_backward)
ATTENTION = Core(_attention, _attention_backward)
