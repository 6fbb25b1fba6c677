"""The features of a target with a label for each event, and what its label stage writes.

question.json         the target's spec
sequences.arrow       the events, as prepare's file has them
event_examples.arrow  a row per labelled event, in the order of the events
examples.parquet      the same rows as read: id, entity, cutoff (the event's time) and answer (the label as text)
linear.safetensors    the linear model of an event's tokens
features.json         what each feature means
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from txnflow.config.data import DataConfig
from txnflow.features.column_files import create_columns, open_columns
from txnflow.features.cutoffs import BaseTargetSpec
from txnflow.features.feature_groups import event_features
from txnflow.features.label_history import (
    LABEL_REACH,
    EarlierLabels,
    KeyedEvents,
    KnownLabels,
    LabelHistory,
    Subject,
    subjects,
)
from txnflow.features.periods import PERIODS, microseconds
from txnflow.features.prepared import Examples, Sequences
from txnflow.features.short_list import CLASS, Statistic, log_probability
from txnflow.features.spec import LOG_COUNT, ROOT_SHARE, FeatureSpec, Unit, select
from txnflow.features.tokenizer import Tokenizer

EVENT_EXAMPLES = "event_examples.arrow"
USUAL_LABEL = "usual label"
"""The name of the feature that the control reads."""
TOKENS = "the event's own values"
"""The group of what is read straight from an event's tokens."""
_PRIOR_LABELS = 0.5
"""What a less specific subject's labels count as. It is below 1, so they only break ties between classes."""
_CELLS_AT_ONCE = 1 << 17
_MOST_AT_ONCE = 1 << 10


class EventTargetSpec(BaseTargetSpec):
    """Its `context` lists the point-in-time features that it shares with fraud, and then those of its own labels."""

    typical: list[float]
    """The training labels' mean, or each class's share of them."""
    unit: float
    """The size of a label that is a number."""
    labelled_share: float
    """Of the training events."""

    @property
    def delay(self) -> int:
        assert self.target.label_delay is not None
        return microseconds(self.target.label_delay)

    @property
    def reach(self) -> int:
        """No label further back than this before an event changes its score."""
        return LABEL_REACH + self.delay

    def scaled(self, label: np.ndarray) -> np.ndarray:
        """Labels as the linear model learns them, and means of labels as features. Classes stay as they are."""
        return label if self.classes else np.arcsinh(label / self.unit)

    def unscaled(self, value: float) -> float:
        return np.sinh(value) * self.unit


@dataclass(frozen=True)
class LabelledEvents:
    row: np.ndarray
    """[examples] int64: the event's row in the sequences."""
    time: np.ndarray
    entity: np.ndarray
    entity_hash: np.ndarray
    part: np.ndarray
    """[examples] int8: the place in PERIODS."""
    label: np.ndarray
    """[examples] float64: 0 or 1, a number, or the place in `classes`, which is `UNSEEN` for one that they lack."""
    context: np.ndarray

    @classmethod
    def open(cls, folder: Path) -> "LabelledEvents":
        columns = open_columns(folder / EVENT_EXAMPLES)
        return cls(**{field.name: columns[field.name] for field in fields(cls)})

    @classmethod
    def create(
        cls, folder: Path, sequences: Sequences, events: Examples, examples: dict[str, np.ndarray], features: int
    ) -> "LabelledEvents":
        """`examples` has each one's `row`, `part` and `label`. The context is still to be filled in."""
        rows = examples["row"]
        known = {
            "time": sequences.time[rows],
            "entity": sequences.entity[rows],
            "entity_hash": events.entity_hash[rows],
        }
        known |= examples
        layout = {name: values.dtype for name, values in known.items()} | {"context": ("f4", (features,))}
        columns = create_columns(folder / EVENT_EXAMPLES, len(rows), layout)
        for name, values in known.items():
            columns[name][:] = values
        return cls(**columns)

    def of_part(self, part: str) -> np.ndarray:
        return np.flatnonzero(self.part == PERIODS.index(part))


Columns = list[tuple[FeatureSpec, np.ndarray]]


def known_labels_name(subject: str) -> str:
    """That of the feature that counts the labels of "entity" or of a counterparty."""
    return f"{subject}: labels"


@dataclass(frozen=True)
class EventTargetEncoder:
    """It computes a target's features alike in training, batch scoring and the server."""

    spec: EventTargetSpec
    data: DataConfig
    tokenizer: Tokenizer
    shared: Sequence[FeatureSpec]
    """The point-in-time features that every event has."""

    @cached_property
    def _declared(self) -> tuple[Columns, list[Statistic]]:
        nothing = np.zeros(0, np.int64)
        events = KeyedEvents(np.zeros((0, 1 + len(self.data.counterparties)), np.uint64), nothing, np.zeros(0))
        histories = self.histories(KnownLabels(events, nothing, nothing))
        return self._compute(histories, events, np.zeros((0, len(self.spec.typical))))

    @property
    def statistics(self) -> list[FeatureSpec]:
        """Those of each candidate class."""
        return [statistic.feature for statistic in self._declared[1]]

    @property
    def available(self) -> list[FeatureSpec]:
        """All that this release computes."""
        short_list = self.spec.short_list.features(self.statistics) if self.spec.short_list else []
        return [*self.shared, *(feature for feature, _ in self._declared[0]), *short_list]

    @cached_property
    def _selected(self) -> list[int]:
        return select(self.available, self.spec)

    @cached_property
    def context(self) -> list[FeatureSpec]:
        """Exactly those that the spec lists, which are the columns of `encode`."""
        available = self.available
        return [available[place] for place in self._selected]

    @cached_property
    def table(self) -> list[FeatureSpec]:
        """The columns of LightGBM's table."""
        return [*event_features(self.tokenizer, []), *self.context]

    def histories(self, labels: KnownLabels) -> list[LabelHistory]:
        return [LabelHistory(subject, labels, self.spec.delay) for subject in subjects(self.data.counterparties)]

    def chunks(self, examples: np.ndarray) -> Iterator[np.ndarray]:
        """As many as `encode` should take at once."""
        size = min(_CELLS_AT_ONCE // len(self.spec.typical), _MOST_AT_ONCE)
        return (examples[start : start + size] for start in range(0, len(examples), size))

    def encode(
        self, shared: np.ndarray, histories: list[LabelHistory], events: KeyedEvents, predicted: np.ndarray
    ) -> np.ndarray:
        """[events, context] from the values of the `shared` features, and what the linear model has `predicted`."""
        columns, statistics = self._compute(histories, events, predicted)
        blocks = [shared, np.stack([values for _, values in columns], axis=1, dtype=np.float32)]
        if self.spec.short_list:
            blocks.append(self.spec.short_list.encode(statistics))
        return np.column_stack(blocks).take(self._selected, axis=1)

    def _compute(
        self, histories: list[LabelHistory], events: KeyedEvents, predicted: np.ndarray
    ) -> tuple[Columns, list[Statistic]]:
        spec = self.spec
        columns: Columns = []
        means: Columns = []
        counts = []
        usual = np.array(spec.typical)
        mean_name = "share" if spec.classes else "mean label"
        mean_text = f"the share of {CLASS} in" if spec.classes else "the mean of"
        mean_unit = ROOT_SHARE if spec.classes else Unit("number", spec.unscaled)
        for history in histories:
            earlier = history.before(events)
            feature = partial(self._feature, history.subject)
            recency = feature("days since the latest label", f"days since the latest known label {history.subject.at}")
            columns.append((recency, np.log1p(earlier.days_since_latest())))
            for weighting, weights in earlier.weights(self.data.amount is not None):
                total = np.bincount(earlier.event, weights, earlier.events)[:, None]
                sums = self._sums(earlier, weights)
                labels = f"known labels {history.subject.at}{weighting}"
                of_total = feature(f"labels{weighting}", labels, None if weighting else LOG_COUNT)
                of_mean = feature(mean_name + weighting, f"{mean_text} the {labels}", None if weighting else mean_unit)
                columns.append((of_total, np.log1p(total[:, 0])))
                means.append((of_mean, sums * (1 / np.where(total > 1e-30, total, np.nan))))
                if not weighting:
                    of_count = feature("labels of the class", f"{labels} that are {CLASS}")
                    counts.append(Statistic(of_count, sums, np.log1p))
                    usual = (sums + _PRIOR_LABELS * usual) / (total + _PRIOR_LABELS)

        most_specific = columns[-1][0].group
        of_usual = FeatureSpec(USUAL_LABEL, most_specific, "the usual label, by the most specific known labels")
        of_linear = FeatureSpec("linear model", TOKENS, "what a linear model predicts from the event's tokens")
        if not spec.classes:
            scaled = [(mean, spec.scaled(values[:, 0])) for mean, values in [*means, (of_usual, usual)]]
            return [*columns, *scaled, (of_linear, predicted[:, 0])], []

        # A class is a candidate if any subject has had it, or the tokens suggest it.
        likelihood = usual + predicted
        for count in counts:
            likelihood += count.values / (count.values.sum(axis=1, keepdims=True) + 1)
        likelihood /= likelihood.sum(axis=1, keepdims=True)
        of_likelihood = FeatureSpec("likelihood", most_specific, f"the mean of several estimates that it is {CLASS}")
        return columns, [
            Statistic(of_likelihood, likelihood, log_probability),
            Statistic(of_usual, usual, log_probability),
            Statistic(of_linear, predicted, log_probability),
            *counts,
            *(Statistic(mean, values, np.sqrt) for mean, values in means),
        ]

    def _feature(self, subject: Subject, name: str, description: str, unit: Unit | None = None) -> FeatureSpec:
        group = f"{subject.name}: earlier labels"
        return FeatureSpec(f"{subject.name}: {name}", group, description, unit, self.spec.reach, subject=subject.name)

    def _sums(self, earlier: EarlierLabels, weights: np.ndarray) -> np.ndarray:
        """[events, outputs]: the weighted sum of the labels, or the weight of each class."""
        width = len(self.spec.typical)
        if not self.spec.classes:
            return np.bincount(earlier.event, weights * earlier.label, earlier.events)[:, None]
        cells = earlier.event * width + earlier.label.astype(np.int64)
        return np.bincount(cells, weights, earlier.events * width).reshape(-1, width)
