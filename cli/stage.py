"""`txnflow stage`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import ConfigArgument, HomeOption, JsonOption, SetOption, StageName
from txnflow.training.config import load_config
from txnflow.training.errors import Stopped, TransientError
from txnflow.training.store.graph import DEFINED
from txnflow.training.store.home import Home
from txnflow.training.store.runs import StageRecord


def stage(
    name: Annotated[
        StageName, typer.Argument(metavar="STAGE", help="prepare, pretrain, finetune, evaluate or report.")
    ],
    config: ConfigArgument,
    overrides: SetOption = None,
    prepared: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A prepare stage's folder, for a node that cannot see the source."),
    ] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run one stage with no Prefect, as under torchrun or Slurm.

    The stages before it must be complete. A later `txnflow run` reuses the result.
    """
    from txnflow.cli.progress import Display
    from txnflow.cli.results import link_rows
    from txnflow.training.pipeline.standalone import run_standalone
    from txnflow.training.tracking.mirroring import links, mirroring, stage_assignments

    place, settings, started = Home.find(home), load_config(config, overrides or ()), time.monotonic()
    display, assignments = Display(), []

    @contextmanager
    def around(key: str) -> Iterator[None]:
        if DEFINED[name.value].trains:
            assignments.extend(stage_assignments(place, settings, name.value, key))
        with display, mirroring(assignments, display.warn):
            yield

    try:
        result = run_standalone(
            place,
            settings,
            name.value,
            on_live=lambda live: display.update(name.value, live),
            prepared=prepared and prepared.absolute(),
            around=around,
        )
    except (Stopped, TransientError) as error:
        error.add_note("To continue, run the same command again.")
        raise
    if result is None:  # the first rank speaks for all
        return
    for warning in result.warnings:
        display.warn(warning)
    display.ended(name.value, StageRecord(status=result.status, seconds=time.monotonic() - started))
    found = links(assignments)
    output.emit({"stage": name.value, **result.model_dump(exclude={"format"}), "links": found})
    output.say_table([], [("Folder", result.path), *link_rows(place, found)])
