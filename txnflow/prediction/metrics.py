"""Metrics of one model's scores, under any weighting of the entities.

A meter sorts the examples once. Called with weights of shape [entities, resamples], it gives every metric for
every resample through sparse products, which is what makes the bootstrap cheap. Undefined values are NaN.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.sparse import csr_array

Figures = dict[str, float | None]
MetricDraws = dict[str, np.ndarray]
Meter = Callable[[np.ndarray], MetricDraws]
"""From weights [entities, resamples] to each metric [resamples]."""

NEED_PROBABILITIES = {"log_loss", "brier", "expected_per_fraud", "top_3_accuracy"}
NEED_PROBABILITIES |= {"automatic_share", "automatic_precision"}
_TINY = 1e-15


def ranking_meter(
    label: np.ndarray,
    score: np.ndarray,
    entity: np.ndarray,
    amount: np.ndarray | None = None,
    false_positive_rates: Sequence[float] = (),
) -> Meter:
    """Average precision, ROC AUC, and the frauds and money caught at each false-positive rate."""
    positive = label == 1
    # The metrics change only at the positives' scores. These are the levels, highest first.
    levels = np.unique(-score[positive])
    first = np.searchsorted(levels, -score, side="left")
    tied = ~positive & (np.append(levels, np.nan)[first] == -score)

    def table(which: np.ndarray, values: np.ndarray | None = None) -> csr_array:
        return _by_entity(first, len(levels) + 1, entity, which, values)

    positives_by_level = table(positive)
    negatives_by_level = table(~positive)
    ties = table(tied)
    money = None if amount is None else table(positive, amount)

    def measure(weights: np.ndarray) -> MetricDraws:
        hits = positives_by_level @ weights
        false_positives = (negatives_by_level @ weights).cumsum(0)
        caught = hits.cumsum(0)
        positives = caught[-1]
        negatives = false_positives[-1]
        precision = caught / np.maximum(caught + false_positives, _TINY)
        beaten = negatives - false_positives + (ties @ weights) / 2
        result = {
            "average_precision": ratio((hits * precision).sum(0), positives),
            "roc_auc": ratio((hits * beaten).sum(0), positives * negatives),
        }
        money_by_level = None if money is None else money @ weights
        for rate in false_positive_rates:
            affordable = false_positives <= rate * negatives * (1 + 1e-12)
            for name, gains in ("recall", hits), ("money", money_by_level):
                if gains is not None:
                    total = gains.sum(0) * (negatives > 0)
                    result[at_rate(name, rate)] = ratio((gains * affordable).sum(0), total)
        return result

    return measure


def at_rate(name: str, rate: float) -> str:
    return f"{name}_at_fpr_{np.format_float_positional(rate)}"


def alert_meter(label: np.ndarray, alerts: np.ndarray, entity: np.ndarray) -> Meter:
    """Precision, recall and the share of examples that are alerts."""
    cells = _by_entity(2 * (label == 1) + alerts, 4, entity)

    def measure(weights: np.ndarray) -> MetricDraws:
        passed, false_alerts, missed, caught = cells @ weights
        return {
            "precision": ratio(caught, caught + false_alerts),
            "recall": ratio(caught, caught + missed),
            "alert_rate": ratio(caught + false_alerts, passed + false_alerts + missed + caught),
        }

    return measure


def cost_meter(spent: np.ndarray, entity: np.ndarray) -> Meter:
    total = _by_entity(np.zeros(len(spent), np.int8), 1, entity, None, spent)
    return lambda weights: {"cost": (total @ weights)[0]}


def calibration_meter(label: np.ndarray, score: np.ndarray, entity: np.ndarray) -> Meter:
    """The Brier score, and the frauds that the scores promise per fraud that happened."""
    mean_of_terms = mean_meter({"label": label, "score": score, "squared": (score - label) ** 2}, entity)

    def measure(weights: np.ndarray) -> MetricDraws:
        means = mean_of_terms(weights)
        return {"brier": means["squared"], "expected_per_fraud": ratio(means["score"], means["label"])}

    return measure


def review_meter(label: np.ndarray, score: np.ndarray, entity: np.ndarray, day: np.ndarray, k: int) -> Meter:
    """Entity precision at k: each day the k entities with the highest scores are reviewed.

    It is the share of the reviews that find a fraud on that day. An entity so caught is blocked, and takes no
    place on later days.
    """
    entities = int(entity.max(initial=0)) + 1
    visits, visit = np.unique(day.astype(np.int64) * entities + entity, return_inverse=True)
    highest = np.full(len(visits), -np.inf)
    np.maximum.at(highest, visit, score)
    has_fraud = np.bincount(visit, label == 1, len(visits)) > 0
    days, visitor = np.divmod(visits, entities)
    # Below this depth a queue cannot be reached, even with every fraudulent entity blocked and unlucky weights.
    depth = len(np.unique(visitor[has_fraud])) + 3 * k + 50
    order = np.lexsort((-highest, days))
    queues = [queue[:depth] for queue in np.split(order, np.flatnonzero(np.diff(days[order])) + 1)]

    def measure(weights: np.ndarray) -> MetricDraws:
        free = weights.copy()
        reviews, finds = np.zeros((2, weights.shape[1]))
        for full_queue in queues:
            queue = full_queue[:k]
            while (
                len(queue) < len(full_queue) and free[visitor[queue]].sum(0).min() < k
            ):  # as far as any resample reviews
                queue = full_queue[: 2 * len(queue)]
            waiting = free[visitor[queue]]
            reviewed = (k - waiting.cumsum(0) + waiting).clip(0, waiting)
            blocked = reviewed * has_fraud[queue, None]
            free[visitor[queue]] -= blocked
            reviews += reviewed.sum(0)
            finds += blocked.sum(0)
        return {f"entity_precision_at_{k}": ratio(finds, reviews * has_fraud.any())}

    return measure


def macro_f1_meter(label: np.ndarray, prediction: np.ndarray, is_right: np.ndarray, entity: np.ndarray) -> Meter:
    """The mean F1 of the classes that occur or are predicted. A place below 0 counts as one more class."""
    classes = int(max(label.max(initial=0), prediction.max(initial=0))) + 2
    hits = _by_entity(label + 1, classes, entity, is_right)
    mentions = _by_entity(label + 1, classes, entity) + _by_entity(prediction + 1, classes, entity)

    def measure(weights: np.ndarray) -> MetricDraws:
        f1 = ratio(2 * (hits @ weights), mentions @ weights)
        return {"macro_f1": ratio(np.nansum(f1, axis=0), np.isfinite(f1).sum(axis=0))}

    return measure


def automation_meter(is_automatic: np.ndarray, is_right: np.ndarray, entity: np.ndarray) -> Meter:
    """The share of the examples that are labelled without a person, and the share of those that are right."""
    mean_of_terms = mean_meter({"automatic": is_automatic, "right": is_automatic & is_right}, entity)

    def measure(weights: np.ndarray) -> MetricDraws:
        means = mean_of_terms(weights)
        return {"automatic_share": means["automatic"], "automatic_precision": ratio(means["right"], means["automatic"])}

    return measure


def mean_meter(terms: dict[str, np.ndarray], entity: np.ndarray) -> Meter:
    """The mean of each term over the examples."""
    row = np.zeros(len(entity), np.int8)
    counts = _by_entity(row, 1, entity)
    sums = {name: _by_entity(row, 1, entity, None, values) for name, values in terms.items()}
    return lambda weights: {name: ratio((table @ weights)[0], (counts @ weights)[0]) for name, table in sums.items()}


def defined(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.full(numerator.shape, np.nan), where=denominator > 0)


def _by_entity(
    row: np.ndarray,
    rows: int,
    entity: np.ndarray,
    which: np.ndarray | None = None,
    values: np.ndarray | None = None,
) -> csr_array:
    """[rows, entities]: the count of the chosen events, or the sum of their values."""
    chosen = slice(None) if which is None else which
    data = np.ones(len(row[chosen])) if values is None else values[chosen].astype(np.float64)
    cells = row[chosen].astype(np.int32), entity[chosen].astype(np.int32)
    return csr_array((data, cells), shape=(rows, int(entity.max(initial=0)) + 1))
