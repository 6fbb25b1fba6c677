"""The checks of monitoring. Each reports what differs much from the model's test, and by more than chance."""

import math
from collections.abc import Iterator

import numpy as np

from txnflow.config.targets import direction
from txnflow.evaluation.bootstrap import number_entities, resample
from txnflow.evaluation.dataset import ScoredExamples
from txnflow.evaluation.report.wording import count, metric_title, number, percent
from txnflow.features.drift import LARGE_PSI, Drift
from txnflow.features.input_profile import effective_size
from txnflow.inference.bundle.reference_profile import TaskProfile
from txnflow.inference.bundle.task import StoredTask
from txnflow.prediction.outputs import OutputType

MONITORED = "monitored"
"""The name of the monitored model in the scores and the alerts of a period's examples."""
_FACTOR = 3.0
"""A volume or an alert rate is far from the test's at so many times more or less."""
_STANDARD_ERRORS = 3.0
_TOLERATED_LOSS = 0.25
"""The part of its test figure that a metric may lose."""
_CHANCE_LEVELS = {"roc_auc": 0.5}
"""What guessing reaches, where that is not 0. A loss is measured against the lead over it."""
_MIN_ENTITIES = 10
"""A bootstrap over fewer would understate a metric's noise."""
_RESAMPLES = 200
_MIN_EVENTS_FOR_DRIFT = 500


def check_predictions(
    task: StoredTask, period: ScoredExamples, test: TaskProfile | None, uses_stored_policy: bool
) -> tuple[list[str], list[str]]:
    """Returns the findings, and notes on what could not be checked."""
    findings: list[str] = []
    notes = []
    labelled = period.only(period.is_labelled)
    if test and task.output.has_alerts:
        if uses_stored_policy:
            findings += _check_alert_rate(period, test, task.target or "fraud")
            findings += _check_alert_quality(labelled, test)
        else:
            notes.append("The alert policy is not the model's own, so alerts are not compared with the test's.")
    if not len(labelled):
        notes.append("No label of the period is mature yet, so its quality is not known. Monitor it again later.")
    elif test and test.metric:
        if len(np.unique(labelled.entity[task.output.informative(labelled.label)])) >= _MIN_ENTITIES:
            findings += _check_metric(labelled, test, task.output)
        else:
            notes.append(f"The mature labels are too few, or too much alike, to compare {test.metric} with the test's.")
    return findings, notes


def check_volume(daily_events: dict[str, int], test: TaskProfile) -> Iterator[str]:
    """The first and the last day may be parts of days, in the test as here."""
    in_test = test.daily_events[1:-1] or test.daily_events
    if not in_test:
        return
    least = min(in_test) / _FACTOR
    least -= _STANDARD_ERRORS * math.sqrt(least)
    too_few = [day for day in list(daily_events)[1:-1] if daily_events[day] < least]
    too_many = [day for day, events in daily_events.items() if events > _FACTOR * (max(in_test) + 10)]
    for days, word, cause in (
        (too_few, "few", "Part of the export may be missing."),
        (too_many, "many", "Check for an attack, or a repeated export."),
    ):
        if days:
            others = f" and {count(len(days) - 1, 'other day')}" if days[1:] else ""
            yield (
                f"There are too {word} events on {days[0]}{others}: {daily_events[days[0]]:,}, against "
                f"{min(in_test):,} to {max(in_test):,} a day in the test. {cause}"
            )


def _check_alert_rate(period: ScoredExamples, test: TaskProfile, task_name: str) -> Iterator[str]:
    """Where most examples are alerts, the factor applies to the share of the others."""
    tested = test.figures["alert_rate"]
    if tested.value is None:
        return
    is_alert = period.alerts[MONITORED]
    alerts = is_alert.sum()
    rate = is_alert.mean()
    low, high = (bound * len(period) for bound in tested.interval or (tested.value, tested.value))
    cluster_size = alerts / effective_size(period.entity[is_alert]) if alerts else _FACTOR
    is_high = rate > _FACTOR * tested.value or 1 - rate < (1 - tested.value) / _FACTOR
    is_low = rate < tested.value / _FACTOR or 1 - rate > _FACTOR * (1 - tested.value)
    comparison = f"The alert rate is {percent(rate)}, against {percent(tested.value)} in the test."
    if is_high and alerts > high + _STANDARD_ERRORS * math.sqrt(max(alerts, high) * cluster_size):
        yield f"{comparison} {task_name.capitalize()} or the inputs have changed: look at the alerts' reasons."
    if is_low and alerts < low - _STANDARD_ERRORS * math.sqrt(low * cluster_size):
        yield f"{comparison} Check the inputs and their labels."


def _check_alert_quality(labelled: ScoredExamples, test: TaskProfile) -> Iterator[str]:
    is_alert = labelled.alerts[MONITORED]
    is_positive = labelled.label == 1
    for name, among in (("precision", is_alert), ("recall", is_positive)):
        tested = test.figures[name]
        if not among.any() or not tested.value:
            continue
        share = (is_alert & is_positive).sum() / among.sum()
        at_most = _wilson_upper_bound(share, effective_size(labelled.entity[among]))
        if share < (1 - _TOLERATED_LOSS) * tested.value and at_most < (tested.low or tested.value):
            yield (
                f"{name.capitalize()} has fallen to {percent(share)}, from {percent(tested.value)} in the test. If the "
                "labels are complete, train again."
            )


def _wilson_upper_bound(share: float, cases: float) -> float:
    square = _STANDARD_ERRORS**2
    spread = _STANDARD_ERRORS * math.sqrt(cases * share * (1 - share) + square / 4)
    return (share * cases + square / 2 + spread) / (cases + square)


def _check_metric(labelled: ScoredExamples, test: TaskProfile, output: OutputType) -> Iterator[str]:
    """The noise is that of both figures: a bootstrap over the period's entities, and the test's interval."""
    score = labelled.scores[MONITORED]
    metric = output.metric
    tested = test.figures[metric]
    value = output.figures(labelled.label, score)[metric]
    if value is None or tested.value is None:
        return
    loss = direction(metric) * (tested.value - value)
    if loss <= _TOLERATED_LOSS * abs(tested.value - _CHANCE_LEVELS.get(metric, 0)):
        return
    entity = number_entities(labelled.entity)
    meters = {"period": [output.meter(labelled.label, score, entity)]}
    draws = resample(meters, output.informative(labelled.label), entity, _RESAMPLES, 0)["period"][metric]
    low, high = tested.interval or (tested.value, tested.value)
    if loss > _STANDARD_ERRORS * math.hypot(np.nanstd(draws), (high - low) / 4):
        yield (
            f"{metric_title(metric)} has worsened to {number(value)}, from {number(tested.value)} in the test. If the "
            "labels are complete, train again."
        )


def check_drift(
    daily_events: dict[str, int],
    examples: int,
    score_drift: float | None,
    compared_events: int,
    drifts: list[Drift],
    test: TaskProfile | None,
) -> Iterator[str]:
    """Report a field that has drifted much further than in the test. One or two days vary more, so allow more.

    The `drifts` are of `compared_events`, which for a target are only the events of its examples' entities.
    """
    if sum(daily_events.values()) < _MIN_EVENTS_FOR_DRIFT:
        return
    bound = LARGE_PSI * (1 if len(daily_events) > 2 else 4)
    if test and score_drift is not None:
        # By chance alone, the index is (1/n + 1/m) times a chi-squared variable, which this bounds generously.
        noise = 4 * len(test.score_counts) * (1 / examples + 1 / sum(test.score_counts))
        if score_drift >= max(2 * bound, noise):  # most scores may lie where a shift changes no decision
            yield f"The scores have drifted since the test (a stability index of {score_drift:.2f})."
    if compared_events < _MIN_EVENTS_FOR_DRIFT:
        return
    for drift in drifts:
        if drift.psi >= bound + 2 * (test.drift.get(drift.field, 0) if test else bound):
            yield (
                f'"{drift.field}" has drifted (a stability index of {drift.psi:.2f}): {drift.values} is '
                f"{percent(drift.share_now)} of the events, against {percent(drift.share_then)} in training."
            )
