"""What every output type provides: reading labels, scoring, measuring and fitting."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import pyarrow as pa

from txnflow.config.data import Column
from txnflow.config.targets import METRICS, Kind
from txnflow.prediction.metrics import Figures, Meter, defined
from txnflow.prediction.rules import Rule, decile_rule

if TYPE_CHECKING:
    from torch import Tensor

Scores = Mapping[str, np.ndarray]
"""By candidate model."""
HeadLink = Literal["identity", "sinh", "exp"]
"""How the network turns its head's output, which is of order one, into a raw output. With `level` from
`initial_state`, `sinh` is level[0] + level[1] * sinh(output), and `exp` is level[1] * exp(output). In both, the
second term is at most level[2] in size."""
_SMALLEST_PROBABILITY = 1e-15


@dataclass(frozen=True)
class OutputType(ABC):
    metric: str
    """The one by which models are selected and compared."""
    classes: list[str] | None = None
    one_signed_mean: float = 0.0
    """For numbers of which all but a few have one sign, their mean in training. Otherwise 0."""

    kind: ClassVar[Kind]
    has_alerts: ClassVar[bool] = False
    """Whether a threshold turns its scores into alerts."""
    is_scalar: ClassVar[bool] = True
    """Whether a score is one number, by which examples can be ranked."""
    has_totals: ClassVar[bool] = False
    """Whether reports compare the sum of its scores with the sum of its labels."""
    charts: ClassVar[tuple[str, ...]]
    """Those that a report draws from its `diagnostics`."""
    missing_incumbent: ClassVar[str]
    """In words, what an example counts as where today's system has no score for it."""

    @classmethod
    def of(cls, metric: str, classes: list[str] | None, one_signed_mean: float) -> "OutputType":
        """From what a target's spec stores."""
        return cls(metric, classes, one_signed_mean)

    @classmethod
    def fitted(
        cls, metric: str | None, find_classes: Callable[[], list[str]], read_labels: Callable[[], np.ndarray]
    ) -> "OutputType":
        """From a target's `metric`, if it names one, and its training labels."""
        return cls(metric or METRICS[cls.kind][0])

    @property
    def problem(self) -> str | None:
        """Why its metric does not suit the labels, and the cure."""
        return None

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

    def prediction_columns(self, score: np.ndarray) -> dict[str, pa.Array]:
        """What an event is told: its score, or its likeliest class and the probability of that."""
        return {"score": pa.array(score)}

    def label_column(self, label: np.ndarray, as_read: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        """The labels as predictions.parquet has them."""
        return pa.array(label)

    # Measuring

    @abstractmethod
    def meter(self, label: np.ndarray, score: np.ndarray, entity: np.ndarray) -> Meter:
        """A function that gives all of its metrics, each as [resamples], from weights [entities, resamples].

        `entity` numbers each example's entity from 0.
        """

    def figures(self, label: np.ndarray, score: np.ndarray, weights: np.ndarray | None = None) -> Figures:
        """All of its metrics, without intervals."""
        entity = np.zeros(len(label), np.int32) if weights is None else np.arange(len(label))
        measured = self.meter(label, score, entity)(np.ones((1, 1)) if weights is None else weights[:, None])
        return {name: defined(values[0]) for name, values in measured.items()}

    def confidence(self, label: np.ndarray, score: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """If it predicts a class: each prediction's probability, and whether it is right."""
        return None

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
        """The network's, element by element and of order one. `scale` is the standard deviation of the labels."""

    @property
    def head_link(self) -> HeadLink:
        return "identity"

    def training_targets(self, label: np.ndarray) -> np.ndarray:
        """[..., width] from labels."""
        return label[..., None]

    def correlates(self, label: np.ndarray) -> np.ndarray:
        """[examples, columns] with which a useful feature would be correlated: here, the label's rank."""
        ordered = np.sort(label)
        return (np.searchsorted(ordered, label) + np.searchsorted(ordered, label, side="right"))[:, None] / 2

    @abstractmethod
    def initial_state(self, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A new head's `bias` and `level`, with which it starts at the labels' base rates, median or mean.

        `level` has the three constants of `head_link`: a centre, a unit and a limit. For classes they are all 0.
        """

    @abstractmethod
    def lightgbm_parameters(self) -> dict[str, Any]: ...

    def lightgbm_labels(self, label: np.ndarray) -> np.ndarray:
        """The labels as LightGBM's objective takes them."""
        return label

    def from_lightgbm(self, outputs: np.ndarray) -> np.ndarray:
        """Raw outputs from the sums of LightGBM's trees."""
        return outputs

    def calibration(self, raw: np.ndarray, label: np.ndarray) -> tuple[float, float]:
        """The slope and the intercept that calibrate one model's raw outputs."""
        return 1.0, 0.0

    def recalibration(self, raw: np.ndarray, label: np.ndarray) -> tuple[float, float]:
        """The same for a mixture of calibrated models."""
        return 1.0, 0.0

    # Rules of thumb, as controls

    def typical(self, label: np.ndarray) -> np.ndarray:
        """The best score for an example of which nothing is known."""
        return label.mean()

    def typical_raw(self, label: np.ndarray) -> np.ndarray:
        """The same as a raw output."""
        return self.typical(label)

    def constants(self, label: np.ndarray) -> dict[str, np.ndarray]:
        return {"constant": self.typical(label)}

    def rule(self, feature: np.ndarray, label: np.ndarray) -> Rule:
        """Fitted on a single feature, which has no NaN."""
        return decile_rule(feature, label, self.typical_raw)

    def persistence(self, last: np.ndarray, label: np.ndarray) -> Rule:
        """The same for the arcsinh of the target's own aggregate over the horizon before the cutoff."""
        return self.rule(last, label)


def log_losses(likelihood: np.ndarray) -> np.ndarray:
    return -np.log(likelihood.clip(_SMALLEST_PROBABILITY))


def smoothed_counts(label: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(label.astype(int), minlength=classes) + 0.5
