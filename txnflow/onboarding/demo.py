"""The demo: a simulated table, and an ordinary config for it."""

import json
from collections.abc import Sequence
from importlib.resources import files

from txnflow.config import Config
from txnflow.config.loading import parse_config
from txnflow.config.yaml_reader import read_yaml
from txnflow.store.files import write_text
from txnflow.store.home import Home

# Raise the folder's number when the simulator or this size changes, so that old homes get the new table.
_FOLDER = "demo-1"
_EVENTS = 300_000


def demo_config(home: Home, overrides: Sequence[str] = ()) -> Config:
    """The demo's config. Its table is written into the home the first time."""
    folder = home.path / _FOLDER
    text = files("txnflow.configs").joinpath("demo.yaml").read_bytes()
    table = folder / "payments.parquet"
    source = f"data.path={json.dumps(home.address(table), ensure_ascii=False)}"
    config = parse_config(read_yaml(text, "demo.yaml"), [source, *overrides], folder=folder, origin="demo")
    if not home.storage.exists(table):
        # Imported late, so that a mistake in the overrides is reported before numpy and Arrow load.
        from txnflow.onboarding.simulator import simulate

        home.create()
        folder.mkdir(exist_ok=True)
        write_text(folder / "demo.yaml", text.decode())
        simulate(table, _EVENTS, turnover=0.15)
        home.add_table(table)
    return config
