"""What a training stage recorded, as the report shows it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from txnflow.store.progress import Progress, TrainingSummary


@dataclass(frozen=True)
class FieldLoss:
    """Validation losses in predicting one field of the next event."""

    name: str
    network: float
    most_frequent: float
    same_as_last: float

    @property
    def beats_both(self) -> bool:
        """By a margin, so that a constant field does not count as learnt."""
        return self.network < min(self.most_frequent, self.same_as_last) - 0.01


@dataclass(frozen=True)
class TrainingHistory:
    summary: TrainingSummary
    progress: Progress

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(TrainingSummary.read(folder / "summary.json"), Progress.read(folder / "progress.json"))

    def series(self, metric: str) -> list[tuple[int, float]]:
        points = ((point.step, point.metrics.get(metric)) for point in self.progress.history)
        return [(step, value) for step, value in points if value is not None]

    def field_losses(self, fields: list[str]) -> list[FieldLoss]:
        prefixes = ("validation/loss", "baseline/most_frequent", "baseline/same_as_last")
        losses = self.summary.metrics
        return [
            FieldLoss(name, *(losses[f"{prefix}/{name}"] for prefix in prefixes))
            for name in fields
            if all(f"{prefix}/{name}" in losses for prefix in prefixes)
        ]
