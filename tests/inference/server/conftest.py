import shutil

import pytest

import txnflow
from support.models import shipping
from support.transfers import LIVE, transfers, transfers_config
from txnflow.store.home import Home


@pytest.fixture(scope="session")
def run(tmp_path_factory, trained_once):
    folder = tmp_path_factory.mktemp("transfers")
    spend = "targets={spend: {aggregate: sum, column: amount, horizon: 7d}}"
    return trained_once(Home(folder / "home"), transfers_config(folder, spend, "evaluate.alert_rate=0.2"))


@pytest.fixture(scope="session")
def model(run, tmp_path_factory):
    return shipping(run, "fused", tmp_path_factory.mktemp("fused") / "model")


@pytest.fixture(scope="session")
def table():
    """The history, the events that follow it, and the reports of fraud."""
    events, reports = transfers()
    history = [event for event in events if event["time"] < LIVE.isoformat()]
    return history, events[len(history) :], reports


@pytest.fixture(scope="session")
def warm(model, table, tmp_path_factory):
    """A state with the history, and the batch's scores of what follows."""
    folder = tmp_path_factory.mktemp("warm") / "state"
    txnflow.Scorer(model, history=table[0], state=folder).close()
    return folder, txnflow.load_model(model).score(table[1], history=table[0])["score"].to_pylist()


@pytest.fixture
def state(warm, tmp_path):
    return shutil.copytree(warm[0], tmp_path / "state")


@pytest.fixture
def scorer(model, state):
    with txnflow.Scorer(model, state=state) as scorer:
        yield scorer
