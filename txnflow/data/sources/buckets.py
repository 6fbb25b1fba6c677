"""A table in a bucket: which objects it is made of, and a local copy of them."""

import glob
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from obstore.exceptions import BaseError, PermissionDeniedError

from txnflow.config.addresses import BucketAddress
from txnflow.data.commit_logs import STREAMING_LOG, is_log
from txnflow.data.file_listing import DELTA_LOG, LAKE_TABLES, lake_table, source_files
from txnflow.data.sources.snapshots import LocalCopy, Snapshot
from txnflow.errors import DataError, TransientError
from txnflow.store.buckets import open_store, translating_errors

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore

_DOWNLOADS_AT_ONCE = 8


class BucketTable:
    """An object, a folder or a glob. In a copy, and in its marks, an object is named BUCKET/KEY."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._place = BucketAddress.parse(address)
        self._key = self._place.key

    def is_delta(self) -> bool:
        """A part of such a table, or of another with a log, is refused: it also holds replaced and deleted rows."""
        with translating_errors(self._address):
            if self._single_object():  # which needs no right to list
                return False
            table = PurePosixPath(self._key)
            for folder in (folder for folder in (table, *table.parents) if not glob.has_magic(str(folder))):
                ignored = () if folder == table else (BaseError,)  # the right to list may begin further down
                for pattern, kind in LAKE_TABLES.items():
                    with suppress(*ignored):
                        if not self._has(str(folder / pattern)):
                            continue
                        if folder == table and pattern == DELTA_LOG:
                            return True
                        raise lake_table(f"{self._place.scheme}://{self._place.bucket / folder}", kind, pattern)
        return False

    def snapshot(self) -> Snapshot:
        """The objects that are there now. One that is added during the copy belongs to the next snapshot."""
        marks = self._marks()
        if not marks:
            raise DataError(f"{self._address} does not exist, or holds no file. Check the address.")

        def write(folder: Path, last: LocalCopy | None) -> LocalCopy:
            chosen = self._choose(marks, folder, last)
            self._fetch([name for name in chosen if not is_log(PurePosixPath(name))], marks, folder, last)
            marks_now = self._marks()
            if changed := [name for name in chosen if marks_now.get(name) != marks[name]]:
                raise self._changed(changed[0])
            fetched = [*chosen, *_logs(marks)]
            return self._copy.model_copy(update={"marks": {name: marks[name] for name in fetched}})

        return Snapshot(marks, write)

    def includes(self, place: BucketAddress, scratch: Path) -> bool:
        """Whether that object is one of the table's."""
        name = f"{place.bucket}/{place.key}"
        if place.cloud != self._place.cloud or not self._may_name(name):
            return False
        if place.key == self._key or self.is_delta():
            return True
        marks = self._marks()
        return name in marks and name in self._choose(marks, scratch, None)

    @cached_property
    def _store(self) -> "ObjectStore":
        return open_store(self._place.root)

    @property
    def _copy(self) -> LocalCopy:
        return LocalCopy(path=f"{self._place.bucket}/{self._key}".rstrip("/"))

    def _may_name(self, name: str) -> bool:
        """This matches more than a glob does, which then chooses among the files."""
        path = self._copy.path
        return name == path or any(fnmatchcase(name, path.replace("**/", "*") + below) for below in ("", "/*"))

    def _has(self, pattern: str) -> bool:
        if not glob.has_magic(pattern):
            return any(self._store.list(pattern, chunk_size=1))
        objects = self._store.list_with_delimiter(pattern.rpartition("/")[0])["objects"]
        return any(fnmatchcase(entry["path"], pattern) for entry in objects)

    def _single_object(self) -> list["ObjectMeta"]:
        # S3 refuses to say that a key is missing to those who may not list the whole bucket.
        with suppress(FileNotFoundError, PermissionDeniedError):
            if self._key and (entry := self._store.head(self._key))["size"]:
                return [entry]
        return []

    def _marks(self) -> dict[str, str]:
        """For each object that the address may name, and each log of commits, its size, time and tag."""
        fixed = "/".join(takewhile(lambda part: not glob.has_magic(part), self._key.split("/")))
        with translating_errors(self._address):
            entries = self._single_object()
            if not entries:
                entries = list(self._store.list(fixed or None).collect())
                for above in PurePosixPath(fixed).parents:
                    with suppress(BaseError):  # the right to list may begin further down
                        entries += self._store.list(str(above / STREAMING_LOG)).collect()
        objects = {PurePosixPath(self._place.bucket, entry["path"]): entry for entry in entries}
        folders = {folder for name in objects for folder in name.parents} | {PurePosixPath(self._place.bucket, fixed)}
        table_folders = {folder for name in objects if self._may_name(str(name)) for folder in name.parents}
        marks = {}
        for name, entry in objects.items():
            # Some tools write an empty object for each folder.
            is_folder = not entry["size"] and (name in folders or not (name.suffix or is_log(name)))
            logged_folder = name.parent.parent if name.parent.name == STREAMING_LOG else name.parent
            if not is_folder and (self._may_name(str(name)) or (is_log(name) and logged_folder in table_folders)):
                marks[str(name)] = f"{entry['size']} {entry['last_modified']} {entry['e_tag']}"
        return marks

    def _choose(self, marks: dict[str, str], folder: Path, last: LocalCopy | None) -> list[str]:
        """Empty files stand in for the objects, so that those that count are chosen as in a local folder."""
        for name in marks:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name in marks:
            (folder / name).touch()
        self._fetch(_logs(marks), marks, folder, last)
        try:
            return [file.relative_to(folder).as_posix() for file in source_files(self._copy.within(folder))]
        except DataError as error:
            shown = error.args[0].replace(glob.escape(f"{folder}/"), f"{folder}/")
            raise DataError(shown.replace(f"{folder}/", f"{self._place.scheme}://")) from None

    def _fetch(self, names: list[str], marks: dict[str, str], folder: Path, last: LocalCopy | None) -> None:
        def fetch(name: str) -> None:
            (folder / name).unlink()
            if last and last.marks.get(name) == marks[name]:
                with suppress(OSError):
                    os.link(last.folder / name, folder / name)
                    return
            self._download(name, folder / name)

        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(fetch, names))

    def _download(self, name: str, target: Path) -> None:
        with translating_errors(self._address), target.open("wb") as file:
            try:
                file.writelines(self._store.get(name.partition("/")[2]))
            except FileNotFoundError:
                raise self._changed(name) from None

    def _changed(self, name: str) -> TransientError:
        return TransientError(f"{name} changed while {self._address} was read. Wait until the export has finished.")


def _logs(marks: dict[str, str]) -> list[str]:
    return [name for name in marks if is_log(PurePosixPath(name))]
