"""Where MLflow is, and a client for it that does not wait long."""

import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

from filelock import FileLock

from txnflow.config.root import TrackingConfig
from txnflow.errors import ConfigError
from txnflow.masking import without_secrets
from txnflow.ops.tracking import database
from txnflow.store.home import HOST, Home, default_port
from txnflow.telemetry import turn_off_telemetry

if TYPE_CHECKING:
    from mlflow import MlflowClient

# With MLflow's own values, one call to a server that is down takes four minutes.
PATIENCE = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}
UPLOAD_SECONDS = 300
QUIET = {"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true", "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}
# Without it MLflow's UI opens on its pages for language models.
_TRAINING_EXPERIMENT = {"mlflow.experimentKind": "custom_model_development"}


def mlflow_folder(home: Home) -> Path:
    return home.path / "mlflow"


def home_uri(home: Home) -> str:
    return f"sqlite:///{quote(str(mlflow_folder(home) / 'mlflow.db'), safe='/ ')}"


def tracking_uri(home: Home, tracking: TrackingConfig | None = None) -> str:
    """The config's, else the environment's, else the home's. Show it only through `without_secrets`."""
    return (tracking and tracking.uri) or os.environ.get("MLFLOW_TRACKING_URI") or home_uri(home)


def is_database(uri: str) -> bool:
    return re.match(r"(sqlite|postgresql|mysql|mssql)[+:]", uri) is not None


def open_client(home: Home, tracking: TrackingConfig | None = None) -> "MlflowClient":
    """A client for runs and for the model registry. It imports MLflow, which takes seconds."""
    turn_off_telemetry()
    for name, value in (PATIENCE | QUIET).items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    for library in ("mlflow", "alembic"):
        logging.getLogger(library).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"mlflow\.")
    uri = tracking_uri(home, tracking)
    _check_credentials(uri)
    registry = os.environ.get("MLFLOW_REGISTRY_URI") or uri
    if not uri.startswith("sqlite:///"):
        return MlflowClient(uri, registry)
    path = Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0]))
    # Two processes that create or migrate the tables at once leave a database that neither can open.
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            database.create(path)
        elif path.resolve() == (mlflow_folder(home) / "mlflow.db").resolve():  # any other is its owner's to change
            database.bring_up_to_date(path.absolute())
        return MlflowClient(uri, registry)


def _check_credentials(uri: str) -> None:
    scheme, _, rest = uri.partition("://")
    if "***" in uri and without_secrets(uri) == uri:
        raise ConfigError(f"A run does not store the secret in {uri}. Set MLFLOW_TRACKING_URI to the whole URI.")
    # Else the library takes part of the password for the host or the port, and prints it.
    user, stray = rest.rpartition("@")[0], "[/?#]" if scheme.startswith("http") else "@"
    if re.match(rf"[^:/]*:(?!\d+/).*{stray}", user):
        raise ConfigError(f"The password in {uri} has one of @ / ? #. Write them as %40, %2F, %3F and %23.")


@contextmanager
def patient_uploads() -> Iterator[None]:
    """A server may answer an upload only when it has passed the file on, which takes longer than other calls may."""
    name = "MLFLOW_HTTP_REQUEST_TIMEOUT"
    before = os.environ.get(name, PATIENCE[name])
    os.environ[name] = str(max(int(before), UPLOAD_SECONDS))
    try:
        yield
    finally:
        os.environ[name] = before


def run_url(home: Home, tracking: TrackingConfig | None, experiment: str, run_id: str) -> str | None:
    """Where a run is shown. A database has no pages of its own: `txnflow ui` serves the home's."""
    uri = urlsplit(tracking_uri(home, tracking))
    if uri.scheme in ("http", "https"):
        server = f"{uri.scheme}://{uri.netloc.rpartition('@')[2]}{uri.path.rstrip('/')}"
    elif tracking_uri(home, tracking) == home_uri(home):
        server = f"http://{HOST}:{default_port(home, 'mlflow')}"
    else:
        return None
    return f"{server}/#/experiments/{experiment}/runs/{run_id}"


def experiment_id(client: "MlflowClient", home: Home, name: str) -> str:
    """The experiment of that name, created or restored if need be."""
    from mlflow.exceptions import MlflowException

    found = client.get_experiment_by_name(name)
    if found is None:
        # A database has no place of its own for artifacts, and MLflow would use the working folder.
        artifacts = (mlflow_folder(home) / database.ARTIFACTS).as_uri() if is_database(client.tracking_uri) else None
        try:
            return client.create_experiment(name, artifacts, _TRAINING_EXPERIMENT)
        except MlflowException:
            found = client.get_experiment_by_name(name)  # another command was faster
            if found is None:
                raise
    if found.lifecycle_stage == "deleted":
        client.restore_experiment(found.experiment_id)
    return found.experiment_id
