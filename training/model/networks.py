"""The networks, which put different heads on the same embedding and backbone, and the loading of their weights."""

from itertools import accumulate
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save
from torch import Tensor, nn

from txnflow.errors import FormatError, MismatchError
from txnflow.features.tokenizer import MISSING
from txnflow.store.manifest import Fingerprint, check_fingerprints, verify
from txnflow.training.model.heads import EnsembleHead, new_head
from txnflow.training.model.kernels import linear_cross_entropies, sum_of_embeddings
from txnflow.training.model.lfm2 import Lfm2, Projections
from txnflow.training.model.spec import HORIZONS, NETWORK, WEIGHTS, NetworkSpec

Batch = dict[str, Tensor]
"""tokens [B, L, fields], values [B, L, numbers], positions [B, L], and what an objective adds for its head.

In training it may also hold the dropout masks `keep_backbone` and `keep_head`.
"""

_AGE_BUMPS = 12
"""An event's age is encoded by triangular bumps, half a unit apart, over the logarithm of the age in days."""


class EventEmbedding(nn.Module):
    """One position per event: the sum of its fields' embeddings, from one table."""

    offsets: Tensor

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.table = nn.Parameter(0.1 * torch.randn(sum(spec.field_sizes), spec.model.width))
        self.numbers = nn.Linear(spec.numbers, spec.model.width, bias=False)
        nn.init.normal_(self.numbers.weight, std=0.1)
        offsets = torch.tensor([0, *accumulate(spec.field_sizes[:-1])])
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, tokens: Tensor, values: Tensor) -> Tensor:
        return sum_of_embeddings(self.table, tokens + self.offsets) + self.numbers(values)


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

    def states(self, batch: Batch) -> Tensor:
        """[B, L, D]: the backbone's hidden state at each event."""
        events = self.embedding(batch["tokens"], batch["values"])
        return self.backbone(events, batch["positions"], batch.get("keep_backbone"))

    def predict(self, states: Tensor, events: Batch) -> Tensor:
        """A logit for each event, from its state, fields and context. Only a head that scores events has this."""
        raise NotImplementedError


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

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        if "next_event" in spec.objectives:
            self.next_event = PredictionHead(spec.model.width, spec.classes, bias=True)
        summary = [*spec.classes, 2 * HORIZONS]
        widths = {"future": summary, "past": summary, "masked": spec.classes, "contrastive": [spec.model.width]}
        names = [name for name in widths if name in spec.objectives]
        self.pretext = nn.ModuleDict(
            {name: PredictionHead(spec.model.width, widths[name], bias=True) for name in names}
        )

    def logits(self, states: Tensor, objective: str = "next_event") -> tuple[Tensor, ...]:
        head = self.next_event if objective == "next_event" else self.pretext[objective]
        return tuple(part.float() for part in head(states))


class FraudModel(Network):
    head_prefix = ("head.",)

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        if spec.members:
            self.head = new_head(spec, spec.model.width, len(spec.field_sizes) + spec.context)
        else:
            self.head = new_head(spec, spec.model.width + spec.numbers, spec.context)

    def features(self, events: Batch) -> Tensor:
        """An ensemble reads the event's own fields beside its context: a number's value, and a token's rank."""
        if not self.spec.members:
            return events["context"]
        tokens = events["tokens"]
        values = events["values"]
        fields = torch.cat([values, tokens[..., values.shape[-1] :].float().log()], dim=-1)
        return torch.cat([torch.where(tokens == MISSING, torch.nan, fields), events["context"]], dim=-1)

    def member_logits(self, states: Tensor, events: Batch, dropout_mask: Tensor | None = None) -> Tensor:
        """[..., members]: the logit of each member of the ensemble."""
        states = states if self.spec.members else torch.cat([states, events["values"]], dim=-1)
        return self.head(states, self.features(events), dropout_mask).squeeze(-1).float()

    def predict(self, states: Tensor, events: Batch) -> Tensor:
        return self.member_logits(states, events).mean(-1)


class TargetModel(Network):
    """Predicts for an entity from the last, mean and largest states of its latest events, and from its context."""

    head_prefix = ("head.", "ages", "level")
    level: Tensor
    """For regression: the label's median, spread and largest distance from the median. All are 0 for classes."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.head = new_head(spec, 3 * spec.model.width, spec.context)
        self.register_buffer("level", torch.zeros(3))
        # These start at zero, so that the backbone at first reads events as it did in pretraining.
        self.ages = nn.Parameter(torch.zeros(_AGE_BUMPS, spec.model.width))

    @torch.no_grad()
    def start_from(self, bias: np.ndarray, level: np.ndarray) -> None:
        self.trainable_head.bias.copy_(torch.from_numpy(bias))
        self.level.copy_(torch.from_numpy(level))

    def pooled(self, batch: Batch) -> Tensor:
        """[B, 3 D]. `present` and `ages` are [B, L]."""
        present = batch["present"][..., None]
        ages = batch["ages"][..., None].clamp(max=(_AGE_BUMPS - 1) / 2)
        bumps = (1 - (2 * ages - torch.arange(_AGE_BUMPS, device=ages.device)).abs()).clamp(min=0)
        events = self.embedding(batch["tokens"], batch["values"]) + bumps @ self.ages
        states = self.backbone(events, batch["positions"], batch.get("keep_backbone"))
        is_last = present - F.pad(present[:, 1:], (0, 0, 0, 1))
        pooled = [
            (states * is_last).sum(1),
            (states * present).sum(1) / present.sum(1).clamp(min=1),
            ((states * present + (present - 1) * 1e4).amax(1) - 1) * present[:, 0],
        ]
        return torch.cat(pooled, dim=-1)

    def member_outputs(self, batch: Batch) -> Tensor:
        """[B, examples, members, outputs] from `context` [B, examples, features].

        The window belongs to the first example. Any others are predicted from their context alone.
        """
        states = F.pad(self.pooled(batch)[:, None], (0, 0, 0, batch["context"].shape[1] - 1))
        return self.head_outputs(states, batch["context"], batch.get("keep_head"))

    def head_outputs(self, states: Tensor, context: Tensor, dropout_mask: Tensor | None = None) -> Tensor:
        """[..., members, outputs]: logits, or for regression the predicted value."""
        outputs = self.head(states, context, dropout_mask).float()
        median, spread, max_deviation = self.level
        # Amounts have long tails, which the sinh reaches with an output of order one.
        limit = torch.asinh(max_deviation / spread.clamp(min=1e-30))
        return torch.where(spread > 0, median + spread * torch.sinh(outputs.clamp(-limit, limit)), outputs)

    def forward(self, batch: Batch) -> Tensor:
        """[B, outputs]."""
        return self.member_outputs(batch)[:, 0].mean(1)


HEADS: dict[str, type[Network]] = {"next_event": PretrainedModel, "fraud": FraudModel, "target": TargetModel}
"""The network's class for each `NetworkSpec.task`."""


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """This writes through Python's own file, so that a full disk is an OSError."""
    path.write_bytes(save(tensors))


def load_network(folder: Path) -> Network:
    """The network of a folder with network.json and model.safetensors, on the CPU, ready to score."""
    spec = NetworkSpec.read(folder / NETWORK)
    network = _network_class(spec, folder)(spec)
    load_weights(network, folder / WEIGHTS)
    return network.eval()


def load_backbone(network: Network, parent: Path, expected: dict[str, Fingerprint]) -> None:
    """Give a network the embedding and backbone of a pretraining stage."""
    check_fingerprints(parent, verify(parent, [WEIGHTS]).fingerprints, expected)
    dropped = _network_class(NetworkSpec.read(parent / NETWORK), parent).head_prefix
    load_weights(network, parent / WEIGHTS, new=network.head_prefix, dropped=dropped)


def _network_class(spec: NetworkSpec, folder: Path) -> type[Network]:
    if spec.task not in HEADS:
        raise FormatError(f'The network in {folder} has the head "{spec.task}", which is newer. Upgrade txnflow.')
    return HEADS[spec.task]


def load_weights(network: Network, path: Path, new: tuple[str, ...] = (), dropped: tuple[str, ...] = ()) -> None:
    """Load with strict=False, then refuse any difference but the prefixes that are `new` and `dropped`."""
    weights = load_file(path)
    problems = [
        f"{name} has shape {list(weights[name].shape)}, not {list(expected.shape)}"
        for name, expected in network.state_dict().items()
        if name in weights and weights[name].shape != expected.shape
    ]
    if not problems:
        outcome = network.load_state_dict(weights, strict=False)
        problems = [f"{name} is missing" for name in outcome.missing_keys if not name.startswith(new)]
        problems += [f"{name} is unexpected" for name in outcome.unexpected_keys if not name.startswith(dropped)]
    if problems:
        more = f", and {len(problems) - 6} more" if len(problems) > 6 else ""
        raise MismatchError(
            f"The weights in {path} do not fit the network: {'; '.join(problems[:6])}{more}. "
            "Use weights that txnflow wrote for this architecture, or train them again."
        )
