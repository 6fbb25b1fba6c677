"""Pooling the states of a whole history into one vector, by their age at the cutoff. It has no weights of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor

_SHARPNESS = 4.0
"""Of the smooth maximum. Unlike a hard one, it is a sum, whose gradient is deterministic on a GPU too."""
_MAX_EXPONENT = 60.0


def pool_by_age(inputs: Tensor, states: Tensor, batch: dict[str, Tensor]) -> Tensor:
    """[examples, pooled width] from the [positions, D] embeddings and states of `history_inputs`.

    It holds the states' average for each half-life, their smooth maximum, the last state, the average embedding, and
    the summaries. Without a history, all but the summaries are 0.
    """

    def total(vectors: Tensor, weights: Tensor | None = None) -> Tensor:
        rows = batch["pooled_rows"]
        return F.embedding_bag(rows, vectors, batch["pooled_offsets"], mode="sum", per_sample_weights=weights)

    states = states.float()
    weights = batch["pooled_weights"]
    averages = [total(states, weight) for weight in weights]
    maximum = total((_SHARPNESS * states).clamp(max=_MAX_EXPONENT).exp()).log1p() / _SHARPNESS
    last = states.index_select(0, batch["last_rows"]) * batch["has_history"][:, None]
    return torch.cat([*averages, maximum, last, total(inputs.float(), weights[-1]), batch["summaries"]], dim=-1)
