"""Attributes: columns that skip the backbone, and reach the heads and LightGBM as context."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from txnflow.training.features.tokenizer import CategoryField, NumberField
from txnflow.training.store.files import Document

ATTRIBUTES = "attributes.json"
_FLAGGED = 12
"""So many of a category's values get a feature of their own."""


class Attributes(Document):
    numbers: list[NumberField] = []
    categories: list[CategoryField] = []

    @classmethod
    def of(cls, folder: Path) -> "Attributes":
        """Those of a prepare stage or a model, which has no such file if it has none."""
        return cls.read(folder / ATTRIBUTES) if (folder / ATTRIBUTES).exists() else cls()

    @property
    def names(self) -> list[str]:
        names = [f"{field.name}: value" for field in self.numbers]
        for field in self.categories:
            names += [f"{field.name}: rarity", *(f"{field.name}: is {value}" for value in field.values[:_FLAGGED])]
        return names

    def encode(self, rows: pa.RecordBatch | pa.Table, prefix: str = "a") -> np.ndarray:
        """[rows, names] from the columns an0, ... and ac0, ...; NaN where a value is missing."""
        found = []
        for index, number in enumerate(self.numbers):
            values = rows[f"{prefix}n{index}"].to_numpy(zero_copy_only=False)
            found.append(np.where(np.isnan(values), np.nan, number.values(values)))
        for index, category in enumerate(self.categories):
            text, known = rows[f"{prefix}c{index}"], category.values
            rank = pc.index_in(text, pa.array(known, text.type)).fill_null(len(known)).to_numpy()
            rarity = np.where(text.is_null().to_numpy(zero_copy_only=False), np.nan, np.log1p(rank))
            found += [rarity, *(rank == place for place in range(min(len(known), _FLAGGED)))]
        return np.array(found, np.float32).reshape(len(found), len(rows)).T
