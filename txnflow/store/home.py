"""The home: one folder with every run, stage and server database, and the ports of its servers."""

import os
import socket
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

HOST = "127.0.0.1"
Service = Literal["prefect", "mlflow", "tensorboard"]


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def find(cls, given: str | os.PathLike[str] | None = None) -> "Home":
        return cls(Path(os.path.expanduser(given or os.environ.get("TXNFLOW_HOME") or ".txnflow")).resolve())  # noqa: PTH111

    @property
    def runs(self) -> Path:
        return self.path / "runs"

    @property
    def store(self) -> Path:
        return self.path / "store"

    def stage_folder(self, stage: str, key: str) -> Path:
        return self.store / stage / key

    def stage_lock(self, stage: str, key: str) -> Path:
        """The lock lies beside the folder, so that deleting the folder cannot admit a second writer."""
        return self.store / stage / f".{key}.lock"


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
