import numpy as np
import pandas as pd
import pytest

from support.models import trained
from support.tables import small_config
from txnflow.onboarding.simulator import simulate
from txnflow.store.home import Home


@pytest.fixture(scope="session")
def bank(tmp_path_factory):
    """A folder with a table that is large enough to learn from, which also has today's score and a customer's age."""
    folder = tmp_path_factory.mktemp("bank")
    simulate(folder / "payments.parquet", 24_000, merchants=150, fraud_rate=0.04)
    table, rng = pd.read_parquet(folder / "payments.parquet"), np.random.default_rng(0)
    table["vendor"] = (100 * (table["is_fraud"] + rng.normal(size=len(table)))).mask(table.index % 50 == 0)
    table["age"] = 18 + table["customer"].str[1:].astype(int) % 60
    table["=note, long"] = "=1+1"
    table.to_parquet(folder / "payments.parquet")
    return folder


@pytest.fixture(scope="session")
def train_bank(bank):
    quick = ["finetune.steps=150", "finetune.eval_every=75", "evaluate.gbdt.max_trees=80", "evaluate.resamples=30"]

    def train(*overrides, until="evaluate"):
        return trained(Home(bank / "home"), small_config(bank, *quick, *overrides), until)

    return train


@pytest.fixture(scope="session")
def plain(train_bank):
    return train_bank()


@pytest.fixture(scope="session")
def table(bank):
    return pd.read_parquet(bank / "payments.parquet")
