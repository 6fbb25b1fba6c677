"""The regression output type: a label, a raw output and a score are all numbers in one unit."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from txnflow.config.data import Column
from txnflow.prediction import diagnostics
from txnflow.prediction.metrics import Meter, MetricDraws, mean_meter, ratio
from txnflow.prediction.outputs.base import HeadLink, OutputType, Scores
from txnflow.prediction.rules import Rule, decile_rule

if TYPE_CHECKING:
    from torch import Tensor

_Array = TypeVar("_Array", np.ndarray, "Tensor")
DEVIANCE = "tweedie_deviance"
_POWER = 1.25
"""The Tweedie distribution's: a label's variance grows as its mean to this power."""
_SMALLEST_PREDICTION = 1e-3
"""As a share of the mean. The deviance of a prediction of 0 would be infinite."""
_SKEWED_FROM = 0.5
"""The standard deviation over the mean, from which the default metric is the deviance."""
_MAX_OPPOSITE_LABELS = 0.1
_MAX_OPPOSITE_TOTAL = 0.2
"""Labels of the other sign count as exceptions, such as refunds, up to these shares of the labels and of their sum."""
_PERIOD_NOISE = 0.1
"""The share by which a period's total typically differs from what any model could expect."""
_SMOOTH_WITHIN = 0.003
"""In standard deviations. The network's absolute error is rounded off near 0, so that it has a gradient there."""


class Regression(OutputType):
    """With the metric `mae` it predicts the median, and otherwise the mean. A score has the labels' sign."""

    kind = "regression"
    charts = ("lift", "residuals")
    missing_incumbent = "its mean"
    has_totals = True

    @classmethod
    def of(cls, metric: str, classes: list[str] | None, one_signed_mean: float) -> OutputType:
        return (TweedieRegression if metric == DEVIANCE else Regression)(metric, None, one_signed_mean)

    @classmethod
    def fitted(
        cls, metric: str | None, find_classes: Callable[[], list[str]], read_labels: Callable[[], np.ndarray]
    ) -> OutputType:
        label = read_labels()
        mean = _one_signed_mean(label)
        is_skewed = mean != 0 and label.std() > _SKEWED_FROM * abs(mean)
        return cls.of(metric or (DEVIANCE if is_skewed else "rmse"), None, mean)

    @staticmethod
    def columns_to_parse(label: Column, others: list[Column]) -> list[Column]:
        return [*others, label._replace(is_number=True)]

    @staticmethod
    def label_sql(read_text: Callable[[], str], read_yes_or_no: Callable[[], str]) -> dict[str, str]:
        return {"answer": read_text()}

    def link(self, raw: np.ndarray) -> np.ndarray:
        if not self.one_signed_mean:
            return raw
        return np.maximum(raw, 0.0) if self.one_signed_mean > 0 else np.minimum(raw, 0.0)

    def meter(self, label: np.ndarray, score: np.ndarray, entity: np.ndarray) -> Meter:
        errors = score - label
        centred = label - (label.mean() if len(label) else 0)
        terms = {"absolute": np.abs(errors), "squared": errors**2, "label": centred, "label_squared": centred**2}
        mean_of_terms = mean_meter(terms, entity)

        def measure(weights: np.ndarray) -> MetricDraws:
            means = mean_of_terms(weights)
            variance = means["label_squared"] - means["label"] ** 2
            return {
                "mae": means["absolute"],
                "rmse": np.sqrt(means["squared"]),
                "r2": 1 - ratio(means["squared"], variance),
            }

        return measure

    def diagnostics(
        self, label: np.ndarray, scores: Scores, selected: str, amount: np.ndarray | None
    ) -> dict[str, Any]:
        return {"deciles": {name: diagnostics.deciles(label, score) for name, score in scores.items()}}

    def incumbent_scores(self, column: pa.ChunkedArray) -> np.ndarray:
        """A missing value counts as the mean of the others."""
        return column.fill_null(pc.mean(column).as_py() or 0).to_numpy()

    def losses(self, raw: np.ndarray, label: np.ndarray) -> np.ndarray:
        return np.abs(raw - label) ** (1 if self.metric == "mae" else 2)

    def training_losses(self, raw: "Tensor", targets: "Tensor", scale: float) -> "Tensor":
        errors = (raw - targets) / scale
        return (errors.square() + _SMOOTH_WITHIN**2).sqrt() if self.metric == "mae" else errors.square()

    @property
    def head_link(self) -> HeadLink:
        return "sinh"

    def initial_state(self, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        deviations = np.abs(label - np.median(label))
        return np.zeros(1), np.array([np.median(label), deviations.mean(), 2 * deviations.max()])

    def lightgbm_parameters(self) -> dict[str, Any]:
        loss = "l1" if self.metric == "mae" else "l2"
        return {"objective": loss, "metric": loss, "max_delta_step": 0, "lambda_l2": 1.0}

    def calibration(self, raw: np.ndarray, label: np.ndarray) -> tuple[float, float]:
        """A factor that brings the predicted total to the actual one, but for the gap that chance explains.

        Matching it exactly would carry one period's season, or its largest customer, into all later ones.
        """
        score = self.link(raw)
        if self.metric == "mae" or not self.one_signed_mean or score.sum() * label.sum() <= 0:
            return 1.0, 0.0
        factor = label.sum() / score.sum()
        standard_error = np.sqrt(((label - factor * score) ** 2).sum()) / abs(label.sum())
        tolerance = np.exp(np.hypot(standard_error, _PERIOD_NOISE))
        return round(float(np.clip(1, factor / tolerance, factor * tolerance)), 4), 0.0

    recalibration = calibration

    def typical(self, label: np.ndarray) -> np.ndarray:
        return np.median(label) if self.metric == "mae" else label.mean()

    def constants(self, label: np.ndarray) -> dict[str, np.ndarray]:
        return super().constants(label) | {"zero": np.zeros(())}

    def persistence(self, last: np.ndarray, label: np.ndarray) -> Rule:
        """The last period's value itself."""
        return Rule(knots=[0, 1], values=[[0], [1]], link="sinh")


class TweedieRegression(Regression):
    """The mean of amounts that have one sign, many zeros and a long tail, under a log link.

    Unlike the squared error, its loss is not dominated by a few large labels. A label of the other sign counts as 0.
    """

    @property
    def problem(self) -> str | None:
        if self.one_signed_mean:
            return None
        return f"its metric, {DEVIANCE}, needs labels that nearly all have one sign. Take metric: rmse."

    def meter(self, label: np.ndarray, score: np.ndarray, entity: np.ndarray) -> Meter:
        errors = super().meter(label, score, entity)
        # It is in units of these labels' own mean, so that models that were fitted on different labels compare.
        relative_mean = self.lightgbm_labels(label).mean() if len(label) else 0
        measured = replace(self, one_signed_mean=self.one_signed_mean * (relative_mean or 1))
        deviance = mean_meter({DEVIANCE: measured.losses(score, label)}, entity)
        return lambda weights: deviance(weights) | errors(weights)

    def losses(self, raw: np.ndarray, label: np.ndarray) -> np.ndarray:
        predicted = (raw / self.one_signed_mean).clip(_SMALLEST_PREDICTION)
        return _deviance(self.lightgbm_labels(label), predicted)

    def training_losses(self, raw: "Tensor", targets: "Tensor", scale: float) -> "Tensor":
        predicted = (raw / self.one_signed_mean).clamp(min=_SMALLEST_PREDICTION**2)
        return _deviance((targets / self.one_signed_mean).clamp(min=0), predicted)

    @property
    def head_link(self) -> HeadLink:
        return "exp"

    def initial_state(self, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(1), np.array([self.one_signed_mean, self.one_signed_mean, 2 * np.abs(label).max()])

    def lightgbm_parameters(self) -> dict[str, Any]:
        return {"objective": "tweedie", "metric": "tweedie", "tweedie_variance_power": _POWER}

    def lightgbm_labels(self, label: np.ndarray) -> np.ndarray:
        """In units of their mean, so that regularisation does not depend on the currency."""
        return (label / self.one_signed_mean).clip(0)

    def from_lightgbm(self, outputs: np.ndarray) -> np.ndarray:
        return self.one_signed_mean * np.exp(outputs)

    def typical_raw(self, label: np.ndarray) -> np.ndarray:
        """One more label at the mean keeps it from 0."""
        return self.one_signed_mean * (self.lightgbm_labels(label).sum() + 1) / (len(label) + 1)

    def rule(self, feature: np.ndarray, label: np.ndarray) -> Rule:
        """A curve of logarithms, so that it never reaches 0."""
        curve = decile_rule(feature, label, lambda labels: np.log(self.typical_raw(labels) / self.one_signed_mean))
        return Rule(knots=curve.knots, values=curve.values, link="exp", unit=self.one_signed_mean)

    def persistence(self, last: np.ndarray, label: np.ndarray) -> Rule:
        """The value itself would often be 0, which the deviance punishes, and so be too easy to beat."""
        return self.rule(last, label)


def _deviance(actual: _Array, predicted: _Array) -> _Array:
    """Tweedie's unit deviance, which is 0 for an exact prediction."""
    return 2 * (
        actual ** (2 - _POWER) / ((1 - _POWER) * (2 - _POWER))
        - actual * predicted ** (1 - _POWER) / (1 - _POWER)
        + predicted ** (2 - _POWER) / (2 - _POWER)
    )


def _one_signed_mean(label: np.ndarray) -> float:
    if not label.any():
        return 0.0
    mean = float(label.mean())
    is_opposite = label * mean < 0
    has_few_opposite = is_opposite.mean() <= _MAX_OPPOSITE_LABELS
    are_opposite_small = abs(label[is_opposite].sum()) <= _MAX_OPPOSITE_TOTAL * abs(label[~is_opposite].sum())
    return mean if has_few_opposite and are_opposite_small else 0.0
