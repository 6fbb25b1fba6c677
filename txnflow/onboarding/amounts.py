"""Which column is the amount, whether it is a price per unit, and whether it is in one currency."""

from itertools import product

import numpy as np
from babel.numbers import is_currency

from txnflow.data.amounts import CONVERT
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
        counts = [column for column in profiles.values() if column.is_integer and column.is_numeric]
        amount = _with_quantity(draft, money, counts)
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


def _with_quantity(draft: Draft, money: list[ColumnProfile], counts: list[ColumnProfile]) -> ColumnProfile:
    """The first of `money`, or the column that has it times a count. Without one, the count is `data.quantity`."""
    price = money[0]
    counts = [count for count in counts if count != price and not count.is_code and count.maximum > 1]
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
    """Propose the column that has the amount converted, or else `currency`. Of a few foreign rows it only warns."""
    words = set(names.words(amount.name))
    currencies = [column for column in columns if _holds_currencies(column)]
    is_converted = any(is_currency(word.upper()) for word in words) or "exchange_rate" in draft.fixed_keys
    if not currencies or is_converted or "currency" in draft.fixed_keys:
        return
    currency = min(currencies, key=lambda column: len(words ^ set(names.words(column.name))))
    for other in money if len(currencies) == 1 else ():
        # A converted column is the amount times a rate that is steady within a currency, and differs between them.
        is_conversion, gain = one(
            con,
            f"""SELECT max(wobble) < 0.1 AND max(rate) - min(rate) > 0.01, max(a) - min(a) - max(b) + min(b) FROM (
                SELECT median(a - b) AS rate, mad(a - b) AS wobble, median(a) AS a, median(b) AS b FROM (
                    SELECT currency.value, ln(abs(nullif(a.number, 0))) AS a, ln(abs(nullif(b.number, 0))) AS b
                    FROM {currency.table} currency JOIN {amount.table} a USING (position)
                    JOIN {other.table} b USING (position)
                ) GROUP BY value)""",
        )
        if is_conversion:
            marks = {*names.words(currency.name), "original", "local", "foreign"} - words
            is_original = not marks.isdisjoint(names.words(other.name))
            if gain > _CLEAR_RATE or (gain > -_CLEAR_RATE and not is_original):
                guess = f"{quoted(amount.name)} is in several currencies, and this seems to be it converted"
                draft.propose("amount", other.name, guess)
            return
    query = f"""SELECT sum(share) FILTER (value <> usual), sum(amount) FILTER (value <> usual) / sum(amount) FROM (
        SELECT upper(currency.value) AS value, count(*) / {currency.rows} AS share, sum(abs(amount.number)) AS amount,
            arg_max(upper(currency.value), count(currency.value)) OVER () AS usual
        FROM {currency.table} currency JOIN {amount.table} amount USING (position) GROUP BY 1)"""
    share, amount_share = one(con, query)
    if share and share >= 0.01:
        draft.propose("currency", currency.name, "remove it if the amounts are all converted already")
    if amount_share:
        stake = f"{quoted(currency.name)} has other than the usual one for {amount_share:.0%} of their sum"
        draft.warnings.append(f"The amounts are in several currencies: {stake}. {CONVERT}")


def _holds_currencies(column: ColumnProfile) -> bool:
    values = {value.upper() for value in column.value_counts or [column.example]}
    is_named = names.mentions(column.name, names.CURRENCY) and column.is_key and not column.is_flag
    has_several = len(values) > 1 or 12 < column.distinct < 200
    return has_several and (is_named or all(map(is_currency, values)))
