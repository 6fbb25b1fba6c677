"""What the readers of buckets, databases and Delta tables share: one state of a source, and its local copy."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from urllib.parse import quote

from txnflow.config.addresses import VARIABLE, is_query, scheme_of
from txnflow.errors import ConfigError, TxnflowError, shortened
from txnflow.masking import without_values_of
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
    """Into a folder, given the last copy. It raises unless the copy is whole and of this state."""


@contextmanager
def expanded(uri: str, address: str) -> Iterator[str]:
    """With each `${NAME}` filled in. An error that leaves the block names the variable, and not its value."""
    names = VARIABLE.findall(uri) if scheme_of(uri) or is_query(address) else []
    if missing := [name for name in names if not os.environ.get(name)]:
        raise ConfigError(f'"{shortened(address)}" needs {missing[0]} in the environment. Set it.')
    credentials, _, _ = uri.partition("?")[0].rpartition("@")
    options = len(uri.partition("?")[0])

    def value(found: re.Match[str]) -> str:
        given = os.environ[found[1]]
        return given if len(credentials) <= found.start() <= options else quote(given, safe="")

    try:
        yield VARIABLE.sub(value, uri) if names else uri
    except TxnflowError as error:
        variables = [*names, "PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
        error.args = (without_values_of(variables, error.args[0]),)
        error.__cause__ = error.__context__ = None
        raise error from None


def import_extra(module: str, name: str, what: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise ConfigError(
            f"{what} needs {module.partition('.')[0]}, which is not installed: pip install {name}"
        ) from None
