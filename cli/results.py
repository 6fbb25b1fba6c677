"""How a run's outcome is shown."""

from typing import Any

from txnflow.cli import output
from txnflow.training.errors import TxnflowError
from txnflow.training.evaluation.results import Metrics
from txnflow.training.store.graph import METRICS
from txnflow.training.store.home import Home
from txnflow.training.store.outline import outline
from txnflow.training.store.ports import HOST, usual_port
from txnflow.training.store.runs import Run
from txnflow.training.tracking.mirroring import links, registered_as, run_assignments


def run_answer(run: Run) -> dict[str, Any]:
    try:
        assignments = run_assignments(run)
    except TxnflowError:  # a damaged config must not hide the rest
        assignments = []
    return outline(run) | {"model": registered_as(assignments), "links": links(assignments)}


def say_results(run: Run) -> None:
    answer = run_answer(run)
    if answer["test"]:
        output.say()
        _say_metrics(Metrics.read(run.folder / METRICS))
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
                "shipped: best on validation" if arm == metrics.shipped else "",
            ]
        )
    output.say_table(["arm", "average precision", "95% interval", "ROC AUC", ""], rows, right=[1, 2, 3])


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
