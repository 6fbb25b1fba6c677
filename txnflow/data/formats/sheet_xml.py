"""What calamine does not tell of an xlsx sheet: zeros that a format puts before an id, and uncomputed formulas."""

import re
from functools import cache, reduce
from pathlib import PurePosixPath
from xml.etree import ElementTree
from zipfile import ZipFile

from txnflow.data.formats.detection import PlainFile
from txnflow.data.headers import TypedText, quoted
from txnflow.errors import DataError

EXACT_BELOW = 10**15
"""A spreadsheet keeps 15 digits of a number, whatever it writes to the file."""
MAX_EMPTY_CELLS = 50_000_000
"""calamine holds the whole rectangle around a sheet's values in memory, at 32 bytes a cell."""
_REFERENCE = re.compile(r"([A-Z]+)(\d+)")

CellTexts = dict[int, dict[int, str]]
"""By row and then column, both from 0."""


def hidden_texts(file: PlainFile, title: str) -> CellTexts:
    """The texts that replace calamine's values. A sheet that calamine could not hold is refused."""
    texts: CellTexts = {}
    row = -1
    height = width = filled = 0
    with ZipFile(file.path) as archive, archive.open(_sheet_member(archive, title)) as sheet:
        digits_by_style = _padded_styles(archive)
        for _, element in ElementTree.iterparse(sheet):
            if not element.tag.endswith("}row"):
                continue
            namespace = element.tag.removesuffix("row")
            row = int(element.get("r", row + 2)) - 1
            column = -1
            for cell in element:
                reference = _REFERENCE.fullmatch(cell.get("r", ""))
                column = _column_number(reference[1]) if reference else column + 1
                if len(cell):
                    filled += 1
                    height = row + 1
                    width = max(width, column + 1)
                    if text := _text(cell, namespace, digits_by_style.get(cell.get("s", "0"))):
                        texts.setdefault(row, {})[column] = text
            element.clear()
    if height * width - filled > MAX_EMPTY_CELLS:
        raise DataError(
            f"The sheet {quoted(title)} of {file.name} has values as far as row {height:,} and column {width:,}, with "
            f"more than {MAX_EMPTY_CELLS:,} empty cells between them. Delete the stray values, or save it as CSV."
        )
    return texts


def _text(cell: ElementTree.Element, namespace: str, digits: int | None) -> str | None:
    value = cell.findtext(f"{namespace}v")
    kind = cell.get("t", "n")
    if not value:
        # A formula that no spreadsheet has computed stays text, and is no missing value. An empty result has a type.
        formula = cell.findtext(f"{namespace}f")
        return None if formula is None or kind == "str" else f"={formula}"
    if digits and kind == "n" and value.isdecimal() and int(value) < EXACT_BELOW:
        return TypedText(value.zfill(digits))
    return None


@cache
def _column_number(letters: str) -> int:
    return reduce(lambda number, letter: 26 * number + ord(letter) - ord("A") + 1, letters, 0) - 1


def _sheet_member(archive: ZipFile, title: str) -> str:
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/*")
    [link] = (
        value for sheet in sheets if sheet.get("name") == title for key, value in sheet.items() if key.endswith("}id")
    )
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {each.get("Id"): each.attrib["Target"] for each in links}[link]
    return str(PurePosixPath("/xl", target)).lstrip("/")


def _padded_styles(archive: ZipFile) -> dict[str, int]:
    """The styles whose number format is one such as `000000`, with its number of digits."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    codes = {each.get("numFmtId"): each.get("formatCode", "") for each in styles.iterfind("{*}numFmts/*")}
    by_style = (codes.get(style.get("numFmtId"), "") for style in styles.iterfind("{*}cellXfs/*"))
    return {str(number): len(code) for number, code in enumerate(by_style) if set(code) == {"0"}}
