"""The secret in a run's tracking URI is never written. This process remembers it, and a later one is given it."""

import os

from txnflow.config import Config
from txnflow.masking import may_hold_a_secret, without_secrets

_whole: dict[str, str] = {}


def with_secret_masked(config: Config) -> Config:
    """The config to store, with `***` for its secret."""
    uri = config.tracking.uri
    if not uri or not may_hold_a_secret(uri):
        return config
    _whole[without_secrets(uri)] = uri
    return config.tracking_at(without_secrets(uri))


def with_secret_restored(config: Config) -> Config:
    """A stored config with its secret back, if this process has seen it or MLFLOW_TRACKING_URI holds it."""
    stored, given = config.tracking.uri or "", os.environ.get("MLFLOW_TRACKING_URI", "")
    whole = _whole.get(stored, given)
    return config.tracking_at(whole) if whole and without_secrets(whole) == stored else config
