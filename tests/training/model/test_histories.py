"""Whole histories: visits, windows, and pooling by age."""

import numpy as np
import pytest
import torch

from txnflow.config.stages import ModelConfig
from txnflow.features.periods import DAY, SECOND, Periods
from txnflow.features.prepared import Sequences, WithheldEvents
from txnflow.features.tokenizer import CategoryField, NumberField, Tokenizer
from txnflow.features.visits import VisitEncoder
from txnflow.training.engine.architecture import fit_architecture
from txnflow.training.engine.inference import pooled_histories
from txnflow.training.model.networks import PretrainedModel
from txnflow.training.model.spec import NetworkSpec

MINUTE = 60 * SECOND
WIDTH = 16
TOKENIZER = Tokenizer.of(
    [NumberField(name="amount", edges=[5, 20], centre=10, spread=5)],
    [CategoryField(name="product", values=list("abcdef"), buckets=1)],
    amount_unit=10,
)


def events_at(entity, time, seed=0):
    random = np.random.default_rng(seed)
    columns = {
        "time": time,
        "n0": random.uniform(1, 30, len(time)),
        "c0": list(random.choice(list("abcdef"), len(time))),
    }
    encoded = TOKENIZER.encode(columns)
    TOKENIZER.encode_gaps(*encoded.values(), np.diff(time, prepend=0), np.diff(entity, prepend=-1) != 0)
    return Sequences(np.asarray(entity, np.int32), np.asarray(time), **encoded)


def baskets(entities, visits, lines):
    """Each entity shops every other day at noon, and the lines of a basket are scanned ten seconds apart."""
    entity, visit, line = np.indices((entities, visits, lines)).reshape(3, -1)
    return events_at(entity, visit * 2 * DAY + DAY // 2 + line * 10 * SECOND)


def backbone(position, window=8):
    torch.manual_seed(0)
    model = {"width": WIDTH, "heads": 2, "kv_heads": 1, "mlp_width": 16, "position": position, "window": window}
    spec = NetworkSpec(
        task="next_event",
        model=model,
        field_sizes=[field.size for field in TOKENIZER.fields],
        numbers=len(TOKENIZER.numbers),
        seen_until=0,
        max_classes=8,
        visits=VisitEncoder.of(TOKENIZER) if position == "visit" else None,
    )
    return PretrainedModel(spec).eval()


def pooled(network, events, first, end, cutoff):
    return pooled_histories(network, events, *map(np.atleast_1d, (first, end, cutoff)))


def test_a_pause_midnight_or_another_entity_ends_a_visit():
    minutes = np.array([600, 600, 630, 661, 1430, 1441, 1441])
    events = events_at([0, 0, 0, 0, 0, 0, 1], minutes * MINUTE)
    visits = VisitEncoder.of(TOKENIZER).group(events)
    assert visits.starts.tolist() == [0, 3, 4, 5, 6, 7]
    assert visits.time[0] == 630 * MINUTE
    amount = TOKENIZER.number_columns[0]
    assert amount.unscaled(visits.values[0, 0]) == pytest.approx(amount.unscaled(events.values[:3, 0]).sum(), rel=1e-5)


@pytest.mark.parametrize("position", ["event", "visit"])
def test_an_example_is_the_same_alone_as_among_others_and_sees_nothing_later(position):
    """The cutoffs fall before, within and between visits, in histories of several windows."""
    network = backbone(position)
    events = baskets(entities=2, visits=21, lines=3)
    first = np.repeat([0, 63], 6)
    end = first + np.tile([0, 1, 3, 29, 30, 63], 2)
    cutoff = events.time[(end - 1).clip(0)] + SECOND
    together = pooled(network, events, first, end, cutoff)
    for index in range(1, 6):
        known = events.take(np.arange(end[index]), events.entity[: end[index]])
        alone = pooled(network, known, 0, end[index], cutoff[index])
        np.testing.assert_allclose(together[index], alone[0], atol=1e-5)
    assert np.isfinite(together).all()
    assert not together[[0, 6], : 6 * WIDTH].any()


@pytest.mark.parametrize("position", ["event", "visit"])
def test_a_history_of_several_windows_is_pooled_alike_if_they_share_their_work(position):
    network = backbone(position)
    events = baskets(entities=2, visits=21, lines=3)
    bounds = np.array([0, 0, 0, 63]), np.array([0, 4, 63, 100]), np.full(4, events.time[-1])
    shared = pooled_histories(network, events, *bounds, share_windows=True)
    np.testing.assert_allclose(shared, pooled(network, events, *bounds), atol=1e-5)


@pytest.mark.parametrize("position", ["event", "visit"])
def test_the_oldest_event_counts_however_many_windows_ago_it_was(position):
    network = backbone(position)
    events = baskets(entities=1, visits=40, lines=2)
    cutoff = events.time[-1] + DAY
    before = pooled(network, events, 0, 80, cutoff)
    events.tokens[1, 2] = events.tokens[1, 2] % 6 + 1
    recent, _, whole, _, last, _ = np.abs(pooled(network, events, 0, 80, cutoff) - before)[0, : 6 * WIDTH].reshape(
        6, -1
    )
    assert last.max() < 1e-6
    assert recent.max() < whole.max() / 10
    assert whole.max() > 1e-3


@pytest.mark.parametrize(
    ("visits", "lines", "settings", "expected"),
    [
        (100, 3, {}, ("visit", 128)),
        (100, 1, {}, ("event", 128)),
        (5, 3, {}, ("visit", 64)),
        (1, 9, {}, ("event", 64)),
        (100, 3, {"position": "event"}, ("event", 256)),
        (100, 3, {"window": 16}, ("visit", 16)),
    ],
)
def test_auto_follows_the_histories(visits, lines, settings, expected):
    assert settled(visits, lines, **settings) == expected


def test_auto_reads_events_where_visits_are_too_far_apart_to_validate_pretraining():
    assert settled(5, 3, lookback="1d") == ("event", 64)


def settled(visits, lines, **settings):
    """The position and the window for so many visits in training, and one more in validation."""
    start = 2 * visits * DAY
    periods = Periods(
        start=0, validation_start=start, validation_end=start + DAY, test_start=start + DAY, test_end=start + 2 * DAY
    )
    model = fit_architecture(ModelConfig(**settings), baskets(3, visits + 1, lines), periods, WithheldEvents())
    return model.position, model.window
