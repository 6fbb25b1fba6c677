"""Short lists: a model of many classes scores a few likely candidates for each example, as a reranker does.

A short list is the last columns of a feature table. It has a slot for each candidate, with its class and its
statistics, and a last slot for all other classes together. One small model scores every slot, so its cost does not
grow with the number of classes, and what it learns about one class holds for all.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import BaseModel

from txnflow.features.spec import FeatureSpec, Trait

if TYPE_CHECKING:
    from torch import Tensor

_Table = TypeVar("_Table", np.ndarray, "Tensor")
CLASS = "{class}"
"""In a description, it stands for the name of a candidate's class."""
_CANDIDATES = 11
_SMALLEST_PROBABILITY = 1e-7


class Statistic(NamedTuple):
    """Something that each class has. The slot of the other classes gets the sum of theirs."""

    feature: FeatureSpec
    values: np.ndarray
    """[examples, classes]."""
    scale: Callable[[np.ndarray], np.ndarray]


def log_probability(probability: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probability, _SMALLEST_PROBABILITY))


class ShortList(BaseModel):
    prior: list[float]
    """Each class's share of the training labels."""
    candidates: int
    statistics: int
    """For each slot. The first is the log probability by which the candidates were chosen."""

    @classmethod
    def of(cls, prior: np.ndarray, statistics: int) -> Self:
        return cls(prior=prior.tolist(), candidates=min(len(prior), _CANDIDATES), statistics=statistics)

    @property
    def classes(self) -> int:
        """Their number, which is also the class of the slot for the others."""
        return len(self.prior)

    @property
    def slots(self) -> int:
        return self.candidates + (self.classes > self.candidates)

    @property
    def width(self) -> int:
        """The number of its columns."""
        return self.slots * (1 + self.statistics)

    def features(self, statistics: Sequence[FeatureSpec]) -> list[FeatureSpec]:
        of_slot = [FeatureSpec("class", "class", "the class", traits=(Trait.CANDIDATE_CLASS,)), *statistics]
        slots = [*(f"candidate {number + 1}" for number in range(self.candidates)), "other classes"][: self.slots]
        return [feature._replace(name=f"{slot}: {feature.name}") for slot in slots for feature in of_slot]

    def encode(self, statistics: Sequence[Statistic]) -> np.ndarray:
        """[examples, width]. The candidates are the classes with the most of the first statistic."""
        chosen = np.argsort(-statistics[0].values, axis=1, kind="stable")[:, : self.candidates]
        columns = [np.column_stack([chosen, np.full(len(chosen), self.classes)])]
        for statistic in statistics:
            values = np.take_along_axis(statistic.values, chosen, axis=1)
            others = np.maximum(statistic.values.sum(axis=1) - values.sum(axis=1), 0)
            columns.append(statistic.scale(np.column_stack([values, others])))
        return np.stack(columns, axis=-1, dtype=np.float32)[:, : self.slots].reshape(len(chosen), self.width)

    def split(self, features: _Table) -> tuple[_Table, _Table]:
        """A table's other columns, and its [examples, slots, class and statistics]."""
        slots = features[:, -self.width :].reshape(len(features), self.slots, 1 + self.statistics)
        return features[:, : -self.width], slots

    def rows(self, features: np.ndarray) -> np.ndarray:
        """[examples * slots, columns]: the table's other columns, followed by those of one slot."""
        shared, slots = self.split(features)
        return np.column_stack([shared.repeat(self.slots, axis=0), slots.reshape(-1, slots.shape[-1])])

    def row_names(self, names: Sequence[str]) -> list[str]:
        """The columns of `rows`, from those of the table."""
        of_first_slot = names[-self.width :][: 1 + self.statistics]
        return [*names[: -self.width], *(name.replace("candidate 1", "candidate", 1) for name in of_first_slot)]

    def is_true(self, features: np.ndarray, label: np.ndarray) -> np.ndarray:
        """[examples, slots]: which slot holds the label."""
        classes = self.split(features)[1][..., 0]
        is_named = classes == label[:, None]
        return is_named | ((classes == self.classes) & ~is_named.any(axis=1, keepdims=True))

    def spread(self, features: np.ndarray, log_probabilities: np.ndarray) -> np.ndarray:
        """[examples, classes] from [examples, slots]. The other classes divide their slot's by their priors."""
        chosen = self.split(features)[1][:, : self.candidates, 0].astype(np.int64)
        prior = np.array(self.prior)
        of_others = log_probabilities[:, -1] - log_probability(1 - prior[chosen].sum(axis=1))
        logits = of_others[:, None] + np.log(prior)
        np.put_along_axis(logits, chosen, log_probabilities[:, : self.candidates], axis=1)
        return logits

    def levelled(self, features: np.ndarray) -> np.ndarray:
        """The table with every slot like its last candidate's, so that nothing speaks for any class."""
        shared, slots = self.split(features)
        return np.column_stack([shared, np.tile(slots[:, self.candidates - 1], self.slots)])
