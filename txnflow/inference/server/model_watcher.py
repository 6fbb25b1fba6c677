"""Which model a reference stands for now, and where its server keeps its state."""

from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from txnflow.data.sources.source import local_files
from txnflow.errors import TxnflowError
from txnflow.ops.tracking.model_references import Reference, alias_in, locate_version
from txnflow.ops.tracking.registry import Registry, tracking_of
from txnflow.store.home import Home
from txnflow.store.manifest import read_manifest


@dataclass
class Followed:
    home: Home
    reference: Reference
    _registry: Registry | None = field(default=None, init=False)
    _found: tuple[Path, str] | None = field(default=None, init=False)

    def locate(self) -> tuple[Path, str]:
        """Its folder, and a name that stays its own. Only an alias is looked up again."""
        if named := alias_in(self.home, self.reference):
            tracking = None if self._registry else tracking_of(self.home, named[0])
            self._registry = self._registry or Registry(self.home, tracking, named[0], create=False)
            version = self._registry.resolve(named[1])
            if not self._found or self._found[1] != str(version):
                self._found = self._registry.fetch(version), str(version)
        self._found = self._found or locate_version(self.home, self.reference)
        return self._found

    def usual_state(self) -> Path:
        named = alias_in(self.home, self.reference)
        name = "@".join(named) if named else read_manifest(self.locate()[0]).key
        return self.home.path / "serving" / quote(name, safe="@")[-200:]


def side_table_marks(paths: list[str]) -> list[object]:
    """What changes when one of them is written again."""
    try:
        return [(file, file.stat().st_mtime_ns) for path in paths for file in local_files(path)]
    except (TxnflowError, OSError):
        return []
