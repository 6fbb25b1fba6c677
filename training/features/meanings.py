"""Feature metadata: what features.json says of each feature, and a feature's value as a sentence."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from txnflow.training.config.values import format_duration
from txnflow.training.features.context import HABITS
from txnflow.training.features.spec import FeatureSpec, Unit
from txnflow.training.features.tokenizer import Tokenizer
from txnflow.training.store.files import Document

FEATURE_METADATA = "features.json"
TYPICAL_OF = 10_000
"""The most examples that typical values are taken from."""
_ONE_WITH_A_PLURAL = re.compile(r"^1 (known fraud|event|earlier event|recent event|day|visit|active day|time)s\b")


class Feature(BaseModel):
    """Older models have only the first three."""

    name: str
    meaning: str
    typical: float | None
    """Its median in training, among genuine events for fraud; None where it is mostly missing."""
    group: str | None = None
    look_back: str | None = None
    """Such as "7d". None is all of the history that the model sees."""
    version: int = 1


class FeatureMetadata(Document):
    """features.json: the columns of the feature table, in order."""

    features: list[Feature]

    @classmethod
    def of(cls, specs: Sequence[FeatureSpec], sample: np.ndarray) -> Self:
        with warnings.catch_warnings(action="ignore"):  # of columns that are all missing
            medians = np.nanquantile(sample, 0.5, axis=0, method="lower").tolist()
        mostly_present = np.isnan(sample).mean(axis=0) < 0.5
        features = [
            Feature(
                name=spec.name,
                meaning=spec.describe(),
                typical=median if is_present else None,
                group=spec.group,
                look_back=None if spec.look_back is None else format_duration(timedelta(microseconds=spec.look_back)),
                version=spec.version,
            )
            for spec, median, is_present in zip(specs, medians, mostly_present, strict=True)
        ]
        return cls(features=features)

    @property
    def typical(self) -> np.ndarray:
        return np.array([feature.typical for feature in self.features], np.float32)


def sentence(feature: FeatureSpec, value: float, typical: float, entity: str, amount_unit: float) -> str:
    """Such as "3 known frauds at this terminal in 7 days (usually 0)"."""
    description = feature.describe(entity)
    unit = feature.unit
    if np.isnan(value):
        return f"{description}: none"
    if unit is None:
        return description
    shown = _in_units(unit, value, amount_unit)
    if unit.style == "times":
        is_comparison = " beside " in description
        return description.replace(" beside ", f" is {shown} ", 1) if is_comparison else f"{description}: {shown}"
    text = f"{shown} {description}" if unit.style in ("count", "about") else f"{description}: {shown}"
    text = _ONE_WITH_A_PLURAL.sub(r"1 \1", text)
    return text if np.isnan(typical) else f"{text} (usually {_in_units(unit, typical, amount_unit)})"


def _in_units(unit: Unit, value: float, amount_unit: float) -> str:
    number = float(unit.decode(value))
    match unit.style:
        case "about" if number > 1.5:
            return f"about {number:z,.0f}"
        case "count" | "about":
            return f"{number:z,.0f}"
        case "share":
            return f"{number:.1%}" if 0 < number < 0.1 else f"{number:.0%}"
        case "times":
            return f"about {plainly(number)} times"
        case "amount":
            return plainly(number * amount_unit)
    return plainly(number)


def plainly(number: float) -> str:
    return f"{number:z,.0f}" if abs(number) >= 100 else f"{number:z.3g}"


PREVIOUS = "previous event: "
Style = Literal["count", "about", "share", "times", "number", "amount", "field"]
Read = Callable[[float], float]
_LOG, _SINH, _RATIO, _SAME = np.expm1, np.sinh, np.exp, float
_ROOT: Read = lambda value: value**2  # noqa: E731
_LABELS, _AMOUNTS, _ACTIVITY = "known labels", "amounts", "activity"

# What follows "whose: " in a name, then its kind, its meaning, and how to read its value, if that can be said simply.
_OF_AN_EVENT: list[tuple[str, str, str, Style | None, Read | None]] = [
    ("events in the last hour", _ACTIVITY, "events {at} in the last hour", "count", lambda v: np.expm1(2 * v)),
    (r"events in (\w+)", _ACTIVITY, "events {at} in {0}", "count", lambda v: np.expm1(3 * v)),
    ("how common", _ACTIVITY, "recent events {at}", "about", lambda v: np.expm1(3 * v)),
    ("earlier events", _ACTIVITY, "earlier events {at}", "count", _LOG),
    ("recency of the last event", _ACTIVITY, "how recent the last event {at} is", None, None),
    ("distinct (.+) per event", _ACTIVITY, "distinct {0} per event {at}", "number", _SAME),
    (r"distinct entities in (\w+)", _ACTIVITY, "distinct entities {at} in {0}", "count", _LOG),
    (r"distinct (.+) in (\w+)", _ACTIVITY, "distinct {0}s {at} in {1}", "count", _LOG),
    (r"mean amount in (\w+)", _AMOUNTS, "the mean amount {at} in {0}", "amount", lambda v: np.sinh(v + 2) / 4),
    (r"amount over the mean of (\w+)", _AMOUNTS, "the amount beside the mean {at} in {0}", "times", _RATIO),
    ("amount over their mean", _ACTIVITY, "the amount beside the mean {at}", "times", _RATIO),
    ("amount in deviations from the mean", _AMOUNTS, "deviations of the amount from the mean {at}", None, None),
    ("amount over that of cleared events", _AMOUNTS, "the amount beside the genuine ones {at}", "times", _RATIO),
    (
        "amount in deviations from cleared events",
        _AMOUNTS,
        "deviations of the amount from genuine ones {at}",
        None,
        None,
    ),
    (
        "recent amounts over those of cleared events",
        _AMOUNTS,
        "the recent amount beside the genuine ones {at}",
        "times",
        _RATIO,
    ),
    (r"known frauds in (\w+)", _LABELS, "known frauds {at} in {0}", "count", _LOG),
    (r"fraud rate in (\w+)", _LABELS, "the rate of known frauds {at} in {0}", "share", _ROOT),
    (
        "share of known frauds",
        _LABELS,
        "the share of known frauds {at}, shrunk toward zero",
        "share",
        lambda v: v * v / 4,
    ),
    (r"surge of known frauds in (\w+)", _LABELS, "how far known frauds {at} in {0} are above their usual", None, None),
    ("length of the run of frauds", _LABELS, "known frauds in a row {at}", "count", _LOG),
    ("known labels", _LABELS, "known labels {at}", None, None),
    ("last known label is a fraud", _LABELS, "whether the last known label {at} is a fraud", None, None),
    ("labels since the last known fraud", _LABELS, "labels since the last known fraud {at}", None, None),
    (
        "(fraud rate of the last .+|(?:age|recency) of the .+ (?:frauds?|event)|.+ of known frauds.*)",
        _LABELS,
        "the {0} {at}",
        None,
        None,
    ),
]
_OF_A_CUTOFF: list[tuple[str, str, Style | None, Read | None]] = [
    ("timing: (days since the last event over .+)", "the {0}", "times", _RATIO),
    ("timing: (days since .+)", "{0}", "count", _LOG),
    ("timing: (mean age of the events|.+ gap between active days)", "the {0}, in days", "number", _LOG),
    ("timing: (share of the days .+)", "the {0}", "share", _RATIO),
    ("timing: share (.+)", "the share of events {0}", "share", _SAME),
    ("volume: ((?:events|visits|active days) in .+)", "{0}", "count", _SINH),
    (
        "volume: amount a day since the first event",
        "the amount a day since the first event",
        "amount",
        lambda v: np.sinh(v) / 30,
    ),
    ("volume: (.+)", "the {0}", "amount", _SINH),
    ("trend: (.+)", "{0}", "times", _RATIO),
    ("own past: (days since .+)", "{0}", "count", _LOG),
    (r"own past: (\d+ horizons back)", "the target's own aggregate {0}", "number", _SINH),
    ("own past: (.+)", "the target's own aggregate, as the {0}", "number", _SINH),
    (r"(.+): (mean|least|largest|last)( in \w+|)", "the {1} {0}{2}", "field", _SAME),
    (r"(.+): distinct (?:values|counterparties)( in \w+|)", "distinct {0}{1}", "count", _LOG),
    (r"(.+?): (share(?: in \w+| of the amount|)) of (.+)", "the {1} with {0} {2}", "share", _ROOT),
    ("(.+?): days since (.+)", "days since {0} was {1}", "count", _LOG),
    ("(.+?): (.+) then (.+)", "times that {0} {2} came right after {1}", "count", _LOG),
]
_OF_AN_ATTRIBUTE: list[tuple[str, str, Style | None, Read | None]] = [
    ("(.+): value", "{0}", "field", _SAME),
    ("(.+?): is (.+)", "whether {0} is {1}", None, None),
    ("(.+): rarity", "how rare the value of {0} is", None, None),
    ("(.+?): (.+)", "{1} of {0}", None, None),
]


@dataclass(frozen=True)
class Meaning:
    text: str
    group: str
    """Features that say much the same share one."""
    style: Style | None = None
    read: Read | None = None


def column_names(tokenizer: Tokenizer, context: Sequence[str]) -> list[str]:
    """Of fraud's feature table."""
    fields = [field.name for field in tokenizer.fields]
    return [*fields, *(PREVIOUS + name for name in fields), *context]


def meaning(name: str, tokenizer: Tokenizer | None, entity: str = "entity") -> Meaning:
    """With a tokenizer it is a feature of an event, and else of a cutoff."""
    if tokenizer and (found := _of_an_event(name, tokenizer, entity)):
        return found
    for pattern, text, style, read in [*([] if tokenizer else _OF_A_CUTOFF), *_OF_AN_ATTRIBUTE]:
        if match := re.fullmatch(pattern, name, re.DOTALL):
            return Meaning(_in_days(text.format(*match.groups())), name.partition(": ")[0], style, read)
    return Meaning(name, name)


def _of_an_event(name: str, tokenizer: Tokenizer, entity: str) -> Meaning | None:
    for field in tokenizer.fields:
        said = {
            "gap": f"the time since this {entity}'s last event",
            "category": f"{field.name}, by its rank in frequency",
        }
        if name == field.name:
            return Meaning(said.get(field.kind, f"the event's {field.name}"), field.name)
        if name == PREVIOUS + field.name:
            return Meaning(f"{field.name} of this {entity}'s event before", PREVIOUS)
    if name.startswith(HABITS):
        if found := re.fullmatch(r"(.+) in the last (\d+) events", name.removeprefix(HABITS), re.DOTALL):
            is_number = any(field.name == found[1] for field in tokenizer.numbers)
            alike = "a smaller" if is_number else "the same"
            text = f"the share of this {entity}'s last {found[2]} events with {alike} {found[1]}"
            return Meaning(text, tokenizer.calendar[0].name if found[1] == "time of day" else found[1])
        return Meaning(f"{name.removeprefix(HABITS)}, among this {entity}'s last events", tokenizer.fields[0].name)
    for pattern, kind, text, style, read in _OF_AN_EVENT:
        if match := re.fullmatch(f"(.+?): (?:{pattern})", name, re.DOTALL):
            whose, *parts = match.groups()
            return Meaning(_in_days(text.format(*parts, at=_at(whose, entity))), f"{whose}: {kind}", style, read)
    return None


def _at(whose: str, entity: str) -> str:
    if whose == "entity":
        return f"of this {entity}"
    if whose.startswith("entity with "):
        return f"of this {entity} at this {whose.removeprefix('entity with ')}"
    return (
        f"made by this {whose.removesuffix(' as an entity')}" if whose.endswith(" as an entity") else f"at this {whose}"
    )


def _in_days(text: str) -> str:
    return re.sub(r"(?<=in |he )(\d+)d\b", lambda found: f"{found[1]} day{'s' * (found[1] != '1')}", text)
