"""Which column is the amount, whether it is a price per unit, and whether it is in one currency."""

from itertools import product

import numpy as np
from babel.numbers import is_currency

from txnflow.data.database import Connection, one
from txnflow.data.headers import quoted
from txnflow.onboarding import names
from txnflow.onboarding.draft import Draft
from txnflow.onboarding.sample import ColumnProfile

_NOT_THE_AMOUNT = (
    f"{names.OTHER_AMOUNT} {names.OUTCOME} {names.SCORE} {names.QUANTITY} {names.CALENDAR} {names.IDENTIFIER} code type"
)
# Two currencies are told apart by their amounts alone if a typical one differs by this much, as a logarithm.
_CLEAR_RATE = 0.7


def propose_amount(draft: Draft, con: Connection, profiles: dict[str, ColumnProfile]) -> None:
    columns = draft.unassigned(profiles)
    candidates = [column for column in columns if not names.mentions(column.name, _NOT_THE_AMOUNT)]
    all_money = [column for column in candidates if column.is_numeric and (_is_named(column) or column.is_money)]
    money = [column for column in all_money if not any(_is_side_charge(column, other) for other in all_money)]
    money.sort(key=lambda column: (not _is_plain(column), not _is_named(column), column.rank(names.AMOUNT)))
    if "amount" in draft.fixed_keys:
        money = all_money = [profiles[name] for name in draft.columns("amount")]
    elif money[1:] and not _is_named(money[0]):
        money = [column for column in money if column.number_format.currencies]
    if money:
        amount = _with_quantity(draft, money, [column for column in profiles.values() if _may_be_quantity(column)])
        _propose_currency(draft, con, amount, all_money, list(profiles.values()))
        rivals = [column for column in money if column != amount and (_is_named(column) or not _is_plain(amount))]
        doubt = "its name may mean something else" if _is_named(amount) else "no name says so; it looks like money"
        draft.choose("amount", [amount, *rivals], None if _is_plain(amount) else doubt)
        if not amount.is_complete:
            draft.mark_guess("amount", f"it is missing in {1 - amount.present / amount.rows:.0%} of the rows")
    if "amount" in draft.fixed_keys:
        return

    texts = [column for column in candidates if not column.is_numeric and column.shares["digit"] > 0.5]
    texts = [column for column in texts if _is_named(column) or (not money and column.shares["money"] > 0.5)]
    likeliest = min([*money, *texts], key=lambda column: column.rank(names.AMOUNT), default=None)
    others = [column for column in columns if column.is_numeric and not column.value_counts and not column.is_code]
    if likeliest and likeliest in texts:
        draft.mark_guess("amount", f"{quoted(likeliest.name)} could be the amount too")
        draft.warnings.append(
            f"Column {quoted(likeliest.name)} may be the amount, but {quoted(likeliest.unreadable_example)} cannot "
            "be read as a number. Export it as plain numbers, such as -1234.50, and name it in data.amount."
        )
    elif others and not money:
        listed = ", ".join(quoted(column.name) for column in sorted(others, key=_is_named, reverse=True)[:3])
        draft.warnings.append(f"No amount was found; {listed} could be one. If so, name it in data.amount.")


def _is_named(column: ColumnProfile) -> bool:
    return names.mentions(column.name, names.AMOUNT)


def _is_plain(column: ColumnProfile) -> bool:
    is_plain = names.is_just(column.name, names.AMOUNT, f"{names.EVENT} grand gesamt")
    return is_plain and not names.mentions(column.name, names.PRICE)


def _is_side_charge(part: ColumnProfile, whole: ColumnProfile) -> bool:
    """Whether a column is a small part of another, as a tip is. An unnamed balance is larger too, but unrelated."""
    both = np.isfinite(part.numbers * whole.numbers)
    small, large = (abs(column.numbers[both]) for column in (part, whole))
    if _is_plain(part) or (part.is_fractional and whole.is_integer) or (2 * small < large).sum() <= 0.8 * both.sum():
        return False
    return _is_named(whole) or bool(part.value_counts) or np.mean(small == 0) > 0.25 or part.growth_with(whole) > 0.5


def _may_be_quantity(column: ColumnProfile) -> bool:
    is_count = column.is_integer or names.mentions(column.name, names.QUANTITY)
    return is_count and column.is_numeric and not column.is_code and column.maximum > 1


def _with_quantity(draft: Draft, money: list[ColumnProfile], counts: list[ColumnProfile]) -> ColumnProfile:
    """The first of `money`, or the column that has it times a count. Without one, the count is `data.quantity`."""
    price = money[0]
    counts = [count for count in counts if count != price]
    for total, factor in product(money[1:], counts):
        if np.isclose(price.numbers * factor.numbers, total.numbers, rtol=0.01)[factor.numbers > 1].mean() > 0.9:
            return total
    is_price = names.mentions(price.name, f"{names.PRICE} unit")
    count = min(counts, key=lambda count: (count.rank(names.QUANTITY)[0], count.minimum != 1), default=None)
    if not count or "quantity" in draft.fixed_keys or names.mentions(price.name, "total"):
        return price
    is_quantity = names.mentions(count.name, names.QUANTITY)
    # Cheap things are bought in larger numbers, so even a line's total grows less than in proportion.
    growth = price.growth_with(count)
    evidence = f"{quoted(price.name)} does not grow with {quoted(count.name)}, like a price per unit"
    if is_price and is_quantity and growth < 0.2:
        draft.propose("quantity", count.name, f"{evidence}, so the amount is their product")
    elif (is_quantity or (is_price and count.minimum == 1)) and growth < (0.6 if is_price else 0.2):
        draft.warnings.append(f"{evidence}. If the amount is their product, set data.quantity.")
    return price


def _propose_currency(
    draft: Draft, con: Connection, amount: ColumnProfile, money: list[ColumnProfile], columns: list[ColumnProfile]
) -> None:
    """Propose the column that has the amount converted, or its rate, or else `currency`."""
    words = set(names.words(amount.name))
    currencies = [column for column in columns if _holds_currencies(column)]
    currencies = [column for column in currencies if column.distinct > 1] or currencies
    is_converted = any(is_currency(word.upper()) for word in words) or draft.data.get("exchange_rate")
    if not currencies or is_converted or "currency" in draft.fixed_keys:
        return
    currency = min(currencies, key=lambda column: len(words ^ set(names.words(column.name))))
    for other in money if len(currencies) == 1 else ():
        if (gain := _conversion_gain(con, currency, amount, other, "other.number")) is not None:
            marks = {*names.words(currency.name), "original", "local", "foreign"} - words
            is_original = not marks.isdisjoint(names.words(other.name))
            if gain > _CLEAR_RATE or (gain > -_CLEAR_RATE and not is_original):
                guess = f"{quoted(amount.name)} is in several currencies, and this seems to be it converted"
                draft.propose("amount", other.name, guess)
            return
    guess = "remove it if the amounts are all converted already"
    for rate in (column for column in columns if column.is_fractional and column.minimum > 0):
        gain = _conversion_gain(con, currency, amount, rate, "amount.number * other.number")
        if (gain or 0) > _CLEAR_RATE and rate.present == rate.rows and "exchange_rate" not in draft.fixed_keys:
            draft.propose("exchange_rate", rate.name, "times this, the amounts are alike in all currencies")
            draft.drop_field(rate.name, "only data.exchange_rate reads it")
            return
        if gain is not None:  # It may be the inverse, and near parity the amounts cannot show that.
            guess += f"; if the amount times {quoted(rate.name)} converts it, name that in exchange_rate"
    draft.propose("currency", currency.name, guess)


def _conversion_gain(
    con: Connection, currency: ColumnProfile, amount: ColumnProfile, other: ColumnProfile, converted: str
) -> float | None:
    """How much closer together the currencies' typical amounts are once `converted`, as a logarithm.

    None unless that multiplies them by a rate that is steady within a currency, and differs between them.
    """
    is_conversion, gain = one(
        con,
        f"""SELECT max(wobble) < 0.1 AND max(rate) - min(rate) > 0.01, max(a) - min(a) - max(b) + min(b) FROM (
            SELECT median(a - b) AS rate, mad(a - b) AS wobble, median(a) AS a, median(b) AS b FROM (
                SELECT currency.value, ln(abs(nullif(amount.number, 0))) AS a, ln(abs(nullif({converted}, 0))) AS b
                FROM {currency.table} currency JOIN {amount.table} amount USING (position)
                JOIN {other.table} other USING (position)
            ) GROUP BY value)""",
    )
    return gain if is_conversion else None


def _holds_currencies(column: ColumnProfile) -> bool:
    is_named = names.mentions(column.name, names.CURRENCY) and column.is_key and not column.is_flag
    return column.shares["currency"] == 1 or (is_named and 0 < column.distinct < 200)
