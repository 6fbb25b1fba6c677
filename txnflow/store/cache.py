"""The local cache of homes that are in buckets: where it is, and keeping it within its limit."""

import atexit
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

from txnflow.config.addresses import local_path
from txnflow.config.values import parse_bytes
from txnflow.errors import ConfigError
from txnflow.store.files import Lock
from txnflow.store.storage import Storage

DOWNLOADS = ".downloads"
_HOMES = "bucket-homes"
_DEFAULT_LIMIT = "20GB"
_EVICTABLE = ("store/*/[!.]*", "runs/[!.]*", "studies/[!.]*", "models/[!.]*", "comparisons/[!.]*", "sources/*/[!.]*")
_ABANDONED_SECONDS = 86_400

_until_exit: dict[Path, Lock] = {}
_in_use: ContextVar[dict[Path, Lock]] = ContextVar("in_use", default=_until_exit)


def homes_folder() -> Path:
    if given := os.environ.get("TXNFLOW_CACHE"):
        return local_path(given, "TXNFLOW_CACHE").resolve() / _HOMES
    from platformdirs import user_cache_path

    return user_cache_path("txnflow").resolve() / _HOMES


def use(folder: Path) -> None:
    """Keep a folder of the cache until the end of the `using` block around this call, or else of the process."""
    locks = _in_use.get()
    entry = next((path for path in (folder, *folder.parents) if _is_evictable(path)), None)
    if entry is None:
        return
    lock = _use_lock(entry)
    if locks.setdefault(entry, lock) is lock:
        while not lock.acquire(shared=True):  # it is being evicted
            time.sleep(0.05)
    with suppress(FileNotFoundError):
        os.utime(entry)


@contextmanager
def using() -> Iterator[None]:
    locks: dict[Path, Lock] = {}
    token = _in_use.set(locks)
    try:
        yield
    finally:
        _in_use.reset(token)
        for lock in locks.values():
            lock.release()


@cache
def evict_at_exit() -> None:
    def release_and_evict() -> None:
        for lock in _until_exit.values():
            lock.release()
        with suppress(OSError):
            evict()

    _limit()  # a wrong one is reported before any work
    atexit.register(release_and_evict)


def evict() -> None:
    """Delete the folders that were used longest ago, until the cache is within its limit or the rest are in use."""
    root = homes_folder()
    for draft in root.glob(f"*/{DOWNLOADS}/*"):
        with suppress(FileNotFoundError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()
    usage = {folder: Storage(root).usage(folder) for pattern in _EVICTABLE for folder in root.glob(f"*/{pattern}")}
    excess = sum(used.bytes for used in usage.values()) - _limit()
    for folder in sorted(usage, key=lambda folder: usage[folder].modified):
        lock = _use_lock(folder)
        if excess > 0 and lock.acquire():
            try:
                with suppress(FileNotFoundError), tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as trash:
                    shutil.move(folder, trash)
                    excess -= usage[folder].bytes
            finally:
                lock.release()


def _limit() -> int:
    given = os.environ.get("TXNFLOW_CACHE_LIMIT") or _DEFAULT_LIMIT
    try:
        return parse_bytes(given)
    except ValueError:
        raise ConfigError(f'TXNFLOW_CACHE_LIMIT is "{given}". Write a size, such as {_DEFAULT_LIMIT}.') from None


def holds(path: Path) -> bool:
    return _HOMES in path.parts


def _is_evictable(path: Path) -> bool:
    return any(path.match(f"{_HOMES}/*/{pattern}") for pattern in _EVICTABLE)


def _use_lock(folder: Path) -> Lock:
    return Lock(folder.with_name(f".{folder.name}.use"))
