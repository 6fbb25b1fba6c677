"""What the readers of CSV, JSON and workbooks have in common: a file as names and a stream of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Typed(str):
    """A number or a time that the file stored as one, spelt as Python does. Its format is never in doubt."""

    __slots__ = ()


class Row(NamedTuple):
    line: int
    cells: Sequence[str | None]
    problem: str | None = None
    """Why the line is not a row of the table. `cells` then holds only its text."""


@dataclass(frozen=True)
class RowFile:
    names: list[str]
    rows: Callable[[], Iterator[Row]]
    """The rows below the header, without the empty ones."""
    counted_in: str = "line"
