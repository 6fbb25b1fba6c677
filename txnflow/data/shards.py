"""A table of events as shards, so that no process need hold it all.

A query runs on each shard, in which the shard is called `events`, and the results are put together.
"""

import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from txnflow.data.database import Connection, one
from txnflow.features.periods import NEVER

ROWS_IN_A_GROUP = 1 << 17
"""A filter skips whole row groups of a Parquet file, so a file that is read in parts has smaller ones."""
_BUCKET_BITS = 6
_SHARDS_SHUFFLED_AT_ONCE = 8


class Shard(NamedTuple):
    query: str
    first: int = -NEVER
    last: int = NEVER
    """No event's time lies outside these."""
    file: Path | None = None
    """The Parquet file that the query reads, if a task stored one."""

    def apply(self, query: str) -> str:
        """The query, with this shard as its table `events`."""
        return f"WITH events AS NOT MATERIALIZED ({self.query}) FROM ({query})"


class QueryRunner(Protocol):
    """Where the queries of shards run. What it returns can be read with the connection of this process."""

    @property
    def width(self) -> int:
        """How many queries run at once."""

    def results(self, queries: Sequence[str]) -> list[str]:
        """A relation for each query."""

    def union(self, queries: Sequence[str], group_rows: int = ROWS_IN_A_GROUP) -> str:
        """One relation with the rows of all the queries."""

    def stored(self, queries: Sequence[str], group_rows: int = ROWS_IN_A_GROUP) -> list[Shard]:
        """A shard with the rows of each query, which is not run again when the shard is read."""

    def broadcast(self, query: str) -> str:
        """The rows that a query of this process gives now, as a relation that the shards' queries can read."""


@dataclass(frozen=True)
class LocalQuery:
    """Runs queries on one connection, for input that only this process can see."""

    con: Connection
    tables: list[str] = field(default_factory=list)
    width: int = 1

    def results(self, queries: Sequence[str]) -> list[str]:
        return [f"({query})" for query in queries]

    def union(self, queries: Sequence[str], group_rows: int = ROWS_IN_A_GROUP) -> str:
        return f"({' UNION ALL '.join(self.results(queries))})"

    def stored(self, queries: Sequence[str], group_rows: int = ROWS_IN_A_GROUP) -> list[Shard]:
        return [Shard(f"FROM {self.broadcast(query)}") for query in queries]

    def broadcast(self, query: str) -> str:
        table = f"rows_{uuid.uuid4().hex}"
        self.con.execute(f"CREATE TABLE {table} AS {query}")
        self.tables.append(table)
        return table


@contextmanager
def local_queries(con: Connection) -> Iterator[LocalQuery]:
    """What the runner stored is dropped at the end."""
    runner = LocalQuery(con)
    try:
        yield runner
    finally:
        for table in runner.tables:
            con.execute(f"DROP TABLE {table}")


@dataclass
class Shards:
    con: Connection
    shards: list[Shard]
    runner: QueryRunner
    reports: str = ""
    """A relation of a label file's frauds: `id` and `reported`. It is kept apart so that a new one changes no shard."""

    @classmethod
    def of_table(cls, con: Connection, table: str = "events") -> Self:
        """A table of this process, as a single shard."""
        return cls(con, [Shard(f"FROM {table}")], LocalQuery(con))

    def map(self, query: str) -> str:
        """A relation for `con`, with the rows that the query gives of every shard."""
        return self.runner.union(self._queries(query))

    def all_rows(self) -> str:
        """A relation of the whole table, which `con` reads by itself."""
        rows = Shard(" UNION ALL ".join(f"({shard.query})" for shard in self.shards))
        return f"({self.with_reports(rows).query})"

    def shuffle(self, query: str, then: str) -> str:
        """`map` of two queries in turn. Rows that the first gives the same `hashed` meet in one shard for `then`."""
        if len(self.shards) == 1:
            return self.map(Shard(query).apply(then))
        by_bucket = f"SELECT *, (hashed >> {64 - _BUCKET_BITS})::UTINYINT AS bucket FROM ({query}) ORDER BY bucket"
        rows = self.runner.union(self._queries(by_bucket), 1 << 13)
        buckets = 1 << _BUCKET_BITS
        step = math.ceil(buckets / max(len(self.shards) // _SHARDS_SHUFFLED_AT_ONCE, self.runner.width))
        groups = [Shard(f"FROM {rows} WHERE bucket >= {i} AND bucket < {i + step}") for i in range(0, buckets, step)]
        return Shards(self.con, groups, self.runner).map(then)

    def count(self, condition: str = "true") -> int:
        counts = self.map(f"SELECT count(*) AS n FROM events WHERE {condition}")
        return one(self.con, f"SELECT sum(n) FROM {counts}")[0]

    def count_distinct(self, column: str) -> int:
        hashes = f"SELECT DISTINCT hash({column}) AS hashed FROM events"
        counts = self.shuffle(hashes, "SELECT count(DISTINCT hashed) AS n FROM events")
        return one(self.con, f"SELECT sum(n) FROM {counts}")[0]

    def broadcast(self, query: str) -> str:
        """Rows of `con`, as a relation for the shards' queries."""
        return self.runner.broadcast(query)

    def select(self, query: str) -> Self:
        """What a query makes of each row. It is computed again at every use."""
        selected = [shard._replace(query=self.with_reports(shard).apply(query)) for shard in self.shards]
        return replace(self, shards=selected, reports="")

    def persist(self, query: str) -> Self:
        """As `select`, but computed once and stored. The query must leave each row's time as it is."""
        stored = self.runner.stored([shard.apply(query) for shard in self.shards], 1 << 15)
        pairs = zip(self.shards, stored, strict=True)
        return replace(self, shards=[new._replace(first=old.first, last=old.last) for old, new in pairs])

    def between(self, start: int = -NEVER, end: int = NEVER) -> Self:
        """A shard that lies within keeps its query, so that its results stay cached when the bounds have moved."""

        def restrict(shard: Shard) -> Shard:
            if start <= shard.first and shard.last < end:
                return shard
            query = shard.apply(f"FROM events WHERE time >= {start} AND time < {end}")
            return Shard(query, max(shard.first, start), min(shard.last, end - 1))

        overlapping = [shard for shard in self.shards if start <= shard.last and shard.first < end]
        return replace(self, shards=[restrict(shard) for shard in overlapping or self.shards[:1]])

    def with_time_ranges(self) -> Self:
        """Lets `between` skip shards."""
        ranges = self.runner.results(self._queries("SELECT min(time), max(time) FROM events"))
        bounded = []
        for shard, relation in zip(self.shards, ranges, strict=True):
            first, last = one(self.con, f"FROM {relation}")
            bounded.append(shard._replace(first=first or 0, last=last or 0))
        return replace(self, shards=bounded)

    def unlabelled(self) -> Self:
        """For queries that need no labels. They are faster, and their results outlast a new report."""
        return replace(self, reports="")

    def with_reports(self, shard: Shard) -> Shard:
        """The shard with the reported frauds marked. It must have `id`, `label` and `known_at`."""
        if not self.reports:
            return shard
        marked = "if(reported IS NULL, label, 1)::TINYINT AS label, reported AS known_at"
        joined = f"SELECT events.* REPLACE ({marked}) FROM events LEFT JOIN {self.reports} USING (id)"
        return shard._replace(query=shard.apply(joined))

    def report(self, query: str) -> None:
        """Mark as frauds the events of the query's `id`, known at `reported`."""
        self.reports = self.broadcast(f"FROM ({query}) ORDER BY id")

    def _queries(self, query: str) -> list[str]:
        return [self.with_reports(shard).apply(query) for shard in self.shards]
