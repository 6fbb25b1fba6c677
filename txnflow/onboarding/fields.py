"""Which of the remaining columns become fields, and why the rest do not."""

import math

from txnflow.config.data import MAX_FIELDS, LabelValues
from txnflow.data.database import one
from txnflow.data.fraud_labels import read_label
from txnflow.data.headers import quoted
from txnflow.data.table import RowParser, Table
from txnflow.features.periods import DAY
from txnflow.onboarding import names
from txnflow.onboarding.draft import FIELDS, Draft
from txnflow.onboarding.sample import Facts, share_given_away
from txnflow.onboarding.time_columns import looks_like_time

# A counterparty with more values than this is too sparse to be an input as well.
_LEARNABLE = 1000
_CALENDAR_PARTS = ("year", "quarter", "month", "week", "day", "dayofweek", "dayofyear", "hour", "minute", "second")
_COPY = "a copy of the time"


def propose_fields(draft: Draft, sample: Table, facts: dict[str, Facts]) -> None:
    """Every other column becomes a field or is left out with a reason. Needs the table `times`."""
    labelled = _read_labels(draft, sample)
    amount = facts.get(draft.data.get("amount", ""))
    fields: dict[str, list[str]] = {key: [] for key in FIELDS}
    doubts = []
    taken, count = [*draft.columns(), *draft.left_out], len(draft.columns("amount", *FIELDS))
    for column in (column for name, column in facts.items() if name not in taken):
        roles = [role for role in _roles(column) if role not in draft.data]
        share = _share_found(column, sample) if labelled else 0
        finds = f"alone it finds {share:.0%} of frauds with next to no false alarms"
        reason = _why_useless(column, sample) or _why_suspect(column, sample, amount, share, finds)
        reason = reason or _why_not(column, sample) or (None if roles else "not among the columns given with --set")
        if not reason and (count := count + 1) > MAX_FIELDS:
            reason = f"beyond the limit of {MAX_FIELDS} fields"
        if reason:
            draft.left_out[column.name] = reason
            continue
        for role in roles:
            fields[role].append(column.name)
        if share >= 0.5:
            doubts.append((roles[0], f"take {quoted(column.name)} out if it is filled in later: {finds}"))
    for key, columns in fields.items():
        draft.propose(key, columns)
    for role, doubt in doubts:
        draft.doubt(role, doubt)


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


def _sampled(column: Facts, sample: Table) -> str:
    """What is said of every row holds only for those that were looked at."""
    return f" in a sample of {column.rows:,} rows" if column.rows < 0.9 * sample.rows else ""


def _why_useless(column: Facts, sample: Table) -> str | None:
    if column.distinct == 0:
        return f"always missing{_sampled(column, sample)}"
    if column.distinct == 1 and column.present == column.rows:
        return f"constant{_sampled(column, sample)}"
    return None


def _share_found(column: Facts, sample: Table) -> float:
    return share_given_away(sample.con, f"column_{column.index} JOIN labels USING (position)", "value", "number")


def _why_suspect(column: Facts, sample: Table, amount: Facts | None, share: float, finds: str) -> str | None:
    """Why the column may know more than was known at the event."""
    if share >= 0.5 and share >= _leak_from(column, sample, amount):
        return f"gives the label away: {finds}"
    if names.mentions(column.name, names.SCORE):
        return (
            "may be another model's score, which this one would learn to copy; to compare with it, name it in "
            f"evaluate.incumbent, or if it is known at the event and will stay, list it under {_roles(column)[-1]}"
        )
    if names.mentions(column.name, names.OUTCOME):
        return "may give the label away: its name suggests that it is filled in once the outcome is known"
    return None


def _leak_from(column: Facts, sample: Table, amount: Facts | None) -> float:
    """The share of frauds that makes a column a leak. Fraud does gather at a few merchants, and at large sums."""
    if (roles := _roles(column)) != ["numeric"]:
        return 0.9 if "counterparties" in roles else 0.5
    genuine, likeness = one(
        sample.con,
        f"""SELECT count(DISTINCT own.number), corr(abs(own.number), abs(other.number))
        FROM column_{column.index} own JOIN labels USING (position)
        JOIN column_{(amount or column).index} other USING (position)
        WHERE label = 0 AND greatest(abs(own.number), abs(other.number)) < 1e20""",
    )
    if genuine < 20:
        return 0.5
    # The amount in another form is as well known at the event as the amount.
    return math.inf if amount and 0.9 < (likeness or 0) < 2 else 0.9


def _why_not(column: Facts, sample: Table) -> str | None:
    name, roles = column.name, _roles(column)
    if "counterparties" not in roles and column.shapes["personal"] > 0.5:
        return "a personal detail"
    if "counterparties" not in roles and _is_named_as_personal(column):
        return "its name suggests a personal detail"
    if reason := _why_a_time(column, sample):
        return reason
    is_sparse = roles == ["categorical"] and column.distinct > max(50, column.present / 2)
    is_unique = column.unique and column.rows >= 20
    if (
        (is_sparse or is_unique)
        and column.numbers < 0.9
        and max(column.shapes["money"], column.shapes["measure"]) > 0.5
    ):
        return f"{quoted(column.odd)} cannot be read as a number; export it as plain numbers"
    counts_rows = column.whole and column.most - column.least < 1.1 * sample.rows
    if is_unique and (counts_rows or roles != ["numeric"]):
        is_id = (counts_rows and not names.mentions(name, names.AMOUNT)) or names.is_just(
            name, names.IDENTIFIER, names.EVENT
        )
        return f"{'a row id: ' * is_id}no two rows share a value{_sampled(column, sample)}"
    if roles != ["numeric"] and column.lost_digits:
        return "its values have lost digits by being stored as floating-point numbers; export it as text"
    if is_sparse:
        return f"few rows share a value{_sampled(column, sample)}, as with free text or an id"
    if (
        roles == ["categorical"]
        and column.distinct > _LEARNABLE
        and any(names.identifies(name, kind) for kind in (names.PERSON, names.INSTRUMENT))
    ):
        return "names a customer or an account; if that is the other side, list it under counterparties"
    return None


def _why_a_time(column: Facts, sample: Table) -> str | None:
    """A column is called a copy of the time only if its values bear that out."""
    rows = f"(SELECT *, make_timestamp(time) AS moment FROM column_{column.index} JOIN times USING (position))"
    if column.is_date or column.shapes["clock"] > 0.9:
        same = "date = time" if column.distinct > column.days else f"time - date BETWEEN 0 AND {DAY - 1}"
        same = same if column.is_date else "try_cast(value AS TIME) = moment::TIME"
        if one(sample.con, f"SELECT bool_and({same}) FROM {rows}")[0]:
            return _COPY
        is_span = names.mentions(column.name, names.SPAN) and not column.is_date
        return "a length of time; export it as a number" if is_span else "another time, which may lie after the event"
    if looks_like_time(column) and not column.values:
        return f"may be a time, but {quoted(column.odd)} cannot be read as one"
    if names.is_just(column.name, names.CALENDAR, f"{names.EVENT} of"):
        pairs = (
            f"count(DISTINCT ({part}(moment), value)) = least(count(DISTINCT {part}(moment)), count(DISTINCT value))"
            for part in _CALENDAR_PARTS
        )
        query = f"SELECT {' OR '.join(pairs)} FROM {rows} WHERE time IS NOT NULL AND value IS NOT NULL"
        if column.distinct < column.present / 2 and one(sample.con, query)[0]:
            return _COPY
    if column.numbers <= 0.9 or column.present < 20:
        return None
    correlation, follows = one(
        sample.con,
        f"""SELECT abs(corr(number, time)), count(DISTINCT (time, number)) = count(DISTINCT time)
        FROM {rows} WHERE abs(number) < 1e20 AND time IS NOT NULL""",
    )
    if not 0.99 < (correlation or 0) < 2:
        return None
    if follows and names.mentions(column.name, f"{names.TIME} {names.CALENDAR} months"):
        return _COPY
    if column.unique and column.whole and not names.mentions(column.name, f"{names.TIME} {names.AMOUNT} balance"):
        return f"a row id: no two rows share a value{_sampled(column, sample)}"
    return "moves in step with the time, so later values would be new to the model"


def _is_named_as_personal(column: Facts) -> bool:
    name, words = column.name, {*names.words(column.name)}
    if column.distinct <= 3 or column.fractional or words & {"domain", "type", "country", "match", "count", "age"}:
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
    readings = [RowParser(batch) for batch in sample.batches]
    queries = [
        reading.select("position", f"{read_label(reading, name, LabelValues(**values) if values else None)} AS label")
        for reading in readings
    ]
    sample.con.execute(f"CREATE TABLE labels AS {' UNION ALL '.join(queries)}")
    return True
