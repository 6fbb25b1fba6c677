"""A model of when entities are active and when they leave for good, fitted without labels.

It is the modified BG/NBD model (MBG/NBD) on active days. Each entity has a rate of its own, drawn from a gamma
distribution, and a chance of leaving after each active day, drawn from a beta distribution.
Its estimates keep their meaning however long a history grows, which counts and recency do not.
"""

from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel
from scipy.special import betaln, gammaln

from txnflow.features.cutoff_histories import Histories

_PRIOR_SPREAD = 3.0
"""Of the parameters' logarithms. It keeps them finite where nobody leaves, or all entities are alike."""


class Activity(NamedTuple):
    """All that the model reads of each example. The ages are in days, and NaN without events."""

    repeats: np.ndarray
    """The active days after the first."""
    tenure: np.ndarray
    recency: np.ndarray

    @classmethod
    def of(cls, history: Histories) -> Self:
        days = history.day_ages
        return cls((days.count - 1).clip(0), days.earliest(), days.latest())


class LifetimeModel(BaseModel):
    rate_shape: float
    rate_days: float
    """Rates, in active days a day, have the mean `rate_shape / rate_days`."""
    leaving: float
    staying: float
    """Chances of leaving have the mean `leaving / (leaving + staying)`."""
    horizon_days: float
    """How far ahead it predicts."""

    @classmethod
    def fit(cls, histories: Histories, horizon_days: float) -> "LifetimeModel":
        """By maximum likelihood with a weak prior, from one example of each entity."""
        from scipy.optimize import minimize  # slow to import, and scoring does not need it

        columns = np.concatenate([np.stack(Activity.of(chunk)) for chunk in histories.chunks()], axis=1)
        activity = Activity(*columns[:, ~np.isnan(columns).any(axis=0)])
        usual_gap = (activity.tenure.sum() + 1) / (activity.repeats.sum() + 1)
        start = np.log([1, usual_gap, 1, 10])

        def with_parameters(values: np.ndarray) -> LifetimeModel:
            rate_shape, rate_days, leaving, staying = values.tolist()
            return cls(
                rate_shape=rate_shape, rate_days=rate_days, leaving=leaving, staying=staying, horizon_days=horizon_days
            )

        def loss(logs: np.ndarray) -> float:
            prior = (((logs - start) / _PRIOR_SPREAD) ** 2).sum() / 2
            return float(prior - with_parameters(np.exp(logs))._log_likelihood(activity).sum())

        simplex = start + np.eye(5, 4)
        best = minimize(
            loss, start, method="Nelder-Mead", options={"initial_simplex": simplex, "xatol": 0.01, "fatol": 0.01}
        )
        return with_parameters(np.exp(best.x))

    def log_odds_of_leaving(self, activity: Activity) -> np.ndarray:
        """That the entity has left for good."""
        repeats, tenure, recency = activity
        silence = np.log((self.rate_days + tenure) / (self.rate_days + tenure - recency))
        return np.log(self.leaving / (self.staying + repeats)) + (self.rate_shape + repeats) * silence

    def rate(self, activity: Activity) -> np.ndarray:
        """The expected active days a day, if the entity has not left."""
        return (self.rate_shape + activity.repeats) / (self.rate_days + activity.tenure)

    def log_expected_days(self, activity: Activity) -> np.ndarray:
        """The active days in the horizon. It neglects that the entity may leave in that time."""
        return self._log_chance_of_staying(activity) + np.log(self.rate(activity) * self.horizon_days)

    def log_odds_of_silence(self, activity: Activity) -> np.ndarray:
        """That the horizon has no active day."""
        repeats, tenure, _ = activity
        log_silent_stay = -(self.rate_shape + repeats) * np.log1p(self.horizon_days / (self.rate_days + tenure))
        with np.errstate(invalid="ignore"):  # of examples without events
            return np.logaddexp(self.log_odds_of_leaving(activity), log_silent_stay) - np.log(
                -np.expm1(log_silent_stay)
            )

    def _log_chance_of_staying(self, activity: Activity) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return -np.logaddexp(0, self.log_odds_of_leaving(activity))

    def _log_likelihood(self, activity: Activity) -> np.ndarray:
        shape = self.rate_shape + activity.repeats
        of_rate = gammaln(shape) - shape * np.log(self.rate_days + activity.tenure)
        of_rate -= gammaln(self.rate_shape) - self.rate_shape * np.log(self.rate_days)
        of_staying = betaln(self.leaving, self.staying + activity.repeats + 1) - betaln(self.leaving, self.staying)
        return of_rate + of_staying - self._log_chance_of_staying(activity)
