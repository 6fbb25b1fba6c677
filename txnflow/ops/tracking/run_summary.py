"""Runs as plain data: what `--json` prints and the flows return, and the rows of summary.csv."""

import csv
from contextlib import suppress
from datetime import timedelta
from typing import Any

from txnflow.errors import DamagedError, FormatError, LeaseLostError, TransientError
from txnflow.evaluation.results import CANDIDATES, Metrics, read_metrics
from txnflow.store.files import replacing
from txnflow.store.graph import METRICS, REPORT
from txnflow.store.progress import TrainingSummary
from txnflow.store.runs import Run
from txnflow.text import escape_formula

SUMMARY_CSV = "summary.csv"
_SUMMARY_LEASE = timedelta(seconds=10)
_FRAUD_COLUMNS = ("average_precision", "roc_auc")
"""The metrics that summary.csv always has columns for."""


def run_metrics(run: Run) -> dict[str | None, Metrics]:
    """The metrics by task. There are none before evaluation, or if the file is damaged, which must not hide the run."""
    try:
        return read_metrics(run.folder / METRICS)
    except (OSError, ValueError, DamagedError, FormatError):
        return {}


def outline(run: Run) -> dict[str, Any]:
    record = run.record()
    report = run.folder / REPORT
    by_task = run_metrics(run)
    fraud = by_task.get(None)
    stages = {}
    for name, stage in record.stages.items():
        path = run.home.address(run.home.stage_folder(name, stage.key)) if stage.key else None
        stages[name] = stage.model_dump(mode="json") | {"path": path}
    return {
        "run": run.id,
        "run_dir": run.home.address(run.folder),
        "name": record.name,
        "created": record.created.isoformat(),
        "state": record.state,
        "reason": record.error,
        "stages": stages,
        "metric": fraud.metric if fraud else None,
        "shipped": fraud.shipped if fraud else None,
        "test": fraud.test if fraud else None,
        "targets": {
            target: metrics.model_dump(include={"kind", "classes", "metric", "shipped", "test"})
            for target, metrics in by_task.items()
            if target
        },
        "report": run.home.address(report) if run.home.storage.exists(report) else None,
    }


def record_summary(run: Run) -> None:
    """Add the run's row, or replace it. The file is a convenience, so failing to write it fails nothing."""
    path = run.home.path / SUMMARY_CSV
    storage = run.home.storage
    lock = storage.lock(run.home.path / ".summary.lock", _SUMMARY_LEASE)
    with suppress(OSError, TransientError, LeaseLostError), lock.waiting():
        storage.fetch_file(path)
        rows: dict[str, dict[str, Any]] = {}
        if path.exists():
            with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
                rows = {row.get("run", ""): row for row in csv.DictReader(file)}
        rows[run.id] = {name: escape_formula(value) for name, value in _row(run).items()}
        columns = list(dict.fromkeys(name for row in (rows[run.id], *rows.values()) for name in row if name))
        with replacing(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows.values())
        storage.publish([path], lock)


def _row(run: Run) -> dict[str, object]:
    record = run.record()
    row: dict[str, object] = {
        "run": run.id,
        "name": record.name,
        "created": f"{record.created:%Y-%m-%dT%H:%M:%SZ}",
        "state": record.state,
        "seconds": round(sum(stage.seconds for stage in record.stages.values()), 1),
    }
    for stage, metric in (("pretrain", "loss"), ("finetune", "average_precision")):
        summary = None
        with suppress(KeyError, DamagedError, FormatError):
            summary = TrainingSummary.read(run.outputs()[stage] / "summary.json")
        row[f"{stage}_best_step"] = summary.best_step if summary else None
        row[f"{stage}_validation_{metric}"] = summary.metrics.get(f"validation/{metric}") if summary else None
    row |= dict.fromkeys(["shipped", *(f"test_{model}_{metric}" for model in CANDIDATES for metric in _FRAUD_COLUMNS)])
    for target, metrics in run_metrics(run).items():
        prefix = f"{target}_" if target else ""
        names = [metrics.metric] if target else [*_FRAUD_COLUMNS, metrics.metric]
        row[f"{prefix}shipped"] = metrics.shipped
        row |= {f"{prefix}test_{model}_{name}": metrics.test[model][name] for model in CANDIDATES for name in names}
    return row | {"error": record.error}
