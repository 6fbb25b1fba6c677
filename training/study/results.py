"""What a study found: results.json."""

from typing import Any

from pydantic import BaseModel

from txnflow.training.evaluation.results import Counts, Estimate
from txnflow.training.features.periods import Periods
from txnflow.training.store.files import Document


class Spread(BaseModel):
    """Over the runs in which the figure is defined."""

    runs: int
    mean: float | None = None
    deviation: float | None = None
    lowest: float | None = None
    highest: float | None = None


class Gain(Estimate):
    """The mean gain in average precision of one arm over another, with the same fold, seed and labels."""

    arm: str
    over: str
    wins: int
    pairs: int


class Budget(BaseModel):
    label_share: float
    arms: dict[str, dict[str, Spread]]
    """Each test metric of `shipped`, the three arms, and the controls' networks."""
    gains: list[Gain]

    def gain(self, arm: str, over: str) -> Gain | None:
        return next((gain for gain in self.gains if (gain.arm, gain.over) == (arm, over)), None)


class FoldResult(BaseModel):
    periods: Periods
    counts: Counts | None
    average_precision: dict[str, Spread]
    """At the largest label budget."""


class Candidate(BaseModel):
    settings: list[str]
    validation: Spread
    chosen: bool


class TrialResult(BaseModel):
    fold: int
    seed: int
    label_share: float
    variant: str
    run: str
    shipped: str
    average_precision: dict[str, float | None]


class StudyResults(Document):
    settings: dict[str, Any]
    """What was chosen from the grid."""
    grid: list[Candidate]
    budgets: list[Budget]
    """From the fewest labels to the most."""
    folds: list[FoldResult]
    trials: list[TrialResult]
    left_out: dict[str, str]
    """Why each of these trials gave no result."""
    warnings: list[str]
