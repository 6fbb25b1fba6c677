"""What the readers of CSV, JSON and workbooks share: rows, the header, and matching the config's names to it."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import multimode
from typing import NamedTuple

from txnflow.errors import DataError

MAX_COLUMNS = 4096
HEAD_ROWS = 200
_QUOTED_CHARACTERS = 80
WantedColumns = Mapping[str, str] | None
"""Maps each column to the setting that names it. None asks for all that can be read."""


@dataclass(frozen=True)
class FormatOptions:
    """What the config says of the files' format. Whatever is None is detected."""

    delimiter: str | None = None
    encoding: str | None = None
    sheet: str | None = None


class TypedText(str):
    """A number or a time that the file stored as one, spelt as Python does. Its format is never ambiguous."""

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


def quoted(value: object) -> str:
    """Users' text for a message: short, on one line, and with nothing that a terminal would act on."""
    text = str(value)
    text = text if len(text) <= _QUOTED_CHARACTERS else text[:_QUOTED_CHARACTERS] + "..."
    return '"' + "".join(c if c.isprintable() or c == "\xa0" else ascii(c)[1:-1] for c in text) + '"'


def named_columns(names: Sequence[str]) -> str:
    """`column "a"` or `columns "a", "b"`."""
    return f"{'columns' if len(names) > 1 else 'column'} {', '.join(map(quoted, names))}"


def tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().strip("\ufeff\u200b\0").strip()


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", tidy(name)).casefold().split())


def loose(name: str) -> str:
    """What `Card ID`, `card_id` and `cardId` have in common."""
    return re.sub(r"[\s_-]+", "", folded(name))


def match_columns(names: Sequence[str], wanted: Sequence[str], file: str) -> list[int | None]:
    """Where each wanted column is among a file's `names`. The closest spelling wins; a tie is refused."""
    if len(names) > MAX_COLUMNS:
        raise DataError(
            f"{file} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}. Export the ones you need."
        )
    spellings = {normalize: list(map(normalize, names)) for normalize in (tidy, folded, loose)}

    def find(name: str) -> int | None:
        for normalize, normalized in spellings.items():
            count = normalized.count(normalize(name))
            if count > 1:
                raise DataError(f"{file} has {count} columns named {quoted(name)}. Rename all but one.")
            if count:
                return normalized.index(normalize(name))
        return None

    return [find(name) for name in wanted]


def missing_column(name: str, setting: str, names: Sequence[str], file: str) -> DataError:
    by_spelling = {loose(candidate): candidate for candidate in names}
    # One slip in four letters is near; "amount" and "account" are not.
    close = difflib.get_close_matches(loose(name), by_spelling, 1, 0.75 if len(name) < 5 else 0.8)
    listed = ", ".join(map(quoted, names[:30])) + (", ..." if len(names) > 30 else "")
    cure = f"Did you mean {quoted(by_spelling[close[0]])}?" if close else "Correct the setting or the file."
    if len(names) == 1:
        cure += " If that is several names in one, set data.delimiter."
    return DataError(f"{file} has no column {quoted(name)}, which {setting} names. It has {listed}. {cure}")


def named_width(row: Sequence[str]) -> int:
    """The length of a row without the empty cells at its end."""
    return next((len(row) - back for back, cell in enumerate(reversed(row)) if cell.strip()), 0)


def find_header(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> tuple[int, int]:
    """The index of the header among a file's first rows, and how many of the wanted names it has."""
    keys = {loose(name) for name in wanted}
    best_index = best_count = 0
    for index, row in enumerate(rows):
        if best_count == len(keys):
            break
        count = len(keys & {loose(cell) for cell in row[:MAX_COLUMNS]})
        if count > best_count:
            best_index, best_count = index, count
    if best_count > 1 or best_count == len(keys) > 0:
        return best_index, best_count

    # A title, export details or group names fill fewer cells than the rows below them.
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    common_width = max(multimode(filter(None, filled)), default=0)
    least_width = max(common_width, min(3, max(filled, default=0)))
    for index, row in enumerate(rows):
        # pandas leaves the name of its index empty.
        if filled[index] and filled[index] + (not row[0].strip()) >= least_width:
            return index, best_count
    return 0, best_count


def looks_like_values(row: Sequence[str]) -> bool:
    """Whether a supposed header is really the first event."""
    return 3 * sum(bool(re.fullmatch(r"[-+$]?\d[\d\s.,:/TZ+-]*", cell.strip())) for cell in row) > len(row)
