"""Loading a network and choosing its device inside someone else's program, which must not be disturbed."""

from pathlib import Path
from typing import TYPE_CHECKING

from txnflow.training.config.root import RuntimeConfig
from txnflow.training.errors import ConfigError

if TYPE_CHECKING:
    import torch

    from txnflow.training.model.networks import Network


def load_quietly(folder: Path) -> "Network":
    import torch

    from txnflow.training.engine.devices import set_threads
    from txnflow.training.model.networks import load_network

    set_threads(None)
    with torch.random.fork_rng(devices=[]):  # building it draws weights, which must not disturb the caller
        return load_network(folder)


def device_of(runtime: RuntimeConfig) -> "torch.device":
    """Unlike training's set-up, this leaves alone all that the caller has not asked to change."""
    import torch

    from txnflow.training.engine.devices import set_threads

    set_threads(runtime.threads)
    if runtime.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("runtime.device is cuda, and torch finds no GPU. Leave the setting out.")
    return torch.device("cuda" if runtime.device != "cpu" and torch.cuda.is_available() else "cpu")
