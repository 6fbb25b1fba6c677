"""CSV and its relatives: the dialect, and a line-by-line reader for files that DuckDB will not take."""

import csv
import re
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

from txnflow.data.formats.detection import MAX_LINE_BYTES, PlainFile
from txnflow.data.headers import HEAD_ROWS, Row, find_header, named_width, tidy

_DELIMITERS = ",;\t|\x01^~"
_BLANK = " \t\n\0\x1a\xa0\ufeff"
_UNCLOSED = "has a quote that is never closed, as when a file is cut off"

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str
    header_end: int
    """The number of the header's last line."""
    names: tuple[str, ...]
    width: int
    """Values per row: more than the names if every row ends in a delimiter."""
    plain_top: bool
    """Whether no quote is open at the end of a line down to the header's, so that lines are records."""


def sniff(file: PlainFile, wanted: Sequence[str], delimiter: str | None) -> Dialect:
    """The dialect whose header has the most wanted names, and then the one that splits rows most evenly."""
    lines = []
    size = 0
    for line in islice(file.lines(), HEAD_ROWS):
        lines.append(line)
        size += len(line)
        if size > MAX_LINE_BYTES:
            break
    if stated := re.fullmatch(r'(?i)"?sep=(.)"?\s*', lines[0] if lines else ""):
        delimiter = delimiter or stated[1]
        lines[0] = "\n"
    head = "".join(lines)
    candidates = delimiter or [mark for mark in _DELIMITERS if mark in head] or ","
    return max((_scored_dialect(lines, mark, wanted) for mark in candidates), key=lambda scored: scored[0])[1]


def read_rows(file: PlainFile, dialect: Dialect) -> Iterator[Row]:
    lines = islice(file.lines(), dialect.header_end, None)
    names = list(dialect.names)
    width = dialect.width
    for line, _, cells, text in _records(lines, dialect.delimiter, dialect.quote, width):
        line += dialect.header_end
        if cells is None:
            yield Row(line, [text], _UNCLOSED)
        elif not cells[0].strip(_BLANK) and not "".join(cells).strip(_BLANK):
            continue
        elif names[0] in cells[0] and [tidy(cell) for cell in cells[: len(names)]] == names:
            continue  # the header again, where exports were joined
        elif len(cells) != width or (width > len(names) and named_width(cells) > len(names)):
            cause = "cut off or not part of the table" if len(cells) < width else "missing quotes around a value"
            values = "1 value" if len(cells) == 1 else f"{len(cells)} values"
            yield Row(line, [text], f"has {values} where the header has {len(names)}, as if {cause}")
        else:
            yield Row(line, cells)


def line_numbers(file: PlainFile, dialect: Dialect, rows: int) -> Sequence[int]:
    """The line on which each row starts, in a file that DuckDB has read as `rows` rows."""
    breaks = 0
    last = b"\n"
    with file.path.open("rb") as raw:
        while block := raw.read(1 << 22):
            breaks += block.count(b"\n")
            last = block[-1:]
    if breaks + (last != b"\n") == dialect.header_end + rows:
        return range(dialect.header_end + 1, dialect.header_end + 1 + rows)
    return array("I", (row.line for row in read_rows(file, dialect)))


def _scored_dialect(lines: list[str], delimiter: str, wanted: Sequence[str]) -> tuple[tuple[int, float, int], Dialect]:
    quote = _quote(lines, delimiter)
    records = [(end, cells or []) for _, end, cells, _ in _records(lines, delimiter, quote, None)] or [(0, [])]
    index, matches = find_header([cells for _, cells in records], wanted)
    end, header = records[index]
    names = tuple(tidy(name) for name in header[: named_width(header)]) or ("",)
    body = [cells for _, cells in records[index + 1 :] if named_width(cells)]
    widths = Counter(len(cells) for cells in body if named_width(cells) <= len(names) <= len(cells))
    width, fitting = max(widths.items(), key=lambda w: (w[1], w[0] == len(header)), default=(len(names), 0))
    # An extra empty value in some rows is a shifted row, not the file's format.
    if width != len(header) and 10 * fitting < 9 * widths.total():
        width = len(header)
    evenness = (fitting + 1) / (len(body) + 1) / (1 + index / HEAD_ROWS) if len(names) > 1 else 0
    plain_top = all(line.count(quote) % 2 == 0 for line in lines[:end])
    return (matches, evenness, len(names)), Dialect(delimiter, quote, end, names, width, plain_top)


def _quote(lines: list[str], delimiter: str) -> str:
    """Apostrophes count as quotes only where they surround values more often than they merely start one."""
    text = "".join(lines)
    mark = re.escape(delimiter)
    if "'" not in text:
        return '"'
    single, double = (
        len(re.findall(rf"(?m)(?:^|{mark}) *{q}(?:[^{q}\n]|{q}{q})*{q} *(?=$|{mark})", text)) for q in "'\""
    )
    opened = len(re.findall(rf"(?m)(?:^|{mark}) *'", text))
    return "'" if single > double and 10 * single >= 9 * opened else '"'


def _records(
    source: Iterable[str], delimiter: str, quote: str, width: int | None
) -> Iterator[tuple[int, int, list[str] | None, str]]:
    """First line, last line, values (None if the quotes make no sense) and the first line's text.

    A record with a broken quote costs one line: reading starts afresh on the next.
    """
    lines = iter(source)
    ahead: deque[str] = deque()
    padding = re.compile(rf"(?<={quote}) +(?={re.escape(delimiter)}|$)")

    def look_ahead(first: str, trim: bool) -> Iterator[str]:
        """`first` and the lines after it, which stay in `ahead` until a record is known to include them."""
        line = first
        size = len(line)
        for index in count():
            if size >= MAX_LINE_BYTES:
                return
            yield padding.sub("", line) if trim else line
            if index == len(ahead):
                ahead.extend(islice(lines, 1))
            if index == len(ahead):
                return
            line = ahead[index]
            size += len(line)

    def swallows_rows(first: str, more: int) -> bool:
        """Two stray quotes make one value of all between them. Then each line looks like a row by itself."""
        spanned = [first, *islice(ahead, more)]
        return more > 0 and (width or 0) > 2 and all(line.count(delimiter) + 1 == width for line in spanned)

    def split(line: str) -> tuple[list[str] | None, int]:
        """The values, and how many more lines they span."""
        misfit = None
        for trim, escape in ((False, None), (True, None), (True, "\\")):
            reader = csv.reader(
                look_ahead(line, trim),
                delimiter=delimiter,
                quotechar=quote,
                escapechar=escape,
                skipinitialspace=delimiter != " ",
                strict=True,
            )
            try:
                cells = next(reader)
            except (csv.Error, StopIteration):
                continue
            more = reader.line_num - 1
            if width in (None, len(cells)) and not swallows_rows(line, more):
                return cells, more
            if not more:
                misfit = misfit or cells
        plain = line.removesuffix("\n").split(delimiter)
        # Some exports never quote, so a value may start with a quoted word.
        if not misfit and len(plain) == width and all(cell.count(quote) % 2 == 0 for cell in plain):
            return plain, 0
        return misfit, 0

    number = 0
    while line := ahead.popleft() if ahead else next(lines, ""):
        number += 1
        text = line.removesuffix("\n")
        if quote not in text:
            yield number, number, text.split(delimiter), text
            continue
        cells, more = split(line)
        yield number, number + more, cells, text
        number += more
        for _ in range(more):
            ahead.popleft()
