"""A task's selected model as a function of a table, which `Ablation` explains; and each anchor's words for a reason."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from txnflow.config import Config
from txnflow.data.encoding.histories import cutoff_features
from txnflow.evaluation.events import read_rows
from txnflow.features.cutoff_candidates import LINEAR_MODEL_GROUP
from txnflow.features.event_aggregates import TIME_OF_DAY, similarity_name
from txnflow.features.event_targets import TOKENS
from txnflow.features.feature_groups import PREVIOUS
from txnflow.features.metadata import describe_value, format_number
from txnflow.features.ngrams import NO_NGRAM
from txnflow.features.prepared import Sequences
from txnflow.features.short_list import CLASS
from txnflow.features.spec import FeatureSpec, Trait
from txnflow.inference.ablation import Ablation
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.bundle.task import StoredTask
from txnflow.prediction.anchors import CutoffInputs, EventInputs, Inputs

RawValues = Callable[[np.ndarray], Mapping[str, list[Any]]]
"""From some examples to their columns as they were read, by alias."""
Describe = Callable[[int, str, list[int]], str]
_SECONDS = {"days": 86_400, "hours": 3_600, "minutes": 60}


class Explainer(ABC):
    features: list[FeatureSpec]

    def __init__(self, model: StoredModel, task: StoredTask, config: Config, inputs: Inputs) -> None:
        self.inputs = inputs
        self._model = model
        self._task = task
        self._config = config
        self._typical = task.metadata.typical
        self._entity = " and ".join(config.data.entity)
        self._column_names = [column.name for column in config.data.columns]

    def ablation(self, chosen: np.ndarray) -> Ablation:
        """For the chosen examples, which are sorted."""
        features = self.inputs.features(chosen)
        table = features
        typical = self._typical
        if self._task.uses_network:
            states, typical_state = self._states(chosen)
            table = np.column_stack([features, states])
            typical = np.append(typical, typical_state)
        raw_of_examples = self._raw_outputs(table)
        classes = [column for column, feature in enumerate(self.features) if Trait.CANDIDATE_CLASS in feature.traits]

        def output(rows: np.ndarray, examples: np.ndarray) -> np.ndarray:
            rows[:, classes] = features[:, classes][examples]  # a short list keeps its candidates, and loses evidence
            return self._task.output.explained(self._raw_outputs(rows), raw_of_examples[examples])

        describe = self._describer(chosen, features, raw_of_examples)
        columns = [*self.features, *self._state_columns(len(typical) - len(self.features))]
        return Ablation(output, table, typical, columns, describe, self._column_names)

    def _state_columns(self, count: int) -> list[FeatureSpec]:
        return [FeatureSpec("state", PREVIOUS, "")] * count

    def _raw_outputs(self, rows: np.ndarray) -> np.ndarray:
        task = self._task
        features = rows[:, : len(self.features)]
        outputs = task.feature_outputs(features, self._config.runtime) if task.uses_gbdt else {}
        if task.uses_network:
            outputs["finetuned"] = self._head_outputs(rows[:, len(self.features) :], features)
        return task.blend.total(outputs)

    def _sentence(self, column: int, row: np.ndarray) -> str:
        amount_unit = self._model.tokenizer.amount_unit or 1
        return describe_value(self.features[column], row[column], self._typical[column], self._entity, amount_unit)

    @abstractmethod
    def _states(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the backbone makes of each example's events, and of a typical example's."""

    @abstractmethod
    def _head_outputs(self, states: np.ndarray, features: np.ndarray) -> np.ndarray:
        """The prediction head alone, on inputs that need not be any real example's."""

    @abstractmethod
    def _describer(self, chosen: np.ndarray, features: np.ndarray, raw: np.ndarray) -> Describe:
        """`Ablation.describe` for these examples, which have these `raw` outputs."""


def explainer_for(model: StoredModel, task: StoredTask, config: Config, folder: Path) -> Explainer:
    """For the examples that are encoded in a folder."""
    inputs = task.anchor.open(folder)
    if isinstance(inputs, CutoffInputs):
        return CutoffExplainer(model, task, config, inputs)
    assert isinstance(inputs, EventInputs)
    columns = config.data.field_columns
    explainer = EventTargetExplainer if task.target else EventExplainer
    return explainer(
        model, task, config, inputs, lambda chosen: read_rows(folder, inputs.examples.rows(chosen), columns).to_pydict()
    )


class EventExplainer(Explainer):
    inputs: EventInputs

    def __init__(
        self, model: StoredModel, task: StoredTask, config: Config, inputs: EventInputs, raw_values: RawValues
    ) -> None:
        super().__init__(model, task, config, inputs)
        self._raw_values = raw_values
        self.features = model.encoders[task.target].table if task.target else model.event_features
        self._fields = {field.name: field for field in reversed(model.tokenizer.fields)}
        self._aliases = {column.name: column.alias for column in reversed(config.data.columns)}
        self._columns = {feature.name: column for column, feature in reversed(list(enumerate(self.features)))}

    def _states(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from txnflow.training.engine.devices import scoring_device
        from txnflow.training.engine.inference import head_states

        # The typical event is the first of its entity, so it has no gap.
        typical = self._as_events(self._typical[None])
        gap = self._model.tokenizer.place(self._model.tokenizer.gap)
        typical["tokens"][:, gap] = 0
        typical["values"][:, gap] = 0
        blank = {name: np.zeros(1, dtype) for name, dtype in Sequences.layout(self._model.tokenizer).items()}
        sequence = Sequences(**blank | {"tokens": typical["tokens"], "values": typical["values"]})
        embed = partial(head_states, self._task.network, device=scoring_device(self._config.runtime))
        return embed(self.inputs.sequences, self.inputs.examples.rows(chosen)), embed(sequence, np.zeros(1, np.int64))

    def _head_outputs(self, states: np.ndarray, features: np.ndarray) -> np.ndarray:
        from txnflow.training.engine.inference import head_logits

        return head_logits(self._task.network, states, self._as_events(features))

    def _as_events(self, features: np.ndarray) -> dict[str, np.ndarray]:
        """Rows of LightGBM's table as the network reads them."""
        tokenizer = self._model.tokenizer
        numbers = len(tokenizer.numbers)
        fields = len(tokenizer.fields)
        values = np.nan_to_num(features[:, :numbers])
        bins = [
            np.where(np.isnan(features[:, column]), 0, field.tokens(field.unscaled(values[:, column])))
            for column, field in enumerate(tokenizer.numbers)
        ]
        tokens = np.column_stack([*bins, np.nan_to_num(features[:, numbers:fields])]).astype(np.int32)
        return {"tokens": tokens, "values": values, "context": features[:, 2 * fields :]}

    def _describer(self, chosen: np.ndarray, features: np.ndarray, raw: np.ndarray) -> Describe:
        raw_values = self._raw_values(chosen)

        def describe(example: int, group: str, influential: list[int]) -> str:
            if group == PREVIOUS:
                return f"this event after this {self._entity}'s recent ones"
            if group in self._aliases:
                return self._describe_field(group, raw_values[self._aliases[group]][example], features[example])
            if group in self._fields:
                return self._describe_field(group, None, features[example])
            return self._describe_aggregate(group, influential, features[example])

        return describe

    def _describe_field(self, name: str, value: Any, row: np.ndarray) -> str:
        """One of the event's columns, and how it compares with the entity's recent events."""
        tokenizer = self._model.tokenizer
        field = self._fields.get(name)  # an attribute or a counterparty need not be a field
        if field is tokenizer.gap:
            return _time_since(tokenizer.gap.seconds(float(row[self._columns[name]])), self._entity)
        if field and name not in self._aliases:  # it is no column of the table, so its token says what it is
            value = field.describe(int(row[self._columns[name]]))
        if value is None:
            value = "missing"
        elif field:
            value = field.quote(value)
        text = f"{name} is {value:,.15g}" if isinstance(value, float) else f"{name} is {value}"

        similarity = self._columns.get(similarity_name(TIME_OF_DAY if field is tokenizer.hour else name))
        share = np.nan if similarity is None else row[similarity]
        if field and field.has_value:
            return f"{text}, above {share:.0%} of this {self._entity}'s recent events" if share >= 0.75 else text
        return f"{text}, like {share:.0%} of this {self._entity}'s recent events" if share <= 0.25 else text

    def _describe_aggregate(self, group: str, columns: list[int], row: np.ndarray) -> str:
        subject = next(feature.subject for feature in self.features if feature.group == group)
        markers = [
            column
            for column, feature in enumerate(self.features)
            if feature.subject == subject and Trait.MISSING_WHEN_BUSY in feature.traits
        ]
        if np.isnan(row[markers]).any():  # the details of a very busy counterparty are blank
            columns = [column for column in columns if np.nan_to_num(row[column])]
        if not columns:
            topic = group.removeprefix(f"{subject}: ")
            return f"{topic} of this {self._entity if subject == 'entity' else subject}"

        def preference(column: int) -> tuple[bool, bool]:
            """A count of frauds is the plainest thing to say, and a value is plainer than a missing one."""
            counts_frauds = Trait.FRAUD_COUNT in self.features[column].traits and row[column] > 0
            return np.isnan(row[column]), not counts_frauds

        return self._sentence(min(columns, key=preference), row)


class EventTargetExplainer(EventExplainer):
    """Its head reads an event's n-grams too. They follow the state in the table, in the group of their text."""

    def _states(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        states, typical = super()._states(chosen)
        if self.inputs.sequences.ngrams is None:
            return states, typical
        ngrams = self.inputs.sequences.ngrams[self.inputs.examples.rows(chosen)].astype(np.float32)
        return np.column_stack([states, ngrams]), np.append(typical, np.full_like(ngrams[0], NO_NGRAM))

    def _state_columns(self, count: int) -> list[FeatureSpec]:
        tokenizer = self._model.tokenizer
        texts = [tokenizer.fields[place].feature for place in tokenizer.ngram_fields] if count else []
        return [*super()._state_columns(count - len(texts)), *texts]

    def _head_outputs(self, states: np.ndarray, features: np.ndarray) -> np.ndarray:
        from txnflow.training.engine.inference import head_logits

        network = self._task.network
        states, ngrams = np.split(states, [network.spec.model.width], axis=1)
        return head_logits(network, states, self._as_events(features) | {"ngrams": ngrams})

    def _describer(self, chosen: np.ndarray, features: np.ndarray, raw: np.ndarray) -> Describe:
        describe_event = super()._describer(chosen, features, raw)
        short_list = self._task.spec.short_list
        classes = self._task.output.classes

        def describe(example: int, group: str, influential: list[int]) -> str:
            row = features[example]
            if group == TOKENS:
                return "what other events with such values were labelled"
            if not short_list or not classes or not influential:
                return describe_event(example, group, influential)
            # Of a short list, only the predicted class's own share is worth quoting.
            predicted = raw[example].argmax()
            columns = short_list.split(np.arange(len(row))[None])[1][0]
            of_class = columns[row[columns[:, 0]] == predicted]
            for column in np.intersect1d(of_class, influential).tolist():
                if row[column] > 0:
                    feature = self.features[column]
                    sentence = describe_value(feature, row[column], np.nan, self._entity, 1)
                    return sentence.replace(CLASS, classes[predicted])
            return describe_event(example, group, [column for column in influential if column < columns.min()])

        return describe


def _time_since(seconds: float, entity: str) -> str:
    if np.isnan(seconds):
        return f"this {entity} has had no event for 30 days or more"
    unit = next((unit for unit, size in _SECONDS.items() if seconds >= 2 * size), "seconds")
    return f"{format_number(round(seconds / _SECONDS.get(unit, 1)))} {unit} since this {entity}'s last event"


class CutoffExplainer(Explainer):
    inputs: CutoffInputs

    def __init__(self, model: StoredModel, task: StoredTask, config: Config, inputs: CutoffInputs) -> None:
        super().__init__(model, task, config, inputs)
        self.features = cutoff_features(
            config.data, model.tokenizer, model.attributes, task.target_spec, task.item_factors
        )
        self._column_names += [*task.target_spec.target.numeric, *task.target_spec.target.categorical]

    def _states(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from txnflow.training.engine.devices import scoring_device
        from txnflow.training.engine.inference import pooled_states

        network = self._task.network.to(scoring_device(self._config.runtime))
        states = pooled_states(network, self.inputs.sequences, self.inputs.cutoffs, chosen)
        return states, np.zeros_like(states[0])

    def _head_outputs(self, states: np.ndarray, features: np.ndarray) -> np.ndarray:
        from txnflow.training.engine.inference import target_head_outputs

        network = self._task.network
        return target_head_outputs(network, states, features[:, : network.spec.context])

    def _describer(self, chosen: np.ndarray, features: np.ndarray, raw: np.ndarray) -> Describe:
        def describe(example: int, group: str, influential: list[int]) -> str:
            if group == PREVIOUS:
                return str(self._task.network.states_in_words)
            if group == LINEAR_MODEL_GROUP:
                return "what entities with such a history were labelled"
            if influential:
                return self._sentence(influential[0], features[example])
            # It is a category of an attribute or of the label file, which has a flag for each value.
            for feature, value in zip(self.features, features[example], strict=True):
                if value == 1 and feature.group == group and Trait.ONE_HOT in feature.traits:
                    return feature.description.removeprefix("whether ")
            return f"{group} is rare or missing"

        return describe
