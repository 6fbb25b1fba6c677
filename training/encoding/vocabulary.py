"""Fitting the tokenizer on the training period of the `events` table, exactly and within the memory limit."""

from duckdb import DuckDBPyConnection

from txnflow.training.config.data import DataConfig, FeaturesConfig
from txnflow.training.features.tokenizer import CategoryField, NumberField, Tokenizer, time_fields

_TAIL_BINS = 5


def fit_tokenizer(con: DuckDBPyConnection, data: DataConfig, features: FeaturesConfig, end: int) -> Tokenizer:
    """Only events before `end` are looked at."""
    numbers = [_fit_number(con, f"n{i}", name, features.bins, end) for i, name in enumerate(data.numbers)]
    categories = [_fit_category(con, f"c{i}", name, features, end) for i, name in enumerate(data.categorical)]
    gap, calendar = time_fields([*data.numbers, *data.categorical])
    unit = None
    if data.amount:
        [unit] = _quantiles(con, "nullif(abs(n0), 0)", [0.5], end) or [1.0]
    return Tokenizer(numbers=[*numbers, gap], categories=categories, calendar=calendar, amount_unit=unit)


def _fit_number(con: DuckDBPyConnection, column: str, name: str, bins: int, end: int) -> NumberField:
    # Fraud lives in the top tail, so the last bin is halved a few more times.
    shares = [i / bins for i in range(1, bins)] + [1 - 0.5**i / bins for i in range(1, _TAIL_BINS + 1)]
    found = _quantiles(con, column, [0.0, 0.25, 0.5, 0.75, 1.0, *shares], end)
    if not found:
        return NumberField(name=name, edges=[])
    least, lower, median, upper, most, *edges = found
    spread = upper / 2 - lower / 2 or most / 2 - least / 2 or 1.0
    # A value that many events share, such as a fee of zero, must not share its bin with its neighbours.
    heavy = {edge for edge in edges if edges.count(edge) > _TAIL_BINS + 1 or edge == least}
    above = {_next_value(con, column, edge, end) for edge in heavy}
    return NumberField(name=name, edges=sorted({*edges, *above} - {least}), centre=median, spread=spread)


def _next_value(con: DuckDBPyConnection, column: str, value: float, end: int) -> float:
    query = f"SELECT coalesce(min({column}), $value) FROM events WHERE time < $end AND {column} > $value"
    return con.execute(query, {"value": value, "end": end}).fetchall()[0][0] + 0.0


def _quantiles(con: DuckDBPyConnection, value: str, shares: list[float], end: int) -> list[float]:
    """By rank in a sort, which can spill to disk; `quantile_disc` cannot. Empty if there are no values."""
    values = f"SELECT {value} AS value FROM events WHERE time < $end AND {value} IS NOT NULL"
    count = con.execute(f"SELECT count(*) FROM ({values})", {"end": end}).fetchall()[0][0]
    if not count:
        return []
    ranks = [min(count, int(share * count) + 1) for share in shares]
    query = f"""SELECT rank, value FROM (SELECT row_number() OVER (ORDER BY value) AS rank, value FROM ({values}))
        WHERE rank IN (SELECT unnest($ranks))"""
    found = dict(con.execute(query, {"end": end, "ranks": ranks}).fetchall())
    return [found[rank] + 0.0 for rank in ranks]  # adding zero turns -0.0, which sorts anywhere among 0.0, into it


def _fit_category(con: DuckDBPyConnection, column: str, name: str, features: FeaturesConfig, end: int) -> CategoryField:
    frequent = con.execute(
        f"""SELECT {column} FROM events WHERE time < ? AND {column} IS NOT NULL
        GROUP BY {column} HAVING count(*) >= ? ORDER BY count(*) DESC, {column} LIMIT ?""",
        [end, features.min_count, features.max_categories],
    ).fetchall()
    return CategoryField(name=name, values=[value for (value,) in frequent], buckets=features.hash_buckets)
