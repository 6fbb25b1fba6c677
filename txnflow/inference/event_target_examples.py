"""Events as examples of a target with an `event_label`. Earlier labels come from that column of the tables."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from txnflow.config import Config
from txnflow.config.targets import data_for
from txnflow.data.database import Connection, one
from txnflow.data.event_labels import (
    read_keyed_events,
    read_known_labels,
    refuse_unknown_spellings,
    with_numbered_labels,
)
from txnflow.data.headers import quoted
from txnflow.errors import ConfigError, argument
from txnflow.features.event_targets import LabelledEvents
from txnflow.features.periods import DAY, show_day
from txnflow.features.token_bags import token_bags
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.bundle.task import StoredTask
from txnflow.inference.event_examples import EventExampleBuilder
from txnflow.inference.examples import Chunk
from txnflow.inference.input_tables import InputReader
from txnflow.inference.request import ScoreRequest
from txnflow.inference.validation.findings import Finding
from txnflow.prediction.anchors import EventInputs, EventTargetInputs
from txnflow.prediction.outputs import UNSEEN
from txnflow.store.executors import Executor

_HARDLY_ANY = 0.01
"""A history has no labels if it has at most this share of the usual ones."""
_ENOUGH_LABELS = 20
_LONGEST_PAUSE = 30 * DAY


class EventTargetExampleBuilder(EventExampleBuilder):
    task: StoredTask

    def __init__(self, model: StoredModel, task: StoredTask, config: Config, request: ScoreRequest) -> None:
        self.spec = spec = task.event_spec
        if request.labels is not None:
            raise ConfigError(
                f"The target {spec.name} takes earlier labels from the column {quoted(spec.target.event_label)} of the "
                f"events and their history. Leave out {argument('labels')}, which is for fraud."
            )
        config = config.model_copy(update={"data": data_for(config.data, spec.name, spec.target)})
        super().__init__(model, task, config, request)
        self._encoder = model.encoders[spec.name]
        self.reach = max(self.reach, spec.reach)
        periods = model.info.periods
        self.history_needed = min(self.reach, periods.test_start - periods.start)
        self.reader = InputReader(request, self.config.data, spec.formats)

    def read(self, con: Connection) -> None:
        super().read(con)
        if self.count:
            self.check_labels(con)

    def check_labels(self, con: Connection) -> None:
        """Set `findings` about the labels that should be known by the last event."""
        spec = self.spec
        refuse_unknown_spellings(con, "merged", spec.name, spec.target)
        due = self.input_events.last - spec.delay
        is_unseen = f"label = {UNSEEN}" if spec.classes else "false"
        events, labels, unseen, example, last_labelled = one(
            con,
            f"""SELECT count(*), count(label), count(*) FILTER ({is_unseen}), min(answer) FILTER ({is_unseen}),
                max(time) FILTER (label NOT NULL)
            FROM {with_numbered_labels("merged", spec.target)} WHERE time < {due}""",
            {"classes": spec.classes},
        )
        column = quoted(spec.target.event_label)
        expected = events * spec.labelled_share
        if expected >= _ENOUGH_LABELS and labels <= _HARDLY_ANY * expected:
            message = (
                f"{f'Only {labels:,}' if labels else 'None'} of the {events:,} earlier events have a label, and the "
                f"target {spec.name} learns most from those. Include the column {column} in the history."
            )
            self.findings = [Finding("error", "labels", message)]
        elif labels >= _ENOUGH_LABELS and unseen > labels / 2:
            message = (
                f"{unseen:,} of the {labels:,} labels in column {column} are classes that the model does not have, "
                f"such as {quoted(example)}. Spell them as in training, or train again."
            )
            self.findings = [Finding("error", "labels", message)]
        elif labels and due - last_labelled > _LONGEST_PAUSE:
            (since,) = one(con, "SELECT count(*) FROM merged WHERE time > ? AND time < ?", [last_labelled, due])
            message = (
                f"No event after {show_day(last_labelled // DAY, self.config.data.time_unit)} has a label in column "
                f"{column}, so later predictions of {spec.name} go by old ones. Export the newer labels."
            )
            if since * spec.labelled_share >= _ENOUGH_LABELS:
                self.findings = [Finding("warning", "labels", message)]

    def encode(self, con: Connection, tasks: Executor, folder: Path, on_progress: Callable[[float], None]) -> None:
        encoder = self._encoder
        tokenizer = self.model.tokenizer
        labels = read_known_labels(con, "merged", self.config, tokenizer, self.spec.target, self.spec.classes)
        in_order = "FROM merged WHERE position >= 0 ORDER BY entity, time, length(id), id"
        events = read_keyed_events(con, in_order, self.config, tokenizer)
        super().encode(con, tasks, folder, lambda share: on_progress(share / 2))

        inputs = EventInputs.open(folder)
        rows, self._places = map(np.concatenate, zip(*super().chunks(con, folder), strict=True))
        examples = {"row": rows, "part": np.full(len(rows), 2, np.int8), "label": np.full(len(rows), np.nan)}
        context = LabelledEvents.create(
            folder, inputs.sequences, inputs.examples, examples, len(encoder.context)
        ).context
        histories = encoder.histories(labels)
        for chosen in encoder.chunks(np.arange(len(rows))):
            predicted = self.task.linear_model.predict(token_bags(tokenizer, inputs.sequences, rows[chosen]))
            context[chosen] = encoder.encode(
                inputs.examples.context[rows[chosen]], histories, events[chosen], predicted
            )
            on_progress(0.5 + chosen[-1] / len(rows) / 2)

    def chunks(self, con: Connection, folder: Path) -> Iterator[Chunk]:
        for numbers in np.array_split(np.arange(self.count), 1 + self.count // EventTargetInputs.chunk_size):
            yield numbers, self._places[numbers]
