"""Which column is the label, the entity and the id."""

from txnflow.data.database import Connection, one
from txnflow.data.fraud_labels import NEGATIVE, POSITIVE
from txnflow.data.headers import quoted
from txnflow.data.repeated_ids import RepeatedIds
from txnflow.errors import DataError
from txnflow.onboarding import names
from txnflow.onboarding.draft import FIELD_ROLES, KEY_ROLES, Draft
from txnflow.onboarding.sample import ColumnProfile


def suggests_outcome(column: ColumnProfile) -> bool:
    """A column named `target` or `class` may be a payee or a fare, so its values must look like labels too."""
    values = column.lowercase_values
    if names.mentions(column.name, names.ANSWER) and (column.distinct <= 3 or values & {"0", *names.POSITIVE_VALUES}):
        return True
    has_codes = names.is_just(column.name, names.LABEL, names.EVENT) and {"0", "1"} <= values
    return has_codes or names.mentions(column.name, names.OUTCOME)


def propose_label(draft: Draft, profiles: dict[str, ColumnProfile]) -> None:
    def could_be_label(column: ColumnProfile) -> bool:
        if column.is_flag:
            return names.mentions(column.name, names.LABEL)
        holds_fraud = bool(column.lowercase_values & names.FRAUD_VALUES)
        return 2 <= column.distinct <= 5 and (holds_fraud or suggests_outcome(column))

    if not draft.data.get("label_file"):
        candidates = [column for column in draft.unassigned(profiles) if could_be_label(column)]
        flags = [column for column in candidates if column.is_flag]
        draft.choose("label", sorted(flags or candidates, key=lambda column: column.rank(names.LABEL)))
    label = profiles.get(draft.data.get("label", ""))
    if not label or not label.present or label.is_flag or "label_values" in draft.fixed_keys:
        return
    values = [value for value in label.value_counts if not names.has_stem(value, names.UNDECIDED)]
    positive = [value for value in values if value.lower() in (*names.POSITIVE_VALUES, *POSITIVE)]
    negative = [value for value in values if value.lower() in NEGATIVE]
    others = [value for value in values if value not in positive + negative]
    positive = positive or others[:1]
    negative = negative or [value for value in others[-1:] if value not in positive]
    if positive and negative:
        guess = "check which values mean fraud; those not listed are unknown"
        draft.propose("label_values", {"positive": positive, "negative": negative}, guess)
    elif "label" in draft.fixed_keys:
        raise DataError(f"Column {quoted(label.name)} is not just 0/1 or yes/no. Say what it means: data.label_values")
    else:
        del draft.data["label"]
        draft.guesses.pop("label", None)


def warn_of_no_label(draft: Draft, profiles: dict[str, ColumnProfile]) -> None:
    fields = [profiles[name] for name in draft.columns("categorical")]
    candidates = [profiles[name] for name in draft.left_out if name in profiles and suggests_outcome(profiles[name])]
    candidates += [
        column for column in fields if column.is_flag and min(column.value_counts.values()) < column.rows / 5
    ]
    if candidates or not draft.targets:
        effect = "" if draft.targets else ", so a run will end after pretraining"
        listed = ", ".join(quoted(column.name) for column in candidates[:3])
        hint = f"; {listed} could be one, with data.label_values unless it is 0/1 or yes/no" if listed else ""
        draft.warnings.append(f"No label was found{effect}. Set data.label or data.label_file{hint}.")


def propose_entity(draft: Draft, profiles: dict[str, ColumnProfile]) -> None:
    def rank(column: ColumnProfile) -> tuple[object, ...]:
        flaws = column.distinct == 1, column.distinct > 0.95 * column.present, not column.is_complete
        is_person = names.mentions(column.name, names.PERSON)
        is_exact = names.identifies(column.name, names.OWNER)
        return *flaws, not is_exact, not is_person, names.mentions(column.name, "name"), column.rank(names.OWNER)

    usable = [column for column in draft.unassigned(profiles) if column.is_key and column.present >= column.rows / 2]
    named = sorted((column for column in usable if _names_an_owner(column.name)), key=rank)
    people = [column for column in named if names.mentions(column.name, names.PERSON)]
    instruments = [column for column in named if column not in people]
    if people and instruments and _is_small_index(instruments[0]):
        draft.propose("entity", [people[0].name, instruments[0].name])  # cards that are numbered within each customer
    draft.choose("entity", named[:1] + [column for column in named[1:] if column.distinct > 1])

    other_roles = f"{names.COUNTERPARTY} {names.AMOUNT} {names.TIME}"
    repeating = [column for column in usable if column.is_complete and 1 < column.distinct <= column.rows / 2]
    repeating = [column for column in repeating if not names.mentions(column.name, other_roles)]
    repeating.sort(key=lambda column: (not names.mentions(column.name, names.IDENTIFIER), -column.distinct))
    guess = "no name suggests a customer, account or card; this column's values repeat"
    rivals = [column for column in repeating[1:] if column.is_code and not column.value_counts]
    draft.choose("entity", repeating[:1] + rivals, guess)
    for column in (profiles[name] for name in draft.columns("entity") if not profiles[name].is_complete):
        draft.mark_guess("entity", f"{1 - column.present / column.rows:.0%} of the rows have none, and are skipped")


def _names_an_owner(name: str) -> bool:
    """`card`, or `user_pseudo_id`, but not `card_type_id`."""
    is_id = names.ends_with(name, names.IDENTIFIER) and not names.mentions(name, f"{names.KIND} {names.COUNTERPARTY}")
    return names.identifies(name, names.OWNER) or (is_id and names.mentions(name, names.OWNER))


def _is_small_index(column: ColumnProfile) -> bool:
    return column.is_integer and column.distinct > 1 and column.minimum in (0, 1) and column.maximum < 20


def id_candidates(draft: Draft, profiles: dict[str, ColumnProfile]) -> list[ColumnProfile]:
    """Their values may repeat: reading the whole table then shows whether those rows are one event."""
    if "id" in draft.fixed_keys:
        return [profiles[name] for name in draft.columns("id")]
    taken = draft.columns(*KEY_ROLES, "counterparties")
    keys = [column for name, column in profiles.items() if name not in taken and column.is_key]
    keys = [column for column in keys if column.present == column.rows < 5 * column.distinct and not column.lost_digits]
    named = [column for column in keys if names.has_only(column.name, names.ROW_ID)]
    others = [column for column in keys if column.is_code and not column.is_unique and column not in named]
    named.sort(key=lambda column: column.rank(names.ROW_ID))
    return named + sorted(others, key=lambda column: -column.distinct)[:1]


def propose_latest(
    draft: Draft, con: Connection, profiles: dict[str, ColumnProfile], key: str, error: RepeatedIds
) -> bool:
    """Keep the latest row of each `key` if its rows are copies, or if a column such as `updated_at` orders them."""
    is_named = names.has_only(key, names.ROW_ID) and not names.mentions(key, "order")  # which may have several lines
    if not error.same_entity:
        return False
    changes = {name: _change_share(con, column, profiles[key]) for name, column in profiles.items()}
    versions = [column for name, column in profiles.items() if names.mentions(name, names.VERSION)]
    # It differs within most repeated keys, unlike the version of an app. But a sample may have no key twice.
    versions = [
        column for column in versions if changes[column.name] > 0.5 or (profiles[key].is_unique and column.is_date)
    ]
    versions = [column for column in versions if column.is_date or column.is_integer]
    version = min(versions, key=lambda column: column.rank(names.VERSION), default=None)
    if "on_repeated_ids" in draft.fixed_keys or not (error.same_event or (is_named and version)):
        draft.warnings += [str(error)] if is_named else []
        return False
    draft.assign("id", key)
    draft.propose("on_repeated_ids", "latest", f"rows are duplicated: {error.extent}")
    if version:
        draft.assign("updated_at", version.name)
    for name in (name for name in draft.columns(*FIELD_ROLES) if changes.get(name, 0) > 0.05):
        draft.drop_field(name, "changes after the event: it differs between the rows of one id")
    return True


def _change_share(con: Connection, column: ColumnProfile, key: ColumnProfile) -> float:
    """The share of the further rows of a key that bring a new value."""
    query = f"""SELECT (count(DISTINCT (a.value, b.value)) - {key.distinct}) / {max(1, key.rows - key.distinct)}
        FROM {key.table} a JOIN {column.table} b USING (position)"""
    return one(con, query)[0]
