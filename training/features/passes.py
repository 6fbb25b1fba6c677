"""The passes that make an event's context: what each groups by, computes, and how far back it looks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from itertools import accumulate
from operator import itemgetter

import numpy as np

from txnflow.training.config import Config
from txnflow.training.features.attributes import Attributes
from txnflow.training.features.context import (
    HABIT_EVENTS,
    HABIT_SPAN,
    LATEST_REPORT,
    ContextSpec,
    Features,
    GroupedEvents,
    Past,
    acquaintance,
    habit_names,
    standing,
)
from txnflow.training.features.periods import HOUR, microseconds
from txnflow.training.features.standing import ContextPlan
from txnflow.training.features.tokenizer import LONGEST_GAP, Tokenizer
from txnflow.training.features.windows import FORTNIGHT

BY_ENTITY = ("entity",)


class Tier(IntEnum):
    """How much a feature may be expected to tell, beside how easily it is learnt by heart."""

    COLUMN = 0
    SUMMARY = 1
    DETAIL = 2
    HABIT = 3


Describe = Callable[[Past], Features]


@dataclass(frozen=True)
class Pass:
    """Some columns of context: computed within each group of events, or else the attributes, or else the habits."""

    by: tuple[str, ...]
    """The columns that make a group: `entity`, and `p0`, `p1`, ... for the counterparties."""
    names: list[str]
    tiers: list[Tier]
    reach: int
    """No event further back than this changes a value."""
    late_reach: int = 0
    """How much further back a fraud can, by being reported late."""
    depth: int | None = None
    """For a pass by entity that looks at no more than this many earlier events."""
    attributes: Attributes | None = None
    """For the pass that only hands these on."""
    as_entity: bool = False
    """Whether a counterparty's past is not its group's, but that of the entity with its id."""
    spec: ContextSpec | None = None
    parts: Sequence[Describe] = ()
    """In a pass that reads no tokens, what it makes of a group's past: a part for each of its tiers."""
    others: Sequence[int] = ()
    """The columns of `keys` whose distinct values it counts."""

    @property
    def key_columns(self) -> list[int]:
        """`by`, as columns of `keys`, which has the entity and then each counterparty."""
        return [0 if name == "entity" else 1 + int(name[1:]) for name in self.by]


def passes(config: Config, tokenizer: Tokenizer, attributes: Attributes | None, plan: ContextPlan | None) -> list[Pass]:
    """In the order of the context's columns, which released models depend on."""
    data = config.data
    spec = ContextSpec(config.features.context_windows, microseconds(data.label_delay), data.amount is not None)
    found = list(_planned(spec, plan, data.counterparties) if plan else _first_version(spec, data.counterparties))

    names = habit_names([field.name for field in tokenizer.fields])
    # The earliest of those events has a gap, which is measured to one more.
    found.append(Pass(BY_ENTITY, names, [Tier.HABIT] * len(names), HABIT_SPAN + LONGEST_GAP, depth=HABIT_EVENTS + 1))
    if attributes and (names := attributes.names):
        found.append(Pass(BY_ENTITY, names, [Tier.COLUMN] * len(names), 0, depth=0, attributes=attributes))
    return found


def _first_version(spec: ContextSpec, counterparties: list[str]) -> Iterator[Pass]:
    yield _grouped(spec, BY_ENTITY, "entity", {Tier.DETAIL: standing})
    for index, name in enumerate(counterparties):
        yield _grouped(spec, (f"p{index}",), name, {Tier.DETAIL: standing})
        pair = _grouped(spec, (f"p{index}", "entity"), f"entity with {name}", {Tier.DETAIL: acquaintance})
        yield replace(pair, reach=spec.longest, late_reach=0)


def _planned(spec: ContextSpec, plan: ContextPlan, counterparties: list[str]) -> Iterator[Pass]:
    def whole(others: list[str]) -> dict[Tier, Describe]:
        return {Tier.SUMMARY: plan.summary, Tier.DETAIL: partial(plan.detail, others=others)}

    yield _grouped(spec, BY_ENTITY, "entity", whole(counterparties), range(1, 1 + len(counterparties)))
    for index, name in enumerate(counterparties):
        yield _grouped(spec, (f"p{index}",), name, whole(["entities"]), [0])
        together: dict[Tier, Describe] = {Tier.SUMMARY: plan.summary, Tier.DETAIL: plan.pair}
        yield _grouped(spec, (f"p{index}", "entity"), f"entity with {name}", together)
        if index in plan.payees:
            yield replace(_grouped(spec, (f"p{index}",), f"{name} as an entity", whole([])), as_entity=True)


def _grouped(
    spec: ContextSpec, by: tuple[str, ...], whose: str, parts: dict[Tier, Describe], others: Sequence[int] = ()
) -> Pass:
    none = np.zeros(0, np.int64)
    nothing = GroupedEvents(none, none, np.zeros(0), none, none, np.zeros((0, len(others)), np.uint64))
    named = [
        (f"{whose}: {name}", tier) for tier, part in parts.items() for name, _ in part(Past(spec, nothing, nothing))
    ]
    # Any verdict but a late report of fraud comes after exactly the label delay.
    reach = max(spec.longest, HOUR) + spec.label_delay
    names, tiers = [name for name, _ in named], [tier for _, tier in named]
    return Pass(by, names, tiers, reach, LATEST_REPORT, spec=spec, parts=list(parts.values()), others=others)


def described(parts: Iterable[Describe], past: Past) -> np.ndarray:
    return np.array([values.astype(np.float32) for part in parts for _, values in part(past)]).T


def joined_parts(context: list[Pass]) -> tuple[list[Describe], list[np.ndarray]]:
    """Parts that describe the groups of all passes at once, and each pass's columns among theirs.

    A part that counts the distinct values of fewer columns gives the first features of one that counts more.
    """
    widest: dict[object, tuple[int, Describe]] = {}
    needs = []
    for each in context:
        widths = Counter(each.tiers).values()
        needs.append([(getattr(part, "func", part), width) for part, width in zip(each.parts, widths, strict=False)])
        for part, (kind, width) in zip(each.parts, needs[-1], strict=True):
            widest[kind] = max(widest.get(kind, (0, part)), (width, part), key=itemgetter(0))
    starts = dict(zip(widest, accumulate((width for width, _ in widest.values()), initial=0), strict=False))
    columns = [np.array([starts[kind] + at for kind, width in own for at in range(width)], np.int64) for own in needs]
    return [part for _, part in widest.values()], columns


def context_names(context: list[Pass]) -> list[str]:
    return [name for each in context for name in each.names]


def history_needed(config: Config, context: list[Pass]) -> int:
    """No event further back than this before another changes its score."""
    windows = FORTNIGHT + microseconds(config.model.lookback) + LONGEST_GAP
    return max(windows, *(each.reach + each.late_reach for each in context))
