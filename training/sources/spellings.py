"""Warnings of ids that two files spell differently, as when one of them has been through a spreadsheet."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from txnflow.training.sources.database import Connection
from txnflow.training.sources.headers import quoted
from txnflow.training.sources.table import Table
from txnflow.training.text import plain_ids

_CURE = "Export them all as text, spelt one way."


def spelt_by_file(table: Table, events: str, columns: Mapping[str, str]) -> list[str]:
    """`columns` maps columns of `events`, which was read from `table`, to what the user calls them."""
    if len(table.starts) < 2:
        return []
    warnings = {}
    with _plain_ids(table.con):
        for column, name in columns.items():
            # Where one file has both spellings, they are two ids.
            found = table.con.execute(
                f"""SELECT count(*) FILTER (apart), count(*), min(examples) FILTER (apart) FROM (
                    SELECT count(*) = count(DISTINCT start) AS apart,
                        [min((value, first)), max((value, first))] AS examples
                    FROM (
                        SELECT {column} AS value, start, min(position) AS first FROM {events}
                        ASOF JOIN (SELECT DISTINCT unnest(?) AS start) ON position >= start
                        WHERE {column} IS NOT NULL GROUP BY ALL
                    ) GROUP BY plain_ids(value) HAVING min(value) <> max(value)
                )""",
                [table.starts],
            )
            [(apart, twice, examples)] = found.fetchall()
            if apart > twice / 2:
                shown = " and ".join(f"{quoted(value)} ({table.place(position)})" for value, position in examples)
                warnings[name] = (
                    f"The files spell {apart:,} values of column {quoted(name)} in two ways, such as {shown}, "
                    f"and each counts as two. {_CURE}"
                )
    return list(warnings.values())


def spelt_otherwise(con: Connection, listed: str, events: str, file: str) -> list[str]:
    """Of the ids in `listed` that `events` has only in another spelling."""
    with _plain_ids(con):
        [(count, example)] = con.execute(
            f"""SELECT count(DISTINCT absent.id), min((absent.id, event.id))
            FROM (FROM {listed} ANTI JOIN {events} USING (id)) absent
            JOIN {events} event ON plain_ids(absent.id) = plain_ids(event.id)"""
        ).fetchall()
    if not count:
        return []
    return [
        f"{file} spells {count:,} ids differently from the data, such as {quoted(example[0])} for "
        f"{quoted(example[1])}, so those frauds count as genuine. {_CURE}"
    ]


@contextmanager
def _plain_ids(con: Connection) -> Iterator[None]:
    # A lambda, since DuckDB evaluates a function's annotations.
    con.create_function("plain_ids", lambda ids: plain_ids(ids), ["VARCHAR"], "VARCHAR", type="arrow")  # type: ignore[call-overload]
    try:
        yield
    finally:
        con.remove_function("plain_ids")
