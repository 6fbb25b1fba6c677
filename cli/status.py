"""`txnflow status`, and how the outcome of a run or a study is shown."""

from datetime import datetime
from typing import Annotated, Any

import typer

from txnflow.cli import output
from txnflow.cli.options import HomeOption, JsonOption
from txnflow.cli.progress import describe, describe_stage
from txnflow.errors import DamagedError, FormatError, TxnflowError
from txnflow.evaluation.report.task import TaskReport
from txnflow.evaluation.report.verdict import verdict
from txnflow.evaluation.report.wording import MODEL_NAMES, metric_name
from txnflow.ops.tracking.launcher import links, registered_as, run_assignments
from txnflow.ops.tracking.run_summary import outline, run_metrics
from txnflow.pipeline.study.state import (
    RESULTS,
    BudgetResult,
    Study,
    StudyResults,
    all_studies,
    describe_study,
    is_study,
)
from txnflow.store.home import HOST, Home, default_port
from txnflow.store.job import LiveStatus, read_live_status
from txnflow.store.runs import Run

_LISTED = 20


def run_answer(run: Run) -> dict[str, Any]:
    try:
        assignments = run_assignments(run)
    except TxnflowError:  # a damaged config must not hide the rest
        assignments = []
    return outline(run) | {"model": registered_as(assignments), "links": links(assignments)}


def say_results(run: Run) -> None:
    answer = run_answer(run)
    for target, metrics in run_metrics(run).items():
        output.echo()
        _say_task(TaskReport(target, metrics))
    places = [("Report", answer["report"])] if answer["report"] else [("Run", answer["run_dir"])]
    places += [("Model", answer["model"])] if answer["model"] else []
    output.echo()
    output.echo_table([], places + link_rows(run.home, answer["links"]))
    record = run.record()
    if record.until and record.state == "completed":
        output.echo(f"To run the stages after {record.until}: {output.command_line(run.home, 'resume', run.id)}")


def link_rows(home: Home, urls: dict[str, str]) -> list[tuple[str, str]]:
    rows = []
    if link := urls.get("mlflow"):
        is_local = link.startswith(f"http://{HOST}:{default_port(home, 'mlflow')}/")
        rows.append(("MLflow", f"{link}  (start it: {output.command_line(home, 'ui')})" if is_local else link))
    if link := urls.get("wandb"):
        rows.append(("W&B", link))
    return rows


def _say_task(task: TaskReport) -> None:
    metrics = task.metrics
    output.echo(verdict(task).headline)
    output.echo(f"Test period: {task.sample()}")
    others = task.main_metrics[1:]
    rows = []
    for model, figures in metrics.test.items():
        estimate = metrics.estimate(model, metrics.metric)
        interval = f"{figure(estimate.low)} to {figure(estimate.high)}" if estimate.interval else ""
        remark = MODEL_NAMES[model] + (", selected" if model == metrics.shipped else "")
        rows.append([model, figure(estimate.value), interval, *(figure(figures[name]) for name in others), remark])
    header = ["model", metric_name(metrics.metric), "95% interval", *map(metric_name, others), ""]
    output.echo_table(header, rows, right=range(1, len(header) - 1))


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def task_figure(target: str | None, metric: str, value: float | None) -> str:
    return f"{target or 'fraud'}: {metric_name(metric)} {figure(value)}"


def show_study(this: Study) -> None:
    facts = describe_study(this)
    output.emit(facts)
    output.echo(f"{this.id} of {facts['name']}: {facts['state']}")
    if facts["state"] != "completed" or not facts["results"]:
        output.echo_table([], [(trial["run"], trial["state"], title) for title, trial in facts["trials"].items()])
        if facts["reason"]:
            output.echo(facts["reason"])
        if facts["state"] != "running":
            output.echo(f"To continue: {output.command_line(this.home, 'resume', this.id)}")
        return
    results = StudyResults.read(this.folder / RESULTS)
    for candidate in results.grid:
        if candidate.chosen:
            output.echo(f"Chosen on validation: {' '.join(candidate.settings)}")
    for target, task in results.by_task().items():
        what = f"{metric_name(task.metric)} for {target or 'fraud'}"
        output.echo(f"Test {what}: the mean (and standard deviation) over folds and seeds")
        budgets = task.budgets[::-1]
        rows = [[model, *(_cell(budget, model, task.metric) for budget in budgets)] for model in budgets[0].arms]
        header = ["model", *(f"{100 * budget.label_share:g}% of labels" for budget in budgets)]
        output.echo_table(header, rows, right=range(1, len(header)))
        output.echo()
    output.echo_table([], [("Report", facts["report"])])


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
    outlines = [_outline_if_readable(listed) for listed in runs]
    studies = [
        {"run": study.id, "name": study.record().name, "state": study.record().state} for study in all_studies(place)
    ]
    output.emit({"home": place.path, "runs": outlines[::-1], "studies": studies[::-1]})
    if studies:
        output.echo_table(["study", "name", "state"], (list(study.values()) for study in studies[-_LISTED:]))
        output.echo()
    if not runs:
        output.echo(f"There are no runs in {place.path}. Start one: txnflow run CONFIG, or for the demo: txnflow run")
        return
    if len(runs) > _LISTED:
        output.echo(f"The newest {_LISTED} of {len(runs)} runs; --json lists them all.")
    rows = map(_row, runs[-_LISTED:], outlines[-_LISTED:])
    output.echo_table(["run", "name", "state", "test figures"], rows)
    output.echo()
    if outlines[-1]["state"] == "unreadable":
        output.echo(outlines[-1]["reason"])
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


def _row(run: Run, facts: dict[str, Any]) -> list[str]:
    stages = facts["stages"]
    unfinished = [name for name in stages if stages[name]["status"] in ("running", "failed", "stopped")]
    state = f"{facts['state']} in {unfinished[0]}" if unfinished else facts["state"]
    by_task = run_metrics(run)
    figures = [task_figure(task, metrics.metric, metrics.selected_figure.value) for task, metrics in by_task.items()]
    return [run.id, facts.get("name", ""), state, ", ".join(figures)]


def _say_run(run: Run) -> None:
    record = run.record()
    output.echo(f"Run {run.id} of {record.name}: {record.state} (started {_local(record.created)})")
    width = max(9, *map(len, record.stages))
    for name, stage in record.stages.items():
        live = _live(run, name) if stage.status == "running" else None
        output.echo(f"  {name:<{width}} {f'running {describe(live)}' if live else describe_stage(stage)}")
        for warning in stage.warnings:
            output.echo(f"  {'':<{width}} warning: {warning}")
    if record.error and all(stage.reason != record.error for stage in record.stages.values()):
        output.echo(record.error)
    if record.state not in ("completed", "running"):
        output.echo(f"To continue: {output.command_line(run.home, 'resume', run.id)}")


def _live(run: Run, stage: str) -> LiveStatus | None:
    folder = run.stage_folder(stage)
    return read_live_status(folder) if folder else None


def _local(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M %Z}"


def _cell(budget: BudgetResult, model: str, metric: str) -> str:
    if model not in budget.arms:
        return "-"
    spread = budget.arms[model][metric]
    return figure(spread.mean) + ("" if spread.deviation is None else f" ({spread.deviation:.3f})")
