import gc
import os
import shutil

import pytest

from support.models import trained
from support.stages import run_here
from support.tables import small_config
from txnflow.store.home import Home
from txnflow.telemetry import turn_off_telemetry

pytest_plugins = ["support.served", "support.stores"]

# No test may reach a server, an account or a home that the developer has configured.
for name in list(os.environ):
    if name.startswith(("PREFECT_", "MLFLOW_", "WANDB_", "TXNFLOW_")):
        del os.environ[name]
turn_off_telemetry()
os.environ["HF_HUB_OFFLINE"] = "1"
# Test processes run side by side, and spinning thread pools would slow them all.
os.environ["OMP_NUM_THREADS"] = "1"
# torch, MLflow and Prefect make millions of objects that stay, and by default they are searched for cycles very often.
gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def no_prefect_profile(tmp_path_factory):
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect-home"))


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    """One home for all workers. Stages lock, so each is computed once."""
    folder = tmp_path_factory.getbasetemp()
    return Home((folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "shared-home")


@pytest.fixture(scope="session")
def trained_once(shared_home):
    """`trained`, with stages copied from the shared home. A test that compares two runs computes one itself."""

    def trained_once(home, config, until="evaluate"):
        for name, result in run_here(shared_home, config, until).items():
            shutil.copytree(result.path, home.stage_folder(name, result.key), dirs_exist_ok=True)
        return trained(home, config, until)

    return trained_once


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, trained_once):
    """A run with all stages. Copy its home before changing anything in it."""
    folder = tmp_path_factory.mktemp("finished")
    return trained_once(Home(folder / "home"), small_config(folder), "report")
