"""Monitoring's page, which opens with its verdict."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.ticker import PercentFormatter

from txnflow.evaluation.report.page import COLOURS, GREY, Chart, drawing, render
from txnflow.evaluation.report.wording import Answer, Verdict, count, figure, listed, metric_title, stamp
from txnflow.inference.output_file import writing_output

if TYPE_CHECKING:
    from txnflow.ops.monitoring import MonitoringReport

_RATES = {"alert_rate": "Alert rate", "precision": "Precision", "recall": "Recall"}


def write_page(report: "MonitoringReport", output: str) -> None:
    counts = {"events": "Events"}
    if report.target:
        counts["examples"] = "Examples"
    counts["ripe"] = "Mature labels"
    figures = {"figure": metric_title(report.metric)}
    if report.policy:
        counts |= {"alerts": "Alerts", "positives": "Positives" if report.target else "Frauds", "caught": "Caught"}
        figures = _RATES | figures
    charted = {"events": "Events"} | figures if report.days else {}
    html = render(
        "monitoring.html",
        verdict=_verdict(report),
        warnings=report.findings,
        answers=[_answer(report, name, title) for name, title in figures.items()],
        report=report,
        counts=counts,
        rates=_RATES if report.policy else {},
        charts=[
            _chart(report, name, title) for name, title in charted.items() if getattr(report.total, name) is not None
        ],
    )
    with writing_output(output) as file:
        file.write_text(stamp(html, report.model, f"monitoring {report.target or 'fraud'}"), "utf-8")


def _verdict(report: "MonitoringReport") -> Verdict:
    total = report.total
    counted = [count(total.events, "event")]
    if report.target:
        counted.append(f"{count(total.examples, 'example')} of {report.target}")
    if total.alerts is not None:
        counted.append(count(total.alerts, "alert"))
    summary = listed(counted)
    days = list(report.days)
    if days:
        summary += f", {days[0]} to {days[-1]}" if len(days) > 1 else f" on {days[0]}"
    summary += "."
    if not report.healthy:
        return Verdict("worse", f"{count(len(report.findings), 'thing needs', 'things need')} a look.", summary)
    if total.ripe:
        return Verdict("better", "Nothing looks wrong.", summary)
    return Verdict("level", "Nothing looks wrong so far.", summary)


def _answer(report: "MonitoringReport", name: str, title: str) -> Answer:
    value = getattr(report.total, name)
    in_test = report.test.get(name)
    comparison = "" if in_test is None else f"The test had {figure(in_test, name)}."
    return Answer(title, "Not known" if value is None else figure(value, name), comparison)


def _chart(report: "MonitoringReport", name: str, title: str) -> Chart:
    chart = Chart(f"{title} by day", "")
    days = list(report.days)
    values = np.array([getattr(figures, name) for figures in report.days.values()], float)
    known = np.flatnonzero(~np.isnan(values))
    with drawing(chart, "", title) as axes:
        axes.plot(known, values[known], "o-", color=COLOURS["finetuned"], label="now")
        in_test = report.test.get(name)
        if in_test is not None:
            axes.axhline(in_test, color=GREY, linestyle="--", linewidth=1.2, label="the test")
        ticks = range(0, len(days), -(-len(days) // 4))
        axes.set_xticks(ticks, [days[tick] for tick in ticks])
        axes.set_xlim(-0.5, len(days) - 0.5)
        in_view = [0, 1e-3, in_test or 0, *values[known]]
        axes.set_ylim(1.1 * min(in_view), 1.1 * max(in_view))
        if name in _RATES:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    return chart
