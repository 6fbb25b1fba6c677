"""Computing the data behind a report's charts. Each output type says which of these suit it."""

import numpy as np

from txnflow.prediction.chart_data import CalibrationBin, Confusion, Curve, Decile

_CALIBRATION_EDGES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 0.6, 0.9)
_CURVE_POINTS = 150
_CONFUSIONS = 10


def curve(label: np.ndarray, score: np.ndarray, amount: np.ndarray | None) -> Curve:
    """Enough points to draw it both against recall and against the logarithm of the alerts."""
    positive = label == 1
    if not positive.any():
        return Curve(alerts=[], frauds=[], money=None)
    level = np.unique(-score, return_inverse=True)[1]
    alerts = np.bincount(level).cumsum()
    caught = np.bincount(level, positive).cumsum().astype(np.int64)
    by_recall = np.searchsorted(caught, np.linspace(1, caught[-1], _CURVE_POINTS).round())
    by_alerts = np.searchsorted(alerts, np.geomspace(1, alerts[-1], _CURVE_POINTS).round())
    points = np.union1d(by_recall, by_alerts)
    money = None
    if amount is not None and amount[positive].any():
        amount_caught = np.bincount(level, positive * amount).cumsum()
        money = (amount_caught[points] / amount_caught[-1]).round(5).tolist()
    return Curve(alerts=alerts[points].tolist(), frauds=caught[points].tolist(), money=money)


def calibration_bins(label: np.ndarray, score: np.ndarray) -> list[CalibrationBin]:
    bins = np.searchsorted(_CALIBRATION_EDGES, score)
    sums = (np.bincount(bins, values) for values in (None, label, score))
    return [
        CalibrationBin(events=count, frauds=positives, mean_score=total / count)
        for count, positives, total in zip(*sums, strict=True)
        if count
    ]


def deciles(label: np.ndarray, score: np.ndarray) -> list[Decile]:
    """From the highest scores down."""
    groups = np.array_split(np.argsort(-score, kind="stable"), 10)
    return [
        Decile(
            examples=len(group),
            score=score[group].mean(),
            label=label[group].mean(),
            residuals=tuple(np.quantile(label[group] - score[group], [0.25, 0.5, 0.75])),
        )
        for group in groups
        if len(group)
    ]


def confusion_matrix(label: np.ndarray, prediction: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(label.astype(int) * classes + prediction, minlength=classes**2).reshape(classes, classes)


def commonest_confusions(matrix: np.ndarray, names: list[str]) -> list[Confusion]:
    errors = matrix * ~np.eye(len(matrix), dtype=bool)
    cells = (divmod(cell, len(matrix)) for cell in np.argsort(-errors, axis=None, kind="stable")[:_CONFUSIONS])
    return [
        Confusion(label=names[row], prediction=names[column], examples=errors[row, column], of=matrix[row].sum())
        for row, column in cells
        if errors[row, column]
    ]
