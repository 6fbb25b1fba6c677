"""What is known about a feature beside its values, and choosing the features that a model was trained on.

A feature is declared where it is computed: its function yields a `FeatureSpec` with the values. A model stores the
names and formula versions of its features and gets exactly those, so a new feature harms no stored model.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, IntEnum, auto
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from txnflow.errors import MismatchError

ENTITY = "{entity}"
"""In a description, it stands for the user's word for an entity, such as "card"."""


class Tier(IntEnum):
    """Feature selection tries the tiers in this order, from the least to the most prone to overfitting."""

    COLUMN = 0
    SUMMARY = 1
    DETAIL = 2
    RECENT = 3


class Trait(Enum):
    """What other code must know about a feature, so that none has to read its name."""

    GROWS_WITH_THE_TABLE = auto()
    """It keeps growing until the table is as old as the longest window, so that is no drift."""
    FOLLOWS_THE_CLOCK = auto()
    """It varies with the time of day, so a part of a day is not like a whole one."""
    NEEDS_A_FULL_WINDOW = auto()
    """It is left out if its window is not full for most of the training period."""
    ROUNDED_WHEN_BUSY = auto()
    """A busy group keeps it, rounded, while the rest of its detail is blank."""
    MISSING_WHEN_BUSY = auto()
    """It is missing exactly where its group is busy or absent."""
    FRAUD_COUNT = auto()
    ONE_HOT = auto()
    CANDIDATE_CLASS = auto()
    """It says which class the next columns of a short list are about."""


class Unit(NamedTuple):
    """How to show a feature's value in the table's own units."""

    style: Literal["count", "about", "share", "times", "number", "amount"]
    """`about` is a rounded count, and an `amount` is decoded to a multiple of the tokenizer's `amount_unit`."""
    decode: Callable[[Any], Any]
    """It undoes the feature's scaling."""


LOG_COUNT = Unit("count", np.expm1)
LOG_RATIO = Unit("times", np.exp)
ROOT_SHARE = Unit("share", np.square)


class FeatureSpec(NamedTuple):
    """A named tuple, which is quick to hash: the server declares features for every request, through caches."""

    name: str
    group: str
    """Features that say much the same share a group. Reasons and permutation importance are given by group."""
    description: str
    unit: Unit | None = None
    """None if the value has no simple meaning to show."""
    look_back: int | None = None
    """Its window in microseconds. None is the default: an event's longest window, or all that a cutoff sees."""
    version: int = 1
    """Raise it when the formula changes. Models that were trained on another version are then refused."""
    tier: Tier = Tier.DETAIL
    traits: tuple[Trait, ...] = ()
    subject: str = ""
    """Whose past an event's feature aggregates: "entity", a counterparty, or the two together."""
    reads_frauds: bool = False
    """Whether it depends on fraud labels, which a target does without."""

    @lru_cache(1024)  # noqa: B019
    def having(self, *traits: Trait, tier: Tier | None = None) -> "FeatureSpec":
        return self._replace(traits=traits, tier=self.tier if tier is None else tier)

    def describe(self, entity: str = "entity") -> str:
        return self.description.replace(ENTITY, entity)


Features = Iterator[tuple[FeatureSpec, np.ndarray]]


def in_words(duration: str) -> str:
    """A window's name for a description: "7 days" for "7d"."""
    if not duration.endswith("d"):
        return duration
    return "1 day" if duration == "1d" else f"{duration.removesuffix('d')} days"


class StoredFeatures(Protocol):
    """The list of features in model.json, question.json and a prepare stage's summary.json."""

    context: list[str]
    formula_versions: dict[str, int]


def formula_versions(features: Sequence[FeatureSpec]) -> dict[str, int]:
    """Version 1 is left out, so a model that stores only names has that version of each."""
    return {feature.name: feature.version for feature in features if feature.version != 1}


def select(available: Sequence[FeatureSpec], stored: StoredFeatures) -> list[int]:
    """The place of each stored feature among those that this release computes."""
    places_by_name = defaultdict(list)  # the user's columns can give two features one name
    for place, feature in enumerate(available):
        places_by_name[feature.name].append(place)
    cure = "Use the txnflow release that trained the model (its manifest.json names it), or train it again."
    selected = []
    for name in stored.context:
        if not places_by_name[name]:
            raise MismatchError(f'The model reads the feature "{name}", which this txnflow does not compute. {cure}')
        place = places_by_name[name].pop(0)
        version = stored.formula_versions.get(name, 1)
        if available[place].version != version:
            raise MismatchError(
                f'The model reads version {version} of the feature "{name}", and this txnflow computes version '
                f"{available[place].version}, which has another formula. {cure}"
            )
        selected.append(place)
    return selected
