"""summary.csv: a row per run of a home, for a spreadsheet."""

import csv
import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from txnflow.training.store.files import Lock, replacing
from txnflow.training.store.runs import Run
from txnflow.training.text import as_text

SUMMARY_CSV = "summary.csv"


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
    return row | {"error": record.error}


def _json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
