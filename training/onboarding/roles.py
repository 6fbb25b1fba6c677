"""Which column is the label, the entity, the amount and the id; which become fields, and why the rest do not."""

from txnflow.training.config.data import MAX_FIELDS, LabelValues
from txnflow.training.onboarding import names
from txnflow.training.onboarding.draft import Draft
from txnflow.training.onboarding.sample import Facts, share_given_away
from txnflow.training.sources.database import one
from txnflow.training.sources.headers import quoted
from txnflow.training.sources.labels import NEGATIVE, POSITIVE, read_label
from txnflow.training.sources.table import Reading, Table

KEYS = ("id", "entity", "time", "amount", "label")
FIELDS = ("numeric", "categorical", "counterparties")
# A counterparty with more values than this is too sparse to be an input as well.
_LEARNABLE = 1000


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


def propose_fields(draft: Draft, sample: Table, facts: dict[str, Facts]) -> None:
    """Every other column becomes a field or is left out with a reason. Needs the table `times`."""
    labelled = _read_labels(draft, sample)
    fields: dict[str, list[str]] = {key: [] for key in FIELDS}
    taken, count = draft.columns(*KEYS, *FIELDS), len(draft.columns("amount", *FIELDS))
    for column in (column for name, column in facts.items() if name not in taken):
        roles = [role for role in _roles(column) if role not in draft.data]
        reason = _why_not(column, sample, labelled) or (None if roles else "not among the columns given with --set")
        if not reason and (count := count + 1) > MAX_FIELDS:
            reason = f"beyond the limit of {MAX_FIELDS} fields"
        if reason:
            draft.left_out[column.name] = reason
        for role in () if reason else roles:
            fields[role].append(column.name)
    for key, columns in fields.items():
        draft.propose(key, columns)


def _roles(column: Facts) -> list[str]:
    if names.identifies(column.name, names.COUNTERPARTY) and not column.fractional and column.distinct > 2:
        return ["counterparties", "categorical"] if column.distinct <= _LEARNABLE else ["counterparties"]
    if column.whole and (column.shapes["code"] > 0.05 or _is_named_as_code(column)):
        return ["categorical"]
    is_number = column.numbers == 1 or (column.numbers > 0.95 and column.distinct > 50)
    return ["numeric"] if is_number and (column.distinct > 2 or not column.whole) else ["categorical"]


def _is_named_as_code(column: Facts) -> bool:
    # `num_items` and `number_of_cards` count things.
    counts = names.words(column.name)[:1] in (["num"], ["number"], ["no"], ["nr"])
    return (
        not counts
        and names.mentions(column.name, f"{names.CODE} {names.INSTRUMENT}")
        and not names.mentions(column.name, "age count days limit balance")
    )


def _why_not(column: Facts, sample: Table, labelled: bool) -> str | None:
    name, table, roles = column.name, f"column_{column.index}", _roles(column)
    if column.distinct == 0:
        return "always missing"
    if column.distinct == 1 and column.present == column.rows:
        return "constant"
    if labelled:
        share = share_given_away(sample.con, f"{table} JOIN labels USING (position)", "value", "number")
        # Fraud does gather at a few merchants, so a counterparty has to give more away.
        if share >= (0.9 if "counterparties" in roles else 0.5):
            return f"gives the label away: alone it finds {share:.0%} of frauds with next to no false alarms"
    if names.mentions(name, names.OUTCOME):
        return "may give the label away: its name suggests that it is filled in once the outcome is known"
    if "counterparties" not in roles and _is_personal(column):
        return "a personal detail"
    rises = _rises_with_time(column, sample)
    is_calendar = names.mentions(name, names.CALENDAR) and names.only(name, f"{names.CALENDAR} {names.EVENT} of")
    if is_calendar or (rises and (column.is_date or not column.unique or names.mentions(name, names.TIME))):
        return "a copy of the time"
    if column.is_date or column.shapes["clock"] > 0.9:
        return "another time, which may lie after the event"
    counts_rows = column.whole and column.most - column.least < 1.1 * sample.rows
    if (
        column.unique
        and column.rows >= 20
        and (rises or counts_rows or (roles != ["numeric"] and column.mean_length <= 40))
    ):
        return "a row id: no two rows share a value"
    if roles != ["numeric"] and column.lost_digits:
        return "its values have lost digits by being stored as floating-point numbers; export it as text"
    if roles == ["categorical"] and column.distinct > max(50, column.present / 2):
        return "free text or an id: few rows share a value"
    if (
        roles == ["categorical"]
        and column.distinct > _LEARNABLE
        and any(names.identifies(name, kind) for kind in (names.PERSON, names.INSTRUMENT))
    ):
        return "names a customer or an account; if that is the other side, list it under counterparties"
    return None


def _rises_with_time(column: Facts, sample: Table) -> bool:
    value = "date" if column.is_date else "number"
    (correlation,) = one(
        sample.con,
        f"SELECT corr({value}, time) FROM column_{column.index} JOIN times USING (position) WHERE abs({value}) < 1e20",
    )
    return column.present >= 20 and (column.is_date or column.numbers > 0.9) and 0.99 < abs(correlation or 0) < 2


def _is_personal(column: Facts) -> bool:
    name, words = column.name, {*names.words(column.name)}
    if column.shapes["personal"] > 0.5:
        return True
    if column.distinct <= 3 or words & {"domain", "type", "country", "match", "count", "age"}:
        return False
    is_name = bool(words & {"name", "first", "last"}) and names.only(
        name, f"{names.PERSON} name first last full given family holder card"
    )
    is_card = bool(words & {"card", "cc"} and words & {"number", "num", "no"}) and column.mean_length > 11
    return is_name or is_card or (names.mentions(name, names.PERSONAL) and not names.mentions(name, names.COUNTERPARTY))


def _read_labels(draft: Draft, sample: Table) -> bool:
    """Create `labels(position, label)` if there is a label column."""
    if not (name := draft.data.get("label")):
        return False
    values = draft.data.get("label_values")
    readings = [Reading(batch) for batch in sample.batches]
    queries = [
        reading.select("position", f"{read_label(reading, name, LabelValues(**values) if values else None)} AS label")
        for reading in readings
    ]
    sample.con.execute(f"CREATE TABLE labels AS {' UNION ALL '.join(queries)}")
    return True
