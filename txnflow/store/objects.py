"""The objects under a prefix, such as a home: requests that wait out an outage, and writes that are conditional."""

import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from obstore.exceptions import AlreadyExistsError, BaseError, NotSupportedError, PreconditionError
from obstore.store import LocalStore

from txnflow.config.addresses import is_address
from txnflow.errors import ConfigError, TransientError
from txnflow.store.buckets import open_store, translating_errors

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore, RetryConfig

T = TypeVar("T")
Version = dict[str, Any]
"""What a conditional write compares: an object's ETag, and in Google's store its generation."""
LARGE_BYTES = 8 << 20
_RETRY: "RetryConfig" = {"max_retries": 3, "retry_timeout": timedelta(seconds=30)}
_SILENT_SECONDS = 60
_LONG_UPLOAD_SECONDS = 1800
_OUTAGE_SECONDS = 600
_CLOCK = ".clock"


class Objects:
    def __init__(self, uri: str) -> None:
        """`uri` may be a local folder. There a conditional write can create an object, but not replace one."""
        self.uri = uri
        self.waits_out_outages = False
        """Set once there is work to lose. Until then a store that does not answer is reported at once."""
        self.is_stopping: Callable[[], object] = lambda: False
        self._has_conditional_writes = False
        self._stores: dict[float, ObjectStore] = {}

    def _store(self, silent_seconds: float = _SILENT_SECONDS) -> "ObjectStore":
        if not is_address(self.uri):
            return LocalStore(self.uri or "/", mkdir=True)
        if silent_seconds not in self._stores:
            self._stores[silent_seconds] = open_store(self.uri, _RETRY, silent_seconds)
        return self._stores[silent_seconds]

    def patiently(self, request: Callable[[], T]) -> T:
        """Repeat a request, which may be several that belong together, for as long as the store is away."""
        deadline = time.monotonic() + _OUTAGE_SECONDS
        pause = 0.5
        while True:
            try:
                with translating_errors(self.uri):
                    return request()
            except TransientError:
                if not self.waits_out_outages or self.is_stopping() or time.monotonic() > deadline:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, 5)

    def list(self, prefix: str) -> dict[str, "ObjectMeta"]:
        return {meta["path"]: meta for meta in self._store().list(prefix or None).collect()}

    def prefixes(self, prefix: str) -> Iterable[str]:
        return self._store().list_with_delimiter(prefix)["common_prefixes"]

    def version(self, key: str) -> Version | None:
        with suppress(FileNotFoundError):
            return version_of(self._store().head(key))
        return None

    def read(self, key: str) -> tuple[bytes, "ObjectMeta"] | None:
        with suppress(FileNotFoundError):
            response = self._store().get(key)
            meta = response.meta
            return bytes(response.bytes()), meta
        return None

    def download(self, key: str, path: Path) -> bool:
        """Return whether the object exists."""
        try:
            response = self._store().get(key)
        except FileNotFoundError:
            return False
        with path.open("wb") as file:
            file.writelines(response.stream())
        return True

    def write(self, key: str, content: bytes, replaces: Version | None, silent_seconds: float = 0) -> Version | None:
        """Write only if the object is at that version, or with None is absent. The result is None if it was not."""
        store = self._store(silent_seconds or (_LONG_UPLOAD_SECONDS if len(content) > LARGE_BYTES else _SILENT_SECONDS))
        mode: Any = replaces or "create"
        conflicts = (PreconditionError, FileNotFoundError) if replaces else (PreconditionError, AlreadyExistsError)
        with suppress(*conflicts):
            return version_of(store.put(key, content, mode=mode))
        return None

    def overwrite(self, key: str, content: bytes | Path | BinaryIO | Iterable[bytes]) -> None:
        self._store(_LONG_UPLOAD_SECONDS).put(key, content)

    def rename(self, key: str, new_key: str) -> None:
        with suppress(FileNotFoundError):
            self._store().rename(key, new_key)

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._store().delete(key)

    def now(self) -> datetime:
        """The store's own time, which it stamps on objects. It is the one clock that all workers share."""
        self._store().put(_CLOCK, secrets.token_hex(8).encode())
        return self._store().head(_CLOCK)["last_modified"]

    def require_conditional_writes(self, prefix: str = "") -> None:
        """Some stores reject the conditions, and others accept and ignore them."""
        if self._has_conditional_writes:
            return
        key = f"{prefix}.probe-{secrets.token_hex(8)}"
        try:
            first = self.write(key, b"1", None)
            updates = first and not self.write(key, b"2", None) and self.write(key, b"3", first)
            is_supported = bool(updates) and not self.write(key, b"4", first)
        except (BaseError, NotImplementedError) as error:
            if not isinstance(error, NotSupportedError | NotImplementedError) and "501" not in str(error).split():
                raise
            is_supported = False
        with suppress(BaseError):
            self.delete(key)
        if not is_supported:
            raise ConfigError(
                f"The store of {self.uri} has no conditional writes (If-None-Match and If-Match), without which two "
                "workers could overwrite each other. Use a store or a version that has them, or a local folder."
            )
        self._has_conditional_writes = True
        self.waits_out_outages = True


def version_of(meta: Any) -> Version:
    return {name: meta[name] for name in ("e_tag", "version") if meta[name]}
