"""Warnings of ids that two files spell differently, as when one of them has been through a spreadsheet."""

from collections.abc import Mapping

from txnflow.data.database import one
from txnflow.data.headers import quoted
from txnflow.data.shards import Shards
from txnflow.data.table import Table
from txnflow.text import ID_NORMALIZATIONS

_CURE = "Export them all as text, spelt one way."


def file_spelling_warnings(table: Table, events: Shards, columns: Mapping[str, str]) -> list[str]:
    """`columns` maps the user's names to those in `events`, which were read from `table`."""
    warnings = []
    for name, column in columns.items() if len(table.starts) > 1 else ():
        values = f"(SELECT DISTINCT {column} AS value FROM events WHERE {column} IS NOT NULL)"
        suspects = events.shuffle(
            f"SELECT hash({_normalized('value')}) AS hashed, hash(value) AS spelling FROM {values}",
            "SELECT hashed FROM events GROUP BY hashed HAVING min(spelling) <> max(spelling)",
        )
        if not one(table.con, f"SELECT count(*) FROM {suspects}")[0]:
            continue
        suspects = events.broadcast(f"FROM {suspects} ORDER BY hashed")
        matches = events.map(
            f"""SELECT value, start, min(position) AS first FROM (
                SELECT {column} AS value, position FROM events WHERE hash({_normalized(column)}) IN (FROM {suspects})
            ) ASOF JOIN (SELECT DISTINCT unnest({table.starts}::BIGINT[]) AS start) ON position >= start GROUP BY ALL"""
        )
        # Where one file has both spellings, they are two ids.
        apart, spelt_twice, examples = one(
            table.con,
            f"""SELECT count(*) FILTER (apart), count(*), min(examples) FILTER (apart) FROM (
                SELECT count(*) = count(DISTINCT start) AS apart, [min((value, first)), max((value, first))] AS examples
                FROM (SELECT value, start, min(first) AS first FROM {matches} GROUP BY ALL)
                GROUP BY {_normalized("value")}
            )""",
        )
        if apart > spelt_twice / 2:
            shown = " and ".join(f"{quoted(value)} ({table.place(position)})" for value, position in examples)
            warnings.append(
                f"The files spell {apart:,} values of column {quoted(name)} in two ways, such as {shown}, "
                f"and each counts as two. {_CURE}"
            )
    return warnings


def label_spelling_warnings(absent: str, events: Shards, file: str) -> list[str]:
    """Warns if `events` has another spelling of the ids that it lacks, which the query `absent` lists."""
    listed = events.broadcast(f"SELECT id AS listed_id, {_normalized('id')} AS plain FROM ({absent}) ORDER BY id")
    matches = events.map(f"SELECT listed_id, id FROM events JOIN {listed} ON plain = {_normalized('id')}")
    count, example = one(events.con, f"SELECT count(DISTINCT listed_id), min((listed_id, id)) FROM {matches}")
    if not count:
        return []
    return [
        f"{file} spells {count:,} ids differently from the data, such as {quoted(example[0])} for "
        f"{quoted(example[1])}, so those frauds count as genuine. {_CURE}"
    ]


def _normalized(column: str) -> str:
    """SQL for `normalized_ids`."""
    column = f"lower({column})"
    for pattern, replacement in ID_NORMALIZATIONS:
        column = f"regexp_replace({column}, '{pattern}', '{replacement}', 'g')"
    return column
