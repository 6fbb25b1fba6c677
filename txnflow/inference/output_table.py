"""The output of scoring: every score in order, or a ranked queue for review; and the alerts, with their reasons."""

import numpy as np
import pyarrow as pa

from txnflow.inference.ablation import REASONS, Reasons
from txnflow.inference.examples import Columns
from txnflow.inference.explainers import explainer_for
from txnflow.inference.request import ScoreRequest
from txnflow.inference.scorer import Results

_EXPLANATION_BATCH = 1 << 12


def output_rows(results: Results, request: ScoreRequest, version: str) -> pa.RecordBatchReader:
    """`version` is the name under which fraud's queue records the model."""
    if request.is_queue:
        return _queue(results, request, version).combine_chunks().to_reader()
    if request.last_event_only:
        return results.reader("entity", "id")
    if request.reasons is None:
        return results.reader(results.examples.key)

    # These query the database, which later would end the stream of scores.
    alerts = results.alerts
    _ = results.numbers

    def explanations(places: np.ndarray) -> Columns:
        alert_column = {} if alerts is None else {"alert": alerts[places]}
        return {**alert_column, "reasons": _reasons(results, request, places)}

    return results.reader(results.examples.key, extra=explanations)


def _queue(results: Results, request: ScoreRequest, version: str) -> pa.Table:
    """From the highest score down. Scores of several classes cannot be ranked, and keep their order."""
    alerts = results.alerts
    is_ranked = results.task.output.is_scalar
    places = np.argsort(-results.values, kind="stable") if is_ranked else np.arange(len(results.values))
    if request.alerts and alerts is not None:
        places = places[alerts[places]]
    if request.by_entity:
        entity = results.keys("dense_rank() OVER (ORDER BY entity) AS number")["number"].to_numpy()
        first_by_entity = np.unique(entity[places], return_index=True)[1]
        places = places[np.sort(first_by_entity)]
    places = places[: request.top]

    computed = results.value_columns(places)
    if alerts is not None:
        computed["alert"] = alerts[places]
        if request.by_entity:
            computed["alerts"] = np.bincount(entity, alerts)[entity[places]].astype(np.int64)
    if results.task.target is None:
        computed["model"] = pa.array([version] * len(places), pa.string())
    if request.reasons is not None:
        computed["reasons"] = _reasons(results, request, places)

    reserved = {"rank", "reasons", *computed}
    columns = {"rank": 1 + np.arange(len(places))} if is_ranked else {}
    for name, values in results.examples.queue_columns(results.con, places, list(request.columns)).items():
        columns[f"{name}_input" if name.lower() in reserved else name] = values
    return pa.table(columns | computed)


def _reasons(results: Results, request: ScoreRequest, places: np.ndarray) -> pa.Array:
    """Where there are alerts only those are explained, unless the highest scores were asked for."""
    reasons: list[Reasons] = [[] for _ in places]
    wanted = np.arange(len(places))
    if results.alerts is not None and request.top is None:
        wanted = wanted[results.alerts[places]]
    if not request.reasons or not len(wanted):
        return pa.array(reasons, REASONS)
    explainer = explainer_for(results.examples.model, results.task, results.examples.config, results.folder)
    numbers = results.numbers[places]
    wanted = wanted[np.argsort(numbers[wanted])]
    for start in range(0, len(wanted), _EXPLANATION_BATCH):
        part = wanted[start : start + _EXPLANATION_BATCH]
        batch_reasons = explainer.ablation(numbers[part]).reasons(request.reasons)
        for index, explained in zip(part.tolist(), batch_reasons, strict=True):
            reasons[index] = explained
    return pa.array(reasons, REASONS)
