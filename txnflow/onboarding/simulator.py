"""A seeded simulator of card payments, for the demo, the tests and the benchmarks.

Customers have a spending level, a time of day, favourite merchants and trips abroad. Fraud is of two kinds:

- A stolen card makes a burst of payments that are ordinary one by one, and unusual only for that customer.
  Honest shopping sprees and trips look much the same.
- At a compromised merchant, most payments are fraud for some weeks. They look like any other, so only the
  labels already known about that merchant give them away.

A fraud becomes known some days after it happens. One that is not known by the end of the table reads as 0.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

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

Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class _Customers:
    cumulative_activity: np.ndarray
    spending: np.ndarray
    hour: np.ndarray
    taps: np.ndarray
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
    shops = _make_merchants(rng, merchants or max(40, events // 250), days, fraud_rate)
    people = _make_customers(rng, customers or max(2, events // 100, min(60, events // 10)), len(shops.price))

    with ExitStack() as stack:
        table_file = frauds_file = None
        for table, frauds in _blocks(people, shops, events, seed, days, fraud_rate, skew, turnover):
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
    at_once = count * fraud_rate * (1 - _STOLEN_SHARE) / _FRAUD_WHILE_COMPROMISED
    # Merchant 0 is the one that `skew` makes huge, and would swamp every other fraud.
    chosen = 1 + rng.permutation(count - 1)[: round(at_once * span / _COMPROMISED_DAYS)]
    compromised_on = np.full(count, np.inf)
    compromised_on[chosen] = _spread(rng, len(chosen)) * span - _COMPROMISED_DAYS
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
        taps=rng.beta(0.6, 0.6, count),
        country=np.minimum(rng.geometric(0.3, count) - 1, len(_COUNTRIES) - 1),
        favourites=rng.integers(merchants, size=(count, _FAVOURITES), dtype=np.int32),
        trip_every=rng.integers(60, 400, count),
        trip_phase=rng.integers(400, size=count),
    )


def _spread(rng: np.random.Generator, count: int) -> np.ndarray:
    """Random points in [0, 1), one in each equal part, so that no period is left without fraud."""
    return (np.arange(count) + rng.random(count)) / max(count, 1)


def _blocks(
    people: _Customers,
    shops: _Merchants,
    events: int,
    seed: int,
    days: int,
    fraud_rate: float,
    skew: float,
    turnover: float,
) -> Iterator[tuple[pa.Table, pa.Table]]:
    """The table and its known frauds, some whole days at a time."""
    block_days = max(1, days * _BLOCK_EVENTS // events)
    for first in range(0, days, block_days):
        last = min(first + block_days, days)
        first_id, count = events * first // days, events * last // days - events * first // days
        rng = np.random.default_rng([seed, 1, first])
        stolen, sprees = round(count * fraud_rate * _STOLEN_SHARE), round(count * _SPREE_SHARE)
        parts = [
            _habitual(rng, people, shops, count - stolen - sprees, first, last, skew),
            _bursts(rng, people, shops, sprees, first, last, stolen=False),
            _bursts(rng, people, shops, stolen, first, last, stolen=True),
        ]
        block = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        order = np.argsort(block["second"], kind="stable")
        block = {name: column[order] for name, column in block.items()}

        since = block["second"] / _DAY - shops.compromised_on[block["merchant"]]
        skimmed = (since >= 0) & (since < _COMPROMISED_DAYS) & (rng.random(count) < _FRAUD_WHILE_COMPROMISED)
        known_at = block["second"] + (_DAY * rng.lognormal(0.6, 0.6, count)).astype(np.int64)
        fraud = (block["stolen"] | skimmed) & (known_at < days * _DAY)
        ids = first_id + np.arange(count)
        frauds = pa.table({"transaction_id": ids[fraud], "known_at": _times(known_at[fraud])})
        for role, known in ("customer", len(people.hour)), ("merchant", len(shops.price)):
            renewed = _is_renewed(block[role], block["second"] / (days * _DAY), turnover)
            block[f"{role}_id"] = block[role] + known * renewed
        yield _table(rng, people, shops, ids, block, fraud), frauds


def _is_renewed(number: np.ndarray, elapsed: np.ndarray, turnover: float) -> np.ndarray:
    """Multiples of an irrational number spread evenly over [0, 1), and need no table."""
    return ((number + 1) * 2**0.5 % 1 < turnover) & ((number + 1) * 3**0.5 % 1 < elapsed)


def _habitual(
    rng: np.random.Generator,
    people: _Customers,
    shops: _Merchants,
    count: int,
    first: int,
    last: int,
    skew: float,
) -> Columns:
    customer = _draw_customers(rng, people, count)
    favourite = people.favourites[customer, (rng.geometric(0.3, count) - 1) % _FAVOURITES]
    merchant = np.where(rng.random(count) < 0.85, favourite, rng.integers(len(shops.price), size=count))
    # Bursts are never skewed, so the habitual events make up their share.
    customer[rng.random(count) < skew / (1 - _SPREE_SHARE)] = 0
    merchant[rng.random(count) < skew / (1 - _SPREE_SHARE)] = 0
    hour = rng.normal(people.hour[customer], 2.5) % 24
    second = rng.integers(first, last, count) * _DAY + (hour * 3600).astype(np.int64)
    return {
        "second": second,
        "customer": customer,
        "merchant": merchant,
        "amount": shops.price[merchant] * people.spending[customer] * rng.lognormal(0, 0.35, count),
        "country": _whereabouts(people, customer, second),
        "stolen": np.zeros(count, bool),
    }


def _bursts(
    rng: np.random.Generator,
    people: _Customers,
    shops: _Merchants,
    count: int,
    first: int,
    last: int,
    stolen: bool,
) -> Columns:
    """Runs of payments minutes apart: a thief's, or a customer's own shopping spree."""
    burst = np.repeat(np.arange(count), rng.integers(2, 8 if stolen else 6, count))[:count]
    bursts = int(burst[-1]) + 1 if count else 0
    opening = np.searchsorted(burst, burst)
    customer = _draw_customers(rng, people, bursts)
    hour = rng.normal(people.hour[customer], 7 if stolen else 2) % 24
    start = (first + (_spread(rng, bursts) * (last - first)).astype(np.int64)) * _DAY + hour * 3600
    waited = np.cumsum(rng.exponential(2400, count))
    second = np.minimum(start[burst] + waited - waited[opening], last * _DAY - 1).astype(np.int64)
    customer = customer[burst]

    merchant = rng.integers(len(shops.price), size=count)
    merchant = np.where(rng.random(count) < (0.7 if stolen else 0.2), rng.choice(shops.resaleable, count), merchant)
    spending, country = people.spending[customer], _whereabouts(people, customer, second)
    if stolen:
        # A thief has a spending level and a country of their own, and often tries a small amount first.
        spending = rng.lognormal(0.55, 0.45, bursts)[burst]
        spending[(np.arange(count) == opening) & (rng.random(count) < 0.4)] *= 0.04
        elsewhere = people.country[rng.integers(len(people.country), size=bursts)]
        country = np.where((rng.random(bursts) < 0.75)[burst], elsewhere[burst], country)
    return {
        "second": second,
        "customer": customer,
        "merchant": merchant,
        "amount": shops.price[merchant] * spending * rng.lognormal(0, 0.35, count),
        "country": country,
        "stolen": np.full(count, stolen),
    }


def _draw_customers(rng: np.random.Generator, people: _Customers, count: int) -> np.ndarray:
    return np.searchsorted(people.cumulative_activity[:-1], rng.random(count))


def _whereabouts(people: _Customers, customer: np.ndarray, second: np.ndarray) -> np.ndarray:
    trip, day = np.divmod(second // _DAY + people.trip_phase[customer], people.trip_every[customer])
    abroad = (people.country[customer] + 1 + (customer + trip) % (len(_COUNTRIES) - 1)) % len(_COUNTRIES)
    return np.where(day < 6, abroad, people.country[customer])


def _table(
    rng: np.random.Generator,
    people: _Customers,
    shops: _Merchants,
    ids: np.ndarray,
    block: Columns,
    fraud: np.ndarray,
) -> pa.Table:
    taps = rng.random(len(ids)) < np.where(block["stolen"], 0.8, people.taps[block["customer"]])
    return pa.table(
        {
            "transaction_id": ids,
            "time": _times(block["second"]),
            "customer": _names("C", block["customer_id"]),
            "merchant": _names("M", block["merchant_id"]),
            "amount": np.maximum(block["amount"].round(2), 0.01),
            "category": pa.array(list(_CATEGORIES)).take(shops.category[block["merchant"]]),
            "channel": pa.array(_CHANNELS).take(np.where(shops.online[block["merchant"]], 2, taps)),
            "country": pa.array(_COUNTRIES).take(block["country"]),
            "is_fraud": fraud.astype(np.int8),
        }
    )


def _times(seconds: np.ndarray) -> pa.Array:
    return pa.array(seconds + _FIRST_SECOND, pa.timestamp("s"))


def _names(prefix: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pc.utf8_lpad(pa.array(numbers).cast(pa.string()), 5, "0"), "")
