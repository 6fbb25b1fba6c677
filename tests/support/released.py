"""The projects that releases made, unpacked where a test may change them."""

import json
import tarfile
from dataclasses import dataclass
from pathlib import Path

from txnflow.store.home import Home
from txnflow.store.runs import Run

FORMATS = sorted((Path(__file__).parents[1] / "released").glob("format-*"))


@dataclass(frozen=True)
class Released:
    folder: Path
    recorded: dict

    @classmethod
    def unpack(cls, source, folder):
        with tarfile.open(source / "project.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        for config in folder.glob("shop.yaml"):  # the changelog's upgrade step; stored configs stay as they are
            config.write_text(config.read_text().replace("label: segment}", "label: segment, static: true}"))
        return cls(folder, json.loads((source / "recorded.json").read_text()))

    @property
    def home(self):
        return Home(self.folder / ".txnflow")

    def run(self, name):
        return Run(self.home, self.recorded["runs"][name])

    def run_folder(self, name):
        return self.folder / ".txnflow" / "runs" / self.recorded["runs"][name]

    def point_configs_here(self):
        """Lets the stored runs and studies find their source files, as they would on the user's machine."""
        for config in self.folder.glob(".txnflow/*/*/config.yaml"):
            config.write_text(config.read_text().replace(self.recorded["folder"], str(self.folder)))
