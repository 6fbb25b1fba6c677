"""Pretext tasks that make a state summarise a history. Predicting the next event rewards only the last few events."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from txnflow.features.prepared import Mask, Sequences
from txnflow.features.tokenizer import MISSING, FieldEncoder, Tokenizer
from txnflow.features.windows import (
    PADDING,
    RandomStream,
    Sampler,
    fill_padding,
    first_row_from,
    positions,
    search_times,
    window_uniforms,
)
from txnflow.training.engine.inference import backbone_inputs
from txnflow.training.model.kernels import cross_entropies, cross_entropy
from txnflow.training.model.networks import Batch, PretrainedModel
from txnflow.training.model.spec import HORIZONS

_STRIDE = 4
"""A summary is predicted at one event in this many, and is trained on this many sampled events."""
_FIXED_POINT = 2**12
_CHUNK_ROWS = 1 << 20
_MASKED_SHARE = 0.15
_TEMPERATURE = 0.1
_RANDOM_STREAMS = ("future", "past", "contrastive", "masked", "next_items")


class Limits(NamedTuple):
    """For each entity, the time from which nothing may be read, and its first row from then on."""

    time: np.ndarray
    row: np.ndarray


@dataclass(frozen=True)
class PretrainingData:
    network: PretrainedModel
    sequences: Sequences
    """A row for each position: an event, or a visit."""
    tokenizer: Tokenizer
    seed: int
    span: int
    """The length of the training period."""
    group_size: int
    train_sampler: Sampler

    @property
    def fields(self) -> list[FieldEncoder]:
        visits = self.network.spec.visits
        return [*self.tokenizer.fields, *(visits.fields if visits else [])]


@dataclass
class PretextTask(ABC):
    data: PretrainingData
    name: str
    reads_states: ClassVar[bool] = True

    @abstractmethod
    def arrays(self, rows: np.ndarray, limits: Limits) -> dict[str, np.ndarray]:
        """The arrays for [windows, length] rows."""

    @abstractmethod
    def loss(self, states: Tensor | None, batch: Batch) -> Tensor:
        """A sum in which every event counts about once. `states` are those of the windows, if it `reads_states`."""

    def _uniforms(self, rows: np.ndarray, count: int) -> np.ndarray:
        index = _RANDOM_STREAMS.index(self.name)
        return window_uniforms(self.data.sequences, rows, count, self.data.seed, RandomStream.PRETEXT, index)


class SpanSummary(PretextTask):
    """Predict the count and the sum of the events in several spans, and the distribution of their fields.

    `future` looks at what follows an event, and `past` at what its window showed. The spans are a 64th, a 16th and a
    quarter of the training period. A span that passes the end of that period is left out, to prevent leakage.
    """

    def __init__(self, data: PretrainingData, name: str) -> None:
        super().__init__(data, name)
        self._spans = data.span // 4 ** np.arange(HORIZONS, 0, -1)[:, None, None]
        self._totals = np.zeros(len(data.sequences) + 1, np.int64)
        if unit := data.tokenizer.amount_unit:
            field = data.tokenizer.number_columns[0]
            totals = self._totals[1:]
            for start in range(0, len(totals), _CHUNK_ROWS):
                chunk = slice(start, start + _CHUNK_ROWS)
                amounts = field.unscaled(data.sequences.values[chunk, 0]) / unit
                totals[chunk] = amounts.clip(-1e3, 1e3) * _FIXED_POINT * (data.sequences.tokens[chunk, 0] != MISSING)
            np.cumsum(totals, out=totals)  # in fixed point, so that a difference does not depend on other events

    def arrays(self, rows: np.ndarray, limits: Limits) -> dict[str, np.ndarray]:
        sequences = self.data.sequences
        strided = _strided(rows.shape[1])
        anchors = rows[:, strided].clip(0)
        is_present = rows[:, strided] != PADDING
        entity = sequences.entity.take(anchors)
        time = sequences.time.take(anchors)
        # The spans are the first axis of what follows, and of the arrays, because numpy is slow along a short last one.
        if self.name == "future":
            limit = limits.row.take(entity)
            end = search_times(sequences, np.minimum(anchors + 1, limit), limit, time + 1 + self._spans)
            first = self._after_ties(anchors, time, end[0])[None]
            is_complete = time + self._spans < limits.time.take(entity)
        else:
            first = search_times(
                sequences, anchors - positions(sequences, rows)[:, strided], anchors, time - self._spans
            )
            end = anchors + 1
            is_complete = self._spans > 0
        counts = end - first
        has_events = counts[-1] > 0
        uniforms = self._uniforms(rows, anchors.shape[1] * _STRIDE).reshape(*anchors.shape, _STRIDE)
        places = uniforms * counts[-1, ..., None]
        offsets = places.astype(np.int64)
        sampled = np.where(has_events, first[-1], anchors)[..., None] + offsets
        return {
            "counts": counts,
            "sums": self._totals.take(end) - self._totals.take(first),
            "known": is_complete & is_present,
            "drawn": sequences.draw_tokens(sampled, places - offsets),
            "some": (has_events & is_present).astype(np.float32)[..., None],
        }

    def _after_ties(self, anchors: np.ndarray, time: np.ndarray, end: np.ndarray) -> np.ndarray:
        """The first row that is later than each anchor, or `end`. Without a tie it needs no search."""
        sequences = self.data.sequences
        following = np.minimum(anchors + 1, end)
        is_tied = sequences.time.take(following, mode="clip") == time
        return search_times(sequences, following, np.where(is_tied, end, following), time + 1)

    def loss(self, states: Tensor | None, batch: Batch) -> Tensor:
        assert states is not None
        states = states[:, _strided(states.shape[1])]
        network = self.data.network
        field_losses, volumes = network.pretext[self.name](states, network.classes_of(batch["drawn"]), batch["some"])
        targets = torch.cat([batch["counts"].double().log1p(), (batch["sums"].double() / _FIXED_POINT).asinh()]) - 1
        targets = targets.float().movedim(0, -1).contiguous()
        known = batch["known"].repeat(2, 1, 1).movedim(0, -1).contiguous()
        errors = F.smooth_l1_loss(volumes, targets, reduction="none") * known
        return _STRIDE * (errors.mean(-1).sum() + field_losses.mean())


def _strided(length: int) -> slice:
    return slice(min(_STRIDE, length) - 1, None, _STRIDE)


class MaskedFields(PretextTask):
    """Some fields are masked, and predicted from the rest of their event and from its past."""

    reads_states = False

    def arrays(self, rows: np.ndarray, limits: Limits) -> dict[str, np.ndarray]:
        tokens = self.data.sequences.tokens.take(fill_padding(rows), axis=0)
        is_masked = self._uniforms(rows, tokens[0].size).reshape(tokens.shape) < _MASKED_SHARE
        mask = Mask(is_masked, is_masked[..., self.data.tokenizer.ngram_fields])
        return backbone_inputs(self.data.sequences, rows, mask) | {
            "targets": tokens,
            "hidden": (is_masked & (rows != PADDING)[..., None]).astype(np.float32),
        }

    def loss(self, states: Tensor | None, batch: Batch) -> Tensor:
        network = self.data.network
        logits = network.logits(network.states(batch), "masked")
        losses = cross_entropies(logits, network.classes_of(batch["targets"]))
        return (losses * batch["hidden"]).sum() / (_MASKED_SHARE * len(logits))


class ContrastiveSlices(PretextTask):
    """Two slices of one history must find each other among those of other entities (CoLES)."""

    reads_states = False

    def arrays(self, rows: np.ndarray, limits: Limits) -> dict[str, np.ndarray]:
        sequences = self.data.sequences
        longest = max(rows.shape[1] // 2, 1)
        entity = sequences.entity[rows[:, 0].clip(0)]
        first = first_row_from(sequences, entity, np.iinfo(np.int64).min)[:, None]
        end = limits.row[entity, None]
        size_draws, start_draws = np.split(self._uniforms(rows, 4), 2, axis=1)
        size = np.ceil(np.minimum(longest, (end - first) * 0.8) * (0.25 + 0.75 * size_draws)).astype(np.int64)
        start = first + (start_draws * (end - first - size + 1)).astype(np.int64)
        slices = np.where(np.arange(longest) < size[..., None], start[..., None] + np.arange(longest), PADDING)
        return backbone_inputs(sequences, slices.reshape(-1, longest)) | {
            "last": (np.arange(longest) == size.reshape(-1, 1) - 1).astype(np.float32),
            "entity": np.where(rows[:, 0] == PADDING, -1, entity).astype(np.int64),
        }

    def loss(self, states: Tensor | None, batch: Batch) -> Tensor:
        network = self.data.network
        [vectors] = network.logits((network.states(batch) * batch["last"][..., None]).sum(1), "contrastive")
        group_size = min(self.data.group_size, len(batch["entity"]))
        left, right = F.normalize(vectors, dim=-1).view(-1, group_size, 2, vectors.shape[-1]).unbind(2)
        entity = batch["entity"].view(-1, group_size)
        index = torch.arange(group_size, device=entity.device)
        is_negative = (entity[:, :, None] != entity[:, None]) & (entity[:, None] >= 0) & (entity[:, :, None] >= 0)
        similarity = (left @ right.mT).float() / _TEMPERATURE - 1e4 * ~(is_negative | (index[:, None] == index))
        losses = sum(cross_entropy(logits, index.expand_as(entity)) for logits in (similarity, similarity.mT))
        return (losses * (entity >= 0)).sum() * batch["last"].shape[1]
