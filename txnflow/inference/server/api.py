"""The server's engine in your own process. docs/reference/python-api.md describes it."""

import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from txnflow.background import BackgroundThread, is_exiting
from txnflow.errors import ConfigError, TxnflowError
from txnflow.inference.api import Events, ScoringWarning, as_source
from txnflow.inference.request import TimeArgument, check_reasons
from txnflow.inference.server.engine import UPKEEP_SECONDS, Engine, EventsToScore, watchers_by_role
from txnflow.inference.server.options import ServerOptions, parse_archive
from txnflow.store.home import Home

PathArgument = str | os.PathLike[str]
Rows = Mapping[str, Any] | Sequence[Mapping[str, Any]]


class Scorer:
    """Scores events one by one, and keeps them as their entities' history. The arguments are `txnflow serve`'s.

    Each method returns what the server's route would. Any thread may call it.
    """

    def __init__(
        self,
        model: PathArgument,
        *,
        history: Events = None,
        labels: Events = None,
        state: PathArgument | None = None,
        shadow: PathArgument | None = None,
        columns: Sequence[str] = (),
        archive: str | timedelta | None = None,
        force: bool = False,
        home: PathArgument | None = None,
        overrides: Sequence[str] = (),
    ) -> None:
        options = ServerOptions(
            state=None if state is None else Path(state),
            history=None if history is None else as_source("history", history),
            labels=None if labels is None else as_source("labels", labels),
            columns=[columns] if isinstance(columns, str) else columns,
            archive=parse_archive(archive),
            force=force,
            overrides=overrides,
        )
        self._engine = Engine(watchers_by_role(Home.find(home), model, shadow), options, _warn)
        self._is_closed = False
        self._upkeep_thread = BackgroundThread("txnflow-upkeep", self._run_upkeep)
        self._upkeep_thread.start()

    def score(self, events: Rows, *, reasons: int = 0, targets: Sequence[str] = ()) -> dict[str, Any]:
        """Score one event, or a list of them, and predict the `targets` that have a label for each event."""
        check_reasons(reasons or 0)
        [answer] = self._open_engine().score([EventsToScore(_as_list(events), reasons or 0, _as_list(targets))])
        self._engine.catch_up()
        if isinstance(answer, TxnflowError):
            raise answer
        return answer

    def label(self, labels: Rows, *, target: str | None = None) -> dict[str, Any]:
        """Report labels of fraud, or of a `target`. Each has `id`, `label` and, optionally, `known_at`."""
        return self._open_engine().label(_as_list(labels), target)

    def target(
        self, name: str, entities: Sequence[Any], *, at: TimeArgument | None = None, force: bool = False
    ) -> dict[str, Any]:
        return self._open_engine().target(name, _as_list(entities), at, force)

    def close(self) -> None:
        """Release the state for another Scorer. Nothing is lost if this is never called."""
        self._is_closed = True
        self._upkeep_thread.stopping.set()
        self._upkeep_thread.join()
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_engine(self) -> Engine:
        if self._is_closed:
            raise ConfigError("This Scorer is closed. Make a new one, which goes on from its state.")
        return self._engine

    def _run_upkeep(self, stopping: threading.Event) -> None:
        while not stopping.wait(UPKEEP_SECONDS):
            self._engine.upkeep()


def _warn(message: str) -> None:
    if not is_exiting():  # The exit makes a reload fail, which changes nothing.
        warnings.warn(message, ScoringWarning, stacklevel=2)


def _as_list(rows: Any) -> list[Any]:
    if hasattr(rows, "to_pylist"):  # Arrow
        return rows.to_pylist()
    if hasattr(rows, "to_dicts"):  # Polars
        return rows.to_dicts()
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):  # pandas
        return rows.to_dict("records")
    return [rows] if isinstance(rows, Mapping | str | int) else list(rows)
