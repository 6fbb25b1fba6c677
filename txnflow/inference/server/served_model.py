"""One model at work: its reader, its memory of the kept events, and its answers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from txnflow.config.data import DataConfig
from txnflow.data.database import connect
from txnflow.data.encoding.histories import cutoff_features
from txnflow.data.headers import loose, quoted
from txnflow.errors import ConfigError, argument, override_argument
from txnflow.features.feature_groups import history_needed
from txnflow.features.periods import microseconds
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.cutoff_examples import reach_of
from txnflow.inference.explainers import EventExplainer
from txnflow.inference.server.online_features import Memory
from txnflow.inference.server.request_parser import Reader
from txnflow.inference.server.state import Events, State
from txnflow.prediction.anchors import EventInputs


class Served:
    def __init__(self, folder: Path, version: str, overrides: Sequence[str], scratch: Path) -> None:
        """It is read whole, so that it outlives its folder. It cannot score until it has `recall`ed."""
        self.model = model = StoredModel(folder)
        self.version, self.key, self.own_config = version, model.manifest.key, model.info.config(overrides)
        self.config, self.warnings = model.with_side_tables(self.own_config, folder)
        if not self.config.data.id:
            raise ConfigError(
                f"The model {version} was trained without data.id, and a server needs an id to count an event once "
                f"and to give it its label. Name the column: {override_argument('data.id=COLUMN')}"
            )
        for target in model.targets.values():  # a target whose features are gone is refused now, not on a request
            cutoff_features(self.config.data, model.tokenizer, model.attributes, target.target_spec)
        self.reach = max([0, *(reach_of(target.target_spec) for target in model.targets.values())])
        self._fraud = model.tasks.get(None) if model.targets else model.fraud()
        self._policy = self._fraud.policy(self.config) if self._fraud else None
        self._context = model.feature_groups if self._fraud else []
        if self._fraud:
            self.reach = max(self.reach, history_needed(self.config, self._context))
        self.delay, self._stack = microseconds(self.config.data.label_delay), ExitStack()
        con = self._stack.enter_context(connect(scratch, self.config.runtime.memory_bytes, 1))
        self.reader = Reader(con, model, self.config.data)

    def close(self) -> None:
        self._stack.close()

    def recall(self, state: State) -> None:
        unlisted = 0 if self.config.data.label_file else state.setting("unlisted")
        self.memory = Memory(self.config, self.model.tokenizer, self._context, unlisted)
        lacking, last = set[str](), None
        for last in state.events():
            self.memory.append(last, self.reader.columns(last.row, last.time, lacking))
        self.memory.index()
        if lacking:
            self.warnings.append(
                f"{self.version} reads {', '.join(map(quoted, sorted(lacking)))}, which kept events lack or spell in a "
                f"way that it cannot read. There it is missing. To fill it in, serve again with {argument('history')}."
            )
        self._load(last)

    def _load(self, last: Events | None) -> None:
        """So that no request waits for an import or a file."""
        for task in self.model.tasks.values():
            task.load()
        if last and self._fraud:
            row = Events(*(column[-1:] for column in last))  # type: ignore[arg-type]
            self.answers(np.array([len(self.memory) - 1]), self.reader.columns(row.row, row.time, set()), [0])

    def add(
        self, events: Events, replaced: Sequence[int]
    ) -> tuple[np.ndarray, dict[str, list[Any]], Callable[[], None]]:
        """Their rows, their columns, and what takes it back."""
        columns = self.reader.columns(events.row, events.time, set())
        undo = self.memory.undoing(events, columns, replaced)
        return self.memory.add(events, columns, replaced), columns, undo

    def answers(self, rows: np.ndarray, columns: dict[str, list[Any]], reasons: Sequence[int]) -> list[dict[str, Any]]:
        """For each row its score, whether that is an alert, and then up to so many reasons."""
        model, data = self.model, self.config.data
        found: list[dict[str, Any]] = [{"score": None, "alert": False, "reasons": []} for _ in rows]
        if not (self._fraud and self._policy):
            return found
        sequences, examples, order = self.memory.inputs(rows, self._attributes(data, columns))
        inputs = EventInputs(sequences, examples)
        scores = self._fraud.scores(inputs, np.arange(len(rows)), self.config.runtime)
        alerts = self._policy.alerts(scores, np.array(columns["n0"], np.float64)[order] if data.amount else None)
        for at, score, alert in zip(order.tolist(), scores.tolist(), alerts.tolist(), strict=True):
            found[at] |= {"score": score, "alert": alert}
        if len(chosen := np.flatnonzero(alerts & (np.array(reasons)[order] > 0))):
            places = order[chosen].tolist()
            as_read = {alias: [values[at] for at in places] for alias, values in columns.items()}
            explainer = EventExplainer(model, self._fraud, self.config, inputs, lambda _: as_read)
            for at, own in zip(places, explainer.ablation(chosen).reasons(max(reasons)), strict=True):
                found[at]["reasons"] = own[: reasons[at]]
        return found

    def _attributes(self, data: DataConfig, columns: dict[str, list[Any]]) -> np.ndarray:
        kinds = {column.alias: pa.float64() if column.is_number else pa.string() for column in data.attribute_columns}
        if not kinds:
            return np.zeros(0)
        return self.model.attributes.encode(
            pa.table({alias: pa.array(columns[alias], kinds[alias]) for alias in kinds})
        )

    def check_fit(self, state: State) -> None:
        """Kept events are told apart, grouped and dated once and for all."""
        data, theirs = self.config.data, state.setting("data")
        for name in ("id", "entity", "time") if theirs else ():
            if loose(str(own := getattr(data, name))) != loose(str(theirs[name])):
                raise ConfigError(
                    f"{self.version} has data.{name} {own}, and the events in {state.folder} were kept with "
                    f"{theirs[name]}. Serve it with a {argument('state')} of its own."
                )
