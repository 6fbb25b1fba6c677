"""The columns that every event needs: label, entity, amount and id."""

from txnflow.training.onboarding import names
from txnflow.training.onboarding.draft import Draft
from txnflow.training.onboarding.sample import Facts
from txnflow.training.sources.headers import quoted
from txnflow.training.sources.labels import NEGATIVE, POSITIVE

KEYS = ("id", "entity", "time", "amount", "label")
FIELDS = ("numeric", "categorical", "counterparties")


def propose_keys(draft: Draft, facts: dict[str, Facts]) -> None:
    """The label, entity, amount and id, in that order, each from the columns that are still free."""
    for propose in (_propose_label, _propose_entity, _propose_amount, _propose_id):
        taken = draft.columns(*KEYS, *FIELDS)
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
    draft.warnings.append(
        "No label was found, so a run will end after pretraining. Set data.label or data.label_file"
        + (f"; {', '.join(rare[:3])} could be one." if rare else ".")
    )


def _propose_entity(draft: Draft, free: dict[str, Facts]) -> None:
    usable = [n for n, column in free.items() if column.complete and not column.fractional and column.dates < 0.5]

    def named(vocabulary: str) -> str | None:
        fitting = [name for name in usable if names.identifies(name, vocabulary)]
        ids = [name for name in fitting if "name" not in names.words(name)]
        return names.best(ids, vocabulary) or names.best(fitting, vocabulary)

    person, instrument = named(names.PERSON), named(names.INSTRUMENT)
    if person and instrument and _is_small_index(free[instrument]):
        draft.propose("entity", [person, instrument])  # cards that are numbered within each customer
    elif varied := [name for name in (person, instrument) if name and free[name].distinct > 1]:
        draft.propose("entity", varied[0], f"{quoted(varied[1])} could be the entity too" if varied[1:] else None)
    elif person or instrument:
        draft.propose("entity", person or instrument)
    else:
        repeated = [
            name
            for name in usable
            if 1 < free[name].distinct <= free[name].rows / 2
            and not names.mentions(name, f"{names.COUNTERPARTY} {names.AMOUNT} {names.TIME}")
        ]
        name = max(repeated, key=lambda n: (names.mentions(n, names.IDENTIFIER), free[n].distinct), default=None)
        draft.propose("entity", name, "no name suggests a customer, account or card; this column's values repeat")


def _is_small_index(column: Facts) -> bool:
    return column.whole and column.distinct > 1 and column.least in (0, 1) and column.most < 20


def _propose_amount(draft: Draft, free: dict[str, Facts]) -> None:
    numbers = [
        name
        for name, column in free.items()
        if column.numbers > 0.9 and not names.mentions(name, f"{names.OTHER_AMOUNT} {names.OUTCOME}")
    ]
    draft.propose("amount", names.best(numbers, names.AMOUNT))
    with_sign = next((name for name in numbers if free[name].marks.currencies), None)
    draft.propose("amount", with_sign, "chosen for its currency sign")


def _propose_id(draft: Draft, free: dict[str, Facts]) -> None:
    allowed = f"{names.EVENT} {names.IDENTIFIER}".split()
    ids = [
        name
        for name, column in free.items()
        if column.unique and not column.fractional and not column.lost_digits and column.dates < 0.5
        if {*names.words(name)} <= {*allowed}
    ]
    draft.propose("id", names.best(ids, " ".join(allowed)))
