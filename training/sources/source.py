"""Where a table comes from. Nothing here needs DuckDB until a source is opened."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from txnflow.training.config.data import DataConfig
from txnflow.training.errors import DataError
from txnflow.training.sources.files import folder_doubts, source_files, unchanged
from txnflow.training.store.files import checksum

if TYPE_CHECKING:
    import pyarrow as pa

    from txnflow.training.sources.database import Connection
    from txnflow.training.sources.table import Table

Wanted = Mapping[str, str] | None
"""Maps each column to the setting that names it. None asks for all that can be read."""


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
    """A file, a folder or a glob, and what is known of its format."""

    name: str
    delimiter: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    @classmethod
    def of(cls, data: DataConfig, path: str | None = None) -> "Files":
        """The config's table, or another that is saved as it is."""
        return cls(data.path if path is None else path, data.delimiter, data.encoding, data.sheet)

    def files(self) -> list[Path]:
        return source_files(self.name)

    def identity(self) -> Identity:
        files = self.files()
        try:
            checksums = [checksum(file) for file in files]
        except (PermissionError, FileNotFoundError) as error:
            raise DataError(
                f"Cannot read {error.filename}: {error.strerror}. Check the file and your right to read it."
            ) from None
        partitions = [[part for part in file.parent.parts if "=" in part] for file in files]
        return Identity(checksums, partitions, folder_doubts(self.name, files, checksums))

    @contextmanager
    def open(self, con: "Connection", wanted: Wanted, optional: Collection[str] = ()) -> Iterator["Table"]:
        from txnflow.training.sources.opening import open_files

        with unchanged(self.name) as files, open_files(con, files, self, wanted, optional) as table:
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
    """The config's sources by role: `data`, and `labels` if it has a label file."""
    return {"data": Files.of(data), **({"labels": Files(data.label_file.path)} if data.label_file else {})}


def checksums_of(identities: Mapping[str, Identity]) -> dict[str, list[str]]:
    """As keys and summaries hold them, with every role."""
    return {role: identities.get(role, Identity()).checksums for role in ("data", "labels")}
