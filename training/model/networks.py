"""The networks, which put different heads on the same embedding and backbone. Those of targets are in targets.py."""

from abc import ABC, abstractmethod
from itertools import accumulate
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from txnflow.features.history_windows import window_groups
from txnflow.features.ngrams import NO_NGRAM
from txnflow.features.tokenizer import MISSING
from txnflow.training.model.heads import EnsembleHead, new_head
from txnflow.training.model.kernels import cross_entropies, linear_cross_entropies, sum_of_bags, sum_of_embeddings
from txnflow.training.model.lfm2 import Lfm2, Projections
from txnflow.training.model.pooling import pool_by_age
from txnflow.training.model.shared_windows import plan_sharing
from txnflow.training.model.spec import HORIZONS, NetworkSpec

Batch = dict[str, Tensor]
"""tokens [B, L, fields], values [B, L, numbers], any ngrams [B, L, slots], positions [B, L], and a head's inputs.

In training it may also hold the dropout masks `keep_backbone` and `keep_head`.
"""


class NgramBag(nn.Module):
    """A linear map of hashed n-grams: the sum of their vectors, over the root of their number."""

    def __init__(self, buckets: int, width: int, std: float = 0.0) -> None:
        super().__init__()
        self.table = nn.Parameter(std * torch.randn(buckets, width))

    def forward(self, ngrams: Tensor) -> Tensor:
        """[..., width] from [..., slots] integer rows of `Sequences.ngrams`."""
        padding = (ngrams == NO_NGRAM).sum(-1, keepdim=True)
        sums = sum_of_embeddings(self.table, ngrams) - padding * self.table[NO_NGRAM]
        return sums * (ngrams.shape[-1] - padding).clamp(min=1).rsqrt()


class EventEmbedding(nn.Module):
    """A position's vector: the sum of its fields' embeddings, from one table, and of its pooled n-grams."""

    offsets: Tensor

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.table = nn.Parameter(0.1 * torch.randn(sum(spec.token_counts), spec.model.width))
        self.numbers = nn.Linear(spec.numbers, spec.model.width, bias=False)
        nn.init.normal_(self.numbers.weight, std=0.1)
        self.ngrams = NgramBag(spec.ngram_buckets, spec.model.width, std=0.1) if spec.ngram_buckets else None
        offsets = torch.tensor([0, *accumulate(spec.field_sizes[:-1])])
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        """`batch` has what `Sequences.inputs` or `Visits.inputs` gives. A network for visits can read events too."""
        if "bag_tokens" not in batch:
            events = sum_of_embeddings(self.table, batch["tokens"] + self.offsets) + self.numbers(batch["values"])
            return events if self.ngrams is None else events + self.ngrams(batch["ngrams"])
        visits = sum_of_embeddings(self.table, batch["tokens"]) + self.numbers(batch["values"])
        items = sum_of_bags(self.table, batch["bag_tokens"], batch["bag_offsets"])
        if self.ngrams is not None:
            items = items + sum_of_bags(self.ngrams(batch["ngrams"]), batch["bag_texts"], batch["text_offsets"])
        return visits + (items * batch["bag_scales"][:, None]).view_as(visits)


class Network(nn.Module):
    head_prefix: ClassVar[tuple[str, ...]]
    """What the names of its head's weights start with. The rest are the embedding's and the backbone's."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec = spec
        self.embedding = EventEmbedding(spec)
        self.backbone = Lfm2(spec.model)

    @property
    def device(self) -> torch.device:
        return self.embedding.table.device

    @property
    def trainable_head(self) -> EnsembleHead:
        """The head of a network that is being fine-tuned."""
        assert isinstance(self.head, EnsembleHead)
        return self.head

    def states(self, batch: Batch, selection: Tensor | None = None) -> Tensor:
        """[B, L, D]: the backbone's state at each position, or at those of a one-hot [B, chosen, L] selection."""
        return self.backbone(self.embedding(batch), batch["positions"], batch.get("keep_backbone"), selection)

    def pooled_history(self, batch: Batch, share_windows: bool = False) -> Tensor:
        """[examples, pooled width]: one vector for each example of `history_inputs`.

        `share_windows` saves a third of the time on a CPU. It rounds differently, so stored models score without it.
        """
        inputs = self.embedding(batch)
        if share_windows and inputs.is_cpu:
            return pool_by_age(inputs, self._states_in_shared_windows(inputs, batch), batch)
        masks = batch.get("keep_backbone")
        outputs = []
        for rows, owners in window_groups(batch):
            windows = inputs.index_select(0, rows.flatten()).unflatten(0, rows.shape)
            positions = torch.arange(rows.shape[1], device=rows.device).expand_as(rows)
            outputs.append(self.backbone(windows, positions, None if masks is None else masks[owners]).flatten(0, 1))
        return pool_by_age(inputs, torch.cat(outputs).index_select(0, batch["state_rows"]), batch)

    def _states_in_shared_windows(self, inputs: Tensor, batch: Batch) -> Tensor:
        """The same states, without most of the work on the windows' overlaps and padding."""
        first_rows = torch.cat([rows[:, :1].expand_as(rows).flatten() for rows, _ in window_groups(batch)])
        starts, window = np.unique(first_rows[batch["state_rows"]].numpy(), return_inverse=True)
        rows, plan = plan_sharing(self.spec.model.blocks, starts, window, np.arange(len(inputs)))
        return self.backbone.forward_shared(inputs.index_select(0, torch.from_numpy(rows)), plan.map(torch.from_numpy))


class EventModel(Network, ABC):
    """A network whose head scores single events."""

    reads_ngrams: ClassVar[bool] = False
    """Whether its head reads an event's n-grams too, and not only the backbone."""
    head_state_width: int

    @abstractmethod
    def predict(self, states: Tensor, events: Batch) -> Tensor:
        """Each event's raw output, from its state, fields and context: [events], or [events, classes]."""


def field_features(events: Batch) -> Tensor:
    """The events' own fields, as a number's value and a token's rank, followed by their context."""
    tokens = events["tokens"]
    values = events["values"]
    fields = torch.cat([values, tokens[..., values.shape[-1] :].float().log()], dim=-1)
    return torch.cat([torch.where(tokens == MISSING, torch.nan, fields), events["context"]], dim=-1)


class PredictionHead(Projections):
    """A linear head for pretraining. It outputs the logits of each field, and then any regression outputs."""

    def forward(self, x: Tensor, targets: Tensor | None = None, weights: Tensor | None = None) -> tuple[Tensor, ...]:  # type: ignore[override]
        """Given [..., draws, fields] targets and their weights, the fields' losses take the place of their logits."""
        if targets is None or weights is None:
            return super().forward(x)
        classes = self.widths[: targets.shape[-1]]
        split = sum(classes)
        losses = linear_cross_entropies(x, self.weight[:split], self.bias[:split], classes, targets, weights)
        if classes == self.widths:
            return (losses,)
        return losses, F.linear(x, self.weight[split:], self.bias[split:]).float()


class PretrainedModel(Network):
    """It has a head for each of `pretrain.objectives`."""

    head_prefix = ("next_event.", "pretext.")
    last_classes: Tensor

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        if "next_event" in spec.objectives:
            self.next_event = PredictionHead(spec.model.width, spec.classes, bias=True)
        summary = [*spec.classes, 2 * HORIZONS]
        widths = {"future": summary, "past": summary, "masked": spec.classes, "contrastive": [spec.model.width]}
        widths["next_items"] = [spec.model.width] * len(spec.item_columns)
        names = [name for name in widths if name in spec.objectives]
        self.pretext = nn.ModuleDict(
            {name: PredictionHead(spec.model.width, widths[name], bias=True) for name in names}
        )
        self.register_buffer("last_classes", torch.tensor(spec.classes) - 1, persistent=False)

    def classes_of(self, tokens: Tensor) -> Tensor:
        """A field's last class stands for all its tokens beyond `max_classes`."""
        return torch.minimum(tokens, self.last_classes)

    def logits(self, states: Tensor, objective: str = "next_event") -> tuple[Tensor, ...]:
        head = self.next_event if objective == "next_event" else self.pretext[objective]
        return tuple(part.float() for part in head(states))


class FraudModel(EventModel):
    head_prefix = ("head.", "next_event.")
    last_classes: Tensor

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        fields = len(spec.field_sizes)
        self.head_state_width = spec.model.width + (fields if spec.surprise else 0)
        if spec.members:
            self.head = new_head(spec, self.head_state_width, fields + spec.context)
        else:
            self.head = new_head(spec, spec.model.width + spec.numbers, spec.context)
        if spec.surprise:
            self.next_event = PredictionHead(spec.model.width, spec.classes, bias=True).requires_grad_(False)
            self.register_buffer("last_classes", torch.tensor(spec.classes) - 1, persistent=False)

    def with_surprise(self, states: Tensor, previous_states: Tensor, has_previous: Tensor, tokens: Tensor) -> Tensor:
        """Events' states, followed by how unexpected each of their fields was after the event before.

        That is the loss of the pretrained next-event head, on a scale where 0 is usual, as it is without such an event.
        No gradient flows through it, or labels would turn it into one more input to overfit to.
        """
        logits = [field.float() for field in self.next_event(previous_states.detach())]
        losses = cross_entropies(logits, torch.minimum(tokens.long(), self.last_classes))
        surprise = (losses.log1p() - 1) * has_previous[..., None]
        return torch.cat([states, surprise / self.spec.state_gain], dim=-1)  # the head's gain is meant for states alone

    def features(self, events: Batch) -> Tensor:
        return field_features(events) if self.spec.members else events["context"]

    def member_logits(self, states: Tensor, events: Batch, dropout_mask: Tensor | None = None) -> Tensor:
        """[..., members]: the logit of each member of the ensemble. The states include any surprise."""
        states = states if self.spec.members else torch.cat([states, events["values"]], dim=-1)
        return self.head(states, self.features(events), dropout_mask).squeeze(-1).float()

    def predict(self, states: Tensor, events: Batch) -> Tensor:
        return self.member_logits(states, events).mean(-1)
