"""The binary output type: a label is 0 or 1, a raw output is a logit, and a score is a probability."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from txnflow.prediction import diagnostics
from txnflow.prediction.calibration import platt_scaling, probability
from txnflow.prediction.metrics import Meter, mean_meter, ranking_meter
from txnflow.prediction.outputs.base import OutputType, Scores, log_losses, smoothed_counts
from txnflow.prediction.rules import Rule

if TYPE_CHECKING:
    from torch import Tensor


def log_loss_meter(label: np.ndarray, score: np.ndarray, entity: np.ndarray) -> Meter:
    return mean_meter({"log_loss": log_losses(np.where(label == 1, score, 1 - score))}, entity)


class Binary(OutputType):
    kind = "binary"
    has_alerts = True
    charts = ("precision_recall", "calibration", "lift")
    missing_incumbent = "its safest"

    @staticmethod
    def label_sql(read_text: Callable[[], str], read_yes_or_no: Callable[[], str]) -> dict[str, str]:
        label = read_yes_or_no()
        return {"answer": f"{label}::VARCHAR", "label": f"{label}::DOUBLE"}

    def label_in_words(self, label: float, as_read: str) -> str:
        return "positive" if label else "negative"

    def link(self, raw: np.ndarray) -> np.ndarray:
        return probability(raw)

    def label_column(self, label: np.ndarray, as_read: pa.ChunkedArray) -> pa.Array:
        return pa.array(label.astype(np.int8))

    def meter(self, label: np.ndarray, score: np.ndarray, entity: np.ndarray) -> Meter:
        ranking = ranking_meter(label, score, entity)
        log_loss = log_loss_meter(label, score, entity)
        return lambda weights: ranking(weights) | log_loss(weights)

    def informative(self, label: np.ndarray) -> np.ndarray:
        """The examples of the rarer class."""
        rarer_class = 1 if label.sum() < len(label) / 2 else 0
        return label == rarer_class

    def diagnostics(
        self, label: np.ndarray, scores: Scores, selected: str, amount: np.ndarray | None
    ) -> dict[str, Any]:
        return {
            "curves": {name: diagnostics.curve(label, score, amount) for name, score in scores.items()},
            "calibration": {name: diagnostics.calibration_bins(label, score) for name, score in scores.items()},
            "deciles": {name: diagnostics.deciles(label, score) for name, score in scores.items()},
        }

    def incumbent_scores(self, column: pa.ChunkedArray) -> np.ndarray:
        """A missing value ranks lowest."""
        return column.fill_null((pc.min(column).as_py() or 0) - 1).to_numpy()

    def losses(self, raw: np.ndarray, label: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, np.where(label == 1, -raw, raw))

    def training_losses(self, raw: "Tensor", targets: "Tensor", scale: float) -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(raw, targets, reduction="none")

    def initial_state(self, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.typical_raw(label), np.zeros(3)

    def lightgbm_parameters(self) -> dict[str, Any]:
        return {"objective": "binary", "metric": "binary_logloss"}

    def calibration(self, raw: np.ndarray, label: np.ndarray) -> tuple[float, float]:
        return platt_scaling(raw, label)

    recalibration = calibration

    def typical_raw(self, label: np.ndarray) -> np.ndarray:
        return np.diff(np.log(smoothed_counts(label, 2)))

    def rule(self, feature: np.ndarray, label: np.ndarray) -> Rule:
        """A logistic curve, which keeps the feature's ranking."""
        sign = 1 if ((feature - feature.mean()) * label).sum() >= 0 else -1
        slope, intercept = platt_scaling(sign * feature, label)
        return Rule(knots=[0, 1], values=[[intercept], [intercept + sign * slope]])
