"""A target's controls: rules on one feature each, which the selected model must beat and the blend may use."""

from collections.abc import Callable, Sequence

import numpy as np
from pydantic import BaseModel

from txnflow.features.cutoff_aggregates import FREQUENCY, RECENCY
from txnflow.features.event_targets import USUAL_LABEL
from txnflow.features.short_list import ShortList
from txnflow.prediction.outputs import OutputType
from txnflow.prediction.rules import Rule

_LAST_PERIOD = "own past: 1 horizons back"
"""The arcsinh of the target's own aggregate over the horizon before the cutoff. A target from a file has none."""
_ENOUGH_MISSING = 10
USUAL = "usual_label"
"""For events: the commonest class or the mean label of the pair, else the counterparty, else the entity."""


class Control(BaseModel):
    column: int
    """Of its feature, among the task's."""
    rule: Rule | ShortList
    """With a short list, the feature is the first candidate's log probability, and the other slots have theirs."""

    def raw_outputs(self, features: np.ndarray) -> np.ndarray:
        if isinstance(self.rule, ShortList):
            return self.rule.spread(features, features[:, self.column :: 1 + self.rule.statistics].astype(np.float64))
        return self.rule.raw_outputs(features[:, self.column])


def fit_controls(
    output: OutputType, names: Sequence[str], read_column: Callable[[int], np.ndarray], label: np.ndarray
) -> dict[str, Control]:
    """`read_column` gives one feature of the training examples, by its place in `names`."""
    # Each one's feature, how it is fitted, and which value of the feature is most like an empty history.
    recipes: dict[str, tuple[str, Callable[[np.ndarray, np.ndarray], Rule], Callable[[np.ndarray], float]]] = {
        "recency": (RECENCY.name, output.rule, np.max),
        "frequency": (FREQUENCY.name, output.rule, np.min),
        "last_period": (_LAST_PERIOD, output.persistence, np.median),
        USUAL: (USUAL_LABEL, output.rule, np.median),
    }
    controls = {}
    for name, (feature_name, fit, nearest_to_missing) in recipes.items():
        if feature_name not in names:
            continue
        column = names.index(feature_name)
        feature = read_column(column).astype(np.float64)
        if np.isnan(feature).all():
            feature[:] = 0
        is_missing = np.isnan(feature)
        rule = fit(feature[~is_missing], label[~is_missing])
        # An entity without events may be new as well as long gone, so its labels decide where there are enough.
        if is_missing.sum() >= _ENOUGH_MISSING:
            if_missing = output.typical_raw(label[is_missing])
        else:
            if_missing = rule.raw_outputs(np.array([nearest_to_missing(feature[~is_missing])]))
        rule.if_missing = np.ravel(if_missing).tolist()
        controls[name] = Control(column=column, rule=rule)
    return controls
