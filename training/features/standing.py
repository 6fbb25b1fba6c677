"""The context of `features.version: 2`: a summary that holds still as time goes by, and detail where it is safe.

A busy group, such as a mail domain, has the same windows for many events at once, and they change by the minute. So
they name a moment, and a model learns by heart which moments had frauds. A busy group gets its summary, and
how an amount compares with its usual ones, rounded.
"""

from pathlib import Path

import numpy as np

from txnflow.training.features.context import (
    Features,
    GroupedEvents,
    Past,
    Timeline,
    activity,
    against_the_mean,
    pairs,
    recency,
    verdicts,
)
from txnflow.training.features.periods import DAY, NEVER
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

    def covered(self, past: Past) -> np.ndarray:
        """How much of the longest window has passed since the table began, in whole days."""
        return np.minimum((np.maximum(past.asking.time - self.began, 0) // DAY + 1) * DAY, past.spec.longest)

    def is_busy(self, past: Past) -> np.ndarray:
        """The last day is passed over if there are more: a burst is what the detail is for."""
        covered, line = self.covered(past), past.timeline
        earlier = np.where(covered > 2 * DAY, line.start(DAY), line.end) - line.start(past.spec.longest)
        return earlier * DAY > self.busy * covered

    def summary(self, past: Past) -> Features:
        spec, line, labels, frauds = past.spec, past.timeline, past.labels, past.frauds
        rate = (line.end - line.start(spec.longest)) * (spec.longest / self.covered(past))
        yield "how common", np.rint(4 * np.log1p(rate)) / 12
        start = labels.start(spec.longest)
        share = labels.total(frauds, start) / (labels.end - start + _GENUINE_TO_BEGIN_WITH)
        yield "share of known frauds", 2 * np.sqrt(share)
        for name, span in spec.spans[:-1][-1:]:
            lately = labels.start(span)
            before = (frauds[lately] - frauds[start] + 0.1) / (lately - start + _GENUINE_TO_BEGIN_WITH)
            # On the scale of square roots, a count has the same deviation of a half whatever its mean.
            excess = 2 * (np.sqrt(labels.total(frauds, lately)) - np.sqrt(before * (labels.end - lately)))
            has_a_before = lately - start >= _GENUINE_TO_BEGIN_WITH
            yield f"surge of known frauds in {name}", np.log1p(np.rint(np.maximum(excess - _SURGE, 0)) * has_a_before)

    def detail(self, past: Past, others: list[str]) -> Features:
        """`others` names the columns of `events.others`."""
        spec, line, busy = past.spec, past.timeline, self.is_busy(past)
        filling = max(1, sum(span <= self.filled for _, span in spec.spans))  # the windows that fill, or the shortest
        growing, longest = {f"events in {name}" for name, _ in spec.spans[filling:]}, spec.spans[-1][0]
        steady = {f"mean amount in {longest}", f"amount over the mean of {longest}", *_STEADY}
        some_are_busy = busy.any()
        # In activity, what is missing stays so, which tells scoring of a group that is new.
        for describe, hidden in ((activity, 0), (verdicts, np.nan)):
            for name, values in describe(past):
                if some_are_busy:
                    values = np.where(busy, np.rint(2 * values) / 2 if name in steady else values * hidden, values)
                if name not in growing and (name != "known labels" or not growing):
                    yield name, values
        for column, other in enumerate(others):
            found = np.full((len(spec.spans), len(busy)), np.nan)
            if not busy.all():
                events = (
                    past.events[np.isin(past.events.group, past.asking.group[~busy])] if some_are_busy else past.events
                )
                spans = [span for _, span in spec.spans]
                found[:, ~busy] = _distinct(events, column, past.asking[~busy], spans, past.stride)
            for (name, _), count in zip(spec.spans[:filling], found, strict=False):
                yield f"distinct {other} in {name}", np.log1p(count)
            yield f"distinct {other} per event", found[-1] / (line.end - line.start(spec.longest) + 1)

    def pair(self, past: Past) -> Features:
        """The detail of an entity and a counterparty together."""
        is_quiet = ~self.is_busy(past)
        yield "recency of the last event", recency(past) * is_quiet
        if past.spec.has_amount:
            yield "amount over their mean", against_the_mean(past) * is_quiet


def _distinct(
    events: GroupedEvents, column: int, asking: GroupedEvents, spans: list[int], stride: int
) -> list[np.ndarray]:
    """For each span, how many values of a column of `others` the group had in it. 0 is no value.

    An event counts while it is in the span and the one before it with its value is not.
    """
    present = events.others[:, column].nonzero()[0]
    group, time, values = events.group[present], events.time[present], events.others[present, column]
    order, before = np.lexsort((values, group)), np.full(len(time), -NEVER)
    later, earlier = order[1:], order[:-1]
    repeats = (group[later] == group[earlier]) & (values[later] == values[earlier])
    before[later[repeats]] = time[earlier[repeats]]
    line, found = Timeline(group, time, asking, stride), []
    for span in spans:
        begun = np.sort(pairs(group, np.maximum(time, before + span), stride), kind="quicksort" if stride else "stable")
        found.append(begun.searchsorted(line.asking) - line.start(span))
    return found
