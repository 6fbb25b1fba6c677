from importlib.resources import files

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from txnflow.config import load_config
from txnflow.errors import ConfigError
from txnflow.onboarding.demo import demo_config
from txnflow.onboarding.simulator import simulate
from txnflow.store.home import Home


def simulated(folder, events, **options):
    simulate(folder / "t.parquet", events, **options)
    return pq.read_table(folder / "t.parquet")


@pytest.mark.parametrize("events", [1, 7, 3000, 600_001])
def test_table_has_exactly_the_events_asked_for_in_time_order(tmp_path, events):
    table = simulated(tmp_path, events)
    assert np.array_equal(table["transaction_id"], np.arange(events))
    assert (np.diff(table["time"].to_numpy()) >= np.timedelta64(0)).all()


def test_seed_decides_the_bytes(tmp_path):
    for name, seed in ("a", 1), ("b", 1), ("c", 2):
        simulate(tmp_path / f"{name}.csv", 500, seed)
    a, b, c = ((tmp_path / f"{name}.csv").read_bytes() for name in "abc")
    assert a == b != c


@pytest.mark.parametrize("seed", range(5))
def test_small_table_has_frauds_in_every_fortnight(tmp_path, seed):
    table = simulated(tmp_path, 3000, seed=seed)
    day = (table["time"].to_numpy() - np.datetime64("2025-01-01")) // np.timedelta64(1, "D")
    assert np.bincount(day // 14, table["is_fraud"].to_numpy())[:8].min() >= 8


def test_label_file_lists_the_frauds_some_time_after_they_happen(tmp_path):
    table = simulated(tmp_path, 3000, label_file=tmp_path / "frauds.csv")
    frauds = pyarrow.csv.read_csv(tmp_path / "frauds.csv")
    listed = frauds["transaction_id"].to_numpy()
    assert np.array_equal(listed, np.flatnonzero(table["is_fraud"]))
    assert (frauds["known_at"].to_numpy() > table["time"].to_numpy()[listed]).all()


def test_skew_gives_one_customer_and_one_merchant_their_share(tmp_path):
    table = simulated(tmp_path, 50_000, skew=0.1, merchants=20_000)
    for column in "customer", "merchant":
        counts = table[column].value_counts().field("counts").to_numpy()
        assert counts.max() / 50_000 == pytest.approx(0.1, abs=0.01)
    assert len(counts) > 5000


def test_turnover_brings_new_customers_and_merchants_late_in_the_table(tmp_path):
    for turnover in 0, 0.5:
        table = simulated(tmp_path, 20_000, turnover=turnover)
        for column in "customer", "merchant":
            late, early = set(table[column][10_000:].to_pylist()), set(table[column][:10_000].to_pylist())
            assert len(late - early) / len(late) == pytest.approx(turnover * 0.4, abs=0.07)


def test_unknown_format_is_refused_and_leaves_nothing(tmp_path):
    with pytest.raises(ConfigError, match=r"\.parquet or \.csv"):
        simulate(tmp_path / "t.txt", 10)
    assert not list(tmp_path.iterdir())


def test_demo_writes_its_table_once_beside_a_config_that_means_the_same(tmp_path):
    config = demo_config(Home(tmp_path))
    table = next(tmp_path.glob("*/payments.parquet"))
    written = table.stat().st_mtime_ns
    assert load_config(table.with_name("demo.yaml")) == config
    assert demo_config(Home(tmp_path), ["seed=3"]).seed == 3
    assert (config.data.path, table.stat().st_mtime_ns) == (str(table), written)


@pytest.mark.parametrize("preset", ["cpu", "gpu"])
def test_presets_are_valid(preset):
    assert load_config(files("txnflow.configs") / f"{preset}.yaml").data.labelled
