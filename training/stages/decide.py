"""Decide: measure evaluate's scores again under the alert policy, beside the incumbent, and by the user's slices.

It fits nothing, so changing any of those costs seconds.
"""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from txnflow.training.bundle.folder import reseal_model
from txnflow.training.config.data import ReadingAlso
from txnflow.training.errors import DataError
from txnflow.training.evaluation.arms import ARMS_FILE, Choices, choose_threshold
from txnflow.training.evaluation.events import Scored, read_rows
from txnflow.training.evaluation.measuring import Fitting, Prepared, measure
from txnflow.training.evaluation.metrics import headline
from txnflow.training.evaluation.results import DETAILS, INCUMBENT, VALIDATION, Details, Metrics
from txnflow.training.sources.database import connect
from txnflow.training.sources.events import load_events
from txnflow.training.sources.headers import quoted
from txnflow.training.store.graph import METRICS, MODEL, PREDICTIONS
from txnflow.training.store.job import Job, Outcome

_MOST_VALUES, _BANDS = 20, 5


def run(job: Job) -> Outcome:
    config, settings, evaluated = job.config, job.config.evaluate, job.inputs["evaluate"]
    data, before, details = (
        Prepared.open(job.inputs["prepare"]),
        Metrics.read(evaluated / METRICS),
        Details.read(evaluated / DETAILS),
    )
    validation, test = (
        _stored(data, evaluated / name, period) for name, period in ((VALIDATION, "validation"), (PREDICTIONS, "test"))
    )
    choices = Choices.read(evaluated / MODEL / ARMS_FILE).model_copy(update={"costs": settings.costs})
    thresholds = {
        arm: settings.threshold or choose_threshold(validation.label, own, settings.alert_rate)
        for arm, own in validation.scores.items()
    }
    job.watcher.progress(0, 1, "reading")
    compared, warnings, groups = dict(before.validation), list(before.warnings), {}
    checksums: dict[str, list[str]] = {}
    if settings.columns:
        (earlier, own), checksums = _read_columns(job, data, [validation.rows, test.rows])
        groups = {
            name: which
            for index, column in enumerate(settings.slices)
            for name, which in _groups(column, own[f"s{index}"])
        }
        if settings.incumbent:
            test.scores[INCUMBENT] = _incumbent(settings.incumbent, own[INCUMBENT], test, warnings)
            compared[INCUMBENT] = headline(validation.label, _lowest_if_missing(earlier[INCUMBENT])) | {
                "log_loss": None
            }

    job.watcher.progress(0.5, 1, "measuring")
    fitting = Fitting(
        choices.model_copy(update={"thresholds": thresholds}),
        compared,
        before.counts["validation"],
        warnings,
        details.reliance,
        details.gbdt_trees,
        details.gbdt_choice,
    )
    metrics, details = measure(data, config, fitting, test, groups)
    data.write(job.output / PREDICTIONS, test, choices.shipped)
    metrics.write(job.output / METRICS)
    details.write(job.output / DETAILS)
    shutil.copytree(evaluated / MODEL, job.output / MODEL)
    choices.thresholds = {arm: thresholds[arm] for arm in choices.blends}
    choices.write(job.output / MODEL / ARMS_FILE)
    reseal_model(job.output / MODEL, config, job.inputs, job.key)
    return Outcome(warnings=[each for each in metrics.warnings if each not in before.warnings], sources=checksums)


def _stored(data: Prepared, path: Path, period: str) -> Scored:
    events, table = data.scored(period, {}), pq.read_table(path)
    place = np.argsort(np.argsort(events.time, kind="stable"))  # the file is in order of time
    names = (name for name in table.column_names if name.startswith("score_"))
    events.scores.update({name.removeprefix("score_"): table[name].to_numpy()[place] for name in names})
    return events


def _read_columns(job: Job, data: Prepared, parts: list[np.ndarray]) -> tuple[list[pa.Table], dict[str, list[str]]]:
    """For each set of rows. An event that the source no longer has gets missing values."""
    config, columns = job.config, job.config.evaluate.columns
    with connect(job.output / ".scratch", config.runtime.memory_bytes, config.runtime.threads) as con:
        source, found = load_events(con, ReadingAlso.of(config.data, columns), None), []
        for rows in parts:
            wanted = read_rows(data.folder, rows, ["id", "time"]).append_column("place", pa.array(np.arange(len(rows))))
            con.register("wanted", wanted)
            query = f"SELECT {', '.join(c.alias for c in columns)} FROM wanted LEFT JOIN events USING (id, time)"
            found.append(con.sql(f"{query} ORDER BY place").to_arrow_table())
    return found, source.checksums


def _lowest_if_missing(values: pa.ChunkedArray) -> np.ndarray:
    return values.fill_null((pc.min(values).as_py() or 0) - 1).to_numpy()


def _incumbent(name: str, values: pa.ChunkedArray, test: Scored, warnings: list[str]) -> np.ndarray:
    about = f"{quoted(name)}, which evaluate.incumbent names,"
    if len(values) and values.null_count == len(values):
        raise DataError(f"Column {about} has no value in the test period. Export it, or remove the setting.")
    if values.null_count:
        warnings.append(f"Column {about} is missing in {values.null_count:,} test events, which count as its safest.")
    score, known = _lowest_if_missing(values), test.label >= 0
    if (headline(test.label[known], score[known])["roc_auc"] or 1) < 0.4:
        warnings.append(f"Column {about} is lower for frauds. Higher must be riskier: export it with its sign turned.")
    return score


def _groups(name: str, values: pa.ChunkedArray) -> list[tuple[str, np.ndarray]]:
    """By value, the most common first. A number with many values is cut into bands."""
    missing = values.is_null().to_numpy(zero_copy_only=False)
    counts = pc.value_counts(values.drop_null()).to_pylist()
    common = [each["values"] for each in sorted(counts, key=lambda each: (-each["counts"], each["values"]))]
    if len(common) > _MOST_VALUES and pc.all(pc.match_substring_regex(values, r"^-?(0|[1-9]\d*)(\.\d+)?$")).as_py():
        numbers = values.cast(pa.float64()).to_numpy()
        edges = np.unique(np.nanquantile(numbers, np.arange(_BANDS) / _BANDS, method="lower"))
        band = np.searchsorted(edges, numbers, side="right") - 1
        inside = [~missing & (band == place) for place in range(len(edges))]
        found = [(f"{numbers[which].min():g} to {numbers[which].max():g}", which) for which in inside]
    else:
        place = pc.index_in(values, pa.array(common[:_MOST_VALUES], values.type)).fill_null(-1).to_numpy()
        found = [(value, place == number) for number, value in enumerate(common[:_MOST_VALUES])]
        found.append((f"{len(common) - _MOST_VALUES:,} other values", (place < 0) & ~missing))
    return [(f"{name}: {value}", which) for value, which in (*found, ("(missing)", missing)) if which.any()]
