"""Wrong dates do not move the server's clock, and real pauses do not stop it."""

import time

import numpy as np
import pytest

from txnflow.config.data import DataConfig
from txnflow.features.periods import DAY, HOUR, NEVER, SECOND
from txnflow.inference.server.clock import Clock

DATA = DataConfig(path="events.csv", entity=["card"], time=["time"])
START = 19_000 * DAY


def stream(start, count, mean_gap):
    return (start + np.cumsum(np.random.default_rng(0).exponential(mean_gap, count))).astype(np.int64).tolist()


@pytest.mark.parametrize("mean_gap", [SECOND // 10, HOUR // 4])
@pytest.mark.parametrize(("count", "days"), [(1, 2), (3, 29), (40, 10), (3, 400)])
def test_events_dated_ahead_move_no_cutoff_and_make_nothing_late(mean_gap, count, days):
    *earlier, following = stream(START, 1200, mean_gap)
    clock = Clock(earlier, DATA)
    clock.observe([following + days * DAY] * count)
    assert (clock.now, clock.resumed_at) == (earlier[-1], -NEVER)
    assert earlier[-10] - HOUR < clock.late_before < following


def test_a_large_batch_dated_ahead_makes_nothing_late_and_is_forgotten_at_the_next_event():
    *earlier, following = stream(START, 1200, SECOND)
    clock = Clock(earlier, DATA)
    clock.observe([following + 20 * DAY] * 300)
    assert clock.late_before < following
    clock.observe([following])
    assert clock.now == following


def test_a_busy_stream_is_not_made_late_by_events_in_the_wrong_time_zone():
    *earlier, following = stream(START, 1200, SECOND)
    clock = Clock(earlier, DATA)
    clock.observe([following + 2 * HOUR] * 5)
    assert clock.late_before < following


def test_the_clock_follows_events_that_resume_after_an_outage():
    clock = Clock(stream(START, 1200, HOUR // 4), DATA)
    resumed = stream(clock.now + 20 * DAY, 50, HOUR // 4)
    clock.observe(resumed)
    assert (clock.now, clock.resumed_at) == (resumed[-1], resumed[0])


def test_an_event_of_this_very_minute_is_believed_at_once():
    present = round(time.time() * SECOND)
    clock = Clock(stream(present - 20 * DAY, 1200, SECOND), DATA)
    clock.observe([present])
    assert clock.now == present
