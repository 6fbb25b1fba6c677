"""A home in a bucket. Work is done in a local cache with the same layout, and is fetched and published file by file.

A write is conditional on a version of its object that was read while the lease was still held. So it cannot replace
what a later holder wrote, however long its worker was frozen in between.
"""

import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from txnflow.errors import DamagedError, TransientError
from txnflow.store import cache
from txnflow.store.checkpoint_mirror import mirroring
from txnflow.store.files import Lock, checksum, writing
from txnflow.store.graph import CHECKPOINTS
from txnflow.store.leases import Lease
from txnflow.store.manifest import MANIFEST, Manifest, files_under, parse_manifest, read_manifest
from txnflow.store.objects import LARGE_BYTES, Objects
from txnflow.store.storage import DEFAULT_LEASE, EVERY_FILE, Storage, Usage

T = TypeVar("T")
_LARGE_SUFFIXES = (".arrow", ".parquet", ".safetensors")
_REQUESTS_AT_ONCE = 8
_MAX_CONDITIONAL_BYTES = 1 << 30
"""A conditional write is one request, held in memory. A larger file goes in parts, each after a look at the lease."""
_LARGE_WRITES_AT_ONCE = 2
_PART_BYTES = 8 << 20


class BucketStorage(Storage):
    def __init__(self, root: Path, uri: str) -> None:
        super().__init__(root)
        cache.evict_at_exit()
        self._objects = Objects(uri)
        self._large_writes = threading.Semaphore(_LARGE_WRITES_AT_ONCE)
        self._held: dict[Path, Lease] = {}
        self._fetched: dict[Path, tuple[str | None, int]] = {}
        """The ETag of each file that this process has fetched, and the time of its copy."""

    def address(self, path: Path) -> str:
        if not path.is_relative_to(self.root):
            return str(path)
        return f"{self._objects.uri}/{self._key(path)}".rstrip("/")

    def lock(self, path: Path, lease: timedelta = DEFAULT_LEASE) -> Lock:
        return Lease(path, self._objects, self._key(path), lease, self._held)

    def expect_outages(self) -> None:
        self._objects.waits_out_outages = True

    @contextmanager
    def giving_up_when(self, is_stopping: Callable[[], object]) -> Iterator[None]:
        before = self._objects.is_stopping
        self._objects.is_stopping = is_stopping
        try:
            yield
        finally:
            self._objects.is_stopping = before

    def exists(self, path: Path) -> bool:
        if not path.is_relative_to(self.root):
            return super().exists(path)
        return self._objects.patiently(lambda: self._objects.version(self._key(path))) is not None

    def files(self, folder: Path) -> list[Path]:
        return sorted(self.root / key for key in self._list(folder))

    def folders(self, parent: Path) -> list[Path]:
        prefixes = self._objects.patiently(lambda: self._objects.prefixes(self._key(parent)))
        folders = sorted(self.root / prefix for prefix in prefixes)
        return [folder for folder in folders if not folder.name.startswith(".")]

    def usage(self, folder: Path) -> Usage:
        objects = self._list(folder).values()
        modified = max((meta["last_modified"].timestamp() for meta in objects), default=0)
        return Usage(sum(meta["size"] for meta in objects), modified, exists=bool(objects))

    def fetch(self, folder: Path, wanted: Callable[[str], bool], guard: Lock | None = None) -> None:
        reading = Lock(guard.path) if guard else None
        if reading and not reading.acquire(shared=True):
            return
        try:
            tags = {self.root / key: meta["e_tag"] for key, meta in self._list(folder).items()}
            paths = [path for path in {*tags, *super().files(folder)} if wanted(path.relative_to(folder).as_posix())]
            _in_parallel(lambda path: self._refresh(path, tags), paths)
        finally:
            if reading:
                reading.release()

    def fetch_file(self, path: Path) -> None:
        if not self._download(path):
            path.unlink(missing_ok=True)

    def fetch_sealed(self, folder: Path, large_files: Iterable[str] = EVERY_FILE) -> None:
        if folder.is_relative_to(self.root):  # else it is a folder of the user's, such as a pinned backbone
            self._fetch_sealed(folder, tuple(large_files))
            if large_files:
                cache.evict()

    def verify(self, folder: Path) -> Manifest:
        if not folder.is_relative_to(self.root):
            return super().verify(folder)
        manifest = self._fetch_sealed(folder, ())
        for path in {folder / name for name in manifest.files} - set(self.files(folder)):
            raise DamagedError(f"{self.address(path)} is missing.")
        return manifest

    def publish(self, files: Iterable[Path], lock: Lock | None) -> None:
        self._upload({path: path for path in files}, lock)

    def publish_sealed(self, folder: Path, lock: Lock, copy: Path | None = None) -> None:
        """`copy` holds the folder's files, if the folder itself may vanish meanwhile."""
        source = copy or folder
        if self.exists(folder / MANIFEST):  # it would not fit the files for as long as they are being replaced
            self.withdraw(folder / MANIFEST, lock)
        self._upload({folder / name: source / name for name in read_manifest(source).files}, lock)
        self._upload({folder / MANIFEST: source / MANIFEST}, lock)

    def mirroring_checkpoints(
        self, stage: Path, lock: Lock, keep: int, warn: Callable[[str], None]
    ) -> AbstractContextManager[None]:
        return mirroring(self, stage, lock, keep, warn)

    def delete(self, path: Path, lock: Lock) -> None:
        self.withdraw(path, lock)
        super().delete(path, lock)

    def withdraw(self, path: Path, lock: Lock) -> None:
        """Delete from the bucket alone.

        A manifest goes first, so that its folder is no longer complete. A run's record goes last, so that it is found.
        """
        lease = self._held[lock.path]
        self._objects.patiently(lease.renew)
        if path == lock.path:
            lease.forget()
            return

        def delete_object(file: Path) -> None:
            self._objects.patiently(lease.renew_if_late)
            self._objects.patiently(lambda: self._objects.delete(self._key(file)))

        files = [path] if self.exists(path) else self.files(path)
        first = [file for file in files if file.name == MANIFEST]
        last = [file for file in files if file.name == "run.json"]
        _in_parallel(delete_object, first)
        _in_parallel(delete_object, set(files) - {*first, *last, lock.path})
        for file in last:
            delete_object(file)

    def _key(self, path: Path) -> str:
        return "/".join(path.relative_to(self.root).parts)

    def _list(self, folder: Path) -> dict:
        listing = self._objects.patiently(lambda: self._objects.list(self._key(folder)))
        return {key: meta for key, meta in listing.items() if key != self._key(folder)}

    def _refresh(self, path: Path, tags: dict[Path, str | None]) -> None:
        with suppress(FileNotFoundError):
            if tags.get(path) and self._fetched.get(path) == (tags[path], path.stat().st_mtime_ns):
                return
        if path in tags and self._download(path):
            self._fetched[path] = tags[path], path.stat().st_mtime_ns
        else:
            path.unlink(missing_ok=True)

    def _download(self, path: Path, expected_checksum: str | None = None) -> bool:
        """The file is put together elsewhere, so that nobody who lists its folder finds a part of it."""
        draft = self.root / cache.DOWNLOADS / secrets.token_hex(8)
        try:
            with writing(path):
                draft.parent.mkdir(parents=True, exist_ok=True)
                if not self._objects.patiently(lambda: self._objects.download(self._key(path), draft)):
                    return False
                if expected_checksum and checksum(draft) != expected_checksum:
                    raise DamagedError(f"{self.address(path)} fails its checksum.")
                path.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(path)
                return True
        finally:
            draft.unlink(missing_ok=True)

    def _fetch_sealed(self, folder: Path, large_files: tuple[str, ...]) -> Manifest:
        stored = self._objects.patiently(lambda: self._objects.read(self._key(folder / MANIFEST)))
        if stored is None:
            raise DamagedError(f"{self.address(folder / MANIFEST)} is missing.")
        content = stored[0]
        manifest = parse_manifest(content, self.address(folder / MANIFEST))

        def fetch_file(name: str) -> None:
            path = folder / name
            is_cached = path.is_file() and checksum(path) == manifest.files[name]
            if not is_cached and not self._download(path, manifest.files[name]):
                raise DamagedError(f"{self.address(path)} is missing.")

        cache.use(folder)
        with Lock(folder.with_name(f".{folder.name}.fetch")).waiting():
            folder.mkdir(exist_ok=True)
            if not (folder / MANIFEST).exists() or (folder / MANIFEST).read_bytes() != content:
                for name in files_under(folder):  # they are from an attempt on this machine that another overtook
                    if not name.startswith(f"{CHECKPOINTS}/"):
                        (folder / name).unlink()
                draft = folder / f".{MANIFEST}"
                draft.write_bytes(content)
                draft.replace(folder / MANIFEST)
            small = [name for name in manifest.files if not name.endswith(_LARGE_SUFFIXES)]
            _in_parallel(fetch_file, {*small, *(name for name in manifest.files if name.startswith(large_files))})
        return manifest

    def _upload(self, sources: dict[Path, Path], lock: Lock | None) -> None:
        lease = self._held[lock.path] if lock else None
        if lease and sources:
            self._objects.patiently(lease.renew)
        _in_parallel(lambda path: self._objects.patiently(partial(self._put, path, sources[path], lease)), sources)

    def _put(self, path: Path, source: Path, lease: Lease | None) -> None:
        key = self._key(path)
        size = source.stat().st_size
        with source.open("rb") as file, self._large_writes if size > LARGE_BYTES else nullcontext():
            if lease is None:
                self._objects.overwrite(key, file)
            elif size > _MAX_CONDITIONAL_BYTES:
                lease.renew()
                self._objects.overwrite(key, _parts(file, lease))
                lease.renew()
            else:
                self._put_conditionally(key, file.read(), lease)

    def _put_conditionally(self, key: str, content: bytes, lease: Lease) -> None:
        lease.renew_if_late()
        if self._objects.write(key, content, replaces=None):
            return
        version = self._objects.version(key)
        lease.renew()
        if not self._objects.write(key, content, version):
            raise TransientError(f"{self._objects.uri}/{key} was written by two workers at once.")


def _parts(file: BinaryIO, lease: Lease) -> Iterator[bytes]:
    """obstore calls this from within a request, where it can make no other. The lease's own thread renews it."""
    while part := file.read(_PART_BYTES):
        yield part
        if not lease.is_certain():
            raise TransientError("The lease may have expired during an upload.")


def _in_parallel(request: Callable[[T], object], items: Iterable[T]) -> None:
    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        list(pool.map(request, items))
    finally:
        pool.shutdown(cancel_futures=True)
