"""The context of `features.version: 2`: a summary that holds still as time goes by, and detail where it is safe.

A busy group, such as a mail domain, has the same windows for many events at once, and they change by the minute. So
they name a moment, and a model learns by heart which moments had frauds. A busy group gets its summary, and
how an amount compares with its usual ones, rounded.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from txnflow.training.features.context import (
    ContextSpec,
    Features,
    GroupedEvents,
    Timeline,
    acquaintance,
    activity,
    against_the_mean,
    known_labels,
    running,
    verdicts,
)
from txnflow.training.features.periods import DAY
from txnflow.training.store.files import Document

CONTEXT = "context.json"
_GENUINE_TO_BEGIN_WITH = 5
"""So many are added to a group's labels, so that one fraud in one is not a rate of 100%."""
_STEADY = (
    "amount in deviations from the mean",
    "amount over that of cleared events",
    "amount in deviations from cleared events",
)
_SURGE = 3.0
"""In standard deviations. Less is chance, and would only name a moment."""


class ContextPlan(Document):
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
    def of(cls, folder: Path) -> "ContextPlan | None":
        """That of a prepare stage or a model; None with `features.version: 1`."""
        return cls.read(folder / CONTEXT) if (folder / CONTEXT).exists() else None

    def covered(self, spec: ContextSpec, asking: GroupedEvents) -> np.ndarray:
        """How much of the longest window has passed since the table began, in whole days."""
        return np.minimum(((asking.time - self.began).clip(0) // DAY + 1) * DAY, spec.longest)

    def is_busy(self, spec: ContextSpec, past: Timeline, asking: GroupedEvents) -> np.ndarray:
        """The last day is passed over if there are more: a burst is what the detail is for."""
        covered = self.covered(spec, asking)
        earlier = np.where(covered > 2 * DAY, past.start(DAY), past.end) - past.start(spec.longest)
        return earlier * DAY > self.busy * covered

    def summary(self, spec: ContextSpec, events: GroupedEvents, asking: GroupedEvents) -> Features:
        past = Timeline(events.group, events.time, asking)
        rate = (past.end - past.start(spec.longest)) * (spec.longest / self.covered(spec, asking))
        yield "how common", np.round(4 * np.log1p(rate)) / 12
        labels, is_fraud, _ = known_labels(spec, events, asking)
        frauds, start = running(is_fraud), labels.start(spec.longest)
        share = labels.total(frauds, start) / (labels.end - start + _GENUINE_TO_BEGIN_WITH)
        yield "share of known frauds", 2 * np.sqrt(share)
        for name, span in spec.spans()[:-1][-1:]:
            lately = labels.start(span)
            before = (frauds[lately] - frauds[start] + 0.1) / (lately - start + _GENUINE_TO_BEGIN_WITH)
            # On the scale of square roots, a count has the same deviation of a half whatever its mean.
            excess = 2 * (np.sqrt(labels.total(frauds, lately)) - np.sqrt(before * (labels.end - lately)))
            has_a_before = lately - start >= _GENUINE_TO_BEGIN_WITH
            yield f"surge of known frauds in {name}", np.log1p((excess - _SURGE).clip(0).round() * has_a_before)

    def detail(self, spec: ContextSpec, events: GroupedEvents, asking: GroupedEvents, others: list[str]) -> Features:
        """`others` names the columns of `events.others`."""
        past = Timeline(events.group, events.time, asking)
        busy, counted = self.is_busy(spec, past, asking), self._counted(spec)
        growing = {f"events in {name}" for name, _ in spec.spans()} - {f"events in {n}" for n, _ in counted.spans()}
        longest = spec.spans()[-1][0]
        steady = {f"mean amount in {longest}", f"amount over the mean of {longest}", *_STEADY}
        # In activity, what is missing stays so, which tells scoring of a group that is new.
        for describe, hidden in ((activity, 0), (verdicts, np.nan)):
            for name, values in describe(spec, events, asking):
                if name not in growing and (name != "known labels" or not growing):
                    yield name, np.where(busy, np.round(2 * values) / 2 if name in steady else values * hidden, values)
        for column, other in enumerate(others):
            found = _distinct(events, events.others[:, column], asking, [span for _, span in spec.spans()])
            for (name, _), count in zip(counted.spans(), found, strict=False):
                yield f"distinct {other} in {name}", np.where(busy, np.nan, np.log1p(count))
            each = found[-1] / (past.end - past.start(spec.longest) + 1)
            yield f"distinct {other} per event", np.where(busy, np.nan, each)

    def pair(self, spec: ContextSpec, events: GroupedEvents, asking: GroupedEvents) -> Features:
        """The detail of an entity and a counterparty together."""
        past = Timeline(events.group, events.time, asking)
        busy = self.is_busy(spec, past, asking)
        yield "recency of the last event", dict(acquaintance(spec, events, asking))["recency of the last event"] * ~busy
        if spec.has_amount:
            yield "amount over their mean", against_the_mean(spec, past, events, asking) * ~busy

    def _counted(self, spec: ContextSpec) -> ContextSpec:
        """With the windows that fill, and at least the shortest."""
        return replace(spec, windows=spec.windows[: max(1, sum(span <= self.filled for _, span in spec.spans()))])


def _distinct(events: GroupedEvents, values: np.ndarray, asking: GroupedEvents, spans: list[int]) -> list[np.ndarray]:
    """For each span, how many values the group had in it. 0 is no value.

    An event counts while it is in the span and the one before it with its value is not.
    """
    present = np.flatnonzero(values)
    group, time, values = events.group[present], events.time[present], values[present]
    order, before = np.lexsort((values, group)), np.full(len(time), -np.inf)
    repeats = (np.diff(group[order]) == 0) & (np.diff(values[order]) == 0)
    before[order[1:][repeats]] = time[order[:-1][repeats]]
    keys, now, found = group + 1j * time, asking.group + 1j * asking.time, []
    for span in spans:
        begun = np.sort(group + 1j * np.maximum(time, before + span), kind="stable")
        found.append(np.searchsorted(begun, now) - np.searchsorted(keys, now - 1j * span))
    return found
