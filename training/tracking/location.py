"""Where MLflow is, and a client for it that does not wait long."""

import logging
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

from filelock import FileLock

from txnflow.training.config.operations import TrackingConfig
from txnflow.training.store.home import Home
from txnflow.training.telemetry import turn_off_telemetry

if TYPE_CHECKING:
    from mlflow import MlflowClient

# With MLflow's own values, one call to a server that is down takes four minutes.
PATIENCE = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}
QUIET = {"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true", "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}


def mlflow_folder(home: Home) -> Path:
    return home.path / "mlflow"


def home_uri(home: Home) -> str:
    return f"sqlite:///{quote(str(mlflow_folder(home) / 'mlflow.db'), safe='/ ')}"


def tracking_uri(home: Home, tracking: TrackingConfig | None = None) -> str:
    """`tracking.uri`, else MLFLOW_TRACKING_URI, else sqlite in the home. Show it only through `without_secrets`."""
    return (tracking and tracking.uri) or os.environ.get("MLFLOW_TRACKING_URI") or home_uri(home)


def open_client(home: Home, tracking: TrackingConfig | None = None) -> "MlflowClient":
    """A client for runs and for the model registry. It imports MLflow, which takes seconds."""
    turn_off_telemetry()
    for name, value in (PATIENCE | QUIET).items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    for library in ("mlflow", "alembic"):
        logging.getLogger(library).setLevel(logging.ERROR)
    uri = tracking_uri(home, tracking)
    registry = os.environ.get("MLFLOW_REGISTRY_URI") or uri
    if not uri.startswith("sqlite:///"):
        return MlflowClient(uri, registry)
    database = Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0]))
    # Two processes that create the tables at once leave a database that neither can open.
    with FileLock(database.with_name(f".{database.name}.lock")):
        return MlflowClient(uri, registry)


def experiment_id(client: "MlflowClient", home: Home, name: str) -> str:
    """The experiment of that name, created or restored if need be."""
    from mlflow.exceptions import MlflowException

    found = client.get_experiment_by_name(name)
    if found is None:
        # A database has no place of its own for artifacts, and MLflow would use the working folder.
        is_database = urlsplit(client.tracking_uri).scheme.partition("+")[0] in (
            "sqlite",
            "postgresql",
            "mysql",
            "mssql",
        )
        try:
            return client.create_experiment(
                name, (mlflow_folder(home) / "artifacts").as_uri() if is_database else None
            )
        except MlflowException:
            found = client.get_experiment_by_name(name)  # another command was faster
            if found is None:
                raise
    if found.lifecycle_stage == "deleted":
        client.restore_experiment(found.experiment_id)
    return found.experiment_id


def without_secrets(text: str) -> str:
    """Text with the user, password and query of every URI in it hidden."""
    text = re.sub(r"(?<=://)[^\s/]\S*@", "***@", text)
    return re.sub(r"(://[^\s?]*\?)[^\s'\"]+", r"\1***", text)
