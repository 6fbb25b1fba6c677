"""Settings that say when a retrained model replaces the champion."""

from pydantic import Field

from txnflow.training.config.values import Section


class PromotionConfig(Section):
    """Retraining compares each new model, the challenger, with the one that has the alias `champion`."""

    enabled: bool = False
    """Whether a better challenger gets the alias. When off, the comparison is only reported."""
    margin: float = Field(0.0, gt=-1, lt=1)
    """By how much average precision it must be better. Below zero, a newer model may be that much worse."""
    confidence: float = Field(0.95, ge=0.5, lt=1)
    """The share of the bootstrap's resamples in which it must be better by the margin."""
    min_frauds: int = Field(10, ge=2)
    """With fewer frauds to compare on, the champion stays."""
