"""A stage's task cache: parts of its work, each named by a hash of all of its inputs.

A later attempt, or the same stage on a table that has grown, reuses the entries. It takes an entry by hard links, so
the entry takes no more disk space, and lasts as long as any stage that has it.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from txnflow.errors import DamagedError, FormatError
from txnflow.store.files import Document, checksum, writing

TASK_CACHE = ".shelf"
_CONTENTS = "contents.json"
_EARLIER_CACHES = 16


class _Contents(Document):
    """Every use checks these checksums, so an entry need not be synced to the disk."""

    files: dict[str, str]


@dataclass(frozen=True)
class TaskCache:
    folder: Path
    earlier: tuple[Path, ...] = ()

    @classmethod
    def within(cls, stage: Path, others: Path | None = None, pattern: str = "*") -> Self:
        """Call it under the stage's lock. `pattern` matches the stage folders in `others` that may have entries."""
        folder = stage / TASK_CACHE
        folder.mkdir(parents=True, exist_ok=True)
        for draft in folder.glob(".*"):
            shutil.rmtree(draft, ignore_errors=True)
        modified_at = {}
        for cache in others.glob(f"{pattern}/{TASK_CACHE}") if others else ():
            with suppress(FileNotFoundError):  # it is being cleaned away
                modified_at[cache] = cache.stat().st_mtime
        modified_at.pop(folder, None)
        return cls(folder, tuple(sorted(modified_at, key=modified_at.__getitem__, reverse=True)[:_EARLIER_CACHES]))

    def entry(self, key: str, make: Callable[[Path], object]) -> Path:
        """The entry's folder. On a cache miss, `make` writes its files."""
        if not self.find(key):
            with self._adding(key) as draft:
                make(draft)
                files = {file.name: checksum(file) for file in draft.iterdir()}
                _Contents(files=files).write(draft / _CONTENTS, durable=False)
        return self.folder / key

    def find(self, key: str) -> bool:
        """Link the entry in from an earlier cache if need be, and return whether it is here and intact."""
        for cache in (self.folder, *self.earlier):
            with suppress(DamagedError, FormatError, FileNotFoundError, PermissionError):
                if not (cache / key).exists():
                    continue
                if cache != self.folder:
                    with self._adding(key) as draft:
                        for file in (cache / key).iterdir():
                            link(file, draft / file.name)
                if all(checksum(self.folder / key / name) == stored for name, stored in self.checksums(key).items()):
                    return True
            shutil.rmtree(self.folder / key, ignore_errors=True)
        return False

    def checksums(self, key: str) -> dict[str, str]:
        return _Contents.read(self.folder / key / _CONTENTS).files

    @contextmanager
    def _adding(self, key: str) -> Iterator[Path]:
        with writing(self.folder), TemporaryDirectory(prefix=".", dir=self.folder) as parent:
            draft = Path(parent, key)
            draft.mkdir()
            yield draft
            try:
                draft.rename(self.folder / key)
            except OSError:
                if not (self.folder / key).exists():  # else a task that ran twice has made the same
                    raise


def link(file: Path, name: Path) -> None:
    """Hard-link a file that will never change, or copy it where hard links are not possible."""
    name.parent.mkdir(exist_ok=True)
    name.unlink(missing_ok=True)
    try:
        os.link(file, name)
    except OSError:
        shutil.copyfile(file, name)
