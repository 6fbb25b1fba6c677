"""The secret in a run's tracking URI is never written. This process remembers it, and a later one is given it."""

import os
import re

from txnflow.training.config import Config
from txnflow.training.errors import without_secrets

# A database's user, or an option such as sslmode, is no secret, and a later command needs it.
_SECRET = re.compile(r"(?i)^\s*https?://[^/]*@|://[^/]*:.*@|[?&][^=&]*(pass|pwd|token|secret|key|sig|cred|auth|odbc)")
_whole: dict[str, str] = {}


def set_aside(config: Config) -> Config:
    """The config to store, with `***` for its secret."""
    uri = config.tracking.uri
    if not uri or not _SECRET.search(uri) or without_secrets(uri) == uri:
        return config
    _whole[without_secrets(uri)] = uri
    return config.tracking_at(without_secrets(uri))


def restored(config: Config) -> Config:
    """A stored config with its secret back, if this process has seen it or MLFLOW_TRACKING_URI holds it."""
    stored, given = config.tracking.uri or "", os.environ.get("MLFLOW_TRACKING_URI", "")
    whole = _whole.get(stored, given)
    return config.tracking_at(whole) if whole and without_secrets(whole) == stored else config
