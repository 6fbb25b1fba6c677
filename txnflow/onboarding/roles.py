"""Which column is the label, the entity and the id."""

from txnflow.data.fraud_labels import NEGATIVE, POSITIVE
from txnflow.data.headers import quoted
from txnflow.onboarding import names
from txnflow.onboarding.amounts import propose_amount
from txnflow.onboarding.draft import Draft
from txnflow.onboarding.sample import Facts


def propose_keys(draft: Draft, facts: dict[str, Facts]) -> None:
    """The label, entity, amount and id, in that order, each from the columns that are still free."""
    for propose in (_propose_label, _propose_entity, propose_amount, _propose_id):
        taken = [*draft.columns(), *draft.left_out]
        propose(draft, {name: column for name, column in facts.items() if name not in taken})


def _is_binary(column: Facts) -> bool:
    return bool(column.values) and {value.lower() for value in column.values} <= {*POSITIVE, *NEGATIVE}


def _propose_label(draft: Draft, free: dict[str, Facts]) -> None:
    if "label" in draft.data or draft.data.get("label_file"):
        return
    binary = [name for name, column in free.items() if _is_binary(column)]
    if name := names.best(binary, names.LABEL):
        others = [other for other in binary if other != name and names.mentions(other, names.LABEL)]
        draft.propose("label", name, f"{quoted(others[0])} could be the label too" if others else None)
        return
    few = [name for name, column in free.items() if 2 <= len(column.values) <= 5]
    saying = [n for n in few if any(v.lower() in names.FRAUD_VALUES.split()[:4] for v in free[n].values)]
    if name := names.best(few, names.OUTCOME) or next(iter(saying), None):
        values = list(free[name].values)  # the rarest first
        positive = [value for value in values if value.lower() in (*names.FRAUD_VALUES.split(), *POSITIVE)]
        negative = [value for value in values if value.lower() in NEGATIVE] or values[-1:]
        positive = positive or values[:1]
        if not {value.lower() for value in positive} & {value.lower() for value in negative}:
            draft.propose("label", name)
            doubt = "check which values mean fraud; those not listed are unknown"
            draft.propose("label_values", {"positive": positive, "negative": negative}, doubt)
            return
    rare = [quoted(name) for name in binary if min(free[name].values.values()) < 0.2 * free[name].present]
    hint = f"; {', '.join(rare[:3])} could be one" if rare else ""
    named = [name for name, column in free.items() if column.present and not names.mentions(name, names.SCORE)]
    if name := names.best(named, names.OUTCOME):
        hint = (
            f"; {quoted(name)} could be one, if data.label_values says what {quoted(free[name].odd)} and the rest mean"
        )
    draft.warnings.append(
        f"No label was found, so a run will end after pretraining. Set data.label or data.label_file{hint}."
    )


def _propose_entity(draft: Draft, free: dict[str, Facts]) -> None:
    if "entity" in draft.given:
        return
    usable = [n for n, f in free.items() if f.present >= f.rows / 2 and not f.fractional and f.dates < 0.5]

    def flaws(name: str) -> tuple[bool, ...]:
        column = free[name]
        return column.distinct == 1, column.distinct > 0.95 * column.present, not column.complete

    def named(vocabulary: str) -> str | None:
        fitting = [name for name in usable if names.identifies(name, vocabulary)]
        fitting = [name for name in fitting if flaws(name) == min(map(flaws, fitting))]
        ids = [name for name in fitting if "name" not in names.words(name)]
        return names.best(ids, vocabulary) or names.best(fitting, vocabulary)

    person, instrument = named(names.PERSON), named(names.INSTRUMENT)
    if person and instrument and person != instrument and _is_small_index(free[instrument]):
        draft.propose("entity", [person, instrument])  # cards that are numbered within each customer
    elif found := sorted(dict.fromkeys(filter(None, (person, instrument))), key=flaws):
        rivals = [name for name in found[1:] if free[name].distinct > 1]
        draft.propose("entity", found[0], f"{quoted(rivals[0])} could be the entity too" if rivals else None)
    else:
        repeated = [
            name
            for name in usable
            if free[name].complete
            and 1 < free[name].distinct <= free[name].rows / 2
            and not names.mentions(name, f"{names.COUNTERPARTY} {names.AMOUNT} {names.TIME}")
        ]
        name = max(repeated, key=lambda n: (names.mentions(n, names.IDENTIFIER), free[n].distinct), default=None)
        draft.propose("entity", name, "no name suggests a customer, account or card; this column's values repeat")
    for column in (free[name] for name in draft.columns("entity") if not free[name].complete):
        draft.doubt("entity", f"{1 - column.present / column.rows:.0%} of the rows have none, and are skipped")


def _is_small_index(column: Facts) -> bool:
    return column.whole and column.distinct > 1 and column.least in (0, 1) and column.most < 20


def _propose_id(draft: Draft, free: dict[str, Facts]) -> None:
    allowed = f"{names.EVENT} {names.IDENTIFIER}".split()
    ids = [
        name
        for name, column in free.items()
        if column.unique and not column.fractional and not column.lost_digits and column.dates < 0.5
        if {*names.words(name)} <= {*allowed}
    ]
    draft.propose("id", names.best(ids, " ".join(allowed)))
