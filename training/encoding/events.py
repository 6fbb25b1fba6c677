"""From the `events` table to its tokenizer, and to its rows in the order in which they are encoded."""

from dataclasses import dataclass

import pyarrow as pa

from txnflow.training.config.data import Column, DataConfig, FeaturesConfig
from txnflow.training.encoding.labelling import cleared_at, fraud_at, hash_sql
from txnflow.training.features.attributes import Attributes
from txnflow.training.features.filling import BATCH_ROWS
from txnflow.training.features.periods import DAY, NEVER, Periods, microseconds
from txnflow.training.features.standing import ContextPlan
from txnflow.training.features.tokenizer import CategoryField, NumberField, Tokenizer, time_fields
from txnflow.training.sources.database import Connection, one

_TAIL_BINS = 5
_BUSY_EVENTS, _BUSY_SHARE = 10, 0.002
"""A group is busy if it has more than both, in a day."""
_PAYEES_SHARE = 0.01


def fit_tokenizer(
    con: Connection, data: DataConfig, features: FeaturesConfig, end: int, table: str = "events"
) -> Tokenizer:
    """Only events before `end` are looked at."""
    rows = f"(FROM {table} WHERE time < {end})"
    numbers = [_fit_number(con, f"n{i}", name, features.bins, rows) for i, name in enumerate(data.numbers)]
    categories = [_fit_category(con, f"c{i}", name, features, rows) for i, name in enumerate(data.categorical)]
    gap, calendar = time_fields([*data.numbers, *data.categorical], data.timezone if features.version > 1 else None)
    unit = None
    if data.amount:
        [unit] = _quantiles(con, "nullif(abs(n0), 0)", [0.5], rows) or [1.0]
    return Tokenizer(numbers=[*numbers, gap], categories=categories, calendar=calendar, amount_unit=unit)


def plan_context(con: Connection, data: DataConfig, periods: Periods, rows: str) -> ContextPlan:
    """`rows` is the training period, as a query in brackets."""
    span, (events,) = periods.validation_start - periods.start, one(con, f"SELECT count(*) FROM {rows}")

    def is_an_entity_too(party: str) -> bool:
        # Two lists that are both numbered from 1 overlap by chance.
        both = f"{party} IN (SELECT entity FROM {rows}) AND {party} <> entity"
        query = f"SELECT count_if({both} AND NOT regexp_full_match({party}, '[0-9]{{1,6}}')) FROM {rows}"
        return (one(con, query)[0] or 0) > _PAYEES_SHARE * events

    return ContextPlan(
        began=periods.start,
        filled=span // 2,
        busy=round(max(_BUSY_EVENTS, _BUSY_SHARE * events * DAY / span), 1),
        payees=[index for index in range(len(data.counterparties)) if is_an_entity_too(f"p{index}")],
    )


def fit_attributes(con: Connection, columns: list[Column], features: FeaturesConfig, rows: str) -> Attributes:
    """`rows` is a table, or a query in brackets."""
    return Attributes(
        numbers=[_fit_number(con, c.alias, c.name, 2, rows) for c in columns if c.is_number],
        categories=[_fit_category(con, c.alias, c.name, features, rows) for c in columns if not c.is_number],
    )


def _fit_number(con: Connection, column: str, name: str, bins: int, rows: str) -> NumberField:
    # Fraud lives in the top tail, so the last bin is halved a few more times.
    shares = [i / bins for i in range(1, bins)] + [1 - 0.5**i / bins for i in range(1, _TAIL_BINS + 1)]
    found = _quantiles(con, column, [0.0, 0.25, 0.5, 0.75, 1.0, *shares], rows)
    if not found:
        return NumberField(name=name, edges=[])
    least, lower, median, upper, most, *edges = found
    spread = upper / 2 - lower / 2 or most / 2 - least / 2 or 1.0
    # A value that many events share, such as a fee of zero, must not share its bin with its neighbours.
    heavy = {edge for edge in edges if edges.count(edge) > _TAIL_BINS + 1 or edge == least}
    above = {_next_value(con, column, edge, rows) for edge in heavy}
    return NumberField(name=name, edges=sorted({*edges, *above} - {least}), centre=median, spread=spread)


def _next_value(con: Connection, column: str, value: float, rows: str) -> float:
    query = f"SELECT coalesce(min({column}), $value) FROM {rows} WHERE {column} > $value"
    return one(con, query, {"value": value})[0] + 0.0


def _quantiles(con: Connection, value: str, shares: list[float], rows: str) -> list[float]:
    """By rank in a sort, which can spill to disk; `quantile_disc` cannot. Empty if there are no values."""
    values = f"SELECT {value} AS value FROM {rows} WHERE {value} IS NOT NULL"
    (count,) = one(con, f"SELECT count(*) FROM ({values})")
    if not count:
        return []
    ranks = [min(count, int(share * count) + 1) for share in shares]
    query = f"""SELECT rank, value FROM (SELECT row_number() OVER (ORDER BY value) AS rank, value FROM ({values}))
        WHERE rank IN (SELECT unnest($ranks))"""
    found = dict(con.execute(query, {"ranks": ranks}).fetchall())
    return [found[rank] + 0.0 for rank in ranks]  # adding zero turns -0.0, which sorts anywhere among 0.0, into it


def _fit_category(con: Connection, column: str, name: str, features: FeaturesConfig, rows: str) -> CategoryField:
    frequent = con.execute(
        f"""SELECT {column} FROM {rows} WHERE {column} IS NOT NULL
        GROUP BY {column} HAVING count(*) >= ? ORDER BY count(*) DESC, {column} LIMIT ?""",
        [features.min_count, features.max_categories],
    ).fetchall()
    return CategoryField(name=name, values=[value for (value,) in frequent], buckets=features.hash_buckets)


@dataclass(frozen=True)
class Selection:
    """Which events to encode and what may be known of their labels. The defaults are those of scoring."""

    end: int = NEVER
    """Events from this time on are left out."""
    as_of: int = NEVER
    """Verdicts from this time on are not known."""
    labels: str = "label, NULL::TINYINT AS target"
    """A select list of `label` and `target`."""
    in_context: str = "true"
    """A condition on the events whose labels enter context."""
    wanted: str = "true"
    """A condition on the events that get context."""
    also_kept: tuple[str, ...] = ("position",)
    """In events.parquet. Prepare keeps nothing that depends on the order of the source's rows."""


def category_hashes(data: DataConfig) -> list[str]:
    return [f"{hash_sql(f'c{index}')} AS hash{index}" for index in range(len(data.categorical))]


def ordered_events(con: Connection, data: DataConfig, selection: Selection) -> pa.RecordBatchReader:
    """By entity, time, then id; with their hashes, and the times at which their verdicts become known."""
    delay = microseconds(data.label_delay)

    def known(verdict: str, counts: str = selection.in_context) -> str:
        return f"CASE WHEN {counts} AND {verdict} < {selection.as_of} THEN {verdict} ELSE {NEVER} END"

    # These hashes are only compared with each other, and never stored.
    named = enumerate(["entity", *(f"p{index}" for index in range(len(data.counterparties)))])
    keys = [f"CASE WHEN {name} IS NULL THEN 0 ELSE hash({name}) END::UBIGINT AS key{index}" for index, name in named]
    # Ordering ids by length first puts whole numbers in numeric order, whatever the other ids look like.
    query = f"""
        SELECT {", ".join(["id", "position", "entity", "time", *data.field_columns, *category_hashes(data), *keys])},
            {hash_sql("entity")} AS entity_hash,
            {known(cleared_at(delay))} AS cleared_at,
            {known(fraud_at(delay))} AS fraud_at,
            {known(fraud_at(delay), "true")} AS reported,
            ({selection.wanted})::UTINYINT AS wanted,
            {selection.labels}
        FROM events WHERE time < {selection.end}
        ORDER BY entity, time, length(id), id"""
    return con.sql(query).to_arrow_reader(BATCH_ROWS)
