"""Report: one offline HTML file that opens with the verdict."""

from txnflow.training.bundle.card import FRESH, model_card, sensitive_inputs
from txnflow.training.config.values import format_duration
from txnflow.training.evaluation.policy import Policy
from txnflow.training.evaluation.results import DETAILS, Details, Metrics, TargetDetails, TargetMetrics
from txnflow.training.features import prepared
from txnflow.training.features.cutoffs import QUESTION, Question
from txnflow.training.features.periods import Periods
from txnflow.training.features.prepared import PreparedSummary
from txnflow.training.features.tokenizer import Tokenizer
from txnflow.training.report.charts import result_charts, training_chart
from txnflow.training.report.page import render
from txnflow.training.report.targets import CONTROL_NAMES, Told, targets_verdict
from txnflow.training.report.wording import Learning, answers, verdict
from txnflow.training.store.files import write_text
from txnflow.training.store.graph import METRICS, REPORT
from txnflow.training.store.job import Job, Outcome
from txnflow.training.store.manifest import read_manifest


def run(job: Job) -> Outcome:
    config, inputs = job.config, job.inputs
    job.watcher.progress(0, 1, "drawing")
    summary = PreparedSummary.read(inputs["prepare"] / prepared.SUMMARY)

    fields, training = None, []
    if "pretrain" in inputs:
        pretraining = Learning.read(inputs["pretrain"])
        tokenizer = Tokenizer.read(inputs["prepare"] / prepared.TOKENIZER)
        fields = pretraining.field_losses([field.name for field in tokenizer.fields])
        training.append(training_chart("Pretraining", pretraining, "loss", "Loss"))

    targets, warnings = [], list(summary.warnings)
    for name, target in sorted(config.targets.items()):  # their order in the config is in no key
        evaluated, learning = inputs[f"evaluate.{name}"], Learning.read(inputs[f"finetune.{name}"])
        found = TargetMetrics.read(evaluated / METRICS)
        targets.append(Told(name, target, found, TargetDetails.read(evaluated / DETAILS), learning))
        warnings += [*found.warnings, *Question.read(inputs[f"label.{name}"] / QUESTION).warnings]

    opening: dict[str, object]
    warnings += [*sensitive_inputs(config), *[FRESH] * config.refreshes]
    if measured := inputs.get("decide", inputs.get("evaluate")):
        metrics, details = Metrics.read(measured / METRICS), Details.read(measured / DETAILS)
        finetuning = Learning.read(inputs["finetune"])
        training.append(training_chart("Fine-tuning", finetuning, "average_precision", "Average precision"))
        warnings = [*metrics.warnings, *warnings]
        opening = {
            "verdict": verdict(metrics),
            "answers": answers(metrics, details, fields, config.evaluate.alert_rate is not None),
            "policy": Policy(metrics.threshold, metrics.costs).describe(),
            "metrics": metrics,
            "details": details,
            "charts": result_charts(metrics, details, config.data.time_unit),
        }
    else:
        opening = {"verdict": targets_verdict(targets), "answers": [], "metrics": None, "charts": []}

    html = render(
        "report.html",
        **opening,
        warnings=list(dict.fromkeys(warnings)),
        targets=targets,
        card=model_card(config, inputs["prepare"], measured, []),
        controls=CONTROL_NAMES,
        training=training,
        fields=fields,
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
