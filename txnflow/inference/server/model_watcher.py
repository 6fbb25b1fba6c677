"""Which model a reference points to now, and where its server stores its state."""

from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from txnflow.ops.tracking.model_references import Reference, alias_in, locate_version
from txnflow.ops.tracking.registry import Registry, tracking_of
from txnflow.store.home import Home
from txnflow.store.manifest import read_manifest


@dataclass
class ModelWatcher:
    home: Home
    reference: Reference
    _registry: Registry | None = field(default=None, init=False)
    _location: tuple[Path, str] | None = field(default=None, init=False)

    def locate(self) -> tuple[Path, str]:
        """The model's folder and version. Only an alias is looked up again."""
        if name_and_alias := alias_in(self.home, self.reference):
            name, alias = name_and_alias
            self._registry = self._registry or Registry(self.home, tracking_of(self.home, name), name, create=False)
            version = self._registry.resolve(alias)
            if not self._location or self._location[1] != str(version):
                self._location = self._registry.fetch(version), str(version)
        self._location = self._location or locate_version(self.home, self.reference)
        return self._location

    def default_state_folder(self) -> Path:
        name_and_alias = alias_in(self.home, self.reference)
        name = "@".join(name_and_alias) if name_and_alias else read_manifest(self.locate()[0]).key
        return self.home.durable_path / "serving" / quote(name, safe="@")[-200:]
