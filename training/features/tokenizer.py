"""The tokenizer: how each field of an event becomes a token and, for numbers, a scaled value."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from txnflow.training.config.added import Added, stable_dump
from txnflow.training.features.periods import DAY, HOUR, SECOND
from txnflow.training.store.files import Document, digest
from txnflow.training.store.manifest import Fingerprint

MISSING = 0
LONGEST_GAP = 30 * DAY
"""A longer gap looks like none at all, so that a token depends on a bounded past."""


def text_hash(text: str) -> int:
    """As `hash_sql`."""
    return int.from_bytes(hashlib.md5(text.encode(), usedforsecurity=False).digest()[:4])


class NumberField(BaseModel):
    kind: Literal["number", "gap"] = "number"
    name: str
    edges: list[float]
    centre: float = 0.0
    spread: float = 1.0

    @property
    def size(self) -> int:
        return len(self.edges) + 2

    def tokens(self, numbers: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(numbers), MISSING, 1 + np.searchsorted(self.edges, numbers, side="right"))

    def values(self, numbers: np.ndarray) -> np.ndarray:
        """Linear near the centre and logarithmic in the tails; 0 where missing."""
        if self.kind == "gap":
            return np.where(np.isnan(numbers), 0, np.log1p(numbers) / 4 - 2)
        with np.errstate(over="ignore"):
            return np.where(np.isnan(numbers), 0, np.arcsinh((numbers - self.centre) / self.spread).clip(-20, 20))

    def unscaled(self, values: np.ndarray | float) -> np.ndarray:
        """The table's numbers, from their `values`. Not for the gap."""
        return np.sinh(np.asarray(values, np.float64)) * self.spread + self.centre

    def describe(self, token: int) -> str:
        if token == MISSING:
            return "missing"
        bounds = [-np.inf, *self.edges, np.inf]
        return f"[{bounds[token - 1]:g}, {bounds[token]:g})"


class CategoryField(BaseModel):
    kind: Literal["category"] = "category"
    name: str
    values: list[str]
    """Most frequent first. Tokens: missing, these, then the hash buckets."""
    buckets: int

    @property
    def size(self) -> int:
        return 1 + len(self.values) + self.buckets

    def tokens(self, texts: Sequence[str | None]) -> list[int]:
        """For a few. `own_fields` gives the same of a table."""
        found = {
            text: self._known[text]
            if text in self._known
            else 1 + len(self.values) + text_hash(str(text)) % self.buckets
            for text in dict.fromkeys(texts)
        }
        return list(map(found.__getitem__, texts))

    @cached_property
    def _known(self) -> dict[str | None, int]:
        return {text: token for token, text in enumerate([None, *self.values])}

    def describe(self, token: int) -> str:
        if token == MISSING:
            return "missing"
        return self.values[token - 1] if token <= len(self.values) else "a rare value"


class CalendarField(BaseModel):
    kind: Literal["hour", "weekday"]
    name: str
    timezone: Annotated[str | None, Added(was=None)] = None

    @property
    def size(self) -> int:
        return 25 if self.kind == "hour" else 8

    def tokens(self, times: np.ndarray) -> np.ndarray:
        if self.timezone:
            times = pc.local_timestamp(pa.array(times, pa.timestamp("us", self.timezone))).cast(pa.int64()).to_numpy()
        return 1 + (times // HOUR % 24 if self.kind == "hour" else (times // DAY + 3) % 7)

    def describe(self, token: int) -> str:
        if token == MISSING:
            return "missing"
        return f"{token - 1:02}:00" if self.kind == "hour" else "MonTueWedThuFriSatSun"[3 * token - 3 : 3 * token]


Field = NumberField | CategoryField | CalendarField


class Tokenizer(Document):
    numbers: list[NumberField]
    """`data.numbers`, then the gap in seconds since the entity's last event."""
    categories: list[CategoryField]
    calendar: list[CalendarField]
    amount_unit: float | None
    """A typical size of the amount, in which context measures it. None without an amount."""

    @property
    def fields(self) -> list[Field]:
        """In the order of the columns of `Sequences.tokens`."""
        return [*self.numbers, *self.categories, *self.calendar]

    @property
    def columns(self) -> list[NumberField | CategoryField]:
        """The fields that are columns of the user's table."""
        return [*self.numbers[:-1], *self.categories]

    def fingerprint(self) -> Fingerprint:
        fields = {f'field "{field.name}"': digest(stable_dump(field))[:12] for field in self.fields}
        order = [field.name for field in self.fields]
        return Fingerprint.of({**fields, "the order of fields": order, "the amount's unit": self.amount_unit})


def time_fields(taken: list[str], timezone: str | None) -> tuple[NumberField, list[CalendarField]]:
    """The gap and calendar fields, under names that none of the user's columns has."""

    def free(name: str) -> str:
        return free(f"{name}_") if name in taken else name

    # Doubling bins from a second up; simultaneous events have the first bin to themselves.
    edges = [1 / SECOND, *(2.0**power for power in range(22))]
    calendar = [
        CalendarField(kind="hour", name=free("hour"), timezone=timezone),
        CalendarField(kind="weekday", name=free("weekday"), timezone=timezone),
    ]
    return NumberField(kind="gap", name=free("gap"), edges=edges), calendar
