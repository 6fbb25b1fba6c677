"""What the readers of buckets, databases and Delta tables share: one state of a source, and its local copy."""

import glob
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

from txnflow.errors import ConfigError
from txnflow.store.files import Document


class LocalCopy(Document):
    folder: Path = Path()
    path: str
    """A file, folder or glob within `folder`."""
    version: str = ""
    """The source's own name for this state."""
    marks: dict[str, str] = {}
    """For each file that was downloaded, what tells one state of it from another."""

    def within(self, folder: Path) -> str:
        return str(folder / self.path if (folder / self.path).exists() else Path(glob.escape(str(folder)), self.path))


@dataclass(frozen=True)
class Snapshot:
    """A source as it is now."""

    mark: object
    """Equal only for equal contents. None if the source cannot tell."""
    write: Callable[[Path, LocalCopy | None], LocalCopy]
    """Writes a copy into a folder, given the last one. It raises unless the copy is complete and of this state."""


def import_extra(module: str, requirement: str, needed_by: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ConfigError(f"{needed_by} needs {package}, which is not installed: pip install {requirement}") from None
