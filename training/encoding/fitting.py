"""What is fitted to the training period's events: the tokenizer, the attributes, and the plan of their context."""

import math

import numpy as np

from txnflow.training.config import Config
from txnflow.training.config.data import Column, DataConfig, FeaturesConfig
from txnflow.training.features.attributes import Attributes
from txnflow.training.features.periods import DAY, Periods
from txnflow.training.features.standing import ContextPlan
from txnflow.training.features.tokenizer import CategoryField, NumberField, Tokenizer, time_fields
from txnflow.training.sources.database import one
from txnflow.training.sources.pieces import Pieces

_TAIL_BINS = 5
_BUSY_EVENTS, _BUSY_SHARE = 10, 0.002
"""A group is busy if it has more than both, in a day."""
_PAYEES_SHARE = 0.01
_CELLS_BETWEEN_QUARTILES = 1024


def fit_tokenizer(events: Pieces, data: DataConfig, features: FeaturesConfig) -> Tokenizer:
    numbers = [_fit_number(events, f"n{i}", name, features.bins) for i, name in enumerate(data.numbers)]
    categories = [_fit_category(events, f"c{i}", name, features) for i, name in enumerate(data.categorical)]
    gap, calendar = time_fields([*data.numbers, *data.categorical], data.timezone)
    unit = None
    if data.amount:
        [unit] = quantiles(events, "nullif(abs(n0), 0)", [0.5]) or [1.0]
    return Tokenizer(numbers=[*numbers, gap], categories=categories, calendar=calendar, amount_unit=unit)


def plan_context(events: Pieces, config: Config, periods: Periods) -> ContextPlan:
    span, count = periods.validation_start - periods.start, events.count()

    def is_an_entity_too(party: str) -> bool:
        # Two lists that are both numbered from 1 overlap by chance.
        paid = events.regrouped(
            f"""SELECT DISTINCT hash(entity) AS hashed, 0 AS paid FROM events UNION ALL
            SELECT hash({party}), count(*) FROM events WHERE {party} <> entity
            GROUP BY {party} HAVING NOT regexp_full_match({party}, '[0-9]{{1,6}}')""",
            "SELECT sum(paid) AS paid FROM events WHERE hashed IN (SELECT hashed FROM events WHERE paid = 0)",
        )
        return (one(events.con, f"SELECT sum(paid) FROM {paid}")[0] or 0) > _PAYEES_SHARE * count

    busy = max(_BUSY_EVENTS, _BUSY_SHARE * count * DAY / span)
    # It moves in doubling steps, so that another day's events seldom change earlier features.
    busy = _BUSY_EVENTS * 2 ** round(math.log2(busy / _BUSY_EVENTS))
    payees = [index for index in range(len(config.data.counterparties)) if is_an_entity_too(f"p{index}")]
    return ContextPlan(began=periods.start, filled=span // 2, busy=round(busy, 1), payees=payees)


def fit_attributes(rows: Pieces, columns: list[Column], features: FeaturesConfig) -> Attributes:
    return Attributes(
        numbers=[_fit_number(rows, c.alias, c.name, 2) for c in columns if c.is_number],
        categories=[_fit_category(rows, c.alias, c.name, features) for c in columns if not c.is_number],
    )


def _fit_number(rows: Pieces, column: str, name: str, bins: int) -> NumberField:
    # Fraud lives in the top tail, so the last bin is halved a few more times.
    shares = [i / bins for i in range(1, bins)] + [1 - 0.5**i / bins for i in range(1, _TAIL_BINS + 1)]
    found = quantiles(rows, column, [0.0, 0.25, 0.5, 0.75, 1.0, *shares])
    if not found:
        return NumberField(name=name, edges=[])
    least, lower, median, upper, most, *edges = found
    spread = upper / 2 - lower / 2 or most / 2 - least / 2 or 1.0
    # A value that many events share, such as a fee of zero, must not share its bin with its neighbours.
    heavy = {edge for edge in edges if edges.count(edge) > _TAIL_BINS + 1 or edge == least}
    above = {_next_value(rows, column, edge) for edge in heavy}
    return NumberField(name=name, edges=sorted({*edges, *above} - {least}), centre=median, spread=spread)


def _next_value(rows: Pieces, column: str, value: float) -> float:
    found = rows.each(f"SELECT min({column}) AS value FROM events WHERE {column} > {_double(value)}")
    return one(rows.con, f"SELECT coalesce(min(value), ?) FROM {found}", [value])[0] + 0.0


def quantiles(rows: Pieces, value: str, shares: list[float]) -> list[float]:
    """Exact, and empty if there are no values. They are counted in cells, and one by one only in those that matter."""
    values = rows.select(f"SELECT ({value})::DOUBLE + 0.0 AS value FROM events WHERE {value} IS NOT NULL")  # no -0.0
    some = values.each("FROM events LIMIT 500")
    (quartiles,) = one(rows.con, f"SELECT quantile_disc(DISTINCT value, [0.25, 0.75]) FROM {some}")
    if not quartiles:
        return []
    cell = f"floor(value / {_double(max((quartiles[1] - quartiles[0]) / _CELLS_BETWEEN_QUARTILES, 1e-200))}) + 0.0"

    def counted(what: str, condition: str) -> tuple[np.ndarray, np.ndarray]:
        each = values.each(f"SELECT {what} AS key, count(*) AS n FROM events WHERE {condition} GROUP BY key")
        found = rows.con.sql(f"SELECT key, sum(n)::BIGINT AS n FROM {each} GROUP BY key ORDER BY key").fetchnumpy()
        return found["key"], found["n"]

    cells, counts = counted(cell, "true")
    ranks = np.minimum(counts.sum(), (np.array(shares) * counts.sum()).astype(np.int64) + 1)
    places = counts.cumsum().searchsorted(ranks)
    distinct, their_counts = counted("value", f"{cell} IN ({', '.join(map(_double, np.unique(cells[places])))})")
    passed_over = np.where(np.isin(np.arange(len(cells)), places), 0, counts).cumsum()[places]
    return distinct[their_counts.cumsum().searchsorted(ranks - passed_over)].tolist()


def _double(value: float) -> str:
    return f"'{float(value)!r}'::DOUBLE"


def _fit_category(rows: Pieces, column: str, name: str, features: FeaturesConfig) -> CategoryField:
    most_frequent = f"ORDER BY n DESC, value LIMIT {features.max_categories}"
    found = rows.regrouped(
        f"""SELECT {column} AS value, hash({column}) AS hashed, count(*) AS own
        FROM events WHERE {column} IS NOT NULL GROUP BY {column}""",
        f"SELECT value, sum(own) AS n FROM events GROUP BY value HAVING n >= {features.min_count} {most_frequent}",
    )
    frequent = rows.con.sql(f"SELECT value FROM {found} {most_frequent}").fetchall()
    return CategoryField(name=name, values=[value for (value,) in frequent], buckets=features.hash_buckets)
