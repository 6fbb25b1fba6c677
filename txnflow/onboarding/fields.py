"""Which of the remaining columns become fields, and why the rest do not."""

from txnflow.config.data import MAX_FIELDS, LabelValues
from txnflow.data.database import one
from txnflow.data.fraud_labels import read_label
from txnflow.data.headers import quoted
from txnflow.data.table import Table
from txnflow.features.periods import DAY
from txnflow.onboarding import names
from txnflow.onboarding.draft import FIELD_ROLES, Draft
from txnflow.onboarding.sample import ColumnProfile, create_table, single_rule_recall
from txnflow.onboarding.time_columns import looks_like_time

# A counterparty with more values than this is too sparse to be an input as well.
_MAX_CATEGORIES = 1000
_CALENDAR_PARTS = ("year", "quarter", "month", "week", "day", "dayofweek", "dayofyear", "hour", "minute", "second")
_COPY = "a copy of the time"
# A column is taken for leakage if one rule on it finds this share of the frauds.
_LEAKAGE_RECALL = 0.5
# Fraud does gather at a few merchants and at large sums, so a counterparty or a number needs this share.
# Between the two shares, such a column is kept and marked as a guess.
CERTAIN_LEAKAGE_RECALL = 0.9


def propose_fields(draft: Draft, sample: Table, profiles: dict[str, ColumnProfile]) -> None:
    """Every other column becomes a field or is left out with a reason. Needs the table `times`."""
    if label := draft.data.get("label"):
        values = LabelValues(**draft.data["label_values"]) if draft.data.get("label_values") else None
        create_table(sample, "labels", lambda parser: f"{read_label(parser, label, values)} AS label")
    amount = profiles.get(draft.data.get("amount", ""))
    field_count = len(draft.columns("amount", *FIELD_ROLES))
    open_roles = set(FIELD_ROLES) - set(draft.data)
    for name, column in draft.unassigned(profiles).items():
        roles = [role for role in _roles(column) if role in open_roles]
        labelled = f"{column.table} JOIN labels USING (position)"
        recall = single_rule_recall(sample.con, labelled, "value", "number") if label else 0
        if reason := _why_left_out(column, sample, amount, recall):
            draft.left_out[name] = reason
        elif not roles:
            draft.left_out[name] = "not among the columns given with --set"
        elif field_count >= MAX_FIELDS:
            draft.left_out[name] = f"beyond the limit of {MAX_FIELDS} fields"
        else:
            field_count += 1
            for role in roles:
                draft.data.setdefault(role, []).append(name)
            if recall >= _LEAKAGE_RECALL:
                draft.mark_guess(roles[0], f"take {quoted(name)} out if it is filled in later: {_evidence(recall)}")


def _roles(column: ColumnProfile) -> list[str]:
    if names.identifies(column.name, names.COUNTERPARTY) and not column.is_fractional and column.distinct > 2:
        return ["counterparties", "categorical"] if column.distinct <= _MAX_CATEGORIES else ["counterparties"]
    if column.is_integer and (column.shares["code"] > 0.05 or _is_named_as_code(column)):
        return ["categorical"]
    is_number = column.number_share == 1 or (column.number_share > 0.95 and column.distinct > 50)
    return ["numeric"] if is_number and (column.distinct > 2 or not column.is_integer) else ["categorical"]


def _is_named_as_code(column: ColumnProfile) -> bool:
    # `num_items` and `number_of_cards` count things.
    is_count = names.words(column.name)[:1] in (["num"], ["number"], ["no"], ["nr"])
    is_quantity = is_count or names.mentions(column.name, "age count days limit balance")
    return not is_quantity and names.mentions(column.name, f"{names.CODE} {names.INSTRUMENT}")


def _sample_note(column: ColumnProfile, sample: Table) -> str:
    """A statement about every row holds only for the rows of the sample."""
    return f" in a sample of {column.rows:,} rows" if column.rows < 0.9 * sample.rows else ""


def _evidence(recall: float) -> str:
    return f"alone it finds {recall:.0%} of frauds with almost no false positives"


def _why_left_out(column: ColumnProfile, sample: Table, amount: ColumnProfile | None, recall: float) -> str | None:
    roles = _roles(column)
    if column.distinct == 0:
        return f"always missing{_sample_note(column, sample)}"
    if column.distinct == 1 and column.present == column.rows:
        return f"constant{_sample_note(column, sample)}"
    if recall >= _LEAKAGE_RECALL and _is_leakage(column, sample, amount, recall):
        return f"gives the label away: {_evidence(recall)}"
    if names.mentions(column.name, names.SCORE):
        return (
            "may be another model's score, which this one would learn to copy; to compare with it, name it in "
            f"evaluate.incumbent, or if it is known at the event and will stay, list it under {roles[-1]}"
        )
    if names.mentions(column.name, names.OUTCOME):
        return "may give the label away: its name suggests that it is filled in once the outcome is known"
    if "counterparties" not in roles and column.shares["personal"] > 0.5:
        return "a personal detail"
    if "counterparties" not in roles and _is_named_as_personal(column):
        return "its name suggests a personal detail"
    return _why_time_like(column, sample) or _why_id_like(column, sample, roles)


def _is_leakage(column: ColumnProfile, sample: Table, amount: ColumnProfile | None, recall: float) -> bool:
    """Whether a column whose recall is suspiciously high must be left out."""
    roles = _roles(column)
    if roles != ["numeric"]:
        return "counterparties" not in roles or recall >= CERTAIN_LEAKAGE_RECALL
    distinct_negatives, correlation = one(
        sample.con,
        f"""SELECT count(DISTINCT field.number), corr(abs(field.number), abs(amount.number))
        FROM {column.table} field JOIN labels USING (position) JOIN {(amount or column).table} amount USING (position)
        WHERE label = 0 AND greatest(abs(field.number), abs(amount.number)) < 1e20""",
    )
    # The amount in another form is as well known at the event as the amount.
    follows_amount = amount is not None and 0.9 < (correlation or 0) < 2
    return distinct_negatives < 20 or (recall >= CERTAIN_LEAKAGE_RECALL and not follows_amount)


def _why_id_like(column: ColumnProfile, sample: Table, roles: list[str]) -> str | None:
    name = column.name
    is_sparse = roles == ["categorical"] and column.distinct > max(50, column.present / 2)
    is_unique = column.is_unique and column.rows >= 20
    is_number_as_text = column.number_share < 0.9 and max(column.shares["money"], column.shares["measure"]) > 0.5
    if (is_sparse or is_unique) and is_number_as_text:
        return f"{quoted(column.unreadable_example)} cannot be read as a number; export it as plain numbers"
    counts_rows = column.is_integer and column.maximum - column.minimum < 1.1 * sample.rows
    if is_unique and (counts_rows or roles != ["numeric"]):
        is_counter = counts_rows and not names.mentions(name, names.AMOUNT)
        prefix = "a row id: " if is_counter or names.is_just(name, names.IDENTIFIER, names.EVENT) else ""
        return f"{prefix}no two rows share a value{_sample_note(column, sample)}"
    if roles != ["numeric"] and column.lost_digits:
        return "its values have lost digits by being stored as floating-point numbers; export it as text"
    if is_sparse:
        return f"few rows share a value{_sample_note(column, sample)}, as with free text or an id"
    names_an_entity = names.identifies(name, names.PERSON) or names.identifies(name, names.INSTRUMENT)
    if roles == ["categorical"] and column.distinct > _MAX_CATEGORIES and names_an_entity:
        return "names a customer or an account; if that is the other side, list it under counterparties"
    return None


def _why_time_like(column: ColumnProfile, sample: Table) -> str | None:
    """A column is called a copy of the time only if its values confirm it."""
    rows = f"(SELECT *, make_timestamp(time) AS moment FROM {column.table} JOIN times USING (position))"
    if column.is_date or column.shares["clock"] > 0.9:
        is_equal = "try_cast(value AS TIME) = moment::TIME"
        if column.is_date:
            is_equal = "date = time" if column.distinct > column.days else f"time - date BETWEEN 0 AND {DAY - 1}"
        if one(sample.con, f"SELECT bool_and({is_equal}) FROM {rows}")[0]:
            return _COPY
        is_span = names.mentions(column.name, names.SPAN) and not column.is_date
        return "a length of time; export it as a number" if is_span else "another time, which may lie after the event"
    if looks_like_time(column) and not column.value_counts:
        return f"may be a time, but {quoted(column.unreadable_example)} cannot be read as one"
    if names.is_just(column.name, names.CALENDAR, f"{names.EVENT} of"):
        matches_part = (
            f"count(DISTINCT ({part}(moment), value)) = least(count(DISTINCT {part}(moment)), count(DISTINCT value))"
            for part in _CALENDAR_PARTS
        )
        query = f"SELECT {' OR '.join(matches_part)} FROM {rows} WHERE time IS NOT NULL AND value IS NOT NULL"
        if column.distinct < column.present / 2 and one(sample.con, query)[0]:
            return _COPY
    if not column.is_numeric or column.present < 20:
        return None
    correlation, is_function_of_time = one(
        sample.con,
        f"""SELECT abs(corr(number, time)), count(DISTINCT (time, number)) = count(DISTINCT time)
        FROM {rows} WHERE abs(number) < 1e20 AND time IS NOT NULL""",
    )
    if not 0.99 < (correlation or 0) < 2:
        return None
    if is_function_of_time and names.mentions(column.name, f"{names.TIME} {names.CALENDAR} months"):
        return _COPY
    is_quantity = names.mentions(column.name, f"{names.TIME} {names.AMOUNT} balance")
    if column.is_unique and column.is_integer and not is_quantity:
        return f"a row id: no two rows share a value{_sample_note(column, sample)}"
    return "moves in step with the time, so later values would be new to the model"


def _is_named_as_personal(column: ColumnProfile) -> bool:
    name = column.name
    if column.distinct <= 3 or column.is_fractional or names.mentions(name, "domain type country match count age"):
        return False
    is_name = names.is_just(name, "name first last", f"{names.PERSON} full given family holder card")
    is_card = names.mentions(name, "card cc") and names.mentions(name, "number num no") and column.mean_length > 11
    return is_name or is_card or (names.mentions(name, names.PERSONAL) and not names.mentions(name, names.COUNTERPARTY))
