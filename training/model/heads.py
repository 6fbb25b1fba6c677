"""The heads that answer a question from the backbone's states and some features, of which NaN are missing."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from txnflow.training.model.lfm2 import dropped
from txnflow.training.model.spec import NetworkSpec

_PRIOR_LOGIT = -4.0
"""Starting near the base rate spares the backbone the large first gradients of a 50% guess."""
_PIECES, _CHANNELS = 12, 2
_TAIL = 0.002
_LEAST_GAIN = 0.1
_STATE_GAIN = 0.3
"""A state all but names its entity, so it is the easiest input to learn by heart."""


class PlainHead(nn.Module):
    """The head of models stored in format 1, which is no longer trained.

    A feature enters standardised, as its absolute value, and as missing or not.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, spec: NetworkSpec, states: int, features: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))
        self.input = nn.Linear(states + 3 * features, spec.head_width)
        self.hidden = nn.Linear(spec.head_width, spec.head_width)
        self.output = nn.Linear(spec.head_width, spec.outputs)

    def forward(self, states: Tensor, features: Tensor, keep: Tensor | None = None) -> Tensor:
        scaled = ((features - self.centre) / self.spread).nan_to_num()
        inputs = torch.cat([states, scaled, scaled.abs(), features.isnan().to(scaled.dtype)], dim=-1)
        x = F.silu(self.input(inputs))
        return self.output(x + F.silu(self.hidden(x)))[..., None, :]


class Pieces(nn.Module):
    """Each feature as a few piecewise-linear functions of it. Like a tree, they are flat beyond what training saw."""

    starts: Tensor
    slopes: Tensor
    means: Tensor
    gains: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("starts", torch.zeros(features, _PIECES))
        self.register_buffer("slopes", torch.zeros(features, _PIECES))
        self.register_buffer("means", torch.zeros(features, _PIECES + 1))
        self.register_buffer("gains", torch.ones(features))
        rising = 0.5 * torch.randn(features, 1, _CHANNELS)
        self.weight = nn.Parameter(rising + 0.1 * torch.randn(features, _PIECES + 1, _CHANNELS))

    def adapt(self, features: np.ndarray, answers: np.ndarray, evidence: int) -> None:
        """A feature that goes with the [examples, columns] answers gets a larger gain, and so is learnt sooner.

        Among hundreds, a small table would else be learnt by heart from the idle ones. `evidence` is the number of
        independent examples that the sample is worth.
        """
        edges = np.stack([_edges(column[~np.isnan(column)]) for column in features.T])
        widths = np.diff(edges)
        self.starts.copy_(torch.from_numpy(edges[:, :-1]))
        self.slopes.copy_(torch.from_numpy(np.where(widths > 1e-6, 1 / widths.clip(1e-6), 0)))
        self.means.zero_()
        filled = self._filled(torch.from_numpy(features.T)).permute(2, 0, 1).numpy()
        filled = np.concatenate([filled, np.isnan(features)[..., None]], axis=-1)
        self.means.copy_(torch.from_numpy(means := filled.mean(axis=0)))
        answers = ((answers - answers.mean(axis=0)) / answers.std(axis=0).clip(1e-9)).astype(np.float32)
        moments = np.einsum("efp,ec->cfp", filled - means, answers) / len(answers)
        squares = ((moments / (filled.std(axis=0) + 1e-3)) ** 2).max(axis=(0, 2))
        strength = np.sqrt((squares - 4 / evidence).clip(0))
        gains = _LEAST_GAIN + strength / max(strength.max(), 1e-6)
        self.gains.copy_(torch.from_numpy(gains / np.sqrt((gains**2).mean())))

    def _filled(self, features: Tensor) -> Tensor:
        """[features, pieces, examples] from [features, examples]: how far each piece is filled."""
        return (features.nan_to_num(-1e9)[:, None] - self.starts[..., None]).mul_(self.slopes[..., None]).clamp_(0, 1)

    def forward(self, features: Tensor) -> Tensor:
        """The examples come last within, where a CPU takes many at a time. The last piece is for what is missing."""
        weight, own = (
            (self.weight * self.gains[:, None, None]).mT,
            features.reshape(-1, features.shape[-1]).T.contiguous(),
        )
        found = weight[..., :-1] @ self._filled(own) - (self.means[:, None] * weight).sum(-1, keepdim=True)
        found = torch.addcmul(found, weight[..., -1:], own.isnan()[:, None].float())
        return found.flatten(0, 1).T.reshape(*features.shape[:-1], len(found) * _CHANNELS)


def _edges(values: np.ndarray) -> np.ndarray:
    """Quantiles, in which a value that is very common counts as no more than one piece."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) > _PIECES + 1:
        counts = np.minimum(counts, len(values) / _PIECES)
        ranks, tail = np.cumsum(counts) - counts / 2, _TAIL * counts.sum()
        distinct = np.interp(np.linspace(ranks[0] + tail, ranks[-1] - tail, _PIECES + 1), ranks, distinct)
    return np.pad(distinct, (0, _PIECES + 1 - len(distinct)), "edge" if len(distinct) else "constant")


class EnsembleHead(nn.Module):
    """Small networks that share their weights and differ in the signs of their inputs (TabM), each with its loss."""

    def __init__(self, spec: NetworkSpec, states: int, features: int) -> None:
        super().__init__()
        inputs, members, width = states + _CHANNELS * features, spec.members, spec.head_width
        self.pieces = Pieces(features)
        self.signs = nn.Parameter((2.0 * torch.randint(2, (members, inputs)) - 1).flatten())  # flat, so never decayed
        self.input = nn.Linear(inputs, width, bias=False)
        self.offsets = nn.Parameter(torch.zeros(members * width))
        self.hidden = nn.Linear(width, width)
        self.output = nn.Parameter(0.3 * width**-0.5 * torch.randn(members, width, spec.outputs))
        self.bias = nn.Parameter(torch.full((spec.outputs,), _PRIOR_LOGIT))

    def adapt(self, features: np.ndarray, answers: np.ndarray, evidence: int) -> None:
        self.pieces.adapt(features, answers, evidence)

    def forward(self, states: Tensor, features: Tensor, keep: Tensor | None = None) -> Tensor:
        """[windows, examples, members, outputs]."""
        members = len(self.output)
        weight = (self.signs.view(members, 1, -1) * self.input.weight).flatten(0, 1)
        x = F.linear(torch.cat([_STATE_GAIN * states, self.pieces(features)], dim=-1), weight, self.offsets)
        x = dropped(F.silu(x), keep, 0).unflatten(-1, (members, -1))
        return torch.einsum("...mw,mwo->...mo", x + F.silu(self.hidden(x)), self.output) + self.bias


def new_head(spec: NetworkSpec, states: int, features: int) -> PlainHead | EnsembleHead:
    return (EnsembleHead if spec.members else PlainHead)(spec, states, features)
