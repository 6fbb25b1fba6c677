"""The output types: binary, multiclass and regression. All that depends on a task's kind is here.

A model gives *raw* outputs: a logit, [examples, classes] logits, or a number. The link turns them into *scores*.
A label is 0 or 1, a class's place in `classes`, or a number.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import log_softmax, softmax

from txnflow.config.data import Column
from txnflow.config.targets import Kind
from txnflow.prediction import diagnostics
from txnflow.prediction.calibration import platt_scaling, probability
from txnflow.prediction.metrics import Figures, Meter, MetricDraws, defined, mean_meter, ranking_meter, ratio

if TYPE_CHECKING:
    from torch import Tensor

Scores = Mapping[str, np.ndarray]
"""By candidate model."""
_SMALLEST_PROBABILITY = 1e-15
_RULE_GROUPS = 10


@dataclass(frozen=True)
class OutputType(ABC):
    metric: str
    """The one by which models are selected and compared."""
    classes: list[str] | None = None

    kind: ClassVar[Kind]
    has_alerts: ClassVar[bool] = False
    """Whether a threshold turns its scores into alerts."""
    is_scalar: ClassVar[bool] = True
    """Whether a score is one number, by which examples can be ranked."""
    charts: ClassVar[tuple[str, ...]]
    """Those that a report draws from its `diagnostics`."""
    missing_incumbent: ClassVar[str]
    """In words, what an example counts as where today's system has no score for it."""

    @property
    def width(self) -> int:
        """The number of raw outputs for an example."""
        return 1

    # Reading a label file

    @staticmethod
    def columns_to_parse(label: Column, others: list[Column]) -> list[Column]:
        """Which columns are parsed as any number or category is. A number among `others` is an incumbent's score."""
        return others

    @staticmethod
    @abstractmethod
    def label_sql(read_text: Callable[[], str], read_yes_or_no: Callable[[], str]) -> dict[str, str]:
        """SQL for `answer`, which is the label as text, and for `label` unless that is among `columns_to_parse`."""

    @staticmethod
    def fit_classes(find_classes: Callable[[], list[str]]) -> list[str] | None:
        """Its `classes`, if its labels are names."""
        return None

    def label_in_words(self, label: float, as_read: str) -> str:
        return as_read

    # Scoring

    @abstractmethod
    def link(self, raw: np.ndarray) -> np.ndarray: ...

    def explained(self, raw: np.ndarray, raw_of_the_example: np.ndarray) -> np.ndarray:
        """The one number that reasons explain. `raw` is the output for an example with some features changed."""
        return raw

    def sort_keys(self, score: np.ndarray) -> np.ndarray:
        """One number for each example, whose distribution stands for that of the scores."""
        return score

    def readable(self, values: np.ndarray) -> np.ndarray:
        """Labels or scores as a person would read them."""
        return values.round(4)

    def label_column(self, label: np.ndarray, as_read: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        """The labels as predictions.parquet has them."""
        return pa.array(label)

    # Measuring

    @abstractmethod
    def meter(self, label: np.ndarray, score: np.ndarray, entity: np.ndarray) -> Meter:
        """All of its metrics."""

    def figures(self, label: np.ndarray, score: np.ndarray, weights: np.ndarray | None = None) -> Figures:
        """All of its metrics, without intervals."""
        entity = np.zeros(len(label), np.int32) if weights is None else np.arange(len(label))
        measured = self.meter(label, score, entity)(np.ones((1, 1)) if weights is None else weights[:, None])
        return {name: defined(values[0]) for name, values in measured.items()}

    def informative(self, label: np.ndarray) -> np.ndarray:
        """Which examples carry the evidence. Samples keep them first, and uncertainty depends on their number."""
        return np.ones(len(label), bool)

    @abstractmethod
    def diagnostics(
        self, label: np.ndarray, scores: Scores, selected: str, amount: np.ndarray | None
    ) -> dict[str, Any]:
        """The fields of `Details` that its charts are drawn from."""

    @abstractmethod
    def incumbent_scores(self, column: pa.ChunkedArray) -> np.ndarray:
        """The scores of today's system, from a column that may have missing values."""

    # Fitting

    @abstractmethod
    def losses(self, raw: np.ndarray, label: np.ndarray) -> np.ndarray:
        """Each example's loss."""

    @abstractmethod
    def training_losses(self, raw: "Tensor", targets: "Tensor", scale: float) -> "Tensor":
        """The same for the network, element by element. `scale` is the standard deviation of the labels."""

    def training_targets(self, label: np.ndarray) -> np.ndarray:
        """[..., width] from labels."""
        return label[..., None]

    def correlates(self, label: np.ndarray) -> np.ndarray:
        """[examples, columns] with which a useful feature would be correlated: here, the label's rank."""
        ordered = np.sort(label)
        return (np.searchsorted(ordered, label) + np.searchsorted(ordered, label, side="right"))[:, None] / 2

    @abstractmethod
    def initial_state(self, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `bias` and the `level` with which a new head starts at the labels' base rates or median."""

    @abstractmethod
    def lightgbm_parameters(self) -> dict[str, Any]: ...

    def calibration(self, raw: np.ndarray, label: np.ndarray) -> tuple[float, float]:
        """The slope and the intercept that calibrate one model's raw outputs."""
        return 1.0, 0.0

    def recalibration(self, raw: np.ndarray, label: np.ndarray) -> tuple[float, float]:
        """The same for a mixture of calibrated models."""
        return 1.0, 0.0

    # Rules of thumb, as baselines

    def typical(self, label: np.ndarray) -> np.ndarray:
        """The best score for an example of which nothing is known."""
        return label.mean()

    def constants(self, label: np.ndarray) -> dict[str, np.ndarray]:
        return {"constant": self.typical(label)}

    def rule(self, train_feature: np.ndarray, label: np.ndarray, feature: np.ndarray) -> np.ndarray:
        """Scores from a single feature: what is typical of the training examples in its decile."""
        quantiles = np.linspace(0, 1, _RULE_GROUPS + 1)[:-1]
        edges = np.unique(np.quantile(train_feature, quantiles, method="inverted_cdf"))[1:]
        groups = np.searchsorted(edges, train_feature, side="right")
        typical = np.array([self.typical(label[groups == group]) for group in range(len(edges) + 1)])
        return typical[np.searchsorted(edges, feature, side="right")]

    def persistence(self, train_last: np.ndarray, label: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Scores from the target's own aggregate over the horizon before the cutoff, which may be NaN."""
        return self.rule(np.arcsinh(np.nan_to_num(train_last)), label, np.arcsinh(np.nan_to_num(last)))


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
        means = mean_meter({"log_loss": _log_loss(np.where(label == 1, score, 1 - score))}, entity)
        return lambda weights: ranking(weights) | means(weights)

    def informative(self, label: np.ndarray) -> np.ndarray:
        """The examples of the rarer class."""
        return label == (2 * label.sum() < len(label))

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
        return np.diff(np.log(_smoothed_counts(label, 2))), np.zeros(3)

    def lightgbm_parameters(self) -> dict[str, Any]:
        return {"objective": "binary", "metric": "binary_logloss"}

    def calibration(self, raw: np.ndarray, label: np.ndarray) -> tuple[float, float]:
        return platt_scaling(raw, label)

    recalibration = calibration

    def rule(self, train_feature: np.ndarray, label: np.ndarray, feature: np.ndarray) -> np.ndarray:
        """A logistic curve, which keeps the feature's ranking."""
        sign = 1 if train_feature[label == 1].mean() >= train_feature[label == 0].mean() else -1
        slope, intercept = platt_scaling(sign * train_feature, label)
        return probability(intercept + slope * (sign * feature))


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

    @staticmethod
    def fit_classes(find_classes: Callable[[], list[str]]) -> list[str]:
        return find_classes()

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

    def label_column(self, label: np.ndarray, as_read: pa.ChunkedArray) -> pa.ChunkedArray:
        return as_read

    def meter(self, label: np.ndarray, score: np.ndarray, entity: np.ndarray) -> Meter:
        log_loss = _log_loss(score[np.arange(len(label)), label.astype(int)])
        is_right = (score.argmax(axis=1) == label) & score.any(axis=1)
        return mean_meter({"accuracy": is_right, "log_loss": log_loss}, entity)

    def diagnostics(
        self, label: np.ndarray, scores: Scores, selected: str, amount: np.ndarray | None
    ) -> dict[str, Any]:
        confidence = {
            name: diagnostics.deciles(1.0 * (score.argmax(axis=1) == label), score.max(axis=1))
            for name, score in scores.items()
        }
        return {"confidence": confidence, "confusion": diagnostics.confusion_matrix(label, scores[selected])}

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
        return 1.0 * self.training_targets(label)

    def initial_state(self, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_counts = np.log(_smoothed_counts(label, self.width))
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
        counts = _smoothed_counts(label, self.width)
        return counts / counts.sum()


class Regression(OutputType):
    """With the metric `mae` it predicts the median, and otherwise the mean."""

    kind = "regression"
    charts = ("lift", "residuals")
    missing_incumbent = "its mean"

    @staticmethod
    def columns_to_parse(label: Column, others: list[Column]) -> list[Column]:
        return [*others, label._replace(is_number=True)]

    @staticmethod
    def label_sql(read_text: Callable[[], str], read_yes_or_no: Callable[[], str]) -> dict[str, str]:
        return {"answer": read_text()}

    def link(self, raw: np.ndarray) -> np.ndarray:
        return raw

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
        return errors.abs() if self.metric == "mae" else errors.square()

    def initial_state(self, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        deviations = np.abs(label - np.median(label))
        return np.zeros(1), np.array([np.median(label), deviations.mean(), 2 * deviations.max()])

    def lightgbm_parameters(self) -> dict[str, Any]:
        loss = "l1" if self.metric == "mae" else "l2"
        return {"objective": loss, "metric": loss, "max_delta_step": 0, "lambda_l2": 1.0}

    def typical(self, label: np.ndarray) -> np.ndarray:
        return np.median(label) if self.metric == "mae" else label.mean()

    def constants(self, label: np.ndarray) -> dict[str, np.ndarray]:
        return super().constants(label) | {"zero": np.zeros(())}

    def persistence(self, train_last: np.ndarray, label: np.ndarray, last: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(last), self.typical(label), last)


OUTPUT_TYPES: dict[str, type[OutputType]] = {"binary": Binary, "multiclass": Multiclass, "regression": Regression}


def score_column(scores: np.ndarray) -> pa.Array:
    """A vector for each example becomes a list."""
    if scores.ndim == 1:
        return pa.array(scores)
    return pa.FixedSizeListArray.from_arrays(pa.array(scores.reshape(-1)), scores.shape[1])


def score_array(column: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_fixed_size_list(column.type):
        return column.combine_chunks().flatten().to_numpy().reshape(-1, column.type.list_size)
    return column.to_numpy()


def _log_loss(likelihood: np.ndarray) -> np.ndarray:
    return -np.log(likelihood.clip(_SMALLEST_PROBABILITY))


def _smoothed_counts(label: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(label.astype(int), minlength=classes) + 0.5
