"""The amount as a product of a price, a quantity and an exchange rate, and the currencies that it is in."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from babel.numbers import get_currency_symbol

from txnflow.config import Config
from txnflow.config.data import DataConfig
from txnflow.config.values import same_column
from txnflow.data.database import one
from txnflow.data.headers import quoted
from txnflow.data.parsing.numbers import LARGEST
from txnflow.data.shards import Shards
from txnflow.data.table import Table
from txnflow.errors import DataError

CURRENCIES = "currencies"
"""The key in a table's formats of the currencies that its amounts are in, with `|` between, unless it converts them."""
CONVERT = "Convert them with data.exchange_rate, or keep one with data.where."
_TOO_LARGE = f"has an amount beyond {LARGEST:g}. Correct it"


def multiply_amount(table: Table, events: Shards, data: DataConfig) -> Shards:
    """Add the columns that hold the amount, from its factors. It is missing where the price or the quantity is."""
    if not data.amount_factors:
        return events
    product = " * ".join(factor.alias for factor in data.amount_factors)
    if data.exchange_rate:
        _refuse_rows(table, events, "price IS NOT NULL AND NOT coalesce(rate > 0, false)", _missing_rate(data))
    _refuse_rows(table, events, f"abs({product}) >= {LARGEST}", _TOO_LARGE)
    amounts = ", ".join(f"{product} + 0.0 AS {column.alias}" for column in data.columns if data.is_product(column))
    return events.persist(f"SELECT *, {amounts} FROM events")


def product_of(data: DataConfig, values: Mapping[str, Any]) -> float | None:
    """`multiply_amount` for one event of a request, given its `source_columns` by alias."""
    factors = [values[factor.alias] for factor in data.amount_factors]
    return None if None in factors else math.prod(factors) + 0.0


def amount_problem(data: DataConfig, values: Mapping[str, Any], model_formats: Mapping[str, str]) -> str | None:
    """What would refuse that event in a file. It completes a sentence about the event."""
    if data.exchange_rate and values["price"] is not None and (values["rate"] or 0) <= 0:
        return _missing_rate(data)
    if abs(product_of(data, values) or 0) >= LARGEST:
        return _TOO_LARGE
    return foreign_currency(values.get("currency"), model_formats)


def _missing_rate(data: DataConfig) -> str:
    return (
        f"has no exchange rate above zero in column {quoted(data.exchange_rate)}. Give each currency a rate from its "
        "first event on, and the currency that they are converted to the rate 1"
    )


def _refuse_rows(table: Table, events: Shards, condition: str, problem: str) -> None:
    """They are never skipped, since that would drop a whole currency unnoticed."""
    by_shard = events.map(f"SELECT count(*) AS n, min(position) AS position FROM events WHERE {condition}")
    count, position = one(table.con, f"SELECT sum(n), min(position) FROM {by_shard}")
    if count:
        others = f", like {count - 1:,} more," if count > 1 else ""
        raise DataError(f"{table.place(position)}: the event{others} {problem}.")


def find_currencies(events: Shards, data: DataConfig, signs: Collection[str]) -> list[str]:
    """The values of `data.currency`, or else the `signs` that are written in the amounts, if there are several."""
    if data.exchange_rate:
        return []
    if not data.currency:
        symbols = {get_currency_symbol(sign, "en").removeprefix("US") for sign in signs}
        return sorted(signs) if len(symbols) > 1 else []
    by_shard = events.map("SELECT DISTINCT upper(currency) AS code FROM events WHERE currency IS NOT NULL")
    return [code for (code,) in events.con.execute(f"SELECT DISTINCT code FROM {by_shard} ORDER BY 1").fetchall()]


def currencies_of(formats: Mapping[str, str]) -> list[str]:
    return formats[CURRENCIES].split("|") if CURRENCIES in formats else []


def foreign_currency(currency: str | None, model_formats: Mapping[str, str]) -> str | None:
    """Why a model that was trained on one currency cannot score this one. Completes a sentence about an event."""
    trained = currencies_of(model_formats)
    if currency is None or len(trained) != 1 or currency.upper() in trained:
        return None
    return f"is in {quoted(currency)}, and the model knows only amounts in {quoted(trained[0])}. Convert it"


def refuse_sums_over_currencies(config: Config, formats: Mapping[str, str]) -> None:
    data = config.data
    currencies = currencies_of(formats)
    settings = ["evaluate.costs"] if config.evaluate.costs else []
    for name, target in config.targets.items():
        has_one_currency = any(same_column(key, data.currency) and not rest for key, (_, *rest) in target.where.items())
        if target.column and same_column(target.column, data.amount) and not has_one_currency:
            settings.append(f"targets.{name}")
    if len(currencies) > 1 and settings:
        listed = ", ".join(map(quoted, currencies[:5]))
        raise DataError(f"{settings[0]} would add up or compare amounts in several currencies ({listed}). {CONVERT}")
