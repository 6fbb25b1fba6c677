"""A seeded simulator of card payments, for the demo, the tests and the benchmarks.

Customers have a spending level, a time of day, favourite merchants and trips abroad. Fraud is of two kinds:

- A stolen card makes a burst of payments that are ordinary one by one, and unusual only for that customer.
  Honest shopping sprees and trips look much the same.
- At a compromised merchant, most payments are fraud for some weeks. They look like any other, so only the
  labels already known about that merchant reveal them.

A fraud becomes known some days after it happens. One that is not known by the end of the table reads as 0.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from txnflow.errors import ConfigError
from txnflow.store.files import replacing

# A category's typical amount, and the share of its merchants that are online.
_CATEGORIES = {
    "grocery": (28.0, 0.05),
    "restaurant": (22.0, 0.15),
    "transport": (7.0, 0.3),
    "fuel": (45.0, 0.0),
    "pharmacy": (14.0, 0.1),
    "clothing": (55.0, 0.45),
    "entertainment": (16.0, 0.7),
    "home": (60.0, 0.35),
    "electronics": (110.0, 0.65),
    "travel": (150.0, 0.85),
}
_TYPICAL_AMOUNT, _ONLINE_SHARE = np.array(list(_CATEGORIES.values())).T
_CHANNELS = ("chip", "contactless", "online")
_COUNTRIES = ("DE", "FR", "GB", "ES", "IT", "NL", "PL", "US")
_FIRST_SECOND = 1_735_689_600  # 2025-01-01
_DAY = 86_400
_FAVOURITES = 6
_COMPROMISED_DAYS = 28
_FRAUD_WHILE_COMPROMISED = 0.85
_STOLEN_SHARE = 0.7
_SPREE_SHARE = 0.04
_BLOCK_EVENTS = 500_000


class _Payments(NamedTuple):
    second: np.ndarray
    customer: np.ndarray
    merchant: np.ndarray
    amount: np.ndarray
    country: np.ndarray
    stolen: np.ndarray


@dataclass(frozen=True)
class _Customers:
    cumulative_activity: np.ndarray
    spending: np.ndarray
    hour: np.ndarray
    tap_rate: np.ndarray
    country: np.ndarray
    favourites: np.ndarray
    trip_every: np.ndarray
    trip_phase: np.ndarray


@dataclass(frozen=True)
class _Merchants:
    category: np.ndarray
    price: np.ndarray
    online: np.ndarray
    compromised_on: np.ndarray
    resaleable: np.ndarray
    """The merchants that thieves prefer."""


def simulate(
    path: Path,
    events: int,
    seed: int = 0,
    *,
    days: int = 120,
    customers: int | None = None,
    merchants: int | None = None,
    fraud_rate: float | None = None,
    skew: float = 0.0,
    turnover: float = 0.0,
    label_file: Path | None = None,
) -> None:
    """Write exactly `events` payments from 2025-01-01 on, in time order, as Parquet or CSV by extension.

    The columns are transaction_id, time, customer, merchant, amount, category, channel, country and is_fraud.
    `fraud_rate` is about 1.2% by default, and higher in a small table so that every period has frauds.
    `skew` is the share of the rows given to one customer, and likewise to one merchant.
    `turnover` is the share of customers and merchants that get a new id on some day, and so look new.
    `label_file` also gets the frauds, as transaction_id and known_at.
    """
    if events < 1 or days < 1 or not 0 <= skew < 1 or not 0 <= (fraud_rate or 0) <= 0.5:
        raise ConfigError("Simulate at least one event and one day, with skew below 1 and fraud_rate up to 0.5.")
    if fraud_rate is None:
        fraud_rate = float(np.clip(200 / events, 0.012, 0.07))
    rng = np.random.default_rng([seed, 0])
    all_merchants = _make_merchants(rng, merchants or max(40, events // 250), days, fraud_rate)
    customers = customers or max(2, events // 100, min(60, events // 10))
    all_customers = _make_customers(rng, customers, len(all_merchants.price))

    block_days = max(1, days * _BLOCK_EVENTS // events)
    with ExitStack() as stack:
        table_file = frauds_file = None
        for first_day in range(0, days, block_days):
            rng = np.random.default_rng([seed, 1, first_day])
            block = _Block(rng, all_customers, all_merchants, first_day, min(first_day + block_days, days))
            table, frauds = block.tables(events, days, fraud_rate, skew, turnover)
            table_file = table_file or _open(stack, path, table.schema)
            table_file.write_table(table)
            if label_file:
                frauds_file = frauds_file or _open(stack, label_file, frauds.schema)
                frauds_file.write_table(frauds)


def _open(stack: ExitStack, path: Path, schema: pa.Schema) -> pq.ParquetWriter | pyarrow.csv.CSVWriter:
    writers = {".parquet": pq.ParquetWriter, ".csv": pyarrow.csv.CSVWriter}
    if path.suffix not in writers:
        raise ConfigError(f"Cannot tell the format of {path}. End its name in .parquet or .csv.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return stack.enter_context(writers[path.suffix](str(stack.enter_context(replacing(path))), schema))


def _make_merchants(rng: np.random.Generator, count: int, days: int, fraud_rate: float) -> _Merchants:
    category = rng.permutation(count) % len(_CATEGORIES)
    online = rng.random(count) < _ONLINE_SHARE[category]
    span = days + _COMPROMISED_DAYS
    concurrent = count * fraud_rate * (1 - _STOLEN_SHARE) / _FRAUD_WHILE_COMPROMISED
    # Merchant 0 is the one that `skew` makes huge, and would swamp every other fraud.
    chosen = 1 + rng.permutation(count - 1)[: round(concurrent * span / _COMPROMISED_DAYS)]
    compromised_on = np.full(count, np.inf)
    compromised_on[chosen] = _stratified(rng, len(chosen)) * span - _COMPROMISED_DAYS
    resaleable = np.flatnonzero(online | (_TYPICAL_AMOUNT[category] > 50))
    return _Merchants(
        category=category,
        price=_TYPICAL_AMOUNT[category] * rng.lognormal(0, 0.25, count),
        online=online,
        compromised_on=compromised_on,
        resaleable=resaleable if len(resaleable) else np.arange(count),
    )


def _make_customers(rng: np.random.Generator, count: int, merchants: int) -> _Customers:
    activity = rng.lognormal(0, 0.6, count)
    return _Customers(
        cumulative_activity=np.cumsum(activity) / activity.sum(),
        spending=rng.lognormal(0, 0.55, count),
        hour=rng.normal(15, 3.5, count),
        tap_rate=rng.beta(0.6, 0.6, count),
        country=np.minimum(rng.geometric(0.3, count) - 1, len(_COUNTRIES) - 1),
        favourites=rng.integers(merchants, size=(count, _FAVOURITES), dtype=np.int32),
        trip_every=rng.integers(60, 400, count),
        trip_phase=rng.integers(400, size=count),
    )


def _stratified(rng: np.random.Generator, count: int) -> np.ndarray:
    """Random points in [0, 1), one in each equal part, so that no period is left without fraud."""
    return (np.arange(count) + rng.random(count)) / max(count, 1)


def _is_renewed(number: np.ndarray, elapsed: np.ndarray, turnover: float) -> np.ndarray:
    """Multiples of an irrational number spread evenly over [0, 1), and need no table."""
    return ((number + 1) * 2**0.5 % 1 < turnover) & ((number + 1) * 3**0.5 % 1 < elapsed)


@dataclass(frozen=True)
class _Block:
    """Draws the payments from `first_day` up to `end_day`. The order of the draws decides the table's bytes."""

    rng: np.random.Generator
    customers: _Customers
    merchants: _Merchants
    first_day: int
    end_day: int

    def tables(self, events: int, days: int, fraud_rate: float, skew: float, turnover: float) -> list[pa.Table]:
        """This block's part of the `events` payments of all `days`, and its known frauds."""
        ids = np.arange(events * self.first_day // days, events * self.end_day // days)
        count = len(ids)
        stolen = round(count * fraud_rate * _STOLEN_SHARE)
        sprees = round(count * _SPREE_SHARE)
        routine = self._routine(count - stolen - sprees, skew)
        parts = [routine, self._bursts(sprees, stolen=False), self._bursts(stolen, stolen=True)]
        unsorted = _Payments(*map(np.concatenate, zip(*parts, strict=True)))
        order = np.argsort(unsorted.second, kind="stable")
        second, customer, merchant, amount, country, is_stolen = (column[order] for column in unsorted)

        days_compromised = second / _DAY - self.merchants.compromised_on[merchant]
        is_compromised = (days_compromised >= 0) & (days_compromised < _COMPROMISED_DAYS)
        skimmed = is_compromised & (self.rng.random(count) < _FRAUD_WHILE_COMPROMISED)
        known_at = second + (_DAY * self.rng.lognormal(0.6, 0.6, count)).astype(np.int64)
        fraud = (is_stolen | skimmed) & (known_at < days * _DAY)
        taps = self.rng.random(count) < np.where(is_stolen, 0.8, self.customers.tap_rate[customer])
        elapsed = second / (days * _DAY)
        payments = {
            "transaction_id": ids,
            "time": _times(second),
            "customer": _names("C", customer + len(self.customers.hour) * _is_renewed(customer, elapsed, turnover)),
            "merchant": _names("M", merchant + len(self.merchants.price) * _is_renewed(merchant, elapsed, turnover)),
            "amount": np.maximum(amount.round(2), 0.01),
            "category": pa.array(list(_CATEGORIES)).take(self.merchants.category[merchant]),
            "channel": pa.array(_CHANNELS).take(np.where(self.merchants.online[merchant], 2, taps)),
            "country": pa.array(_COUNTRIES).take(country),
            "is_fraud": fraud.astype(np.int8),
        }
        return [pa.table(payments), pa.table({"transaction_id": ids[fraud], "known_at": _times(known_at[fraud])})]

    def _routine(self, count: int, skew: float) -> _Payments:
        rng = self.rng
        customer = self._draw_customers(count)
        favourite = self.customers.favourites[customer, (rng.geometric(0.3, count) - 1) % _FAVOURITES]
        merchant = np.where(rng.random(count) < 0.85, favourite, rng.integers(len(self.merchants.price), size=count))
        # Bursts are never skewed, so the routine payments make up their share.
        customer[rng.random(count) < skew / (1 - _SPREE_SHARE)] = 0
        merchant[rng.random(count) < skew / (1 - _SPREE_SHARE)] = 0
        hour = rng.normal(self.customers.hour[customer], 2.5) % 24
        second = rng.integers(self.first_day, self.end_day, count) * _DAY + (hour * 3600).astype(np.int64)
        amount = self._draw_amounts(merchant, self.customers.spending[customer])
        return _Payments(second, customer, merchant, amount, self._country_at(customer, second), np.zeros(count, bool))

    def _bursts(self, count: int, stolen: bool) -> _Payments:
        """Runs of payments minutes apart: a thief's, or a customer's shopping spree."""
        rng = self.rng
        burst = np.repeat(np.arange(count), rng.integers(2, 8 if stolen else 6, count))[:count]
        bursts = int(burst[-1]) + 1 if count else 0
        first_payment = np.searchsorted(burst, burst)
        customer = self._draw_customers(bursts)
        hour = rng.normal(self.customers.hour[customer], 7 if stolen else 2) % 24
        day = self.first_day + (_stratified(rng, bursts) * (self.end_day - self.first_day)).astype(np.int64)
        start = day * _DAY + hour * 3600
        waited = np.cumsum(rng.exponential(2400, count))
        second = np.minimum(start[burst] + waited - waited[first_payment], self.end_day * _DAY - 1).astype(np.int64)
        customer = customer[burst]

        merchant = rng.integers(len(self.merchants.price), size=count)
        is_resaleable = rng.random(count) < (0.7 if stolen else 0.2)
        merchant = np.where(is_resaleable, rng.choice(self.merchants.resaleable, count), merchant)
        spending = self.customers.spending[customer]
        country = self._country_at(customer, second)
        if stolen:
            # A thief has a spending level and a country of their own, and often tries a small amount first.
            spending = rng.lognormal(0.55, 0.45, bursts)[burst]
            spending[(np.arange(count) == first_payment) & (rng.random(count) < 0.4)] *= 0.04
            elsewhere = self.customers.country[rng.integers(len(self.customers.country), size=bursts)]
            country = np.where((rng.random(bursts) < 0.75)[burst], elsewhere[burst], country)
        amount = self._draw_amounts(merchant, spending)
        return _Payments(second, customer, merchant, amount, country, np.full(count, stolen))

    def _draw_customers(self, count: int) -> np.ndarray:
        return np.searchsorted(self.customers.cumulative_activity[:-1], self.rng.random(count))

    def _draw_amounts(self, merchant: np.ndarray, spending: np.ndarray) -> np.ndarray:
        return self.merchants.price[merchant] * spending * self.rng.lognormal(0, 0.35, len(merchant))

    def _country_at(self, customer: np.ndarray, second: np.ndarray) -> np.ndarray:
        home = self.customers.country[customer]
        trip, day = np.divmod(second // _DAY + self.customers.trip_phase[customer], self.customers.trip_every[customer])
        abroad = (home + 1 + (customer + trip) % (len(_COUNTRIES) - 1)) % len(_COUNTRIES)
        return np.where(day < 6, abroad, home)


def _times(seconds: np.ndarray) -> pa.Array:
    return pa.array(seconds + _FIRST_SECOND, pa.timestamp("s"))


def _names(prefix: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pc.utf8_lpad(pa.array(numbers).cast(pa.string()), 5, "0"), "")
