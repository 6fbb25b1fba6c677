"""Rows that should not count: `data.where` where the evidence is clear, and otherwise a question."""

from collections.abc import Iterator
from typing import NamedTuple

from txnflow.config.data import DataConfig
from txnflow.data.database import Connection, one
from txnflow.data.fraud_labels import POSITIVE
from txnflow.data.headers import quoted
from txnflow.data.repeated_ids import SETTLING_TIME
from txnflow.onboarding import names
from txnflow.onboarding.draft import Draft, inline_yaml
from txnflow.onboarding.sample import ColumnProfile


class _Group(NamedTuple):
    """The rows that have one value in a column."""

    value: str
    rows: int
    total_rows: int
    amount_share: float
    twin_excess: float
    """How much more often than other rows they have a twin: the same entity and amount again, within days."""


_Suspicion = tuple[_Group, str, bool]
"""Rows, what they may be, and whether that is clear."""


def propose_filter(draft: Draft, con: Connection, data: DataConfig, profiles: dict[str, ColumnProfile]) -> None:
    """Needs the table `events`. The guess or the question says how much is at stake."""
    amount = "coalesce(n0, 0)" if data.amount else "0"
    con.execute(
        f"""CREATE TABLE judged AS SELECT position, entity, abs({amount}) AS amount,
            amount > 0 AND count(*) OVER nearby = 2 AND time = min(time) OVER nearby AS has_twin
        FROM events WINDOW nearby AS (PARTITION BY entity, {amount} ORDER BY time
            RANGE BETWEEN {SETTLING_TIME} PRECEDING AND {SETTLING_TIME} FOLLOWING)"""
    )
    for name, column in profiles.items():
        if name in (data.label, data.amount, *data.time):
            continue
        is_entity = [name] == data.entity
        for group, meaning, is_clear in _placeholders(con, data) if is_entity else _marked_rows(con, data, column):
            stake = f", with {group.amount_share:.0%} of the amount" if data.amount else ""
            sampled = " sampled" if column.sample_note and not is_entity else ""
            finding = f"{quoted(name)} is {quoted(group.value) if group.value else 'filled in'} in {group.rows:,} of"
            finding += f" the {group.total_rows:,}{sampled} events{stake}; they may {meaning}"
            if is_clear and "where" not in draft.fixed_keys:
                excluded = draft.data.setdefault("where", {}).get(name) or {"not": []}
                draft.data["where"][name] = {"not": [*excluded["not"], group.value]} if group.value else None
                draft.mark_guess("where", finding)
            else:
                setting = inline_yaml({name: {"not": [group.value]} if group.value else None})
                draft.warnings.append(f"Column {finding}. To leave them out, set data.where: {setting}")
        if column.distinct <= 2 and name in draft.data.get("where", {}):
            draft.drop_field(name)
            draft.left_out[name] = "only data.where reads it"

    content = ", ".join(["entity", "time", *data.field_columns])
    copies, share = one(
        con,
        f"""SELECT sum(n - 1) / sum(n), sum(amount * (n - 1) / n) / sum(amount)
        FROM (SELECT count(*) AS n, sum(abs({amount})) AS amount FROM events GROUP BY hash({content}))""",
    )
    if data.amount and not data.id and copies > 0.02:
        draft.warnings.append(
            f"{copies:.0%} of the rows, with {share:.0%} of the amount, are duplicates of another. If exports overlap, "
            "set data.id and data.on_repeated_ids: latest, or remove the duplicated rows."
        )


def _groups(con: Connection, rows: str, value: str) -> list[_Group]:
    """The largest first. A small group's twins are discounted, since they may be chance."""
    query = f"""SELECT value, n, sum(n) OVER () AS total, amount / sum(amount) OVER (),
            twins / (n + 3) - (sum(twins) OVER () - twins) / greatest(total - n, 1)
        FROM (SELECT {value} AS value, count(*) AS n, sum(amount) AS amount, count_if(has_twin) AS twins
            FROM {rows} GROUP BY 1) ORDER BY n DESC, value LIMIT 20"""
    return [_Group(*row) for row in con.execute(query).fetchall() if row[0] is not None]


def _placeholders(con: Connection, data: DataConfig) -> Iterator[_Suspicion]:
    """Entities with far more events than any other. Their frauds must still be scored, so with labels it only asks."""
    groups = _groups(con, "judged", "entity")
    real = [group for group in groups if not names.is_placeholder(group.value)]
    for group in groups:
        next_largest = max((other.rows for other in real if other != group), default=group.rows)
        if group.rows > max(3 * next_largest, 0.05 * group.total_rows):
            yield group, "stand for no customer", group not in real and not data.labelled


def _marked_rows(con: Connection, data: DataConfig, column: ColumnProfile) -> Iterator[_Suspicion]:
    """With labels, a failure is only asked about: it may follow from the fraud, and be unknown when scoring."""
    is_stamp = column.is_date and names.has_stem(column.name, f"{names.DELETED} {names.FAILED}")
    if not is_stamp and not column.value_counts:
        return
    rows = f"judged JOIN {column.table} USING (position)"
    # What never changes within a history describes the customer, as a cancelled subscription does.
    (varies,) = one(con, f"SELECT count(DISTINCT (entity, value)) > count(DISTINCT entity) FROM {rows}")
    is_status = varies and names.is_just(column.name, names.STATUS, f"{names.EVENT} {names.MARKER}")
    is_marker = varies and names.marks_row(column.name)
    for group in _groups(con, rows, "left(value, 0)" if is_stamp else "value"):
        is_set = is_stamp or (column.is_flag and group.value.lower() in POSITIVE)
        text = column.name if is_set else group.value
        is_minority = group.rows < group.total_rows / 2
        is_pending = names.has_stem(text, names.PENDING)
        has_twins = group.twin_excess > 0.4 and (is_pending or group.amount_share > 0.01)
        is_about_the_row = is_minority and (is_marker if is_set else is_status)
        if names.has_stem(text, names.DELETED):
            yield group, "be deleted at the source", is_about_the_row
        elif names.has_stem(text, names.FAILED):
            yield group, "have failed", is_about_the_row and not is_set and not data.labelled
        elif has_twins or (is_minority and is_pending):
            yield group, "count twice, pending and then posted", is_about_the_row and is_pending and has_twins
        elif is_status and is_minority and data.amount and not data.labelled:
            yield group, "have moved no money", False
