"""Where a table comes from: files, a copy of what is elsewhere, or memory.

Nothing here needs DuckDB until a source is opened.
"""

import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from txnflow.config import Config
from txnflow.config.addresses import BucketAddress, is_address, is_query, resolve
from txnflow.config.data import DataConfig
from txnflow.data.file_listing import file_states, folder_warnings, source_files, unchanged
from txnflow.data.headers import FormatOptions, WantedColumns
from txnflow.data.sources.local_copies import copy_of, needs_a_copy
from txnflow.data.sources.snapshots import LocalCopy
from txnflow.errors import DataError
from txnflow.store.files import checksum, digest

if TYPE_CHECKING:
    import pyarrow as pa

    from txnflow.data.database import Connection
    from txnflow.data.distributed_query import DistributedQuery
    from txnflow.data.table import Table


@dataclass(frozen=True)
class Identity:
    """What tells one state of a source from another. Ingest's key hashes all but the warnings."""

    checksums: list[str] = field(default_factory=list)
    partitions: list[list[str]] = field(default_factory=list)
    """For each file, the folders whose names hold columns."""
    warnings: list[str] = field(default_factory=list)
    """About rows that may be missing, or there twice."""


class Source(Protocol):
    @property
    def name(self) -> str: ...

    def files(self) -> list[Path]:
        """The local files that it reads. A source that does not exist is refused quickly."""

    def identity(self) -> Identity: ...

    def open(
        self, con: "Connection", wanted: WantedColumns, optional: Collection[str] = ()
    ) -> "AbstractContextManager[Table]": ...


@dataclass(frozen=True)
class Files:
    """A file, a folder, a glob or an address, and what is known of its format."""

    name: str
    options: FormatOptions = field(default_factory=FormatOptions)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", resolve(self.name, queries=True))

    @classmethod
    def of(cls, data: DataConfig, path: str | None = None) -> "Files":
        """The config's table, or another that is saved as it is."""
        return cls(data.path if path is None else path, FormatOptions(data.delimiter, data.encoding, data.sheet))

    def files(self) -> list[Path]:
        return source_files(self._local)

    def includes(self, location: str) -> bool:
        """Whether writing that file or object would replace a part of the table."""
        if is_query(self.name) or is_address(self.name) != is_address(location):
            return False
        if is_address(location):
            from txnflow.data.sources.buckets import BucketTable

            with tempfile.TemporaryDirectory(prefix="txnflow-") as scratch:
                return BucketTable(self.name).includes(BucketAddress.parse(location), Path(scratch))
        file = Path(location)
        if not file.exists():
            return False
        if needs_a_copy(self.name):  # a Delta table, or an SQLite database
            return file.resolve().is_relative_to(Path(self.name).resolve())
        return any(map(file.samefile, self.files()))

    @cached_property
    def _copy(self) -> LocalCopy | None:
        return copy_of(self.name) if needs_a_copy(self.name) else None

    @cached_property
    def _checksum(self) -> Callable[[Path, object], str]:
        """Reads a file again only if its state has changed."""
        return cache(lambda file, state: checksum(file))

    @property
    def _local(self) -> str:
        return self._copy.within(self._copy.folder) if self._copy else self.name

    def identity(self) -> Identity:
        files = self.files()
        try:
            checksums = [self._checksum(file, file_states([file]).get(file)) for file in files]
        except (PermissionError, FileNotFoundError) as error:
            raise DataError(
                f"Cannot read {error.filename}: {error.strerror}. Check the file and your right to read it."
            ) from None
        partitions = [[part for part in file.parent.parts if "=" in part] for file in files]
        version = [self._copy.version] if self._copy and self._copy.version else []
        return Identity(checksums + version, partitions, folder_warnings(self._local, files, checksums))

    @contextmanager
    def open(self, con: "Connection", wanted: WantedColumns, optional: Collection[str] = ()) -> Iterator["Table"]:
        from txnflow.data.formats.reader import open_files

        with unchanged(self._local) as files, open_files(con, files, self.options, wanted, optional) as table:
            yield table

    @contextmanager
    def open_for_tasks(
        self, runner: "DistributedQuery", wanted: Mapping[str, str], optional: Collection[str]
    ) -> Iterator["Table"]:
        """As `open`, for tasks to read."""
        from txnflow.data.formats.file_groups import open_file_groups

        with unchanged(self._local) as files:
            # With its time, so that what was read of a file in mid-rewrite is not taken for it once it is whole again.
            times = [file.stat().st_mtime_ns for file in files]
            versions = [digest(pair)[:32] for pair in zip(self.identity().checksums, times, strict=False)]
            with open_file_groups(runner, files, versions, self.options, wanted, optional) as table:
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
        self, con: "Connection", wanted: WantedColumns, optional: Collection[str] = ()
    ) -> "AbstractContextManager[Table]":
        from txnflow.data.formats.columnar import open_memory

        return open_memory(con, self.name, self.table, wanted, optional)


def sources_of(data: DataConfig) -> dict[str, Source]:
    """The config's sources by role: `data`, `labels` if it has a label file, and `join 0`, `join 1`, ..."""
    labels = {"labels": Files(data.label_file.path)} if data.label_file else {}
    joins = {f"join {number}": Files(join.path) for number, join in enumerate(data.joins)}
    return {"data": Files.of(data), **labels, **joins}


def sources_read(config: Config) -> dict[str, Source]:
    """All that ingest reads, by role: those of `data`, and the targets' label files."""
    label_files = {label_file_role(name): Files(t.labels.path) for name, t in config.targets.items() if t.labels}
    return sources_of(config.data) | label_files


def label_file_role(target: str) -> str:
    return f"labels of {target}"


def checksums_of(identities: Mapping[str, Identity]) -> dict[str, list[str]]:
    """The checksums by role, as keys and summaries hold them: `data` and `labels` are always there."""
    return {role: identities.get(role, Identity()).checksums for role in ("data", "labels", *identities)}


def local_files(path: str) -> list[Path]:
    """The files of a table that needs no copy. A wrong path is refused quickly."""
    return [] if needs_a_copy(path) else source_files(path)
