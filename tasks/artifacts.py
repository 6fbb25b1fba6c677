"""What Prefect's UI shows of a run: checkpoints with their fingerprints, the metrics and the report."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.settings import get_current_settings

from txnflow.tasks.attempts import warner
from txnflow.tasks.watching import flow_watch
from txnflow.training.evaluation.results import METRICS, Metrics
from txnflow.training.store.manifest import read_manifest
from txnflow.training.store.runs import HAS_OUTPUT, Run, StageRecord


def publish_stage(run: Run, stage: str, record: StageRecord) -> None:
    folder = run.stage_folder(stage)
    if record.status not in HAS_OUTPUT or folder is None:
        get_run_logger().info("Skipped: %s", record.reason)
        return
    get_run_logger().info("%s: %s", record.status.capitalize(), folder)
    if stage == "evaluate":
        _publish_metrics(run)
    elif stage == "report":
        _publish_report(run)
    else:
        what = "Prepared events" if stage == "prepare" else f"The checkpoint that {stage} hands on"
        publish_facts(run.config.name, stage, f"{what}, in run {run.id}.", _facts(folder, record))


def publish_facts(name: str, subject: str, description: str, facts: Mapping[str, object]) -> None:
    rows = [{"item": item, "value": str(value)} for item, value in facts.items()]
    publish_table(name, subject, description, rows)


def publish_table(name: str, subject: str, description: str, rows: list[dict[str, Any]]) -> None:
    """Cells are shown as plain text. The description is Markdown, so keep the user's words out of it."""
    with _publishing() as can_publish:
        if can_publish:
            create_table_artifact(rows, key=artifact_key(name, subject), description=description)


def publish_markdown(name: str, subject: str, description: str, markdown: str) -> None:
    with _publishing() as can_publish:
        if can_publish:
            create_markdown_artifact(markdown, key=artifact_key(name, subject), description=description)


def artifact_key(name: str, subject: str) -> str:
    """Prefect lists the artifacts of one key as versions, and allows only these characters."""
    return re.sub(r"[^a-z0-9]+", "-", f"{name}-{subject}".lower()).strip("-")


def _facts(folder: Path, record: StageRecord) -> dict[str, object]:
    manifest = read_manifest(folder)
    facts: dict[str, object] = {"status": record.status, "key": manifest.key, "folder": folder}
    if "model.safetensors" in manifest.files:
        facts["weights"] = folder / "model.safetensors"
        facts["weights' SHA-256"] = manifest.files["model.safetensors"]
        facts["step"] = manifest.step
    facts |= {f"{name} fingerprint": found.digest for name, found in manifest.fingerprints.items()}
    return facts | {f"made from {parent.stage}": parent.key for parent in manifest.parents}


def _publish_metrics(run: Run) -> None:
    metrics = Metrics.read(run.folder / METRICS)
    rows = [
        {"arm": f"{arm} (shipped)" if arm == metrics.shipped else arm}
        | {name.replace("_", " "): figure(figures[name]) for name in ("average_precision", "roc_auc")}
        for arm, figures in metrics.test.items()
    ]
    counts = metrics.counts["test"]
    description = f"Run {run.id} on its test period: {counts.events:,} events, {counts.frauds:,} frauds."
    publish_table(run.config.name, "metrics", description, rows)


def figure(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4f}"


def _publish_report(run: Run) -> None:
    lines = [f"The report of run {run.id} is the file", "", _code_block(str(run.folder / "report.html"))]
    if get_current_settings().home == run.home.path / "prefect":  # the embedded server serves reports
        lines = [f"[Open the report]({get_current_settings().ui_url}/reports/{run.id})", "", *lines]
    publish_markdown(run.config.name, "report", f"The report of run {run.id}.", "\n".join(lines))


def _code_block(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())


@contextmanager
def _publishing() -> Iterator[bool]:
    """The work is done and stored: a server that is away must not undo it."""
    watch = flow_watch.get()
    try:
        yield watch is None or watch.server_answers
    except Exception as error:
        warner()(f"An artifact did not reach Prefect ({type(error).__name__}). The run is not affected.")
