import pytest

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
