"""Where a home's files are kept. Stages and commands work on local paths, and call a storage at their edges.

For a local home those paths are the home itself, so there is nothing to fetch or publish. `BucketStorage` has the same
methods for a home in a bucket, whose local paths are a cache.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from txnflow.config.root import RuntimeConfig
from txnflow.store.files import Lock
from txnflow.store.manifest import Manifest, verify

DEFAULT_LEASE = RuntimeConfig().lease
EVERY_FILE = ("",)
TRASH = ".trash"


@dataclass(frozen=True)
class Usage:
    bytes: int
    modified: float
    exists: bool = True


class Storage:
    """A local home. Every path that the methods take or give lies under `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def address(self, path: Path) -> str:
        """How to reach the path from anywhere that the home can be reached."""
        return str(path)

    def lock(self, path: Path, lease: timedelta = DEFAULT_LEASE) -> Lock:
        """A lock that excludes every other user of the home. One on another machine ends after `lease` of silence."""
        return Lock(path)

    def expect_outages(self) -> None:
        """From now on, wait for a store that is away. That is also so once a lock has been taken."""

    def giving_up_when(self, is_stopping: Callable[[], object]) -> AbstractContextManager[None]:
        """Within the block, a request to stop ends the wait for a store that is away."""
        return nullcontext()

    def exists(self, path: Path) -> bool:
        return os.path.exists(path)  # noqa: PTH110 (Path.exists raises for a long name)

    def files(self, folder: Path) -> list[Path]:
        """Every file below the folder."""
        return sorted(Path(root, name) for root, _, names in os.walk(folder) for name in names)

    def folders(self, parent: Path) -> list[Path]:
        """The folders directly below `parent` that are not hidden."""
        return sorted(folder for folder in parent.glob("[!.]*") if folder.is_dir())

    def usage(self, folder: Path) -> Usage:
        total = 0
        for file in self.files(folder):
            with suppress(FileNotFoundError):
                status = file.lstat()
                total += status.st_size // max(status.st_nlink, 1)  # stages share files by hard links
        with suppress(FileNotFoundError):
            return Usage(total, folder.stat().st_mtime)
        return Usage(0, 0, exists=False)

    def fetch(self, folder: Path, wanted: Callable[[str], bool], guard: Lock | None = None) -> None:
        """Make the wanted files of a folder, by their paths in it, the same as the home's.

        If a process that shares these local paths holds `guard`, they are the newest, and are left as they are.
        """

    def fetch_file(self, path: Path) -> None:
        """Make one file the same as the home's, which may be to delete it."""

    def fetch_sealed(self, folder: Path, large_files: Iterable[str] = EVERY_FILE) -> None:
        """Fetch and verify a folder that has a manifest. Of its tables and weights, fetch those with these prefixes."""

    def verify(self, folder: Path) -> Manifest:
        """The manifest if the home has the whole folder, and else DamagedError. Its small files can then be read."""
        return verify(folder)

    def publish(self, files: Iterable[Path], lock: Lock | None) -> None:
        """Add local files to the home. It raises LeaseLostError unless this process still holds `lock`."""

    def publish_sealed(self, folder: Path, lock: Lock) -> None:
        """Publish the files of a folder's manifest, and then the manifest."""

    def mirroring_checkpoints(
        self, stage: Path, lock: Lock, keep: int, warn: Callable[[str], None]
    ) -> AbstractContextManager[None]:
        """Fetch a stage's newest checkpoints. Publish new ones in the background, and the last when the block ends."""
        return nullcontext()

    def delete(self, path: Path, lock: Lock) -> None:
        """Delete a file or a folder. A kill leaves nothing that looks complete."""
        trash = self.root / TRASH
        trash.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            path.rename(trash / f"{path.name}-{time.time_ns()}")
        for entry in trash.iterdir():
            with suppress(FileNotFoundError):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
