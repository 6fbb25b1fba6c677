"""The feature groups of an event: what each groups by, what it computes, and how far back it looks."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from txnflow.config import Config
from txnflow.config.values import format_duration
from txnflow.features import event_aggregates
from txnflow.features.aggregate_plan import AggregatePlan
from txnflow.features.attributes import AttributeEncoder
from txnflow.features.event_aggregates import LATEST_REPORT, AggregateSettings, GroupedEvents, GroupHistory
from txnflow.features.periods import microseconds
from txnflow.features.prepared import SUMMARY, TOKENIZER, PreparedSummary, Sequences
from txnflow.features.spec import ENTITY, Features, FeatureSpec, StoredFeatures, Tier, in_words, select
from txnflow.features.tokenizer import LONGEST_GAP, Tokenizer
from txnflow.features.windows import FORTNIGHT

BY_ENTITY = ("entity",)
_TEXTS_AT_ONCE = 1 << 16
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
    """Features that are computed together: aggregates, comparisons with recent events, texts, or attributes."""

    by: tuple[str, ...]
    """The columns that make a group: `entity`, and `p0`, `p1`, ... for the counterparties."""
    features: list[FeatureSpec]
    margin: int = 0
    """How far before a feature's window an event can lie and still count in it."""
    late_reach: int = 0
    """How much further back a fraud can lie, because it was reported late."""
    columns: slice | list[int] = field(default_factory=lambda: slice(None))
    """Where `features` are among all that it computes. A stored model may read only some of those."""
    depth: int | None = None
    """For features by entity that look at no more than this many earlier events."""
    attributes: AttributeEncoder | None = None
    """For the feature group that only passes these through."""
    as_entity: bool = False
    """Whether a counterparty's past is not its group's, but that of the entity with its id."""
    settings: AggregateSettings | None = None
    parts: Sequence[Part] = ()
    """For aggregates, the functions that it applies to a group's history."""
    counted: Sequence[int] = ()
    """The columns of `keys` whose distinct values it counts."""
    from_sequences: Callable[[Sequences, np.ndarray], Iterator[np.ndarray]] | None = None
    """For a group that needs only the encoded events: from some sorted rows to their features, in chunks."""

    @cached_property
    def reach(self) -> int:
        """No event further back than this changes a value, but for `late_reach`."""
        return max(feature.look_back or 0 for feature in self.features) + self.margin

    @cached_property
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
    groups = list(_aggregate_groups(config, plan))
    recent = event_aggregates.recent_event_features(tokenizer)
    # The earliest of the recent events has a gap, which is measured to one more.
    depth = event_aggregates.RECENT_EVENTS + 1
    compare = event_aggregates.compare_with_recent_events
    groups.append(FeatureGroup(BY_ENTITY, recent, margin=LONGEST_GAP, depth=depth, from_sequences=compare))
    if factors := [feature for field in tokenizer.texts for feature in field.factor_features]:
        groups.append(FeatureGroup(BY_ENTITY, factors, depth=0, from_sequences=partial(_text_factors, tokenizer)))
    if attributes and attributes.names:
        groups.append(FeatureGroup(BY_ENTITY, attributes.features(), depth=0, attributes=attributes))
    return list(_selected(groups, stored)) if stored else groups


def _text_factors(tokenizer: Tokenizer, sequences: Sequences, rows: np.ndarray) -> Iterator[np.ndarray]:
    assert sequences.ngrams is not None
    for start in range(0, len(rows), _TEXTS_AT_ONCE):
        ngrams = sequences.ngrams.take(rows[start : start + _TEXTS_AT_ONCE], axis=0)
        yield np.concatenate([factors for _, factors in tokenizer.text_factors(ngrams)], axis=1)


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


def _aggregate_groups(config: Config, plan: AggregatePlan | None) -> Iterator[FeatureGroup]:
    """The features by entity, by counterparty, and by the two together. A model of format 1 has no plan."""
    data = config.data
    # Models find their features by name, and there minutes are `m`.
    windows = {
        format_duration(window).replace("min", "m"): microseconds(window) for window in config.features.context_windows
    }
    longest = max(windows.values())
    settings = AggregateSettings(windows, longest, microseconds(data.label_delay), data.amount is not None)
    group = partial(_aggregate_group, settings)
    common: list[Compute] = [event_aggregates.activity, event_aggregates.known_labels]
    of_entity = of_counterparty = common
    of_pair: list[Compute] = [event_aggregates.pair_of_format_1]
    if plan:
        common = [plan.summary, plan.detail]
        of_entity = common.copy()
        for index, name in enumerate(data.counterparties):
            of_entity.append(partial(plan.distinct, index, noun=name, plural=f"{name}s"))
        of_counterparty = [*common, partial(plan.distinct, 0, noun="entities", plural="entities")]
        of_pair = [plan.summary, plan.pair]
    yield group(BY_ENTITY, "entity", f"of this {ENTITY}", of_entity, range(1, 1 + len(data.counterparties)))
    for index, name in enumerate(data.counterparties):
        alias = f"p{index}"
        yield group((alias,), name, f"at this {name}", of_counterparty, [0])
        pair = group((alias, "entity"), f"entity with {name}", f"of this {ENTITY} at this {name}", of_pair)
        yield pair if plan else replace(pair, margin=0, late_reach=0)  # the pair of format 1 reads no labels
        if plan and index in plan.payees:
            yield replace(group((alias,), f"{name} as an entity", f"made by this {name}", common), as_entity=True)


def _aggregate_group(
    settings: AggregateSettings,
    by: tuple[str, ...],
    subject: str,
    at: str,
    functions: list[Compute],
    counted: Sequence[int] = (),
) -> FeatureGroup:
    """Its features' names start with `subject`. The functions are run on no events, to learn what they declare."""
    empty = np.zeros(0, np.int64)
    no_events = GroupedEvents(empty, empty, np.zeros(0), empty, empty, np.zeros((0, len(counted)), np.uint64))
    window_words = {span: in_words(window) for window, span in settings.windows.items()}
    features = []
    parts = []
    for compute in functions:
        declared = [feature for feature, _ in compute(GroupHistory(settings, no_events, no_events))]
        parts.append(Part(compute, len(declared)))
        for feature in declared:
            span = feature.look_back or settings.longest
            description = feature.description.replace("{window}", window_words.get(span, "")).replace("{at}", at)
            feature = feature._replace(name=f"{subject}: {feature.name}", group=f"{subject}: {feature.group}")
            features.append(feature._replace(description=description, look_back=span, subject=subject))
    # Any label but a late report of fraud becomes known after exactly the label delay.
    margin = settings.label_delay
    return FeatureGroup(by, features, margin, LATEST_REPORT, settings=settings, parts=parts, counted=counted)


def compute_parts(parts: Sequence[Part], history: GroupHistory) -> np.ndarray:
    """[query events, all features of the parts]."""
    features = np.empty((sum(part.width for part in parts), len(history.queries.time)), np.float32)
    for place, values in enumerate(values for part in parts for _, values in part.compute(history)):
        features[place] = values
    return features.T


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
    """The columns of an event's feature table: its fields, those of its entity's event before, and the groups'."""
    previous = []
    for name in (encoder.name for encoder in tokenizer.fields):
        description = f"{name} of this {ENTITY}'s event before"
        previous.append(FeatureSpec(PREVIOUS + name, PREVIOUS, description, look_back=LONGEST_GAP, tier=Tier.RECENT))
    return [*(encoder.feature for encoder in tokenizer.fields), *previous, *feature_specs(groups)]


def history_needed(config: Config, groups: list[FeatureGroup]) -> int:
    """No event further back than this before another changes its score."""
    sequence_reach = FORTNIGHT + microseconds(config.model.lookback) + LONGEST_GAP
    return max(sequence_reach, *(group.reach + group.late_reach for group in groups))
