"""The stored data of a report's charts. The command line reads it, so this module does not import numpy."""

from pydantic import BaseModel


class Curve(BaseModel):
    """Points of a precision-recall curve, from the highest score down."""

    alerts: list[int]
    frauds: list[int]
    """The positives among those alerts."""
    money: list[float] | None
    """The share of the positives' amount that is caught."""


class CalibrationBin(BaseModel):
    events: int
    frauds: int
    """The positives among those examples."""
    mean_score: float


class Decile(BaseModel):
    """A tenth of the test examples by score, with its mean score and mean label."""

    examples: int
    score: float
    label: float
    residuals: tuple[float, float, float]
    """The quartiles of the label minus the score."""


class Confusion(BaseModel):
    """Test examples of one class that were taken for another."""

    label: str
    prediction: str
    examples: int
    of: int
    """All test examples of the true class."""
