from zlib import crc32

import numpy as np
import pytest

from txnflow.features.periods import DAY
from txnflow.features.prepared import Sequences
from txnflow.features.windows import (
    FORTNIGHT,
    Sampler,
    ScoringWindows,
    Stream,
    first_row_from,
    positions,
    window_uniforms,
)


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


def test_a_search_finds_each_entitys_first_row_from_a_time_among_ties():
    histories = random_histories(0)
    entities, times = np.arange(9), np.arange(-1, 202)[:, None] * DAY
    is_before = (histories.entity < entities[:, None]) | (
        (histories.entity == entities[:, None]) & (histories.time < times[..., None])
    )
    assert (first_row_from(histories, entities, times) == is_before.sum(axis=-1)).all()


@pytest.mark.parametrize("seed", [(0, 5), (7, 6, 4), (2**31 - 1, 6, 0)])
def test_a_windows_random_numbers_are_numpys_for_a_seed_of_its_first_and_last_event(seed):
    histories = random_histories(1)
    tokens = np.arange(1800, dtype=np.int32).reshape(-1, 2)
    histories = Sequences(histories.entity, histories.time, tokens, histories.values)
    rows = np.arange(900).reshape(-1, 9)
    for ends, uniforms in zip(rows[:, [0, -1]], window_uniforms(histories, rows, 5, *seed), strict=True):
        signature = crc32(np.append(histories.time[ends], tokens[ends]).tobytes())
        assert (uniforms == np.random.default_rng([*seed, signature]).random(5)).all()


STREAM = Stream.of(np.array([0, 50, 70, 200]), np.array([30, 50, 120, 280]))


@pytest.mark.parametrize("length", [1, 8, 160, 400])
def test_a_window_is_a_slice_of_the_stream_that_wraps_around_either_end(length):
    stream_rows = np.r_[0:30, 70:120, 200:280]
    places = np.arange(-170, 330)
    assert (STREAM.windows(places, length) == stream_rows[(places[:, None] + np.arange(length)) % 160]).all()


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
