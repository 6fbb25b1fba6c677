"""Rules of thumb: raw outputs from one feature. Unlike trees and networks, they extrapolate beyond training."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from pydantic import BaseModel

_GROUPS = 10


class Rule(BaseModel):
    """A piecewise-linear curve. Beyond its ends it continues at the slope from its first knot to its last."""

    knots: list[float]
    values: list[list[float]]
    """[knots, width]."""
    link: Literal["identity", "exp", "sinh"] = "identity"
    unit: float = 1.0
    """A raw output is `unit` times the `link` of the curve."""
    if_missing: list[float] = []
    """[width]: the raw output where the feature is NaN."""

    def raw_outputs(self, feature: np.ndarray) -> np.ndarray:
        """[examples], or [examples, width] for several classes."""
        feature = feature.astype(np.float64)
        first, last = self.knots[0], self.knots[-1]
        values = np.array(self.values)
        slopes = (values[-1] - values[0]) / ((last - first) or 1)
        curve = np.stack([np.interp(feature, self.knots, column) for column in values.T], axis=1)
        curve += (feature - feature.clip(first, last))[:, None] * slopes
        raw = self.unit * {"identity": np.positive, "exp": np.exp, "sinh": np.sinh}[self.link](curve)
        if self.if_missing:
            raw[np.isnan(feature)] = self.if_missing
        return raw if raw.shape[1] > 1 else raw[:, 0]


def decile_rule(feature: np.ndarray, label: np.ndarray, typical: Callable[[np.ndarray], np.ndarray]) -> Rule:
    """The curve through what is `typical` of the labels in each decile of the feature."""
    quantiles = np.linspace(0, 1, _GROUPS + 1)[:-1]
    edges = np.unique(np.quantile(feature, quantiles, method="inverted_cdf"))[1:]
    decile = np.searchsorted(edges, feature, side="right")
    groups = [decile == number for number in range(len(edges) + 1)]
    return Rule(
        knots=[feature[group].mean() for group in groups],
        values=[np.atleast_1d(typical(label[group])).tolist() for group in groups],
    )
