"""The examples of a monitored period and their mature labels, for each of the two anchors."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from txnflow.config import Config
from txnflow.data.database import Connection, one
from txnflow.data.encoding.example_builder import aggregate_sql, label_sql, number_examples
from txnflow.data.event_labels import with_numbered_labels
from txnflow.data.headers import quoted
from txnflow.data.label_files import load_examples
from txnflow.data.sources.source import Source
from txnflow.data.table import BadRows
from txnflow.errors import ConfigError, argument
from txnflow.evaluation.dataset import ScoredExamples
from txnflow.features.periods import DAY, NEVER, microseconds, show_day
from txnflow.features.prepared import UNKNOWN, Examples
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.bundle.task import StoredTask
from txnflow.inference.cutoff_examples import CutoffExampleBuilder, target_reach
from txnflow.inference.event_examples import EventExampleBuilder
from txnflow.inference.event_target_examples import EventTargetExampleBuilder
from txnflow.inference.input_tables import InputReader
from txnflow.inference.request import ScoreRequest
from txnflow.inference.scorer import Results
from txnflow.ops.freshness import EXPORT_LAG, check_labels, check_positives, is_overdue
from txnflow.prediction.anchors import CutoffInputs, EventInputs, EventTargetInputs

_MIN_CUTOFF_DAYS = 3
"""Fewer do not show how often a label file gets rows."""


class MonitoredEvents(EventExampleBuilder):
    def mature_labels(self, results: Results, as_of: int) -> np.ndarray:
        """Each result's label, or NaN if it has none that could be trusted at the time `as_of`."""
        examples = Examples.open(results.folder)
        label = examples.label[results.numbers]
        is_mature = examples.time[results.numbers] <= as_of - microseconds(self.config.data.label_delay)
        return np.where(is_mature & (label != UNKNOWN), label, np.nan)

    def check_freshness(self, period: ScoredExamples, as_of: int) -> Iterator[str]:
        """Findings that the labels have stopped."""
        data = self.config.data
        due = as_of - microseconds(data.label_delay) - EXPORT_LAG
        labelled = self.model.reference.inputs.counts.get("labelled")
        yield from check_labels(period, due, labelled.typical if labelled else 0, data.time_unit)
        yield from check_positives(period, due, "a fraud", data.time_unit)


class MonitoredTargetEvents(EventTargetExampleBuilder):
    def read(self, con: Connection) -> None:
        super().read(con)
        if self.count:
            events = with_numbered_labels("merged", self.spec.target)
            query = f"SELECT time, coalesce(label, 'nan') AS label FROM {events} WHERE position >= 0 ORDER BY position"
            self._labels = con.execute(query, {"classes": self.spec.classes}).fetchnumpy()

    def mature_labels(self, results: Results, as_of: int) -> np.ndarray:
        """As for fraud."""
        return np.where(self._labels["time"] <= as_of - self.spec.delay, self._labels["label"], np.nan)

    def check_freshness(self, period: ScoredExamples, as_of: int) -> Iterator[str]:
        unit = self.config.data.time_unit
        due = as_of - self.spec.delay - EXPORT_LAG
        yield from check_labels(period, due, self.spec.labelled_share, unit)
        if self.task.output.has_alerts:
            yield from check_positives(period, due, "positive", unit)


class MonitoredCutoffs(CutoffExampleBuilder):
    """The rows of the target's label file, or else the active entities at whole steps back from the end of the data."""

    def __init__(self, model: StoredModel, task: StoredTask, config: Config, request: ScoreRequest) -> None:
        super().__init__(model, task, config, replace(request, labels=None, since=None))
        self._target = task.target_spec.target
        if self._target.labels and request.labels is None:
            raise ConfigError(
                f"The examples of the target {task.target} come from a label file. Give the period's rows, with the "
                f"columns that it was trained on: {argument('labels', 'FILE')}"
            )
        if self._target.aggregate and request.labels is not None:
            raise ConfigError(
                f"The target {task.target} takes its labels from the events. Leave out {argument('labels')}."
            )
        self._cutoff_days = np.zeros(0, int)
        """Of the whole label file, even before the period."""
        self._label_wait = microseconds(self._target.horizon or self.config.data.label_delay)
        """How long after its cutoff a label may take."""
        self._label_file = request.sources(self.config.data).get("labels")
        self.reader = InputReader(replace(request, labels=None), self.config.data, task.target_spec.formats)

    def read(self, con: Connection) -> None:
        earliest = self._load_label_file(con, self._label_file) if self._label_file else self.reader.since
        self.input_events = self.reader.read_period(con, target_reach(self._spec), earliest)
        self.warnings += self.input_events.warnings
        self.count = 0
        if not self.input_events.rows:
            return
        self._end = self.input_events.last + (self.config.data.time_unit or 1)
        if self._label_file:
            rows = f"SELECT * REPLACE (coalesce(cutoff, {self._end}) AS cutoff, 2::TINYINT AS part) FROM listed"
            number_examples(con, rows, ", position")
        else:
            number_examples(con, self._active_entities(self.input_events.first if earliest is None else earliest))
        self._create_scored(con)
        (self.cutoff,) = one(con, "SELECT max(cutoff) FROM examples")
        if not self.count:
            self.warnings.append("The period has no example of the target, so only its events were counted.")

    def _load_label_file(self, con: Connection, file: Source) -> int | None:
        """Create `listed` with the rows of the period, and return their earliest cutoff."""
        spec = self._spec
        data = self.config.data
        assert self._target.labels
        unsplit = self._target.labels.model_copy(update={"part": None})
        target = self._target.model_copy(update={"kind": spec.kind, "labels": unsplit})
        bad_rows = BadRows(data.on_bad_rows == "skip", None)
        listed = load_examples(con, file, data, spec.name, target, bad_rows, spec.file_formats, with_labels=True)
        self.warnings += listed.warnings
        # A row without a label is read even if its entity or its cutoff is not.
        con.execute("DELETE FROM listed WHERE entity IS NULL")
        if target.has_cutoffs:
            query = (
                f"SELECT DISTINCT floor(cutoff / {DAY})::BIGINT AS day FROM listed WHERE cutoff NOT NULL ORDER BY day"
            )
            self._cutoff_days = con.sql(query).fetchnumpy()["day"]
            (longest_wait,) = one(con, "SELECT max(known_at - cutoff) FROM listed")
            self._label_wait = max(self._label_wait, longest_wait or 0)
            since = -NEVER if self.reader.since is None else self.reader.since
            until = NEVER if self.reader.until is None else self.reader.until
            con.execute("DELETE FROM listed WHERE cutoff IS NULL OR cutoff < ? OR cutoff >= ?", [since, until])
        if spec.classes:
            con.execute("UPDATE listed SET label = list_position(?::VARCHAR[], answer) - 1", [spec.classes])
        unknown, example = one(con, "SELECT count(answer), min(answer) FROM listed WHERE label IS NULL")
        if unknown:
            self.warnings.append(
                f"{unknown:,} rows of {listed.name} have a class that the model does not know, such as "
                f"{quoted(example)}. They are scored, and left out of the metric."
            )
        return one(con, "SELECT min(cutoff) FROM listed")[0]

    def _active_entities(self, start: int) -> str:
        step = microseconds(self._target.step)
        return f"""SELECT DISTINCT entity, cutoff, 0 AS position, 2::TINYINT AS part, NULL::DOUBLE AS label
            FROM merged JOIN range({self._end}, {start - 1}, {-step}) cutoffs(cutoff)
            ON time < cutoff AND time >= cutoff - {microseconds(self._target.activity)}"""

    def mature_labels(self, results: Results, as_of: int) -> np.ndarray:
        """As for events. An aggregate is mature once the data covers its whole horizon."""
        target = self._target
        if target.horizon:
            is_mature = f"cutoff + {microseconds(target.horizon)} <= {min(as_of, self._end)}"
            aggregates = f"SELECT number, cutoff, value FROM examples JOIN ({aggregate_sql(target, 0)}) USING (number)"
            labels = f"SELECT number, {label_sql(target)} AS label FROM ({aggregates}) WHERE {is_mature}"
        else:
            known_at = f"coalesce(known_at, cutoff + {microseconds(self.config.data.label_delay)})"
            is_mature = f"{known_at} <= {as_of}" if target.has_cutoffs else "true"
            labels = f"SELECT number, label FROM examples WHERE {is_mature}"
        query = f"SELECT coalesce(label, 'nan') AS label FROM scored LEFT JOIN ({labels}) USING (number) ORDER BY place"
        return results.con.sql(query).fetchnumpy()["label"]

    def check_freshness(self, period: ScoredExamples, as_of: int) -> Iterator[str]:
        """As for events. A label file may also have stopped getting rows, which it may get only with their labels."""
        unit = self.config.data.time_unit
        due = as_of - self._label_wait - EXPORT_LAG
        days = self._cutoff_days
        now = min(as_of, self._end)
        if len(days) >= _MIN_CUTOFF_DAYS and is_overdue(days[-1] * DAY + self._label_wait, now, days):
            yield (
                f"The labels have stopped: their last cutoff is on {show_day(int(days[-1]), unit)}, and the events go "
                f"on until {show_day(now // DAY, unit)}. Check the export of the labels, and data.label_delay."
            )
        if self._label_file:
            yield from check_labels(period, due, 1, unit)
        if self.task and self.task.output.has_alerts:
            yield from check_positives(period, due, "positive", unit)


MonitoredExamples = MonitoredEvents | MonitoredTargetEvents | MonitoredCutoffs
MONITORED_EXAMPLES: dict[type, type[MonitoredExamples]] = {
    EventInputs: MonitoredEvents,
    EventTargetInputs: MonitoredTargetEvents,
    CutoffInputs: MonitoredCutoffs,
}
