"""Pretraining objectives beside the next event, which rewards only the last few. These make a state sum up a history.

Each gets [windows, length] rows, and for every entity the time from which it may read nothing. Its loss is a sum in
which every event counts about once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from txnflow.features.prepared import Sequences
from txnflow.features.tokenizer import MISSING, Tokenizer
from txnflow.features.windows import PADDING, RandomStream, first_row_from, positions, window_uniforms
from txnflow.training.engine.inference import inputs
from txnflow.training.model.kernels import cross_entropies, cross_entropy
from txnflow.training.model.networks import Batch, PretrainedModel
from txnflow.training.model.spec import HORIZONS

_STRIDE = 4
"""Every so many events are summed up, each by so many others."""
_FIXED_POINT = 2**12
_MASKED = 0.15
_TEMPERATURE = 0.1


@dataclass(frozen=True)
class Learnable:
    network: PretrainedModel
    sequences: Sequences
    tokenizer: Tokenizer
    seed: int
    span: int
    """The length of the training period."""
    together: int

    def chances(self, rows: np.ndarray, count: int, name: str) -> np.ndarray:
        return window_uniforms(self.sequences, rows, count, self.seed, RandomStream.PRETEXT, list(PRETEXTS).index(name))

    def classes(self, tokens: np.ndarray) -> np.ndarray:
        return np.minimum(tokens, np.array(self.network.spec.classes) - 1)


class Pretext(Protocol):
    def arrays(self, rows: np.ndarray, limits: np.ndarray) -> dict[str, np.ndarray]: ...

    def loss(self, states: Tensor | None, own: Batch) -> Tensor:
        """`states` are those of the windows themselves, for `future` and `past`."""


class Summary:
    """The count and the sum of the events in several spans, and the mixture of their fields.

    `future` looks at what follows an event, and `past` at what its window showed. The spans are a 64th, a 16th and a
    quarter of the training period.
    """

    def __init__(self, data: Learnable, name: str) -> None:
        self._data, self._name = data, name
        self._spans = data.span // 4 ** np.arange(HORIZONS, 0, -1)
        self._totals = np.zeros(len(data.sequences) + 1, np.int64)
        if unit := data.tokenizer.amount_unit:
            field = data.tokenizer.number_columns[0]
            totals = self._totals[1:]
            for part in (slice(at, at + (1 << 20)) for at in range(0, len(totals), 1 << 20)):
                amounts = field.unscaled(data.sequences.values[part, 0]) / unit
                totals[part] = amounts.clip(-1e3, 1e3) * _FIXED_POINT * (data.sequences.tokens[part, 0] != MISSING)
            np.cumsum(totals, out=totals)  # in fixed point, so that a difference owes nothing to other events

    def arrays(self, rows: np.ndarray, limits: np.ndarray) -> dict[str, np.ndarray]:
        sequences, at = self._data.sequences, slice(min(_STRIDE, rows.shape[1]) - 1, None, _STRIDE)
        own = rows[:, at, None].clip(0)
        entity, time, is_there = sequences.entity[own], sequences.time[own], rows[:, at, None] != PADDING

        first_from = partial(first_row_from, sequences, entity)
        if self._name == "future":
            edges = first_from(np.minimum(time + 1 + np.append(0, self._spans), limits[entity]))
            first, end, is_whole = edges[..., :1], edges[..., 1:], time + self._spans < limits[entity]
        else:
            earliest = own - positions(sequences, rows)[:, at, None]
            first, end, is_whole = np.maximum(first_from(time - self._spans), earliest), own + 1, self._spans > 0
        counts, sums = end - first, (self._totals[end] - self._totals[first]) / _FIXED_POINT
        chance = self._data.chances(rows, own.shape[1] * _STRIDE, self._name).reshape(*own.shape[:2], _STRIDE)
        drawn = np.where(counts[..., -1:] > 0, first[..., -1:] + (chance * counts[..., -1:]).astype(np.int64), own)
        return {
            "volumes": (np.concatenate([np.log1p(counts), np.arcsinh(sums)], axis=-1) - 1).astype(np.float32),
            "known": np.tile(is_whole & is_there, 2).astype(np.float32),
            "drawn": self._data.classes(sequences.tokens[drawn]),
            "some": ((counts[..., -1:] > 0) & is_there).astype(np.float32),
        }

    def loss(self, states: Tensor | None, own: Batch) -> Tensor:
        assert states is not None
        states = states[:, min(_STRIDE, states.shape[1]) - 1 :: _STRIDE]
        mixtures, volumes = self._data.network.pretext[self._name](states, own["drawn"], own["some"])
        errors = F.smooth_l1_loss(volumes, own["volumes"], reduction="none") * own["known"]
        return _STRIDE * (errors.mean(-1).sum() + mixtures.mean())


class Masked:
    """Some fields are hidden, and told from the rest of their event and from its past."""

    def __init__(self, data: Learnable, name: str) -> None:
        self._data = data

    def arrays(self, rows: np.ndarray, limits: np.ndarray) -> dict[str, np.ndarray]:
        shown = inputs(self._data.sequences, rows)
        tokens, values = shown["tokens"], shown["values"]
        hidden = self._data.chances(rows, tokens[0].size, "masked").reshape(tokens.shape) < _MASKED
        return shown | {
            "tokens": np.where(hidden, MISSING, tokens),
            "values": values * ~hidden[..., : values.shape[-1]],
            "targets": self._data.classes(tokens),
            "hidden": (hidden & (rows != PADDING)[..., None]).astype(np.float32),
        }

    def loss(self, states: Tensor | None, own: Batch) -> Tensor:
        logits = self._data.network.logits(self._data.network.states(own), "masked")
        return (cross_entropies(logits, own["targets"]) * own["hidden"]).sum() / (_MASKED * len(logits))


class Contrastive:
    """Two slices of one history must find each other among those of other entities (CoLES)."""

    def __init__(self, data: Learnable, name: str) -> None:
        self._data = data

    def arrays(self, rows: np.ndarray, limits: np.ndarray) -> dict[str, np.ndarray]:
        sequences, longest = self._data.sequences, max(rows.shape[1] // 2, 1)
        entity = sequences.entity[rows[:, 0].clip(0)]
        first, end = (first_row_from(sequences, entity, t)[:, None] for t in (np.iinfo(np.int64).min, limits[entity]))
        size, place = np.split(self._data.chances(rows, 4, "contrastive"), 2, axis=1)
        size = np.ceil(np.minimum(longest, (end - first) * 0.8) * (0.25 + 0.75 * size)).astype(np.int64)
        start = first + (place * (end - first - size + 1)).astype(np.int64)
        slices = np.where(np.arange(longest) < size[..., None], start[..., None] + np.arange(longest), PADDING)
        slices = slices.reshape(-1, longest)
        return inputs(sequences, slices) | {
            "last": (np.arange(longest) == size.reshape(-1, 1) - 1).astype(np.float32),
            "entity": np.where(rows[:, 0] == PADDING, -1, entity).astype(np.int64),
        }

    def loss(self, states: Tensor | None, own: Batch) -> Tensor:
        network, entity = self._data.network, own["entity"]
        [vectors] = network.logits((network.states(own) * own["last"][..., None]).sum(1), "contrastive")
        together = min(self._data.together, len(entity))
        one, other = F.normalize(vectors, dim=-1).view(-1, together, 2, vectors.shape[-1]).unbind(2)
        entity, turn = entity.view(-1, together), torch.arange(together, device=entity.device)
        is_rival = (entity[:, :, None] != entity[:, None]) & (entity[:, None] >= 0) & (entity[:, :, None] >= 0)
        likeness = (one @ other.mT).float() / _TEMPERATURE - 1e4 * ~(is_rival | (turn[:, None] == turn))
        each = sum(cross_entropy(logits, turn.expand_as(entity)) for logits in (likeness, likeness.mT))
        return (each * (entity >= 0)).sum() * own["last"].shape[1]


PRETEXTS: dict[str, Callable[[Learnable, str], Pretext]] = {
    "future": Summary,
    "past": Summary,
    "contrastive": Contrastive,
    "masked": Masked,
}
