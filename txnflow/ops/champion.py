"""The champion's scores for a challenger's test examples.

The champion reads the source itself, as it would in production, since its fields may not be the challenger's.
"""

import csv
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.config import Config
from txnflow.config.data import DataConfig
from txnflow.config.values import same_column
from txnflow.data.label_files import label_file_columns
from txnflow.data.sources.source import Files, InMemory, sources_of
from txnflow.evaluation.cutoff_dataset import CutoffDataset
from txnflow.evaluation.dataset import Dataset, ScoredExamples
from txnflow.evaluation.event_dataset import EventDataset
from txnflow.evaluation.event_target_dataset import EventTargetDataset
from txnflow.evaluation.events import read_rows
from txnflow.features.cutoffs import EXAMPLES, TargetSpec
from txnflow.features.drift import Drift
from txnflow.features.periods import microseconds
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.request import ExactTime, ScoreRequest
from txnflow.inference.scorer import run_model
from txnflow.store.job import ProgressReporter


@dataclass(frozen=True)
class ChampionScores:
    is_compared: np.ndarray
    """Which of the test examples are new to the champion too, and were scored by it."""
    scores: np.ndarray
    """Those of classes are in the challenger's order, and then come any that only the champion has."""
    warnings: list[str] = field(default_factory=list)
    drift: list[Drift] = field(default_factory=list)
    period: tuple[int, int] | None = None
    """Of the events that are compared."""


def score_champion(
    dataset: Dataset, test: ScoredExamples, champion: StoredModel, reporter: ProgressReporter
) -> ChampionScores | None:
    """None if the champion's task of that name has another definition."""
    if champion.tasks[dataset.task.target].anchor is not dataset.task.anchor:
        return None
    if isinstance(dataset, EventTargetDataset):
        return _score_target_events(dataset, test, champion, reporter)
    if isinstance(dataset, CutoffDataset):
        return _score_cutoffs(dataset, test, champion, reporter)
    assert isinstance(dataset, EventDataset)
    return _score_events(dataset, test, champion, reporter)


def _champion_config(config: Config, champion: StoredModel) -> Config:
    """The champion's fields and features, read from the source in the way that today's config reads it."""
    trained = champion.info.config()
    fields = ("entity", "amount", "numeric", "categorical", "text", "counterparties", "attributes", "label_delay")
    data = config.data.model_copy(update={name: getattr(trained.data, name) for name in fields})
    # The filter and the amount's factors are part of a model too.
    meaning = {name: getattr(trained.data, name) for name in ("where", "quantity", "exchange_rate", "currency")}
    return trained.model_copy(update={"data": data.model_copy(update=meaning), "runtime": config.runtime})


def _score_events(
    dataset: EventDataset, test: ScoredExamples, champion: StoredModel, reporter: ProgressReporter
) -> ChampionScores:
    config = dataset.config
    summary = dataset.summary
    start = max(dataset.periods.test_start, champion.info.fitted_until)
    # Later on, the frauds that were reported early would be the only events with a label.
    end = max(start, min(dataset.periods.test_end, summary.as_of - microseconds(config.data.label_delay)))

    sources = sources_of(config.data)
    request = ScoreRequest(sources["data"], labels=sources.get("labels"), since=ExactTime(start), force=True)
    with run_model(champion, _champion_config(config, champion), request, reporter) as results:
        keys = results.keys("id", "time")
        scores = np.array(results.values)
        drift = champion.reference.field_drift(results.token_counts)
    warnings = [f"In the data of the comparison: {warning}" for warning in summary.warnings]
    if results.examples.count:
        warnings += [f"Scoring the champion: {text}" for text in results.warnings if text not in summary.warnings]
    if results.examples.input_events.table.checksums["data"] != summary.sources["data"]:
        warnings.append("The source has changed since the challenger read it. Only events in both are compared.")

    ids = read_rows(dataset.folder, test.numbers, ["id"])["id"]
    is_compared, output_rows = _pair(ids, test, test.time < end, keys)
    return ChampionScores(is_compared, scores[output_rows], warnings, drift, (start, end))


def _pair(
    ids: pa.ChunkedArray, test: ScoredExamples, is_new: np.ndarray, keys: pa.Table
) -> tuple[np.ndarray, np.ndarray]:
    """Which of the new test events the champion has scored, and their rows among the `keys` of its output."""
    events = pa.table({"id": ids.cast(pa.string()), "time": test.time, "place": np.arange(len(test))}).filter(is_new)
    scored = pa.table({"id": keys["id"].cast(pa.string()), "time": keys["time"], "row": np.arange(len(keys))})
    # The time must match too: where ids are positions, a changed source gives them to other events.
    paired = events.join(scored, ["id", "time"], join_type="inner").sort_by("place")
    return np.isin(np.arange(len(test)), paired["place"].to_numpy()), paired["row"].to_numpy()


def _score_target_events(
    dataset: EventTargetDataset, test: ScoredExamples, champion: StoredModel, reporter: ProgressReporter
) -> ChampionScores | None:
    """The classes may differ, since new ones appear all the time."""
    spec = dataset.spec
    champion_spec = champion.task(spec.name).event_spec
    settings = {"event_label", "label_delay", "label_values", "kind"}
    if spec.target.model_dump(include=settings) != champion_spec.target.model_dump(include=settings):
        return None
    start = ExactTime(max(spec.test_start, champion_spec.test_start))
    request = ScoreRequest(Files.of(dataset.config.data), target=spec.name, since=start, force=True)
    with run_model(champion, _champion_config(dataset.config, champion), request, reporter) as results:
        ids = pq.read_table(dataset.folder / EXAMPLES, columns=["id"])["id"].take(test.numbers)
        is_compared, output_rows = _pair(ids, test, np.ones(len(test), bool), results.keys("id", "time"))
        scores = results.values[output_rows]
    warnings = [f"Scoring the champion's {spec.name}: {text}" for text in results.warnings if results.examples.count]
    if spec.classes and champion_spec.classes:
        places = {name: place for place, name in enumerate(dict.fromkeys(spec.classes + champion_spec.classes))}
        aligned = np.zeros((len(scores), len(places)))
        aligned[:, [places[name] for name in champion_spec.classes]] = scores
        scores = aligned
    return ChampionScores(is_compared, scores, warnings)


def _score_cutoffs(
    dataset: CutoffDataset, test: ScoredExamples, champion: StoredModel, reporter: ProgressReporter
) -> ChampionScores | None:
    config = dataset.config
    spec = dataset.spec
    champion_spec = champion.task(spec.name).target_spec
    if _definition(spec, config.data) != _definition(champion_spec, champion.info.config().data):
        return None
    is_new = np.ones(len(test), bool)
    if spec.target.is_split_by_time or champion_spec.target.is_split_by_time:
        is_new = test.time >= champion_spec.test_start
    if not is_new.any():
        return ChampionScores(is_new, np.zeros(0))

    rows = pq.read_table(dataset.folder / EXAMPLES).take(test.numbers[is_new])
    entities = InMemory("the test examples", _as_entities_file(config, spec, champion_spec, rows))
    request = ScoreRequest(Files.of(config.data), target=spec.name, entities=entities, force=True)
    with run_model(champion, _champion_config(config, champion), request, reporter) as results:
        scores = np.array(results.values)
    warnings = [f"Scoring the champion's {spec.name}: {warning}" for warning in results.warnings]
    return ChampionScores(is_new, scores, warnings)


def _definition(spec: TargetSpec, data: DataConfig) -> tuple[object, ...]:
    settings = {"aggregate", "column", "horizon", "at_most", "at_least", "where", "label_values"}
    multipliers = data.amount_multipliers if same_column(spec.target.column or "", data.amount) else []
    return spec.target.model_dump(include=settings), spec.kind, spec.classes, spec.target.has_cutoffs, multipliers


def _as_entities_file(config: Config, spec: TargetSpec, champion_spec: TargetSpec, rows: pa.Table) -> pa.Table:
    """The examples as a file that the champion reads. A column that only the champion has is missing."""
    file = champion_spec.target.labels
    unit = config.data.time_unit
    names = file.entity if file and file.entity else config.data.entity
    keys = [_entity_parts(entity) if len(names) > 1 else [entity] for entity in rows["entity"].to_pylist()]
    columns = {name: pa.array([key[index] for key in keys]) for index, name in enumerate(names)}
    cutoff = file.cutoff_column if file else "cutoff"
    if cutoff:
        times = rows["cutoff"].to_numpy()
        columns[cutoff] = pa.array(times / unit) if unit else pa.array(times, pa.timestamp("us", "UTC"))
    known = {column.name: rows[column.alias] for column in label_file_columns(spec.name, spec.target)}
    for column in label_file_columns(spec.name, champion_spec.target):
        columns[column.name] = known.get(column.name, pa.nulls(len(rows), pa.string()))
    return pa.table(columns)


def _entity_parts(entity: str) -> list[str]:
    return next(csv.reader([entity], delimiter="|", escapechar="\\", quoting=csv.QUOTE_NONE))
