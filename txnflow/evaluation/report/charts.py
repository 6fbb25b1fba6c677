"""The charts of a run's report."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from txnflow.evaluation.report.history import TrainingHistory
from txnflow.evaluation.report.page import COLOURS, GREY, Chart, drawing, logarithmic, shares
from txnflow.evaluation.report.task import TaskReport
from txnflow.evaluation.report.wording import MODEL_TITLES, count, metric_title, moment, number
from txnflow.prediction.outputs import OUTPUT_TYPES

_FEWEST_IN_A_BIN = 5
_RARE = 0.1
"""Below this base rate, calibration is drawn on logarithmic axes."""
_GUIDE: dict[str, Any] = {"color": GREY, "linestyle": "--", "linewidth": 1, "zorder": 1}
_DECILES = "Decile, from the highest scores"


def result_charts(task: TaskReport, time_unit: int | None) -> list[Chart]:
    """Those that suit the output type, and then those by day. Each is drawn only if the details have its data."""
    if task.metrics.selected_figure.value is None or not all(curve.alerts for curve in task.details.curves.values()):
        return []
    charts = [chart for name in OUTPUT_TYPES[task.metrics.kind].charts for chart in _CHARTS[name](task)]
    if task.details.days:
        charts += [*_budgets(task, task.details.days), *_cost(task), *_by_day(task, time_unit)]
    return charts


def _line(axes: Axes, model: str, x: ArrayLike, y: ArrayLike, style: str = "o-", steps: str = "default") -> None:
    axes.plot(x, y, style, drawstyle=steps, color=COLOURS[model], label=MODEL_TITLES[model])


def _precision_recall(task: TaskReport) -> Iterator[Chart]:
    if not task.details.curves:
        return
    chart = Chart("Precision and recall", "A dot marks each model's alerts. The dashed line is guessing.")
    with drawing(chart, f"{task.positive_noun.title()}s caught (recall)", "Alerts that are right (precision)") as axes:
        for model, curve in task.details.curves.items():
            caught = np.array(curve.frauds)
            precision = caught / curve.alerts
            recall = np.append(0, caught / caught[-1])
            _line(axes, model, recall, np.append(precision[0], precision), "-", "steps-pre")
            figures = task.metrics.test[model]
            if figures["precision"] is not None:
                axes.plot(figures["recall"] or 0, figures["precision"], "o", color=COLOURS[model], ms=8, mec="white")
        axes.axhline(task.metrics.counts["test"].mean or 0, **_GUIDE)
        shares(axes, "xy")
    yield chart


def _calibration(task: TaskReport) -> Iterator[Chart]:
    if not task.details.calibration:
        return
    positive = task.positive_noun
    chart = Chart(
        "Calibration",
        f"On the diagonal, a score is the probability of a {positive}. Bins with no {positive} or under "
        f"{_FEWEST_IN_A_BIN} {task.example_noun}s are not drawn.",
    )
    with drawing(chart, "Mean score", f"Share of {positive}s") as axes:
        lowest = 0.01
        for model, bins in task.details.calibration.items():
            shown = [group for group in bins if group.frauds and group.events >= _FEWEST_IN_A_BIN]
            scores = [group.mean_score for group in shown]
            rates = [group.frauds / group.events for group in shown]
            _line(axes, model, scores, rates)
            lowest = min([lowest, *scores, *rates])
        axes.plot([lowest / 2, 1], [lowest / 2, 1], **_GUIDE)
        if (task.metrics.counts["test"].mean or 0) < _RARE:
            logarithmic(axes, "xy", percent=True)
        else:
            shares(axes, "xy")
    yield chart


def _confidence(task: TaskReport) -> Iterator[Chart]:
    chart = Chart("Calibration", "By decile. On the diagonal, the likeliest class is right as often as its score says.")
    with drawing(chart, "Mean highest score", "Share right") as axes:
        for model, deciles in task.details.confidence.items():
            _line(axes, model, [decile.score for decile in deciles], [decile.label for decile in deciles])
        axes.axline((0, 0), slope=1, **_GUIDE)
    yield chart


def _lift(task: TaskReport) -> Iterator[Chart]:
    if not task.details.deciles or task.details.days:  # the alert budget's chart says the same more finely
        return
    mean = task.metrics.counts["test"].mean or 0
    scale = mean if mean > 0 else 1
    chart = Chart("Lift by decile", f"The dashed line is the mean of all test labels, {number(mean)}.")
    with drawing(chart, _DECILES, "Lift over the mean" if mean > 0 else "Mean label") as axes:
        for model, deciles in task.details.deciles.items():
            _line(axes, model, 1 + np.arange(len(deciles)), [decile.label / scale for decile in deciles])
        axes.axhline(mean / scale, **_GUIDE)
        axes.set_xticks(range(1, 11))
    yield chart


def _residuals(task: TaskReport) -> Iterator[Chart]:
    selected = task.metrics.shipped
    chart = Chart("Residuals", "The selected model's median error in each decile. Bars span the middle half.")
    with drawing(chart, _DECILES, "Label minus score") as axes:
        low, median, high = np.array([decile.residuals for decile in task.details.deciles[selected]]).T
        places = 1 + np.arange(len(median))
        _line(axes, selected, places, median, "o")
        axes.vlines(places, low, high, color=COLOURS[selected], linewidth=1.5)
        axes.axhline(0, **_GUIDE)
        axes.set_xticks(range(1, 11))
    yield chart


_CHARTS = {
    "precision_recall": _precision_recall,
    "calibration": _calibration,
    "confidence": _confidence,
    "lift": _lift,
    "residuals": _residuals,
}


def _budgets(task: TaskReport, days: float) -> Iterator[Chart]:
    curves = task.details.curves
    positives = {model: np.array(curve.frauds) / curve.frauds[-1] for model, curve in curves.items()}
    money = {model: np.array(curve.money) for model, curve in curves.items() if curve.money}
    examples = task.metrics.counts["test"].examples
    alert_rate = task.metrics.test[task.metrics.shipped]["alert_rate"]
    for what, caught in ((f"{task.positive_noun.title()}s", positives), ("Money", money)):
        if not caught:
            continue
        chart = Chart(f"{what} caught for an alert budget", "The dashed line is the selected model's alerts.")
        with drawing(chart, "Alerts a day", f"{what} caught") as axes:
            for model, share in caught.items():
                _line(axes, model, np.array(curves[model].alerts) / days, share, "-", "steps-post")
            if alert_rate:
                axes.axvline(alert_rate * examples / days, **_GUIDE)
            logarithmic(axes)
            axes.set_xlim(max(0.9, task.positives() / 50) / days, examples / days)
            shares(axes)
        yield chart


def _cost(task: TaskReport) -> Iterator[Chart]:
    costs = task.details.costs
    if not costs:
        return
    selected = task.metrics.shipped
    chart = Chart("Cost against threshold", "The selected model's reviews and misses. Alerts by money need none.")
    with drawing(chart, "Threshold", "Cost over the test") as axes:
        axes.plot(*zip(*costs, strict=True), color=COLOURS[selected], label="one threshold for all")
        by_money = task.metrics.test[selected]["cost"] or 0
        axes.axhline(by_money, color=COLOURS["shipped"], linestyle="--", linewidth=1.2, label="alerts by money")
        axes.set_ylim(0, 1.3 * max(costs[-1][1], by_money, 1))
        logarithmic(axes)
    yield chart


def _by_day(task: TaskReport, time_unit: int | None) -> Iterator[Chart]:
    starts = list(task.details.by_day)
    spans = list(task.details.by_day.values())
    every = "by day" if spans[0].name == "day" else f"per {spans[0].name}"
    ticks = starts[:: -(-len(starts) // 4)]
    labels = [moment(start, time_unit) for start in ticks]
    title = metric_title(task.metrics.metric)

    chart = Chart(f"{title} {every}", f"A break in a line is a time without {task.positive_noun}s.")
    with drawing(chart, "", title) as axes:
        for model in task.details.curves:
            _line(axes, model, starts, np.array([span.figures[model] for span in spans], float))
        axes.set_xticks(ticks, labels)
        axes.set_ylim(bottom=0)
    yield chart

    chart = Chart(f"{task.positive_noun.title()}s and alerts {every}", "For the selected model.")
    with drawing(chart, "", f"{task.example_noun.title()}s") as axes:
        positives, alerts, caught = np.array([(span.positives, span.alerts, span.caught) for span in spans]).T
        axes.plot(starts, positives, "o-", color="#b42335", label=f"{task.positive_noun}s")
        axes.plot(starts, alerts, "o-", color=GREY, label="alerts")
        axes.plot(starts, caught, "o-", color=COLOURS["shipped"], label="caught")
        axes.set_xticks(ticks, labels)
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    yield chart


_PREDICTORS = {"probe": "a linear probe", "head": "this head", "probe and head": "its average with a linear probe"}


def training_chart(title: str, history: TrainingHistory, metric: str = "loss") -> Chart:
    """It shows the loss if training did not record the metric."""
    summary = history.summary
    if not history.series(f"validation/{metric}"):
        metric = "loss"
    trained = "All" if summary.trainable_parameters == summary.parameters else f"{summary.trainable_parameters:,} of"
    note = (
        f"The dashed line is the best step, {summary.best_step:,} of {summary.steps:,}. "
        f"{trained} {count(summary.parameters, 'parameter')} were trained."
    )
    if summary.network:
        backbone, _, predictor = summary.network.partition(" ")
        note += f" Validation then chose {_PREDICTORS[predictor]} on the {backbone} backbone."
    chart = Chart(title, note)
    with drawing(chart, "Step", metric_title(metric)) as axes:
        for prefix, name, colour in (
            ("train_eval", "training", GREY),
            ("validation", "validation", COLOURS["finetuned"]),
        ):
            if points := history.series(f"{prefix}/{metric}"):
                axes.plot(*zip(*points, strict=True), "o-", color=colour, label=name)
        axes.axvline(summary.best_step, **_GUIDE)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return chart
