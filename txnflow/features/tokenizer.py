"""The tokenizer and its field encoders: how each field of an event is fitted, and becomes a token and a value."""

import hashlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from txnflow.config.added_fields import Added, stable_dump
from txnflow.config.data import FeaturesConfig
from txnflow.features.periods import DAY, HOUR, SECOND
from txnflow.features.spec import ENTITY, FeatureSpec, Tier
from txnflow.store.files import Document, digest
from txnflow.store.manifest import Fingerprint

MISSING = 0
"""The token of a missing value, in every field."""
LONGEST_GAP = 30 * DAY
"""A longer gap looks like none at all, so that a token depends on a bounded past."""
_TAIL_BINS = 5

EventColumns: TypeAlias = pa.RecordBatch | Mapping[str, Any]
"""Events by column alias: a batch from a file, or the server's lists."""


def text_hash(text: str) -> int:
    """As `hash_sql`."""
    return int.from_bytes(hashlib.md5(text.encode(), usedforsecurity=False).digest()[:4])


class ColumnStatistics(Protocol):
    """What a field may ask about its column's training values. A training node has no DuckDB to import here."""

    def quantiles(self, shares: list[float]) -> list[float]: ...

    def next_value(self, value: float) -> float: ...

    def most_frequent(self, count: int, min_count: int) -> list[str]: ...


class EncodedColumn(NamedTuple):
    tokens: np.ndarray
    values: np.ndarray | None = None


class FieldEncoder(BaseModel):
    """The embedding has a vector for each of a field's `size` tokens, and a linear input if it has a value."""

    kind: str
    """It tells the classes apart in tokenizer.json."""
    name: str

    has_value: ClassVar[bool] = False
    is_ordered: ClassVar[bool] = True
    """Whether neighbouring tokens are alike. If not, LightGBM may split on sets of them."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def encode(self, events: EventColumns, alias: str) -> EncodedColumn: ...

    @abstractmethod
    def describe(self, token: int) -> str: ...

    @abstractmethod
    def describe_range(self, first: int, last: int) -> str:
        """Some neighbouring tokens, none of which is MISSING."""

    @property
    def first_rare_token(self) -> int:
        """The tokens from this one on are shared by rare and unseen values."""
        return self.size

    def counts_for_drift(self, counts: np.ndarray) -> np.ndarray:
        """The events with each token, with 0 where two periods would differ even without drift."""
        return counts

    @property
    def feature(self) -> FeatureSpec:
        """The field as a column of an event's feature table."""
        return FeatureSpec(self.name, self.name, f"the event's {self.name}", look_back=0, tier=Tier.COLUMN)


class NumberField(FieldEncoder):
    """A number: its token is its bin."""

    kind: Literal["number"] = "number"
    edges: list[float]
    centre: float = 0.0
    spread: float = 1.0
    factors: Annotated[list[str], Added(was=[])] = []
    """For the amount: the columns that it is multiplied by."""

    has_value: ClassVar[bool] = True

    @classmethod
    def fit(cls, name: str, column: ColumnStatistics, bins: int) -> Self:
        # Fraud lives in the top tail, so the last bin is halved a few more times.
        shares = [i / bins for i in range(1, bins)] + [1 - 0.5**i / bins for i in range(1, _TAIL_BINS + 1)]
        quantiles = column.quantiles([0.0, 0.25, 0.5, 0.75, 1.0, *shares])
        if not quantiles:
            return cls(name=name, edges=[])
        least, lower, median, upper, most, *edges = quantiles
        spread = upper / 2 - lower / 2 or most / 2 - least / 2 or 1.0
        # A value that many events share, such as a fee of zero, must not share its bin with its neighbours.
        common_edges = {edge for edge in edges if edges.count(edge) > _TAIL_BINS + 1 or edge == least}
        next_values = {column.next_value(edge) for edge in common_edges}
        return cls(name=name, edges=sorted({*edges, *next_values} - {least}), centre=median, spread=spread)

    @property
    def size(self) -> int:
        return len(self.edges) + 2

    def encode(self, events: EventColumns, alias: str) -> EncodedColumn:
        numbers = np.asarray(events[alias], np.float64)
        return EncodedColumn(self.tokens(numbers), self.values(numbers))

    def tokens(self, numbers: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(numbers), MISSING, 1 + np.searchsorted(self.edges, numbers, side="right"))

    def values(self, numbers: np.ndarray) -> np.ndarray:
        """Linear near the centre and logarithmic in the tails; 0 where missing."""
        with np.errstate(over="ignore"):
            return np.where(np.isnan(numbers), 0, np.arcsinh((numbers - self.centre) / self.spread).clip(-20, 20))

    def unscaled(self, values: np.ndarray | float) -> np.ndarray:
        """The table's numbers, from their `values`. The gap has `seconds` instead."""
        return np.sinh(np.asarray(values, np.float64)) * self.spread + self.centre

    def describe(self, token: int) -> str:
        return "missing" if token == MISSING else NumberField.describe_range(self, token, token)

    def describe_range(self, first: int, last: int) -> str:
        bounds = [-np.inf, *self.edges, np.inf]
        return f"[{bounds[first - 1]:g}, {bounds[last]:g})"


class GapField(NumberField):
    """The seconds since the entity's last event."""

    kind: Literal["gap"] = "gap"  # type: ignore[assignment]

    @classmethod
    def named(cls, name: str) -> Self:
        # Doubling bins from a second up; simultaneous events have the first bin to themselves.
        return cls(name=name, edges=[1 / SECOND, *(2.0**power for power in range(22))])

    def values(self, numbers: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(numbers), 0, np.log1p(numbers) / 4 - 2)

    def seconds(self, value: float) -> float:
        """The inverse of `values`."""
        return np.expm1(4 * (value + 2))

    def describe_range(self, first: int, last: int) -> str:
        return f"{super().describe_range(first, last)} s"

    def counts_for_drift(self, counts: np.ndarray) -> np.ndarray:
        """Every entity lacks a gap where the training table begins."""
        return np.where(np.arange(len(counts)) == MISSING, 0, counts)

    @property
    def feature(self) -> FeatureSpec:
        description = f"the time since this {ENTITY}'s last event"
        return FeatureSpec(self.name, self.name, description, look_back=LONGEST_GAP, tier=Tier.SUMMARY)


class CategoryField(FieldEncoder):
    kind: Literal["category"] = "category"
    values: list[str]
    """Most frequent first. Tokens: missing, these, then the hash buckets."""
    buckets: int

    is_ordered: ClassVar[bool] = False

    @classmethod
    def fit(cls, name: str, column: ColumnStatistics, settings: FeaturesConfig) -> Self:
        values = column.most_frequent(settings.max_categories, settings.min_count)
        return cls(name=name, values=values, buckets=settings.hash_buckets)

    @property
    def size(self) -> int:
        return 1 + len(self.values) + self.buckets

    def encode(self, events: EventColumns, alias: str) -> EncodedColumn:
        """A file's batch brings the `text_hash` of its column c0 as hash0, since SQL computes it much faster."""
        if not isinstance(events, pa.RecordBatch):
            return EncodedColumn(self.tokens(events[alias]))
        text = events[alias]
        rank = pc.index_in(text, pa.array(self.values, text.type)).fill_null(-1).to_numpy()
        bucket = events[f"hash{alias.removeprefix('c')}"].fill_null(0).to_numpy() % self.buckets
        tokens = 1 + np.where(rank >= 0, rank, len(self.values) + bucket)
        return EncodedColumn(np.where(text.is_null().to_numpy(zero_copy_only=False), MISSING, tokens))

    def tokens(self, texts: Sequence[str | None]) -> np.ndarray:
        known = self._token_of
        unknown = (text for text in set(texts) if text not in known)
        rare = {text: self.first_rare_token + text_hash(str(text)) % self.buckets for text in unknown}
        return np.array([rare[text] if text in rare else known[text] for text in texts], np.int32)

    @cached_property
    def _token_of(self) -> dict[str | None, int]:
        return {text: token for token, text in enumerate([None, *self.values])}

    def describe(self, token: int) -> str:
        if token == MISSING:
            return "missing"
        return self.values[token - 1] if token <= len(self.values) else "a rare value"

    def describe_range(self, first: int, last: int) -> str:
        if first >= self.first_rare_token:
            return "rare or new values"
        return self.describe(first) if first == last else f"{self.describe(first)} and {last - first:,} more"

    @property
    def first_rare_token(self) -> int:
        return 1 + len(self.values)

    @property
    def feature(self) -> FeatureSpec:
        return super().feature._replace(description=f"{self.name}, by its rank in frequency")


class CalendarField(FieldEncoder):
    kind: Literal["hour", "weekday"]
    timezone: Annotated[str | None, Added(was=None)] = None

    @property
    def size(self) -> int:
        return 25 if self.kind == "hour" else 8

    def encode(self, events: EventColumns, alias: str) -> EncodedColumn:
        return EncodedColumn(self.tokens(np.asarray(events[alias], np.int64)))

    def tokens(self, times: np.ndarray) -> np.ndarray:
        if self.timezone:
            times = pc.local_timestamp(pa.array(times, pa.timestamp("us", self.timezone))).cast(pa.int64()).to_numpy()
        return 1 + (times // HOUR % 24 if self.kind == "hour" else (times // DAY + 3) % 7)

    def describe(self, token: int) -> str:
        if token == MISSING:
            return "missing"
        return f"{token - 1:02}:00" if self.kind == "hour" else "MonTueWedThuFriSatSun"[3 * token - 3 : 3 * token]

    def describe_range(self, first: int, last: int) -> str:
        if first == last:
            return self.describe(first)
        return f"{self.describe(first)} to {self.describe(last).replace(':00', ':59')}"

    def counts_for_drift(self, counts: np.ndarray) -> np.ndarray:
        """A few days of events would always differ in the weekday."""
        return counts if self.kind == "hour" else np.zeros_like(counts)

    @property
    def feature(self) -> FeatureSpec:
        return super().feature._replace(tier=Tier.COLUMN if self.kind == "hour" else Tier.SUMMARY)


class Tokenizer(Document):
    numbers: list[NumberField | GapField]
    """The fields that have a value: `number_columns`, then `gap`."""
    categories: list[CategoryField]
    calendar: list[CalendarField]
    amount_unit: float | None
    """A typical size of the amount, which is its unit in point-in-time features. None without an amount."""

    @classmethod
    def of(
        cls,
        numbers: list[NumberField],
        categories: list[CategoryField],
        amount_unit: float | None,
        timezone: str | None = None,
    ) -> Self:
        """The table's fields with the time fields, which get names that none of its columns has."""
        taken = {field.name for field in (*numbers, *categories)}

        def unused(name: str) -> str:
            return unused(f"{name}_") if name in taken else name

        calendar = [
            CalendarField(kind="hour", name=unused("hour"), timezone=timezone),
            CalendarField(kind="weekday", name=unused("weekday"), timezone=timezone),
        ]
        gap = GapField.named(unused("gap"))
        return cls(numbers=[*numbers, gap], categories=categories, calendar=calendar, amount_unit=amount_unit)

    @property
    def fields(self) -> list[FieldEncoder]:
        """In the order of the columns of `Sequences.tokens`. Those with a value come first, as in `values`."""
        return [*self.numbers, *self.categories, *self.calendar]

    @property
    def number_columns(self) -> list[NumberField]:
        """`data.numbers`. The amount is the first, if there is one."""
        return self.numbers[:-1]

    @property
    def columns(self) -> list[NumberField | CategoryField]:
        """The fields that are columns of the user's table."""
        return [*self.number_columns, *self.categories]

    @property
    def gap(self) -> GapField:
        return next(field for field in self.numbers if isinstance(field, GapField))

    @property
    def hour(self) -> CalendarField:
        return self.calendar[0]

    @property
    def weekday(self) -> CalendarField:
        return self.calendar[1]

    def place(self, field: FieldEncoder) -> int:
        """A field's column in `Sequences.tokens` and, if it has a value, in `Sequences.values`."""
        return next(place for place, other in enumerate(self.fields) if other is field)

    def encode(self, events: EventColumns) -> tuple[np.ndarray, np.ndarray]:
        """[events, fields] tokens and [events, numbers] values. The gap needs other events: see `encode_gaps`."""
        count = len(events["time"])
        tokens = np.zeros((count, len(self.fields)), np.int32)
        values = np.zeros((count, len(self.numbers)), np.float32)
        inputs: list[tuple[str, FieldEncoder]] = [("time", field) for field in self.calendar]
        inputs += [(f"n{index}", field) for index, field in enumerate(self.number_columns)]
        inputs += [(f"c{index}", field) for index, field in enumerate(self.categories)]
        for alias, field in inputs:
            place = self.place(field)
            encoded = field.encode(events, alias)
            tokens[:, place] = encoded.tokens
            if field.has_value:
                values[:, place] = encoded.values
        return tokens, values

    def encode_gaps(self, tokens: np.ndarray, values: np.ndarray, elapsed: np.ndarray, is_first: np.ndarray) -> None:
        """Fill in the gap, from the time since the row before and whether a row is its entity's first."""
        seconds = np.where(is_first | (elapsed > LONGEST_GAP), np.nan, elapsed / SECOND)
        place = self.place(self.gap)
        tokens[:, place] = self.gap.tokens(seconds)
        values[:, place] = self.gap.values(seconds)

    def fingerprint(self) -> Fingerprint:
        fields = {f'field "{field.name}"': digest(stable_dump(field))[:12] for field in self.fields}
        order = [field.name for field in self.fields]
        return Fingerprint.of({**fields, "the order of fields": order, "the amount's unit": self.amount_unit})
