import numpy as np
import pytest

from txnflow.features import event_aggregates
from txnflow.features.periods import DAY, HOUR
from txnflow.features.prepared import Examples, Sequences
from txnflow.features.tokenizer import CalendarField, NumberField, Tokenizer
from txnflow.prediction.anchors import EventInputs

NAN = np.nan


@pytest.mark.parametrize("chunk", [2, 100])
def test_an_event_is_compared_with_strictly_earlier_events_of_the_same_entity(monkeypatch, chunk):
    #         entity, time, amount's token, country's token, amount
    events = [
        (0, 40 * DAY, 1, 7, 0.0),
        (1, 0, 1, 7, 0.0),  # more than 30 days before the rest
        (1, 40 * DAY, 1, 7, 1.0),
        (1, 41 * DAY + 12 * HOUR, 1, 2, 5.0),
        (1, 42 * DAY + HOUR, 1, 7, 2.0),
        (1, 42 * DAY + HOUR, 0, 7, 0.0),  # at the same time as the one before
    ]
    entity, time, *tokens, amount = map(np.array, zip(*events, strict=True))
    sequences = Sequences(entity, time, np.stack(tokens, axis=1), amount[:, None].astype(np.float32))
    monkeypatch.setattr(event_aggregates, "_ROWS_AT_ONCE", chunk)
    rows = np.array([0, 1, 2, 4, 5])
    context = np.concatenate(list(event_aggregates.compare_with_recent_events(sequences, rows)))
    tokenizer = Tokenizer(
        numbers=[NumberField(name="amount", edges=[])],
        categories=[],
        calendar=[CalendarField(kind="hour", name="hour")],
        amount_unit=1,
    )
    assert context.shape == (5, len(event_aggregates.recent_event_features(tokenizer)))
    found = EventInputs(sequences, Examples(time[rows], *[np.zeros(5)] * 4, context, row=rows)).features(np.arange(5))
    np.testing.assert_array_equal(found[:, :2], [[0, 7], [0, 7], [1, 7], [2, 7], [NAN, 7]])
    np.testing.assert_array_equal(found[:, 2:4], [*[[NAN, NAN]] * 3, [5, 2], [2, 7]])  # the event before
    np.testing.assert_array_equal(found[:, 4:10], [*[[NAN] * 6] * 3, [0.5] * 6, [0, 0.5, 0.5] * 2])


@pytest.mark.parametrize("chunk", [7, 1000])
def test_an_amount_is_set_beside_the_quantiles_of_the_last_events(monkeypatch, chunk):
    random, count = np.random.default_rng(0), 300
    entity = np.sort(random.integers(3, size=count))
    time = np.cumsum(random.choice([0, HOUR, DAY, 40 * DAY], count, p=[0.1, 0.5, 0.38, 0.02]))
    amount = np.where(random.random(count) < 0.1, NAN, random.normal(size=count)).astype(np.float32)
    sequences = Sequences(entity, time, np.isfinite(amount)[:, None].astype(int), np.nan_to_num(amount)[:, None])
    monkeypatch.setattr(event_aggregates, "_ROWS_AT_ONCE", chunk)
    context = np.concatenate(list(event_aggregates.compare_with_recent_events(sequences, np.arange(count))))
    for row, own in enumerate(amount):
        earlier = {
            other: amount[other]
            for other in range(max(row - 32, 0), row)
            if entity[other] == entity[row] and 0 < time[row] - time[other] <= 30 * DAY and np.isfinite(amount[other])
        }
        low, median, high, top = np.quantile([*earlier.values()] or [NAN], [0.25, 0.5, 0.75, 1], method="lower")
        latest = max((value for other, value in earlier.items() if other >= row - 8), default=NAN)
        expected = [own - median, own - high, own - top, median, high - low, top - median, latest - median]
        np.testing.assert_allclose(context[row, -7:], expected, atol=1e-6)
