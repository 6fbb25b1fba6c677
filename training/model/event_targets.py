"""The network of a target with a label for each event."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from txnflow.features.short_list import ShortList
from txnflow.training.model.heads import new_head
from txnflow.training.model.kernels import sum_of_embeddings
from txnflow.training.model.networks import Batch, EventModel, NgramBag, field_features
from txnflow.training.model.spec import NetworkSpec
from txnflow.training.model.targets import Standardizer, linked

_TOKEN_WIDTH = 32


class CandidateScorer(nn.Module):
    """One small network that scores every slot of a short list, beside the mean of all slots."""

    def __init__(self, short_list: ShortList, shared: int, vector: int, width: int) -> None:
        super().__init__()
        self.shared_standardizer = Standardizer(shared)
        self.standardizer = Standardizer(short_list.statistics)
        self.of_class = nn.Parameter(0.1 * torch.randn(short_list.classes + 1, width))
        self.of_statistics = nn.Linear(short_list.statistics, width)
        self.of_event = nn.Linear(shared + vector, width, bias=False)
        self.of_all_slots = nn.Linear(width, width, bias=False)
        self.hidden = nn.Linear(width, width)
        self.output = nn.Linear(width, 1, bias=False)

    def forward(self, shared: Tensor, vector: Tensor, slots: Tensor) -> Tensor:
        """[examples, classes] logits. A class that is no candidate gets that of the slot for the others."""
        classes = torch.arange(len(self.of_class), device=slots.device)
        is_class = (slots[..., :1] == classes).float()  # products with it need no scatter in their gradient
        event = self.of_event(torch.cat([self.shared_standardizer(shared), vector], dim=-1))
        x = F.silu(self.of_statistics(self.standardizer(slots[..., 1:])) + is_class @ self.of_class + event[:, None])
        x = x + F.silu(self.hidden(x) + self.of_all_slots(x.mean(1, keepdim=True)))
        logits = (self.output(x).mT @ is_class)[:, 0].float()
        is_candidate = is_class.sum(1)[:, :-1] > 0
        return torch.where(is_candidate, logits[:, :-1], logits[:, -1:])


class EventTargetModel(EventModel):
    """Its head reads the backbone's state, the event's features, and a vector of the event's own tokens and n-grams.

    For classes, a linear layer over that vector and the scores of the short list are added to the head's logits.
    """

    head_prefix = ("head.", "tokens", "ngrams.", "linear.", "candidates.", "level")
    reads_ngrams = True
    token_offsets: Tensor
    level: Tensor
    """As in `TargetModel`."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.head_state_width = spec.model.width
        self.register_buffer("level", torch.zeros(3))
        self.tokens = nn.Parameter(0.02 * torch.randn(sum(spec.field_sizes), _TOKEN_WIDTH))
        self.ngrams = NgramBag(spec.ngram_buckets, _TOKEN_WIDTH) if spec.ngram_buckets else None
        offsets = torch.tensor([0, *spec.field_sizes[:-1]]).cumsum(0)
        self.register_buffer("token_offsets", offsets, persistent=False)
        shared = len(spec.field_sizes) + spec.context - (spec.short_list.width if spec.short_list else 0)
        self.head = new_head(spec, spec.model.width + _TOKEN_WIDTH, shared)
        if spec.short_list:
            self.linear = nn.Linear(_TOKEN_WIDTH, spec.outputs, bias=False)
            self.candidates = CandidateScorer(spec.short_list, shared, _TOKEN_WIDTH, spec.head_width)

    @torch.no_grad()
    def start_from(self, sample: Batch, correlates: np.ndarray, bias: np.ndarray, level: np.ndarray) -> None:
        """Fit the encodings of the features to a sample. The rest is as in `OutputType.initial_state`."""
        shared, slots = self._split(sample)
        self.trainable_head.pieces.fit(shared.numpy(), correlates, len(shared))
        self.trainable_head.bias.copy_(torch.from_numpy(bias))
        self.level.copy_(torch.from_numpy(level))
        if slots is not None:
            self.candidates.shared_standardizer.fit(shared)
            self.candidates.standardizer.fit(slots[..., 1:].flatten(0, 1))

    def _split(self, events: Batch) -> tuple[Tensor, Tensor | None]:
        """The features of the event, and the slots of any short list."""
        features = field_features(events)
        return self.spec.short_list.split(features) if self.spec.short_list else (features, None)

    def member_outputs(self, states: Tensor, events: Batch, dropout_mask: Tensor | None = None) -> Tensor:
        """[examples, members, outputs]: logits, or for regression the prediction."""
        vector = sum_of_embeddings(self.tokens, events["tokens"].long() + self.token_offsets)
        if self.ngrams is not None:
            vector = vector + self.ngrams(events["ngrams"].long())
        shared, slots = self._split(events)
        outputs = self.head(torch.cat([states, vector], dim=-1)[:, None], shared[:, None], dropout_mask)[:, 0].float()
        if slots is not None:
            outputs = outputs + (self.linear(vector) + self.candidates(shared, vector, slots))[:, None]
        return linked(self.spec.link, self.level, outputs)

    def predict(self, states: Tensor, events: Batch) -> Tensor:
        return self.member_outputs(states, events).mean(1).squeeze(-1)
