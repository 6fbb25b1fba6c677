"""A table of events that no process need hold: a query runs on each of its pieces, and the answers are put together.

In such a query, the piece is called `events`. A table of this process is one piece, and takes the same queries.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from txnflow.training.features.periods import NEVER
from txnflow.training.sources.database import Connection, one
from txnflow.training.sources.spread import Spread, scan

_BUCKET_BITS = 6
_PIECES_REGROUPED_AT_ONCE = 8


class Piece(NamedTuple):
    query: str
    first: int = -NEVER
    last: int = NEVER
    """No event's time lies outside these."""

    def asked(self, query: str) -> str:
        return f"WITH events AS NOT MATERIALIZED ({self.query}) FROM ({query})"


@dataclass
class Pieces:
    con: Connection
    pieces: list[Piece]
    spread: Spread | None = None
    table: str = ""
    """Without `spread`, the quoted name of the table that the methods which change it act on."""
    reports: str = ""
    """With `spread`, a relation of a label file's frauds. Kept apart, a new one leaves the pieces as they are."""

    @classmethod
    def whole(cls, con: Connection, table: str = "events") -> Self:
        return cls(con, [Piece(f"FROM {table}")], table=table)

    def each(self, query: str) -> str:
        """A relation for `con`, with the rows that the query gives of every piece."""
        queries = self._asked(query)
        return scan(self.spread.computed(queries)) if self.spread else f"({queries[0]})"

    def regrouped(self, query: str, then: str) -> str:
        """`each` of two queries in turn. Rows that the first gives the same `hashed` meet in one piece for `then`."""
        if not self.spread or len(self.pieces) == 1:
            return self.each(Piece(query).asked(then))
        dealt = f"SELECT *, (hashed >> {64 - _BUCKET_BITS})::UTINYINT AS bucket FROM ({query}) ORDER BY bucket"
        found, buckets = scan(self.spread.computed(self._asked(dealt), 1 << 13)), 1 << _BUCKET_BITS
        step = math.ceil(buckets / max(len(self.pieces) // _PIECES_REGROUPED_AT_ONCE, self.spread.executor.width))
        groups = [
            Piece(f"FROM {found} WHERE bucket >= {at} AND bucket < {at + step}") for at in range(0, buckets, step)
        ]
        return Pieces(self.con, groups, self.spread).each(then)

    def count(self, condition: str = "true") -> int:
        found = self.each(f"SELECT count(*) AS found FROM events WHERE {condition}")
        return one(self.con, f"SELECT sum(found) FROM {found}")[0]

    def count_distinct(self, column: str) -> int:
        hashes = f"SELECT DISTINCT hash({column}) AS hashed FROM events"
        found = self.regrouped(hashes, "SELECT count(DISTINCT hashed) AS found FROM events")
        return one(self.con, f"SELECT sum(found) FROM {found}")[0]

    def shared(self, query: str) -> str:
        """Rows of `con`, as a relation for the pieces' queries."""
        return self.spread.shared(query) if self.spread else f"({query})"

    def select(self, query: str) -> Self:
        """What a query makes of each row. It is worked out again at every use."""
        pieces = [piece._replace(query=own) for piece, own in zip(self.pieces, self._asked(query), strict=True)]
        return replace(self, pieces=pieces, reports="")

    def between(self, start: int = -NEVER, end: int = NEVER) -> Self:
        """A piece that lies within keeps its query, so that its answers are still found when the bounds have moved."""
        cut = f"FROM events WHERE time >= {start} AND time < {end}"
        pieces = [
            own
            if start <= own.first and own.last < end
            else Piece(own.asked(cut), max(own.first, start), min(own.last, end - 1))
            for own in [own for own in self.pieces if start <= own.last and own.first < end] or self.pieces[:1]
        ]
        return replace(self, pieces=pieces)

    def unlabelled(self) -> Self:
        """For queries that need no labels. They are faster, and their answers outlast a new report."""
        return replace(self, reports="")

    def with_reports(self, piece: Piece) -> Piece:
        """Of any piece that has `id`, `label` and `known_at`."""
        if not self.reports:
            return piece
        marked = "if(reported IS NULL, label, 1)::TINYINT AS label, reported AS known_at"
        joined = f"SELECT events.* REPLACE ({marked}) FROM events LEFT JOIN {self.reports} USING (id)"
        return piece._replace(query=piece.asked(joined))

    def rewrite(self, query: str) -> None:
        """The query must leave each row's time as it is."""
        if not self.spread:
            self.con.execute(f"CREATE OR REPLACE TABLE {self.table} AS {self.pieces[0].asked(query)}")
            return
        files = self.spread.computed([piece.asked(query) for piece in self.pieces], 1 << 15)
        self.pieces = [own._replace(query=f"FROM {scan([file])}") for own, file in zip(self.pieces, files, strict=True)]

    def drop(self, *columns: str, rows: str = "false") -> None:
        """`rows` is a condition."""
        if self.spread:
            self.pieces = self.select(f"SELECT * EXCLUDE ({', '.join(columns)}) FROM events WHERE NOT ({rows})").pieces
            return
        self.con.execute(f"DELETE FROM {self.table} WHERE {rows}")
        for column in columns:
            self.con.execute(f"ALTER TABLE {self.table} DROP COLUMN {column}")

    def report(self, query: str) -> None:
        """Mark as frauds the events of the query's `id`, known at `reported`."""
        if self.spread:
            self.reports = self.spread.shared(f"FROM ({query}) ORDER BY id")
        else:
            marked = f"SET label = 1, known_at = reported FROM ({query}) known WHERE known.id = {self.table}.id"
            self.con.execute(f"UPDATE {self.table} {marked}")

    def note_times(self) -> None:
        """So that `between` can pass over pieces."""
        if self.spread:
            files = self.spread.computed(self._asked("SELECT min(time), max(time) FROM events"))
            for at, first, last in self.con.sql(f"SELECT file_index, * FROM {scan(files)}").fetchall():
                self.pieces[at] = Piece(self.pieces[at].query, first or 0, last or 0)

    def _asked(self, query: str) -> list[str]:
        return [self.with_reports(piece).asked(query) for piece in self.pieces]
