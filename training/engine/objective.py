"""What the loop needs to know about the thing it trains."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from txnflow.training.engine.world import World
from txnflow.training.features.sampling import Draw, Sampler, generator
from txnflow.training.features.windows import ScoringWindows, spans
from txnflow.training.model.networks import Batch, Network

SAMPLES = 20


class Objective(Protocol):
    network: Network
    sampler: Sampler
    parts: list[str]
    """The names of the losses, whose mean is trained on."""
    monitor: str
    """The validation metric that picks the best step."""
    higher_is_better: bool
    sets: dict[str, "EvaluationSet"]
    """The rows that `evaluate` measures, by period."""

    def weights(self, rows: np.ndarray) -> np.ndarray:
        """For [windows, length] rows, 1 where there is a target and else 0."""

    def arrays(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The inputs and `targets` of these rows."""

    def losses(self, batch: Batch) -> Tensor:
        """[parts]: each loss, summed over the batch by its `weights`."""

    def evaluate(self, period: str, world: World) -> dict[str, float]:
        """The metrics of `train` or `validation`, the same on every rank."""

    def samples(self) -> list[dict[str, object]]:
        """Some validation predictions beside the truth."""

    def baselines(self) -> dict[str, float]:
        """The metrics of naive predictors, to compare with."""


@dataclass(frozen=True)
class EvaluationSet:
    """The same rows at every validation, weighted to stand for their whole period."""

    rows: np.ndarray
    weights: np.ndarray

    @classmethod
    def draw(cls, windows: ScoringWindows, most: int | None, seed: int, rare: np.ndarray) -> "EvaluationSet":
        """At most `most` windows. Those that hold a `rare` row may fill half of them."""
        is_rare = np.searchsorted(rare, windows.end) > np.searchsorted(rare, windows.first)
        strata = [np.flatnonzero(is_rare), np.flatnonzero(~is_rare)]
        most = len(windows) if most is None else max(most, 2)
        rare_count = min(len(strata[0]), max(most // 2, most - len(strata[1])))
        weights, random = np.zeros(len(windows)), generator(seed, Draw.EVALUATION)
        for stratum, count in zip(strata, (rare_count, min(len(strata[1]), most - rare_count)), strict=True):
            weights[random.choice(stratum, count, replace=False)] = len(stratum) / max(count, 1)
        chosen = windows[weights > 0]
        return cls(spans(chosen.first, chosen.end), np.repeat(weights[weights > 0], chosen.end - chosen.first))


def most_windows(batches: int | None, batch_size: int) -> int | None:
    return None if batches is None else batches * batch_size
