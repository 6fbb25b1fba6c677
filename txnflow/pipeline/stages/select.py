"""Select: the last stage of a search's trial. It selects a model as evaluate would, and measures it on validation."""

import hashlib

from txnflow.evaluation.bootstrap import number_entities, resample
from txnflow.evaluation.measurement import open_dataset
from txnflow.evaluation.results import ValidationFigures
from txnflow.pipeline.stages.evaluate import select_on_validation
from txnflow.prediction.metrics import defined
from txnflow.store.executors import executor
from txnflow.store.job import Job, Outcome

_RESAMPLES = 200


def run(job: Job) -> Outcome:
    runtime = job.config.runtime
    dataset = open_dataset(job.config, job.target, job.inputs)
    output = dataset.task.output
    with executor(runtime) as tasks:
        pool = tasks.for_small_tasks(runtime)
        selection, _ = select_on_validation(
            dataset, job.inputs, pool, lambda share: job.reporter.progress(share, 1, "scoring validation")
        )
        validation = selection.validation
        selected = selection.choices.shipped
        label = validation.label
        score = validation.scores[selected]
        entity_hash = dataset.entity_hash[validation.numbers]
        entity = number_entities(entity_hash)
        # The seed is not the run's: every trial gets the same resamples, so that the search can pair them.
        meters = {selected: [output.meter(label, score, entity)]}
        draws = resample(meters, output.informative(label), entity, _RESAMPLES, 0, pool)[selected][output.metric]
    ValidationFigures(
        metric=output.metric,
        selected=selected,
        value=output.figures(label, score)[output.metric],
        resampled=[*map(defined, draws[1:])],
        examples=hashlib.sha256(entity_hash.tobytes() + validation.time.tobytes() + label.tobytes()).hexdigest(),
    ).write(job.output / ValidationFigures.FILE)
    return Outcome()
