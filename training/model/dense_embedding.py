"""Embeddings for training on a GPU."""

import torch
from torch import Tensor

MAX_DENSE_TABLE_ROWS = 8_192


def dense_sum_of_embeddings(table: Tensor, tokens: Tensor) -> Tensor:
    """As a matrix product, whose gradient needs no scatter: a deterministic one is slow on a GPU."""
    rows = torch.arange(len(table), device=table.device)
    counts = (tokens[..., 0, None] == rows).to(table.dtype)
    for field in range(1, tokens.shape[-1]):
        counts = counts + (tokens[..., field, None] == rows)
    return (counts @ table).float()  # the residual stream stays in fp32 under autocast
