"""The tokenizer and its field encoders: how each field of an event is fitted, and becomes a token and a value."""

import base64
import hashlib
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from txnflow.config.added_fields import Added, stable_dump
from txnflow.config.data import FeaturesConfig
from txnflow.features.ngrams import MAX_NGRAMS, hashed_ngrams, pooled_vectors, words
from txnflow.features.periods import DAY, HOUR, SECOND
from txnflow.features.spec import ENTITY, FeatureSpec, Tier
from txnflow.store.files import Document, digest
from txnflow.store.manifest import Fingerprint

MISSING = 0
"""The token of a missing value, in every field."""
LONGEST_GAP = 30 * DAY
"""A longer gap looks like none at all, so that a token depends on a bounded past."""
_TAIL_BINS = 5
_TEXT_SAMPLE = 100_000
"""A text field is fitted on this many training events."""
_MOST_KEYWORDS = 4_096
_TEXT_FACTORS = 32
_FEWEST_NGRAMS = 32
_COVERED_TEXTS = 0.99
"""An event has room for all the n-grams of this share of the training texts."""
_QUOTED_CHARACTERS = 80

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

    def sample(self, count: int) -> dict[str, int]:
        """The values of up to so many events, which are drawn evenly, each with its number of those events."""


class EncodedColumn(NamedTuple):
    tokens: np.ndarray
    values: np.ndarray | None = None
    ngrams: np.ndarray | None = None


class FieldEncoder(BaseModel):
    """The embedding has a vector for each of a field's `size` tokens, a linear input if it has a value, and the
    pooled vectors of any n-grams."""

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

    @property
    def ngram_width(self) -> int:
        """Its number of columns in `Sequences.ngrams`."""
        return 0

    def quote(self, value: Any) -> Any:
        """A value as it was read, in the form in which a reason shows it."""
        return value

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
        return np.where(np.isnan(numbers), MISSING, 1 + np.frombuffer(self._edge_bytes).searchsorted(numbers, "right"))

    @cached_property
    def _edge_bytes(self) -> bytes:
        """An array among a model's attributes would break its comparison with another."""
        return np.array(self.edges, np.float64).tobytes()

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
    subject: ClassVar[str] = "{}"
    """What has one of `values`, given the column's name."""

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
        return super().feature._replace(description=f"{self.subject.format(self.name)}, by its rank in frequency")


class TextField(CategoryField):
    """Free text, as hashed n-grams. Its token is its keyword: the rarest of its words that are common in training.

    So it is also a category, of keywords, and drifts, is predicted and is counted in a history as one is.
    """

    kind: Literal["text"] = "text"  # type: ignore[assignment]
    word_counts: list[int]
    """For each keyword, the sampled training events that have the word."""
    width: int
    ngram_buckets: int
    vectors: str
    """Those of `ngram_vectors`, as float16 in base64."""

    subject: ClassVar[str] = "the keyword of {}"

    @classmethod
    def fit(cls, name: str, column: ColumnStatistics, settings: FeaturesConfig) -> Self:
        from txnflow.features.lsa import ngram_vectors  # scipy is slow to import, and only fitting needs it

        sample = column.sample(_TEXT_SAMPLE)
        texts = list(map(words, sample))
        events = np.array(list(sample.values()), np.int64)
        keywords = _fit_keywords(texts, events.tolist(), settings)
        ngrams = hashed_ngrams(texts, MAX_NGRAMS, settings.text_buckets, text_hash(name))
        counts = np.count_nonzero(ngrams, axis=1).repeat(events)
        covered = np.quantile(counts, _COVERED_TEXTS) if len(counts) else 0
        width = max(16 * math.ceil(covered / 16), _FEWEST_NGRAMS)
        vectors = ngram_vectors(ngrams[:, :width], events, settings.text_buckets, _TEXT_FACTORS)
        return cls(
            name=name,
            values=list(keywords),
            word_counts=list(keywords.values()),
            buckets=settings.hash_buckets,
            width=width,
            ngram_buckets=settings.text_buckets,
            vectors=base64.b64encode(vectors.astype("<f2").tobytes()).decode(),
        )

    @property
    def ngram_width(self) -> int:
        return self.width

    def encode(self, events: EventColumns, alias: str) -> EncodedColumn:
        """Each distinct text is encoded once."""
        column = events[alias] if isinstance(events, pa.RecordBatch) else pa.array(events[alias], pa.string())
        distinct = column.dictionary_encode(null_encoding="encode")
        places = distinct.indices.to_numpy()
        texts = distinct.dictionary.to_pylist()
        split_texts = [words(text or "") for text in texts]
        # A text without a keyword is hashed, as a rare value is.
        keywords = [
            None if text is None else _keyword(split, self._word_counts) or " ".join(split)
            for text, split in zip(texts, split_texts, strict=True)
        ]
        ngrams = hashed_ngrams(split_texts, self.width, self.ngram_buckets, text_hash(self.name))
        return EncodedColumn(self.tokens(keywords)[places], ngrams=ngrams[places])

    def factors(self, ngrams: np.ndarray) -> np.ndarray:
        """[events, factors] float32 from this field's n-grams: the compact form, for LightGBM and the heads."""
        vectors = np.frombuffer(self._vector_bytes, np.float32).reshape(self.ngram_buckets, -1)
        return pooled_vectors(vectors, ngrams)

    @property
    def factor_features(self) -> list[FeatureSpec]:
        """The columns of `factors`."""
        description = f"the wording of {self.name}, as factor"
        return [
            self.feature._replace(name=f"{self.name}: text factor {number}", description=f"{description} {number}")
            for number in range(1, _TEXT_FACTORS + 1)
        ]

    @cached_property
    def _vector_bytes(self) -> bytes:
        """As `NumberField._edge_bytes`."""
        return np.frombuffer(base64.b64decode(self.vectors), "<f2").astype(np.float32).tobytes()

    @cached_property
    def _word_counts(self) -> dict[str, int]:
        return dict(zip(self.values, self.word_counts, strict=True))

    def quote(self, value: Any) -> str:
        line = " ".join(value.split())
        return f'"{line}"' if len(line) <= _QUOTED_CHARACTERS else f'"{line[:_QUOTED_CHARACTERS]}..."'


def _fit_keywords(texts: list[list[str]], events: list[int], settings: FeaturesConfig) -> dict[str, int]:
    """Each keyword, the most frequent first, with the events that have the word. One with a digit is a reference."""
    word_counts: Counter[str] = Counter()
    for text, count in zip(texts, events, strict=True):
        word_counts.update({word: count for word in text if not any(map(str.isdigit, word))})
    most_common = word_counts.most_common(min(settings.max_categories, _MOST_KEYWORDS))
    candidates = {word: count for word, count in most_common if count >= settings.min_count}
    keyword_counts: Counter[str] = Counter()
    for text, count in zip(texts, events, strict=True):
        if keyword := _keyword(text, candidates):
            keyword_counts[keyword] += count
    return {keyword: candidates[keyword] for keyword, _ in keyword_counts.most_common()}


def _keyword(text: list[str], word_counts: Mapping[str, int]) -> str | None:
    return min((word for word in text if word in word_counts), key=word_counts.__getitem__, default=None)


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
    texts: Annotated[list[TextField], Added(was=[])] = []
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
        texts: Sequence[TextField] = (),
    ) -> Self:
        """The table's fields with the time fields, which get names that none of its columns has."""
        taken = {field.name for field in (*numbers, *categories, *texts)}

        def unused(name: str) -> str:
            return unused(f"{name}_") if name in taken else name

        calendar = [
            CalendarField(kind="hour", name=unused("hour"), timezone=timezone),
            CalendarField(kind="weekday", name=unused("weekday"), timezone=timezone),
        ]
        gap = GapField.named(unused("gap"))
        return cls(
            numbers=[*numbers, gap],
            categories=categories,
            texts=list(texts),
            calendar=calendar,
            amount_unit=amount_unit,
        )

    @property
    def fields(self) -> list[FieldEncoder]:
        """In the order of the columns of `Sequences.tokens`. Those with a value come first, as in `values`."""
        return [*self.numbers, *self.categorical_fields, *self.calendar]

    @property
    def number_columns(self) -> list[NumberField]:
        """`data.numbers`. The amount is the first, if there is one."""
        return self.numbers[:-1]

    @property
    def columns(self) -> list[NumberField | CategoryField]:
        """The fields that are columns of the user's table."""
        return [*self.number_columns, *self.categorical_fields]

    @property
    def categorical_fields(self) -> list[CategoryField]:
        """The columns whose token is one of a list of values."""
        return [*self.categories, *self.texts]

    @property
    def ngram_buckets(self) -> int:
        """Every hashed n-gram is below this. The text fields share the buckets. It is 0 without any."""
        return max((field.ngram_buckets for field in self.texts), default=0)

    @property
    def ngram_fields(self) -> np.ndarray:
        """For each column of `Sequences.ngrams`, the `place` of its field."""
        return np.repeat(np.arange(len(self.fields)), [field.ngram_width for field in self.fields])

    def text_factors(self, ngrams: np.ndarray) -> Iterator[tuple[TextField, np.ndarray]]:
        """Each text field with its `factors`, from some rows of `Sequences.ngrams`."""
        start = 0
        for field in self.texts:
            yield field, field.factors(ngrams[:, start : start + field.width])
            start += field.width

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
        return list(map(id, self.fields)).index(id(field))

    def encode(self, events: EventColumns) -> dict[str, np.ndarray]:
        """The `tokens`, `values` and any `ngrams` of `Sequences`. The gap needs other events: see `encode_gaps`."""
        count = len(events["time"])
        tokens = np.zeros((count, len(self.fields)), np.int32)
        values = np.zeros((count, len(self.numbers)), np.float32)
        inputs: list[tuple[str, FieldEncoder]] = [("time", field) for field in self.calendar]
        inputs += [(f"n{index}", field) for index, field in enumerate(self.number_columns)]
        inputs += [(f"c{index}", field) for index, field in enumerate(self.categories)]
        inputs += [(f"x{index}", field) for index, field in enumerate(self.texts)]
        ngrams = []
        for alias, field in inputs:
            place = self.place(field)
            encoded = field.encode(events, alias)
            tokens[:, place] = encoded.tokens
            if field.has_value:
                values[:, place] = encoded.values
            if encoded.ngrams is not None:
                ngrams.append(encoded.ngrams)
        return {"tokens": tokens, "values": values} | ({"ngrams": np.concatenate(ngrams, axis=1)} if ngrams else {})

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
