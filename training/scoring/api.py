"""A model in Python. docs/python-api.md describes it."""

import os
import warnings
from collections.abc import Mapping, Sequence, Sized
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from txnflow.training.bundle.folder import StoredModel
from txnflow.training.config import Config
from txnflow.training.errors import ConfigError
from txnflow.training.scoring.gathering import Request, Since
from txnflow.training.scoring.running import EMBEDDING, SCORE, run_model
from txnflow.training.sources.source import InMemory
from txnflow.training.store.home import Home
from txnflow.training.store.job import Watcher
from txnflow.training.tracking.locating import locate_model

Events = Any
"""A path (file, folder or glob), an Arrow table, a pandas or Polars DataFrame, a mapping of columns, a list of
rows, or one row as a mapping or a Series."""


class NotATable(ConfigError, TypeError):
    """What was given as events is of no type that holds them."""


class ScoringWarning(UserWarning):
    """Results were computed, but from too little history or from unusual input."""


class Model:
    """A trained model. Get one from `load_model`."""

    def __init__(self, stored: StoredModel, config: Config) -> None:
        self._stored = stored
        self.config = config
        """How it reads a table: `config.data` names the columns."""
        self.key = stored.manifest.key
        """The key of the stage that made it."""
        self.shipped = stored.arms.shipped if stored.can_score else None
        """The arm that scores. None for a backbone, which only embeds."""
        self.threshold = stored.arms.threshold if stored.can_score else None
        """An event is an alert when its score is at least this."""

    def __repr__(self) -> str:
        return f"Model(key={self.key!r}, shipped={self.shipped!r}, threshold={self.threshold!r})"

    def score(
        self, data: Events, *, history: Events = None, labels: Events = None, since: Since | None = None
    ) -> pa.Table:
        """`id` and `score` for each row of `data` from `since` on, in input order."""
        return self._run(SCORE, {"data": data, "history": history, "labels": labels}, since, last_only=False)

    def embed(
        self,
        data: Events,
        *,
        history: Events = None,
        since: Since | None = None,
        per: Literal["event", "entity"] = "event",
    ) -> pa.Table:
        """`id` and `embedding` for each row of `data` from `since` on, or with `entity` for each one's last."""
        if per not in ("event", "entity"):
            raise ConfigError(f'per is {per!r}, but it must be "event" or "entity".')
        return self._run(EMBEDDING, {"data": data, "history": history}, since, last_only=per == "entity")

    def _run(self, column: str, tables: Mapping[str, Events], since: Since | None, last_only: bool) -> pa.Table:
        given = {name: _source(name, table) for name, table in tables.items() if table is not None or name == "data"}
        request = Request.of(
            self.config.data, given["data"], given.get("history"), given.get("labels"), since, last_only
        )
        with run_model(self._stored, self.config, request, column, Watcher()) as results:
            table = results.reader(*(["entity", "id"] if last_only else ["id"])).read_all()
        for message in results.warnings:
            warnings.warn(message, ScoringWarning, stacklevel=3)
        return table


def load_model(
    model: str | os.PathLike[str], *, home: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()
) -> Model:
    """Load a RUN's model, a model's folder or NAME@ALIAS. `overrides` are those of `txnflow score --set`."""
    stored = StoredModel(locate_model(Home.find(home), model))
    # Read whole now, so that the model outlives its folder.
    _ = stored.backbone, stored.can_score and stored.network
    return Model(stored, stored.card.config(overrides))


def _source(name: str, table: Events) -> str | InMemory:
    if isinstance(table, str | os.PathLike):
        return str(Path(table).expanduser()) if str(table) else ""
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
