"""The multiclass output type: a label is a place in `classes`, and a score has a probability for each class."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import log_softmax, softmax

from txnflow.config.data import Column
from txnflow.config.targets import METRICS
from txnflow.prediction import diagnostics
from txnflow.prediction.metrics import Meter, MetricDraws, macro_f1_meter, mean_meter, ratio
from txnflow.prediction.outputs.base import OutputType, Scores, log_losses, smoothed_counts

if TYPE_CHECKING:
    from torch import Tensor

UNSEEN = -1
"""The label of an event whose class training did not see. It counts as a miss."""
_COMMON_CLASSES = 100
"""Features are correlated with so many classes at most, and a confusion matrix is stored for no more."""


class Multiclass(OutputType):
    kind = "multiclass"
    is_scalar = False
    charts = ("confidence",)
    missing_incumbent = "misses"

    @staticmethod
    def columns_to_parse(label: Column, others: list[Column]) -> list[Column]:
        """An incumbent names a class, so it is text."""
        return [column._replace(is_number=False) for column in others]

    @staticmethod
    def label_sql(read_text: Callable[[], str], read_yes_or_no: Callable[[], str]) -> dict[str, str]:
        """The classes are numbered later, when all of them are known."""
        return {"answer": read_text(), "label": "NULL::DOUBLE"}

    @classmethod
    def fitted(
        cls, metric: str | None, find_classes: Callable[[], list[str]], read_labels: Callable[[], np.ndarray]
    ) -> OutputType:
        return cls(metric or METRICS[cls.kind][0], find_classes())

    @property
    def width(self) -> int:
        return len(self.classes or ())

    def link(self, raw: np.ndarray) -> np.ndarray:
        return softmax(raw, axis=1)

    def explained(self, raw: np.ndarray, raw_of_the_example: np.ndarray) -> np.ndarray:
        """The log probability of the example's likeliest class."""
        return -self.losses(raw, raw_of_the_example.argmax(axis=1))

    def sort_keys(self, score: np.ndarray) -> np.ndarray:
        """They order examples by their likeliest class, and then by its probability."""
        return score.argmax(axis=1) + score.max(axis=1)

    def readable(self, values: np.ndarray) -> np.ndarray:
        return np.array(self.classes)[values.argmax(axis=1) if values.ndim > 1 else values.astype(int)]

    def prediction_columns(self, score: np.ndarray) -> dict[str, pa.Array]:
        prediction = pa.array(self.classes, pa.string()).take(score.argmax(axis=1))
        return {"prediction": prediction, "probability": pa.array(score.max(axis=1))}

    def label_column(self, label: np.ndarray, as_read: pa.ChunkedArray) -> pa.ChunkedArray:
        return as_read

    def meter(self, label: np.ndarray, score: np.ndarray, entity: np.ndarray) -> Meter:
        """The log loss leaves out unseen classes, for which it would be infinite."""
        is_seen = label != UNSEEN
        likelihood = score[np.arange(len(label)), label.astype(int)] * is_seen
        prediction = np.where(score.any(axis=1), score.argmax(axis=1), UNSEEN)
        is_right = (prediction == label) & is_seen
        is_in_top_3 = is_right | ((likelihood > 0) & ((score >= likelihood[:, None]).sum(axis=1) <= 3))
        terms = {"accuracy": is_right, "top_3": is_in_top_3, "loss": log_losses(likelihood) * is_seen, "seen": is_seen}
        mean_of_terms = mean_meter(terms, entity)
        macro_f1 = macro_f1_meter(label, prediction, is_right, entity)

        def measure(weights: np.ndarray) -> MetricDraws:
            means = mean_of_terms(weights)
            figures = {"accuracy": means["accuracy"], "log_loss": ratio(means["loss"], means["seen"])}
            return figures | macro_f1(weights) | {"top_3_accuracy": means["top_3"]}

        return measure

    def confidence(self, label: np.ndarray, score: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return score.max(axis=1), score.argmax(axis=1) == label

    def diagnostics(
        self, label: np.ndarray, scores: Scores, selected: str, amount: np.ndarray | None
    ) -> dict[str, Any]:
        confidence = {
            name: diagnostics.deciles(1.0 * (score.argmax(axis=1) == label), score.max(axis=1))
            for name, score in scores.items()
        }
        is_seen = label != UNSEEN
        matrix = diagnostics.confusion_matrix(label[is_seen], scores[selected].argmax(axis=1)[is_seen], self.width)
        return {
            "confidence": confidence,
            "confusion": matrix.tolist() if self.width <= _COMMON_CLASSES else [],
            "confusions": diagnostics.commonest_confusions(matrix, self.classes or []),
        }

    def incumbent_scores(self, column: pa.ChunkedArray) -> np.ndarray:
        """The column names a class. A missing or unknown one counts as a miss."""
        places = pc.index_in(column.cast(pa.string()), pa.array(self.classes)).fill_null(-1).to_numpy()
        return 1.0 * self.training_targets(places)

    def losses(self, raw: np.ndarray, label: np.ndarray) -> np.ndarray:
        return -log_softmax(raw, axis=1)[np.arange(len(label)), label.astype(int)]

    def training_losses(self, raw: "Tensor", targets: "Tensor", scale: float) -> "Tensor":
        return -raw.log_softmax(-1) * targets

    def training_targets(self, label: np.ndarray) -> np.ndarray:
        return label[..., None] == np.arange(self.width)

    def correlates(self, label: np.ndarray) -> np.ndarray:
        commonest = np.argsort(-smoothed_counts(label, self.width), kind="stable")[:_COMMON_CLASSES]
        return 1.0 * (label[..., None] == np.sort(commonest))

    def initial_state(self, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_counts = np.log(smoothed_counts(label, self.width))
        return log_counts - log_counts.mean(), np.zeros(3)

    def lightgbm_parameters(self) -> dict[str, Any]:
        return {"objective": "multiclass", "metric": "multi_logloss", "num_class": self.width}

    def calibration(self, raw: np.ndarray, label: np.ndarray) -> tuple[float, float]:
        """Temperature scaling."""
        from scipy.optimize import minimize_scalar  # slow to import, and scoring does not need it

        def loss(slope: float) -> float:
            return self.losses(slope * raw, label).sum() + (slope - 1) ** 2

        return round(minimize_scalar(loss, bounds=(1e-3, 10)).x, 4), 0.0

    def typical(self, label: np.ndarray) -> np.ndarray:
        counts = smoothed_counts(label, self.width)
        return counts / counts.sum()

    def typical_raw(self, label: np.ndarray) -> np.ndarray:
        return np.log(self.typical(label))
