"""Validating a history on its own, as a server does before the events to score arrive."""

from txnflow.config import Config
from txnflow.data.database import Connection
from txnflow.data.sources.source import Source
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.bundle.task import StoredTask
from txnflow.inference.cutoff_examples import CutoffExampleBuilder
from txnflow.inference.event_examples import EventExampleBuilder
from txnflow.inference.event_target_examples import EventTargetExampleBuilder
from txnflow.inference.examples import ExampleBuilder
from txnflow.inference.input_tables import InputEvents, InputReader
from txnflow.inference.request import ScoreRequest, TimeArgument
from txnflow.inference.validation.checks import validate
from txnflow.inference.validation.findings import Finding


def validate_history(
    model: StoredModel,
    config: Config,
    history: str | Source,
    labels: str | Source | None = None,
    at: TimeArgument | None = None,
) -> list[Finding]:
    """The findings for every task of the model, if it were to score at `at`: by default just after the last event.

    It reads the side tables that `config` names, and runs no model. A history without rows is an error like any other
    that is too short. What cannot be read at all raises, as it does in scoring. Pass the result to `refuse_errors`.
    """
    findings = []
    for name, task in model.tasks.items():
        if name is None:
            examples: ExampleBuilder = _NextEvents(model, config, ScoreRequest(history, labels=labels, at=at))
        elif name in model.event_targets:
            examples = _NextTargetEvents(model, task, config, ScoreRequest(history, at=at))
        else:
            examples = _NextCutoff(model, task, config, ScoreRequest(history, at=at))
        findings += validate(examples)
    return list(dict.fromkeys(findings))


class _NextEvents(EventExampleBuilder):
    """The events that will follow the history. There is none yet."""

    count = 0

    def __init__(self, model: StoredModel, config: Config, request: ScoreRequest) -> None:
        super().__init__(model, model.fraud(), config, ScoreRequest(request.data))  # fraud's own takes no `at`
        self.reader = InputReader(request, self.config.data, model.info.formats)

    def read(self, con: Connection) -> None:
        self.input_events, self.cutoff = _read_history(con, self)


class _NextTargetEvents(EventTargetExampleBuilder):
    """The same for a target."""

    count = 0

    def __init__(self, model: StoredModel, task: StoredTask, config: Config, request: ScoreRequest) -> None:
        super().__init__(model, task, config, ScoreRequest(request.data))
        self.reader = InputReader(request, self.config.data, self.spec.formats)

    def read(self, con: Connection) -> None:
        self.input_events, self.cutoff = self.reader.read_before(con, self.reach, None, self.reader.at, True)
        self.check_labels(con)


class _NextCutoff(CutoffExampleBuilder):
    """A target's cutoff, for which no entity has been asked yet."""

    count = 0

    def read(self, con: Connection) -> None:
        self.input_events, self.cutoff = _read_history(con, self)


def _read_history(con: Connection, examples: ExampleBuilder) -> tuple[InputEvents, int]:
    reader = examples.reader
    return reader.read_before(con, examples.reach, earliest=None, latest=reader.at, may_be_empty=True)
