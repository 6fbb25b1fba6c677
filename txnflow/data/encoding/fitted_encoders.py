"""What is fitted to the training period's events: the tokenizer, the attributes, and the plan of aggregates."""

import math
from dataclasses import dataclass

import numpy as np

from txnflow.config import Config
from txnflow.config.data import Column, DataConfig, FeaturesConfig
from txnflow.data.database import one
from txnflow.data.encoding.label_times import hash_sql
from txnflow.data.shards import Shards
from txnflow.features.aggregate_plan import AggregatePlan
from txnflow.features.attributes import AttributeEncoder
from txnflow.features.periods import DAY, Periods
from txnflow.features.tokenizer import CategoryField, NumberField, TextField, Tokenizer

_BUSY_EVENTS = 10
_BUSY_SHARE = 0.002
"""A group is busy if it has more than both, in a day."""
_PAYEES_SHARE = 0.01
"""A counterparty is an entity too if it has another entity's id in more than this share of the training events."""
_CELLS_BETWEEN_QUARTILES = 1024


def fit_tokenizer(events: Shards, data: DataConfig, settings: FeaturesConfig) -> Tokenizer:
    numbers = [NumberField.fit(name, _Column(events, f"n{i}"), settings.bins) for i, name in enumerate(data.numbers)]
    if data.amount_multipliers:
        numbers[0] = numbers[0].model_copy(update={"factors": data.amount_multipliers})
    categories = [
        CategoryField.fit(name, _Column(events, f"c{i}"), settings) for i, name in enumerate(data.categorical)
    ]
    texts = [TextField.fit(name, _Column(events, f"x{i}"), settings) for i, name in enumerate(data.text)]
    unit = None
    if data.amount:
        [unit] = quantiles(events, "nullif(abs(n0), 0)", [0.5]) or [1.0]
    return Tokenizer.of(numbers, categories, unit, data.timezone, texts)


def fit_aggregate_plan(events: Shards, config: Config, periods: Periods) -> AggregatePlan:
    span = periods.validation_start - periods.start
    count = events.count()

    def is_an_entity_too(alias: str) -> bool:
        # Two lists that are both numbered from 1 overlap by chance.
        paid = events.shuffle(
            f"""SELECT DISTINCT hash(entity) AS hashed, 0 AS paid FROM events UNION ALL
            SELECT hash({alias}), count(*) FROM events WHERE {alias} <> entity
            GROUP BY {alias} HAVING NOT regexp_full_match({alias}, '[0-9]{{1,6}}')""",
            "SELECT sum(paid) AS paid FROM events WHERE hashed IN (SELECT hashed FROM events WHERE paid = 0)",
        )
        return (one(events.con, f"SELECT sum(paid) FROM {paid}")[0] or 0) > _PAYEES_SHARE * count

    busy = max(_BUSY_EVENTS, _BUSY_SHARE * count * DAY / span)
    # It moves in doubling steps, so that another day's events seldom change earlier features.
    busy = _BUSY_EVENTS * 2 ** round(math.log2(busy / _BUSY_EVENTS))
    payees = [index for index in range(len(config.data.counterparties)) if is_an_entity_too(f"p{index}")]
    return AggregatePlan(began=periods.start, filled=span // 2, busy=round(busy, 1), payees=payees)


def fit_attributes(rows: Shards, columns: list[Column], settings: FeaturesConfig) -> AttributeEncoder:
    return AttributeEncoder(
        numbers=[NumberField.fit(c.name, _Column(rows, c.alias), bins=2) for c in columns if c.is_number],
        categories=[CategoryField.fit(c.name, _Column(rows, c.alias), settings) for c in columns if not c.is_number],
    )


@dataclass(frozen=True)
class _Column:
    """The `ColumnStatistics` of one column of the training rows."""

    rows: Shards
    alias: str

    def quantiles(self, shares: list[float]) -> list[float]:
        return quantiles(self.rows, self.alias, shares)

    def next_value(self, value: float) -> float:
        least = self.rows.map(f"SELECT min({self.alias}) AS value FROM events WHERE {self.alias} > {_double(value)}")
        return one(self.rows.con, f"SELECT coalesce(min(value), ?) FROM {least}", [value])[0] + 0.0

    def most_frequent(self, count: int, min_count: int) -> list[str]:
        top = f"ORDER BY n DESC, value LIMIT {count}"
        counted = self.rows.shuffle(
            f"""SELECT {self.alias} AS value, hash({self.alias}) AS hashed, count(*) AS size
            FROM events WHERE {self.alias} IS NOT NULL GROUP BY {self.alias}""",
            f"SELECT value, sum(size) AS n FROM events GROUP BY value HAVING n >= {min_count} {top}",
        )
        return [value for (value,) in self.rows.con.sql(f"SELECT value FROM {counted} {top}").fetchall()]

    def sample(self, count: int) -> dict[str, int]:
        first = f"ORDER BY draw, value LIMIT {count}"
        draw = hash_sql(f"concat_ws(' ', entity, time, {self.alias})")
        by_shard = self.rows.map(
            f"SELECT {self.alias} AS value, {draw} AS draw FROM events WHERE {self.alias} IS NOT NULL {first}"
        )
        counts = f"SELECT value, count(*) FROM (FROM {by_shard} {first}) GROUP BY value ORDER BY value"
        return dict(self.rows.con.sql(counts).fetchall())


def quantiles(rows: Shards, value: str, shares: list[float]) -> list[float]:
    """Exact, and empty if there are no values. Values are counted in cells, and singly only where a quantile lies."""
    values = rows.select(f"SELECT ({value})::DOUBLE + 0.0 AS value FROM events WHERE {value} IS NOT NULL")  # no -0.0
    sample = values.map("FROM events LIMIT 500")
    (quartiles,) = one(rows.con, f"SELECT quantile_disc(DISTINCT value, [0.25, 0.75]) FROM {sample}")
    if not quartiles:
        return []
    cell = f"floor(value / {_double(max((quartiles[1] - quartiles[0]) / _CELLS_BETWEEN_QUARTILES, 1e-200))}) + 0.0"

    def count_by(key: str, condition: str) -> tuple[np.ndarray, np.ndarray]:
        by_shard = values.map(f"SELECT {key} AS key, count(*) AS n FROM events WHERE {condition} GROUP BY key")
        totals = rows.con.sql(f"SELECT key, sum(n)::BIGINT AS n FROM {by_shard} GROUP BY key ORDER BY key").fetchnumpy()
        return totals["key"], totals["n"]

    cells, counts = count_by(cell, "true")
    ranks = np.minimum(counts.sum(), (np.array(shares) * counts.sum()).astype(np.int64) + 1)
    places = counts.cumsum().searchsorted(ranks)
    distinct, value_counts = count_by("value", f"{cell} IN ({', '.join(map(_double, np.unique(cells[places])))})")
    skipped = np.where(np.isin(np.arange(len(cells)), places), 0, counts).cumsum()[places]
    return distinct[value_counts.cumsum().searchsorted(ranks - skipped)].tolist()


def _double(value: float) -> str:
    return f"'{float(value)!r}'::DOUBLE"
