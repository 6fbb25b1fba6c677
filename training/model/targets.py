"""The networks of targets, which pool an entity's states at a cutoff and read them beside its features."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from txnflow.features.cutoffs import Cutoffs
from txnflow.features.history_windows import history_inputs, pooled_width
from txnflow.features.periods import DAY
from txnflow.features.prepared import Sequences
from txnflow.features.windows import PADDING, positions
from txnflow.training.model.heads import new_head
from txnflow.training.model.networks import Batch, Network
from txnflow.training.model.spec import NetworkSpec

_MAX_Z_SCORE = 4.0
_AGE_BUMPS = 12


class TargetModel(Network, ABC):
    states_in_words: ClassVar[str]
    """What a reason calls its pooled states."""
    level: Tensor
    """For regression, the centre, scale and limit of its link: see `OutputType.initial_state`. For classes, zeros."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.register_buffer("level", torch.zeros(3))

    @abstractmethod
    def inputs(self, sequences: Sequences, cutoffs: Cutoffs, chosen: np.ndarray) -> dict[str, np.ndarray]:
        """What `pooled` reads for the chosen examples."""

    @abstractmethod
    def pooled(self, batch: Batch) -> Tensor:
        """[examples, width]: the backbone's summary of each example, in which zeros say nothing of note."""

    @abstractmethod
    def head_outputs(self, states: Tensor, context: Tensor) -> Tensor:
        """[examples, outputs] from the pooled states and the features: logits, or for regression the prediction."""


def linked(link: str, level: Tensor, outputs: Tensor) -> Tensor:
    """A head's outputs in the label's units, by a `HeadLink`. Amounts have long tails, which it reaches from near 1."""
    centre, unit, largest = level
    if link == "exp":
        return unit * outputs.clamp(min=-20).minimum((largest / unit).abs().log()).exp()
    if link == "sinh":
        limit = torch.asinh(largest / unit.clamp(min=1e-30))
        return centre + unit * torch.sinh(outputs.clamp(-limit, limit))
    return outputs


class Standardizer(nn.Module):
    """Z-scores, clipped so that a value far outside training cannot decide a prediction. A missing value is 0."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, values: Tensor) -> None:
        mean = values.nanmean(0).nan_to_num()
        deviation = (values - mean).square().nanmean(0).nan_to_num().sqrt()
        self.mean.copy_(mean)
        self.scale.copy_(torch.where(deviation > 1e-3, 1 / deviation, 0))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * self.scale).nan_to_num().clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE)


class LinearProbe(nn.Module):
    """A generalised linear model of the pooled states and the features. It is fitted outside the training loop."""

    weight: Tensor
    bias: Tensor

    def __init__(self, states: int, features: int, outputs: int) -> None:
        super().__init__()
        self.standardizer = Standardizer(states + features)
        self.register_buffer("weight", torch.zeros(states + features, outputs))
        self.register_buffer("bias", torch.zeros(outputs))

    def forward(self, states: Tensor, context: Tensor) -> Tensor:
        return self.standardizer(torch.cat([states, context], dim=-1)) @ self.weight + self.bias


class HistoryModel(TargetModel):
    """It pools the whole history by age, and predicts with a linear probe, an ensemble head, or their average."""

    head_prefix = ("head.", "probe", "level", "standardizer.")
    states_in_words = "the pattern of the whole history of events"
    probe_share: Tensor

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        states = pooled_width(spec.model.width)
        self.standardizer = Standardizer(states)
        self.head = new_head(spec, states, spec.context)
        self.probe = LinearProbe(states, spec.context, spec.outputs)
        self.register_buffer("probe_share", torch.zeros(()))

    @torch.no_grad()
    def start_from(self, bias: np.ndarray, level: np.ndarray) -> None:
        self.trainable_head.bias.copy_(torch.from_numpy(bias))
        self.level.copy_(torch.from_numpy(level))

    def inputs(self, sequences: Sequences, cutoffs: Cutoffs, chosen: np.ndarray) -> dict[str, np.ndarray]:
        bounds = cutoffs.first[chosen], cutoffs.end[chosen], cutoffs.time[chosen]
        return history_inputs(sequences, *bounds, self.spec.model.window, self.spec.visits_to_read)

    def pooled(self, batch: Batch) -> Tensor:
        return self.standardizer(self.pooled_history(batch))

    def link(self, outputs: Tensor) -> Tensor:
        return linked(self.spec.link, self.level, outputs)

    def member_outputs(self, states: Tensor, context: Tensor, dropout_mask: Tensor | None = None) -> Tensor:
        """[examples, members, outputs]: those of each member of the ensemble head."""
        return self.link(self.head(states[:, None], context[:, None], dropout_mask)[:, 0].float())

    def head_outputs(self, states: Tensor, context: Tensor) -> Tensor:
        ensemble = self.member_outputs(states, context).mean(1)
        return ensemble.lerp(self.link(self.probe(states, context).float()), self.probe_share)


class WindowModel(TargetModel):
    """The network of targets stored in format 2, which is no longer trained.

    It reads the latest window of events, each with its age as triangular bumps over the logarithm of the days, and
    pools the last, mean and largest states.
    """

    head_prefix = ("head.", "ages", "level")
    states_in_words = "the latest events, in their order"

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.head = new_head(spec, 3 * spec.model.width, spec.context)
        self.ages = nn.Parameter(torch.zeros(_AGE_BUMPS, spec.model.width))

    def inputs(self, sequences: Sequences, cutoffs: Cutoffs, chosen: np.ndarray) -> dict[str, np.ndarray]:
        end = cutoffs.end[chosen, None]
        first = np.maximum(cutoffs.first[chosen, None], end - self.spec.model.window)
        rows = first + np.arange((end - first).max(initial=1))
        is_present = rows < end
        rows = np.where(is_present, rows, PADDING)
        log_days = np.log1p((cutoffs.time[chosen, None] - sequences.time[rows]).clip(0) / DAY)
        return sequences.inputs(rows.clip(0)) | {
            "positions": positions(sequences, rows),
            "present": is_present.astype(np.float32),
            "ages": (log_days * is_present).astype(np.float32),
        }

    def pooled(self, batch: Batch) -> Tensor:
        present = batch["present"][..., None]
        ages = batch["ages"][..., None].clamp(max=(_AGE_BUMPS - 1) / 2)
        bumps = (1 - (2 * ages - torch.arange(_AGE_BUMPS, device=ages.device)).abs()).clamp(min=0)
        states = self.backbone(self.embedding(batch) + bumps @ self.ages, batch["positions"])
        is_last = present - F.pad(present[:, 1:], (0, 0, 0, 1))
        pooled = [
            (states * is_last).sum(1),
            (states * present).sum(1) / present.sum(1).clamp(min=1),
            ((states * present + (present - 1) * 1e4).amax(1) - 1) * present[:, 0],
        ]
        return torch.cat(pooled, dim=-1)

    def head_outputs(self, states: Tensor, context: Tensor) -> Tensor:
        outputs = self.head(states[:, None], context[:, None])[:, 0].float()
        return torch.where(self.level[1] > 0, linked("sinh", self.level, outputs), outputs).mean(1)
