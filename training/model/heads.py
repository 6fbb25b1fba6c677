"""The prediction heads, which read the backbone's states and a vector of features. A missing feature is NaN."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from txnflow.training.model.lfm2 import apply_dropout
from txnflow.training.model.spec import NetworkSpec

_PRIOR_LOGIT = -4.0
"""Starting near the base rate spares the backbone the large first gradients of a 50% guess."""
_BINS = 12
_CHANNELS = 2
_TAIL_QUANTILE = 0.002
_MIN_GAIN = 0.1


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

    def forward(self, states: Tensor, features: Tensor, dropout_mask: Tensor | None = None) -> Tensor:
        scaled = ((features - self.centre) / self.spread).nan_to_num()
        inputs = torch.cat([states, scaled, scaled.abs(), features.isnan().to(scaled.dtype)], dim=-1)
        x = F.silu(self.input(inputs))
        return self.output(x + F.silu(self.hidden(x)))[..., None, :]


class PiecewiseLinearEncoding(nn.Module):
    """Each feature as a few piecewise-linear functions of it. Like a tree, they are flat beyond what training saw."""

    starts: Tensor
    slopes: Tensor
    means: Tensor
    gains: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("starts", torch.zeros(features, _BINS))
        self.register_buffer("slopes", torch.zeros(features, _BINS))
        self.register_buffer("means", torch.zeros(features, _BINS + 1))
        self.register_buffer("gains", torch.ones(features))
        rising = 0.5 * torch.randn(features, 1, _CHANNELS)
        self.weight = nn.Parameter(rising + 0.1 * torch.randn(features, _BINS + 1, _CHANNELS))

    def fit(
        self, features: np.ndarray, labels: np.ndarray, effective_size: int, priors: np.ndarray | float = 1.0
    ) -> None:
        """Place the bins, and give a larger gain to a feature that correlates with the [examples, columns] labels.

        Such a feature is learnt sooner, which reduces overfitting to hundreds of irrelevant ones on a small table.
        `effective_size` is the number of independent examples that the sample is worth. `priors` multiplies the gains.
        """
        edges = np.stack([_bin_edges(column[~np.isnan(column)]) for column in features.T])
        widths = np.diff(edges)
        self.starts.copy_(torch.from_numpy(edges[:, :-1]))
        self.slopes.copy_(torch.from_numpy(np.where(widths > 1e-6, 1 / widths.clip(1e-6), 0)))
        encoded = self._bin_fractions(torch.from_numpy(features.T)).permute(2, 0, 1).numpy()
        encoded = np.concatenate([encoded, np.isnan(features)[..., None]], axis=-1)
        means = encoded.mean(axis=0)
        self.means.copy_(torch.from_numpy(means))
        labels = ((labels - labels.mean(axis=0)) / labels.std(axis=0).clip(1e-9)).astype(np.float32)
        covariances = np.einsum("efp,ec->cfp", encoded - means, labels) / len(labels)
        squared_correlations = ((covariances / (encoded.std(axis=0) + 1e-3)) ** 2).max(axis=(0, 2))
        strength = np.sqrt((squared_correlations - 4 / effective_size).clip(0))
        gains = priors * (_MIN_GAIN + strength / max(strength.max(), 1e-6))
        self.gains.copy_(torch.from_numpy(gains / np.sqrt((gains**2).mean())))

    def _bin_fractions(self, features: Tensor) -> Tensor:
        """[features, bins, examples] from [features, examples]: the share of each bin that lies below the value."""
        return (features.nan_to_num(-1e9)[:, None] - self.starts[..., None]).mul_(self.slopes[..., None]).clamp_(0, 1)

    def forward(self, features: Tensor) -> Tensor:
        """Examples are the last axis here, so that a CPU takes many at a time. The last bin is for missing values."""
        weight = (self.weight * self.gains[:, None, None]).mT
        columns = features.reshape(-1, features.shape[-1]).T.contiguous()
        encoded = weight[..., :-1] @ self._bin_fractions(columns) - (self.means[:, None] * weight).sum(-1, keepdim=True)
        encoded = torch.addcmul(encoded, weight[..., -1:], columns.isnan()[:, None].float())
        return encoded.flatten(0, 1).T.reshape(*features.shape[:-1], len(encoded) * _CHANNELS)


def _bin_edges(values: np.ndarray) -> np.ndarray:
    """Quantiles, in which a very common value counts as no more than one bin."""
    edges, counts = np.unique(values, return_counts=True)
    if len(edges) > _BINS + 1:
        counts = np.minimum(counts, len(values) / _BINS)
        ranks = np.cumsum(counts) - counts / 2
        tail = _TAIL_QUANTILE * counts.sum()
        edges = np.interp(np.linspace(ranks[0] + tail, ranks[-1] - tail, _BINS + 1), ranks, edges)
    return np.pad(edges, (0, _BINS + 1 - len(edges)), "edge" if len(edges) else "constant")


class EnsembleHead(nn.Module):
    """Small networks that share their weights and differ in the signs of their inputs (TabM), each with its loss."""

    def __init__(self, spec: NetworkSpec, states: int, features: int) -> None:
        super().__init__()
        inputs = states + _CHANNELS * features
        width = spec.head_width
        self.state_gain = spec.state_gain
        self.pieces = PiecewiseLinearEncoding(features)
        # The signs are kept flat, so that weight decay leaves them alone.
        self.signs = nn.Parameter((2.0 * torch.randint(2, (spec.members, inputs)) - 1).flatten())
        self.input = nn.Linear(inputs, width, bias=False)
        self.offsets = nn.Parameter(torch.zeros(spec.members * width))
        self.hidden = nn.Linear(width, width)
        self.output = nn.Parameter(0.3 * width**-0.5 * torch.randn(spec.members, width, spec.outputs))
        self.bias = nn.Parameter(torch.full((spec.outputs,), _PRIOR_LOGIT))

    def forward(self, states: Tensor, features: Tensor, dropout_mask: Tensor | None = None) -> Tensor:
        """[windows, examples, members, outputs]."""
        members = len(self.output)
        weight = (self.signs.view(members, 1, -1) * self.input.weight).flatten(0, 1)
        x = F.linear(torch.cat([self.state_gain * states, self.pieces(features)], dim=-1), weight, self.offsets)
        x = apply_dropout(F.silu(x), dropout_mask, 0).unflatten(-1, (members, -1))
        return torch.einsum("...mw,mwo->...mo", x + F.silu(self.hidden(x)), self.output) + self.bias


def new_head(spec: NetworkSpec, states: int, features: int) -> PlainHead | EnsembleHead:
    return (EnsembleHead if spec.members else PlainHead)(spec, states, features)
