"""Which column is the label, the entity, the amount and the id."""

from txnflow.data.fraud_labels import NEGATIVE, POSITIVE
from txnflow.data.headers import quoted
from txnflow.onboarding import names
from txnflow.onboarding.draft import Draft
from txnflow.onboarding.sample import ColumnProfile

_NOT_THE_AMOUNT = f"{names.OTHER_AMOUNT} {names.OUTCOME} {names.SCORE} {names.IDENTIFIER} {names.CALENDAR} code type"


def propose_keys(draft: Draft, profiles: dict[str, ColumnProfile]) -> None:
    """Each role is chosen from the columns that the roles before it have left."""
    for propose in (_propose_label, _propose_entity, _propose_amount, _propose_id):
        propose(draft, draft.unassigned(profiles))


def _propose_label(draft: Draft, columns: dict[str, ColumnProfile]) -> None:
    if "label" in draft.data or draft.data.get("label_file"):
        return
    few_valued = {name: column for name, column in columns.items() if column.value_counts}
    binary = [name for name, column in few_valued.items() if column.lowercase_values <= {*POSITIVE, *NEGATIVE}]
    if label := names.best_match(binary, names.LABEL):
        others = [name for name in binary if name != label and names.mentions(name, names.LABEL)]
        draft.propose("label", label, f"{quoted(others[0])} could be the label too" if others else None)
        return
    candidates = [name for name, column in few_valued.items() if 2 <= column.distinct <= 5]
    holding_fraud = (name for name in candidates if columns[name].lowercase_values & names.FRAUD_VALUES)
    if label := names.best_match(candidates, names.OUTCOME) or next(holding_fraud, None):
        values = list(columns[label].value_counts)
        positive = [value for value in values if value.lower() in (*names.POSITIVE_VALUES, *POSITIVE)] or values[:1]
        negative = [value for value in values if value.lower() in NEGATIVE] or values[-1:]
        if not {value.lower() for value in positive} & {value.lower() for value in negative}:
            draft.propose("label", label)
            guess = "check which values mean fraud; those not listed are unknown"
            draft.propose("label_values", {"positive": positive, "negative": negative}, guess)
            return
    rare = [quoted(name) for name in binary if min(columns[name].value_counts.values()) < 0.2 * columns[name].present]
    hint = f"; {', '.join(rare[:3])} could be one" if rare else ""
    not_scores = [name for name, column in columns.items() if column.present and not names.mentions(name, names.SCORE)]
    if label := names.best_match(not_scores, names.OUTCOME):
        example = quoted(columns[label].unreadable_example)
        hint = f"; {quoted(label)} could be one, if data.label_values says what {example} and the rest mean"
    draft.warnings.append(
        f"No label was found, so a run will end after pretraining. Set data.label or data.label_file{hint}."
    )


def _propose_entity(draft: Draft, columns: dict[str, ColumnProfile]) -> None:
    if "entity" in draft.fixed_keys:
        return
    usable = [
        name
        for name, column in columns.items()
        if column.present >= column.rows / 2 and not column.is_fractional and column.date_share < 0.5
    ]

    def flaws(name: str) -> tuple[bool, ...]:
        column = columns[name]
        return column.distinct == 1, column.distinct > 0.95 * column.present, not column.is_complete

    def best_identifier(vocabulary: str) -> str | None:
        matches = [name for name in usable if names.identifies(name, vocabulary)]
        matches = [name for name in matches if flaws(name) == min(map(flaws, matches))]
        ids = [name for name in matches if "name" not in names.words(name)]
        return names.best_match(ids or matches, vocabulary)

    person = best_identifier(names.PERSON)
    instrument = best_identifier(names.INSTRUMENT)
    candidates = list(dict.fromkeys(filter(None, (person, instrument))))
    if len(candidates) == 2 and _is_small_index(columns[candidates[1]]):
        draft.propose("entity", candidates)  # cards that are numbered within each customer
    elif candidates:
        entity, *others = sorted(candidates, key=flaws)
        others = [name for name in others if columns[name].distinct > 1]
        draft.propose("entity", entity, f"{quoted(others[0])} could be the entity too" if others else None)
    else:
        ranks = {
            name: (names.mentions(name, names.IDENTIFIER), columns[name].distinct)
            for name in usable
            if columns[name].is_complete and 1 < columns[name].distinct <= columns[name].rows / 2
            if not names.mentions(name, f"{names.COUNTERPARTY} {names.AMOUNT} {names.TIME}")
        }
        guess = "no name suggests a customer, account or card; this column's values repeat"
        draft.propose("entity", max(ranks, key=ranks.__getitem__, default=None), guess)
    for column in (columns[name] for name in draft.columns("entity") if not columns[name].is_complete):
        draft.mark_guess("entity", f"{1 - column.present / column.rows:.0%} of the rows have none, and are skipped")


def _is_small_index(column: ColumnProfile) -> bool:
    return column.is_integer and column.distinct > 1 and column.minimum in (0, 1) and column.maximum < 20


def _propose_amount(draft: Draft, columns: dict[str, ColumnProfile]) -> None:
    """Choose by the name, or else by the values. If neither decides, warn of the columns that could be it."""
    if "amount" in draft.fixed_keys:
        return
    candidates = [name for name in columns if not names.mentions(name, _NOT_THE_AMOUNT)]
    numbers = [name for name in candidates if columns[name].is_numeric]
    with_currency = [name for name in numbers if columns[name].number_format.currencies]
    with_cents = [name for name in numbers if columns[name].is_fractional and columns[name].shares["cents"] == 1]
    if amount := names.best_match(numbers, names.AMOUNT):
        is_plain = names.mentions(amount, names.PLAIN_AMOUNT) or names.has_only(amount, f"{names.AMOUNT} {names.EVENT}")
        draft.propose("amount", amount, None if is_plain else "its name may mean something else")
        if runner_up := names.best_match([name for name in numbers if name != amount], names.AMOUNT):
            draft.mark_guess("amount", f"{quoted(runner_up)} could be the amount too")
    elif amount := next(iter(with_currency), None):
        draft.propose("amount", amount, "chosen for its currency sign")

    texts = [name for name in candidates if name not in numbers and columns[name].shares["digit"] > 0.5]
    likeliest = names.best_match([*numbers, *texts], names.AMOUNT)
    if not likeliest and not amount:
        likeliest = next((name for name in texts if columns[name].shares["money"] > 0.5), None)
    if likeliest in texts:
        draft.mark_guess("amount", f"{quoted(likeliest)} could be the amount too")
        draft.warnings.append(
            f"Column {quoted(likeliest)} may be the amount, but {quoted(columns[likeliest].unreadable_example)} cannot "
            "be read as a number. Export it as plain numbers, such as -1234.50, and name it in data.amount."
        )
    elif not amount and len(with_cents) == 1:
        amount = with_cents[0]
        draft.propose("amount", amount, "no name suggests an amount; this column has two decimals")
    elif not amount:
        others = [name for name, column in columns.items() if _could_be_money(column)]
        others.sort(key=lambda name: not names.mentions(name, names.AMOUNT))
        if listed := ", ".join(map(quoted, others[:3])):
            draft.warnings.append(f"No amount was found; {listed} could be one. If so, name it in data.amount.")
    if amount and not columns[amount].is_complete:
        missing_share = 1 - columns[amount].present / columns[amount].rows
        draft.mark_guess("amount", f"it is missing in {missing_share:.0%} of the rows")


def _could_be_money(column: ColumnProfile) -> bool:
    return column.is_numeric and not column.value_counts and not names.mentions(column.name, names.CODE)


def _propose_id(draft: Draft, columns: dict[str, ColumnProfile]) -> None:
    vocabulary = f"{names.EVENT} {names.IDENTIFIER}"
    ids = [
        name
        for name, column in columns.items()
        if column.is_unique and not column.is_fractional and not column.lost_digits and column.date_share < 0.5
        if set(names.words(name)) <= set(vocabulary.split())
    ]
    draft.propose("id", names.best_match(ids, vocabulary))
