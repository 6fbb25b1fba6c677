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
    """Writes a copy into a folder, given the last one. It raises unless the copy is complete and of this state."""


@contextmanager
def expanded(uri: str, address: str) -> Iterator[str]:
    """With each `${NAME}` filled in. An error that leaves the block names the variable, and not its value."""
    names = VARIABLE.findall(uri) if scheme_of(uri) or is_query(address) else []
    if missing := [name for name in names if not os.environ.get(name)]:
        raise ConfigError(f'"{shortened(address)}" needs {missing[0]} in the environment. Set it.')
    before_options = uri.partition("?")[0]
    credentials = before_options.rpartition("@")[0]

    def value(match: re.Match[str]) -> str:
        """Credentials and options are percent-encoded."""
        text = os.environ[match[1]]
        return text if len(credentials) <= match.start() <= len(before_options) else quote(text, safe="")

    try:
        yield VARIABLE.sub(value, uri) if names else uri
    except TxnflowError as error:
        variables = [*names, "PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
        error.args = (without_values_of(variables, error.args[0]),)
        error.__cause__ = error.__context__ = None
        raise error from None


def import_extra(module: str, requirement: str, needed_by: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise ConfigError(f"{needed_by} needs {package}, which is not installed: pip install {requirement}") from None
