"""Training the same steps from scratch under two sets of settings, to compare their speed and their losses."""

import csv
import shutil
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from secrets import token_hex
from statistics import median

from pydantic import BaseModel

from txnflow.config import Config
from txnflow.config.loading import parse_config
from txnflow.errors import ConfigError
from txnflow.pipeline.child import run_in_child
from txnflow.pipeline.plan import StagePlan, StageResult, fetch_inputs, plan_stage, stored_result
from txnflow.store import cache
from txnflow.store.files import Document
from txnflow.store.graph import ancestors, node_of
from txnflow.store.home import Home
from txnflow.store.job import LiveStatus
from txnflow.store.progress import STEPS, read_journal

SIDES = ("a", "b")
_WARM_UP_STEPS = 5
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
    home.create()
    folder = home.path / "comparisons" / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{token_hex(2)}"
    cache.use(folder)

    def ensure(plan: StagePlan, name: str) -> StageResult:
        log = folder / "logs" / f"{name.replace(' ', '-')}.log"
        return stored_result(plan.home, plan.folder) or run_in_child(plan, log, partial(on_live, name))

    warnings = []
    sides = {}
    losses = {}
    step_times = {}
    for side in SIDES:
        upstream: dict[str, Path] = {}
        for name in ancestors(configs[side], stage):
            upstream[name] = ensure(plan_stage(home, configs[side], name, upstream), name).path
        scratch = folder / f".{side}"
        plan = plan_stage(home, configs[side], stage, upstream)
        fetch_inputs(plan)
        plan = plan.model_copy(update={"folder": scratch, "home": Home(home.path)})  # nothing of it is published
        result = ensure(plan, f"{stage} {side}")
        warnings += [f"{side}: {warning}" for warning in result.warnings]
        steps_csv = Path(shutil.copyfile(scratch / STEPS, folder / f"steps-{side}.csv"))
        rows = list(csv.DictReader(steps_csv.read_text().splitlines()))
        losses[side] = [float(row["loss"]) for row in rows]
        step_times[side] = [float(row["step_time_ms"]) for row in rows]
        sides[side] = SideResult(
            settings=list(settings[side]),
            step_time_ms=median(step_times[side][min(_WARM_UP_STEPS, steps - 1) :]),
            compile_seconds=sum(entry["metrics"].get("train/compile_seconds", 0) for entry in read_journal(scratch)),
            final_loss=losses[side][-1],
            steps_csv=steps_csv,
        )
        shutil.rmtree(scratch)
        plan.home.lock_beside(scratch).path.unlink()

    comparison = SpeedComparison(
        stage=stage,
        steps=steps,
        a=sides["a"],
        b=sides["b"],
        speedup=sides["a"].step_time_ms / sides["b"].step_time_ms,
        largest_loss_difference=max(abs(a - b) for a, b in zip(losses["a"], losses["b"], strict=True)),
        plot=folder / "comparison.png",
        warnings=warnings,
    )
    _plot(comparison, {"Loss": losses, "Step time (ms)": step_times})
    comparison.write(folder / "summary.json")
    home.storage.publish(filter(Path.is_file, folder.iterdir()), lock=None)
    return comparison


def _plot(comparison: SpeedComparison, panels: dict[str, dict[str, list[float]]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name, side, style in (("a", comparison.a, "-"), ("b", comparison.b, "--")):
            label = f"{name}: {', '.join(side.settings) or 'as configured'}".replace("$", r"\$")
            axes.plot(range(1, len(curves[name]) + 1), curves[name], style, label=label)
        axes.set(title=title, xlabel="step")
        axes.legend()
    axes.set_ylim(0, 3 * max(comparison.a.step_time_ms, comparison.b.step_time_ms))  # the first steps are outliers
    figure.savefig(comparison.plot, dpi=110)
