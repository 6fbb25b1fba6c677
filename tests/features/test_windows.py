import numpy as np
import pytest

from txnflow.features.periods import DAY
from txnflow.features.prepared import Sequences
from txnflow.features.windows import FORTNIGHT, Sampler, ScoringWindows, Stream, positions


def sequences(entity, time):
    return Sequences(np.array(entity), np.array(time), np.zeros((len(time), 1)), np.zeros((len(time), 1)))


def random_histories(seed):
    random = np.random.default_rng(seed)
    entity = np.sort(random.choice(8, 900, p=[0.6, 0.2, 0.1, 0.05, 0.02, 0.01, 0.01, 0.01]))
    time = random.integers(0, 200, 900) * DAY
    return sequences(entity, time[np.lexsort((time, entity))])


def starts_by_row(histories, rows):
    windows = ScoringWindows.of(histories, rows, 16, 30 * DAY)
    assert (windows.end - windows.start <= 16).all()
    return windows.start[np.searchsorted(windows.end, rows, side="right")]


@pytest.mark.parametrize("seed", range(3))
def test_a_scoring_window_depends_on_a_bounded_past_and_not_on_what_else_is_scored(seed):
    histories = random_histories(seed)
    everything = np.arange(len(histories))
    starts = starts_by_row(histories, everything)
    assert (histories.entity[starts] == histories.entity).all()
    assert (starts_by_row(histories, everything[::7]) == starts[::7]).all()

    recent = np.flatnonzero(histories.time >= 150 * DAY - FORTNIGHT - 30 * DAY)
    shorter = sequences(histories.entity[recent], histories.time[recent])
    late = np.flatnonzero(shorter.time >= 150 * DAY)
    assert (recent[starts_by_row(shorter, late)] == starts[recent[late]]).all()


def test_positions_start_again_at_each_entity_gap_and_padding():
    histories = sequences([0, 0, 0, 1, 1, 1, 1], range(7))
    assert positions(histories, np.array([[1, 2, 3, 4, 6, -1, -1, 0]])).tolist() == [[0, 1, 0, 1, 0, 0, 0, 0]]


STREAM = Stream.of(np.array([0, 50, 70, 200]), np.array([30, 50, 120, 280]))


def test_an_epoch_covers_each_event_once_without_padding_in_an_order_of_its_own():
    sampler = Sampler(STREAM, 8, seed=0)
    first, second = sampler.rows(0, 20), sampler.rows(20, 20)
    assert sorted(first.ravel()) == sorted(second.ravel()) == [*range(30), *range(70, 120), *range(200, 280)]
    assert (first != second).any()
    assert (Sampler(STREAM, 8, seed=1).rows(0, 20) != second).any()
    assert (Sampler(STREAM, 8, seed=0).rows(15, 10) == np.concatenate([first[15:], second[:5]])).all()


def test_a_share_of_the_windows_is_drawn_around_a_fraud():
    stream = Stream.of(np.array([0]), np.array([100_000]))
    rows = Sampler(stream, 8, 0, stream.places_of(np.array([777])), fraud_share=0.25).rows(64, 32)
    assert (rows[:, 4:] == 777).any(axis=1).sum() == 8
