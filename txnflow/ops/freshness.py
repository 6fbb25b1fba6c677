"""Monitoring's checks that events and labels still arrive."""

from collections.abc import Iterator

import numpy as np

from txnflow.evaluation.dataset import ScoredExamples
from txnflow.features.input_profile import InputProfile
from txnflow.features.periods import DAY, show_day
from txnflow.ops.health_checks import MONITORED

EXPORT_LAG = 3 * DAY
"""Events and labels may be this late."""
_RECENT_DAYS = 120
# With fewer than these expected, there may be none by chance.
_MIN_EXPECTED_LABELS = 20
_MIN_EXPECTED_POSITIVE_ENTITIES = 10


def days_with_events(profile: InputProfile) -> np.ndarray:
    """Those of the last months of training."""
    return np.flatnonzero(profile.counts["events"].shares[-_RECENT_DAYS:])


def is_overdue(last: int, now: int, active_days: np.ndarray) -> bool:
    """Whether the silence since the time `last` is far longer than the gaps between the sorted `active_days`.

    Their longest gap is left out, since it may be a holiday or a hole.
    """
    gaps = np.sort(np.diff(active_days) - 1)
    usual_gap = gaps[-2:][0] if len(gaps) else 0
    return bool(now // DAY - last // DAY - 1 > EXPORT_LAG // DAY + 2 * usual_gap)


def check_labels(period: ScoredExamples, due: int, usual_share: float, unit: int | None) -> Iterator[str]:
    """The examples before the time `due` should have their labels. `usual_share` of those in training had one."""
    missing = _since_last(period, period.is_labelled) & (period.time < due)
    earlier = period.is_labelled[~missing & (period.time < due)]
    share = earlier.mean() if earlier.any() else usual_share
    if share * missing.sum() >= _MIN_EXPECTED_LABELS:
        yield (
            f"The labels have stopped: none of the {missing.sum():,} examples {_days(period, missing, unit)} has one, "
            "although they are due. Check the export of the labels, and data.label_delay."
        )


def check_positives(period: ScoredExamples, due: int, noun: str, unit: int | None) -> Iterator[str]:
    """Where an event that nobody has reported counts as negative, labels that have stopped are all negative.

    The scores are calibrated, so they say how many positives to expect. Those of one entity count as one.
    """
    negative = _since_last(period, period.label == 1) & (period.time < due) & period.is_labelled
    scores = period.scores[MONITORED][negative]
    log_chance_of_none = np.bincount(period.entity[negative], np.log1p(-scores.clip(max=0.999)))
    if -np.expm1(log_chance_of_none).sum() >= _MIN_EXPECTED_POSITIVE_ENTITIES:
        yield (
            f"The labels seem to have stopped: none of the {negative.sum():,} mature ones "
            f"{_days(period, negative, unit)} is {noun}, where the model expects about {scores.sum():,.0f}. "
            "Check that the labels are up to date."
        )


def _since_last(period: ScoredExamples, marked: np.ndarray) -> np.ndarray:
    """The examples that are later than every marked one."""
    return period.time > period.time[marked].max() if marked.any() else np.ones(len(period), bool)


def _days(period: ScoredExamples, chosen: np.ndarray, unit: int | None) -> str:
    days = period.time[chosen] // DAY
    first = show_day(int(days.min()), unit)
    last = show_day(int(days.max()), unit)
    return f"of {first}" if first == last else f"from {first} to {last}"
