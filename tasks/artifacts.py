"""What Prefect's UI shows of a run and its stages. Files are named by addresses that hold on any machine."""

from pathlib import Path
from textwrap import indent

from prefect.settings import get_current_settings

from txnflow.evaluation.report.task import TaskReport
from txnflow.evaluation.report.wording import metric_name
from txnflow.evaluation.results import Metrics
from txnflow.ops.tracking.launcher import links, run_assignments
from txnflow.store.graph import METRICS, REPORT, Node, node_name
from txnflow.store.manifest import read_manifest
from txnflow.store.runs import Run, StageRecord
from txnflow.tasks.attempts import format_score, publish_artifact
from txnflow.training.model.spec import WEIGHTS


def publish_stage(run: Run, node: Node, record: StageRecord, folder: Path) -> None:
    if node.stage.name in ("evaluate", "decide"):
        _publish_metrics(run, node, folder)
    elif node.publishes != REPORT and not run.config.tune.trial:  # the report waits for the link to MLflow
        titles = {
            "ingest": "Ingested events",
            "prepare": "Prepared events",
            "label": f"The examples of {node.target}",
            "baseline": f"LightGBM's trees for {node.target or 'fraud'}",
        }
        title = titles.get(node.stage.name, f"The final checkpoint of {node.name}")
        rows = [{"item": item, "value": str(value)} for item, value in _stage_facts(run, folder, record).items()]
        publish_artifact(run.config.name, node.name, f"{title}, in run {run.id}.", rows)


def publish_report(run: Run) -> None:
    """Call it once the trackers have ended. A run without a report still gets its other links."""
    has_report = "report" in run.outputs()
    parts = []
    # The embedded server serves the reports on its disk.
    if has_report and not run.home.uri and get_current_settings().home == run.home.path / "prefect":
        parts.append(f"[Open the report]({get_current_settings().ui_url}/reports/{run.id})")
    if link := _mlflow_link(run):
        parts.append(f"[Open the run in MLflow](<{link}>)")
    subject = f"The report of run {run.id} is the file" if has_report else f"Run {run.id} has no report. Its folder is"
    parts += [subject, indent(run.home.address(run.folder / REPORT if has_report else run.folder), "    ")]
    publish_artifact(run.config.name, "report", f"The report of run {run.id}.", "\n\n".join(parts))


def _mlflow_link(run: Run) -> str | None:
    return links(run_assignments(run)).get("mlflow")


def _stage_facts(run: Run, folder: Path, record: StageRecord) -> dict[str, object]:
    manifest = read_manifest(folder)
    facts: dict[str, object] = {"status": record.status, "key": manifest.key, "folder": run.home.address(folder)}
    if WEIGHTS in manifest.files:
        facts["weights"] = run.home.address(folder / WEIGHTS)
        facts["weights' SHA-256"] = manifest.files[WEIGHTS]
        facts["step"] = manifest.step
    facts |= {f"{name} fingerprint": fingerprint.digest for name, fingerprint in manifest.fingerprints.items()}
    facts |= {f"made from {parent.stage}": parent.key for parent in manifest.parents}
    if link := _mlflow_link(run):
        facts["MLflow"] = link
    return facts


def _publish_metrics(run: Run, node: Node, folder: Path) -> None:
    task = TaskReport(node.target, Metrics.read(folder / METRICS))
    rows = [
        {"model": f"{model} (selected)" if model == task.metrics.shipped else model}
        | {metric_name(metric): format_score(scores[metric]) for metric in task.main_metrics}
        for model, scores in task.metrics.test.items()
    ]
    description = f"Run {run.id} on its test of {task.name}: {task.sample()}."
    publish_artifact(run.config.name, node_name("metrics", node.target), description, rows)
