"""Keeping a training stage's checkpoints in a bucket home, so that another worker can go on from them."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from txnflow.errors import DamagedError, TxnflowError
from txnflow.store.checkpoints import is_checkpoint, step_of
from txnflow.store.files import Lock
from txnflow.store.graph import CHECKPOINTS
from txnflow.store.manifest import MANIFEST

if TYPE_CHECKING:
    from txnflow.store.bucket_storage import BucketStorage

_POLL_SECONDS = 0.25


@contextmanager
def mirroring(
    storage: "BucketStorage", stage: Path, lock: Lock, keep: int, warn: Callable[[str], None]
) -> Iterator[None]:
    mirror = _Mirror(storage, stage, lock, keep)
    mirror.fetch_newest(warn)
    done = threading.Event()

    def upload_until_done() -> None:
        while not done.wait(_POLL_SECONDS):
            with suppress(TxnflowError, OSError):  # the next round tries again, and the last one raises
                mirror.upload_newest()

    uploader = threading.Thread(target=upload_until_done, daemon=True)
    uploader.start()

    def finish() -> None:
        done.set()
        uploader.join()
        mirror.upload_newest()

    try:
        yield
    except Exception:  # among them the stop after a signal, which has just saved
        with suppress(TxnflowError, OSError):
            finish()
        raise
    else:
        finish()
    finally:
        done.set()


class _Mirror:
    """A stage may run the training loop several times. Each has its own series of checkpoints, in its own folder."""

    def __init__(self, storage: "BucketStorage", stage: Path, lock: Lock, keep: int) -> None:
        self._storage = storage
        self._stage = stage
        self._lock = lock
        self._keep = keep
        files = storage.files(stage / CHECKPOINTS)
        self._begun = {file.parent for file in files if is_checkpoint(file.parent)}
        self._uploaded = {file.parent for file in files if file.name == MANIFEST} & self._begun

    def fetch_newest(self, warn: Callable[[str], None]) -> None:
        for series in _by_series(self._uploaded):
            for checkpoint in reversed(series):
                try:
                    self._storage.fetch_sealed(checkpoint)
                    break
                except DamagedError as damage:
                    warn(f"Checkpoint {checkpoint.name} is damaged, so training falls back to before it: {damage}")
                    self._storage.delete(checkpoint, self._lock)
                    self._uploaded.remove(checkpoint)

    def upload_newest(self) -> None:
        """If training saves faster than the network carries, the checkpoints in between are left out."""
        local = (file.parent for file in (self._stage / CHECKPOINTS).rglob(MANIFEST))
        for series in _by_series(filter(is_checkpoint, local)):
            if series[-1] not in self._uploaded:
                self._upload(series[-1])
                self._prune(series[-1])

    def _upload(self, checkpoint: Path) -> None:
        """Training deletes old checkpoints, so the files are held by links until they have been sent."""
        with tempfile.TemporaryDirectory(prefix=".upload-", dir=self._stage) as links:
            for file in checkpoint.iterdir():
                os.link(file, Path(links, file.name))
            self._begun.add(checkpoint)
            self._storage.publish_sealed(checkpoint, self._lock, Path(links))
        self._uploaded.add(checkpoint)

    def _prune(self, newest: Path) -> None:
        kept = sorted((other for other in self._uploaded if other.parent == newest.parent), key=step_of)[-self._keep :]
        for old in [other for other in self._begun if other.parent == newest.parent and other not in kept]:
            if step_of(old) < step_of(newest):
                self._storage.withdraw(old, self._lock)
                self._begun.remove(old)
                self._uploaded.discard(old)


def _by_series(checkpoints: Iterable[Path]) -> list[list[Path]]:
    """The stage's own series comes first, since the others go on from it. In each, the oldest comes first."""
    series: dict[Path, list[Path]] = {}
    for checkpoint in sorted(checkpoints, key=step_of):
        series.setdefault(checkpoint.parent, []).append(checkpoint)
    return [series[parent] for parent in sorted(series)]
