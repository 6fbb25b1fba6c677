"""Point-in-time features of a group: a summary that is stable over time, and detail where it is safe.

A busy group, such as a mail domain, has the same windows for many events at once, and they change by the minute. So
they identify a moment, and a model overfits to the moments that had frauds. A busy group gets its summary, and how an
amount compares with its usual ones, rounded.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np

from txnflow.features import event_aggregates
from txnflow.features.event_aggregates import (
    GroupHistory,
    activity_feature,
    cumulative,
    label_feature,
    sort_keys,
    stable_order,
)
from txnflow.features.periods import DAY, NEVER
from txnflow.features.spec import LOG_COUNT, LOG_RATIO, Features, Tier, Trait, Unit, in_words
from txnflow.store.files import Document

AGGREGATE_PLAN = "context.json"
_PRIOR_LABELS = 5
"""So many genuine labels are added to a group's, so that one fraud in one is not a rate of 100%."""
_ROUNDED_COUNT = Unit("about", lambda value: np.expm1(3 * value))
_SHRUNK_SHARE = Unit("share", lambda value: value * value / 4)
_NUMBER = Unit("number", float)
_SURGE = 3.0
"""In standard deviations. A smaller excess of frauds is chance, and would only identify a moment."""


class AggregatePlan(Document):
    """What the aggregates take from the training period."""

    began: int
    """The time of the table's first event. Until a window has passed since, it is not full."""
    filled: int
    """A longer window is not full for most of training, so a count over it would grow with the calendar."""
    busy: float
    """The events a day from which a group is busy."""
    payees: list[int] = []
    """The places in `data.counterparties` of those that are entities too."""

    @classmethod
    def of(cls, folder: Path) -> Self | None:
        """That of a prepare stage or a model. A model of format 1 has none."""
        return cls.read(folder / AGGREGATE_PLAN) if (folder / AGGREGATE_PLAN).exists() else None

    def _covered_span(self, history: GroupHistory) -> np.ndarray:
        """How much of the longest window has passed since the table began, in whole days."""
        if "covered" not in history.shared:
            days = np.maximum(history.queries.time - self.began, 0) // DAY + 1
            history.shared["covered"] = np.minimum(days * DAY, history.settings.longest)
        return history.shared["covered"]

    def _is_busy(self, history: GroupHistory) -> np.ndarray:
        """The last day is left out if there are more, because a burst is what the detail is for."""
        if "is_busy" not in history.shared:
            covered = self._covered_span(history)
            last_day = np.where(covered > 2 * DAY, history.timeline.count(DAY), 0)
            earlier = history.timeline.count(history.settings.longest) - last_day
            history.shared["is_busy"] = earlier * DAY > self.busy * covered
        return history.shared["is_busy"]

    def _longest_full_window(self, history: GroupHistory) -> int:
        """The longest window that is full for most of training, or else the shortest."""
        spans = history.settings.windows.values()
        return max((span for span in spans if span <= self.filled), default=min(spans))

    def summary(self, history: GroupHistory) -> Features:
        longest = history.settings.longest
        labels = history.labels
        rate = history.timeline.count(longest) * (longest / self._covered_span(history))
        feature = activity_feature("how common", "recent events {at}", _ROUNDED_COUNT)
        yield feature.having(tier=Tier.SUMMARY), np.rint(4 * np.log1p(rate)) / 12
        frauds = labels.total(history.cumulative_frauds, longest)
        description = "the share of known frauds {at}, shrunk toward zero"
        feature = label_feature("share of known frauds", description, _SHRUNK_SHARE)
        yield feature.having(tier=Tier.SUMMARY), 2 * np.sqrt(frauds / (labels.count(longest) + _PRIOR_LABELS))
        if len(history.settings.windows) > 1:
            window, span = list(history.settings.windows.items())[-2]
            recent_frauds = labels.total(history.cumulative_frauds, span)
            earlier_labels = labels.count(longest) - labels.count(span)
            earlier_rate = (frauds - recent_frauds + 0.1) / (earlier_labels + _PRIOR_LABELS)
            # On the scale of square roots, a count has the same deviation of a half whatever its mean.
            excess = 2 * (np.sqrt(recent_frauds) - np.sqrt(earlier_rate * labels.count(span)))
            surge = np.where(earlier_labels >= _PRIOR_LABELS, np.rint(np.maximum(excess - _SURGE, 0)), 0)
            description = f"how far known frauds {{at}} in {in_words(window)} are above their usual"
            feature = label_feature(f"surge of known frauds in {window}", description)
            yield feature.having(tier=Tier.SUMMARY), np.log1p(surge)

    def detail(self, history: GroupHistory) -> Features:
        is_busy = self._is_busy(history)
        any_is_busy = is_busy.any()
        longest_full = self._longest_full_window(history)
        # Activity is blanked by a factor of 0, so that NaN stays NaN and tells input validation of a new group.
        for compute, blank in ((event_aggregates.activity, 0), (event_aggregates.known_labels, np.nan)):
            for feature, values in compute(history):
                span = feature.look_back or history.settings.longest
                if Trait.NEEDS_A_FULL_WINDOW in feature.traits and span > longest_full:
                    continue
                if any_is_busy:
                    when_busy = np.rint(2 * values) / 2 if Trait.ROUNDED_WHEN_BUSY in feature.traits else values * blank
                    values = np.where(is_busy, when_busy, values)
                yield feature, values

    def distinct(self, column: int, history: GroupHistory, noun: str, plural: str) -> Features:
        """How many values of a column of `counted_keys` the group had. `noun` is its word in feature names."""
        windows = history.settings.windows
        is_quiet = ~self._is_busy(history)
        counts = np.full((len(windows), len(is_quiet)), np.nan)
        if is_quiet.any():
            counts[:, is_quiet] = list(_distinct_counts(history, column, is_quiet))
        for (window, span), count in zip(windows.items(), counts, strict=True):
            if span <= self._longest_full_window(history):
                description = f"distinct {plural} {{at}} in {{window}}"
                yield activity_feature(f"distinct {noun} in {window}", description, LOG_COUNT, span), np.log1p(count)
        name = f"distinct {noun} per event"
        feature = activity_feature(name, f"{name} {{at}}", _NUMBER).having(Trait.MISSING_WHEN_BUSY)
        yield feature, counts[-1] / (history.timeline.count(history.settings.longest) + 1)

    def pair(self, history: GroupHistory) -> Features:
        """The detail of an entity and a counterparty together."""
        is_quiet = ~self._is_busy(history)
        feature, values = event_aggregates.recency(history)
        yield feature, values * is_quiet
        if history.settings.has_amount:
            feature = activity_feature("amount over their mean", "the amount beside the mean {at}", LOG_RATIO)
            yield feature, (history.log_amount - history.amounts.log_mean(history.settings.longest)) * is_quiet


def _distinct_counts(history: GroupHistory, column: int, is_quiet: np.ndarray) -> Iterator[np.ndarray]:
    """For each window, the distinct keys that the quiet queries' groups had in it. A key of 0 is missing.

    An event counts while it is in the window and the previous one with its key is not.
    """
    is_counted = history.events.counted_keys[:, column] != 0
    if not is_quiet.all():
        is_counted &= np.isin(history.events.group, history.queries.group[is_quiet])
    group = history.events.group[is_counted]
    time = history.events.time[is_counted]
    keys = history.events.counted_keys[is_counted, column]
    order = stable_order(keys)
    group_in_order, keys_in_order = group[order], keys[order]
    repeats = (group_in_order[1:] == group_in_order[:-1]) & (keys_in_order[1:] == keys_in_order[:-1])
    previous_time = np.full(len(time), -NEVER)
    previous_time[order[1:][repeats]] = time[order[:-1][repeats]]
    query_keys = history.timeline.query_keys[is_quiet]
    counted_before = cumulative(is_counted)
    for span in history.settings.windows.values():
        counts_from = sort_keys(group, np.maximum(time, previous_time + span), history.stride)
        counts_from.sort(kind="quicksort" if history.stride else "stable")
        yield counts_from.searchsorted(query_keys) - counted_before[history.timeline.start(span)[is_quiet]]
