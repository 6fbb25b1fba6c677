"""What a server is started with, beside its models."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from txnflow.config.values import parse_duration
from txnflow.data.headers import quoted
from txnflow.data.sources.source import Source
from txnflow.errors import ConfigError, argument
from txnflow.features.periods import DAY, microseconds

DEFAULT_ARCHIVE = 1825 * DAY


@dataclass(frozen=True)
class ServerOptions:
    state: Path | None
    history: str | Source | None
    labels: str | Source | None
    columns: Sequence[str]
    """Those to store beside the columns that the models read."""
    archive: int | None
    """How long events, answers and labels are kept for the log. None leaves it as the state has it."""
    force: bool
    overrides: Sequence[str]


def parse_archive(value: str | timedelta | None) -> int | None:
    if value is None:
        return None
    try:
        return microseconds(parse_duration(value))
    except ValueError as error:
        raise ConfigError(f"{argument('archive')} is {quoted(value)}: {error}.") from None
