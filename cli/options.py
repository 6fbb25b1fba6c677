"""Arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import typer

from txnflow.errors import ConfigError
from txnflow.store.graph import STAGE_DEFINITIONS

ConfigArgument = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config.", show_default=False)]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, such as finetune.lr=0.001. Repeatable."),
]
TargetOption = Annotated[str | None, typer.Option(metavar="NAME", help="Use this target instead of fraud.")]
TimezoneOption = Annotated[str, typer.Option(metavar="TZ", help="The time zone of --cron, such as Europe/Paris.")]
StageName = StrEnum("StageName", list(STAGE_DEFINITIONS))  # type: ignore[misc]


def time_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ConfigError(f'--timezone "{name}" is not a known zone. Write one such as UTC or Europe/Paris.') from None
