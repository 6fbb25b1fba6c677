"""From a user's file to a plain one: no compression, no other encoding than UTF-8, and a harmless name.

What a file holds is told by its first bytes, since exports are often misnamed.
"""

import bz2
import codecs
import gzip
import lzma
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

import pyarrow as pa

from txnflow.training.errors import DataError
from txnflow.training.sources.files import BINARY_SUFFIXES, table_suffix

MAX_LINE_BYTES = 2_000_000

Kind = Literal["parquet", "arrow", "workbook", "json", "delimited", "empty"]

_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda path: pa.input_stream(str(path), compression="zstd"),
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_READ = {
    rb"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password",
    rb"Obj\x01": "an Avro file",
    rb"ORC[\x00-\x1f]": "an ORC file",
    rb"SQLite format": "an SQLite database",
    rb"%PDF": "a PDF",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"version https://git-lfs": "a Git LFS pointer (run git lfs pull)",
    rb"(?is)\s*<(!doctype|html|\?xml|table)": "HTML or XML",
    rb"(?s).{257}ustar": "a tar archive",
}
_AS_WINDOWS_1252 = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", errors="ignore") or chr(byte) for byte in range(128, 256)
}
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class PlainFile:
    name: str
    """The user's file, as messages call it."""
    path: Path
    kind: Kind
    notes: set[str] = field(default_factory=set)
    """What had to be assumed while reading it."""

    def lines(self) -> Iterator[str]:
        """The lines, each ending in a line feed but perhaps the last. Stray bytes are Windows-1252."""
        with self.path.open(encoding="utf-8-sig", errors="surrogateescape") as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES), ""), 1):
                if len(line) >= MAX_LINE_BYTES:
                    raise DataError(
                        f"{self.name} line {number} is longer than the limit of {MAX_LINE_BYTES:,} bytes. "
                        "Export the table without its longest columns."
                    )
                if not line.isascii() and _UNDECODED.search(line):
                    self.notes.add(
                        "is not UTF-8 and was read as Windows-1252. If its letters look wrong, set data.encoding."
                    )
                    line = line.translate(_AS_WINDOWS_1252)
                yield line


def unpack(file: Path, name: str, stem: Path, encoding: str | None) -> PlainFile:
    """Link or copy `file` to a path that starts with `stem`."""
    # DuckDB would take brackets and stars in the real name for a pattern.
    path = stem
    path.symlink_to(file.absolute())
    try:
        if (packed := _open_packed(path, name)) is not None:
            path = stem.with_suffix(".unpacked")
            with packed, path.open("wb") as plain:
                shutil.copyfileobj(packed, plain, 1 << 20)
    except (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError, OSError) as error:
        if getattr(error, "errno", None):  # the disk's fault, not the file's
            raise
        raise DataError(f"{name} is cut off or damaged ({error}). Export or download it again.") from None

    head = _head(path)
    if head.startswith(b"PAR1"):
        return PlainFile(name, path, "parquet")
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return PlainFile(name, path, "arrow")
    if head.startswith(b"PK\x03\x04"):
        return PlainFile(name, path, "workbook")
    for pattern, what in _NOT_READ.items():
        if re.match(pattern, head):
            raise DataError(f"{name} is {what}, which txnflow cannot read. Save it as Parquet, CSV or xlsx.")

    encoding = _encoding(head, encoding)
    if encoding and codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig"):
        path = _transcode(path, stem.with_suffix(".utf8"), encoding, name)
        head = _head(path)
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if not text and path.stat().st_size <= len(head):
        return PlainFile(name, path, "empty")
    is_binary = 10 * len(re.findall(rb"[\x02-\x08\x0e-\x1a]", head)) > 20 + len(head) // 3
    if is_binary or (table_suffix(file) in BINARY_SUFFIXES and b"\0" in head):
        raise DataError(f"{name} is damaged, or is not a table. Save it as Parquet, CSV or xlsx.")
    is_json = re.match(rb'\{\s*["}]|\[\s*(\{|\]\s*$)', text) or table_suffix(file) in (".jsonl", ".ndjson")
    return PlainFile(name, path, "json" if is_json else "delimited")


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def _open_packed(path: Path, name: str) -> IO[bytes] | None:
    head = _head(path)
    for pattern, decompress in _DECOMPRESSORS.items():
        if re.match(pattern, head):
            return decompress(path)
    if not head.startswith(b"PK\x03\x04"):
        return None
    with zipfile.ZipFile(path) as archive:
        members = [m for m in archive.namelist() if not m.endswith("/") and not m.startswith("__MACOSX")]
        if "[Content_Types].xml" in members:
            return None
        if len(members) != 1:
            raise DataError(
                f"{name} is an archive of {len(members)} files. Unpack it, or save the table as CSV or xlsx."
            )
        return archive.open(members[0])


def _encoding(head: bytes, given: str | None) -> str | None:
    if head.startswith(codecs.BOM_UTF8):
        return None
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if given:
        return given
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _transcode(path: Path, target: Path, encoding: str, name: str) -> Path:
    try:
        with (
            path.open(encoding=encoding, newline="") as text,
            target.open("w", encoding="utf-8", newline="") as plain,
        ):
            shutil.copyfileobj(text, plain, 1 << 20)
    except UnicodeError as error:
        raise DataError(
            f"{name} is not valid {encoding} ({getattr(error, 'reason', error)}). "
            "Set data.encoding, or export it again as UTF-8."
        ) from None
    return target
