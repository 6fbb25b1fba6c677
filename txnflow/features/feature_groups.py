"""The feature groups of an event: what each groups by, what it computes, and how far back it looks."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from txnflow.config import Config
from txnflow.features.aggregate_plan import AggregatePlan
from txnflow.features.attributes import AttributeEncoder
from txnflow.features.event_aggregates import (
    AT,
    LATEST_REPORT,
    RECENT_EVENTS,
    AggregateSettings,
    GroupedEvents,
    GroupHistory,
    activity,
    first_release_pair,
    habit_features,
    known_labels,
)
from txnflow.features.periods import microseconds
from txnflow.features.prepared import SUMMARY, TOKENIZER, PreparedSummary
from txnflow.features.spec import ENTITY, Features, FeatureSpec, StoredFeatures, Tier, select
from txnflow.features.tokenizer import LONGEST_GAP, Tokenizer
from txnflow.features.windows import FORTNIGHT

BY_ENTITY = ("entity",)
PREVIOUS = "previous event: "
"""The group of the fields of the entity's event before, and what their names start with."""

Compute = Callable[[GroupHistory], Features]


class Part(NamedTuple):
    """One of the functions that make a feature group."""

    compute: Compute
    width: int

    @property
    def key(self) -> Hashable:
        """Equal for parts that give the same values. The keywords of a partial function only name its features."""
        return (self.compute.func, self.compute.args) if isinstance(self.compute, partial) else self.compute


@dataclass(frozen=True)
class FeatureGroup:
    """Features that are computed together: within each group of events, or else the attributes, or else the habits."""

    by: tuple[str, ...]
    """The columns that make a group: `entity`, and `p0`, `p1`, ... for the counterparties."""
    features: list[FeatureSpec]
    columns: slice | list[int] = field(default_factory=lambda: slice(None))
    """Where `features` are among all that it computes. A stored model may read only some of those."""
    margin: int = 0
    """How far before a feature's window an event can lie and still count in it."""
    late_reach: int = 0
    """How much further back a fraud can, by being reported late."""
    depth: int | None = None
    """For features by entity that look at no more than this many earlier events."""
    attributes: AttributeEncoder | None = None
    """For the feature group that only hands these on."""
    as_entity: bool = False
    """Whether a counterparty's past is not its group's, but that of the entity with its id."""
    spec: AggregateSettings | None = None
    parts: Sequence[Part] = ()
    """If it reads no tokens, the functions that it applies to a group's past."""
    others: Sequence[int] = ()
    """The columns of `keys` whose distinct values it counts."""

    @cached_property
    def reach(self) -> int:
        """No event further back than this changes a value, but for `late_reach`."""
        return max(feature.look_back or 0 for feature in self.features) + self.margin

    @property
    def key_columns(self) -> list[int]:
        """`by`, as columns of `keys`, which has the entity and then each counterparty."""
        return [0 if name == "entity" else 1 + int(name[1:]) for name in self.by]


def feature_groups(
    config: Config,
    tokenizer: Tokenizer,
    attributes: AttributeEncoder | None,
    plan: AggregatePlan | None,
    stored: StoredFeatures | None = None,
) -> list[FeatureGroup]:
    """With every feature that this release computes, or with exactly the `stored` ones, in their order."""
    data = config.data
    spec = AggregateSettings(config.features.context_windows, microseconds(data.label_delay), data.amount is not None)
    groups = list(_planned(spec, plan, data.counterparties) if plan else _first_release(spec, data.counterparties))
    # The earliest event of a habit has a gap, which is measured to one more.
    groups.append(FeatureGroup(BY_ENTITY, habit_features(tokenizer), margin=LONGEST_GAP, depth=RECENT_EVENTS + 1))
    if attributes and attributes.names:
        groups.append(FeatureGroup(BY_ENTITY, attributes.features(), depth=0, attributes=attributes))
    return list(_selected(groups, stored)) if stored else groups


def prepared_groups(config: Config, folder: Path) -> list[FeatureGroup]:
    """Those whose features a prepare stage's folder holds."""
    tokenizer = Tokenizer.read(folder / TOKENIZER)
    summary = PreparedSummary.read(folder / SUMMARY)
    return feature_groups(config, tokenizer, AttributeEncoder.of(folder), AggregatePlan.of(folder), summary)


def _selected(groups: list[FeatureGroup], stored: StoredFeatures) -> Iterator[FeatureGroup]:
    places = [(number, column) for number, group in enumerate(groups) for column in range(len(group.features))]
    selected = [places[index] for index in select(feature_specs(groups), stored)]
    for number, run in groupby(selected, key=lambda place: place[0]):
        group = groups[number]
        columns = [column for _, column in run]
        if columns == list(range(len(group.features))):
            yield group
        else:
            yield replace(group, features=[group.features[column] for column in columns], columns=columns)


class _Subject(NamedTuple):
    """Whose past a feature group aggregates."""

    by: tuple[str, ...]
    name: str
    """What its features' names start with."""
    at: str
    """What stands for `AT` in their descriptions."""


_ENTITY = _Subject(BY_ENTITY, "entity", f"of this {ENTITY}")


def _subjects(index: int, name: str) -> tuple[_Subject, _Subject]:
    """A counterparty, and the entity together with it."""
    counterparty = _Subject((f"p{index}",), name, f"at this {name}")
    return counterparty, _Subject((f"p{index}", "entity"), f"entity with {name}", f"of this {ENTITY} at this {name}")


def _planned(spec: AggregateSettings, plan: AggregatePlan, counterparties: list[str]) -> Iterator[FeatureGroup]:
    common: list[Compute] = [plan.summary, plan.detail]
    distinct = [
        partial(plan.distinct, index, noun=name, plural=f"{name}s") for index, name in enumerate(counterparties)
    ]
    distinct_entities = partial(plan.distinct, 0, noun="entities", plural="entities")
    yield _grouped(spec, _ENTITY, [*common, *distinct], others=range(1, 1 + len(counterparties)))
    for index, name in enumerate(counterparties):
        counterparty, pair = _subjects(index, name)
        yield _grouped(spec, counterparty, [*common, distinct_entities], others=[0])
        yield _grouped(spec, pair, [plan.summary, plan.pair])
        if index in plan.payees:
            payee = _Subject(counterparty.by, f"{name} as an entity", f"made by this {name}")
            yield replace(_grouped(spec, payee, common), as_entity=True)


def _first_release(spec: AggregateSettings, counterparties: list[str]) -> Iterator[FeatureGroup]:
    """For a model that has no context.json."""
    yield _grouped(spec, _ENTITY, [activity, known_labels])
    for index, name in enumerate(counterparties):
        counterparty, pair = _subjects(index, name)
        yield _grouped(spec, counterparty, [activity, known_labels])
        yield replace(_grouped(spec, pair, [first_release_pair]), margin=0, late_reach=0)


def _grouped(
    spec: AggregateSettings, subject: _Subject, functions: list[Compute], others: Sequence[int] = ()
) -> FeatureGroup:
    """The functions are run on no events, to learn which features they declare."""
    empty = np.zeros(0, np.int64)
    no_events = GroupedEvents(empty, empty, np.zeros(0), empty, empty, np.zeros((0, len(others)), np.uint64))
    features = []
    parts = []
    for compute in functions:
        declared = [feature for feature, _ in compute(GroupHistory(spec, no_events, no_events))]
        parts.append(Part(compute, len(declared)))
        features += [
            feature._replace(
                name=f"{subject.name}: {feature.name}",
                group=f"{subject.name}: {feature.group}",
                description=feature.description.replace(AT, subject.at),
                look_back=feature.look_back or spec.longest,
                subject=subject.name,
            )
            for feature in declared
        ]
    # Any label but a late report of fraud becomes known after exactly the label delay.
    margin = spec.label_delay
    return FeatureGroup(
        subject.by, features, margin=margin, late_reach=LATEST_REPORT, spec=spec, parts=parts, others=others
    )


def compute_parts(parts: Iterable[Part], past: GroupHistory) -> np.ndarray:
    """[asking events, all features of the parts]."""
    return np.array([values.astype(np.float32) for part in parts for _, values in part.compute(past)]).T


def distinct_parts(groups: list[FeatureGroup]) -> tuple[list[Part], list[np.ndarray]]:
    """The distinct parts of all feature groups, to be computed at once, and each group's columns among theirs."""
    parts = {part.key: part for group in groups for part in group.parts}
    columns_by_key = {}
    start = 0
    for key, part in parts.items():
        columns_by_key[key] = np.arange(start, start + part.width)
        start += part.width
    columns = [
        np.concatenate([columns_by_key[part.key] for part in group.parts])[group.columns]
        for group in groups
        if group.parts
    ]
    return list(parts.values()), columns


def feature_specs(groups: list[FeatureGroup]) -> list[FeatureSpec]:
    return [feature for group in groups for feature in group.features]


def feature_names(groups: list[FeatureGroup]) -> list[str]:
    return [feature.name for feature in feature_specs(groups)]


def event_features(tokenizer: Tokenizer, groups: list[FeatureGroup]) -> list[FeatureSpec]:
    """The columns of an event's feature table: its fields, those of its entity's event before, and its context."""
    previous = []
    fields = [encoder.feature for encoder in tokenizer.fields]
    for name in (feature.name for feature in fields):
        description = f"{name} of this {ENTITY}'s event before"
        previous.append(FeatureSpec(PREVIOUS + name, PREVIOUS, description, look_back=LONGEST_GAP, tier=Tier.HABIT))
    return [*fields, *previous, *feature_specs(groups)]


def history_needed(config: Config, groups: list[FeatureGroup]) -> int:
    """No event further back than this before another changes its score."""
    windows = FORTNIGHT + microseconds(config.model.lookback) + LONGEST_GAP
    return max(windows, *(group.reach + group.late_reach for group in groups))
