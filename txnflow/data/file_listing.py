"""The local files that make up a table: which they are, what they are called, and whether they have changed."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from txnflow.data.commit_logs import committed, without_manifests
from txnflow.errors import DataError

DELTA_LOG = "_delta_log"
TEXT_SUFFIXES = frozenset({".csv", ".tsv", ".tab", ".psv", ".jsonl", ".ndjson"})
BINARY_SUFFIXES = frozenset(
    {".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather", ".ipc", ".xlsx", ".xlsm", ".xls"}
)
# In a folder these count only if nothing else does: beside a table they are notes and manifests.
_FALLBACK_SUFFIXES = frozenset({".txt", ".asc", ".dat", ".json", ""})
# Tables that cannot be read are refused by name, since leaving them out would lose rows unnoticed.
_UNREAD_SUFFIXES = frozenset({".ods", ".orc", ".avro"})
_COMPRESSED_SUFFIXES = frozenset({".gz", ".gzip", ".zst", ".bz2", ".xz", ".zip"})
# Smaller files may be equal only because they hold no rows.
_HEADER_BYTES = 4096
# What marks the folder of a table whose log says which of its files still count.
LAKE_TABLES = {
    DELTA_LOG: "a Delta",
    ".hoodie": "a Hudi",
    "metadata/[v0-9]*.metadata.json*": "an Iceberg",
    "snapshot/snapshot-[0-9]*": "a Paimon",
}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def source_files(path: str) -> list[Path]:
    """The table's files in path order. `path` is a file, a folder (searched to any depth) or a glob."""
    files = _named_files(path)
    if not Path(path).is_file():
        _refuse_lake_tables(files)
        files = committed(files)
    if not files:
        raise DataError(f"{path} holds no table. txnflow reads Parquet, Arrow, CSV, TSV, JSON Lines and Excel.")
    for file in files:
        if not file.is_file():
            raise DataError(f"{file} is not a regular file. Save the data to a file first.")
        if not os.access(file, os.R_OK):
            raise DataError(f"{file} cannot be read: permission denied. Change its permissions.")
    return sorted(set(files), key=lambda file: file.parts)


def _named_files(path: str) -> list[Path]:
    if Path(path).exists():
        return _files_under(Path(path))
    if not glob.has_magic(path):
        raise DataError(f"{path} does not exist. Check the path; in a config it is relative to the config.")
    files = []
    fixed_parts = len(list(takewhile(lambda part: not glob.has_magic(part), Path(path).parts)))
    for match in map(Path, glob.glob(path, recursive=True)):  # noqa: PTH207 (Path.glob needs a root)
        if not any(map(_is_bookkeeping, match.parts[fixed_parts:])):
            files += _files_under(match)
    return without_manifests(files)


def _refuse_lake_tables(files: list[Path]) -> None:
    """Also where the path names only a part of one, such as its `data` folder or a partition."""
    parents = {file.parent for file in files}
    for folder in sorted({above for parent in parents for above in (parent.resolve(), *parent.resolve().parents)}):
        for pattern, kind in LAKE_TABLES.items():
            if marks := glob.glob(pattern, root_dir=folder):  # noqa: PTH207 (it skips what cannot be listed)
                raise lake_table(str(folder), kind, min(marks))


def lake_table(folder: str, kind: str, mark: str) -> DataError:
    cure = "Name the whole table" if mark == DELTA_LOG else "Export it to Parquet, in a folder outside it"
    return DataError(
        f"{folder} is {kind} table (it has {mark}), whose folder also holds replaced and deleted rows. {cure}."
    )


def folder_warnings(path: str, files: list[Path], checksums: list[str]) -> list[str]:
    """Warnings about files that may be missing from the table, or in it twice."""
    warnings = []
    tables, others = _list_folder(Path(path)) if Path(path).is_dir() else ([], [])
    if tables and others:
        warnings.append(f"{min(others).name} is not read. If it is part of the table, give data.path as a glob.")
    if uncommitted := set(_named_files(path)) - set(files):
        others_too = f", nor are {len(uncommitted) - 1:,} more files" if len(uncommitted) > 1 else ""
        warnings.append(f"{min(uncommitted).name} is not read{others_too}: Spark's log does not list it as committed.")
    seen: dict[object, str] = {}
    for file, name, checksum in zip(files, short_names(files), checksums, strict=True):
        stem = file.parent, file.name.lower().rpartition(table_suffix(file) or "/")[0] or file.name
        if stem in seen or (checksum in seen and file.stat().st_size > _HEADER_BYTES):
            earlier = seen.get(stem) or seen[checksum]
            return [*warnings, f"{earlier} and {name} look like copies, and both are read. Move one away if so."]
        seen[stem] = seen[checksum] = name
    return warnings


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
    folders = (name.partition("=") for name in file.absolute().parent.parts if "=" in name)
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, _, value in folders if key}


@contextmanager
def unchanged(path: str) -> Iterator[list[Path]]:
    """The files of `path`. If they change during the block, that is the error, whatever else went wrong."""
    files = source_files(path)
    before = file_states(files)

    def refuse_a_change() -> None:
        try:
            after = file_states(source_files(path))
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


def file_states(files: list[Path]) -> dict[Path, tuple[int, ...]]:
    states: dict[Path, tuple[int, ...]] = {}
    for file in files:
        with suppress(OSError):
            status = file.stat()
            states[file] = (status.st_ino, status.st_size, status.st_mtime_ns)
    return states


def _is_bookkeeping(name: str) -> bool:
    """Hidden files, Spark's `_SUCCESS`, Excel's lock files, checksums."""
    return (name.startswith((".", "_", "~$")) and "=" not in name) or name.endswith(".crc")


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    tables, others = _list_folder(path)
    return tables or others


def _list_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files that are tables by their suffix, and those that may be."""

    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename} cannot be listed: {error.strerror}. Change its permissions.")

    files = []
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = sorted(
            name for name in folders if not _is_bookkeeping(name) and Path(parent, name).resolve() not in seen
        )
        files += [Path(parent, name) for name in names if not _is_bookkeeping(name)]
    files = without_manifests(files)
    tables = [file for file in files if table_suffix(file) in TEXT_SUFFIXES | BINARY_SUFFIXES | _UNREAD_SUFFIXES]
    others = [file for file in files if table_suffix(file) in _FALLBACK_SUFFIXES]
    return tables, [file for file in others if file.stem.upper() not in ("README", "LICENSE", "MANIFEST")]
