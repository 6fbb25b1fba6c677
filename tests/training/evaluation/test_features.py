import numpy as np

from txnflow.training.data.periods import DAY, HOUR
from txnflow.training.data.prepared import Sequences
from txnflow.training.evaluation.features import gbdt_features

NAN = np.nan


def test_features_are_the_fields_the_context_and_strictly_earlier_habits_of_the_same_entity():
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
    found = gbdt_features(sequences, np.arange(6.0)[:, None], np.array([0, 2, 4, 5]))
    np.testing.assert_array_equal(
        found,
        [
            [0, 7, 0, *[NAN] * 6],
            [1, 7, 2, *[NAN] * 6],
            [2, 7, 4, *[0.5] * 6],
            [NAN, 7, 5, *[0, 0.5, 0.5] * 2],
        ],
    )
