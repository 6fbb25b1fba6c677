"""`txnflow embed`."""

from enum import StrEnum
from typing import Annotated

import typer

from txnflow.cli.options import HomeOption, JsonOption
from txnflow.cli.score import (
    DataArgument,
    HistoryOption,
    ModelOption,
    OutputOption,
    ReadingOption,
    SinceOption,
    only_one,
    show,
)
from txnflow.training.store.home import Home


class Per(StrEnum):
    event = "event"
    entity = "entity"


def embed(
    data: DataArgument,
    model: ModelOption,
    file: OutputOption,
    per: Annotated[Per, typer.Option(help="A vector per event, or per entity at its last event.")] = Per.event,
    history: HistoryOption = None,
    since: SinceOption = None,
    overrides: ReadingOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write the backbone's vector for each event or entity."""
    from txnflow.cli.progress import Display
    from txnflow.training.scoring.batch import embed_file

    with Display() as display:
        display.waiting("Loading the model")
        summary = embed_file(
            Home.find(home),
            model,
            data,
            file,
            history=only_one("--history", history),
            since=since,
            per_entity=per is Per.entity,
            overrides=overrides or (),
            on_live=lambda live: display.update("embed", live),
        )
    show(summary, "vector")
