"""`txnflow compare`."""

from enum import StrEnum
from typing import Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import ConfigArgument, HomeOption, JsonOption, SetOption
from txnflow.training.config import load_config
from txnflow.training.store.home import Home


class TrainingStage(StrEnum):
    pretrain = "pretrain"
    finetune = "finetune"


def compare(
    config: ConfigArgument,
    a: Annotated[list[str] | None, typer.Option("-a", metavar="KEY=VALUE", help="A setting of side a.")] = None,
    b: Annotated[list[str] | None, typer.Option("-b", metavar="KEY=VALUE", help="A setting of side b.")] = None,
    stage: Annotated[TrainingStage, typer.Option(help="The stage to train.")] = TrainingStage.pretrain,
    steps: Annotated[int, typer.Option(min=1, help="How many steps each side trains.")] = 200,
    overrides: SetOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time the same steps under two settings.

    By default a is eager and b is compiled. Another pair: -a pretrain.precision=fp32 -b pretrain.precision=bf16
    """
    from txnflow.cli.progress import Display
    from txnflow.training.pipeline import comparing

    if not a and not b:
        a, b = ["runtime.compile=off"], ["runtime.compile=on"]
    settings = load_config(config, overrides or ())
    with Display() as display:
        found = comparing.compare(
            Home.find(home), settings, stage.value, steps, {"a": a or [], "b": b or []}, display.update
        )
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
    output.say_table(["", "settings", "ms a step", "compiling (s)", "final loss"], rows, right=[2, 3, 4])
    output.say(f"b runs at {found.speedup:.2f} times a's speed.")
    output.say(f"Their losses differ by at most {found.largest_loss_difference:.2g}.")
    output.say(f"Plot, summary and steps: {found.plot.parent}")
