"""`txnflow stage` and `compare`: the commands that train without Prefect."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import ConfigArgument, HomeOption, JsonOption, SetOption, StageName, TargetOption
from txnflow.config import load_config
from txnflow.errors import Stopped, TransientError
from txnflow.store.files import writing
from txnflow.store.graph import STAGE_DEFINITIONS
from txnflow.store.home import Home
from txnflow.store.runs import StageRecord


def stage(
    name: Annotated[
        StageName,
        typer.Argument(metavar="STAGE", help="ingest, prepare, label, pretrain, finetune, evaluate, decide or report."),
    ],
    config: ConfigArgument,
    overrides: SetOption = None,
    prepared: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="DIR", help="A prepare or label stage's folder, for a node that cannot see the source. Repeatable."
        ),
    ] = None,
    target: TargetOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run one stage with no Prefect, as under torchrun or Slurm.

    The stages before it must be complete, but for ingest. A later `txnflow run` reuses the result.
    """
    from txnflow.cli.progress import Display
    from txnflow.cli.status import link_rows
    from txnflow.ops.tracking.launcher import links, mirroring, stage_assignments
    from txnflow.pipeline.runner import run_standalone

    place, settings, started = Home.find(home), load_config(config, overrides or ()), time.monotonic()
    display, assignments, node = Display(), [], f"{name.value}.{target}" if target else name.value

    @contextmanager
    def around(key: str) -> Iterator[None]:
        if STAGE_DEFINITIONS[name.value].trains:
            assignments.extend(stage_assignments(place, settings, node, key))
        with display, mirroring(assignments, display.warn):
            yield

    try:
        result = run_standalone(
            place,
            settings,
            node,
            on_live=lambda live: display.update(node, live),
            prepared=[folder.absolute() for folder in prepared or ()],
            around=around,
        )
    except (Stopped, TransientError) as error:
        error.add_note("To continue, run the same command again.")
        raise
    if result is None:  # the first rank speaks for all
        return
    for warning in result.warnings:
        display.warn(warning)
    display.ended(node, StageRecord(status=result.status, seconds=time.monotonic() - started))
    found = links(assignments)
    output.emit({"stage": node, **result.model_dump(exclude={"format"}), "links": found})
    output.echo_table([], [("Folder", result.path), *link_rows(place, found)])


class TrainingStage(StrEnum):
    pretrain = "pretrain"
    finetune = "finetune"


def compare(
    config: ConfigArgument,
    a: Annotated[list[str] | None, typer.Option("-a", metavar="KEY=VALUE", help="A setting of side a.")] = None,
    b: Annotated[list[str] | None, typer.Option("-b", metavar="KEY=VALUE", help="A setting of side b.")] = None,
    stage: Annotated[TrainingStage, typer.Option(help="The stage to train.")] = TrainingStage.pretrain,
    steps: Annotated[int, typer.Option(min=1, help="How many steps each side trains.")] = 200,
    target: TargetOption = None,
    overrides: SetOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time the same steps under two settings.

    By default a is eager and b is compiled. Another pair: -a pretrain.precision=fp32 -b pretrain.precision=bf16
    """
    from txnflow.cli.progress import Display
    from txnflow.pipeline import speed_comparison

    if not a and not b:
        a, b = ["runtime.compile=off"], ["runtime.compile=on"]
    place, settings = Home.find(home), load_config(config, overrides or ())
    with Display() as display, writing(place.path):
        node = f"{stage.value}.{target}" if target else stage.value
        found = speed_comparison.compare(place, settings, node, steps, {"a": a or [], "b": b or []}, display.update)
        for warning in found.warnings:
            display.warn(warning)
    output.emit(found.model_dump(exclude={"format"}))
    rows = [
        (
            name,
            ", ".join(side.settings),
            f"{side.step_time_ms:.1f}",
            f"{side.compile_seconds:.0f}",
            f"{side.final_loss:.4f}",
        )
        for name, side in (("a", found.a), ("b", found.b))
    ]
    output.echo_table(["", "settings", "ms a step", "compiling (s)", "final loss"], rows, right=[2, 3, 4])
    output.echo(f"b runs at {found.speedup:.2f} times a's speed.")
    output.echo(f"Their losses differ by at most {found.largest_loss_difference:.2g}.")
    output.echo(f"Plot, summary and steps: {found.plot.parent}")
