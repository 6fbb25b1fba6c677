"""MLflow's address, and a client for it with short timeouts."""

import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from filelock import FileLock

from txnflow.config.root import TrackingConfig
from txnflow.errors import ConfigError
from txnflow.masking import without_secrets
from txnflow.ops.tracking import database
from txnflow.store.home import HOST, Home, default_port
from txnflow.telemetry import turn_off_telemetry

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run
    from starlette.types import ASGIApp

_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
# With MLflow's own retries and timeout, one call to a server that is down takes four minutes.
_ENVIRONMENT = {
    _TIMEOUT: "20",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
UPLOAD_SECONDS = 300
IDENTITY_TAG = "txnflow.id"
MAX_VALUE_LENGTH = 5000
"""MLflow's limit for the value of a tag or a parameter."""
# Without it MLflow's UI opens on its pages for language models.
_TRAINING_EXPERIMENT = {"mlflow.experimentKind": "custom_model_development"}


def mlflow_folder(home: Home) -> Path:
    return home.path / "mlflow"


def home_uri(home: Home) -> str:
    return database.sqlite_uri(mlflow_folder(home) / "mlflow.db")


def tracking_uri(home: Home, tracking: TrackingConfig | None = None) -> str:
    """The config's URI, else the environment's, else the home's. Show it only through `without_secrets`."""
    if tracking and tracking.uri:
        return tracking.uri
    return os.environ.get("MLFLOW_TRACKING_URI") or home_uri(home)


def has_mlflow(home: Home, tracking: TrackingConfig | None) -> bool:
    """A home in a bucket has none of its own, since a database in its cache would be lost with the worker."""
    return not home.uri or tracking_uri(home, tracking) != home_uri(home)


def require_mlflow(home: Home, tracking: TrackingConfig | None) -> None:
    if not has_mlflow(home, tracking):
        raise ConfigError(
            f"Aliases and promotion need an MLflow server, because the home {home} is in a bucket. "
            "Set MLFLOW_TRACKING_URI or tracking.uri. Without one, name a model by its RUN."
        )


def is_database(uri: str) -> bool:
    return re.match(r"(sqlite|postgresql|mysql|mssql)[+:]", uri) is not None


def open_client(home: Home, tracking: TrackingConfig | None = None) -> "MlflowClient":
    """A client for runs and for the model registry. It imports MLflow, which takes seconds."""
    require_mlflow(home, tracking)
    turn_off_telemetry()
    for name, value in _ENVIRONMENT.items():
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
        elif path.resolve() == (mlflow_folder(home) / "mlflow.db").resolve():  # Others are their owner's to migrate.
            database.upgrade(path.absolute())
        return MlflowClient(uri, registry)


def server_app(home: Home) -> "ASGIApp":
    """The app that `mlflow server` runs, for the home's database. Call it in a process of its own."""
    os.environ.update(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_ENABLE_AI_GATEWAY="false")
    open_client(home)  # It creates the database safely, if no run has yet.
    from mlflow.server import constants
    from mlflow.server.fastapi_app import app

    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = tracking_uri(home)
    os.environ[constants.REGISTRY_STORE_URI_ENV_VAR] = tracking_uri(home)
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = _artifacts_uri(home)
    return app


def _artifacts_uri(home: Home) -> str:
    return (home.durable_path / mlflow_folder(home).name / database.ARTIFACTS).as_uri()


def _check_credentials(uri: str) -> None:
    scheme, _, rest = uri.partition("://")
    if "***" in uri and without_secrets(uri) == uri:
        raise ConfigError(f"A run does not store the secret in {uri}. Set MLFLOW_TRACKING_URI to the whole URI.")
    # Otherwise the library takes part of the password for the host or the port, and prints it.
    credentials = rest.rpartition("@")[0]
    reserved = "[/?#]" if scheme.startswith("http") else "@"
    if re.match(rf"[^:/]*:(?!\d+/).*{reserved}", credentials):
        raise ConfigError(f"The password in {uri} has one of @ / ? #. Write them as %40, %2F, %3F and %23.")


@contextmanager
def upload_timeout() -> Iterator[None]:
    """A server may answer an upload only when it has passed the file on, which takes longer than other calls may."""
    previous = os.environ.get(_TIMEOUT, _ENVIRONMENT[_TIMEOUT])
    os.environ[_TIMEOUT] = str(max(int(previous), UPLOAD_SECONDS))
    try:
        yield
    finally:
        os.environ[_TIMEOUT] = previous


def run_url(home: Home, tracking: TrackingConfig | None, experiment: str, run_id: str) -> str | None:
    """A run's web page. A database has no pages of its own: `txnflow ui` serves the home's."""
    uri = urlsplit(tracking_uri(home, tracking))
    if uri.scheme in ("http", "https"):
        server = f"{uri.scheme}://{uri.netloc.rpartition('@')[2]}{uri.path.rstrip('/')}"
    elif tracking_uri(home, tracking) == home_uri(home):
        server = f"http://{HOST}:{default_port(home, 'mlflow')}"
    else:
        return None
    return f"{server}/#/experiments/{experiment}/runs/{run_id}"


def search_run(client: "MlflowClient", experiment: str, identity: str) -> "Run | None":
    runs = client.search_runs([experiment], f"tags.`{IDENTITY_TAG}` = '{identity}'", max_results=1)
    return runs[0] if runs else None


def experiment_id(client: "MlflowClient", home: Home, name: str) -> str:
    """The experiment of that name, which is created or restored if necessary."""
    from mlflow.exceptions import MlflowException

    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        # A database has no place of its own for artifacts, and MLflow would use the working folder.
        artifacts = _artifacts_uri(home) if is_database(client.tracking_uri) else None
        try:
            return client.create_experiment(name, artifacts, _TRAINING_EXPERIMENT)
        except MlflowException:
            experiment = client.get_experiment_by_name(name)  # Another command may have been faster.
            if experiment is None:
                raise
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
    return experiment.experiment_id
