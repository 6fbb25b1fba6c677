"""`txnflow.train`: the training flow for a notebook, from a table in memory to a run that shows its report."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from txnflow.config import Config, load_config
from txnflow.config.loading import parse_config
from txnflow.errors import ConfigError
from txnflow.flows.connection import quiet_prefect_logs
from txnflow.inference.api import Events, Model, as_source, load_model
from txnflow.store import cache
from txnflow.store.files import checksum
from txnflow.store.graph import METRICS, REPORT
from txnflow.store.home import Home
from txnflow.store.runs import Run


class TrainedRun:
    """A finished run. As a cell's last value it shows its report."""

    def __init__(self, run: Run) -> None:
        cache.use(run.folder)
        self.id = run.id
        self._address = run.home.address(run.folder)
        self.folder = run.folder
        self.report = run.folder / REPORT if (run.folder / REPORT).exists() else None
        self.metrics: dict[str, Any] = json.loads((run.folder / METRICS).read_bytes()) if self.report else {}

    @property
    def model(self) -> Model:
        return load_model(self._address)

    def __repr__(self) -> str:
        return f"TrainedRun(id={self.id!r}, report={str(self.report) if self.report else None!r})"

    def _repr_html_(self) -> str | None:
        """The report is in a frame, so that its styles and the notebook's stay apart."""
        if not self.report:
            return None
        page = escape(self.report.read_text("utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 900px; border: 0"></iframe>'


def train(
    config: str | os.PathLike[str] | Mapping[str, Any] | Config,
    data: Events = None,
    *,
    overrides: Sequence[str] = (),
    home: str | os.PathLike[str] | None = None,
) -> TrainedRun:
    """Take a config through every stage. `data` replaces `data.path`, and is saved in the home."""
    if data is not None:
        overrides = [f"data.path={json.dumps(_data_path(Home.find(home), data), ensure_ascii=False)}", *overrides]
    if isinstance(config, str | os.PathLike):
        settings = load_config(config, overrides)
    elif isinstance(config, Config | Mapping):
        values = config.model_dump(mode="json") if isinstance(config, Config) else dict(config)
        settings = parse_config(values, overrides)
    else:
        raise ConfigError(f"config is a {type(config).__name__}. Give a path, a dict or a Config.")
    with quiet_prefect_logs():
        from txnflow.flows.training import train as flow

    run = Run.create(Home.find(home), settings)
    flow(run=run.id, home=str(run.home))
    return TrainedRun(run)


def _data_path(home: Home, data: Events) -> str:
    """Stages read files, so a table is saved. Its checksum names the file, so that the same table reuses stages."""
    source = as_source("data", data)
    if isinstance(source, str):
        return source
    home.create()
    folder = home.path / "tables"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, "table.parquet")
        pq.write_table(source.table, draft)
        table = draft.replace(folder / f"{checksum(draft)[:20]}.parquet")
    return home.add_table(table)
