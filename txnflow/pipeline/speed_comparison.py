"""Training the same steps afresh under two settings, to see what one costs or saves."""

import csv
import shutil
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from secrets import token_hex
from statistics import median

from pydantic import BaseModel

from txnflow.config import Config
from txnflow.config.loading import parse_config
from txnflow.errors import ConfigError
from txnflow.pipeline.child import run_in_child
from txnflow.pipeline.plan import StagePlan, plan_stage, stored_result
from txnflow.store.files import Document
from txnflow.store.graph import ancestors, node_of
from txnflow.store.home import Home
from txnflow.store.job import LiveStatus
from txnflow.store.progress import STEPS, read_journal

SIDES = ("a", "b")
_WARM_UP = 5
"""Steps that are not timed: they allocate memory and record graphs."""


class SideResult(BaseModel):
    settings: list[str]
    step_time_ms: float
    """The median."""
    compile_seconds: float
    final_loss: float
    steps_csv: Path


class SpeedComparison(Document):
    stage: str
    steps: int
    a: SideResult
    b: SideResult
    speedup: float
    """How many times faster a step of b is than one of a."""
    largest_loss_difference: float
    plot: Path
    warnings: list[str]


def compare(
    home: Home,
    config: Config,
    stage: str,
    steps: int,
    settings: dict[str, Sequence[str]],
    on_live: Callable[[str, LiveStatus], None],
) -> SpeedComparison:
    """`settings` has each side's overrides. The stages before `stage` come from the store, or are added to it."""
    # Logging every step makes each one wait for the device, so that its time is its own.
    section = stage.partition(".")[0]
    shared = [f"{section}.steps={steps}", f"{section}.eval_every={steps}", "runtime.log_every=1"]
    if stage == "pretrain":
        shared.append("pretrain.from=null")
    configs = {side: parse_config(config.model_dump(mode="json"), [*settings[side], *shared]) for side in SIDES}
    for side in SIDES:
        if reason := node_of(configs[side], stage).skipped:
            raise ConfigError(f"There is no {stage} stage to compare: {reason}.")
    folder = home.path / "comparisons" / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{token_hex(2)}"

    def obtain(plan: StagePlan, name: str) -> list[str]:
        log = folder / "logs" / f"{name.replace(' ', '-')}.log"
        result = stored_result(plan.folder) or run_in_child(plan, log, lambda live: on_live(name, live), lambda: None)
        return result.warnings

    warnings, sides, curves = [], {}, {}
    for side in SIDES:
        earlier: dict[str, Path] = {}
        for name in ancestors(configs[side], stage):
            plan = plan_stage(home, configs[side], name, earlier)
            obtain(plan, name)
            earlier[name] = plan.folder
        work = folder / f".{side}"
        plan = plan_stage(home, configs[side], stage, earlier)
        own = obtain(plan.model_copy(update={"folder": work, "lock": work.with_suffix(".lock")}), f"{stage} {side}")
        warnings += [f"{side}: {warning}" for warning in own]
        table = Path(shutil.copyfile(work / STEPS, folder / f"steps-{side}.csv"))
        with table.open() as file:
            curves[side] = [(float(row["loss"]), float(row["step_time_ms"])) for row in csv.DictReader(file)]
        sides[side] = SideResult(
            settings=list(settings[side]),
            step_time_ms=median(time for _, time in curves[side][min(_WARM_UP, steps - 1) :]),
            compile_seconds=sum(entry["metrics"].get("train/compile_seconds", 0) for entry in read_journal(work)),
            final_loss=curves[side][-1][0],
            steps_csv=table,
        )
        shutil.rmtree(work)
        work.with_suffix(".lock").unlink()

    comparison = SpeedComparison(
        stage=stage,
        steps=steps,
        a=sides["a"],
        b=sides["b"],
        speedup=sides["a"].step_time_ms / sides["b"].step_time_ms,
        largest_loss_difference=max(abs(a[0] - b[0]) for a, b in zip(curves["a"], curves["b"], strict=True)),
        plot=folder / "comparison.png",
        warnings=warnings,
    )
    _plot(comparison, curves)
    comparison.write(folder / "summary.json")
    return comparison


def _plot(comparison: SpeedComparison, curves: dict[str, list[tuple[float, float]]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    for column, (axes, title) in enumerate(zip(figure.subplots(1, 2), ("Loss", "Step time (ms)"), strict=True)):
        for name, side, style in (("a", comparison.a, "-"), ("b", comparison.b, "--")):
            label = f"{name}: {', '.join(side.settings) or 'as configured'}".replace("$", r"\$")
            values = [point[column] for point in curves[name]]
            axes.plot(range(1, len(values) + 1), values, style, label=label)
        axes.set(title=title, xlabel="step")
        axes.legend()
    axes.set_ylim(0, 3 * max(comparison.a.step_time_ms, comparison.b.step_time_ms))  # the first steps are outliers
    figure.savefig(comparison.plot, dpi=110)
