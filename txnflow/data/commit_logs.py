"""What writers leave beside a table's files: logs of which ones they committed, and manifests that list them."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from urllib.parse import unquote

from txnflow.errors import DataError

STREAMING_LOG = "_spark_metadata"
_BATCH = re.compile(r"\d+(\.compact)?")
# Databricks marks the start and the commit of each write, whose id is in the names of its files.
_MARKER = re.compile(r"_(started|committed)_(\d+)")
_WRITE_ID = re.compile(r"-tid-(\d+)-")
_MANIFEST_BYTES = 65_536


def is_log(file: PurePath) -> bool:
    """Whether the file's content may be needed to tell which files make up the table."""
    is_batch = file.parent.name == STREAMING_LOG and _BATCH.fullmatch(file.name)
    return bool(is_batch or _MARKER.fullmatch(file.name) or "manifest" in file.name.lower())


def without_manifests(files: list[Path]) -> list[Path]:
    """A manifest is called one, and names other files. A table of shipping manifests does not."""

    def is_manifest(file: Path) -> bool:
        if "manifest" not in file.name.lower() or not (file.is_file() and os.access(file, os.R_OK)):
            return False
        with file.open("rb") as opened:
            head = unquote(opened.read(_MANIFEST_BYTES).decode(errors="replace"))
        listed = set(re.findall(r'[^/\\",\r\n]+', head))
        return any(other.name in listed for other in files if other != file)

    return [file for file in files if not is_manifest(file)]


def committed(files: list[Path]) -> list[Path]:
    """Without those that Spark would not read: a failed task's, an unfinished write's, and overwritten ones."""
    above = {folder for parent in {file.parent for file in files} for folder in (parent, *parent.absolute().parents)}
    for folder in {folder.absolute() for folder in above if os.path.isdir(folder / STREAMING_LOG)}:  # noqa: PTH112 (may not raise)
        names = _streamed_names(folder / STREAMING_LOG)
        files = [file for file in files if file.name in names or folder not in file.absolute().parents]
    markers = {folder: _markers(folder) for folder in {file.parent for file in files if _WRITE_ID.search(file.name)}}

    def is_current(file: Path) -> bool:
        write = _WRITE_ID.search(file.name)
        if not write:
            return True
        added, removed = markers[file.parent]
        return file.name not in removed and (write[1] not in added or file.name in added[write[1]])

    return list(filter(is_current, files))


def _streamed_names(log: Path) -> set[str]:
    """The log has the paths at which the files were written. Their names are unique, and outlast a move."""
    names = set()
    for batch in filter(lambda file: _BATCH.fullmatch(file.name), log.iterdir()):
        with _reading(batch):
            _, *entries = batch.read_text("utf-8").splitlines()  # after the version
            names |= {unquote(json.loads(entry)["path"]).rpartition("/")[2] for entry in entries}
    return names


def _markers(folder: Path) -> tuple[dict[str, set[str]], set[str]]:
    """The names that each write has committed, by its id, and those that any has removed."""
    added: dict[str, set[str]] = {}
    removed: set[str] = set()
    for file in folder.iterdir():
        if marker := _MARKER.fullmatch(file.name):
            with _reading(file):
                commit = json.loads(file.read_bytes()) if marker[1] == "committed" else {"added": [], "removed": []}
                added.setdefault(marker[2], set()).update(commit["added"])
                removed.update(commit["removed"])
    return added, removed


@contextmanager
def _reading(log: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError):
        raise DataError(
            f"{log} says which files Spark has committed, and cannot be read. Copy the folder again, whole."
        ) from None
