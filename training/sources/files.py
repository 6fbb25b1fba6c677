"""The files that a path names, and whether they changed while they were read."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from txnflow.training.errors import DataError

TEXT_SUFFIXES = frozenset({".csv", ".tsv", ".tab", ".psv", ".jsonl", ".ndjson"})
BINARY_SUFFIXES = frozenset({".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather", ".ipc", ".xlsx", ".xlsm"})
# In a folder these count only if nothing else does: beside a table they are notes and manifests.
_LOOSE_SUFFIXES = frozenset({".txt", ".asc", ".dat", ".json", ""})
# Tables that cannot be read are refused by name, since leaving them out would lose rows unnoticed.
_UNREAD_SUFFIXES = frozenset({".xls", ".ods", ".orc", ".avro"})
_COMPRESSED_SUFFIXES = frozenset({".gz", ".gzip", ".zst", ".bz2", ".xz", ".zip"})
# Smaller files may be equal only because they hold no rows.
_HEADER_BYTES = 4096
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def source_files(path: str) -> list[Path]:
    """The table's files in path order. `path` is a file, a folder (searched to any depth) or a glob."""
    if re.search(r"(^|/)[a-z][a-z0-9]+:/", path) and not Path(path).exists():
        raise DataError(f"{path} is an address, and txnflow reads local files. Download or mount the data.")
    if Path(path).exists():
        found = _files_under(Path(path)) if Path(path).is_dir() else [Path(path)]
    elif glob.has_magic(path):
        found, fixed = [], len(list(takewhile(lambda part: not glob.has_magic(part), Path(path).parts)))
        for match in map(Path, glob.glob(path, recursive=True)):  # noqa: PTH207 (Path.glob needs a root)
            if not any(map(_is_bookkeeping, match.parts[fixed:])):
                found += _files_under(match) if match.is_dir() else [match]
    else:
        raise DataError(f"{path} does not exist. Check the path; in a config it is relative to the config.")
    if not found:
        raise DataError(f"{path} holds no table. txnflow reads Parquet, Arrow, CSV, TSV, JSON Lines and xlsx.")
    for file in found:
        if not file.is_file():
            raise DataError(f"{file} is not a regular file. Save the data to a file first.")
        if not os.access(file, os.R_OK):
            raise DataError(f"{file} cannot be read: permission denied. Change its permissions.")
    return sorted(set(found), key=lambda file: file.parts)


def folder_doubts(path: str, files: list[Path], checksums: list[str]) -> list[str]:
    """Warnings about files that may be missing from the table, or in it twice."""
    doubts, seen = [], dict[object, str]()
    if Path(path).is_dir() and all(found := _list(Path(path))):
        doubts.append(f"{min(found[1]).name} is not read. If it is part of the table, give data.path as a glob.")
    for file, name, checksum in zip(files, short_names(files), checksums, strict=True):
        stem = file.parent, file.name.lower().rpartition(table_suffix(file) or "/")[0] or file.name
        if twin := seen.get(stem) or (file.stat().st_size > _HEADER_BYTES and seen.get(checksum)):
            return [*doubts, f"{twin} and {name} look like copies, and both are read. Move one away if so."]
        seen[stem] = seen[checksum] = name
    return doubts


def table_suffix(file: Path) -> str:
    """The suffix that says what a file holds, behind any compression: `.csv` for `a.CSV.gz`."""
    if file.suffix.lower() in _COMPRESSED_SUFFIXES:
        file = file.with_suffix("")
    return file.suffix.lower()


def short_names(files: list[Path]) -> list[str]:
    """Names for messages: each file's path below the folder that they share."""
    root = os.path.commonpath([file.absolute().parent for file in files])
    return [os.fsencode(file.absolute().relative_to(root)).decode(errors="replace") for file in files]


def partition_values(file: Path) -> dict[str, str | None]:
    """The `key=value` folders above a file, which are columns."""
    pairs = (folder.partition("=") for folder in file.absolute().parent.parts)
    return {
        unquote(key): None if value == _HIVE_NULL else unquote(value) for key, equals, value in pairs if key and equals
    }


@contextmanager
def unchanged(path: str) -> Iterator[list[Path]]:
    """The files of `path`. If they change during the block, that is the error, whatever else went wrong."""
    files = source_files(path)
    before = _states(files)

    def refuse_a_change() -> None:
        try:
            after = _states(source_files(path))
        except DataError:
            after = {}
        if changed := sorted(file for file in before | after if before.get(file) != after.get(file)):
            raise DataError(
                f"{changed[0]} changed while it was being read. Wait until the export has finished, then try again."
            ) from None

    try:
        yield files
    except Exception:
        refuse_a_change()
        raise
    refuse_a_change()


def _states(files: list[Path]) -> dict[Path, tuple[int, ...]]:
    states: dict[Path, tuple[int, ...]] = {}
    for file in files:
        try:
            status = file.stat()
        except OSError:
            continue
        states[file] = (status.st_ino, status.st_size, status.st_mtime_ns)
    return states


def _is_bookkeeping(name: str) -> bool:
    """Hidden files, Spark's `_SUCCESS`, Excel's lock files, checksums."""
    return (name.startswith((".", "_", "~$")) and "=" not in name) or name.endswith(".crc")


def _files_under(folder: Path) -> list[Path]:
    tables, loose = _list(folder)
    return tables or loose


def _list(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files that are tables by their suffix, and those that may be."""

    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename} cannot be listed: {error.strerror}. Change its permissions.")

    found, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if "_delta_log" in folders:
            raise DataError(f"{parent} is a Delta table, whose folder also holds deleted rows. Export it to Parquet.")
        seen.add(Path(parent).resolve())
        folders[:] = sorted(
            name for name in folders if not _is_bookkeeping(name) and Path(parent, name).resolve() not in seen
        )
        found += [Path(parent, name) for name in names if not _is_bookkeeping(name)]
    tables = [file for file in found if table_suffix(file) in TEXT_SUFFIXES | BINARY_SUFFIXES | _UNREAD_SUFFIXES]
    return tables, [
        file
        for file in found
        if table_suffix(file) in _LOOSE_SUFFIXES and file.stem.upper() not in ("README", "LICENSE", "MANIFEST")
    ]
