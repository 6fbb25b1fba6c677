"""Point-in-time features of an event: what was known, strictly before it, about its entity and its counterparties.

The functions take events sorted by group, then time, and look at a bounded past. Sums are taken in fixed point, so a
value does not depend on which other events were computed with it. They use numpy and not SQL, because runs of frauds
and labels that arrive out of order are binary searches here, and awkward as SQL windows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from txnflow.features.periods import DAY, HOUR, NEVER, SECOND
from txnflow.features.prepared import Sequences
from txnflow.features.spec import ENTITY, LOG_COUNT, LOG_RATIO, ROOT_SHARE, Features, FeatureSpec, Tier, Trait, Unit
from txnflow.features.tokenizer import MISSING, Tokenizer

LATEST_REPORT = 60 * DAY
"""A fraud that is reported later than this after its label delay enters no feature, which keeps the past bounded."""
TIME_OF_DAY = "time of day"
RECENT_EVENTS = 32
_RECENT_SPAN = 30 * DAY
"""An event is compared with up to `RECENT_EVENTS` earlier ones of its entity, from within this span."""
_DEPTHS = (3, RECENT_EVENTS)
_LATEST_EVENTS = 8
_ROWS_AT_ONCE = 6_000
"""Not a power of two, at which the rows of a matrix compete for the CPU's cache and transposing it is slow."""
_FIXED_POINT = 2.0**16
_LARGEST_AMOUNT = 1e3
_HOURLY_COUNT = Unit("count", lambda value: np.expm1(2 * value))
_WINDOW_COUNT = Unit("count", lambda value: np.expm1(3 * value))
_MEAN_AMOUNT = Unit("amount", lambda value: np.sinh(value + 2) / 4)


@dataclass(frozen=True)
class GroupedEvents:
    group: np.ndarray
    time: np.ndarray
    amount: np.ndarray
    """In units of a typical amount; NaN where missing."""
    cleared_at: np.ndarray
    fraud_at: np.ndarray
    """When the event was labelled genuine, and when as a fraud, or else NEVER."""
    counted_keys: np.ndarray
    """[events, columns]: hashes of the values whose distinct ones are counted."""


class AggregateSettings(NamedTuple):
    windows: dict[str, int]
    """Each window's span by its name, such as "7d", from the shortest to the longest."""
    longest: int
    label_delay: int
    has_amount: bool


class Timeline:
    """Sorted (group, time) pairs, and where in them the past of each query event begins and ends."""

    def __init__(self, group: np.ndarray, time: np.ndarray, queries: GroupedEvents, stride: int) -> None:
        self._keys = sort_keys(group, time, stride)
        self.query_keys = sort_keys(queries.group, queries.time, stride)
        self._time_step = 1 if stride else 1j
        self._query_time = queries.time
        self._time = time if len(time) else np.zeros(1, np.int64)
        self._starts: dict[int, np.ndarray] = {}
        self._counts: dict[int, np.ndarray] = {}

    @cached_property
    def end(self) -> np.ndarray:
        return self.start(0)

    def start(self, span: int) -> np.ndarray:
        if span not in self._starts:
            self._starts[span] = self._keys.searchsorted(self.query_keys - self._time_step * span)
        return self._starts[span]

    def count(self, span: int) -> np.ndarray:
        if span not in self._counts:
            self._counts[span] = self.end - self.start(span)
        return self._counts[span]

    def total(self, sums: np.ndarray, span: int) -> np.ndarray:
        return sums[self.end] - sums[self.start(span)]

    def age(self, index: np.ndarray, exists: np.ndarray) -> np.ndarray:
        return np.where(exists, self._query_time - self._time.take(index, mode="clip"), np.nan)


class GroupHistory:
    """Some groups' `events`, as seen from the `queries`, which are the events that get features."""

    def __init__(self, settings: AggregateSettings, events: GroupedEvents, queries: GroupedEvents, stride: int = 0):
        """`stride` is that of `sort_keys`. It changes no value."""
        self.settings = settings
        self.events = events
        self.queries = queries
        self.stride = stride
        self.timeline = Timeline(events.group, events.time, queries, stride)
        self.amount = _clipped(queries.amount)
        self.log_amount = _log_amount(self.amount)

        cleared = (events.cleared_at < NEVER).nonzero()[0]
        frauds = (events.fraud_at <= events.time + (settings.label_delay + LATEST_REPORT)).nonzero()[0]
        rows = np.concatenate([cleared, frauds])
        known_at = np.concatenate([events.cleared_at[cleared], events.fraud_at[frauds]])
        order = sort_keys(events.group[rows], known_at, stride).argsort(kind="stable")  # at one time, frauds come last
        self.label_rows = rows[order]
        """The event of each label, in the order in which the labels became known."""
        self.is_fraud = order >= len(cleared)
        self.labels = Timeline(events.group[self.label_rows], known_at[order], queries, stride)
        self.cumulative_frauds = cumulative(self.is_fraud)
        self.shared: dict[str, np.ndarray] = {}
        """What several functions of features need, and the first has computed."""

    @cached_property
    def amounts(self) -> "_Amounts":
        return _Amounts(self.timeline, self.events.amount)


def sort_keys(group: np.ndarray, time: np.ndarray, stride: int = 0) -> np.ndarray:
    """numpy orders complex numbers by real part, then imaginary, which makes a binary search over two columns.

    With a `stride` that exceeds the distance between any two times, the keys are integers, which is twice as fast.
    """
    if stride:
        return group * stride + time
    keys = np.empty(len(time), np.complex128)
    keys.real = group
    keys.imag = time
    return keys


def stable_order(hashes: np.ndarray) -> np.ndarray:
    """A stable argsort of uint64, 16 bits at a time: for those numpy has a radix sort, which is three times as fast."""
    return np.lexsort(np.ascontiguousarray(hashes, "<u8").view("<u2").reshape(-1, 4).T)


def cumulative(values: np.ndarray) -> np.ndarray:
    """Sums of the first 0, 1, 2... values. They may wrap around, which cancels in a difference."""
    sums = np.zeros(len(values) + 1, np.int64)
    sums[1:] = values
    return np.add.accumulate(sums, out=sums)


def _mean(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return total / _divisor(count)


def _divisor(count: np.ndarray) -> np.ndarray:
    return np.where(count, count, np.nan)


def _clipped(amounts: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(amounts, -_LARGEST_AMOUNT), _LARGEST_AMOUNT)


def _log_amount(amounts: np.ndarray) -> np.ndarray:
    return np.arcsinh(4 * amounts)


class _Mean(NamedTuple):
    divisor: np.ndarray
    """It turns a sum in fixed point into a mean."""
    value: np.ndarray
    log_value: np.ndarray


class _Amounts:
    """One amount per entry of a timeline, NaN for those that do not count."""

    def __init__(self, timeline: Timeline, amounts: np.ndarray) -> None:
        is_present = ~np.isnan(amounts)
        self._timeline = timeline
        self._amounts = _clipped(np.where(is_present, amounts, 0))
        self._counts = cumulative(is_present)
        self._sums = cumulative(np.rint(self._amounts * _FIXED_POINT))
        self._means: dict[int, _Mean] = {}

    def log_mean(self, span: int) -> np.ndarray:
        return self._mean(span).log_value

    def z_scores(self, amounts: np.ndarray, span: int) -> np.ndarray:
        """How far `amounts` lie from the mean, in standard deviations, with the large distances compressed."""
        divisor, mean, _ = self._mean(span)
        square = self._timeline.total(cumulative(np.rint(self._amounts**2 * _FIXED_POINT)), span) / divisor
        return np.arcsinh((amounts - mean) / (np.sqrt(np.maximum(square - mean**2, 0)) + 0.05))

    def _mean(self, span: int) -> _Mean:
        if span not in self._means:
            divisor = _divisor(self._timeline.total(self._counts, span)) * _FIXED_POINT
            value = self._timeline.total(self._sums, span) / divisor
            self._means[span] = _Mean(divisor, value, _log_amount(value))
        return self._means[span]


@cache
def _feature(
    group: str, name: str, text: str = "", unit: Unit | None = None, span: int | None = None, reads_frauds: bool = False
) -> FeatureSpec:
    """`text` describes it. There {at} stands for whose past is meant ("at this terminal"), {window} for the span."""
    return FeatureSpec(name, group, text or f"the {name} {{at}}", unit, span, reads_frauds=reads_frauds)


activity_feature = partial(_feature, "activity")
label_feature = partial(_feature, "known labels", reads_frauds=True)
amount_feature = partial(_feature, "amounts")
_cleared_feature = partial(amount_feature, reads_frauds=True)


def recency(history: GroupHistory) -> tuple[FeatureSpec, np.ndarray]:
    """1 for a moment ago, falling with the logarithm of the time since the last event to 0 at the longest window."""
    span = history.settings.longest
    age = history.timeline.age(history.timeline.end - 1, history.timeline.count(span) > 0)
    feature = activity_feature("recency of the last event", "how recent the last event {at} is")
    return feature.having(Trait.FOLLOWS_THE_CLOCK), 1 - np.log1p(age / SECOND) / np.log1p(span / SECOND)


def activity(history: GroupHistory) -> Features:
    """How busy the group was, and how this amount compares."""
    settings = history.settings
    feature = activity_feature("events in the last hour", "events {at} in the last hour", _HOURLY_COUNT, HOUR)
    yield feature.having(Trait.FOLLOWS_THE_CLOCK), np.log1p(history.timeline.count(HOUR)) / 2
    for window, span in settings.windows.items():
        feature = activity_feature(f"events in {window}", "events {at} in {window}", _WINDOW_COUNT, span)
        yield feature.having(Trait.NEEDS_A_FULL_WINDOW), np.log1p(history.timeline.count(span)) / 3
        if settings.has_amount:
            mean = history.amounts.log_mean(span)
            traits = [Trait.ROUNDED_WHEN_BUSY] if span == settings.longest else []
            feature = amount_feature(f"mean amount in {window}", "the mean amount {at} in {window}", _MEAN_AMOUNT, span)
            yield feature.having(*traits), mean - 2
            description = "the amount beside the mean {at} in {window}"
            feature = amount_feature(f"amount over the mean of {window}", description, LOG_RATIO, span)
            yield feature.having(*traits), history.log_amount - mean
    yield recency(history)
    if settings.has_amount:
        feature = amount_feature("amount in deviations from the mean", "deviations of the amount from the mean {at}")
        yield feature.having(Trait.ROUNDED_WHEN_BUSY), history.amounts.z_scores(history.amount, settings.longest)


def known_labels(history: GroupHistory) -> Features:
    longest = history.settings.longest
    labels = history.labels
    frauds = history.cumulative_frauds
    for window, span in history.settings.windows.items():
        count = labels.total(frauds, span)
        feature = label_feature(f"known frauds in {window}", "known frauds {at} in {window}", LOG_COUNT, span)
        yield feature.having(Trait.FRAUD_COUNT), np.log1p(count)
        rate = np.sqrt(_mean(count, labels.count(span)))
        description = "the rate of known frauds {at} in {window}"
        yield label_feature(f"fraud rate in {window}", description, ROOT_SHARE, span), rate
    start = labels.start(longest)
    end = labels.end
    grows = Trait.GROWS_WITH_THE_TABLE
    feature = label_feature("known labels", "known labels {at}")
    yield feature.having(Trait.NEEDS_A_FULL_WINDOW, grows), np.log1p(end - start) / 3

    # Each list of places has -1 in front and the end behind, so that every lookup finds one.
    fraud_places = np.concatenate([[-1], history.is_fraud.nonzero()[0], [len(history.is_fraud)]])
    cleared_places = np.concatenate([[-1], (~history.is_fraud).nonzero()[0], [len(history.is_fraud)]])
    last_fraud = fraud_places[frauds[end]]
    last_cleared = cleared_places[end - frauds[end]]
    run_start = np.maximum(last_cleared + 1, start)
    in_run = end > run_start
    feature = label_feature("last known label is a fraud", "whether the last known label {at} is a fraud")
    yield feature, np.where(end > start, in_run, np.nan)
    feature = label_feature("length of the run of frauds", "known frauds in a row {at}", LOG_COUNT)
    yield feature, np.log1p(end - run_start)
    yield label_feature("age of the run of frauds").having(grows), 2 * labels.age(run_start, in_run) / longest
    age = labels.age(last_fraud, last_fraud >= start)
    yield label_feature("recency of the last known fraud").having(grows), 1 - age / longest
    age = labels.age(last_cleared, last_cleared >= start)
    yield label_feature("age of the last cleared event").having(grows), 2 * age / longest
    newest = np.maximum(end - 3, start)
    yield label_feature("fraud rate of the last 3 known labels"), _mean(frauds[end] - frauds[newest], end - newest)
    feature = label_feature("labels since the last known fraud", "labels since the last known fraud {at}")
    yield feature.having(grows), np.where(last_fraud >= start, np.log1p(end - 1 - last_fraud), np.nan)
    first_fraud = fraud_places[frauds[start] + 1]
    age = labels.age(first_fraud, first_fraud < end)
    yield label_feature("age of the first known fraud").having(grows), 2 * age / longest
    if history.settings.has_amount:
        yield from _labelled_amounts(history)


def _labelled_amounts(history: GroupHistory) -> Features:
    """Amounts beside those of known frauds and of cleared events. A spree of frauds would distort a plain mean."""
    longest = history.settings.longest
    amounts = history.events.amount[history.label_rows]
    cleared = _Amounts(history.labels, np.where(history.is_fraud, np.nan, amounts))
    cleared_mean = cleared.log_mean(longest)
    fraud_mean = _Amounts(history.labels, np.where(history.is_fraud, amounts, np.nan)).log_mean(longest)
    yield label_feature("mean amount of known frauds"), fraud_mean - 2
    yield label_feature("amount over that of known frauds"), history.log_amount - fraud_mean
    yield label_feature("amount of known frauds over that of cleared events"), fraud_mean - cleared_mean
    feature = _cleared_feature(
        "amount over that of cleared events", "the amount beside the genuine ones {at}", LOG_RATIO
    )
    yield feature.having(Trait.ROUNDED_WHEN_BUSY), history.log_amount - cleared_mean
    description = "deviations of the amount from genuine ones {at}"
    feature = _cleared_feature("amount in deviations from cleared events", description)
    yield feature.having(Trait.ROUNDED_WHEN_BUSY), cleared.z_scores(history.amount, longest)
    description = "the recent amount beside the genuine ones {at}"
    feature = _cleared_feature("recent amounts over those of cleared events", description, LOG_RATIO)
    yield feature, history.amounts.log_mean(min(7 * DAY, longest)) - cleared_mean


def pair_of_format_1(history: GroupHistory) -> Features:
    """Whether an entity and a counterparty have met."""
    feature = activity_feature("earlier events", "earlier events {at}", LOG_COUNT)
    yield feature, np.log1p(history.timeline.count(history.settings.longest))
    yield recency(history)


def similarity_name(field: str, depth: int = RECENT_EVENTS) -> str:
    """The name of the share of an entity's last events that are like this one in a field, or in TIME_OF_DAY."""
    return f"habits: {field} in the last {depth} events"


def recent_event_features(tokenizer: Tokenizer) -> list[FeatureSpec]:
    """The columns of `compare_with_recent_events`. Without them, a new country would look like home."""
    compared = [(field.name, field.name, "a smaller" if field.has_value else "the same") for field in tokenizer.fields]
    compared.append((TIME_OF_DAY, tokenizer.hour.name, "the same"))
    features = []
    for depth in _DEPTHS:
        for name, group, alike in compared:
            description = f"the share of this {ENTITY}'s last {depth} events with {alike} {name}"
            feature = FeatureSpec(similarity_name(name, depth), group, description)
            features.append(feature.having(Trait.FOLLOWS_THE_CLOCK))
    number = tokenizer.numbers[0].name
    for level in _quantile_levels(np.zeros((1, 0), bool), np.zeros((2, 0))):
        description = f"{number} {level}, among this {ENTITY}'s last events"
        features.append(FeatureSpec(f"habits: {number} {level}", number, description))
    return [feature._replace(look_back=_RECENT_SPAN, tier=Tier.RECENT) for feature in features]


def compare_with_recent_events(sequences: Sequences, rows: np.ndarray) -> Iterator[np.ndarray]:
    """[rows, features] in chunks: each of the sorted rows beside its entity's last strictly earlier events."""
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        lagged_rows = rows[start : start + _ROWS_AT_ONCE] - np.arange(RECENT_EVENTS + 1)[:, None]
        columns = sequences.entity, sequences.time, sequences.tokens, sequences.values
        entity, time, tokens, values = (_lagged(column, lagged_rows) for column in columns)
        age = time[0] - time[1:]
        is_recent = (lagged_rows[1:] >= 0) & (entity[1:] == entity[0]) & (age > 0) & (age <= _RECENT_SPAN)
        shares = _similar_shares(is_recent, age, values, tokens[len(values) :])
        levels = _quantile_levels(is_recent, np.where(tokens[0] == MISSING, np.float32("nan"), values[0]))
        yield np.concatenate([*shares, list(levels.values())], dtype=np.float32).T


def _lagged(column: np.ndarray, lagged_rows: np.ndarray) -> np.ndarray:
    """A column's values at [lags, rows], where lag 0 is the row itself. A matrix gives [fields, lags, rows]."""
    rows = lagged_rows[0]
    earliest = lagged_rows[-1, 0]
    if len(rows) == _ROWS_AT_ONCE == rows[-1] - rows[0] + 1 and earliest >= 0:  # consecutive rows need no copy per lag
        return sliding_window_view(column[earliest : rows[-1] + 1].T.copy(), len(rows), -1)[..., ::-1, :]
    values = column.take(lagged_rows, axis=0, mode="clip")
    return values if column.ndim == 1 else values.transpose(2, 0, 1).copy()


def _similar_shares(is_recent: np.ndarray, age: np.ndarray, values: np.ndarray, tokens: np.ndarray) -> list[np.ndarray]:
    """For each of `_DEPTHS`, the shares of that many recent events that are like each event.

    For a number it is the share that are smaller, for another field the share with the same token, and
    lastly the share within three hours of this time of day.
    """
    same_time = np.abs(age - age // DAY * DAY - DAY // 2) > DAY * 3 // 8
    alike = np.concatenate([values[:, 1:] < values[:, :1], tokens[:, 1:] == tokens[:, :1], [same_time, is_recent]])
    alike &= is_recent
    counts = (alike[:, :depth].view(np.uint8).sum(axis=1, dtype=np.uint8) for depth in _DEPTHS)
    return [_mean(count[:-1], count[-1]) for count in counts]


def _quantile_levels(is_recent: np.ndarray, values: np.ndarray) -> dict[str, np.ndarray]:
    """The first number, which is the amount if there is one, beside quantiles, which a few outliers do not move."""
    value = values[0]
    earlier = np.where(is_recent, values[1:], np.float32("nan"))
    latest_largest = np.fmax.reduce(earlier[:_LATEST_EVENTS])
    last = (~np.isnan(earlier)).sum(axis=0) - 1
    ordered = np.sort(earlier.T.copy())  # NaN sorts last
    lower, median, upper, largest = ordered[np.arange(len(value)), last * np.arange(1, 5)[:, None] // 4]
    return {
        "over its median": value - median,
        "over its upper quartile": value - upper,
        "over its largest": value - largest,
        "at its median": median,
        "between its quartiles": upper - lower,
        "from its median to its largest": largest - median,
        f"from its median to the largest of the last {_LATEST_EVENTS}": latest_largest - median,
    }
