"""Columns that give the label away, such as a reason code that is filled in once a fraud is confirmed."""

from txnflow.training.sources.database import Connection, one

_FEWEST_FRAUDS = 5
_PURE = 0.98


def share_given_away(con: Connection, labelled: str, value: str, number: str = "NULL::DOUBLE") -> float:
    """The share of frauds that one rule on a column finds with next to no false alarms.

    `labelled` is a relation with `label`. The rules are: some repeated values, any value, no value, and a
    `number` above or below that of all other events.
    """
    rows = f"(SELECT {value} AS value, {number} AS number, label FROM {labelled} WHERE label IS NOT NULL)"
    frauds, others, *found = one(
        con,
        f"""WITH groups AS (
            SELECT value, any_value(number) AS number, sum(label) AS frauds, count(*) - sum(label) AS others
            FROM {rows} GROUP BY value
        )
        SELECT sum(frauds), sum(others),
            sum(frauds) FILTER (frauds >= {_FEWEST_FRAUDS} AND frauds >= {_PURE} * (frauds + others)),
            CASE WHEN sum(frauds) FILTER (value IS NOT NULL) >= {_PURE} * sum(frauds + others)
                FILTER (value IS NOT NULL) THEN sum(frauds) FILTER (value IS NOT NULL) END,
            sum(frauds) FILTER (number > (SELECT max(number) FROM groups WHERE others > 0)),
            sum(frauds) FILTER (number < (SELECT min(number) FROM groups WHERE others > 0))
        FROM groups""",
    )
    if not frauds or frauds < _FEWEST_FRAUDS or others < frauds / 2:
        return 0.0
    return max(count or 0 for count in found) / frauds
