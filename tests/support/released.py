"""The projects that releases made, unpacked where a test may change them."""

import json
import sqlite3
import tarfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from txnflow.training.store.home import Home
from txnflow.training.store.runs import Run

FORMATS = sorted((Path(__file__).parents[1] / "released").glob("format-*"))
_MLFLOW_PATHS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "model_versions": ["source", "storage_location"],
}


@dataclass(frozen=True)
class Released:
    folder: Path
    recorded: dict

    @classmethod
    def unpack(cls, source, folder):
        """MLflow's database is told of the new place, so that nothing is written to the old one."""
        with tarfile.open(source / "project.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        recorded = json.loads((source / "recorded.json").read_text())
        with closing(sqlite3.connect(folder / ".txnflow" / "mlflow" / "mlflow.db")) as database, database:
            for table, columns in _MLFLOW_PATHS.items():
                moves = ", ".join(f"{column} = replace({column}, :old, :new)" for column in columns)
                database.execute(f"UPDATE {table} SET {moves}", {"old": recorded["folder"], "new": str(folder)})
        return cls(folder, recorded)

    @property
    def home(self):
        return Home(self.folder / ".txnflow")

    def run(self, name):
        return Run(self.home, self.recorded["runs"][name])
