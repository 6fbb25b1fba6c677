"""`txnflow status`, and how the outcome of a run or a study is shown."""

from datetime import datetime
from typing import Annotated, Any

import typer

from txnflow.cli import output
from txnflow.cli.attending import describe, describe_stage
from txnflow.cli.options import HomeOption, JsonOption
from txnflow.training.errors import DamagedError, FormatError, TxnflowError
from txnflow.training.evaluation.results import INCUMBENT, RAW, Metrics, read_metrics
from txnflow.training.report.wording import MODEL_TITLES, metric_name
from txnflow.training.store.graph import METRICS
from txnflow.training.store.home import HOST, Home, usual_port
from txnflow.training.store.job import Live, read_live
from txnflow.training.store.outline import outline
from txnflow.training.store.runs import Run
from txnflow.training.study.state import RESULTS, Budget, Study, StudyResults, all_studies, is_study, study_outline
from txnflow.training.tracking.mirroring import links, registered_as, run_assignments

_LISTED = 20


def run_answer(run: Run) -> dict[str, Any]:
    try:
        assignments = run_assignments(run)
    except TxnflowError:  # a damaged config must not hide the rest
        assignments = []
    return outline(run) | {"model": registered_as(assignments), "links": links(assignments)}


def say_results(run: Run) -> None:
    answer = run_answer(run)
    by_task = read_metrics(run.folder / METRICS) if answer["test"] or answer["targets"] else {}
    fraud = by_task.get(None)
    targets = {name: metrics for name, metrics in by_task.items() if name}
    if fraud:
        output.say()
        _say_metrics(fraud)
    if targets:
        output.say()
        _say_targets(targets)
    places = [("Report", answer["report"])] if answer["report"] else [("Run", answer["run_dir"])]
    places += [("Model", answer["model"])] if answer["model"] else []
    output.say()
    output.say_table([], places + link_rows(run.home, answer["links"]))
    record = run.record()
    if record.until and record.state == "completed":
        output.say(f"To run the stages after {record.until}: {output.command_line(run.home, 'resume', run.id)}")


def link_rows(home: Home, found: dict[str, str]) -> list[tuple[str, str]]:
    rows = []
    if link := found.get("mlflow"):
        is_local = link.startswith(f"http://{HOST}:{usual_port(home, 'mlflow')}/")
        rows.append(("MLflow", f"{link}  (start it: {output.command_line(home, 'ui')})" if is_local else link))
    if link := found.get("wandb"):
        rows.append(("W&B", link))
    return rows


def _say_metrics(metrics: Metrics) -> None:
    counts = metrics.counts["test"]
    output.say(f"Test period: {counts.events:,} events, {counts.frauds:,} frauds")
    rows = []
    for arm, figures in metrics.test.items():
        interval = metrics.intervals.get(arm, {}).get("average_precision")
        rows.append(
            [
                arm,
                figure(figures["average_precision"]),
                f"{interval[0]:.3f} to {interval[1]:.3f}" if interval else "",
                figure(figures["roc_auc"]),
                {
                    metrics.shipped: "shipped, by validation",
                    RAW: "control: LightGBM on the raw columns",
                    INCUMBENT: "today's system",
                }.get(arm, ""),
            ]
        )
    output.say_table(["arm", "average precision", "95% interval", "ROC AUC", ""], rows, right=[1, 2, 3])


def _say_targets(targets: dict[str, Metrics]) -> None:
    arms, rows = ["finetuned", "gbdt", "fused"], []
    for name, found in targets.items():
        figures, control = {arm: figure(own[found.metric]) for arm, own in found.test.items()}, found.best_control
        shown = [f"{found.counts['test'].examples:,}", *(figures[arm] for arm in arms), found.shipped]
        rows.append([name, found.metric, *shown, f"{figures[control]} ({control})"])
    output.say_table(["target", "metric", "tested", *arms, "shipped", "best control"], rows, right=[2, 3, 4, 5])


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def show_study(this: Study) -> None:
    found = study_outline(this)
    output.emit(found)
    output.say(f"{this.id} of {found['name']}: {found['state']}")
    if found["state"] != "completed" or not found["results"]:
        output.say_table([], [(trial["run"], trial["state"], title) for title, trial in found["trials"].items()])
        if found["reason"]:
            output.say(found["reason"])
        if found["state"] != "running":
            output.say(f"To continue: {output.command_line(this.home, 'resume', this.id)}")
        return
    results = StudyResults.read(this.folder / RESULTS)
    for candidate in results.grid:
        if candidate.chosen:
            output.say(f"Chosen on validation: {' '.join(candidate.settings)}")
    for target, task in results.by_task().items():
        what = f"{metric_name(task.metric)} for {target or 'fraud'}"
        output.say(f"Test {what}: the mean (and standard deviation) over folds and seeds")
        budgets = task.budgets[::-1]
        rows = [
            [MODEL_TITLES[model], *(_cell(budget, model, task.metric) for budget in budgets)]
            for model in budgets[0].arms
        ]
        header = ["model", *(f"{100 * budget.label_share:g}% of labels" for budget in budgets)]
        output.say_table(header, rows, right=range(1, len(header)))
        output.say()
    output.say_table([], [("Report", found["report"])])


def status(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Without one, a list of runs.")] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show runs, their stages, and why one failed."""
    place = Home.find(home)
    if run and is_study(run):
        show_study(Study.open(place, run))
        return
    if run:
        this = Run.open(place, run)
        output.emit(run_answer(this))
        _say_run(this)
        say_results(this)
        return
    runs = Run.all(place)
    outlines = [_outline_if_readable(each) for each in runs]
    studies = [
        {"run": each.id, "name": each.record().name, "state": each.record().state} for each in all_studies(place)
    ]
    output.emit({"home": place.path, "runs": outlines[::-1], "studies": studies[::-1]})
    if studies:
        output.say_table(["study", "name", "state"], (list(each.values()) for each in studies[-_LISTED:]))
        output.say()
    if not runs:
        output.say(f"There are no runs in {place.path}. Start one: txnflow run CONFIG, or for the demo: txnflow run")
        return
    if len(runs) > _LISTED:
        output.say(f"The newest {_LISTED} of {len(runs)} runs; --json lists them all.")
    header = [
        "run",
        "name",
        "state",
        "shipped",
        "average precision",
        "targets" * any(o.get("targets") for o in outlines),
    ]
    output.say_table(header, map(_row, outlines[-_LISTED:]), right=[4])
    output.say()
    if outlines[-1]["state"] == "unreadable":
        output.say(outlines[-1]["reason"])
    else:
        _say_run(runs[-1])


def _outline_if_readable(run: Run) -> dict[str, Any]:
    try:
        return outline(run)
    except (DamagedError, FormatError) as error:
        return {
            "run": run.id,
            "run_dir": run.folder,
            "state": "unreadable",
            "reason": str(error),
            "stages": {},
        }


def _row(run: dict[str, Any]) -> list[str]:
    unfinished = (name for name, stage in run["stages"].items() if stage["status"] in ("running", "failed", "stopped"))
    stage, shipped = next(unfinished, None), run.get("shipped")
    score = figure(run["test"][shipped]["average_precision"]) if shipped else ""
    targets = ", ".join(
        f"{name} {own['metric']} {figure(own['test'][own['shipped']][own['metric']])}"
        for name, own in run.get("targets", {}).items()
    )
    state = f"{run['state']} in {stage}" if stage else run["state"]
    return [run["run"], run.get("name", ""), state, shipped or "", score, targets]


def _say_run(run: Run) -> None:
    record = run.record()
    output.say(f"Run {run.id} of {record.name}: {record.state} (started {_local(record.created)})")
    width = max(9, *map(len, record.stages))
    for stage, found in record.stages.items():
        live = _live(run, stage) if found.status == "running" else None
        output.say(f"  {stage:<{width}} {f'running {describe(live)}' if live else describe_stage(found)}")
        for warning in found.warnings:
            output.say(f"  {'':<{width}} warning: {warning}")
    if record.error and all(found.reason != record.error for found in record.stages.values()):
        output.say(record.error)
    if record.state not in ("completed", "running"):
        output.say(f"To continue: {output.command_line(run.home, 'resume', run.id)}")


def _live(run: Run, stage: str) -> Live | None:
    folder = run.stage_folder(stage)
    return read_live(folder) if folder else None


def _local(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M %Z}"


def _cell(budget: Budget, arm: str, metric: str) -> str:
    if arm not in budget.arms:
        return "-"
    spread = budget.arms[arm][metric]
    return figure(spread.mean) + ("" if spread.deviation is None else f" ({spread.deviation:.3f})")
