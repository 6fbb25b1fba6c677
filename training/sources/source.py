"""Where a table comes from: files, a copy of what is elsewhere, or memory.

Nothing here needs DuckDB until a source is opened.
"""

import glob
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from urllib.parse import unquote

from txnflow.training.config import Config
from txnflow.training.config.data import DataConfig
from txnflow.training.errors import DataError
from txnflow.training.sources.copies import DELTA_LOG, Copy, copy_of, needs_a_copy
from txnflow.training.store.files import checksum, digest

if TYPE_CHECKING:
    import pyarrow as pa

    from txnflow.training.sources.database import Connection
    from txnflow.training.sources.spread import Spread
    from txnflow.training.sources.table import Table

Wanted = Mapping[str, str] | None
"""Maps each column to the setting that names it. None asks for all that can be read."""
TEXT_SUFFIXES = frozenset({".csv", ".tsv", ".tab", ".psv", ".jsonl", ".ndjson"})
BINARY_SUFFIXES = frozenset({".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather", ".ipc", ".xlsx", ".xlsm"})
# In a folder these count only if nothing else does: beside a table they are notes and manifests.
_LOOSE_SUFFIXES = frozenset({".txt", ".asc", ".dat", ".json", ""})
# Tables that cannot be read are refused by name, since leaving them out would lose rows unnoticed.
_UNREAD_SUFFIXES = frozenset({".xls", ".ods", ".orc", ".avro"})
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


@dataclass(frozen=True)
class Identity:
    """What tells one state of a source from another. Prepare's key hashes all but the doubts."""

    checksums: list[str] = field(default_factory=list)
    partitions: list[list[str]] = field(default_factory=list)
    """For each file, the folders whose names hold columns."""
    doubts: list[str] = field(default_factory=list)
    """Warnings about rows that may be missing, or there twice."""


class Source(Protocol):
    @property
    def name(self) -> str: ...

    def files(self) -> list[Path]:
        """The local files that it reads. Refuses, quickly, a source that is not there."""

    def identity(self) -> Identity: ...

    def open(
        self, con: "Connection", wanted: Wanted, optional: Collection[str] = ()
    ) -> "AbstractContextManager[Table]": ...


@dataclass(frozen=True)
class Files:
    """A file, a folder, a glob or an address, and what is known of its format."""

    name: str
    delimiter: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    @classmethod
    def of(cls, data: DataConfig, path: str | None = None) -> "Files":
        """The config's table, or another that is saved as it is."""
        return cls(data.path if path is None else path, data.delimiter, data.encoding, data.sheet)

    def files(self) -> list[Path]:
        return source_files(self._local)

    @cached_property
    def _copy(self) -> tuple[Copy | None, object]:
        return copy_of(self.name) if needs_a_copy(self.name) else (None, None)

    @cached_property
    def _checksum(self) -> Callable[[Path, object], str]:
        return cache(lambda file, state: checksum(file))

    @property
    def _local(self) -> str:
        return copy.within(copy.folder) if (copy := self._copy[0]) else self.name

    def identity(self) -> Identity:
        files = self.files()
        try:
            checksums = [self._checksum(file, _states([file]).get(file)) for file in files]
        except (PermissionError, FileNotFoundError) as error:
            raise DataError(
                f"Cannot read {error.filename}: {error.strerror}. Check the file and your right to read it."
            ) from None
        partitions = [[part for part in file.parent.parts if "=" in part] for file in files]
        version = [copy.version] if (copy := self._copy[0]) and copy.version else []
        return Identity(checksums + version, partitions, folder_doubts(self._local, files, checksums))

    @contextmanager
    def open(self, con: "Connection", wanted: Wanted, optional: Collection[str] = ()) -> Iterator["Table"]:
        from txnflow.training.sources.opening import open_files

        with unchanged(self._local) as files, open_files(con, files, self, wanted, optional) as table:
            yield table

    @contextmanager
    def spread_out(self, spread: "Spread", wanted: Mapping[str, str], optional: Collection[str]) -> Iterator["Table"]:
        """As `open`, for tasks to read."""
        from txnflow.training.sources.portions import open_portions

        with unchanged(self._local) as files:
            # With its time, so that what was read of a file in mid-rewrite is not taken for it once it is whole again.
            times = [file.stat().st_mtime_ns for file in files]
            versions = [digest(own)[:32] for own in zip(self.identity().checksums, times, strict=False)]
            with open_portions(spread, files, versions, self, wanted, optional) as table:
                yield table


@dataclass(frozen=True)
class InMemory:
    """An Arrow table, which reads as it would from a Parquet file. It has no identity, so no stage can use it."""

    name: str
    table: "pa.Table"

    def files(self) -> list[Path]:
        return []

    def identity(self) -> Identity:
        return Identity()

    def open(
        self, con: "Connection", wanted: Wanted, optional: Collection[str] = ()
    ) -> "AbstractContextManager[Table]":
        from txnflow.training.sources.columnar import open_memory

        return open_memory(con, self.name, self.table, wanted, optional)


def sources_of(data: DataConfig) -> dict[str, Source]:
    """The config's sources by role: `data`, `labels` if it has a label file, and `join 0`, `join 1`, ..."""
    labels = {"labels": Files(data.label_file.path)} if data.label_file else {}
    joins = {f"join {number}": Files(join.path) for number, join in enumerate(data.joins)}
    return {"data": Files.of(data), **labels, **joins}


def sources_read(config: Config, target: str) -> dict[str, Source]:
    """By prepare, or by a target's label stage, whose label file has the role `examples`."""
    if not target:
        return sources_of(config.data)
    file, table = config.targets[target].labels, sources_of(config.data.model_copy(update={"label_file": None}))
    return table | ({"examples": Files(file.path)} if file else {})


def checksums_of(identities: Mapping[str, Identity]) -> dict[str, list[str]]:
    """As keys and summaries hold them, always with `data` and `labels`."""
    return {role: identities.get(role, Identity()).checksums for role in ("data", "labels", *identities)}


def local_files(path: str) -> list[Path]:
    """Those of a table that needs no copy. It refuses, quickly, a path that is wrong."""
    return [] if needs_a_copy(path) else source_files(path)


def source_files(path: str) -> list[Path]:
    """The table's files in path order. `path` is a file, a folder (searched to any depth) or a glob."""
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
    if not Path(path).is_file():
        _refuse_lake_tables(found)
    for file in found:
        if not file.is_file():
            raise DataError(f"{file} is not a regular file. Save the data to a file first.")
        if not os.access(file, os.R_OK):
            raise DataError(f"{file} cannot be read: permission denied. Change its permissions.")
    return sorted(set(found), key=lambda file: file.parts)


def _refuse_lake_tables(files: list[Path]) -> None:
    """Also where the path names only a part of one, such as its `data` folder or a partition."""
    parents = {file.parent for file in files}
    for folder in sorted({above for parent in parents for above in (parent.resolve(), *parent.resolve().parents)}):
        for pattern, kind in LAKE_TABLES.items():
            if marks := glob.glob(pattern, root_dir=folder):  # noqa: PTH207 (it passes over what cannot be listed)
                raise lake_table(str(folder), kind, min(marks))


def lake_table(folder: str, kind: str, mark: str) -> DataError:
    cure = "Name the whole table" if mark == DELTA_LOG else "Export it to Parquet, in a folder outside it"
    return DataError(
        f"{folder} is {kind} table (it has {mark}), whose folder also holds replaced and deleted rows. {cure}."
    )


def folder_doubts(path: str, files: list[Path], checksums: list[str]) -> list[str]:
    """Warnings about files that may be missing from the table, or in it twice."""
    doubts, seen = [], dict[object, str]()
    if Path(path).is_dir() and all(found := _list(Path(path))):
        doubts.append(f"{min(found[1]).name} is not read. If it is part of the table, give data.path as a glob.")
    for file, name, content in zip(files, short_names(files), checksums, strict=True):
        stem = file.parent, file.name.lower().rpartition(table_suffix(file) or "/")[0] or file.name
        if twin := seen.get(stem) or (file.stat().st_size > _HEADER_BYTES and seen.get(content)):
            return [*doubts, f"{twin} and {name} look like copies, and both are read. Move one away if so."]
        seen[stem] = seen[content] = name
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
