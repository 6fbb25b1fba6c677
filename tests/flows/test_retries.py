import time

import pytest
from prefect import flow

from txnflow.errors import DivergedError, LocalFaultError, Stopped, TransientError
from txnflow.tasks import attempts
from txnflow.tasks.observer import also_stopping_on

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_server")]


def attempt_times(error, times, stop_signal=lambda: None):
    def work():
        times.append(time.monotonic())
        raise error

    @flow
    def failing():
        with also_stopping_on(stop_signal):
            attempts.run_task("work", "", work, retries=2)

    failing()


def test_retries_wait_longer_each_time_for_a_server(monkeypatch):
    assert sum(attempts._BACK_OFF_SECONDS[:2]) >= 60
    monkeypatch.setattr(attempts, "_BACK_OFF_SECONDS", (2, 4))
    with pytest.raises(TransientError):
        attempt_times(TransientError("The database is starting up."), times := [])
    assert len(times) == 3 and times[1] - times[0] >= 2 and times[2] - times[1] >= 4


@pytest.mark.parametrize(("error", "count"), [(LocalFaultError("Killed."), 3), (DivergedError("NaN."), 1)])
def test_a_kill_is_retried_without_backing_off_and_a_nan_not_at_all(monkeypatch, error, count):
    monkeypatch.setattr(attempts, "_BACK_OFF_SECONDS", (3600,))
    with pytest.raises(type(error)):
        attempt_times(error, times := [])
    assert len(times) == count


def test_a_signal_ends_the_wait():
    times = []
    with pytest.raises(Stopped):
        attempt_times(TransientError("Away."), times, lambda: 15 if times and time.monotonic() > times[0] + 3 else None)
    assert len(times) == 1
