"""Excel workbooks, whose values have types. calamine reads them."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, time
from itertools import islice, zip_longest

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from txnflow.data.formats.detection import PlainFile
from txnflow.data.formats.sheet_xml import EXACT_BELOW, CellTexts, hidden_texts
from txnflow.data.headers import HEAD_ROWS, Row, RowFile, TypedText, find_header, folded, named_width, quoted, tidy
from txnflow.errors import DataError


def open_workbook(file: PlainFile, wanted: Sequence[str], sheet: str | None) -> RowFile:
    with _reading(file), file.path.open("rb") as raw:
        is_xlsx = raw.peek().startswith(b"PK")
        listed = CalamineWorkbook.from_filelike(raw).sheets_metadata
    worksheets = [worksheet for worksheet in listed if worksheet.typ == SheetTypeEnum.WorkSheet]
    if sheet is None:
        titles = [worksheet.name for worksheet in worksheets if worksheet.visible == SheetVisibleEnum.Visible]
    else:
        titles = [worksheet.name for worksheet in worksheets if folded(worksheet.name) == folded(sheet)]
        if not titles:
            known = ", ".join(quoted(worksheet.name) for worksheet in worksheets)
            raise DataError(f"{file.name} has no sheet {quoted(sheet)}. Set data.sheet to one of {known}.")
    last_row = 1_048_576 if is_xlsx else 65_536
    with _reading(file):
        texts = {title: hidden_texts(file, title) if is_xlsx else {} for title in titles}
    heads = {
        title: [[cell or "" for cell in row] for row in islice(_cells(file, title, texts[title]), HEAD_ROWS)]
        for title in titles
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

    def rows() -> Iterator[Row]:
        for number, row in islice(enumerate(_cells(file, title, texts[title]), 1), index + 1, None):
            cells = row[: len(names)]
            if any(cell and cell.strip() for cell in cells):
                if number == last_row:
                    file.notes.add("fills its sheet to the last row, so Excel may have cut the table short.")
                yield Row(number, cells + [None] * (len(names) - len(cells)))

    return RowFile(names, rows, "row")


def _cells(file: PlainFile, title: str, texts: CellTexts) -> Iterator[list[str | None]]:
    """Every row from the sheet's first, with every column from its first."""
    with _reading(file), file.path.open("rb") as raw:
        sheet = CalamineWorkbook.from_filelike(raw).get_sheet_by_name(title, load_merged_cells=False)
    values = sheet.iter_rows(preserve_errors=True, empty_as_none=True) if sheet.start else ()
    margin: list[str | None] = [None] * (sheet.start[1] if sheet.start else 0)
    # Rows or columns that hold only uncomputed formulas may lie beyond calamine's.
    for number, (row, _) in enumerate(zip_longest(values, range(max(texts, default=-1) + 1))):
        cells = margin + [_text(value) for value in row or ()]
        for column, text in texts.get(number, {}).items():
            cells += [None] * (column + 1 - len(cells))
            cells[column] = text
        yield cells


@contextmanager
def _reading(file: PlainFile) -> Iterator[None]:
    try:
        yield
    except (CalamineError, zipfile.BadZipFile, SyntaxError, LookupError, ValueError, zlib.error) as error:
        raise DataError(
            f"{file.name} is not a readable workbook ({error}). Save it again as xlsx, without a password."
        ) from None


def _text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, CellError):
        return value.value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime):
        return TypedText(value.date() if value.time() == time() else value)
    if isinstance(value, int | float):
        if abs(value) >= EXACT_BELOW:
            return TypedText(f"{value:.15e}")
        return TypedText(int(value) if value % 1 == 0 else value)
    return TypedText(value)
