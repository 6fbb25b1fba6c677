"""A target's features: they read the whole history, hold still as the calendar grows, and see rare items."""

import numpy as np
import pytest

from txnflow.features import cutoff_aggregates
from txnflow.features.cutoff_aggregates import FREQUENCY, LONGEST_HISTORY, CutoffFeaturePlan
from txnflow.features.cutoff_histories import Histories
from txnflow.features.item_factors import fit_item_factors, read_item_factors, write_item_factors
from txnflow.features.lifetime import Activity, LifetimeModel
from txnflow.features.periods import DAY
from txnflow.features.prepared import Sequences
from txnflow.features.tokenizer import CategoryField, NumberField, Tokenizer
from txnflow.features.windows import first_row_from

ITEMS = 30_000
TOKENIZER = Tokenizer.of(
    [NumberField(name="amount", edges=[1.0])],
    [CategoryField(name="item", values=list(map(str, range(ITEMS))), buckets=4)],
    amount_unit=1.0,
)
LIFETIME = LifetimeModel(rate_shape=2, rate_days=20, leaving=1, staying=9, horizon_days=30)
PLAN = CutoffFeaturePlan(reach=LONGEST_HISTORY, fitted_history=100 * DAY, typical_history=40 * DAY, lifetime=LIFETIME)


def histories(entity, day, cutoff_days, item=0, amount=1.0):
    """Of each entity at each cutoff. The events are sorted by entity and day."""
    entity, time, item, amount = np.broadcast_arrays(entity, (np.asarray(day) * DAY).astype(np.int64), item, amount)
    encoded = TOKENIZER.encode({"time": time, "n0": amount, "c0": list(map(str, item))})
    sequences = Sequences(entity=entity.astype(np.int32), time=time, **encoded)
    who = np.repeat(np.arange(entity.max() + 1), len(cutoff_days))
    cutoff = (np.resize(cutoff_days, len(who)) * DAY).astype(np.int64)
    return Histories(sequences, first_row_from(sequences, who, 0), first_row_from(sequences, who, cutoff), cutoff)


def features(history, factors=None):
    names = [feature.name for feature in cutoff_aggregates.declared(PLAN, TOKENIZER, factors or {})]
    return dict(zip(names, cutoff_aggregates.compute(PLAN, TOKENIZER, factors or {}, history).T, strict=True))


def test_an_example_has_the_same_features_alone_as_among_others():
    rng = np.random.default_rng(0)
    days = np.sort(rng.integers(4, 400, (4, 150)) / 4).ravel()
    history = histories(np.arange(600) // 150, days, [0.5, 30.4, 30.6, 95], rng.integers(60, size=600), rng.random(600))
    factors = fit_item_factors(TOKENIZER, history[3::4])
    together = cutoff_aggregates.compute(PLAN, TOKENIZER, factors, history)
    alone = [cutoff_aggregates.compute(PLAN, TOKENIZER, factors, history[[place]]) for place in range(len(history))]
    np.testing.assert_array_equal(together, np.concatenate(alone))


def test_a_steady_customers_volume_holds_still_as_the_table_ages():
    by_name = features(histories(0, np.arange(0.5, 1000), [61, 1000]))
    assert np.sinh(by_name.pop(FREQUENCY.name)) == pytest.approx([61, 1000])
    volumes = {name: values for name, values in by_name.items() if name.startswith(("volume", "trend"))}
    assert len(volumes) > 30
    for name, (young, old) in volumes.items():
        assert old == pytest.approx(young, abs=0.15), name


def test_the_chance_of_silence_rises_for_as_long_as_a_customer_stays_away():
    by_name = features(histories(0, np.arange(0.5, 20), [21, 100, 1000, 3000]))
    assert (np.diff(by_name["lifetime: estimated chance of no event in the next 30 days"]) > 0).all()


def test_the_lifetime_model_predicts_who_falls_silent_without_labels():
    rng = np.random.default_rng(0)
    rates = rng.gamma(2, 1 / 40, 3000)
    visits = rng.geometric(rng.beta(1, 6, len(rates))).clip(max=100)
    days = [
        np.append(0, rng.exponential(1 / rate, count - 1).cumsum()) for rate, count in zip(rates, visits, strict=True)
    ]
    history = histories(np.repeat(np.arange(len(rates)), visits), np.concatenate(days), [200, 230])
    before = history[::2]
    is_silent = history.end[1::2] == before.end
    chance = 1 / (1 + np.exp(-LifetimeModel.fit(before, 30).log_odds_of_silence(Activity.of(before))))
    for group in (chance < 0.5, (chance >= 0.5) & (chance < 0.9), chance >= 0.9):
        assert is_silent[group].mean() == pytest.approx(chance[group].mean(), abs=0.06)


def test_item_factors_tell_tastes_apart_by_rare_items_alone(tmp_path):
    rng = np.random.default_rng(0)
    entity = np.arange(400 * 40) // 40
    items = ITEMS - 1 - 2 * rng.integers(300, size=len(entity)) - entity % 2
    history = histories(entity, 1, [2], items)
    write_item_factors(fit_item_factors(TOKENIZER, history[:200]), tmp_path)
    by_name = features(history, read_item_factors(tmp_path))
    factors = np.column_stack([values for name, values in by_name.items() if name.startswith("item: factor")])
    direction = factors[1:200:2].mean(axis=0) - factors[:200:2].mean(axis=0)
    unseen = factors[200:] @ direction
    assert unseen[1::2].min() > unseen[::2].max()
