"""Arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from txnflow.store.graph import STAGE_DEFINITIONS

ConfigArgument = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config.", show_default=False)]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, such as finetune.lr=0.001. Repeatable."),
]
TargetOption = Annotated[str | None, typer.Option(metavar="NAME", help="Use this target instead of fraud.")]
StageName = StrEnum("StageName", list(STAGE_DEFINITIONS))  # type: ignore[misc]
