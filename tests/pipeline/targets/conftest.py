import pytest

from support.shop import shop_config
from txnflow.store.home import Home


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shop")


@pytest.fixture(scope="session")
def run(folder, trained_once):
    return trained_once(Home(folder / "home"), shop_config(folder), "report")
