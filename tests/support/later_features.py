"""Features as a later release might compute them, patched into this process."""

import numpy as np

from txnflow.features import cutoff_aggregates, event_aggregates
from txnflow.features.periods import DAY
from txnflow.features.spec import FeatureSpec


def change_features(monkeypatch, change):
    """`change` maps a list of (spec, values) to another. It is applied to some features of each anchor."""
    timing = cutoff_aggregates._timing
    activity = event_aggregates.activity
    monkeypatch.setattr(event_aggregates, "activity", lambda history: iter(change(list(activity(history)))))
    monkeypatch.setattr(cutoff_aggregates, "_timing", lambda *arguments: iter(change(list(timing(*arguments)))))


def with_a_new_one(features):
    """It comes first and looks far back, and the others change their order."""
    new = FeatureSpec("phase of the moon", "sky", "the phase of the moon", look_back=400 * DAY)
    return [(new, np.full(len(features[0][1]), 7.0)), *reversed(features)]


def without_the_first(features):
    return features[1:]


def with_other_formulas(features):
    return [(feature._replace(version=2), values) for feature, values in features]
