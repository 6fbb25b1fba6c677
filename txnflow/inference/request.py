"""What a user asks of a model. The command line, the flow, the server and the Python API all build a `ScoreRequest`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from txnflow.config.data import DataConfig
from txnflow.config.values import parse_moment
from txnflow.data.headers import quoted
from txnflow.data.sources.source import Files, Source
from txnflow.errors import ConfigError, argument
from txnflow.features.periods import time_of

if TYPE_CHECKING:
    from txnflow.data.database import Connection

MAX_REASONS = 20


@dataclass(frozen=True)
class ExactTime:
    """A time that txnflow has worked out itself, which needs no parsing."""

    microseconds: int


TimeArgument = str | int | float | date | ExactTime
"""A date, or a number in the unit of the table's time column."""


@dataclass(frozen=True)
class ScoreRequest:
    """A table is a `Source`, or the path of a file, a folder or a glob."""

    data: str | Source
    history: str | Source | None = None
    """Earlier events, which inform the results and get none."""
    labels: str | Source | None = None
    """The known frauds."""
    since: TimeArgument | None = None
    """The rows of `data` before this time are history too."""
    target: str | None = None
    """None is fraud, or the only target of a model that has nothing else."""
    at: TimeArgument | None = None
    """Only events before this time count. For a target it is the cutoff."""
    entities: str | Source | None = None
    """The entities for which to predict a target. The table may give each its own cutoff."""
    reasons: int | None = None
    alerts: bool = False
    top: int | None = None
    by_entity: bool = False
    columns: Sequence[str] = ()
    last_event_only: bool = False
    """Of each entity's events, only the last gets a result."""
    until: TimeArgument | None = None
    """The rows of `data` from this time on get no result."""
    event_filter: "Callable[[Connection, DataConfig, str], str] | None" = None
    """Takes the SQL condition by which the rows of the table `given` would get a result, and returns a narrower one."""
    rejects: Path | None = None
    """Where to list the rows of `data` that are skipped."""
    force: bool = False
    """Whether to go on when input validation finds an error."""

    def __post_init__(self) -> None:
        check_reasons(self.reasons or 0)
        if self.top is not None and self.top < 1:
            raise ConfigError(f"{argument('top')} is {self.top}. Ask for at least 1.")

    @property
    def is_queue(self) -> bool:
        """Whether the output is a review queue, and not a score for every row in the order of the input."""
        return self.alerts or self.top is not None or self.by_entity or bool(self.columns)

    @property
    def tables(self) -> dict[str, str | Source]:
        """The tables that were given, by the name of their parameter."""
        tables = {"data": self.data, "history": self.history, "labels": self.labels, "entities": self.entities}
        return {name: table for name, table in tables.items() if table is not None}

    def sources(self, data: DataConfig) -> dict[str, Source]:
        """The tables, once each is known to be there. Files of events are taken to be saved like the model's own."""
        sources = {}
        for name, table in self.tables.items():
            if isinstance(table, str):
                table = Files.of(data, table) if name in ("data", "history") else Files(table)
            if not table.name:
                raise ConfigError(f"{argument(name)} is empty. Give a file, a folder or a glob.")
            table.files()
            sources[name] = table
        return sources


def check_reasons(count: int) -> None:
    if not 0 <= count <= MAX_REASONS:
        raise ConfigError(f"{argument('reasons')} is {count}. Ask for 0 to {MAX_REASONS}.")


def parse_time(parameter: str, value: TimeArgument | None, data: DataConfig) -> int | None:
    """The time in microseconds. A date without a zone is in the table's."""
    if value is None:
        return None
    if isinstance(value, ExactTime):
        return value.microseconds
    name = argument(parameter)
    try:
        moment = parse_moment(value)
        if isinstance(moment, str) and data.timezone:
            written = datetime.fromisoformat(value.isoformat() if isinstance(value, date) else str(value).strip())
            moment = parse_moment(written.replace(tzinfo=written.tzinfo or ZoneInfo(data.timezone)))
    except ValueError as error:
        raise ConfigError(f"{name} is {quoted(value)}: {error}.") from None
    if isinstance(moment, str) and data.time_format in ("day", "hour", "minute"):
        raise ConfigError(f"{name} is the date {moment}, but data.time counts {data.time_format}s. Give a number.")
    return time_of(moment, data.time_unit, name)
