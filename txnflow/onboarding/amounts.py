"""Which column is the amount."""

from txnflow.data.headers import quoted
from txnflow.onboarding import names
from txnflow.onboarding.draft import Draft
from txnflow.onboarding.sample import Facts

_SOMETHING_ELSE = f"{names.OTHER_AMOUNT} {names.OUTCOME} {names.SCORE} {names.IDENTIFIER} {names.CALENDAR} code type"


def propose_amount(draft: Draft, free: dict[str, Facts]) -> None:
    """By its name, else by its look. Where none is found, say which column could be it."""
    if "amount" in draft.given:
        return
    fitting = {name: column for name, column in free.items() if not names.mentions(name, _SOMETHING_ELSE)}
    numbers = [name for name, column in fitting.items() if column.numbers > 0.9]
    named = [name for name in numbers if names.mentions(name, names.AMOUNT)]
    with_sign = [name for name in numbers if free[name].marks.currencies]
    with_cents = [name for name in numbers if free[name].fractional and free[name].shapes["cents"] == 1]
    if chosen := names.best(named, names.AMOUNT):
        is_plain = names.mentions(chosen, names.PLAIN_AMOUNT) or names.only(chosen, f"{names.AMOUNT} {names.EVENT}")
        draft.propose("amount", chosen, None if is_plain else "its name may mean something else")
        if rival := names.best([name for name in named if name != chosen], names.AMOUNT):
            draft.doubt("amount", f"{quoted(rival)} could be the amount too")
    elif chosen := next(iter(with_sign), None):
        draft.propose("amount", chosen, "chosen for its currency sign")

    texts = [name for name, column in fitting.items() if name not in numbers and column.shapes["digit"] > 0.5]
    unread = names.best([*named, *texts], names.AMOUNT)
    if not unread and not chosen:
        unread = next((name for name in texts if free[name].shapes["money"] > 0.5), None)
    if unread in texts:
        draft.doubt("amount", f"{quoted(unread)} could be the amount too")
        draft.warnings.append(
            f"Column {quoted(unread)} may be the amount, but {quoted(free[unread].odd)} cannot be read as a number. "
            "Export it as plain numbers, such as -1234.50, and name it in data.amount."
        )
    elif not chosen and len(with_cents) == 1:
        chosen = with_cents[0]
        draft.propose("amount", chosen, "no name suggests an amount; this column has two decimals")
    elif not chosen and (others := [n for n, column in free.items() if _could_be_money(column)]):
        listed = ", ".join(map(quoted, sorted(others, key=lambda name: not names.mentions(name, names.AMOUNT))[:3]))
        draft.warnings.append(f"No amount was found; {listed} could be one. If so, name it in data.amount.")
    if chosen and not (column := free[chosen]).complete:
        draft.doubt("amount", f"it is missing in {1 - column.present / column.rows:.0%} of the rows")


def _could_be_money(column: Facts) -> bool:
    return column.numbers > 0.9 and not column.values and not names.mentions(column.name, names.CODE)
