"""A registered model, where its libraries are installed and txnflow is not."""

import json
import os
import subprocess
import sysconfig
import urllib.error
import urllib.request
import venv
from importlib.metadata import version

import pandas as pd
import pytest

import txnflow
from support.commands import started
from support.models import trained
from support.tables import small_config, small_config_file
from txnflow.ops.tracking.packaging import requirements, save_pyfunc
from txnflow.store.home import Home, listen

pytestmark = pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose ids have leading zeros, its events as CSV, and a Python that borrows all but txnflow."""
    folder = tmp_path_factory.mktemp("served")
    events = pd.read_parquet(small_config_file(folder).with_name("payments.parquet"))
    for name in ("transaction_id", "customer"):
        events[name] = [f"{number:06}" for number in pd.factorize(events[name])[0]]
    events.to_csv(folder / "events.csv", index=False)
    run = trained(Home(folder / "home"), small_config(folder, f"data.path={folder / 'events.csv'}"))
    save_pyfunc(run.folder / "model", folder / "model")

    venv.create(folder / "venv")
    [packages] = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    for name in ("prefect", "tensorboard", "typer", "rich"):
        (packages / f"{name}.py").write_text(f"raise ModuleNotFoundError('{name} is not required', name='{name}')")
    (folder / "venv/bin/uvicorn").write_text(f'#!/bin/sh\nexec "{folder}/venv/bin/python" -m uvicorn "$@"')
    (folder / "venv/bin/uvicorn").chmod(0o755)
    assert subprocess.run([folder / "venv/bin/python", "-c", "import txnflow"], cwd=folder).returncode == 1
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    return txnflow.load_model(folder / "model").score(folder / "events.csv").to_pylist()


def test_the_libraries_that_score_are_pinned_to_versions_that_an_index_has():
    pins = dict(line.split("==") for line in requirements())
    assert pins["lightgbm"] == version("lightgbm") and version("torch").partition("+")[0] == pins["torch"]
    assert {"mlflow", "pandas", "duckdb"} <= pins.keys() and not {"txnflow", "prefect", "pytest"} & pins.keys()


@pytest.mark.slow
def test_mlflow_serves_it_on_csv_and_on_json(folder, expected):
    with listen(0) as free:
        port = free.getsockname()[1]

    def post(body, kind):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body.encode(), {"Content-Type": kind})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=240) as response:
            return json.load(response)["predictions"]

    arguments = ["models", "serve", "-m", folder / "model", "--env-manager", "local", "--port", port]
    with started(folder, *arguments, module="mlflow", PATH=f"{folder}/venv/bin:{os.environ['PATH']}") as server:
        server.wait_for(lambda: "Uvicorn running" in server.err.read_text(), "the model's server")
        assert post((folder / "events.csv").read_text(), "text/csv") == expected
        events = pd.read_csv(folder / "events.csv", dtype={"transaction_id": str, "customer": str})
        split = events.to_json(orient="split", index=False)
        assert post(f'{{"dataframe_split": {split}}}', "application/json") == expected
        with pytest.raises(urllib.error.HTTPError) as refusal:
            post(events.tail(1).to_csv(index=False), "text/csv")
        assert refusal.value.code == 400 and "There is no history" in refusal.value.read().decode()


@pytest.mark.slow
def test_mlflow_predicts_from_a_csv_file(folder, expected):
    arguments = ["models", "predict", "-m", "model", "--env-manager", "local", "-t", "csv", "-i", "events.csv"]
    subprocess.run([folder / "venv/bin/python", "-m", "mlflow", *arguments, "-o", "out.json"], cwd=folder, check=True)
    assert json.loads((folder / "out.json").read_text())["predictions"] == expected
