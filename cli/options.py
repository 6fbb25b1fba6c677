"""Arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from txnflow.store.graph import STAGE_DEFINITIONS

ConfigArgument = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config.", show_default=False)]
HomeOption = Annotated[
    Path | None,
    typer.Option("--home", metavar="DIR", help="Where state lives. By default TXNFLOW_HOME, else ./.txnflow."),
]
# `main` acts on it before the arguments are parsed, so that a usage error is JSON too.
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, such as finetune.lr=0.001. Repeatable."),
]
TargetOption = Annotated[str | None, typer.Option("--target", metavar="NAME", help="One of the targets, not fraud.")]


StageName = StrEnum("StageName", list(STAGE_DEFINITIONS))  # type: ignore[misc]
