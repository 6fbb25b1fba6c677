"""Warnings of ids that two files spell differently, as when one of them has been through a spreadsheet."""

from collections.abc import Mapping

from txnflow.data.database import one
from txnflow.data.headers import quoted
from txnflow.data.shards import Shards
from txnflow.data.table import Table
from txnflow.text import ID_NORMALIZATIONS

_CURE = "Export them all as text, spelt one way."


def file_spelling_warnings(table: Table, events: Shards, columns: Mapping[str, str]) -> list[str]:
    """`columns` maps what the user calls them to columns of `events`, which were read from `table`."""
    warnings = []
    for name, column in columns.items() if len(table.starts) > 1 else ():
        values = f"(SELECT DISTINCT {column} AS value FROM events WHERE {column} IS NOT NULL)"
        suspects = events.shuffle(
            f"SELECT hash({_plain('value')}) AS hashed, hash(value) AS spelling FROM {values}",
            "SELECT hashed FROM events GROUP BY hashed HAVING min(spelling) <> max(spelling)",
        )
        if not one(table.con, f"SELECT count(*) FROM {suspects}")[0]:
            continue
        listed = events.broadcast(f"FROM {suspects} ORDER BY hashed")
        found = events.map(
            f"""SELECT value, start, min(position) AS first FROM (
                SELECT {column} AS value, position FROM events WHERE hash({_plain(column)}) IN (FROM {listed})
            ) ASOF JOIN (SELECT DISTINCT unnest({table.starts}::BIGINT[]) AS start) ON position >= start GROUP BY ALL"""
        )
        # Where one file has both spellings, they are two ids.
        apart, twice, examples = one(
            table.con,
            f"""SELECT count(*) FILTER (apart), count(*), min(examples) FILTER (apart) FROM (
                SELECT count(*) = count(DISTINCT start) AS apart, [min((value, first)), max((value, first))] AS examples
                FROM (SELECT value, start, min(first) AS first FROM {found} GROUP BY ALL) GROUP BY {_plain("value")}
            )""",
        )
        if apart > twice / 2:
            shown = " and ".join(f"{quoted(value)} ({table.place(position)})" for value, position in examples)
            warnings.append(
                f"The files spell {apart:,} values of column {quoted(name)} in two ways, such as {shown}, "
                f"and each counts as two. {_CURE}"
            )
    return warnings


def label_spelling_warnings(absent: str, events: Shards, file: str) -> list[str]:
    """Of the ids of the query `absent`, which `events` lacks, those that it has in another spelling."""
    listed = events.broadcast(f"SELECT id AS theirs, {_plain('id')} AS plain FROM ({absent}) ORDER BY id")
    found = events.map(f"SELECT theirs, id FROM events JOIN {listed} ON plain = {_plain('id')}")
    count, example = one(events.con, f"SELECT count(DISTINCT theirs), min((theirs, id)) FROM {found}")
    if not count:
        return []
    return [
        f"{file} spells {count:,} ids differently from the data, such as {quoted(example[0])} for "
        f"{quoted(example[1])}, so those frauds count as genuine. {_CURE}"
    ]


def _plain(column: str) -> str:
    """SQL for `plain_ids`."""
    column = f"lower({column})"
    for pattern, replacement in ID_NORMALIZATIONS:
        column = f"regexp_replace({column}, '{pattern}', '{replacement}', 'g')"
    return column
