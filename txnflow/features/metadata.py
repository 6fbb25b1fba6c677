"""Feature metadata: what features.json says of each feature, and a feature's value as a sentence."""

import re
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import Self

import numpy as np
from pydantic import BaseModel

from txnflow.config.values import format_duration
from txnflow.features.short_list import CLASS
from txnflow.features.spec import FeatureSpec, Unit
from txnflow.store.files import Document

FEATURE_METADATA = "features.json"
TYPICAL_SAMPLE_SIZE = 10_000
"""The most examples that typical values are taken from."""
_ONE_WITH_A_PLURAL = re.compile(r"^1 (known fraud|event|earlier event|recent event|day|visit|active day|time)s\b")


class Feature(BaseModel):
    """Older models have only the first three fields."""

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
                meaning=spec.describe().replace(CLASS, "the candidate class"),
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


def describe_value(feature: FeatureSpec, value: float, typical: float, entity: str, amount_unit: float) -> str:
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
            return f"about {format_number(number)} times"
        case "amount":
            return format_number(number * amount_unit)
    return format_number(number)


def format_number(number: float) -> str:
    return f"{number:z,.0f}" if abs(number) >= 100 else f"{number:z.3g}"
