"""Embeddings on a GPU. Left to the compiler, a deterministic gradient would add up each token's events one by one."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_DENSE_ROWS = 8_192
_MAX_DENSE_FIELDS = 64


def gpu_sum_of_embeddings(table: Tensor, tokens: Tensor) -> Tensor:
    """Only the compiler can count the tokens of all fields in one pass over memory, as the dense form needs."""
    is_trained = table.requires_grad and torch.is_grad_enabled()
    is_small = len(table) <= _MAX_DENSE_ROWS and tokens.shape[-1] <= _MAX_DENSE_FIELDS
    if is_trained and is_small and torch.compiler.is_compiling():
        return dense_sum_of_embeddings(table, tokens)
    # The compiler keeps this kernel. Its gradient sorts the tokens, and splits a common one's events among threads.
    return F.embedding_bag(tokens.flatten(0, -2), table, mode="sum").unflatten(0, tokens.shape[:-1])


def dense_sum_of_embeddings(table: Tensor, tokens: Tensor) -> Tensor:
    """As a matrix product, whose gradient needs no scatter."""
    rows = torch.arange(len(table), device=table.device)
    counts = (tokens[..., 0, None] == rows).to(table.dtype)
    for field in range(1, tokens.shape[-1]):
        counts = counts + (tokens[..., field, None] == rows)
    return (counts @ table).float()  # the residual stream stays in fp32 under autocast
