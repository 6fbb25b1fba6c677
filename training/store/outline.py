"""Runs as plain data: what `--json` prints, the rows of summary.csv, and where a checkpoint came from."""

import csv
import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from txnflow.training.errors import ConfigError, DamagedError
from txnflow.training.store.files import Lock, replacing
from txnflow.training.store.home import Home
from txnflow.training.store.manifest import MANIFEST, read_manifest, verify
from txnflow.training.store.runs import Run
from txnflow.training.text import as_text

SUMMARY_CSV = "summary.csv"
CHECKPOINTS = "checkpoints"


def outline(run: Run) -> dict[str, Any]:
    record = run.record()
    metrics, report = run.folder / "metrics.json", run.folder / "report.html"
    stages = {
        stage: found.model_dump(mode="json")
        | {"path": str(run.home.stage_folder(stage, found.key)) if found.key else None}
        for stage, found in record.stages.items()
    }
    try:
        figures = json.loads(metrics.read_bytes())
    except (OSError, ValueError):
        figures = {}
    return {
        "run": run.id,
        "run_dir": str(run.folder),
        "name": record.name,
        "created": record.created.isoformat(),
        "state": record.state,
        "reason": record.error,
        "stages": stages,
        "shipped": figures.get("shipped"),
        "test": figures.get("test"),
        "targets": {
            name: {key: own.get(key) for key in ("kind", "classes", "metric", "shipped", "test")}
            for name, own in figures.get("targets", {}).items()
        },
        "report": str(report) if report.exists() else None,
    }


def record_summary(run: Run) -> None:
    """Add the run's row, or replace it. The file is a convenience, so failing to write it fails nothing."""
    path, lock = run.home.path / SUMMARY_CSV, Lock(run.home.path / ".summary.lock")
    with suppress(OSError):
        while not lock.acquire():
            time.sleep(0.05)
        try:
            rows: dict[str, dict[str, Any]] = {}
            if path.exists():
                with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
                    rows = {row.get("run", ""): row for row in csv.DictReader(file)}
            rows[run.id] = {name: as_text(value) for name, value in _row(run).items()}
            columns = list(dict.fromkeys(name for row in (rows[run.id], *rows.values()) for name in row if name))
            with replacing(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, columns, extrasaction="ignore")
                writer.writeheader()
                writer.writerows(rows.values())
        finally:
            lock.release()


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
        folder = run.outputs().get(stage)
        summary = _json(folder / "summary.json") if folder else {}
        row[f"{stage}_best_step"] = summary.get("best_step")
        row[f"{stage}_validation_{metric}"] = summary.get("metrics", {}).get(f"validation/{metric}")
    metrics = _json(run.folder / "metrics.json")
    row["shipped"] = metrics.get("shipped")
    for arm in ("finetuned", "gbdt", "fused"):
        for metric in ("average_precision", "roc_auc"):
            row[f"test_{arm}_{metric}"] = metrics.get("test", {}).get(arm, {}).get(metric)
    for name, own in metrics.get("targets", {}).items():
        row[f"{name}_shipped"] = own["shipped"]
        for arm in ("finetuned", "gbdt", "fused"):
            row[f"{name}_test_{arm}_{own['metric']}"] = own["test"][arm][own["metric"]]
    return row | {"error": record.error}


def _json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def checkpoints_in(stage_folder: Path) -> list[Path]:
    """Oldest first."""
    found = (stage_folder / CHECKPOINTS).glob("step-*")
    return sorted((folder for folder in found if re.fullmatch(r"step-\d+", folder.name)), key=step_of)


def describe(home: Home, target: str) -> dict[str, Any]:
    """A checkpoint's or a stage's folder, a file in one, or a RUN, which stands for its latest weights."""
    folder = _locate(home, target)
    manifest = read_manifest(folder)
    try:
        verify(folder)
        damage = None
    except DamagedError as error:
        damage = str(error)
    return {
        "path": str(folder),
        **manifest.model_dump(mode="json", exclude={"checksum", "warnings"}),
        "checkpoints": [step_of(checkpoint) for checkpoint in checkpoints_in(folder)],
        "whole": damage is None,
        "damage": damage,
    }


def _locate(home: Home, target: str) -> Path:
    path = Path(os.path.expanduser(target)).absolute()  # noqa: PTH111 (Path's raises for ~nobody)
    if path.exists() and not (path / "run.json").exists():
        folders = [path.parent if path.is_file() else path]
    else:
        run = Run.open(Home(path.parent.parent), path.name) if path.exists() else Run.open(home, target)
        names = [
            name
            for stage in ("finetune", "pretrain", "prepare")
            for name in run.record().stages
            if name.startswith(stage)
        ]
        folders = [folder for name in names if (folder := run.stage_folder(name))]
    for folder in folders:
        if (folder / MANIFEST).exists():
            return folder
        if checkpoints := checkpoints_in(folder):
            return checkpoints[-1]
    raise ConfigError(f"{target} has no checkpoint or finished stage. Give a RUN, or a folder with a {MANIFEST}.")
