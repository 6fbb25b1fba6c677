"""`txnflow status`, and how the outcome of a run or a study is shown."""

from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import typer

from txnflow.cli import output
from txnflow.cli.progress import describe_progress, describe_stage
from txnflow.cli.searches import show_trials, show_verdict
from txnflow.errors import DamagedError, FormatError, TxnflowError
from txnflow.evaluation.report.task import TaskReport
from txnflow.evaluation.report.verdict import automation, totals, verdict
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
from txnflow.pipeline.tuning.state import Search, describe_search
from txnflow.store.home import HOST, Home, default_port
from txnflow.store.job import read_live_status
from txnflow.store.runs import Run

_MAX_LISTED = 20


def status(
    home: Home, run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="By default, list all runs.")] = None
) -> None:
    """Show runs, their stages, and why a run failed."""
    if not run:
        _list_runs(home)
    elif is_study(run):
        show_study(open_study(home, run))
    else:
        chosen = Run.open(home, run)
        output.emit(run_json(chosen))
        _show_stages(chosen)
        show_results(chosen)


def _list_runs(home: Home) -> None:
    runs = Run.all(home)
    with ThreadPoolExecutor(16) as pool:  # each may ask a bucket
        outlines = list(pool.map(_outline_if_readable, runs))
    studies = [
        {"run": study.id, "name": study.record().name, "state": study.record().state} for study in all_studies(home)
    ]
    output.emit({"home": home, "runs": outlines[::-1], "studies": studies[::-1]})
    if studies:
        output.echo_table([list(study.values()) for study in studies[-_MAX_LISTED:]], ["study", "name", "state"])
        output.echo()
    if not runs:
        output.echo(f"There are no runs in {home}. Start one: txnflow run CONFIG, or for the demo: txnflow run")
        return
    if len(runs) > _MAX_LISTED:
        output.echo(f"The newest {_MAX_LISTED} of {len(runs)} runs; --json lists them all.")
    rows = map(_run_row, runs[-_MAX_LISTED:], outlines[-_MAX_LISTED:])
    output.echo_table(rows, ["run", "name", "state", "test figures"])
    output.echo()
    if outlines[-1]["state"] == "unreadable":
        output.echo(outlines[-1]["reason"])
    else:
        _show_stages(runs[-1])


def _outline_if_readable(run: Run) -> dict[str, Any]:
    try:
        return outline(run)
    except (DamagedError, FormatError) as error:
        run_dir = run.home.address(run.folder)
        return {"run": run.id, "run_dir": run_dir, "state": "unreadable", "reason": str(error), "stages": {}}


def _run_row(run: Run, summary: dict[str, Any]) -> list[str]:
    stages = summary["stages"]
    statuses = ("failed", "running", "stopped")  # a failure stops the stages beside it
    unfinished = [name for status in statuses for name in stages if stages[name]["status"] == status]
    state = f"{summary['state']} in {unfinished[0]}" if unfinished else summary["state"]
    by_task = run_metrics(run)
    scores = [task_score(task, metrics.metric, metrics.selected_figure.value) for task, metrics in by_task.items()]
    if stages and run.record().is_search_trial:
        scores = ["none: a search's trial"]
    return [run.id, summary.get("name", ""), state, ", ".join(scores)]


def _show_stages(run: Run) -> None:
    record = run.record()
    started = f"{record.created.astimezone():%Y-%m-%d %H:%M %Z}"
    output.echo(f"Run {run.id} of {record.name}: {record.state} (started {started})")
    width = max(9, *map(len, record.stages))
    for name, stage in record.stages.items():
        folder = run.stage_folder(name) if stage.status == "running" else None
        live = read_live_status(folder) if folder else None
        output.echo(f"  {name:<{width}} {f'running {describe_progress(live)}' if live else describe_stage(stage)}")
        for warning in stage.warnings:
            output.echo(f"  {'':<{width}} warning: {warning}")
    if record.error and all(stage.reason != record.error for stage in record.stages.values()):
        output.echo(record.error)
    if record.state not in ("completed", "running") and not record.is_search_trial:
        output.echo(resume_hint(run))


def resume_hint(run: Run) -> str:
    return f"To continue: {output.command_line(run.home, 'resume', run.id)}"


def run_json(run: Run) -> dict[str, Any]:
    try:
        assignments = run_assignments(run)
    except TxnflowError:  # a damaged config must not hide the rest
        assignments = []
    return outline(run) | {"model": registered_as(assignments), "links": links(assignments)}


def show_results(run: Run) -> None:
    summary = run_json(run)
    for target, metrics in run_metrics(run).items():
        output.echo()
        _show_task(TaskReport(target, metrics))
    rows = [("Report", summary["report"])] if summary["report"] else [("Run", summary["run_dir"])]
    if summary["model"]:
        rows.append(("Model", summary["model"]))
    output.echo()
    output.echo_table(rows + link_rows(run.home, summary["links"]))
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


def _show_task(task: TaskReport) -> None:
    metrics = task.metrics
    output.echo(verdict(task).headline)
    output.echo(f"Test period: {task.sample()}")
    other_metrics = task.main_metrics[1:]
    rows = []
    for model, scores in metrics.test.items():
        estimate = metrics.estimate(model, metrics.metric)
        interval = f"{_format(estimate.low)} to {_format(estimate.high)}" if estimate.interval else ""
        remark = MODEL_NAMES[model] + (", selected" if model == metrics.shipped else "")
        rows.append(
            [model, _format(estimate.value), interval, *(_format(scores[name]) for name in other_metrics), remark]
        )
    header = ["model", metric_name(metrics.metric), "95% interval", *map(metric_name, other_metrics), ""]
    output.echo_table(rows, header, right=range(1, len(header) - 1))
    if metrics.totals:
        output.echo(totals(task).text)
    if "automatic_share" in metrics.test[metrics.shipped]:
        answer = automation(task)
        output.echo(f"{answer.question} {answer.short}. {answer.text}")


def task_score(target: str | None, metric: str, value: float | None) -> str:
    return f"{target or 'fraud'}: {metric_name(metric)} {_format(value)}"


def open_study(home: Home, study_id: str) -> Study:
    return (Search if study_id.startswith(Search.PREFIX) else Study).open(home, study_id)


def study_json(study: Study) -> dict[str, Any]:
    if isinstance(study, Search):
        return describe_search(study) | {"links": links(run_assignments(study))}
    return describe_study(study)


def show_study(study: Study) -> None:
    summary = study_json(study)
    output.emit(summary)
    output.echo(f"{study.id} of {summary['name']}: {summary['state']}")
    if isinstance(study, Search):
        show_trials(study.state())
    if summary["state"] != "completed" or not summary["results"]:
        if not isinstance(study, Search):
            output.echo_table((trial["run"], trial["state"], title) for title, trial in summary["trials"].items())
        if summary["reason"]:
            output.echo(summary["reason"])
        if summary["state"] != "running":
            output.echo(resume_hint(study))
        return
    if isinstance(study, Search):
        output.echo()
        show_verdict(study, summary["output"] or summary["best_config"])
        output.echo()
        output.echo_table([("Report", summary["report"]), *link_rows(study.home, summary["links"])])
        return
    results = StudyResults.read(study.folder / RESULTS)
    for point in results.grid:
        if point.chosen:
            output.echo(f"Chosen on validation: {' '.join(point.settings)}")
    for target, task in results.by_task().items():
        subject = f"{metric_name(task.metric)} for {target or 'fraud'}"
        output.echo(f"Test {subject}: the mean (and standard deviation) over folds and seeds")
        budgets = task.budgets[::-1]
        rows = [[model, *(_mean_cell(budget, model, task.metric) for budget in budgets)] for model in budgets[0].arms]
        header = ["model", *(f"{100 * budget.label_share:g}% of labels" for budget in budgets)]
        output.echo_table(rows, header, right=range(1, len(header)))
        output.echo()
    output.echo_table([("Report", summary["report"])])


def _mean_cell(budget: BudgetResult, model: str, metric: str) -> str:
    if model not in budget.arms:
        return "-"
    statistics = budget.arms[model][metric]
    return _format(statistics.mean) + ("" if statistics.deviation is None else f" ({statistics.deviation:.3f})")


def _format(score: float | None) -> str:
    return "-" if score is None else f"{score:.3f}"
