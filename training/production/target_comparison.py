"""A challenger's targets beside the champion's, on the challenger's test examples."""

import csv
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from txnflow.training.bundle.folder import StoredModel
from txnflow.training.config import Config
from txnflow.training.config.targets import ERRORS, direction
from txnflow.training.evaluation.assessment import number_entities, resample
from txnflow.training.evaluation.metrics import defined, target_meter
from txnflow.training.features.cutoffs import EXAMPLES, QUESTION, Cutoffs, Question
from txnflow.training.report.wording import count, number, signed
from txnflow.training.scoring.gathering import Request
from txnflow.training.scoring.running import SCORE
from txnflow.training.scoring.targets import answer
from txnflow.training.sources.examples import own_columns
from txnflow.training.sources.source import Files, InMemory
from txnflow.training.store.graph import PREDICTIONS
from txnflow.training.store.job import Watcher
from txnflow.training.store.runs import Run

Standing = Literal["better", "level", "worse", "new", "dropped", "unknown"]
# Enough that about this many resamples fall below the bound, however high the confidence.
_IN_THE_TAIL, _MOST_RESAMPLES = 50, 100_000


class TargetComparison(BaseModel):
    standing: Standing
    reason: str
    metric: str | None = None
    examples: int = 0
    challenger: float | None = None
    champion: float | None = None
    gain: float | None = None
    """Above zero where the challenger is better. For an error, a share of the champion's."""
    at_least: float | None = None
    at_most: float | None = None
    """Each held in `confidence` of the resamples of the entities."""


def resamples_for(config: Config) -> int:
    return min(max(config.evaluate.resamples, round(_IN_THE_TAIL / (1 - config.promotion.confidence))), _MOST_RESAMPLES)


def standing_of(at_least: float, at_most: float, margin: float) -> Standing:
    return "better" if at_least > margin else "worse" if at_most < min(margin, 0) else "level"


def compare_targets(
    run: Run, champion: StoredModel, reading: Config, watcher: Watcher
) -> tuple[dict[str, TargetComparison], list[str]]:
    """`reading` is the champion's config for today's source. Also gives the champion's warnings."""
    found, warnings = {}, list[str]()
    for name in dict.fromkeys([*run.config.targets, *champion.targets]):
        if name not in run.config.targets:
            found[name] = TargetComparison(standing="dropped", reason="The challenger does not have this target.")
        elif name not in champion.targets:
            found[name] = TargetComparison(standing="new", reason="The champion does not have this target.")
        else:
            found[name] = _compare(run, name, champion, reading, watcher, warnings)
    return found, warnings


def _meaning(question: Question) -> tuple[object, ...]:
    target = question.target
    asked = target.model_dump(
        include={"aggregate", "column", "horizon", "at_most", "at_least", "where", "label_values"}
    )
    return asked, question.kind, question.classes, target.has_cutoffs


def _compare(
    run: Run, name: str, champion: StoredModel, reading: Config, watcher: Watcher, warnings: list[str]
) -> TargetComparison:
    config, outputs, theirs = run.config, run.outputs(), champion.target(name).question
    labelled = outputs[f"label.{name}"]
    question, cutoffs = Question.read(labelled / QUESTION), Cutoffs.open(labelled)
    if _meaning(question) != _meaning(theirs):
        return TargetComparison(standing="new", reason="It asks something else than the champion's of this name.")
    tested = cutoffs.of_part("test")
    tested = tested[np.argsort(cutoffs.time[tested], kind="stable")]  # the order of the predictions
    usable = ~np.isnan(cutoffs.label[tested])
    if question.target.is_split_by_time or theirs.target.is_split_by_time:
        usable &= cutoffs.time[tested] >= theirs.test_start
    chosen = tested[usable]
    label, entity = cutoffs.label[chosen], number_entities(cutoffs.entity[chosen])
    enough = int(min(label.sum(), (1 - label).sum())) if question.kind == "binary" else len(label)
    if enough < config.promotion.min_frauds:
        what = f", {enough:,} of the rarer class," if question.kind == "binary" else ""
        reason = f"Only {count(len(label), 'test example')}{what} are new to both models. Lengthen split.test."
        return TargetComparison(standing="unknown", reason=reason, metric=question.metric, examples=len(label))

    rows = pq.read_table(labelled / EXAMPLES).take(chosen)
    request, asked = (
        Request(Files.of(config.data)),
        InMemory("the test examples", _asking(config, question, theirs, rows)),
    )
    answered = answer(champion, reading, name, request, asked, watcher)
    warnings += [f"Scoring the champion's {name}: {warning}" for warning in answered.warnings]
    ours = pq.read_table(outputs[f"evaluate.{name}"] / PREDICTIONS, columns=[SCORE]).filter(usable)
    meters = {
        who: [target_meter(question.kind, label, np.array(table[SCORE].to_pylist()), entity)]
        for who, table in (("challenger", ours), ("champion", answered.table))
    }
    draws = resample(
        meters, label if question.kind == "binary" else np.ones(len(label)), entity, resamples_for(config), config.seed
    )
    return _judge(config, question.metric, len(label), *(draws[who][question.metric] for who in meters))


def _asking(config: Config, question: Question, theirs: Question, rows: pa.Table) -> pa.Table:
    """The examples as a file that the champion reads. A column that only it has is missing."""
    file, unit = theirs.target.labels, config.data.time_unit
    names = (file and file.entity) or config.data.entity
    parts = [_entity_parts(entity) if len(names) > 1 else [entity] for entity in rows["entity"].to_pylist()]
    columns = {name: pa.array([own[index] for own in parts]) for index, name in enumerate(names)}
    if cutoff := file.cutoff if file else "cutoff":
        times = rows["cutoff"].to_numpy()
        columns[cutoff] = pa.array(times / unit) if unit else pa.array(times, pa.timestamp("us", "UTC"))
    ours = {column.name: rows[column.alias] for column in own_columns(question.name, question.target)}
    missing = pa.nulls(len(rows), pa.string())
    return pa.table(columns | {c.name: ours.get(c.name, missing) for c in own_columns(theirs.name, theirs.target)})


def _entity_parts(entity: str) -> list[str]:
    return next(csv.reader([entity], delimiter="|", escapechar="\\", quoting=csv.QUOTE_NONE))


def _judge(config: Config, metric: str, examples: int, ours: np.ndarray, theirs: np.ndarray) -> TargetComparison:
    settings = config.promotion
    gains = direction(metric) * (ours - theirs) / (max(theirs[0], 1e-12) if metric in ERRORS else 1)
    found = TargetComparison(
        standing="unknown",
        reason="Its examples are of too few entities to compare the models on.",
        metric=metric,
        examples=examples,
        challenger=defined(ours[0]),
        champion=defined(theirs[0]),
        gain=defined(gains[0]),
    )
    if len(resampled := gains[1:][np.isfinite(gains[1:])]):
        found.at_least, found.at_most = np.quantile(resampled, [1 - settings.confidence, settings.confidence]).tolist()
        found.standing = standing_of(found.at_least, found.at_most, settings.margin)
        found.reason = (
            f"Its {metric} is {number(found.challenger)} against the champion's {number(found.champion)}: a gain of "
            f"{signed(found.gain)}{' of that' * (metric in ERRORS)}, and of at least {signed(found.at_least)} with "
            f"{100 * settings.confidence:g}% confidence."
        )
    return found
