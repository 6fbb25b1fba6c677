"""A task's selected model as a function of a table, which `Ablation` explains; and each anchor's words for a reason."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from txnflow.training.bundle.folder import StoredModel
from txnflow.training.bundle.tasks import StoredTask
from txnflow.training.config import Config
from txnflow.training.evaluation.events import read_rows
from txnflow.training.features.context import HABIT_EVENTS, HABITS
from txnflow.training.features.meanings import PREVIOUS, Meaning, column_names, meaning, plainly, sentence
from txnflow.training.features.prepared import Sequences
from txnflow.training.prediction.anchors import CutoffInputs, EventInputs, Inputs
from txnflow.training.scoring.reasons import Ablation

RawValues = Callable[[np.ndarray], Mapping[str, list[Any]]]
"""From some examples to their columns as they were read, by alias."""
_SECONDS = {"days": 86_400, "hours": 3_600, "minutes": 60}


class Explainer(ABC):
    inputs: Inputs
    meanings: list[Meaning]
    """One for each feature."""

    def __init__(self, model: StoredModel, task: StoredTask, config: Config) -> None:
        self._model = model
        self._task = task
        self._config = config
        self._typical = task.meanings.typical

    def ablation(self, chosen: np.ndarray) -> Ablation:
        """For the chosen examples, which are sorted."""
        table = features = self.inputs.features(chosen)
        typical = self._typical
        if self._task.uses_network:
            states, typical_state = self._states(chosen)
            table = np.column_stack([features, states])
            typical = np.append(typical, typical_state)
        raw_of_examples = self._raw_outputs(table)

        def output(rows: np.ndarray, examples: np.ndarray) -> np.ndarray:
            return self._task.output.explained(self._raw_outputs(rows), raw_of_examples[examples])

        return Ablation(output, table, typical, self.meanings, self._describer(chosen, features))

    def _raw_outputs(self, rows: np.ndarray) -> np.ndarray:
        task = self._task
        features = rows[:, : len(self.meanings)]
        outputs = {}
        if task.uses_gbdt:
            outputs["gbdt"] = task.arms.gbdt.logits(features, self._config.runtime.threads)
        if task.uses_network:
            outputs["finetuned"] = self._head_outputs(rows[:, len(self.meanings) :], features)
        return task.blend.total(outputs)

    def _sentence(self, column: int, row: np.ndarray, fields: Mapping[str, Any]) -> str:
        amount_unit = self._model.tokenizer.amount_unit or 1
        return sentence(self.meanings[column], row[column], self._typical[column], amount_unit, fields)

    @abstractmethod
    def _states(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the backbone makes of each example's events, and of a typical example's."""

    @abstractmethod
    def _head_outputs(self, states: np.ndarray, features: np.ndarray) -> np.ndarray:
        """The prediction head alone, on inputs that need not be any real example's."""

    @abstractmethod
    def _describer(self, chosen: np.ndarray, features: np.ndarray) -> Callable[[int, str, list[int]], str]:
        """`Ablation.describe` for these examples."""


def explainer_for(model: StoredModel, task: StoredTask, config: Config, folder: Path) -> Explainer:
    """For the examples that are encoded in a folder."""
    inputs = task.anchor.open(folder)
    if isinstance(inputs, CutoffInputs):
        return CutoffExplainer(model, task, config, inputs)
    assert isinstance(inputs, EventInputs)
    columns = config.data.field_columns
    return EventExplainer(model, task, config, inputs, lambda rows: read_rows(folder, rows, columns).to_pydict())


class EventExplainer(Explainer):
    inputs: EventInputs

    def __init__(
        self, model: StoredModel, task: StoredTask, config: Config, inputs: EventInputs, raw_values: RawValues
    ) -> None:
        super().__init__(model, task, config)
        self.inputs = inputs
        self._raw_values = raw_values
        self._entity = " and ".join(config.data.entity)
        self._names = column_names(model.tokenizer, model.card.context)
        self.meanings = [meaning(name, model.tokenizer, self._entity) for name in self._names]
        self._aliases = {column.name: column.alias for column in reversed(config.data.columns)}
        self._places = {name: place for place, name in reversed(list(enumerate(self._names)))}

    def _states(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from txnflow.training.engine.devices import scoring_device
        from txnflow.training.engine.inference import embed_rows

        # The typical event is the first of its entity, so it has no gap, which is the last numeric field.
        typical = self._as_events(self._typical[None])
        gap = len(self._model.tokenizer.numbers) - 1
        typical["tokens"][:, gap] = 0
        typical["values"][:, gap] = 0
        alone = Sequences(np.zeros(1, np.int32), np.zeros(1, np.int64), typical["tokens"], typical["values"])
        embed = partial(embed_rows, self._task.network, device=scoring_device(self._config.runtime))
        return embed(self.inputs.sequences, self.inputs.examples.rows(chosen)), embed(alone, np.zeros(1, np.int64))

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

    def _describer(self, chosen: np.ndarray, features: np.ndarray) -> Callable[[int, str, list[int]], str]:
        raw_values = self._raw_values(chosen)

        def describe(example: int, group: str, influential: list[int]) -> str:
            if group == PREVIOUS:
                return f"this event after this {self._entity}'s recent ones"
            if group in self._aliases:
                return self._describe_field(group, raw_values[self._aliases[group]][example], features[example])
            if self._field_number(group) is not None:
                return self._describe_field(group, None, features[example])
            return self._describe_context(group, influential, features[example])

        return describe

    def _field_number(self, name: str) -> int | None:
        place = self._places.get(name)
        return place if place is not None and place < len(self._model.tokenizer.fields) else None

    def _describe_field(self, name: str, value: Any, row: np.ndarray) -> str:
        """One of the event's own columns, and how it compares with the entity's recent events."""
        fields = self._model.tokenizer.fields
        number = self._field_number(name)
        kind = "" if number is None else fields[number].kind
        if kind == "gap":
            return _time_since(np.expm1(4 * (float(row[number]) + 2)), self._entity)
        if number is not None and kind in ("hour", "weekday"):
            value = fields[number].describe(int(row[number]))
        if value is None:
            value = "missing"
        text = f"{name} is {value:,.15g}" if isinstance(value, float) else f"{name} is {value}"

        compared = "time of day" if kind == "hour" else name
        place = self._places.get(f"{HABITS}{compared} in the last {HABIT_EVENTS} events")
        share = row[place] if place else np.nan
        if kind == "number":
            return f"{text}, above {share:.0%} of this {self._entity}'s recent events" if share >= 0.75 else text
        return f"{text}, like {share:.0%} of this {self._entity}'s recent events" if share <= 0.25 else text

    def _describe_context(self, group: str, columns: list[int], row: np.ndarray) -> str:
        owner, _, subject = group.rpartition(": ")
        per_event = [
            place
            for name, place in self._places.items()
            if name.startswith(f"{owner}: ") and name.endswith(" per event")
        ]
        if np.isnan(row[per_event]).any():  # the details of a very busy counterparty are blank
            columns = [column for column in columns if np.nan_to_num(row[column])]
        if not columns:
            return f"{subject} of this {self._entity if owner == 'entity' else owner}"

        def obscurity(column: int) -> tuple[bool, bool]:
            """A count of frauds is the plainest thing to say, and a value is plainer than a missing one."""
            counts_frauds = "known frauds in" in self._names[column] and row[column] > 0
            return np.isnan(row[column]), not counts_frauds

        return self._sentence(min(columns, key=obscurity), row, {})


def _time_since(seconds: float, entity: str) -> str:
    if np.isnan(seconds):
        return f"this {entity} has had no event for 30 days or more"
    unit = next((unit for unit, size in _SECONDS.items() if seconds >= 2 * size), "seconds")
    return f"{plainly(round(seconds / _SECONDS.get(unit, 1)))} {unit} since this {entity}'s last event"


class CutoffExplainer(Explainer):
    inputs: CutoffInputs

    def __init__(self, model: StoredModel, task: StoredTask, config: Config, inputs: CutoffInputs) -> None:
        super().__init__(model, task, config)
        self.inputs = inputs
        self.meanings = [meaning(name, None) for name in task.question.context]

    def _states(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from txnflow.training.engine.devices import scoring_device
        from txnflow.training.engine.inference import pooled_states

        network = self._task.network.to(scoring_device(self._config.runtime))
        states = pooled_states(network, self.inputs.sequences, self.inputs.cutoffs, chosen)
        return states, np.zeros_like(states[0])

    def _head_outputs(self, states: np.ndarray, features: np.ndarray) -> np.ndarray:
        from txnflow.training.engine.inference import head_answers

        return head_answers(self._task.network, states, features)

    def _describer(self, chosen: np.ndarray, features: np.ndarray) -> Callable[[int, str, list[int]], str]:
        question = self._task.question
        numbers = (*self._model.tokenizer.numbers, *self._model.attributes.numbers, *question.columns.numbers)
        fields = {field.name: field for field in numbers}

        def describe(example: int, group: str, influential: list[int]) -> str:
            if group == PREVIOUS:
                return "the latest events, in their order"
            if influential:
                return self._sentence(influential[0], features[example], fields)
            # It is a category of an attribute or of the label file, which has a flag for each value.
            for name, value in zip(question.context, features[example], strict=True):
                if value == 1 and name.startswith(f"{group}: is "):
                    return name.replace(": is ", " is ", 1)
            return f"{group} is rare or missing"

        return describe
