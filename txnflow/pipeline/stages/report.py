"""Report: one offline HTML file that opens with how good each model is, and whether it can be used."""

from txnflow.config import Config
from txnflow.config.values import format_duration
from txnflow.evaluation.policy import Policy
from txnflow.evaluation.report.charts import result_charts, training_chart
from txnflow.evaluation.report.history import TrainingHistory
from txnflow.evaluation.report.page import render
from txnflow.evaluation.report.task import TaskReport, describe_task
from txnflow.evaluation.report.verdict import answers, run_verdict, selection, verdict
from txnflow.evaluation.results import DETAILS, Details, Metrics
from txnflow.features import prepared
from txnflow.features.cutoffs import TARGET_SPEC, BaseTargetSpec
from txnflow.features.periods import Periods
from txnflow.features.tokenizer import Tokenizer
from txnflow.inference.bundle.model_card import REFRESH_WARNING, model_card, sensitive_inputs
from txnflow.store.files import write_text
from txnflow.store.graph import METRICS, REPORT, final_result_folders, node_name
from txnflow.store.job import Job, Outcome
from txnflow.store.manifest import read_manifest


def run(job: Job) -> Outcome:
    config = job.config
    inputs = job.inputs
    job.reporter.progress(0, 1, "drawing")
    summary = prepared.PreparedSummary.read(inputs["prepare"] / prepared.SUMMARY)

    field_losses = None
    training_charts = []
    if "pretrain" in inputs:
        history = TrainingHistory.read(inputs["pretrain"])
        tokenizer = Tokenizer.read(inputs["prepare"] / prepared.TOKENIZER)
        field_losses = history.field_losses([field.name for field in tokenizer.fields])
        training_charts.append(training_chart("Pretraining", history))

    tasks = []
    folders = final_result_folders(inputs)
    for target in sorted(folders, key=lambda target: target or ""):  # the cache key ignores the config's order
        results = Metrics.read(folders[target] / METRICS), Details.read(folders[target] / DETAILS)
        task = TaskReport(target, *results, is_on_events=bool(target and config.targets[target].event_label))
        tasks.append(task)
        history = TrainingHistory.read(inputs[node_name("finetune", target)])
        training_charts.append(training_chart(f"Fine-tuning for {task.name}", history, task.metrics.metric))

    warnings = [warning for task in tasks for warning in task.metrics.warnings]
    data_warnings = list(summary.warnings)
    for target in sorted(config.targets):
        data_warnings += BaseTargetSpec.read(inputs[node_name("label", target)] / TARGET_SPEC).warnings
    warnings += sensitive_inputs(config)
    if config.refreshes:
        warnings.append(REFRESH_WARNING)

    overall_verdict, overall_answers = run_verdict(tasks)
    html = render(
        "report.html",
        verdict=overall_verdict,
        answers=overall_answers,
        warnings=list(dict.fromkeys(warnings)),
        data_warnings=list(dict.fromkeys(data_warnings)),
        sections=[_section(config, task) for task in tasks],
        card=model_card(config, inputs["prepare"], folders, []),
        training=training_charts,
        fields=field_losses,
        pinned=config.pretrain.pinned is not None,
        summary=summary,
        periods=Periods.read(inputs["prepare"] / prepared.PERIODS_FILE),
        data=config.data,
        label_delay=format_duration(config.data.label_delay),
        label_share=config.split.label_share,
        resamples=config.evaluate.resamples,
        manifests=[read_manifest(folder) for folder in inputs.values()],
    )
    write_text(job.output / REPORT, html)
    return Outcome()


def _section(config: Config, task: TaskReport) -> dict[str, object]:
    """What task.html shows of a task."""
    metrics = task.metrics
    return {
        "task": task,
        "description": describe_task(config.targets.get(task.target or "")),
        "verdict": verdict(task),
        "answers": answers(task),
        "selection": selection(task),
        "policy": None if metrics.threshold is None else Policy(metrics.threshold, metrics.costs).describe(),
        "charts": result_charts(task, config.data.time_unit),
    }
