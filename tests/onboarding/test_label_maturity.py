from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from support.cases import slow_after
from support.stages import run_here
from support.tables import small_config
from txnflow.errors import DataError
from txnflow.features.prepared import SUMMARY, PreparedSummary
from txnflow.onboarding.check import check_data
from txnflow.onboarding.init import draft_config
from txnflow.onboarding.simulator import simulate
from txnflow.store.home import Home

LISTED = "data.label_file={path: %s, id: transaction_id}"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    simulate(path := tmp_path_factory.mktemp("ripe") / "payments.parquet", 8000, days=240, fraud_rate=0.04)
    table = pd.read_parquet(path)
    return table.assign(time=table["time"].dt.tz_localize(None))


@pytest.fixture
def warned(tmp_path):
    """What `check`, `init` and prepare say of a table, which must be the same."""

    def warned(table, words, *overrides):
        table.to_parquet(tmp_path / "payments.parquet")
        config = small_config(tmp_path, *overrides)
        found = [warning for warning in check_data(config).warnings if words in warning]
        prepare = run_here(Home(tmp_path / "home"), config, "prepare")["prepare"].path
        assert [warning for warning in PreparedSummary.read(prepare / SUMMARY).warnings if words in warning] == found
        return found

    return warned


def list_frauds(table, path):
    """Reported after 1 to 40 days, evenly; only the reports that came before the last event."""
    frauds = table[table["is_fraud"] == 1]
    known = frauds["time"] + pd.to_timedelta(np.arange(len(frauds)) % 40 + 1, "D")
    frauds.assign(known_at=known)[known < table["time"].max()][["transaction_id", "known_at"]].to_parquet(path)
    return LISTED % path


def test_a_delay_that_the_label_file_contradicts_is_named_with_one_that_fits(table, warned, tmp_path):
    listed = "data.label=null", list_frauds(table, tmp_path / "frauds.parquet")
    table.drop(columns="is_fraud").to_parquet(tmp_path / "payments.parquet")
    immature = small_config(tmp_path, *listed)
    for refuse in (check_data, lambda config: run_here(Home(tmp_path / "home"), config, "prepare")):
        with pytest.raises(DataError, match=r"About 5\d% of the test period's frauds.*label_delay: 38d"):
            refuse(immature)
    [warning] = warned(table.drop(columns="is_fraud"), "reported later", *listed, "data.label_delay=28d")
    assert "Set data.label_delay: 38d, which covers 95%" in warning
    assert warned(table.drop(columns="is_fraud"), "reported later", *listed, "data.label_delay=38d") == []

    draft = draft_config(str(tmp_path / "payments.parquet"), tmp_path, ["data.id=transaction_id", listed[1]])
    assert draft.data["label_delay"] == "38d"
    assert not any("reported later" in warning for warning in draft.warnings)


def redated(table, rows, time):
    return table.assign(time=table["time"].mask(table.index.isin(rows), time))


@pytest.mark.parametrize("time", slow_after(1, [datetime(2025, 9, 2), datetime(2025, 9, 10), datetime(1970, 1, 1)]))
def test_a_row_far_from_all_others_is_named(table, warned, tmp_path, time):
    [warning] = warned(redated(table, [10], time), "is dated")
    assert warning.startswith(f'Row 11 (id "{table["transaction_id"][10]}") is dated {time.isoformat()}Z, but the')
    assert warning in draft_config(str(tmp_path / "payments.parquet"), tmp_path).warnings


def test_stray_rows_that_leave_nothing_to_train_on_are_named_in_the_error(table, warned):
    with pytest.raises(DataError, match=r"Row 11 .* is dated 2052-03-01.* all but 2 of the other events"):
        warned(redated(table, [10, 500, 900], datetime(2052, 3, 1)), "is dated")


def test_weekends_a_given_as_of_and_a_long_pause_make_no_row_a_stray(table, warned):
    monday = table["time"].searchsorted(datetime(2025, 8, 25))
    assert warned(table[table["time"].dt.day_of_week < 5].loc[:monday], "is dated") == []
    assert warned(redated(table, [10], datetime(2052, 3, 1)), "is dated", "data.as_of=2025-08-29") == []
    assert warned(table[~table["time"].dt.month.isin([3, 4])], "is dated") == []


def test_months_without_a_fraud_are_named_unless_they_have_no_labels(table, warned):
    early = table["time"] < datetime(2025, 3, 1)
    [warning] = warned(table.assign(is_fraud=table["is_fraud"].mask(early, 0)), "no fraud at all")
    assert warning.startswith("2 months have no fraud at all (2025-01-01 to 2025-01-31, 2025-02-01 to 2025-02-28)")
    assert warned(table.assign(is_fraud=table["is_fraud"].mask(early)), "no fraud at all") == []
    unreported = table["time"] > table["time"].max() - timedelta(30)
    late = table.assign(is_fraud=table["is_fraud"].mask(unreported, 0))
    assert warned(late, "no fraud at all", "data.label_delay=30d") == []
