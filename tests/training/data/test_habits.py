import numpy as np
import pytest

from txnflow.training.data import habits
from txnflow.training.data.periods import DAY, HOUR
from txnflow.training.data.prepared import Sequences
from txnflow.training.evaluation.features import gbdt_features

NAN = np.nan


@pytest.mark.parametrize("chunk", [2, 100])
def test_habits_are_those_of_strictly_earlier_events_of_the_same_entity(monkeypatch, chunk):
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
    monkeypatch.setattr(habits, "_CHUNK", chunk)
    context = np.zeros((6, 6), np.float32)
    habits.fill_habits(sequences, context)
    found = gbdt_features(sequences, context, np.array([0, 2, 4, 5]))
    expected = [[0, 7, *[NAN] * 6], [1, 7, *[NAN] * 6], [2, 7, *[0.5] * 6], [NAN, 7, *[0, 0.5, 0.5] * 2]]
    np.testing.assert_array_equal(found, expected)
