"""The networks: one embedding and backbone under each of the heads, and loading one whole or only its backbone."""

from itertools import accumulate
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save
from torch import Tensor, nn

from txnflow.training.errors import FormatError, MismatchError
from txnflow.training.model.kernels import sum_of_embeddings
from txnflow.training.model.lfm2 import Lfm2, Projections, dropped
from txnflow.training.model.spec import NETWORK, WEIGHTS, NetworkSpec
from txnflow.training.store.manifest import Fingerprint, check_fingerprints, verify

Batch = dict[str, Tensor]
"""tokens [B, L, fields], values [B, L, numbers], positions [B, L]; for the fraud head, context [B, L, features].
For a target's head, context [B, features], and for each event its age and whether it is present, [B, L].

In training it may also hold the dropout masks `keep_backbone` and `keep_head`.
"""

_PRIOR_LOGIT = -4.0
_AGES = 12
"""Bumps, half a unit apart, over the logarithm of an event's age in days."""
_LEAST_SPREAD = 0.25
"""Without a floor, a feature that is nearly always 0 would be huge whenever it is not."""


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
    head_prefix: ClassVar[str]
    """What the names of its head's weights start with. The rest are the embedding's and the backbone's."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec = spec
        self.embedding = EventEmbedding(spec)
        self.backbone = Lfm2(spec.model)

    def states(self, batch: Batch) -> Tensor:
        """[B, L, D]: what the backbone makes of each event and its past."""
        events = self.embedding(batch["tokens"], batch["values"])
        return self.backbone(events, batch["positions"], batch.get("keep_backbone"))

    def predict(self, states: Tensor, values: Tensor, context: Tensor) -> Tensor:
        """For a head that answers about examples: a logit for each, from its state, numbers and context."""
        raise NotImplementedError


class NextEventModel(Network):
    head_prefix = "next_event."

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.next_event = Projections(spec.model.width, spec.classes, bias=True)

    def forward(self, batch: Batch) -> tuple[Tensor, ...]:
        """Per field, [B, L, classes] logits of the event after each one."""
        return self.logits(self.states(batch))

    def logits(self, states: Tensor) -> tuple[Tensor, ...]:
        return tuple(field.float() for field in self.next_event(states))


class ContextHead(nn.Module):
    """Each context feature enters three times: standardised, as its distance from the mean, and as missing or not."""

    centre: Tensor
    spread: Tensor

    def __init__(self, spec: NetworkSpec, states: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(spec.context))
        self.register_buffer("spread", torch.ones(spec.context))
        self.input = nn.Linear(states + spec.numbers + 3 * spec.context, spec.head_width)
        self.hidden = nn.Linear(spec.head_width, spec.head_width)
        self.output = nn.Linear(spec.head_width, spec.outputs)
        # Starting near the base rate spares the backbone the large first gradients of a 50% guess.
        nn.init.constant_(self.output.bias, _PRIOR_LOGIT)

    def standardise(self, context: np.ndarray) -> None:
        """From [events, features] of the training period."""
        sample = np.ma.masked_invalid(context.astype(np.float64))
        self.centre.copy_(torch.from_numpy(sample.mean(axis=0).filled(0)))
        self.spread.copy_(torch.from_numpy(sample.std(axis=0).filled(1).clip(_LEAST_SPREAD)))

    def forward(self, states: Tensor, values: Tensor, context: Tensor, keep: Tensor | None = None) -> Tensor:
        scaled = ((context - self.centre) / self.spread).nan_to_num()
        inputs = torch.cat([states, values, scaled, scaled.abs(), context.isnan().to(scaled.dtype)], dim=-1)
        x = dropped(F.silu(self.input(inputs)), keep, 0)
        return self.output(x + F.silu(self.hidden(x)))


class FraudModel(Network):
    head_prefix = "head."

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.head = ContextHead(spec, spec.model.width)

    def forward(self, batch: Batch) -> Tensor:
        """[B, L] logits."""
        return (
            self.head(self.states(batch), batch["values"], batch["context"], batch.get("keep_head")).squeeze(-1).float()
        )

    def predict(self, states: Tensor, values: Tensor, context: Tensor) -> Tensor:
        return self.head(states, values, context).squeeze(-1).float()


class TargetHead(ContextHead):
    level: Tensor
    """For a number: its median, its spread and how far from the median it may be. All 0 for classes."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec, 3 * spec.model.width)
        self.register_buffer("level", torch.zeros(3))
        # From zero, so that the backbone at first reads events as it did in pretraining.
        self.ages = nn.Parameter(torch.zeros(_AGES, spec.model.width))


class TargetModel(Network):
    """Answers about an entity from its latest events: their last, mean and largest states, and its context."""

    head_prefix = "head."

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.head = TargetHead(spec)

    @torch.no_grad()
    def start_from(self, kind: str, labels: np.ndarray) -> float:
        """Begin at the training labels' base rates or median. Returns the unit in which errors are of order one."""
        bias = self.head.output.bias
        if kind != "regression":
            counts = np.log(np.bincount(labels.astype(int), minlength=max(len(bias), 2)) + 0.5)
            bias.copy_(torch.from_numpy(counts - counts.mean() if len(bias) > 1 else np.diff(counts)))
            return 1.0
        away = np.abs(labels - np.median(labels))
        self.head.level.copy_(torch.tensor([np.median(labels), away.mean(), 2 * away.max()]))
        bias.zero_()
        return float(labels.std())

    def forward(self, batch: Batch) -> Tensor:
        """[B, outputs]: logits, or the number."""
        present, ages = batch["present"][..., None], batch["ages"][..., None]
        bumps = (1 - (2 * ages.clamp(max=(_AGES - 1) / 2) - torch.arange(_AGES, device=ages.device)).abs()).clamp(min=0)
        events = self.embedding(batch["tokens"], batch["values"]) + bumps @ self.head.ages
        states = self.backbone(events, batch["positions"], batch.get("keep_backbone"))
        is_last = present - F.pad(present[:, 1:], (0, 0, 0, 1))
        pooled = [
            (states * is_last).sum(1),
            (states * present).sum(1) / present.sum(1).clamp(min=1),
            (states * present + (present - 1) * 1e4).amax(1) * present[:, 0],
        ]
        inputs = torch.cat(pooled, dim=-1), (batch["values"] * is_last).sum(1), batch["context"]
        outputs = self.head(*(part[:, None] for part in inputs), batch.get("keep_head"))[:, 0].float()
        median, spread, furthest = self.head.level
        # Amounts have long tails, which the sinh reaches with an output of order one.
        limit = torch.asinh(furthest / spread.clamp(min=1e-30))
        return torch.where(spread > 0, median + spread * torch.sinh(outputs.clamp(-limit, limit)), outputs)


HEADS: dict[str, type[Network]] = {"next_event": NextEventModel, "fraud": FraudModel, "target": TargetModel}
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


def load_weights(network: Network, path: Path, new: str | None = None, dropped: str | None = None) -> None:
    """Load with strict=False, then refuse any difference but the prefixes that are `new` and `dropped`."""
    weights, own = load_file(path), network.state_dict()
    problems = [
        f"{name} has shape {list(weights[name].shape)}, not {list(own[name].shape)}"
        for name in own
        if name in weights and weights[name].shape != own[name].shape
    ]
    if not problems:
        outcome = network.load_state_dict(weights, strict=False)
        problems = [f"{name} is missing" for name in outcome.missing_keys if not (new and name.startswith(new))]
        problems += [
            f"{name} is unexpected" for name in outcome.unexpected_keys if not (dropped and name.startswith(dropped))
        ]
    if problems:
        more = f", and {len(problems) - 6} more" if len(problems) > 6 else ""
        raise MismatchError(
            f"The weights in {path} do not fit the network: {'; '.join(problems[:6])}{more}. "
            "Use weights that txnflow wrote for this architecture, or train them again."
        )
