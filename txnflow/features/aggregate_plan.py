"""Point-in-time features of a group: a summary that holds still as time goes by, and detail where it is safe.

A busy group, such as a mail domain, has the same windows for many events at once, and they change by the minute. So
they identify a moment, and a model overfits to the moments that had frauds. A busy group gets its summary, and how an
amount compares with its usual ones, rounded.
"""

from pathlib import Path

import numpy as np

from txnflow.features.event_aggregates import (
    ACTIVITY,
    AT,
    LABELS,
    GroupedEvents,
    GroupHistory,
    Timeline,
    activity,
    against_the_mean,
    known_labels,
    pairs,
    recency,
)
from txnflow.features.periods import DAY, NEVER
from txnflow.features.spec import LOG_COUNT, Features, FeatureSpec, Tier, Trait, Unit
from txnflow.store.files import Document

AGGREGATE_PLAN = "context.json"
_GENUINE_TO_BEGIN_WITH = 5
"""So many are added to a group's labels, so that one fraud in one is not a rate of 100%."""
_ROUNDED_COUNT = Unit("about", lambda value: np.expm1(3 * value))
_SHRUNK_SHARE = Unit("share", lambda value: value * value / 4)
_SURGE = 3.0
"""In standard deviations. Less is chance, and would only name a moment."""


class AggregatePlan(Document):
    """What context takes from the training period."""

    began: int
    """The time of the table's first event. Until a window has passed since, it is not full."""
    filled: int
    """A longer window is not full for most of training, so a count over it would grow with the calendar."""
    busy: float
    """The events a day from which a group is busy."""
    payees: list[int] = []
    """The places in `data.counterparties` of those that are entities too."""

    @classmethod
    def of(cls, folder: Path) -> "AggregatePlan | None":
        """That of a prepare stage or a model; None for a model of the first release."""
        return cls.read(folder / AGGREGATE_PLAN) if (folder / AGGREGATE_PLAN).exists() else None

    def covered(self, past: GroupHistory) -> np.ndarray:
        """How much of the longest window has passed since the table began, in whole days."""
        return np.minimum((np.maximum(past.asking.time - self.began, 0) // DAY + 1) * DAY, past.spec.longest)

    def is_busy(self, past: GroupHistory) -> np.ndarray:
        """The last day is passed over if there are more: a burst is what the detail is for."""
        covered = self.covered(past)
        line = past.timeline
        earlier = np.where(covered > 2 * DAY, line.start(DAY), line.end) - line.start(past.spec.longest)
        return earlier * DAY > self.busy * covered

    def summary(self, past: GroupHistory) -> Features:
        spec = past.spec
        line = past.timeline
        labels = past.labels
        frauds = past.frauds
        rate = (line.end - line.start(spec.longest)) * (spec.longest / self.covered(past))
        feature = FeatureSpec("how common", ACTIVITY, f"recent events {AT}", _ROUNDED_COUNT, tier=Tier.SUMMARY)
        yield feature, np.rint(4 * np.log1p(rate)) / 12
        start = labels.start(spec.longest)
        share = labels.total(frauds, start) / (labels.end - start + _GENUINE_TO_BEGIN_WITH)
        description = f"the share of known frauds {AT}, shrunk toward zero"
        feature = FeatureSpec("share of known frauds", LABELS, description, _SHRUNK_SHARE, tier=Tier.SUMMARY)
        yield feature, 2 * np.sqrt(share)
        if len(spec.spans) > 1:
            name, words, span = spec.spans[-2]
            lately = labels.start(span)
            before = (frauds[lately] - frauds[start] + 0.1) / (lately - start + _GENUINE_TO_BEGIN_WITH)
            # On the scale of square roots, a count has the same deviation of a half whatever its mean.
            excess = 2 * (np.sqrt(labels.total(frauds, lately)) - np.sqrt(before * (labels.end - lately)))
            has_a_before = lately - start >= _GENUINE_TO_BEGIN_WITH
            description = f"how far known frauds {AT} in {words} are above their usual"
            feature = FeatureSpec(f"surge of known frauds in {name}", LABELS, description, tier=Tier.SUMMARY)
            yield feature, np.log1p(np.rint(np.maximum(excess - _SURGE, 0)) * has_a_before)

    def _longest_full(self, past: GroupHistory) -> int:
        """The longest window that is full for most of training, or else the shortest."""
        spans = [window.span for window in past.spec.spans]
        return max((span for span in spans if span <= self.filled), default=spans[0])

    def detail(self, past: GroupHistory) -> Features:
        busy = self.is_busy(past)
        some_are_busy = busy.any()
        longest_full = self._longest_full(past)
        # In activity, what is missing stays so, which tells scoring of a group that is new.
        for compute, blank in ((activity, 0), (known_labels, np.nan)):
            for feature, values in compute(past):
                if (
                    Trait.NEEDS_A_FULL_WINDOW in feature.traits
                    and (feature.look_back or past.spec.longest) > longest_full
                ):
                    continue
                if some_are_busy:
                    is_kept = Trait.ROUNDED_WHEN_BUSY in feature.traits
                    values = np.where(busy, np.rint(2 * values) / 2 if is_kept else values * blank, values)
                yield feature, values

    def distinct(self, column: int, past: GroupHistory, noun: str, plural: str) -> Features:
        """How many values of a column of `events.others` the group had. `noun` is its word in names."""
        spec = past.spec
        line = past.timeline
        busy = self.is_busy(past)
        counts = np.full((len(spec.spans), len(busy)), np.nan)
        if not busy.all():
            events = past.events[np.isin(past.events.group, past.asking.group[~busy])] if busy.any() else past.events
            spans = [window.span for window in spec.spans]
            counts[:, ~busy] = _distinct(events, column, past.asking[~busy], spans, past.stride)
        for (name, words, span), count in zip(spec.spans, counts, strict=True):
            if span <= self._longest_full(past):
                description = f"distinct {plural} {AT} in {words}"
                yield FeatureSpec(f"distinct {noun} in {name}", ACTIVITY, description, LOG_COUNT, span), np.log1p(count)
        name = f"distinct {noun} per event"
        feature = FeatureSpec(name, ACTIVITY, f"{name} {AT}", Unit("number", float), traits=(Trait.MISSING_WHEN_BUSY,))
        yield feature, counts[-1] / (line.end - line.start(spec.longest) + 1)

    def pair(self, past: GroupHistory) -> Features:
        """The detail of an entity and a counterparty together."""
        is_quiet = ~self.is_busy(past)
        feature, values = recency(past)
        yield feature, values * is_quiet
        if past.spec.has_amount:
            feature, values = against_the_mean(past)
            yield feature, values * is_quiet


def _distinct(
    events: GroupedEvents, column: int, asking: GroupedEvents, spans: list[int], stride: int
) -> list[np.ndarray]:
    """For each span, how many values of a column of `others` the group had in it. 0 is no value.

    An event counts while it is in the span and the one before it with its value is not.
    """
    present = events.others[:, column].nonzero()[0]
    group = events.group[present]
    time = events.time[present]
    values = events.others[present, column]
    order = np.lexsort((values, group))
    before = np.full(len(time), -NEVER)
    later = order[1:]
    earlier = order[:-1]
    repeats = (group[later] == group[earlier]) & (values[later] == values[earlier])
    before[later[repeats]] = time[earlier[repeats]]
    line = Timeline(group, time, asking, stride)
    counts = []
    for span in spans:
        begun = np.sort(pairs(group, np.maximum(time, before + span), stride), kind="quicksort" if stride else "stable")
        counts.append(begun.searchsorted(line.asking) - line.start(span))
    return counts
