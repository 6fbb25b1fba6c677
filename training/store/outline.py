"""A run as plain data: what `--json` prints and what the training flow returns."""

import json
from typing import Any

from txnflow.training.store.runs import Run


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
        "report": str(report) if report.exists() else None,
    }
