"""One task of a challenger against the champion's, on those of its test examples that neither was fitted on."""

from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, Field

from txnflow.config import Config
from txnflow.config.targets import ERRORS, direction
from txnflow.evaluation.bootstrap import number_entities, resample
from txnflow.evaluation.candidates import SELECTION_FILE, ModelSelection
from txnflow.evaluation.dataset import ScoredExamples
from txnflow.evaluation.event_dataset import count_events
from txnflow.evaluation.measurement import open_dataset, read_predictions
from txnflow.evaluation.report.wording import count, number, signed
from txnflow.features.periods import show_time
from txnflow.inference.bundle.model import StoredModel
from txnflow.ops.champion import ChampionScores, score_champion
from txnflow.prediction.metrics import defined
from txnflow.prediction.outputs import OutputType
from txnflow.store.graph import MODEL, PREDICTIONS, final_result_folders, node_name
from txnflow.store.job import ProgressReporter
from txnflow.store.runs import Run

Result = Literal["better", "level", "worse", "new", "dropped", "unknown"]
_TAIL_RESAMPLES = 50
"""About this many resamples fall below the bound, however high the confidence."""
_MAX_RESAMPLES = 100_000


class Comparison(BaseModel):
    standing: Result = "unknown"
    reason: str = ""
    metric: str | None = None
    examples: int = Field(0, validation_alias=AliasChoices("examples", "events"))
    challenger: float | None = None
    champion: float | None = None
    gain: float | None = Field(None, validation_alias=AliasChoices("gain", "difference"))
    """Above zero where the challenger is better. For an error, it is a share of the champion's."""
    at_least: float | None = None
    at_most: float | None = None
    """Bounds on the gain, each of which held in `confidence` of the resamples of the entities."""
    resamples: int = 0


class EventComparison(Comparison):
    """With the further keys that promotion.json is documented to have for fraud."""

    start: int | float | str
    end: int | float | str
    events: int
    frauds: int
    entities_with_fraud: int
    difference: float | None = None


def compare(
    run: Run, task: str | None, champion: StoredModel, reporter: ProgressReporter
) -> tuple[Comparison, ChampionScores | None]:
    """`task` is one that the challenger or the champion has."""
    config = run.config
    if task not in config.tasks:
        return Comparison(standing="dropped", reason="The challenger does not predict this."), None
    if task not in champion.tasks:
        return Comparison(standing="new", reason="The champion does not predict this."), None
    folders = run.outputs()
    result_folder = final_result_folders(folders)[task]
    stages = {"prepare": folders["prepare"]}
    if task:
        stages["label"] = folders[node_name("label", task)]
    dataset = open_dataset(config, task, stages)
    test = read_predictions(result_folder / PREDICTIONS, dataset, "test")
    test = test.only(dataset.measurable(test)[0])
    champion_scores = score_champion(dataset, test, champion, reporter)
    if champion_scores is None:
        return Comparison(standing="new", reason="The champion's target of this name is defined differently."), None

    reporter.progress(1, 1, "comparing")
    test = test.only(champion_scores.is_compared)
    selected = ModelSelection.read(result_folder / MODEL / SELECTION_FILE).shipped
    test = replace(test, scores={"challenger": test.scores[selected], "champion": champion_scores.scores})
    comparison = judge(config, dataset.task.output, test)
    if champion_scores.period:
        start, end = (show_time(time, config.data.time_unit) for time in champion_scores.period)
        counts = count_events(test).model_dump(exclude={"entities"})
        comparison = EventComparison(**dict(comparison), **counts, start=start, end=end, difference=comparison.gain)
    return comparison, champion_scores


def judge(config: Config, output: OutputType, test: ScoredExamples) -> Comparison:
    """`test` has the scores of the `challenger` and the `champion`."""
    settings = config.promotion
    metric = output.metric
    comparison = Comparison(metric=metric, examples=len(test))
    if not len(test):
        comparison.reason = "No test example with a mature label is new to both models, so they cannot be compared."
        return comparison
    entity = number_entities(test.entity)
    informative = output.informative(test.label)
    meters = {model: [output.meter(test.label, score, entity)] for model, score in test.scores.items()}
    needed = round(_TAIL_RESAMPLES / (1 - settings.confidence))
    resamples = min(max(config.evaluate.resamples, needed), _MAX_RESAMPLES)
    draws = resample(meters, informative, entity, resamples, config.seed)
    challenger = draws["challenger"][metric]
    champion = draws["champion"][metric]
    unit = max(champion[0], 1e-12) if metric in ERRORS else 1
    gains = direction(metric) * (challenger - champion) / unit
    resampled_gains = gains[1:][np.isfinite(gains[1:])]
    comparison.challenger = defined(challenger[0])
    comparison.champion = defined(champion[0])
    comparison.gain = defined(gains[0])
    comparison.resamples = len(resampled_gains)
    if informative.sum() < settings.min_frauds or not len(resampled_gains):
        rare = "" if informative.all() else f", {informative.sum():,} of them in the rarer class"
        comparison.reason = (
            f"The models have too few new examples in common to be compared: {count(len(test), 'example')}{rare}. "
            f"It takes {settings.min_frauds} (promotion.min_frauds) in two entities or more. Lengthen split.test."
        )
        return comparison

    low, high = np.quantile(resampled_gains, [1 - settings.confidence, settings.confidence]).tolist()
    comparison.at_least = low
    comparison.at_most = high
    if low > settings.margin:
        comparison.standing = "better"
    elif high < min(settings.margin, 0):
        comparison.standing = "worse"
    else:
        comparison.standing = "level"
    comparison.reason = _explain(comparison, settings.confidence, settings.margin)
    return comparison


def _explain(comparison: Comparison, confidence: float, margin: float) -> str:
    metric = str(comparison.metric)
    gain = comparison.gain or 0
    change = f"{'a gain' if gain >= 0 else 'a loss'} of {number(abs(gain))}"
    if metric in ERRORS:
        change += " as a share of the champion's"
    return (
        f"In {metric.replace('_', ' ')} the challenger has {number(comparison.challenger)} and the champion "
        f"{number(comparison.champion)}, {change}. With {100 * confidence:g}% confidence the change is no worse than "
        f"{signed(comparison.at_least)}, which is {'' if comparison.standing == 'better' else 'not '}above the margin "
        f"of {margin:g}."
    )
