"""The test period of a task on events, taken apart: by day, by kind of event, and single events."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from txnflow.config.data import DataConfig
from txnflow.config.stages import Costs
from txnflow.evaluation.dataset import Group, ScoredExamples
from txnflow.evaluation.events import read_rows, unseen_before
from txnflow.evaluation.policy import costs_by_event
from txnflow.evaluation.results import Case
from txnflow.features.periods import DAY, Periods
from txnflow.features.prepared import Sequences
from txnflow.store.executors import Executor

SHORT_HISTORY = 10
_MOST_SPANS = 45
_CASES = 10


def spans_of_days(events: ScoredExamples) -> dict[int, Group]:
    """By the time at which each starts. A span is a day, unless the period is long."""
    if not len(events):
        return {}
    day = events.time // DAY
    length = -(-int(day.max() - day.min() + 1) // _MOST_SPANS)
    first_day = day - (day - day.min()) % length
    name = "day" if length == 1 else f"{length} days"
    return {first * DAY: (name, first_day == first) for first in np.unique(first_day).tolist()}


def standard_groups(
    prepared: Path, sequences: Sequences, periods: Periods, data: DataConfig, events: ScoredExamples, tasks: Executor
) -> Iterator[Group]:
    yield "All events", np.ones(len(events), bool)
    if not len(events):
        return
    first_row = np.searchsorted(sequences.entity, events.entity)
    yield "Entity not seen in training", sequences.time[first_row] >= periods.validation_start
    yield f"Fewer than {SHORT_HISTORY} earlier events", events.numbers - first_row < SHORT_HISTORY
    for index, name in enumerate(data.counterparties):
        unseen = unseen_before(prepared, f"p{index}", events.numbers, periods.validation_start, tasks)
        yield f"New {name}, not seen in training", unseen
    if events.amount is not None:
        # Round edges read better than exact quantiles.
        cuts = sorted({float(f"{cut:.2g}") for cut in np.quantile(events.amount, [0.25, 0.5, 0.75, 0.95])} - {0.0})
        for low, high in pairwise([0.0, *cuts, np.inf]) if cuts else ():
            span = f"from {_plain(low)}" if high == np.inf else f"{_plain(low)} to {_plain(high)}"
            yield f"Amount {span}", (events.amount >= low) & (events.amount < high)


def _plain(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:g}"


def cost_curve(events: ScoredExamples, selected: str, costs: Costs) -> list[tuple[float, float]]:
    score = events.scores[selected]
    return [
        (at, float(costs_by_event(costs, score >= at, events.label, events.amount).sum()))
        for at in np.geomspace(1e-3, 1, 61)
    ]


def cases(prepared: Path, data: DataConfig, events: ScoredExamples, selected: str) -> tuple[list[Case], list[Case]]:
    """The highest-scored events, and the frauds without an alert that cost most, or else scored lowest."""
    score = events.scores[selected]
    missed = np.flatnonzero((events.label == 1) & ~events.alerts[selected])
    badness = score[missed] if events.amount is None else -events.amount[missed]
    worst = missed[np.argsort(badness, kind="stable")[:_CASES]]
    highest = np.argsort(-score, kind="stable")[:_CASES]

    chosen = np.union1d(highest, worst)
    parties = [f"p{index}" for index in range(len(data.counterparties))]
    columns = ["id", "entity", *parties, *(["n0"] if data.amount else [])]
    by_place = {
        place: Case(
            id=row["id"],
            entity=row["entity"],
            time=events.time[place],
            amount=row.get("n0"),
            counterparties=[row[name] for name in parties],
            label=events.label[place],
            rank=1 + int((score > score[place]).sum()),
            scores={model: scores[place] for model, scores in events.scores.items()},
        )
        for place, row in zip(chosen, read_rows(prepared, events.numbers[chosen], columns).to_pylist(), strict=True)
    }
    return [by_place[place] for place in highest], [by_place[place] for place in worst]
