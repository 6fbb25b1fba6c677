"""A model in Python. docs/reference/python-api.md describes it."""

import os
import warnings
from collections.abc import Mapping, Sequence, Sized
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from txnflow.config import Config
from txnflow.config.addresses import resolve
from txnflow.data.sources.source import InMemory
from txnflow.errors import ConfigError
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.output_table import output_rows
from txnflow.inference.request import ScoreRequest, TimeArgument
from txnflow.inference.scorer import run_backbone, run_model
from txnflow.ops.tracking.model_references import locate_version
from txnflow.store.home import Home
from txnflow.store.job import ProgressReporter

Events = Any
"""A path (file, folder or glob), an Arrow table, a pandas or Polars DataFrame, a mapping of columns, a list of
rows, or one row as a mapping or a Series."""


class NotATable(ConfigError, TypeError):
    """What was given as events is of no type that holds them."""


class ScoringWarning(UserWarning):
    """Results were computed, but from unusual input, or with `force` from input that makes them wrong."""


class TargetInfo(NamedTuple):
    kind: str
    classes: list[str] | None
    shipped: str


class Model:
    """A trained model. Get one from `load_model`."""

    def __init__(self, stored: StoredModel, config: Config, version: str = "") -> None:
        self._stored = stored
        self._version = version or stored.manifest.key
        self.config = config
        """How it reads a table: `config.data` names the columns."""
        self.key = stored.manifest.key
        """The key of the stage that made it."""
        fraud = stored.tasks.get(None)
        policy = fraud.policy(config) if fraud else None
        self.shipped = fraud.candidates.shipped if fraud else None
        """The candidate model that scores fraud. None if it has no fraud labels."""
        self.threshold = policy.threshold if policy else None
        """An event is an alert when its score is at least this, unless the model has costs."""
        self.targets = {
            name: TargetInfo(task.output.kind, task.output.classes, task.candidates.shipped)
            for name, task in stored.targets.items()
        }
        self.event_targets = list(stored.event_targets)
        """The names of the targets that have an `event_label`."""

    def __repr__(self) -> str:
        return f"Model(key={self.key!r}, shipped={self.shipped!r}, threshold={self.threshold!r})"

    def score(
        self,
        data: Events,
        *,
        history: Events = None,
        labels: Events = None,
        since: TimeArgument | None = None,
        target: str | None = None,
        at: TimeArgument | None = None,
        entities: Events = None,
        reasons: int | None = None,
        alerts: bool = False,
        top: int | None = None,
        by_entity: bool = False,
        columns: Sequence[str] = (),
        force: bool = False,
    ) -> pa.Table:
        """`id` and `score` for each row of `data` from `since` on; or for a target, `entity` and `score` at `at`.

        A target with an `event_label` is scored by row, and for classes has `prediction` and `probability`.

        `reasons` adds `alert` and `reasons`. `alerts`, `top`, `by_entity` or `columns` makes it a ranked queue.
        Input that would give wrong results raises `TxnflowError`, or with `force` gets a `ScoringWarning`.
        """
        request = ScoreRequest(
            **_as_sources(data, history=history, labels=labels, entities=entities),
            since=since,
            target=target,
            at=at,
            reasons=reasons,
            alerts=alerts,
            top=top,
            by_entity=by_entity,
            columns=[columns] if isinstance(columns, str) else columns,
            force=force,
        )
        with run_model(self._stored, self.config, request, ProgressReporter()) as results:
            return _warn_and_return(output_rows(results, request, self._version).read_all(), results.warnings)

    def features(
        self,
        data: Events,
        *,
        history: Events = None,
        labels: Events = None,
        since: TimeArgument | None = None,
        force: bool = False,
    ) -> pa.Table:
        """`id`, and the features that fraud's models read of each row. A field's metadata has its `meaning`."""
        task = self._stored.fraud()
        features = task.metadata.features
        request = ScoreRequest(**_as_sources(data, history=history, labels=labels), since=since, force=force)
        with run_model(self._stored, self.config, request, ProgressReporter()) as results:
            table = results.keys("id")
            values = np.zeros((0, len(features)))
            if len(table):
                values = task.anchor.open(results.folder).features(results.numbers)
        for feature, column in zip(features, values.T, strict=True):
            field = pa.field(feature.name, pa.float32(), metadata={"meaning": feature.meaning})
            table = table.append_column(field, pa.array(column, pa.float32(), from_pandas=True))
        return _warn_and_return(table, results.warnings)

    def embed(
        self,
        data: Events,
        *,
        history: Events = None,
        since: TimeArgument | None = None,
        per: Literal["event", "entity"] = "event",
        at: TimeArgument | None = None,
        force: bool = False,
    ) -> pa.Table:
        """`id` and `embedding` for each row of `data` from `since` on, or with `entity` for each one's last.

        With `at` there is a row for each entity, whose vector pools its whole history before that time.
        """
        if per not in ("event", "entity"):
            raise ConfigError(f'per is {per!r}, but it must be "event" or "entity".')
        last_event_only = per == "entity" or at is not None
        sources = _as_sources(data, history=history)
        request = ScoreRequest(**sources, since=since, at=at, last_event_only=last_event_only, force=force)
        with run_backbone(self._stored, self.config, request, ProgressReporter()) as results:
            return _warn_and_return(output_rows(results, request, self._version).read_all(), results.warnings)


def _as_sources(data: Events, **optional: Events) -> dict[str, Any]:
    tables = {"data": data} | {name: table for name, table in optional.items() if table is not None}
    return {name: as_source(name, table) for name, table in tables.items()}


def _warn_and_return(table: pa.Table, messages: list[str]) -> pa.Table:
    for message in messages:
        warnings.warn(message, ScoringWarning, stacklevel=3)
    return table


def load_model(
    model: str | os.PathLike[str], *, home: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()
) -> Model:
    """Load a RUN's model, a model's folder or NAME@ALIAS. `overrides` are those of `txnflow score --set`."""
    folder, version = locate_version(Home.find(home), model)
    stored = StoredModel(folder)
    # Everything is read now, so that the model outlives its folder.
    _ = stored.backbone
    for task in stored.tasks.values():
        task.load()
    return Model(stored, stored.info.config(overrides), version)


def as_source(name: str, table: Events) -> str | InMemory:
    if isinstance(table, str | os.PathLike):
        return resolve(table, name, queries=True)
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
    arrays = [_as_array(values) for _, values in table.items()]
    return InMemory(name, pa.table(arrays, names=[str(column) for column in table]))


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
