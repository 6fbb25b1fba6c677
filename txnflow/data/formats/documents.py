"""JSON and Excel workbooks, whose values have types. A nested key is the column `outer.inner`."""

import json
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from functools import partial, reduce
from itertools import islice
from operator import getitem
from typing import Any

from txnflow.data.formats.detection import PlainFile
from txnflow.data.headers import (
    HEAD_ROWS,
    MAX_COLUMNS,
    Row,
    RowFile,
    TypedText,
    find_header,
    folded,
    loose,
    named_width,
    quoted,
    tidy,
)
from txnflow.errors import DataError

MAX_LIST_BYTES = 100_000_000
_JSON_HEAD_ROWS = 1000

# Numbers keep their spelling, so no digit of a long id is lost.
_decode = json.JSONDecoder(parse_float=TypedText, parse_int=TypedText, parse_constant=TypedText, strict=False).decode
_LAST_ROW = 1_048_576
# A spreadsheet keeps 15 digits of a number, whatever it writes to the file.
_EXACT_BELOW = 10**15


def open_json(file: PlainFile, wanted: Sequence[str]) -> RowFile:
    unseen = {loose(name) for name in wanted}
    path = _path_to_rows(file, unseen)
    objects = partial(_objects_of_lines, file) if path is None else partial(_objects_of_list, file, path)

    # Writers leave out keys whose value is null, so a wanted key may first appear anywhere.
    keys: dict[str, None] = {}
    for count, (_, values) in enumerate(objects()):
        for key in values if isinstance(values, dict) else ():
            if key not in keys:
                keys[key] = None
                unseen.discard(loose(key))
        if (wanted and count >= _JSON_HEAD_ROWS and not unseen) or len(keys) > MAX_COLUMNS:
            break
    names = list(keys)

    def rows() -> Iterator[Row]:
        for line, values in objects():
            if isinstance(values, dict):
                yield Row(line, [values.get(name) for name in names])
            else:
                yield Row(line, [values], "is not a whole JSON object, as when one is cut off or spans several lines")

    return RowFile(names, rows, "line" if path is None else "row")


def _path_to_rows(file: PlainFile, wanted: set[str]) -> tuple[str, ...] | None:
    """The keys that lead to the list of rows in a file that is one JSON value. None for JSON Lines."""
    with file.path.open(encoding="utf-8-sig", errors="replace") as opened:
        if opened.read(4096).lstrip().startswith("["):
            return ()
        opened.seek(0)
        text = opened.read(MAX_LIST_BYTES).strip()
    try:
        document = _decode(text)
        top_level = _flat(document)
        lists = dict(_lists_in(document))
    except (ValueError, RecursionError, AttributeError):
        return None

    def matches(keys: Iterable[str]) -> int:
        return len(wanted & set(map(loose, keys)))

    # An API's answer has its rows under a key, perhaps beside a list of links or errors.
    fit = {path: (matches(_flat(rows[0])) if rows else 0, len(rows)) for path, rows in lists.items()}
    best = max(fit, key=fit.__getitem__, default=None)
    if best is not None and (not matches(top_level) or fit[best][0] > matches(top_level)):
        keys = {path: rows[0].keys() for path, rows in lists.items() if rows}
        alike = [".".join(path) for path in keys if keys[path] == keys.get(best)]
        if len(alike) > 1:
            raise DataError(
                f"{file.name} has rows under each of {', '.join(map(quoted, alike[:3]))}. "
                "Export them as one list, or as JSON Lines."
            )
        return best
    if "\n" in text or (not matches(top_level) and any(isinstance(value, dict | list) for value in document.values())):
        raise DataError(
            f"{file.name} is one JSON object, with keys such as {', '.join(map(quoted, list(document)[:5]))}, and no "
            'list of rows. Write one object a line; in pandas, to_json(orient="records", lines=True).'
        )
    return None


def _lists_in(value: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    for key, inner in value.items():
        if isinstance(inner, dict):
            yield from _lists_in(inner, (*path, key))
        elif isinstance(inner, list) and all(isinstance(row, dict) for row in inner[:1]):
            yield (*path, key), inner


def _objects_of_lines(file: PlainFile) -> Iterator[tuple[int, dict[str, str | None] | str]]:
    for number, line in enumerate(file.lines(), 1):
        if text := line.strip().lstrip("\ufeff"):
            try:
                value = _decode(text)
                yield number, _flat(value) if isinstance(value, dict) else text
            except (ValueError, RecursionError):
                yield number, text


def _objects_of_list(file: PlainFile, path: tuple[str, ...]) -> Iterator[tuple[int, dict[str, str | None] | str]]:
    if file.path.stat().st_size > MAX_LIST_BYTES:
        raise DataError(
            f"{file.name} is one JSON list of more than {MAX_LIST_BYTES:,} bytes, the limit for one. "
            "Export it as JSON Lines, one object a line."
        )
    try:
        for number, value in enumerate(reduce(getitem, path, _decode(file.path.read_text(encoding="utf-8-sig"))), 1):
            yield number, _flat(value) if isinstance(value, dict) else str(value)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file.name} is not a JSON list of objects ({error}). Export it again.") from None


def _flat(values: dict[str, Any], prefix: str = "") -> dict[str, str | None]:
    flat: dict[str, str | None] = {}
    for key, value in values.items():
        if value is None or isinstance(value, str):
            flat[prefix + key] = value
        elif isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = json.dumps(value)
    return flat


def open_workbook(file: PlainFile, wanted: Sequence[str], sheet: str | None) -> RowFile:
    with _open_book(file, data_only=True) as book:
        if sheet is None:
            worksheets = [worksheet for worksheet in book.worksheets if worksheet.sheet_state == "visible"]
        else:
            worksheets = [worksheet for worksheet in book.worksheets if folded(worksheet.title) == folded(sheet)]
            if not worksheets:
                titles = ", ".join(quoted(worksheet.title) for worksheet in book.worksheets)
                raise DataError(f"{file.name} has no sheet {quoted(sheet)}. Set data.sheet to one of {titles}.")
        heads = {
            worksheet.title: [[_text(v) or "" for v in row] for row in islice(_values(worksheet), HEAD_ROWS)]
            for worksheet in worksheets
        }

    header_rows = {}
    ranks = {}
    for title, head in heads.items():
        if any(map(named_width, head)):
            header_rows[title], matches = find_header(head, wanted)
            ranks[title] = matches, named_width(head[header_rows[title]]) > 2
    if not ranks:
        return RowFile([], lambda: iter(()))
    best_rank = max(ranks.values())
    best = [title for title in ranks if ranks[title] == best_rank]
    if len(best) > 1 and (best_rank[0] or not wanted):
        raise DataError(
            f"{file.name} has a table on each of the sheets {', '.join(map(quoted, best))}. "
            "Set data.sheet to the one to read."
        )
    title = best[0]
    index = header_rows[title]
    header = heads[title][index]
    names = [tidy(name) for name in header[: named_width(header)]]
    return RowFile(names, lambda: _rows(file, title, index + 1, len(names)), "row")


def _rows(file: PlainFile, title: str, header_row: int, width: int) -> Iterator[Row]:
    with _open_book(file, data_only=True) as results, _open_book(file, data_only=False) as formulas:
        values = _values(results[title])
        if _has_formulas(file):
            # A formula that no spreadsheet has computed has no result. It stays text, not a missing value.
            values = (
                [formula if result is None else result for result, formula in zip(*pair, strict=False)]
                for pair in zip(values, _values(formulas[title]), strict=True)
            )
        for number, row in islice(enumerate(values, 1), header_row, None):
            cells = [_text(value) for value in row[:width]]
            if any(cell and cell.strip() for cell in cells):
                if number == _LAST_ROW:
                    file.notes.add("fills its sheet to the last row, so Excel may have cut the table short.")
                yield Row(number, cells + [None] * (width - len(cells)))


@contextmanager
def _open_book(file: PlainFile, data_only: bool) -> Iterator[Any]:
    import openpyxl  # takes a quarter of a second, and few tables are workbooks

    try:
        with file.path.open("rb") as raw, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")
            yield openpyxl.load_workbook(raw, read_only=True, data_only=data_only, keep_links=False)
    except (zipfile.BadZipFile, SyntaxError, LookupError, ValueError, TypeError, OSError, zlib.error) as error:
        raise DataError(f"{file.name} is not a readable xlsx workbook ({error}). Save it again.") from None


def _values(worksheet: Any) -> Iterator[Sequence[Any]]:
    # Some writers state a wrong size, which would cut the table short.
    worksheet.reset_dimensions()
    for row in worksheet.iter_rows():
        # A formula whose result is empty text differs from one without a result only in its type.
        yield ["" if cell.value is None and cell.data_type == "str" else _padded(cell) for cell in row]


def _padded(cell: Any) -> Any:
    """A whole number in a format such as `000000` is an id with its zeros."""
    if type(cell.value) is int and cell.value >= 0 and set(cell.number_format or "") == {"0"}:
        return cell.value if cell.value >= _EXACT_BELOW else TypedText(str(cell.value).zfill(len(cell.number_format)))
    return cell.value


def _has_formulas(file: PlainFile) -> bool:
    with zipfile.ZipFile(file.path) as archive:
        for member in archive.namelist():
            if "worksheets/" in member:
                with archive.open(member) as sheet:
                    tail = b""
                    while block := sheet.read(1 << 20):
                        if b"</f>" in tail + block:
                            return True
                        tail = block[-3:]
    return False


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime):
        return TypedText(value.date() if value.time() == time() else value)
    if isinstance(value, int | float):
        return TypedText(f"{value:.15e}" if abs(value) >= _EXACT_BELOW else value)
    return TypedText(value) if isinstance(value, date | time | timedelta) else str(getattr(value, "text", value))
