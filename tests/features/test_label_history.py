"""What earlier labels say of an event, against counting them one by one; and the short lists that hold it."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.special import softmax

from txnflow.features.label_history import LABEL_REACH, MOST_LABELS, KeyedEvents, KnownLabels, LabelHistory, subjects
from txnflow.features.linear_model import cross_fit, fit_over_time
from txnflow.features.periods import DAY
from txnflow.features.short_list import ShortList, Statistic, log_probability
from txnflow.features.spec import FeatureSpec

DELAY = 3 * DAY


def random_labels(count, days):
    rng = np.random.default_rng(0)
    keys = np.column_stack([rng.integers(1, 4, count), rng.integers(3, size=count)]).astype(np.uint64)
    events = KeyedEvents(keys, rng.integers(days, size=count) * DAY, rng.integers(1, 4, count) / 2)
    return KnownLabels(events, rng.integers(5, size=count) * 1.0, keys[:, 0])


@pytest.mark.parametrize("subject", subjects(["shop"]), ids=lambda subject: subject.name)
def test_an_event_sees_its_subjects_labels_from_after_the_delay_until_the_reach(subject):
    labels = random_labels(400, 1000)
    events = labels.events
    earlier = LabelHistory(subject, labels, DELAY).before(events)
    keys = events.keys[:, subject.columns]
    for number, time in enumerate(events.time):
        age = time - events.time
        is_seen = (keys == keys[number]).all(axis=1) & keys[number].all() & (age > DELAY) & (age <= DELAY + LABEL_REACH)
        assert sorted(earlier.label[earlier.event == number]) == sorted(labels.label[is_seen])


def test_of_many_simultaneous_labels_the_same_ones_count_in_any_order():
    labels = random_labels(4000, 8)
    order = np.random.default_rng(1).permutation(4000)
    shuffled = KnownLabels(labels.events[order], labels.label[order], labels.entity_hash[order])
    shop = subjects(["shop"])[1]
    ours, theirs = (LabelHistory(shop, each, DELAY).before(labels.events[:50]) for each in (labels, shuffled))
    assert np.bincount(ours.event).max() == MOST_LABELS
    np.testing.assert_array_equal([ours.label, ours.amount_distance], [theirs.label, theirs.amount_distance])


def test_a_short_list_keeps_the_likeliest_classes_and_the_sum_of_the_others():
    probabilities = np.random.default_rng(0).dirichlet(np.ones(30), 20)
    short_list = ShortList.of(np.full(30, 1 / 30), 1)
    table = short_list.encode([Statistic(FeatureSpec("p", "p", "p"), probabilities, log_probability)])
    spread = softmax(short_list.spread(table, short_list.split(table)[1][..., 1]), axis=1)
    is_candidate = probabilities >= np.sort(probabilities)[:, [-short_list.candidates]]
    np.testing.assert_allclose(spread[is_candidate], probabilities[is_candidate], rtol=1e-5)
    assert short_list.is_true(table, probabilities.argmax(axis=1)).nonzero()[1].tolist() == [0] * 20
    assert short_list.is_true(table, probabilities.argmin(axis=1)).nonzero()[1].tolist() == [short_list.candidates] * 20


@pytest.mark.parametrize("over_time", [True, False])
def test_the_linear_model_never_predicts_an_example_that_it_has_learnt(over_time):
    count = 1200
    label = np.random.default_rng(0).integers(3, size=count) * 1.0
    part = np.repeat([0, 1, 2], [800, 200, 200])
    own_input = csr_array(np.eye(count, dtype=np.float32))
    arguments = own_input.__getitem__, label, np.full(3, 1 / 3)
    blocks = (
        fit_over_time(*arguments, np.arange(count), part, 0, np.arange(count))
        if over_time
        else cross_fit(*arguments, np.arange(count), part)
    )
    predicted = []
    for block, model in blocks:
        np.testing.assert_allclose(model.predict(own_input[block]), 1 / 3, rtol=1e-6)
        predicted += block.tolist()
    assert sorted(predicted) == list(range(count))
    assert (model.predict(own_input[:1000]).argmax(axis=1) == label[:1000]).all()
