import os

import pytest

from support.stages import run_here
from support.tables import small_config
from txnflow.pipeline.runner import run_stages
from txnflow.store.home import Home
from txnflow.store.runs import Run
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


@pytest.fixture(scope="session", autouse=True)
def no_prefect_profile(tmp_path_factory):
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect-home"))


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """A run with all five stages. Copy its home before changing anything in it."""
    folder = tmp_path_factory.mktemp("finished")
    home, config = Home(folder / "home"), small_config(folder)
    run_here(home, config)
    run = Run.create(home, config)
    run_stages(run)
    return run
