"""One task per stage: reuse it from the store or run it, then publish its artifacts."""

from pathlib import Path

from prefect import get_run_logger
from prefect.settings import get_current_settings

from txnflow.evaluation.report.task import TaskReport
from txnflow.evaluation.report.wording import metric_name
from txnflow.evaluation.results import Metrics
from txnflow.pipeline.runner import ensure_stage
from txnflow.store.graph import METRICS, REPORT, Node, node_name
from txnflow.store.manifest import read_manifest
from txnflow.store.runs import Run, StageRecord
from txnflow.tasks.attempts import figure, publish_markdown, publish_table, reporter, run_task, warner
from txnflow.tasks.observer import observer, stop_signal


def run_stage(run: Run, node: Node) -> StageRecord:
    def work() -> StageRecord:
        record = ensure_stage(run, node, on_live=reporter(node.name), stop_signal=stop_signal)
        warn = warner()
        for warning in record.warnings:
            warn(warning)
        observer().ended(node.name, record)
        _publish(run, node, record)
        return record

    def state_name(record: StageRecord) -> str | None:
        return None if record.status == "computed" else record.status.capitalize()

    return run_task(node.name, node.stage.description, work, run.config.runtime.retries, state_name)


def _publish(run: Run, node: Node, record: StageRecord) -> None:
    if (folder := run.outputs().get(node.name)) is None:
        get_run_logger().info("Skipped: %s", record.reason)
        return
    get_run_logger().info("%s: %s", record.status.capitalize(), folder)
    if node.stage.name in ("evaluate", "decide"):
        _publish_metrics(run, node, folder)
    elif REPORT in node.publishes:
        _publish_report(run)
    else:
        of_data = {"ingest": "Ingested events", "prepare": "Prepared events", "label": f"The examples of {node.target}"}
        what = of_data.get(node.stage.name, f"The checkpoint that {node.name} hands on")
        rows = [{"item": item, "value": str(value)} for item, value in _facts(folder, record).items()]
        publish_table(run.config.name, node.name, f"{what}, in run {run.id}.", rows)


def _facts(folder: Path, record: StageRecord) -> dict[str, object]:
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
        | {metric_name(metric): figure(figures[metric]) for metric in task.main_metrics}
        for model, figures in task.metrics.test.items()
    ]
    description = f"Run {run.id} on its test of {task.name}: {task.sample()}."
    publish_table(run.config.name, node_name("metrics", node.target), description, rows)


def _publish_report(run: Run) -> None:
    lines = [f"The report of run {run.id} is the file", "", _code_block(str(run.folder / "report.html"))]
    if get_current_settings().home == run.home.path / "prefect":  # the embedded server serves reports
        lines = [f"[Open the report]({get_current_settings().ui_url}/reports/{run.id})", "", *lines]
    publish_markdown(run.config.name, "report", f"The report of run {run.id}.", "\n".join(lines))


def _code_block(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())
