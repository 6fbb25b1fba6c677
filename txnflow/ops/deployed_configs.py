"""The config of a deployment. It is kept in the home with its paths resolved, so that workers need no shared disk."""

import re
from collections.abc import Sequence

from txnflow.config import Config, load_config
from txnflow.errors import ConfigError
from txnflow.store.files import digest
from txnflow.store.home import Home
from txnflow.store.runs import read_config, write_config

FOLDER = "deployments"


def publish_config(home: Home, config: Config) -> str:
    """Return its address. The secret in a tracking URI is left out."""
    readable_name = re.sub(r"[^A-Za-z0-9_-]", "-", config.name)
    path = home.path / FOLDER / f"{readable_name}-{digest(config.name)[:8]}.yaml"
    home.create()
    path.parent.mkdir(exist_ok=True)
    write_config(path, config)
    home.storage.publish([path], lock=None)
    return home.address(path)


def load_flow_config(home: Home, config: str, overrides: Sequence[str]) -> Config:
    """A flow's `config` is the path of a user's file, or an address that `publish_config` returned."""
    folder, _, name = config.rpartition("/")
    if folder != home.address(home.path / FOLDER):
        return load_config(config, overrides)
    path = home.path / FOLDER / name
    home.storage.fetch_file(path)
    if not path.exists():
        raise ConfigError(f"The deployed config {config} is gone. Run txnflow deploy again.")
    return read_config(path, overrides)
