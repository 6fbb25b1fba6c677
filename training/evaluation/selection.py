"""Choosing the arm that ships, and each arm's calibration and threshold. Only validation is seen here."""

import numpy as np

from txnflow.training.evaluation.arms import INPUTS, Choices
from txnflow.training.evaluation.calibration import Blend, fit_blend
from txnflow.training.evaluation.metrics import Figures, headline

_FOLDS = 5


def choose(
    logits: dict[str, np.ndarray], label: np.ndarray, entity_hash: np.ndarray, alert_rate: float | None
) -> tuple[Choices, dict[str, Figures]]:
    """The choices, and the out-of-fold figures that the arms were compared by."""
    fold = entity_hash % _FOLDS
    figures = {arm: headline(label, out_of_fold(logits, label, fold, INPUTS[arm])) for arm in INPUTS}
    # With few frauds several arms can rank them all first; the likelihood still tells those apart.
    shipped = max(figures, key=lambda arm: (figures[arm]["average_precision"] or 0, -(figures[arm]["log_loss"] or 0)))
    blends = {arm: fit_blend(logits, label, inputs) for arm, inputs in INPUTS.items()}
    thresholds = {
        arm: choose_threshold(label, blend.probabilities(logits), alert_rate) for arm, blend in blends.items()
    }
    return Choices(shipped=shipped, blends=blends, thresholds=thresholds), figures


def out_of_fold(
    logits: dict[str, np.ndarray], label: np.ndarray, fold: np.ndarray, inputs: tuple[str, ...]
) -> np.ndarray:
    """Each event's probability under a blend fitted on the other folds."""
    if min(len(np.unique(fold[label == value])) for value in (0, 1)) < 2:
        # Some fold would be fitted without frauds, and could not be ranked against the others.
        return Blend.unfitted(inputs).probabilities(logits)
    scores = np.empty(len(label))
    for number in np.unique(fold):
        held = fold == number
        blend = fit_blend({name: logits[name][~held] for name in inputs}, label[~held], inputs)
        scores[held] = blend.probabilities({name: logits[name][held] for name in inputs})
    return scores


def choose_threshold(label: np.ndarray, score: np.ndarray, alert_rate: float | None) -> float:
    """The threshold with the best F1, or the lowest that flags no more than `alert_rate` of the events."""
    values, level = np.unique(-score, return_inverse=True)
    alerts = np.cumsum(np.bincount(level))
    if alert_rate is not None:
        levels = int(np.searchsorted(alerts, alert_rate * len(score), side="right"))
    elif label.any():
        levels = 1 + int(np.argmax(np.cumsum(np.bincount(level, label)) / (alerts + label.sum())))
    else:
        levels = 0
    # Halfway to the next score, so that rounding on another machine flips no alert.
    edges = np.concatenate([[1.0], -values, [0.0]])
    return float(edges[levels] + edges[levels + 1]) / 2
