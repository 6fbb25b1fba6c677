"""The home: one folder with every run, stage and server database."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def find(cls, given: str | os.PathLike[str] | None = None) -> "Home":
        return cls(Path(given or os.environ.get("TXNFLOW_HOME") or ".txnflow").expanduser().resolve())

    @property
    def runs(self) -> Path:
        return self.path / "runs"

    @property
    def store(self) -> Path:
        return self.path / "store"

    def stage_folder(self, stage: str, key: str) -> Path:
        return self.store / stage / key

    def stage_lock(self, stage: str, key: str) -> Path:
        """Beside the folder, so that deleting the folder cannot admit a second writer."""
        return self.store / stage / f".{key}.lock"
