"""The charts of a run's report."""

import numpy as np
from matplotlib.ticker import MaxNLocator

from txnflow.training.evaluation.results import Details, Metrics
from txnflow.training.report.page import COLOURS, GREY, Chart, drawing, logarithmic, shares
from txnflow.training.report.wording import Learning, count, moment

_FEWEST_IN_A_BIN = 5


def result_charts(metrics: Metrics, details: Details, time_unit: int | None) -> list[Chart]:
    if not metrics.counts["test"].frauds:
        return []
    money = [_budget(metrics, details, money=True)] if details.curves[metrics.shipped].money else []
    return [
        _precision_recall(metrics, details),
        _calibration(details),
        _budget(metrics, details, money=False),
        *money,
        *([_cost(metrics, details)] if details.costs else []),
        *_by_day(details, time_unit),
    ]


def _precision_recall(metrics: Metrics, details: Details) -> Chart:
    chart = Chart("Precision and recall", "A dot marks each arm's alerts.")
    with drawing(chart, "Frauds caught (recall)", "Alerts that are fraud (precision)") as axes:
        for arm, curve in details.curves.items():
            frauds, figures = np.array(curve.frauds), metrics.test[arm]
            precision = frauds / curve.alerts
            recall = np.append(0, frauds / frauds[-1])
            axes.step(recall, np.append(precision[0], precision), color=COLOURS[arm], label=arm)
            if figures["precision"] is not None:
                axes.plot(figures["recall"] or 0, figures["precision"], "o", color=COLOURS[arm], ms=8, mec="white")
        shares(axes, "xy")
    return chart


def _budget(metrics: Metrics, details: Details, money: bool) -> Chart:
    what = "Money" if money else "Frauds"
    chart = Chart(f"{what} caught for an alert budget", "The dashed line is the shipped arm's alerts.")
    with drawing(chart, "Alerts a day", f"{what} caught") as axes:
        for arm, curve in details.curves.items():
            caught = (curve.money or []) if money else np.array(curve.frauds) / curve.frauds[-1]
            axes.step(np.array(curve.alerts) / details.days, caught, where="post", color=COLOURS[arm], label=arm)
        if alerts := details.slices[0].alerts:
            axes.axvline(alerts / details.days, color=GREY, linestyle="--", linewidth=1)
        counts = metrics.counts["test"]
        logarithmic(axes)
        axes.set_xlim(max(0.9, counts.frauds / 50) / details.days, counts.events / details.days)
        shares(axes)
    return chart


def _cost(metrics: Metrics, details: Details) -> Chart:
    chart = Chart("Cost against threshold", "Reviews and missed frauds of the shipped arm. Alerts by money need none.")
    with drawing(chart, "Threshold", "Cost over the test") as axes:
        axes.plot(*zip(*details.costs, strict=True), color=COLOURS[metrics.shipped], label="one threshold for all")
        by_money = metrics.test[metrics.shipped]["cost"] or 0
        axes.axhline(by_money, color=COLOURS["shipped"], linestyle="--", linewidth=1.2, label="alerts by money")
        axes.set_ylim(0, 1.3 * max(details.costs[-1][1], by_money, 1))
        logarithmic(axes)
    return chart


def _calibration(details: Details) -> Chart:
    chart = Chart(
        "Calibration",
        f"On the diagonal, a score is the chance of fraud. Bins with no fraud or under {_FEWEST_IN_A_BIN} "
        "events are not drawn.",
    )
    with drawing(chart, "Mean score", "Events that are fraud") as axes:
        lowest = 0.01
        for arm, bins in details.calibration.items():
            shown = [each for each in bins if each.frauds and each.events >= _FEWEST_IN_A_BIN]
            scores, rates = [each.mean_score for each in shown], [each.frauds / each.events for each in shown]
            axes.plot(scores, rates, "o-", color=COLOURS[arm], label=arm)
            lowest = min([lowest, *scores, *rates])
        axes.plot([lowest / 2, 1], [lowest / 2, 1], color=GREY, linestyle="--", linewidth=1, zorder=1)
        logarithmic(axes, "xy", percent=True)
    return chart


def _by_day(details: Details, time_unit: int | None) -> list[Chart]:
    starts, spans = list(details.by_day), list(details.by_day.values())
    every = "by day" if spans[0].name == "day" else f"per {spans[0].name}"
    ticks = starts[:: -(-len(starts) // 4)]
    labels = [moment(start, time_unit) for start in ticks]

    precision = Chart(f"Average precision {every}", "A break in a line is a time without frauds.")
    with drawing(precision, "", "Average precision") as axes:
        for arm in details.curves:
            values = np.array([span.average_precision[arm] for span in spans], float)
            axes.plot(starts, values, "o-", color=COLOURS[arm], label=arm)
        axes.set_xticks(ticks, labels)
        axes.set_ylim(0, 1.03)

    volume = Chart(f"Frauds and alerts {every}", "For the shipped arm.")
    with drawing(volume, "", "Events") as axes:
        for name, colour in ("frauds", "#b42335"), ("alerts", GREY), ("caught", "#1b2230"):
            axes.plot(starts, [getattr(span, name) for span in spans], "o-", color=colour, label=name)
        axes.set_xticks(ticks, labels)
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    return [precision, volume]


def training_chart(title: str, learning: Learning, metric: str, y_label: str) -> Chart:
    summary = learning.summary
    trained = "All" if summary.trainable_parameters == summary.parameters else f"{summary.trainable_parameters:,} of"
    chart = Chart(
        title,
        f"The dashed line is step {summary.best_step:,} of {summary.steps:,}, whose weights were kept. "
        f"{trained} {count(summary.parameters, 'parameter')} were trained.",
    )
    with drawing(chart, "Step", y_label) as axes:
        for prefix, name, colour in (
            ("train_eval", "training", GREY),
            ("validation", "validation", COLOURS["finetuned"]),
        ):
            if points := learning.series(f"{prefix}/{metric}"):
                axes.plot(*zip(*points, strict=True), "o-", color=colour, label=name)
        axes.axvline(summary.best_step, color=GREY, linestyle="--", linewidth=1)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return chart
