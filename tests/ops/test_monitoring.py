"""Monitoring fraud: events or labels that stop, and what lies before the period."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from support.commands import ask
from txnflow.features.periods import DAY
from txnflow.ops.freshness import is_overdue

DAYS = np.arange(120)


@pytest.mark.parametrize(
    ("active_days", "longest_silence"),
    [
        pytest.param(DAYS, 3, id="daily"),
        pytest.param(DAYS[(DAYS < 40) | (DAYS > 70)], 3, id="daily, with a hole"),
        pytest.param(DAYS[DAYS % 7 < 5], 7, id="weekdays"),
        pytest.param(DAYS[::30], 61, id="monthly"),
    ],
)
def test_a_silence_is_judged_by_the_usual_gaps(active_days, longest_silence):
    assert not is_overdue(0, (longest_silence + 1) * DAY, active_days)
    assert is_overdue(0, (longest_silence + 2) * DAY, active_days)


@pytest.fixture(scope="module")
def table(finished_run):
    """It ends on April 30."""
    return pd.read_parquet(finished_run.config.data.path)


@pytest.fixture
def monitor(finished_run, tmp_path, capfd):
    def monitor(events, *options):
        events.to_parquet(tmp_path / "events.parquet")
        options = ["--model", finished_run.folder, "--since", "2025-03-25", "-o", tmp_path / "page.html", *options]
        code, report = ask(capfd, "monitor", tmp_path / "events.parquet", *options)
        assert code == (3 if report["findings"] else 0)
        return report

    return monitor


def test_a_feed_that_has_stopped_is_unhealthy_unless_the_period_ends_there(monitor, table):
    [finding] = monitor(table, "--as-of", "2025-05-21")["findings"]
    assert finding.startswith("The events have stopped: the last is of 2025-04-30, 20 days before")
    report = monitor(table, "--as-of", "2025-05-21", "--until", "2025-04-28")
    assert (report["findings"], max(report["days"])) == ([], "2025-04-27")


@pytest.mark.slow
def test_a_wrong_date_does_not_hide_that_a_feed_has_stopped(monitor, table):
    stray = table[-1:].assign(time=pd.Timestamp("2052-01-01"), transaction_id=10**6)
    assert "The events have stopped" in " ".join(
        monitor(pd.concat([table, stray]), "--as-of", "2025-05-21")["findings"]
    )


@pytest.mark.slow
def test_by_default_the_feed_is_expected_to_run_until_now_unless_it_is_an_archive(monitor, table):
    report = monitor(table)
    assert report["healthy"] and "taken for a past period" in " ".join(report["notes"])
    end = datetime.now(UTC).replace(tzinfo=None) - timedelta(days=20)
    shift = timedelta(weeks=(end - table["time"].max()).days // 7)
    recent = table.assign(time=table["time"] + shift)
    report = monitor(recent, "--since", (pd.Timestamp("2025-04-20") + shift).date())
    assert "The events have stopped" in " ".join(report["findings"])


@pytest.mark.parametrize("label", [0, None])
def test_labels_that_have_stopped_are_unhealthy(monitor, table, label):
    stopped = table.assign(is_fraud=table["is_fraud"].astype("Int8").mask(table["time"] > "2025-04-05", label))
    findings = monitor(stopped, "--as-of", "2025-05-01")["findings"]
    assert any("label" in finding and "2025-04-0" in finding for finding in findings), findings


@pytest.mark.slow
@pytest.mark.parametrize("label", [0, None])
def test_labels_that_are_not_yet_due_may_be_missing(monitor, table, label):
    recent = table.assign(is_fraud=table["is_fraud"].astype("Int8").mask(table["time"] > "2025-04-23", label))
    assert monitor(recent, "--as-of", "2025-05-01")["findings"] == []


def days_of(table, first, last):
    return table["time"].dt.floor("D").between(first, last)


def test_odd_days_before_the_period_are_a_note(monitor, table):
    without_labels = table["is_fraud"].astype("Int8").mask(days_of(table, "2025-04-01", "2025-04-08"))
    in_cents = table["amount"].mask(days_of(table, "2025-04-09", "2025-04-11"), 100 * table["amount"])
    events = table.assign(is_fraud=without_labels, amount=in_cents)
    report = monitor(events, "--since", "2025-04-12", "--as-of", "2025-05-01")
    assert report["findings"] == []
    assert [note.startswith("Before the period: ") for note in report["notes"]].count(True) == 2


@pytest.mark.slow
def test_an_error_before_the_period_is_unhealthy_because_its_scores_are_wrong(monitor, table):
    report = monitor(
        table[~days_of(table, "2025-03-20", "2025-04-10")], "--since", "2025-04-12", "--as-of", "2025-05-01"
    )
    assert "no events in the 22 days from 2025-03-20" in report["findings"][0]
