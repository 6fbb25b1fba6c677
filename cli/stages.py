"""`txnflow stage` and `compare`: the commands that train without Prefect."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import ConfigArgument, SetOption, StageName, TargetOption
from txnflow.cli.progress import Display
from txnflow.cli.status import link_rows
from txnflow.config import load_config
from txnflow.errors import Stopped, TransientError
from txnflow.ops.tracking.launcher import links, mirroring, stage_assignments
from txnflow.pipeline import speed_comparison
from txnflow.store.files import writing
from txnflow.store.graph import STAGE_DEFINITIONS, node_name
from txnflow.store.home import Home, local_copy_of_folder
from txnflow.store.runs import StageRecord


def stage(
    home: Home,
    name: Annotated[
        StageName,
        typer.Argument(
            metavar="STAGE", help="ingest, prepare, label, pretrain, finetune, baseline, evaluate, decide or report."
        ),
    ],
    config: ConfigArgument,
    overrides: SetOption = None,
    prepared: Annotated[
        list[str] | None,
        typer.Option(metavar="DIR", help="A prepare or label stage's folder, to use in place of the data. Repeatable."),
    ] = None,
    target: TargetOption = None,
) -> None:
    """Run one stage without Prefect, as under torchrun or Slurm.

    The earlier stages must be complete, except ingest and baseline. A later `txnflow run` reuses the result.
    """
    from txnflow.pipeline.runner import run_standalone

    settings = load_config(config, overrides or ())
    started = time.monotonic()
    node = node_name(name.value, target)
    display = Display()
    assignments = []

    @contextmanager
    def tracking(key: str) -> Iterator[None]:
        if STAGE_DEFINITIONS[name.value].trains:
            assignments.extend(stage_assignments(home, settings, node, key))
        with display, mirroring(assignments, display.warn):
            yield

    folders = list(map(local_copy_of_folder, prepared or ()))
    try:
        result = run_standalone(home, settings, node, partial(display.update, node), folders, around=tracking)
    except (Stopped, TransientError) as error:
        error.add_note("To continue, run the same command again.")
        raise
    if result is None:  # only rank 0 prints
        return
    display.warn(*result.warnings)
    display.ended(node, StageRecord(status=result.status, seconds=time.monotonic() - started))
    urls = links(assignments)
    address = home.address(result.path)
    output.emit({"stage": node, **result.model_dump(exclude={"format"}), "path": address, "links": urls})
    output.echo_table([("Folder", address), *link_rows(home, urls)])


class TrainingStage(StrEnum):
    pretrain = "pretrain"
    finetune = "finetune"


def compare(
    home: Home,
    config: ConfigArgument,
    a: Annotated[list[str] | None, typer.Option("-a", metavar="KEY=VALUE", help="An override for side a.")] = None,
    b: Annotated[list[str] | None, typer.Option("-b", metavar="KEY=VALUE", help="An override for side b.")] = None,
    stage: Annotated[TrainingStage, typer.Option(help="The stage to train.")] = TrainingStage.pretrain,
    steps: Annotated[int, typer.Option(min=1, help="How many steps each side trains.")] = 200,
    target: TargetOption = None,
    overrides: SetOption = None,
) -> None:
    """Compare the training speed of two sets of settings.

    By default a is eager and b is compiled. Another pair: -a pretrain.precision=fp32 -b pretrain.precision=bf16
    """
    if not a and not b:
        a = ["runtime.compile=off"]
        b = ["runtime.compile=on"]
    settings = load_config(config, overrides or ())
    node = node_name(stage.value, target)
    with Display() as display, writing(home.path):
        result = speed_comparison.compare(home, settings, node, steps, {"a": a or [], "b": b or []}, display.update)
        display.warn(*result.warnings)
    output.emit(result.model_dump(exclude={"format"}), home)
    rows = []
    for name, side in (("a", result.a), ("b", result.b)):
        measurements = [f"{side.step_time_ms:.1f}", f"{side.compile_seconds:.0f}", f"{side.final_loss:.4f}"]
        rows.append([name, ", ".join(side.settings), *measurements])
    output.echo_table(rows, ["", "settings", "ms a step", "compiling (s)", "final loss"], right=[2, 3, 4])
    output.echo(f"b runs at {result.speedup:.2f} times a's speed.")
    output.echo(f"Their losses differ by at most {result.largest_loss_difference:.2g}.")
    output.echo(f"Plot, summary and steps: {home.address(result.plot.parent)}")
