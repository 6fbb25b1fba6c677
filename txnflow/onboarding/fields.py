"""Which of the remaining columns become fields, and why the rest do not."""

from txnflow.config.data import MAX_FIELDS, LabelValues
from txnflow.data.database import Connection, one
from txnflow.data.fraud_labels import read_label
from txnflow.data.headers import quoted
from txnflow.data.table import Table
from txnflow.features.periods import DAY
from txnflow.onboarding import names
from txnflow.onboarding.draft import FIELD_ROLES, Draft
from txnflow.onboarding.roles import suggests_outcome
from txnflow.onboarding.sample import ColumnProfile, create_table, single_rule_recall
from txnflow.onboarding.time_columns import looks_like_time

# A counterparty with more values than this is too sparse to be a category as well.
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
    for column in draft.unassigned(profiles):
        name = column.name
        roles = [role for role in _roles(column) if role in open_roles]
        labelled = f"{column.table} JOIN labels USING (position)"
        recall = single_rule_recall(sample.con, labelled, "value", "number") if label else 0
        if reason := _why_left_out(column, sample.con, amount, recall):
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
    is_wordy = column.shares["words"] > 0.5 and column.distinct > min(_MAX_CATEGORIES, column.present / 10)
    is_text = column.distinct > 50 and not column.is_numeric and (is_wordy or names.mentions(column.name, names.TEXT))
    if names.identifies(column.name, names.COUNTERPARTY) and not column.is_fractional and column.distinct > 2:
        if is_text:
            return ["counterparties", "text"]
        return ["counterparties", "categorical"] if column.distinct <= _MAX_CATEGORIES else ["counterparties"]
    if is_text and not names.identifies(column.name, names.OWNER):
        return ["text"]
    is_number = column.number_share == 1 or (column.number_share > 0.95 and column.distinct > 50)
    is_quantity = is_number and not column.is_code and (column.distinct > 2 or not column.is_integer)
    return ["numeric"] if is_quantity else ["categorical"]


def _evidence(recall: float) -> str:
    return f"alone it finds {recall:.0%} of frauds with almost no false positives"


def _why_left_out(column: ColumnProfile, con: Connection, amount: ColumnProfile | None, recall: float) -> str | None:
    roles = _roles(column)
    if column.distinct == 0 or (column.distinct == 1 and column.present == column.rows):
        return ("constant" if column.distinct else "always missing") + column.sample_note
    if recall >= _LEAKAGE_RECALL and _is_leakage(column, con, amount, recall):
        return f"gives the label away: {_evidence(recall)}"
    if names.mentions(column.name, names.SCORE):
        return (
            "may be another model's score, which this one would learn to copy; to compare with it, name it in "
            f"evaluate.incumbent, or if it is known at the event and will stay, list it under {roles[-1]}"
        )
    if suggests_outcome(column):
        return "may give the label away: its name suggests that it is filled in once the outcome is known"
    if "counterparties" not in roles and (column.shares["personal"] > 0.5 or _is_named_as_personal(column)):
        return "a personal detail" if column.shares["personal"] > 0.5 else "its name suggests a personal detail"
    return _why_time_like(column, con) or _why_id_like(column, roles)


def _is_leakage(column: ColumnProfile, con: Connection, amount: ColumnProfile | None, recall: float) -> bool:
    """Whether a column whose recall is suspiciously high must be left out."""
    if _roles(column) != ["numeric"]:
        return "counterparties" not in _roles(column) or recall >= CERTAIN_LEAKAGE_RECALL
    query = f"SELECT count(DISTINCT number) FROM {column.table} JOIN labels USING (position) WHERE label = 0"
    # The amount in another form is as well known at the event as the amount.
    follows_amount = amount is not None and column.growth_with(amount) > 0.9
    return one(con, query)[0] < 20 or (recall >= CERTAIN_LEAKAGE_RECALL and not follows_amount)


def _why_id_like(column: ColumnProfile, roles: list[str]) -> str | None:
    is_category = roles == ["categorical"]
    is_sparse = is_category and (
        column.distinct > max(50, column.present / 2) or column.distinct == column.present > 20
    )
    if is_sparse and column.number_share < 0.9 and max(column.shares["money"], column.shares["measure"]) > 0.5:
        return f"{quoted(column.unreadable_example)} cannot be read as a number; export it as plain numbers"
    if column.is_unique and column.rows >= 20 and roles not in (["numeric"], ["text"]):
        return f"no two rows share a value{column.sample_note}"
    if column.is_unique and column.is_integer and 20 <= column.maximum - column.minimum < 1.1 * column.table_rows:
        return f"a row id: no two rows share a value{column.sample_note}"
    if roles != ["numeric"] and column.lost_digits:
        return "its values have lost digits by being stored as floating-point numbers; export it as text"
    if is_sparse:
        return f"few rows share a value{column.sample_note}, as with an id; if it is free text, list it under text"
    if is_category and column.distinct > _MAX_CATEGORIES and names.identifies(column.name, names.OWNER):
        return "names a customer or an account; if that is the other side, list it under counterparties"
    return None


def _why_time_like(column: ColumnProfile, con: Connection) -> str | None:
    """A column is called a copy of the time only if its values confirm it."""
    rows = f"(SELECT *, make_timestamp(time) AS moment FROM {column.table} JOIN times USING (position))"
    if column.is_date or column.shares["clock"] > 0.9:
        is_equal = "try_cast(value AS TIME) = moment::TIME"
        if column.is_date:
            is_equal = "date = time" if column.distinct > column.days else f"time - date BETWEEN 0 AND {DAY - 1}"
        if one(con, f"SELECT bool_and({is_equal}) FROM {rows}")[0]:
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
        if column.distinct < column.present / 2 and one(con, query)[0]:
            return _COPY
    query = f"SELECT abs(corr(number, time)) BETWEEN 0.99 AND 2 FROM {rows} WHERE abs(number) < 1e20"
    if not column.is_numeric or column.present < 20 or not one(con, query)[0]:
        return None
    if names.mentions(column.name, f"{names.TIME} {names.CALENDAR} months"):
        return _COPY
    return _why_id_like(column, ["numeric"]) or "moves in step with the time, so later values would be new to the model"


def _is_named_as_personal(column: ColumnProfile) -> bool:
    name = column.name
    if column.distinct <= 3 or column.is_fractional or names.mentions(name, "domain type country match count age"):
        return False
    is_name = names.is_just(name, "name first last", f"{names.PERSON} full given family holder card")
    is_card = names.mentions(name, "card cc") and names.mentions(name, "number num no") and len(column.example) > 11
    return is_name or is_card or (names.mentions(name, names.PERSONAL) and not names.mentions(name, names.COUNTERPARTY))
