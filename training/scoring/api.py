"""A model in Python. docs/python-api.md describes it."""

import os
import warnings
from collections.abc import Mapping, Sequence, Sized
from itertools import chain
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from txnflow.training.bundle.folder import StoredModel
from txnflow.training.config import Config
from txnflow.training.errors import ConfigError
from txnflow.training.scoring.gathering import Request, Since
from txnflow.training.scoring.queue import Wanted, fraud_output
from txnflow.training.scoring.running import EMBEDDING, SCORE, run_model
from txnflow.training.scoring.targets import answer, refuse_for_fraud
from txnflow.training.sources.source import Files, InMemory
from txnflow.training.store.home import Home
from txnflow.training.store.job import Watcher
from txnflow.training.tracking.locating import locate_version

Events = Any
"""A path (file, folder or glob), an Arrow table, a pandas or Polars DataFrame, a mapping of columns, a list of
rows, or one row as a mapping or a Series."""


class NotATable(ConfigError, TypeError):
    """What was given as events is of no type that holds them."""


class ScoringWarning(UserWarning):
    """Results were computed, but from too little history or from unusual input."""


class TargetInfo(NamedTuple):
    kind: str
    classes: list[str] | None
    shipped: str


class Model:
    """A trained model. Get one from `load_model`."""

    def __init__(self, stored: StoredModel, config: Config, version: str = "") -> None:
        self._stored, self._version = stored, version or stored.manifest.key
        self.config = config
        """How it reads a table: `config.data` names the columns."""
        self.key = stored.manifest.key
        """The key of the stage that made it."""
        self.shipped = stored.arms.shipped if stored.can_score else None
        """The arm that scores. None if it has no fraud labels."""
        self.threshold = stored.policy(config).threshold if stored.can_score else None
        """An event is an alert when its score is at least this, unless the model has costs."""
        self.targets = {
            name: TargetInfo(each.question.kind, each.question.classes, each.arms.shipped)
            for name, each in stored.targets.items()
        }

    def __repr__(self) -> str:
        return f"Model(key={self.key!r}, shipped={self.shipped!r}, threshold={self.threshold!r})"

    def score(
        self,
        data: Events,
        *,
        history: Events = None,
        labels: Events = None,
        since: Since | None = None,
        target: str | None = None,
        at: Since | None = None,
        entities: Events = None,
        reasons: int | None = None,
        alerts: bool = False,
        top: int | None = None,
        by_entity: bool = False,
        columns: Sequence[str] = (),
    ) -> pa.Table:
        """`id` and `score` for each row of `data` from `since` on; or for a target, `entity` and `score` at `at`.

        `reasons` adds `alert` and `reasons`. Any of the last four makes it a ranked queue.
        """
        wanted = Wanted(reasons, alerts, top, by_entity, [columns] if isinstance(columns, str) else columns)
        request = self._request(data, history, labels, since, False, at)
        if (target := self._stored.asked_about(target)) is None:
            refuse_for_fraud(self._stored, at, entities)
            with run_model(self._stored, self.config, request, SCORE, Watcher()) as results:
                table = fraud_output(results, self._stored, self.config, request, wanted, self._version).read_all()
            return _warning_of(table, results.warnings)
        listed = None if entities is None else as_source("entities", entities)
        source = Files(listed) if isinstance(listed, str) else listed
        found = answer(self._stored, self.config, target, request, source, Watcher(), wanted)
        return _warning_of(found.table, found.warnings)

    def features(
        self, data: Events, *, history: Events = None, labels: Events = None, since: Since | None = None
    ) -> pa.Table:
        """`id`, and what fraud's arms read of each row. A field's metadata has its `meaning`."""
        from txnflow.training.scoring.explaining import feature_table

        request = self._request(data, history, labels, since, False, None)
        with run_model(self._stored, self.config, request, SCORE, Watcher()) as results:
            return _warning_of(feature_table(self._stored, results), results.warnings)

    def embed(
        self,
        data: Events,
        *,
        history: Events = None,
        since: Since | None = None,
        per: Literal["event", "entity"] = "event",
        at: Since | None = None,
    ) -> pa.Table:
        """`id` and `embedding` for each row of `data` from `since` on, or with `entity` for each one's last.

        With `at` it is always each entity's last event before that time.
        """
        if per not in ("event", "entity"):
            raise ConfigError(f'per is {per!r}, but it must be "event" or "entity".')
        last_only = per == "entity" or at is not None
        request = self._request(data, history, None, since, last_only, at)
        with run_model(self._stored, self.config, request, EMBEDDING, Watcher()) as results:
            return _warning_of(results.reader(*["entity"] * last_only, "id").read_all(), results.warnings)

    def _request(
        self, data: Events, history: Events, labels: Events, since: Since | None, last_only: bool, at: Since | None
    ) -> Request:
        earlier = None if history is None else as_source("history", history)
        frauds = None if labels is None else as_source("labels", labels)
        return Request.of(self.config.data, as_source("data", data), earlier, frauds, since, last_only, at)


def _warning_of(table: pa.Table, messages: list[str]) -> pa.Table:
    for message in messages:
        warnings.warn(message, ScoringWarning, stacklevel=3)
    return table


def load_model(
    model: str | os.PathLike[str], *, home: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()
) -> Model:
    """Load a RUN's model, a model's folder or NAME@ALIAS. `overrides` are those of `txnflow score --set`."""
    folder, version = locate_version(Home.find(home), model)
    stored = StoredModel(folder)
    # Read whole now, so that the model outlives its folder.
    _ = (
        stored.backbone,
        stored.can_score and (stored.network, stored.meanings),
        [each.network for each in stored.targets.values()],
    )
    return Model(stored, stored.card.config(overrides), version)


def as_source(name: str, table: Events) -> str | InMemory:
    if isinstance(table, str | os.PathLike):
        return os.path.expanduser(table)  # noqa: PTH111 (a Path would spoil an address)
    if hasattr(table, "iloc") and hasattr(table, "columns"):
        indexed = [level for level in table.index.names if level is not None and level not in table.columns]
        table = table.reset_index(indexed) if indexed else table
    elif hasattr(table, "__arrow_c_stream__") and not hasattr(table, "iloc"):
        return InMemory(name, pa.table(table))
    elif hasattr(table, "iloc") or isinstance(table, Mapping):
        table = dict(table.items())
        if not any(map(_is_column, table.values())):
            table = {column: [value] for column, value in table.items()}
        elif len({len(values) if _is_column(values) else None for values in table.values()}) > 1:
            raise ConfigError(f"The columns of {name} differ in length. Give each a value for every event.")
    elif isinstance(table, list | tuple) and table and all(isinstance(row, Mapping) for row in table):
        table = {column: [row.get(column) for row in table] for column in dict.fromkeys(chain(*table))}
    else:
        raise NotATable(
            f"{name} is {'an empty' if table == [] else 'a'} {type(table).__name__}. Give a path, an Arrow table, "
            "a DataFrame, a dict of columns, a list of dicts, or one event as a dict or Series."
        )
    columns = [(str(column), _as_array(values)) for column, values in table.items()]
    return InMemory(name, pa.table([array for _, array in columns], names=[column for column, _ in columns]))


def _is_column(values: Any) -> bool:
    return isinstance(values, Sized) and not isinstance(values, str | bytes)


def _as_array(values: Any) -> pa.Array:
    try:
        array = pa.array(values, from_pandas=True)
        if not (pa.types.is_nested(array.type) or isinstance(array.type, pa.BaseExtensionType)):
            return array
    except (pa.ArrowException, OverflowError):  # values of several types, which are read from their text
        pass
    return pa.array([None if value is None else str(value) for value in values], pa.string())
