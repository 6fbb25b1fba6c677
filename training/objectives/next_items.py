"""The pretext task `next_items`: telling a large category's values apart, such as products, by a sampled softmax."""

import numpy as np
import torch
from torch import Tensor

from txnflow.features.tokenizer import MISSING, Tokenizer
from txnflow.features.windows import RandomStream, generator, positions
from txnflow.training.model.networks import Batch
from txnflow.training.objectives.pretext_tasks import Limits, PretextTask, PretrainingData

_MIN_VALUES = 1_024
_DRAWS = 4
_POSITIONS_AHEAD = 8
_NEGATIVES = 64
_NEGATIVE_POOL = 1 << 18


def large_category_columns(tokenizer: Tokenizer) -> list[int]:
    return [tokenizer.place(field) for field in tokenizer.categorical_fields if len(field.values) > _MIN_VALUES]


class NextItems(PretextTask):
    """A state must pick the values of the next few positions from among others, by their input embeddings.

    The others are drawn from the training events. So a state learns what its entity likes more than others do, and
    values that occur in the same histories get similar embeddings.
    """

    def __init__(self, data: PretrainingData, name: str) -> None:
        super().__init__(data, name)
        sampler = data.train_sampler
        rows = sampler.rows(0, max(_NEGATIVE_POOL // sampler.length, 1)).ravel()
        uniforms = generator(data.seed, RandomStream.PRETEXT).random(len(rows))
        self._negative_pool = data.sequences.draw_tokens(rows, uniforms)[:, data.network.spec.item_columns]

    def arrays(self, rows: np.ndarray, limits: Limits) -> dict[str, np.ndarray]:
        sequences = self.data.sequences
        spec = self.data.network.spec
        columns = spec.item_columns
        length = rows.shape[1]
        draws = length * _DRAWS
        uniforms = self._uniforms(rows, _NEGATIVES + (2 * draws if spec.visits else draws))
        negative_draws, ahead_draws, event_draws = np.split(uniforms, [_NEGATIVES, _NEGATIVES + draws], axis=1)
        ahead = (ahead_draws**2 * _POSITIONS_AHEAD).astype(np.int32) + 1
        places = np.arange(length, dtype=np.int32).repeat(_DRAWS) + ahead
        later = np.minimum(places, length - 1) + length * np.arange(len(rows))[:, None]  # among all the batch's rows
        is_same_history = (places < length) & (positions(sequences, rows).take(later) >= ahead)
        readable_rows = rows.ravel().clip(0)
        if spec.visits:
            tokens = sequences.draw_tokens(readable_rows.take(later), event_draws)[..., columns]
        else:
            tokens = sequences.tokens.take(readable_rows, axis=0)[:, columns].take(later, axis=0)
        is_known = is_same_history[..., None] & (tokens != MISSING)
        negatives = self._negative_pool.take((negative_draws * len(self._negative_pool)).astype(np.int64), axis=0)
        offsets = np.cumsum([0, *spec.field_sizes], dtype=np.int32)[columns]
        shape = *rows.shape, _DRAWS, len(columns)
        return {
            "positives": (tokens + offsets).reshape(shape),
            "negatives": negatives + offsets,
            "known": is_known.reshape(shape),
        }

    def loss(self, states: Tensor | None, batch: Batch) -> Tensor:
        assert states is not None
        network = self.data.network
        queries = torch.stack(network.logits(states, self.name), dim=2)  # [windows, length, fields, D]
        tokens = torch.cat([batch["positives"].flatten(1, 2), batch["negatives"]], dim=1)
        vectors = network.embedding.table.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)
        positives = vectors[:, :-_NEGATIVES].unflatten(1, (-1, _DRAWS))
        positive_logits = (queries[:, :, None] * positives).sum(-1)
        negative_logits = torch.einsum("wlfd,wnfd->wlfn", queries, vectors[:, -_NEGATIVES:]).float()
        losses = torch.logaddexp(positive_logits, negative_logits.logsumexp(-1)[:, :, None]) - positive_logits
        return (losses * batch["known"]).sum() / (_DRAWS * queries.shape[2])
