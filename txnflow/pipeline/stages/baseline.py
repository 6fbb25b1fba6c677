"""Baseline: fit a task's LightGBM. It needs no network and no label of the test, so it can run beside training."""

from functools import partial

import numpy as np

from txnflow.evaluation.baseline import BaselineFitter, StoredBaseline, boosted_trees
from txnflow.evaluation.boosting import tree_counter
from txnflow.evaluation.dataset import Dataset
from txnflow.evaluation.gbdt import BoostedTrees
from txnflow.evaluation.measurement import open_dataset
from txnflow.prediction.anchors import raw_outputs
from txnflow.store.executors import Executor, executor
from txnflow.store.job import Job, Outcome


def run(job: Job) -> Outcome:
    runtime = job.config.runtime
    dataset = open_dataset(job.config, job.target, job.inputs)
    job.reporter.progress(0, 1, "fitting LightGBM")
    on_tree = tree_counter(lambda share: job.reporter.progress(share, 1, "fitting LightGBM"))
    with executor(runtime) as tasks:
        pool = tasks.for_small_tasks(runtime)
        fitter = BaselineFitter(dataset, pool, on_tree)
        fitted = fitter.search()
        boosters = {name: boosted_trees(dataset, model.text) for name, model in fitted.items()}
        validation_outputs = _validation_outputs(dataset, boosters, pool)
        refitted = {}
        if job.config.evaluate.gbdt.refit:
            # Validation's labels are the latest, so the trees that are tested and stored learn from them too.
            chosen = np.sort(np.concatenate([dataset.examples("train"), dataset.examples("validation")]))
            refitted = fitter.refit({name: model.recipe for name, model in fitted.items()}, chosen, dataset.fit_label)
    StoredBaseline(job.output).write(fitted, validation_outputs, refitted)
    return Outcome()


def _validation_outputs(dataset: Dataset, boosters: dict[str, BoostedTrees], pool: Executor) -> dict[str, np.ndarray]:
    anchor = dataset.task.anchor
    chosen = dataset.examples("validation")
    single_threaded = dataset.config.runtime.model_copy(update={"threads": 1})
    score_chunk = partial(raw_outputs, anchor, dataset.folder, None, boosters, single_threaded)
    chunks = list(pool.map(score_chunk, np.array_split(chosen, 1 + len(chosen) // anchor.chunk_size)))
    return {
        name: dataset.task.output.from_lightgbm(np.concatenate([outputs[name] for outputs in chunks]))
        for name in boosters
    }
