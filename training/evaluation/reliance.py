"""What an arm relies on: the average precision that it loses when one input is replaced by other events'.

It is measured on a small excerpt of validation that is rich in frauds, since each input costs a scoring pass.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from txnflow.training.evaluation.metrics import headline
from txnflow.training.evaluation.results import Reliance
from txnflow.training.features.habits import HABITS
from txnflow.training.features.prepared import Examples, Sequences

Scorer = Callable[[Sequences, Examples, np.ndarray], np.ndarray]
"""From sequences, examples and the numbers of some to their scores."""

_BUDGET = 600_000
"""Events that the network may read, over all the passes."""
_MOST_ENTITIES = 400
_FEWEST_ENTITIES = 20
_ROWS_PER_ENTITY = 16
_ABOUT_LABELS = re.compile("fraud|label|cleared")


def measure_reliance(
    score: Scorer,
    sequences: Sequences,
    examples: Examples,
    validation: np.ndarray,
    fields: list[str],
    context: list[str],
    *,
    history: int,
    seed: int,
) -> Reliance:
    rng = np.random.default_rng(seed)
    groups = _context_groups(context)
    affordable = _BUDGET // (len(fields) + len(groups) + 1) // (history + _ROWS_PER_ENTITY)
    entities = int(np.clip(affordable, _FEWEST_ENTITIES, _MOST_ENTITIES))
    events, asked = _excerpt(rng, sequences, examples, validation, entities, history)
    donors = rng.choice(validation, len(events))
    every = np.arange(len(asked.time))

    def precision(events: Sequences, asked: Examples) -> float:
        return headline(asked.target, score(events, asked, every))["average_precision"] or 0.0

    def without_field(column: int) -> float:
        tokens, values = events.tokens.copy(), events.values.copy()
        tokens[:, column] = sequences.tokens[examples.rows(donors), column]
        if column < values.shape[1]:
            values[:, column] = sequences.values[examples.rows(donors), column]
        return precision(replace(events, tokens=tokens, values=values), asked)

    def without_context(columns: list[int]) -> float:
        changed = asked.context.copy()
        changed[:, columns] = examples.context[donors[asked.rows(every), None], columns]
        return precision(events, replace(asked, context=changed))

    whole = precision(events, asked)
    return Reliance(
        events=len(every),
        frauds=int(asked.target.sum()),
        average_precision=whole,
        fields={name: whole - without_field(column) for column, name in enumerate(fields)},
        context={name: whole - without_context(columns) for name, columns in groups.items()},
    )


def _context_groups(names: list[str]) -> dict[str, list[int]]:
    """Features that say much the same are replaced together, or each would hide behind the others."""
    groups = defaultdict(list)
    for column, name in enumerate(names):
        whose, _, what = name.rpartition(": ")
        kind = "known labels" if _ABOUT_LABELS.search(what) else "amounts" if "amount" in what else "activity"
        groups["entity: habits" if name.startswith(HABITS) else f"{whose}: {kind}"].append(column)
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
