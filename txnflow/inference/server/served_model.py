"""One model in the server, with its request parser and its online feature state."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from txnflow.config import Config
from txnflow.config.added_fields import stable_dump
from txnflow.config.data import DataConfig
from txnflow.data.database import connect
from txnflow.data.encoding.histories import cutoff_features
from txnflow.data.headers import loose, quoted
from txnflow.errors import ConfigError, argument, override_argument
from txnflow.features.feature_groups import history_needed
from txnflow.features.periods import microseconds
from txnflow.features.token_bags import token_bags
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.cutoff_examples import target_reach
from txnflow.inference.explainers import EventExplainer, EventTargetExplainer
from txnflow.inference.server.online_features import OnlineFeatureState
from txnflow.inference.server.replayed_inputs import ReplayedInputs, single_event_network
from txnflow.inference.server.request_parser import RequestParser
from txnflow.inference.server.side_tables import SideTables, read_side_tables, source_versions, with_target_columns
from txnflow.inference.server.state import SCRATCH, Event, EventBatch, ServerState
from txnflow.inference.validation.findings import Finding


class ServedModel:
    """It can score once `warm_up` has run. By then it is all in memory, so it outlives its folder."""

    def __init__(
        self,
        folder: Path,
        version: str,
        overrides: Sequence[str],
        state_folder: Path,
        side_tables: SideTables | None = None,
    ) -> None:
        self._overrides = overrides
        self._state_folder = state_folder
        self.findings: list[Finding] = []
        """What input validation last found."""
        self.model = model = StoredModel(folder)
        self.version = version
        self.key = model.manifest.key
        self.stored_config = model.info.config(overrides)
        self.config, self.warnings = model.with_side_tables(self.stored_config, folder)
        if not self.config.data.id:
            raise ConfigError(
                f"The model {version} was trained without data.id, and a server needs an id to count an event once "
                f"and to give it its label. Name the column: {override_argument('data.id=COLUMN')}"
            )
        entity_targets = [task for name, task in model.targets.items() if name not in model.event_targets]
        for target in entity_targets:  # A target whose features are gone is refused now, not on a request.
            cutoff_features(
                self.config.data, model.tokenizer, model.attributes, target.target_spec, target.item_factors
            )
        for encoder in model.encoders.values():
            _ = encoder.context
        label_reaches = [task.event_spec.reach for task in model.event_targets.values()]
        self._fraud = model.tasks.get(None) if model.targets else model.fraud()
        self._policy = self._fraud.policy(self.config) if self._fraud else None
        self._feature_groups = model.feature_groups if self._fraud or model.event_targets else []
        feature_reach = history_needed(self.config, self._feature_groups) if self._feature_groups else 0
        self._online_look_back = max([feature_reach, *label_reaches])
        """How far back the events in memory go. A target on entities reads their events from the stored state."""
        self.look_back = max([self._online_look_back, *(target_reach(task.target_spec) for task in entity_targets)])
        self._attribute_columns = self.config.data.attribute_columns
        self.label_delay = microseconds(self.config.data.label_delay)
        with ExitStack() as stack:
            con = stack.enter_context(connect(state_folder / SCRATCH, self.config.runtime.memory_bytes, 1))
            self.parser = RequestParser(con, model, self.config.data)
            self.source_versions = [] if side_tables else source_versions(self.stored_config.data.joins)
            """Those of the side tables' sources, from just before they were read."""
            self.side_tables = side_tables or self.read_side_tables(self.config.data)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def reopened(self, folder: Path, version: str) -> "ServedModel":
        """Another model, with the same settings."""
        return ServedModel(folder, version, self._overrides, self._state_folder)

    def with_side_tables(self, side_tables: SideTables, versions: list[object]) -> "ServedModel":
        """The same model, not yet warmed up."""
        served = ServedModel(self.model.folder, self.version, self._overrides, self._state_folder, side_tables)
        served.source_versions = versions
        served.warnings.clear()  # They have been given.
        return served

    def read_side_tables(self, data: DataConfig) -> SideTables:
        if not data.joins:
            return SideTables(data, [])
        with connect(self._state_folder / SCRATCH, self.config.runtime.memory_bytes, 1) as con:
            extended = with_target_columns(self.model, data)
            return SideTables(data, read_side_tables(con, extended, self.parser.formats, self.parser.required_columns))

    def config_with_copies(self, folder: Path) -> Config:
        """A config for batch scoring in this process, with the side tables that serve. They are written to `folder`."""
        data = self.config.data
        paths = self.side_tables.save(folder)
        copies = zip(data.joins, paths, strict=True)
        joins = [join.model_copy(update={"path": str(path), "time_format": None}) for join, path in copies]
        runtime = self.config.runtime.model_copy(update={"engine": "local"})
        return self.config.model_copy(update={"data": data.model_copy(update={"joins": joins}), "runtime": runtime})

    def stored_types(self, types: dict[str, pa.DataType], columns: list[str]) -> dict[str, pa.DataType]:
        """Of the stored events' `types`, those of `columns`. A required column that no event has is text."""
        wanted = set(map(loose, columns))
        types = {name: dtype for name, dtype in types.items() if loose(name) in wanted}
        present = set(map(loose, types))
        return {name: pa.string() for name in self.parser.required_columns if loose(name) not in present} | types

    def default_label(self, state: ServerState) -> int | None:
        """The label of an event that has none."""
        return 0 if self.config.data.label_file else state.setting("unlisted")

    def columns(self, events: EventBatch, incomplete: set[str]) -> dict[str, list[Any]]:
        return self.parser.columns(events.row, events.time, self.side_tables, incomplete)

    def warm_up(self, state: ServerState, watermark: int) -> None:
        """Build the online features, and score once, so that no request waits for an import or a file."""
        default_label = self.default_label(state)
        self.features = OnlineFeatureState(
            self.config, self.model.tokenizer, self._feature_groups, default_label, len(self.model.event_targets)
        )
        incomplete: set[str] = set()
        if self.look_back > self._online_look_back:
            for oldest in islice(state.events(), 1):  # Only targets may still read these.
                self.columns(oldest, incomplete)
        batch = None
        for batch in state.events(since=state.oldest_needed(watermark, self._online_look_back)):
            self.features.append(batch, self.columns(batch, incomplete))
            self._set_target_labels(batch)
        self.features.build_indexes()
        if incomplete:
            self.warnings.append(
                f"{self.version} reads {', '.join(map(quoted, sorted(incomplete)))}, which kept events lack or spell "
                "in a way that it cannot read. There it is missing. To fill it in, serve again with "
                f"{argument('history')}."
            )
        for task in self.model.tasks.values():
            task.load()
        on_events = [(None, self._fraud), *self.model.event_targets.items()]
        self._single_event_networks = {name: single_event_network(task) for name, task in on_events if task}
        if batch and self._fraud:
            last_columns = self.columns(EventBatch(row=batch.row[-1:], time=batch.time[-1:]), set())
            self.answers(np.array([len(self.features) - 1]), last_columns, [0])
        if batch:
            last_event = EventBatch(number=batch.number[-1:], time=batch.time[-1:], row=batch.row[-1:])
            for name in self.model.event_targets:
                self.target_answers(name, last_event, [0])

    def expired_share(self, state: ServerState, watermark: int) -> float:
        """Of the events in memory, those that no score needs any more."""
        times = self.features.time[: len(self.features)]
        expired = np.count_nonzero(times < state.oldest_needed(watermark, self._online_look_back))
        return int(expired) / max(len(times), 1)

    def add(self, events: EventBatch, replaced: Sequence[int]) -> tuple[np.ndarray, dict[str, list[Any]]]:
        """Return the events' rows in the online features, and their columns."""
        columns = self.columns(events, set())
        rows = self.features.add(events, columns, replaced)
        self._set_target_labels(events)
        return rows, columns

    def relabel_targets(self, events: list[Event]) -> None:
        """The events' rows have new labels."""
        if held := [event for event in events if self.features.holds(event.number)]:
            self._set_target_labels(EventBatch.of(held))

    def _set_target_labels(self, events: EventBatch) -> None:
        if self.model.event_targets:
            self.features.set_target_labels(
                events, self.parser.stored_labels(events.row, events.time, self.side_tables)
            )

    def answers(
        self, rows: np.ndarray, columns: dict[str, list[Any]], reason_counts: Sequence[int]
    ) -> list[dict[str, Any]]:
        """For each row, its score, whether that is an alert, and the reasons for an alert."""
        answers: list[dict[str, Any]] = [{"score": None, "alert": False, "reasons": []} for _ in rows]
        if not (self._fraud and self._policy):
            return answers
        sequences, examples, order = self.features.inputs(rows, self._encode_attributes(columns))
        inputs = ReplayedInputs(sequences, examples, self._single_event_networks[None])
        scores = self._fraud.scores(inputs, np.arange(len(rows)), self.config.runtime)
        amounts = np.array(columns["n0"], np.float64)[order] if self.config.data.amount else None
        alerts = self._policy.alerts(scores, amounts)
        for position, score, alert in zip(order.tolist(), scores.tolist(), alerts.tolist(), strict=True):
            answers[position].update(score=score, alert=alert)
        if any(reason_counts) and len(explained := np.flatnonzero(alerts & (np.array(reason_counts)[order] > 0))):
            positions = order[explained].tolist()
            raw_values = {alias: [values[position] for position in positions] for alias, values in columns.items()}
            explainer = EventExplainer(self.model, self._fraud, self.config, inputs, lambda _: raw_values)
            all_reasons = explainer.ablation(explained).reasons([reason_counts[position] for position in positions])
            for position, reasons in zip(positions, all_reasons, strict=True):
                answers[position]["reasons"] = reasons
        return answers

    def target_answers(self, name: str, events: EventBatch, reason_counts: Sequence[int]) -> list[dict[str, Any]]:
        """For each of some events that are in the online features, a target's prediction and any reasons."""
        task = self.model.event_targets[name]
        encoder = self.model.encoders[name]
        features = self.features
        columns = self.columns(events, set())
        rows = features.rows_of(events.number)
        sequences, examples, order = features.inputs(rows, self._encode_attributes(columns))
        numbers = np.arange(len(rows))
        labels = features.known_labels(rows, list(self.model.event_targets).index(name), encoder.spec.delay)
        predicted = task.linear_model.predict(token_bags(self.model.tokenizer, sequences, examples.rows(numbers)))
        keyed = features.keyed_events(rows[order])
        context = encoder.encode(examples.context[numbers], encoder.histories(labels), keyed, predicted)
        inputs = ReplayedInputs(sequences, replace(examples, context=context), self._single_event_networks[name])
        answers = pa.table(
            task.output.prediction_columns(task.scores(inputs, numbers, self.config.runtime))
        ).to_pylist()

        counts = np.array(reason_counts)[order]
        if len(explained := np.flatnonzero(counts)):
            raw_values = {alias: [values[index] for index in order[explained]] for alias, values in columns.items()}
            explainer = EventTargetExplainer(self.model, task, self.config, inputs, lambda _: raw_values)
            all_reasons = explainer.ablation(explained).reasons(counts[explained].tolist())
            for number, reasons in zip(explained.tolist(), all_reasons, strict=True):
                answers[number]["reasons"] = reasons
        return [answers[number] for number in order.argsort().tolist()]

    def _encode_attributes(self, columns: dict[str, list[Any]]) -> np.ndarray:
        arrays = {
            column.alias: pa.array(columns[column.alias], pa.float64() if column.is_number else pa.string())
            for column in self._attribute_columns
        }
        return self.model.attributes.encode(pa.table(arrays)) if arrays else np.zeros(0)

    def check_compatible(self, state: ServerState) -> None:
        """The id, the entity and the time of a stored event are never read again, nor are filtered events kept."""
        stored_data = state.setting("data")
        if stored_data and stored_data.get("where") != stable_dump(self.config.data).get("where"):
            raise ConfigError(
                f"{self.version} has another data.where than chose the events in {state.folder}, so they are not the "
                f"history that it expects. Serve it with a {argument('state')} of its own."
            )
        for name in ("id", "entity", "time"):
            columns = getattr(self.config.data, name)
            if stored_data and loose(str(columns)) != loose(str(stored_data[name])):
                raise ConfigError(
                    f"{self.version} has data.{name} {columns}, and the events in {state.folder} were kept with "
                    f"{stored_data[name]}. Serve it with a {argument('state')} of its own."
                )
