"""One task per stage: reuse it from the store or run it, then publish its artifacts."""

from pathlib import Path
from textwrap import indent

from prefect import get_run_logger
from prefect.settings import get_current_settings

from txnflow.evaluation.report.task import TaskReport
from txnflow.evaluation.report.wording import metric_name
from txnflow.evaluation.results import Metrics
from txnflow.pipeline.runner import ensure_stage
from txnflow.store.graph import METRICS, REPORT, Node, node_name
from txnflow.store.manifest import read_manifest
from txnflow.store.runs import Run, StageRecord
from txnflow.tasks.attempts import format_score, progress_callback, publish_artifact, run_task, warn
from txnflow.tasks.observer import observer, stop_signal


def run_stage(run: Run, node: Node) -> StageRecord:
    def work() -> StageRecord:
        record = ensure_stage(run, node, on_live=progress_callback(node.name), stop_signal=stop_signal)
        warn(*record.warnings)
        observer().ended(node.name, record)
        _publish(run, node, record)
        return record

    def state_name(record: StageRecord) -> str:
        return "Completed" if record.status == "computed" else record.status.capitalize()

    return run_task(node.name, node.stage.description, work, run.config.runtime.retries, state_name)


def _publish(run: Run, node: Node, record: StageRecord) -> None:
    folder = run.outputs().get(node.name)
    if folder is None:
        get_run_logger().info("Skipped: %s", record.reason)
        return
    get_run_logger().info("%s: %s", record.status.capitalize(), folder)
    if node.stage.name in ("evaluate", "decide"):
        _publish_metrics(run, node, folder)
    elif REPORT in node.publishes:
        _publish_report(run)
    else:
        titles = {"ingest": "Ingested events", "prepare": "Prepared events", "label": f"The examples of {node.target}"}
        title = titles.get(node.stage.name, f"The final checkpoint of {node.name}")
        rows = [{"item": item, "value": str(value)} for item, value in _stage_facts(folder, record).items()]
        publish_artifact(run.config.name, node.name, f"{title}, in run {run.id}.", rows)


def _stage_facts(folder: Path, record: StageRecord) -> dict[str, object]:
    manifest = read_manifest(folder)
    facts: dict[str, object] = {"status": record.status, "key": manifest.key, "folder": folder}
    if "model.safetensors" in manifest.files:
        facts["weights"] = folder / "model.safetensors"
        facts["weights' SHA-256"] = manifest.files["model.safetensors"]
        facts["step"] = manifest.step
    facts |= {f"{name} fingerprint": fingerprint.digest for name, fingerprint in manifest.fingerprints.items()}
    return facts | {f"made from {parent.stage}": parent.key for parent in manifest.parents}


def _publish_metrics(run: Run, node: Node, folder: Path) -> None:
    task = TaskReport(node.target, Metrics.read(folder / METRICS))
    rows = [
        {"model": f"{model} (selected)" if model == task.metrics.shipped else model}
        | {metric_name(metric): format_score(scores[metric]) for metric in task.main_metrics}
        for model, scores in task.metrics.test.items()
    ]
    description = f"Run {run.id} on its test of {task.name}: {task.sample()}."
    publish_artifact(run.config.name, node_name("metrics", node.target), description, rows)


def _publish_report(run: Run) -> None:
    code_block = indent(str(run.folder / REPORT), "    ")
    markdown = f"The report of run {run.id} is the file\n\n{code_block}"
    if get_current_settings().home == run.home.path / "prefect":  # the embedded server serves reports
        markdown = f"[Open the report]({get_current_settings().ui_url}/reports/{run.id})\n\n{markdown}"
    publish_artifact(run.config.name, "report", f"The report of run {run.id}.", markdown)
