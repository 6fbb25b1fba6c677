"""Decide: measure a task's scores again under the alert policy, beside the incumbent, and by the user's slices.

It fits nothing, so changing any of those costs seconds.
"""

import shutil
from collections.abc import Iterator

import pyarrow as pa

from txnflow.config.data import Column
from txnflow.config.stages import EvaluateConfig
from txnflow.data.headers import quoted
from txnflow.errors import DataError
from txnflow.evaluation.candidates import SELECTION_FILE, ModelSelection
from txnflow.evaluation.columns import read_columns
from txnflow.evaluation.dataset import ScoredExamples
from txnflow.evaluation.measurement import ValidationResults, measure, open_dataset, read_predictions
from txnflow.evaluation.results import DETAILS, INCUMBENT, VALIDATION, Details, Metrics
from txnflow.evaluation.selection import choose_threshold
from txnflow.evaluation.slices import groups_by_value
from txnflow.inference.bundle.writing import reseal_model
from txnflow.prediction.outputs import OutputType
from txnflow.store.executors import SEQUENTIAL
from txnflow.store.graph import INGEST, METRICS, MODEL, PREDICTIONS
from txnflow.store.job import Job, Outcome

_REVERSED_BELOW_AUC = 0.4


def run(job: Job) -> Outcome:
    config = job.config
    evaluated = job.inputs["evaluate"]
    dataset = open_dataset(config, job.target, job.inputs)
    output = dataset.task.output
    validation = read_predictions(evaluated / VALIDATION, dataset, "validation")
    test = read_predictions(evaluated / PREDICTIONS, dataset, "test")
    before = Metrics.read(evaluated / METRICS)

    choices = ModelSelection.read(evaluated / MODEL / SELECTION_FILE)
    policy = EvaluateConfig() if job.target else config.evaluate  # the alert policy is fraud's
    choices.costs = policy.costs
    if output.has_alerts:
        choices.thresholds = {
            model: policy.threshold or choose_threshold(validation.label, score, policy.alert_rate)
            for model, score in validation.scores.items()
        }

    job.reporter.progress(0, 1, "reading")
    of_validation, of_test = read_columns(job, dataset, [validation, test])
    groups = []
    warnings: list[str] = []
    for column, values in of_test.items():
        if column == config.incumbent_of(job.target):
            validation.scores[INCUMBENT] = output.incumbent_scores(of_validation[column])
            test.scores[INCUMBENT] = output.incumbent_scores(values)
            warnings += _check_incumbent(column, values, test, output)
        else:
            groups += groups_by_value(column.name, values)

    job.reporter.progress(0.5, 1, "measuring")
    details = dict(Details.read(evaluated / DETAILS))
    selection = ValidationResults(
        choices, before.selected_by, before.shares, validation, before.warnings + warnings, details
    )
    threads = SEQUENTIAL.for_small_tasks(config.runtime)
    metrics = measure(job.output, dataset, selection, test, groups, threads)
    shutil.copytree(evaluated / MODEL, job.output / MODEL)
    choices.of_candidates().write(job.output / MODEL / SELECTION_FILE)
    if not job.target:
        made_from = {role: folder for role, folder in job.inputs.items() if role != INGEST}
        reseal_model(job.output / MODEL, config, made_from, job.key)
    new_warnings = [warning for warning in metrics.warnings if warning not in before.warnings]
    return Outcome(warnings=new_warnings)


def _check_incumbent(
    column: Column, values: pa.ChunkedArray, test: ScoredExamples, output: OutputType
) -> Iterator[str]:
    subject = f"Column {quoted(column.name)}, which {column.setting} names,"
    if len(values) and values.null_count == len(values):
        raise DataError(f"{subject} has no value in the test period. Export it, or remove the setting.")
    if values.null_count:
        yield f"{subject} is missing in {values.null_count:,} test examples, which count as {output.missing_incumbent}."
    labelled = test.only(test.is_labelled)
    if (output.figures(labelled.label, labelled.scores[INCUMBENT]).get("roc_auc") or 1) < _REVERSED_BELOW_AUC:
        yield f"{subject} is lower for positives. Higher must be riskier: export it with its sign turned."
