"""From a user's file to a plain one: no compression, no other encoding than UTF-8, and a harmless name.

What a file holds is told by its first bytes, since exports are often misnamed.
"""

import codecs
import io
import re
import shutil
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal

from xopen import xopen

from txnflow.data.file_listing import BINARY_SUFFIXES, table_suffix
from txnflow.errors import DataError
from txnflow.text import encoding_of

MAX_LINE_BYTES = 2_000_000
# Tables shrink some five to fifty times. The limit does not apply to a small file.
MAX_EXPANSION = 200
_FREELY_UNPACKED = 100_000_000

Kind = Literal["parquet", "arrow", "workbook", "json", "delimited", "empty"]

_ZIP = b"PK\x03\x04"
_XLS = b"\xd0\xcf\x11\xe0"
_SIGNATURES: dict[bytes, Kind] = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff" * 4: "arrow",
    _ZIP: "workbook",
    _XLS: "workbook",
}
_NOT_READ = {
    rb"Obj\x01": "an Avro file",
    rb"ORC[\x00-\x1f]": "an ORC file",
    rb"%PDF": "a PDF",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"version https://git-lfs": "a Git LFS pointer (run git lfs pull)",
    rb"(?is)\s*<(!doctype|html|\?xml|table)": "HTML or XML",
    rb"(?s).{257}ustar": "a tar archive",
}
_GUESSED = "is not UTF-8 and was read as Windows-1252. If its letters look wrong, set data.encoding."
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
        """The lines, each ending in a line feed but perhaps the last."""
        with self.path.open(encoding="utf-8-sig", errors="surrogateescape") as text:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES), ""), 1):
                if len(line) >= MAX_LINE_BYTES:
                    raise DataError(
                        f"{self.name} line {number} is longer than the limit of {MAX_LINE_BYTES:,} bytes. "
                        "Export the table without its longest columns."
                    )
                if not line.isascii() and _UNDECODED.search(line):
                    raise DataError(
                        f"{self.name} line {number} is not valid UTF-8, as when files of several encodings are "
                        "joined. Export it again as UTF-8, or set data.encoding."
                    )
                yield line


def unpack(file: Path, name: str, stem: Path, encoding: str | None) -> PlainFile:
    """Link or copy `file` to a path that starts with `stem`."""
    # DuckDB would take brackets and stars in the real name for a pattern.
    path = stem
    path.symlink_to(file.absolute())
    try:
        with path.open("rb") as packed, _zipped_file(packed, name) or xopen(packed, "rb", threads=0) as content:
            if not isinstance(getattr(content, "raw", None), io.FileIO):  # it is not the file itself
                path = stem.with_suffix(".unpacked")
                with path.open("wb") as plain:
                    while plain.write(content.read(1 << 20)):
                        _limit_expansion(name, packed.tell(), plain.tell())
    except Exception as error:  # each decompressor has a class of its own
        if isinstance(error, DataError) or getattr(error, "errno", None):  # with an errno, the disk's fault
            raise
        raise DataError(f"{name} is cut off or damaged ({error}). Export or download it again.") from None

    head = _head(path)
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            return PlainFile(name, path, kind)
    if head.startswith(b"SQLite format"):
        raise DataError(f"{name} is an SQLite database. Give it by itself, as a local file: sqlite:///FILE#TABLE")
    for pattern, what in _NOT_READ.items():
        if re.match(pattern, head):
            raise DataError(f"{name} is {what}, which txnflow cannot read. Save it as Parquet, CSV or xlsx.")

    detected = encoding_of(_first_letters(path) or head, encoding or "utf-8")
    notes = {_GUESSED} if detected == "cp1252" and not encoding else set()
    # Unicode shows itself, so the setting, which may be a model's and about another file, is for the rest.
    if not encoding or detected.startswith("utf") or (detected == "ascii" and "a".encode(encoding) != b"a"):
        encoding = detected
    if codecs.lookup(encoding).name not in ("ascii", "utf-8", "utf-8-sig"):
        path = _transcode(path, stem.with_suffix(".utf8"), encoding, name)
        head = _head(path)
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if not text and path.stat().st_size <= len(head):
        return PlainFile(name, path, "empty")
    is_binary = 10 * len(re.findall(rb"[\x02-\x08\x0e-\x1a]", head)) > 20 + len(head) // 3
    if is_binary or (table_suffix(file) in BINARY_SUFFIXES and b"\0" in head):
        raise DataError(f"{name} is damaged, or is not a table. Save it as Parquet, CSV or xlsx.")
    is_json = re.match(rb'\{\s*["}]|\[\s*(\{|\]\s*$)', text) or table_suffix(file) in (".jsonl", ".ndjson")
    return PlainFile(name, path, "json" if is_json else "delimited", notes)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def _first_letters(path: Path) -> bytes:
    """The first block that is not ASCII, which may be far down, and enough after it to finish a letter."""
    with path.open("rb") as file:
        while block := file.read(1 << 16):
            if not block.isascii():
                return block + file.read(64)
    return b""


def _limit_expansion(name: str, packed: int, unpacked: int) -> None:
    if unpacked > max(_FREELY_UNPACKED, MAX_EXPANSION * packed):
        raise DataError(
            f"{name} unpacks to more than {MAX_EXPANSION} times its size, which is the limit beyond "
            f"{_FREELY_UNPACKED // 10**6} MB. If it is a real table, unpack it yourself or save it as Parquet."
        )


def _zipped_file(packed: io.BufferedReader, name: str) -> IO[bytes] | None:
    if not packed.peek().startswith(_ZIP):
        return None
    with zipfile.ZipFile(packed) as archive:
        members = [m for m in archive.namelist() if not m.endswith("/") and not m.startswith("__MACOSX")]
        if "[Content_Types].xml" in members:
            for member in archive.infolist():
                _limit_expansion(name, member.compress_size, member.file_size)
            packed.seek(0)
            return None
        if len(members) != 1:
            raise DataError(
                f"{name} is an archive of {len(members)} files. Unpack it, or save the table as CSV or xlsx."
            )
        return archive.open(members[0])


def _transcode(path: Path, target: Path, encoding: str, name: str) -> Path:
    try:
        with path.open(encoding=encoding, newline="") as text, target.open("w", encoding="utf-8", newline="") as plain:
            shutil.copyfileobj(text, plain, 1 << 20)
    except UnicodeError as error:
        raise DataError(
            f"{name} is not valid {encoding} ({getattr(error, 'reason', error)}). "
            "Set data.encoding, or export it again as UTF-8."
        ) from None
    return target
