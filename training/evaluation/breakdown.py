"""The test period taken apart (curves, days, slices, single events), and what each arm relies on.

Reliance is the average precision that an arm loses when one input is replaced by other events'. It is measured on
a small excerpt of validation that is rich in frauds, since each input costs a scoring pass.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from txnflow.training.cluster.executors import IN_TURN, Executor
from txnflow.training.config.data import DataConfig
from txnflow.training.config.stages import Costs
from txnflow.training.evaluation.events import Scored, read_rows, unseen_before
from txnflow.training.evaluation.metrics import headline
from txnflow.training.evaluation.policy import spent
from txnflow.training.evaluation.results import INCUMBENT, CalibrationBin, Case, Curve, Overlap, Reliance, Slice
from txnflow.training.features.context import HABITS
from txnflow.training.features.meanings import meaning
from txnflow.training.features.periods import DAY, Periods
from txnflow.training.features.prepared import Examples, Sequences
from txnflow.training.features.tokenizer import Tokenizer

SHORT_HISTORY = 10
_CALIBRATION_EDGES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 0.6, 0.9)
_CURVE_POINTS = 150
_MOST_SPANS = 45
_CASES = 10
Scorer = Callable[[Sequences, Examples, np.ndarray], np.ndarray]
"""From sequences, examples and the numbers of some to their scores."""

_BUDGET = 600_000
"""Events that the network may read, over all the passes."""
_MOST_ENTITIES = 400
_FEWEST_ENTITIES = 20
_ROWS_PER_ENTITY = 16
Group = tuple[str, np.ndarray]
"""A slice's name, and which events are in it."""


def curve(events: Scored, arm: str) -> Curve:
    """Enough points to draw it both against recall and against the logarithm of the alerts."""
    level = np.unique(-events.scores[arm], return_inverse=True)[1]
    fraud = events.label == 1
    if not fraud.any():
        return Curve(alerts=[], frauds=[], money=None)
    alerts, frauds = np.bincount(level).cumsum(), np.bincount(level, fraud).cumsum().astype(np.int64)
    by_recall = np.searchsorted(frauds, np.linspace(1, frauds[-1], _CURVE_POINTS).round())
    by_alerts = np.searchsorted(alerts, np.geomspace(1, alerts[-1], _CURVE_POINTS).round())
    points = np.union1d(by_recall, by_alerts)
    money = None
    if events.amount is not None and (caught := np.bincount(level, fraud * events.amount).cumsum())[-1] > 0:
        money = (caught[points] / caught[-1]).round(5).tolist()
    return Curve(alerts=alerts[points].tolist(), frauds=frauds[points].tolist(), money=money)


def calibration_bins(events: Scored, arm: str) -> list[CalibrationBin]:
    score = events.scores[arm]
    place = np.searchsorted(_CALIBRATION_EDGES, score)
    sums = (np.bincount(place, values) for values in (None, events.label, score))
    return [
        CalibrationBin(events=count, frauds=frauds, mean_score=total / count)
        for count, frauds, total in zip(*sums, strict=True)
        if count
    ]


def by_day(events: Scored, shipped: str, tasks: Executor = IN_TURN) -> dict[int, Slice]:
    if not len(events.rows):
        return {}
    day = events.time // DAY
    length = -(-int(day.max() - day.min() + 1) // _MOST_SPANS)
    start = day - (day - day.min()) % length
    name = "day" if length == 1 else f"{length} days"
    firsts = np.unique(start).tolist()
    found = measure_slices(events, shipped, ((name, start == first) for first in firsts), tasks)
    return {first * DAY: own for first, own in zip(firsts, found, strict=True)}


def measure_slices(events: Scored, shipped: str, groups: Iterable[Group], tasks: Executor) -> list[Slice]:
    return list(tasks.map(partial(_measure_group, events, shipped), groups))


def _measure_group(events: Scored, shipped: str, group: Group) -> Slice:
    return measure_slice(group[0], events.only(group[1]), shipped)


def usual_groups(
    prepared: Path, sequences: Sequences, periods: Periods, data: DataConfig, events: Scored, tasks: Executor
) -> Iterator[Group]:
    yield "All events", np.ones(len(events.rows), bool)
    if not len(events.rows):
        return
    first_row = np.searchsorted(sequences.entity, events.entity)
    yield "Entity not seen in training", sequences.time[first_row] >= periods.validation_start
    yield f"Fewer than {SHORT_HISTORY} earlier events", events.rows - first_row < SHORT_HISTORY
    for index, name in enumerate(data.counterparties):
        unseen = unseen_before(prepared, f"p{index}", events.rows, periods.validation_start, tasks)
        yield f"New {name}, not seen in training", unseen
    if events.amount is not None:
        # Round edges read better than exact quantiles.
        cuts = sorted({float(f"{cut:.2g}") for cut in np.quantile(events.amount, [0.25, 0.5, 0.75, 0.95])} - {0.0})
        for low, high in pairwise([0.0, *cuts, np.inf]) if cuts else ():
            span = f"from {_plain(low)}" if high == np.inf else f"{_plain(low)} to {_plain(high)}"
            yield f"Amount {span}", (events.amount >= low) & (events.amount < high)


def _plain(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:g}"


def measure_slice(name: str, events: Scored, shipped: str) -> Slice:
    alert, fraud = events.alerts[shipped], events.label == 1
    return Slice(
        name=name,
        events=len(alert),
        frauds=int(fraud.sum()),
        alerts=int(alert.sum()),
        caught=int((alert & fraud).sum()),
        average_precision={
            arm: headline(events.label, score)["average_precision"] for arm, score in events.scores.items()
        },
    )


def overlap(events: Scored, shipped: str) -> Overlap:
    ours, theirs = (events.alerts[arm][events.label == 1] for arm in (shipped, INCUMBENT))
    neither, only_incumbent, only_shipped, both = np.bincount(2 * ours + theirs, minlength=4).tolist()
    alerts = int(events.alerts[shipped].sum())
    return Overlap(alerts=alerts, both=both, only_shipped=only_shipped, only_incumbent=only_incumbent, neither=neither)


def cost_curve(events: Scored, shipped: str, costs: Costs) -> list[tuple[float, float]]:
    score = events.scores[shipped]
    return [
        (at, float(spent(costs, score >= at, events.label, events.amount).sum())) for at in np.geomspace(1e-3, 1, 61)
    ]


def cases(prepared: Path, data: DataConfig, events: Scored, shipped: str) -> tuple[list[Case], list[Case]]:
    """The highest-scored events, and the frauds without an alert that cost most, or else scored lowest."""
    score = events.scores[shipped]
    missed = np.flatnonzero((events.label == 1) & ~events.alerts[shipped])
    badness = score[missed] if events.amount is None else -events.amount[missed]
    worst = missed[np.argsort(badness, kind="stable")[:_CASES]]
    highest = np.argsort(-score, kind="stable")[:_CASES]

    chosen = np.union1d(highest, worst)
    parties = [f"p{index}" for index in range(len(data.counterparties))]
    columns = ["id", "entity", *parties, *(["n0"] if data.amount else [])]
    found = {
        place: Case(
            id=row["id"],
            entity=row["entity"],
            time=events.time[place],
            amount=row.get("n0"),
            counterparties=[row[name] for name in parties],
            label=events.label[place],
            rank=1 + int((score > score[place]).sum()),
            scores={arm: scores[place] for arm, scores in events.scores.items()},
        )
        for place, row in zip(chosen, read_rows(prepared, events.rows[chosen], columns).to_pylist(), strict=True)
    }
    return [found[place] for place in highest], [found[place] for place in worst]


def measure_reliance(
    score: Scorer,
    sequences: Sequences,
    examples: Examples,
    validation: np.ndarray,
    tokenizer: Tokenizer,
    context: list[str],
    *,
    history: int,
    seed: int,
) -> Reliance:
    rng = np.random.default_rng(seed)
    fields, groups = [field.name for field in tokenizer.fields], _context_groups(context, tokenizer)
    affordable = _BUDGET // (len(fields) + len(groups) + 1) // (history + _ROWS_PER_ENTITY)
    entities = int(np.clip(affordable, _FEWEST_ENTITIES, _MOST_ENTITIES))
    events, asked = _excerpt(rng, sequences, examples, validation, entities, history)
    donors = rng.choice(validation, len(events))
    every = np.arange(len(asked.time))
    theirs = examples.context[donors[asked.rows(every)]]

    def precision(events: Sequences, asked: Examples) -> float:
        return headline(asked.target, score(events, asked, every))["average_precision"] or 0.0

    def without_field(column: int) -> float:
        tokens, values = events.tokens.copy(), events.values.copy()
        tokens[:, column] = sequences.tokens[examples.rows(donors), column]
        if column < values.shape[1]:
            values[:, column] = sequences.values[examples.rows(donors), column]
        return precision(replace(events, tokens=tokens, values=values), asked)

    def without_context(columns: list[int]) -> float:
        changed = asked.context[every]
        changed[:, columns] = theirs[:, columns]
        return precision(events, replace(asked, context=changed))

    whole = precision(events, asked)
    return Reliance(
        events=len(every),
        frauds=int(asked.target.sum()),
        average_precision=whole,
        fields={name: whole - without_field(column) for column, name in enumerate(fields)},
        context={name: whole - without_context(columns) for name, columns in groups.items()},
    )


def _context_groups(names: list[str], tokenizer: Tokenizer) -> dict[str, list[int]]:
    """Features that say much the same are replaced together, or each would hide behind the others."""
    groups = defaultdict(list)
    for column, name in enumerate(names):
        groups["entity: habits" if name.startswith(HABITS) else meaning(name, tokenizer).group].append(column)
    return groups


def _excerpt(
    rng: np.random.Generator,
    sequences: Sequences,
    examples: Examples,
    chosen: np.ndarray,
    entities: int,
    history: int,
) -> tuple[Sequences, Examples]:
    """Short stretches of validation, half of them around a fraud, each with the events that lead up to it."""
    validation = examples.rows(chosen)
    frauds = validation[examples.target[chosen] == 1]
    centres = np.concatenate(
        [rng.choice(rows, min(len(rows), entities // 2), replace=False) for rows in (frauds, validation)]
    )
    # Each stretch counts as an entity of its own, so one huge entity can give many of them.
    stretches, scored, taken = [], [], -1
    for centre in np.unique(centres):
        if centre <= taken:
            continue
        near = np.arange(max(centre - _ROWS_PER_ENTITY // 2 - history, 0), centre + _ROWS_PER_ENTITY // 2)
        near = near[near < len(sequences)]
        near = near[sequences.entity[near] == sequences.entity[centre]]
        listed = validation[np.searchsorted(validation, near).clip(max=len(validation) - 1)] == near
        wanted = listed & (near > taken) & (near >= centre - _ROWS_PER_ENTITY // 2)
        taken = near[wanted][-1]
        stretches.append(near[near <= taken])
        scored.append(wanted[near <= taken])
    source, rows = np.concatenate(stretches), np.flatnonzero(np.concatenate(scored))
    entity = np.repeat(np.arange(len(stretches), dtype=np.int32), [len(stretch) for stretch in stretches])
    events = Sequences(entity, sequences.time[source], sequences.tokens[source], sequences.values[source])
    return events, examples.take(chosen[np.searchsorted(validation, source[rows])], rows)
