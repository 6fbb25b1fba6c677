"""The networks: one embedding and backbone under each of the heads, and loading one whole or only its backbone."""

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

_AGES = 12
"""Bumps, half a unit apart, over the logarithm of an event's age in days."""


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
        """[B, L, D]: what the backbone makes of each event and its past."""
        events = self.embedding(batch["tokens"], batch["values"])
        return self.backbone(events, batch["positions"], batch.get("keep_backbone"))

    def predict(self, states: Tensor, events: Batch) -> Tensor:
        """For a head that answers about events: a logit for each, from its state, fields and context."""
        raise NotImplementedError


class Guesses(Projections):
    """Logits for each field, and then any other outputs."""

    def forward(self, x: Tensor, targets: Tensor | None = None, weights: Tensor | None = None) -> tuple[Tensor, ...]:  # type: ignore[override]
        """Given [..., draws, fields] targets and their weights, the fields' losses take the place of their logits."""
        if targets is None or weights is None:
            return super().forward(x)
        classes = self.widths[: targets.shape[-1]]
        own, rest = slice(sum(classes)), slice(sum(classes), None)
        losses = linear_cross_entropies(x, self.weight[own], self.bias[own], classes, targets, weights)
        return (
            (losses,) if classes == self.widths else (losses, F.linear(x, self.weight[rest], self.bias[rest]).float())
        )


class PretrainedModel(Network):
    """With a head for each of `pretrain.objectives`."""

    head_prefix = ("next_event.", "pretext.")

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        if "next_event" in spec.objectives:
            self.next_event = Guesses(spec.model.width, spec.classes, bias=True)
        summary = [*spec.classes, 2 * HORIZONS]
        widths = {"future": summary, "past": summary, "masked": spec.classes, "contrastive": [spec.model.width]}
        heads = {name: own for name, own in widths.items() if name in spec.objectives}
        self.pretext = nn.ModuleDict({n: Guesses(spec.model.width, own, bias=True) for n, own in heads.items()})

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
        tokens, values = events["tokens"], events["values"]
        fields = torch.cat([values, tokens[..., values.shape[-1] :].float().log()], dim=-1)
        return torch.cat([torch.where(tokens == MISSING, torch.nan, fields), events["context"]], dim=-1)

    def members(self, states: Tensor, events: Batch, keep: Tensor | None = None) -> Tensor:
        """[..., members] logits."""
        states = states if self.spec.members else torch.cat([states, events["values"]], dim=-1)
        return self.head(states, self.features(events), keep).squeeze(-1).float()

    def predict(self, states: Tensor, events: Batch) -> Tensor:
        return self.members(states, events).mean(-1)


class TargetModel(Network):
    """Answers about an entity from its latest events: their last, mean and largest states, and its context."""

    head_prefix = ("head.", "ages", "level")
    level: Tensor
    """For a number: its median, its spread and how far from the median it may be. All 0 for classes."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.head = new_head(spec, 3 * spec.model.width, spec.context)
        self.register_buffer("level", torch.zeros(3))
        # From zero, so that the backbone at first reads events as it did in pretraining.
        self.ages = nn.Parameter(torch.zeros(_AGES, spec.model.width))

    @torch.no_grad()
    def start_from(self, bias: np.ndarray, level: np.ndarray) -> None:
        self.trainable_head.bias.copy_(torch.from_numpy(bias))
        self.level.copy_(torch.from_numpy(level))

    def pooled(self, batch: Batch) -> Tensor:
        """[B, 3 D]. `present` and `ages` are [B, L]."""
        present, ages = batch["present"][..., None], batch["ages"][..., None]
        bumps = (1 - (2 * ages.clamp(max=(_AGES - 1) / 2) - torch.arange(_AGES, device=ages.device)).abs()).clamp(min=0)
        events = self.embedding(batch["tokens"], batch["values"]) + bumps @ self.ages
        states = self.backbone(events, batch["positions"], batch.get("keep_backbone"))
        is_last = present - F.pad(present[:, 1:], (0, 0, 0, 1))
        pooled = [
            (states * is_last).sum(1),
            (states * present).sum(1) / present.sum(1).clamp(min=1),
            ((states * present + (present - 1) * 1e4).amax(1) - 1) * present[:, 0],
        ]
        return torch.cat(pooled, dim=-1)

    def members(self, batch: Batch) -> Tensor:
        """[B, examples, members, outputs] from `context` [B, examples, features].

        The window is of the first example; any others are answered from their context alone.
        """
        states = F.pad(self.pooled(batch)[:, None], (0, 0, 0, batch["context"].shape[1] - 1))
        return self.answer(states, batch["context"], batch.get("keep_head"))

    def answer(self, states: Tensor, context: Tensor, keep: Tensor | None = None) -> Tensor:
        """[..., members, outputs]: logits, or the number."""
        outputs = self.head(states, context, keep).float()
        median, spread, furthest = self.level
        # Amounts have long tails, which the sinh reaches with an output of order one.
        limit = torch.asinh(furthest / spread.clamp(min=1e-30))
        return torch.where(spread > 0, median + spread * torch.sinh(outputs.clamp(-limit, limit)), outputs)

    def forward(self, batch: Batch) -> Tensor:
        """[B, outputs]."""
        return self.members(batch)[:, 0].mean(1)


HEADS: dict[str, type[Network]] = {"next_event": PretrainedModel, "fraud": FraudModel, "target": TargetModel}
"""By `NetworkSpec.task`."""


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Through Python's own file, so that a full disk is an OSError."""
    path.write_bytes(save(tensors))


def load_network(folder: Path) -> Network:
    """The network of a folder with network.json and model.safetensors, on the CPU, ready to score."""
    spec = NetworkSpec.read(folder / NETWORK)
    network = _kind(spec, folder)(spec)
    load_weights(network, folder / WEIGHTS)
    return network.eval()


def load_backbone(network: Network, parent: Path, expected: dict[str, Fingerprint]) -> None:
    """Give a network the embedding and backbone of a pretraining stage."""
    check_fingerprints(parent, verify(parent, [WEIGHTS]).fingerprints, expected)
    dropped = _kind(NetworkSpec.read(parent / NETWORK), parent).head_prefix
    load_weights(network, parent / WEIGHTS, new=network.head_prefix, dropped=dropped)


def _kind(spec: NetworkSpec, folder: Path) -> type[Network]:
    if spec.task not in HEADS:
        raise FormatError(f'The network in {folder} has the head "{spec.task}", which is newer. Upgrade txnflow.')
    return HEADS[spec.task]


def load_weights(network: Network, path: Path, new: tuple[str, ...] = (), dropped: tuple[str, ...] = ()) -> None:
    """Load with strict=False, then refuse any difference but the prefixes that are `new` and `dropped`."""
    weights, own = load_file(path), network.state_dict()
    problems = [
        f"{name} has shape {list(weights[name].shape)}, not {list(own[name].shape)}"
        for name in own
        if name in weights and weights[name].shape != own[name].shape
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
