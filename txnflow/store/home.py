"""The home: one folder or bucket prefix with every run and stage, and the ports of its servers."""

import os
import re
import socket
import stat
import zlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Literal

from txnflow.config.addresses import is_address, resolve
from txnflow.errors import ConfigError
from txnflow.store.cache import homes_folder
from txnflow.store.files import Lock, digest
from txnflow.store.manifest import MANIFEST
from txnflow.store.storage import DEFAULT_LEASE, Storage

HOST = "127.0.0.1"
Service = Literal["prefect", "mlflow", "tensorboard"]
_OWN_ENTRIES = re.compile(
    r"runs|store|studies|retraining|comparisons|deployments|tables|sources|serving|mlflow|prefect|models|ui|flow-runs"
    r"|tracking|scores|monitoring|checks|logs|demo-\d+|secret|summary\.csv|\.(summary|secret|secret-users)\.lock|\.trash"
)


@dataclass(frozen=True)
class Home:
    path: Path
    """Where its files are read and written. For a home in a bucket this is a cache, which `storage` fills."""
    uri: str | None = None

    @classmethod
    def find(cls, given: str | os.PathLike[str] | None = None) -> "Home":
        place = resolve(given or os.environ.get("TXNFLOW_HOME") or ".txnflow", "The home")
        if not is_address(place):
            return cls(Path(place).resolve())
        uri = place.rstrip("/")
        endpoints = [value for name, value in sorted(os.environ.items()) if re.match("(AWS|AZURE)_.*ENDPOINT", name)]
        home = cls(homes_folder() / digest([uri, endpoints])[:16], uri)
        home.create()
        return home

    @classmethod
    def around(cls, address: str) -> tuple["Home", Path]:
        """The home in which the address of a run, a stage or a model lies, and the address as a local path."""
        address = address.rstrip("/")
        within_home = re.fullmatch(
            r"(.+://.+)/((runs|studies)/[^/]+(/model.*)?|store/[^/]+/[0-9a-f]{20}(/.+)?)", address
        )
        uri, path = within_home.group(1, 2) if within_home else address.rsplit("/", 1)
        home = cls.find(uri)
        return home, home.path / path

    def __str__(self) -> str:
        """As `find` takes it."""
        return self.uri or str(self.path)

    def create(self) -> None:
        """Make the folder, for its owner alone.

        A folder that also holds other files keeps its permissions. So does one that is set up for a group (setgid).
        """
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        mode = self.path.stat().st_mode
        is_only_a_home = all(_OWN_ENTRIES.fullmatch(entry.name) for entry in self.path.iterdir())
        if mode & 0o077 and is_only_a_home and not mode & (stat.S_ISGID | stat.S_ISVTX):
            with suppress(OSError):  # it is another user's, or read-only
                self.path.chmod(mode & 0o700)

    @property
    def storage(self) -> Storage:
        return _storage(self.path, self.uri)

    @property
    def durable_path(self) -> Path:
        """For what must stay on this machine and outlive the cache, such as a server's state."""
        if not self.uri:
            return self.path
        from platformdirs import user_state_path

        return user_state_path("txnflow") / self.path.name

    def address(self, path: Path) -> str:
        return self.storage.address(path)

    def add_table(self, file: Path) -> str:
        """Publish a table whose name stands for its content, and return the address from which runs read it."""
        if not self.storage.exists(file):
            self.storage.publish([file], lock=None)
        if self.uri:
            file.unlink()
        return self.address(file)

    def with_addresses(self, text: str) -> str:
        """Text that names the home's files by their addresses, and not by their paths in the cache."""
        return text.replace(str(self.path), str(self))

    @property
    def runs(self) -> Path:
        return self.path / "runs"

    @property
    def store(self) -> Path:
        return self.path / "store"

    def stage_folder(self, stage: str, key: str) -> Path:
        return self.store / stage / key

    def stage_folders(self) -> list[Path]:
        return [folder for stage in self.storage.folders(self.store) for folder in self.storage.folders(stage)]

    def lock_beside(self, folder: Path, lease: timedelta = DEFAULT_LEASE) -> Lock:
        """A stage's lock lies beside its folder, so that deleting the folder cannot admit a second writer."""
        return self.storage.lock(folder.with_name(f".{folder.name}.lock"), lease)


def local_copy_of_folder(given: str | os.PathLike[str]) -> Path:
    """A folder with a manifest. If it is given by its address, it is fetched into the cache."""
    place = resolve(given)
    if not is_address(place):
        return Path(os.path.abspath(place))  # noqa: PTH100 (may not raise)
    home, folder = Home.around(place)
    if not home.storage.exists(folder / MANIFEST):
        raise ConfigError(f"{place} has no {MANIFEST}, so it is no model or finished stage. Check the address.")
    home.storage.fetch_sealed(folder)
    return folder


@cache
def _storage(path: Path, uri: str | None) -> Storage:
    """There is one for each home in a process, since it knows which leases the process holds."""
    if not uri:
        return Storage(path)
    from txnflow.store.bucket_storage import BucketStorage

    return BucketStorage(path, uri)


def default_port(home: Home, service: Service) -> int:
    """A port that is derived from the home's path, and lies below the system's range of ephemeral ports."""
    offset = ("prefect", "mlflow", "tensorboard").index(service)
    return 20_000 + zlib.crc32(bytes(home.path)) % 1200 * 10 + offset


def listen(preferred_port: int) -> socket.socket:
    """A listening socket on the preferred port, or on any if that one is taken."""
    try:
        return socket.create_server((HOST, preferred_port))
    except OSError:
        return socket.create_server((HOST, 0))
