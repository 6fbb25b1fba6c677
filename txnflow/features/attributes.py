"""Attributes: columns that skip the backbone, and reach the heads and LightGBM as features."""

from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from txnflow.features.spec import FeatureSpec, Tier, Trait, Unit
from txnflow.features.tokenizer import CategoryField, NumberField
from txnflow.store.files import Document

ATTRIBUTES = "attributes.json"
_ONE_HOT_VALUES = 12
"""So many of a category's values get a feature of their own."""


class AttributeEncoder(Document):
    numbers: list[NumberField] = []
    categories: list[CategoryField] = []

    @classmethod
    def of(cls, folder: Path) -> Self:
        """That of a prepare stage or a model. One without attributes has no such file."""
        return cls.read(folder / ATTRIBUTES) if (folder / ATTRIBUTES).exists() else cls()

    def features(self, prefix: str = "") -> list[FeatureSpec]:
        """The columns of `encode`. `prefix` comes before each attribute's name."""
        features = []
        for number in self.numbers:
            name = prefix + number.name
            features.append(FeatureSpec(f"{name}: value", name, name, Unit("number", number.unscaled)))
        for category in self.categories:
            name = prefix + category.name
            features.append(FeatureSpec(f"{name}: rarity", name, f"how rare the value of {name} is"))
            features += [
                FeatureSpec(f"{name}: is {value}", name, f"whether {name} is {value}", traits=(Trait.ONE_HOT,))
                for value in category.values[:_ONE_HOT_VALUES]
            ]
        return [feature._replace(look_back=0, tier=Tier.COLUMN) for feature in features]

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features()]

    def encode(self, rows: pa.RecordBatch | pa.Table, prefix: str = "a") -> np.ndarray:
        """[rows, names] from the columns an0, ... and ac0, ...; NaN where a value is missing."""
        columns = []
        for index, number in enumerate(self.numbers):
            values = rows[f"{prefix}n{index}"].to_numpy(zero_copy_only=False)
            columns.append(np.where(np.isnan(values), np.nan, number.values(values)))
        for index, category in enumerate(self.categories):
            text = rows[f"{prefix}c{index}"]
            known = category.values
            rank = pc.index_in(text, pa.array(known, text.type)).fill_null(len(known)).to_numpy()
            rarity = np.where(text.is_null().to_numpy(zero_copy_only=False), np.nan, np.log1p(rank))
            columns += [rarity, *(rank == place for place in range(min(len(known), _ONE_HOT_VALUES)))]
        return np.array(columns, np.float32).reshape(len(columns), len(rows)).T
