"""A lock in a bucket. Its holder rewrites one object every few seconds, on condition that nobody else has.

Another worker may take it over once the object is older than the lease, by the store's own clock. Nothing unsafe
follows if that is too early, because the first holder's next write fails, and it renews before it publishes.
"""

import secrets
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from txnflow.background import NETWORK_EXIT_WAIT_SECONDS, BackgroundThread
from txnflow.errors import DataError, LeaseLostError, TxnflowError
from txnflow.store.buckets import translating_errors
from txnflow.store.files import Document, Lock
from txnflow.store.objects import Objects, Version, version_of

_MAX_RENEWAL_SECONDS = 5
_POLL_SECONDS = 1
_CLOCK_RESOLUTION_SECONDS = 1


class LeaseRecord(Document):
    holder: str | None
    """A random token, or None after a release."""
    host: str
    seconds: float
    renewal: str
    """Random, since an ETag may be a hash of the content, and each write must change it."""


@dataclass(frozen=True)
class _Seen:
    version: Version
    is_live: bool


class Lease(Lock):
    """It includes the OS lock on its path in the cache, since processes that share a cache share its folders."""

    def __init__(self, path: Path, objects: Objects, key: str, duration: timedelta, held: dict[Path, "Lease"]) -> None:
        super().__init__(path)
        self._objects = objects
        self._key = key
        self._seconds = duration.total_seconds()
        self._interval = min(self._seconds / 4, _MAX_RENEWAL_SECONDS)
        self._held = held
        self._token = ""
        self._version: Version | None = None
        self._renewed_at = (0.0, 0.0)
        self._writing = threading.Lock()
        self._renewer: BackgroundThread | None = None

    def acquire(self, shared: bool = False) -> bool:
        """Take the lease unless its holder is alive. This waits until the holder renews it, or lets it expire."""
        assert not shared
        while not super().acquire():
            if super().is_held():
                return False
            time.sleep(0.05)  # a reader is refreshing the files that it guards
        try:
            self._objects.patiently(self._objects.require_conditional_writes)
            if self._take():
                self._held[self.path] = self
                self._renewer = BackgroundThread("lease", self._keep_renewing, NETWORK_EXIT_WAIT_SECONDS)
                self._renewer.start()
                return True
        except BaseException:
            super().release()
            raise
        super().release()
        return False

    def release(self) -> None:
        if self._held.get(self.path) is self:
            del self._held[self.path]
            if self._renewer:
                self._renewer.stopping.set()
            with suppress(TxnflowError), translating_errors(self._objects.uri):  # then it expires instead
                self._write(holder=None)
        super().release()

    def forget(self) -> None:
        with self._writing:
            if self.is_certain():
                self._objects.patiently(lambda: self._objects.delete(self._key))
            self._version = None

    def is_held(self) -> bool:
        if super().is_held():
            return True
        seen = self._wait_for_a_sign()
        return bool(seen and seen.is_live)

    def may_be_held(self) -> bool:
        if super().is_held():
            return True
        seen = self._objects.patiently(self._look)
        return bool(seen and seen.is_live)

    def raise_if_lost(self) -> None:
        if self._version is None:
            raise LeaseLostError(
                f"Another worker has taken over {self._objects.uri}/{self._key.removesuffix('/.lock')}, because this "
                f"one was silent for over {self._seconds:g} seconds. This one publishes nothing more. If it was only "
                "slow, raise runtime.lease."
            )

    def renew(self) -> None:
        """Prove that the lease is still ours, or raise LeaseLostError."""
        self._write(self._token)

    def is_certain(self) -> bool:
        """Whether it was renewed too recently to have expired. A freeze may stop one clock, so two are asked."""
        monotonic, wall = self._renewed_at
        silence = max(time.monotonic() - monotonic, time.time() - wall)
        return self._version is not None and silence < self._seconds - self._interval

    def renew_if_late(self) -> None:
        if not self.is_certain():
            self.renew()

    def _take(self) -> bool:
        seen = self._wait_for_a_sign()
        if seen and seen.is_live:
            return False
        self._token = secrets.token_hex(16)
        self.path.write_text(self._token)
        self._version = self._objects.patiently(lambda: self._swap(self._token, seen.version if seen else None))
        return self._version is not None

    def _keep_renewing(self, released: threading.Event) -> None:
        while not released.wait(self._interval) and self._version:
            with suppress(TxnflowError), translating_errors(self._objects.uri):
                self.renew()

    def _write(self, holder: str | None) -> None:
        with self._writing:
            self.raise_if_lost()
            self._version = self._swap(holder, self._version)
            self.raise_if_lost()
            if holder is None:
                self._version = None

    def _swap(self, holder: str | None, version: Version | None) -> Version | None:
        record = LeaseRecord(
            holder=holder, host=socket.gethostname(), seconds=self._seconds, renewal=secrets.token_hex(8)
        )
        started = time.monotonic(), time.time()
        # A connection that hangs must be given up while there is still time for another.
        if written := self._objects.write(self._key, record.as_bytes(), version, max(self._seconds / 4, 2)):
            self._renewed_at = started
            return written
        # A write of ours may have arrived without its answer.
        stored = self._objects.read(self._key)
        if stored and LeaseRecord.parse(stored[0], self._key).holder == self._token:
            return self._swap(holder, version_of(stored[1]))
        return None

    def _wait_for_a_sign(self) -> _Seen | None:
        first = seen = self._objects.patiently(self._look)
        while first and seen and seen.is_live and seen.version == first.version:
            time.sleep(_POLL_SECONDS)
            seen = self._objects.patiently(self._look)
        return seen

    def _look(self) -> _Seen | None:
        """Call it only if no other process has the OS lock. A lease that was taken through that lock is then dead."""
        stored = self._objects.read(self._key)
        if stored is None:
            return None
        content, meta = stored
        record = LeaseRecord.parse(content, self._key)
        last_local_holder = self.path.read_text() if self.path.exists() else None
        if record.holder is None or (record.holder == last_local_holder and not self._is_held_by_another()):
            return _Seen(version_of(meta), is_live=False)
        try:
            with translating_errors(self._objects.uri):
                age = (self._objects.now() - meta["last_modified"]).total_seconds()
        except DataError:  # asking the time is a write, which a reader may not be allowed
            age = 0
        return _Seen(version_of(meta), is_live=age <= record.seconds + _CLOCK_RESOLUTION_SECONDS)

    def _is_held_by_another(self) -> bool:
        return self._descriptor is None and super().is_held()
