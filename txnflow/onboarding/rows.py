"""Rows that should not count: `data.where` where the evidence is clear, and otherwise a question."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from txnflow.config.data import DataConfig
from txnflow.data.amounts import CONVERT
from txnflow.data.database import Connection, literal, one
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
    fraud_share: float
    twin_excess: float
    """How much more often than other rows they have a twin: the same entity and amount again, within days."""


_Suspicion = tuple[_Group, str, bool]
"""Rows, what they may be, and whether that is clear."""


def propose_filter(draft: Draft, con: Connection, data: DataConfig, profiles: dict[str, ColumnProfile]) -> None:
    """Needs the table `events`. The guess or the question says how much is at stake."""
    amount = "coalesce(n0, 0)" if data.amount else "0"
    con.execute(
        f"""CREATE TABLE judged AS SELECT position, entity, label, abs({amount}) AS amount,
            amount > 0 AND count(*) OVER nearby = 2 AND time = min(time) OVER nearby AS has_twin
        FROM events WINDOW nearby AS (PARTITION BY entity, {amount} ORDER BY time
            RANGE BETWEEN {SETTLING_TIME} PRECEDING AND {SETTLING_TIME} FOLLOWING)"""
    )
    for name, column in profiles.items():
        if name in (data.label, data.amount, *data.time):
            continue
        is_entity = [name] == data.entity
        findings: dict[tuple[str, bool], list[_Group]] = {}
        for group, meaning, is_clear in _placeholders(con, data) if is_entity else _marked_rows(con, data, column):
            # Rows with far more than their share of the frauds may have been marked because of the fraud.
            is_harmless = group.fraud_share <= 2 * group.rows / group.total_rows and "where" not in draft.fixed_keys
            findings.setdefault((meaning, is_clear and is_harmless), []).append(group)
        condition: Any = {"not": []}
        for (meaning, is_clear), groups in sorted(findings.items(), key=lambda item: not item[0][1]):
            values = [group.value for group in groups if group.value]
            condition = {"not": [*condition["not"], *values]} if values else _usual_value(con, column)
            sampled = " sampled" if column.sample_note and not is_entity else ""
            finding = f"{quoted(name)} is {' or '.join(map(quoted, values)) or 'set'} in "
            finding += f"{_stake(groups, data, sampled)}; they may {meaning}"
            if is_clear:
                draft.data.setdefault("where", {})[name] = condition
                draft.mark_guess("where", finding)
            else:
                setting = inline_yaml({name: condition})
                draft.warnings.append(f"Column {finding}. To leave them out, set data.where: {setting}")
        if column.distinct <= 2 and name in draft.data.get("where", {}):
            draft.drop_field(name, "only data.where reads it")
    if "currency" in draft.guesses:
        _keep_one_currency(draft, con, data)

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


def _keep_one_currency(draft: Draft, con: Connection, data: DataConfig) -> None:
    """A few foreign rows are left out, so that the rest can be added up. With labels they must still be scored."""
    groups = _groups(con, "judged JOIN (SELECT position, currency FROM events) USING (position)", "upper(currency)")
    if not groups[1:]:
        del draft.data["currency"], draft.guesses["currency"]
        return
    usual, *foreign = groups
    finding = f"{quoted(data.currency)} is not {quoted(usual.value)} in {_stake(foreign, data)}"
    are_few = sum(group.rows for group in foreign) < 0.01 * usual.total_rows
    if are_few and not data.labelled and "where" not in draft.fixed_keys:
        draft.drop_field(draft.data["currency"], "only data.where reads it")
        draft.data.setdefault("where", {})[data.currency] = [usual.value, None]
        draft.mark_guess("where", f"{finding}; keep them if they are converted, or can be with exchange_rate")
    else:
        draft.warnings.append(f"The amounts are in several currencies: {finding}. {CONVERT}")


def _stake(groups: list[_Group], data: DataConfig, sampled: str = "") -> str:
    stake = f"{sum(group.rows for group in groups):,} of the {groups[0].total_rows:,}{sampled} events"
    stake += f", with {sum(group.amount_share for group in groups):.0%} of the amount" if data.amount else ""
    return stake + (f", and {sum(group.fraud_share for group in groups):.0%} of the frauds" if data.labelled else "")


def _groups(con: Connection, rows: str, value: str) -> list[_Group]:
    """The largest first. A small group's twins are discounted, since they may be chance."""
    query = f"""SELECT value, n, sum(n) OVER () AS total, amount / sum(amount) OVER (),
            frauds / greatest(sum(frauds) OVER (), 1),
            twins / (n + 3) - (sum(twins) OVER () - twins) / greatest(total - n, 1)
        FROM (SELECT {value} AS value, count(*) AS n, sum(amount) AS amount, count_if(has_twin) AS twins,
            count(*) FILTER (label = 1) AS frauds FROM {rows} GROUP BY 1) ORDER BY n DESC, value LIMIT 200"""
    return [_Group(*row) for row in con.execute(query).fetchall() if row[0] is not None]


def _usual_value(con: Connection, column: ColumnProfile) -> str | None:
    """What a column such as `deleted_at` holds until it is set: nothing, or a placeholder such as 0 or 1970-01-01."""
    return one(con, f"SELECT value FROM {column.table} GROUP BY 1 ORDER BY value NOT NULL, -count(*), 1")[0]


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
    is_time = column.shares["date"] > 0.5 or (names.mentions(column.name, names.TIME) and not column.is_flag)
    is_stamp = is_time and names.has_stem(column.name, f"{names.DELETED} {names.FAILED}")
    if not is_stamp and not column.value_counts:
        return
    rows = f"judged JOIN {column.table} USING (position)"
    # What never changes within a history describes the customer, as a cancelled subscription does.
    (varies,) = one(con, f"SELECT count(DISTINCT (entity, value)) > count(DISTINCT entity) FROM {rows}")
    is_status = varies and names.is_just(column.name, names.STATUS, f"{names.EVENT} {names.MARKER}")
    is_marker = varies and names.marks_row(column.name)
    stamps = f"if(value IS DISTINCT FROM {literal(_usual_value(con, column))}, '', NULL)" if is_stamp else ""
    groups = _groups(con, rows, stamps or "value")
    unfailed = (group for group in groups if column.is_complete and not names.has_stem(group.value, names.FAILED))
    usual = next(unfailed, None)
    for group in groups:
        is_set = is_stamp or (column.is_flag and group.value.lower() in POSITIVE)
        text = column.name if is_set else group.value
        is_unusual = group.rows < group.total_rows / 2 if is_set or not usual else group != usual
        is_pending = names.has_stem(text, names.PENDING)
        has_twins = group.twin_excess > 0.4 and (is_pending or group.amount_share > 0.01)
        is_about_the_row = is_unusual and (is_marker if is_set else is_status)
        if names.has_stem(text, names.DELETED):
            yield group, "be deleted at the source", is_about_the_row
        elif names.has_stem(text, names.FAILED):
            yield group, "have failed", is_about_the_row and not is_set and not data.labelled
        elif has_twins or (is_unusual and is_pending):
            yield group, "count twice, pending and then posted", is_about_the_row and is_pending and has_twins
        elif is_status and is_unusual and data.amount and not data.labelled:
            yield group, "have moved no money", False
