"""Monitoring's page, which opens with its verdict."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.ticker import PercentFormatter

from txnflow.training.report.page import COLOURS, GREY, Chart, drawing, render
from txnflow.training.report.wording import Answer, Verdict, count, percent, stamp
from txnflow.training.store.files import write_text

if TYPE_CHECKING:
    from txnflow.training.production.monitoring import Monitoring

_TITLES = {"events": "Events", "alert_rate": "Alert rate", "precision": "Precision", "recall": "Recall"}


def write_page(found: "Monitoring", path: Path) -> None:
    total, days = found.total, list(found.days)
    span = f", {days[0]} to {days[-1]}" if days[1:] else f" on {days[0]}" if days else ""
    counted = f"{count(total.events, 'event')} and {count(total.alerts, 'alert')}{span}."
    if found.healthy:
        verdict = Verdict(
            "better" if total.ripe else "level", "Nothing looks wrong" + ("." if total.ripe else " so far."), counted
        )
    else:
        verdict = Verdict("worse", f"{count(len(found.findings), 'thing needs', 'things need')} a look.", counted)
    beside = {name: "" if value is None else f"The test had {percent(value)}." for name, value in found.test.items()}
    answers = [
        Answer(
            _TITLES[name],
            "Not known" if (value := getattr(total, name)) is None else percent(value),
            beside.get(name, ""),
        )
        for name in ("alert_rate", "precision", "recall")
    ]
    charts = [_chart(found, name) for name in _TITLES if getattr(total, name) is not None and days]
    html = render(
        "monitoring.html", verdict=verdict, warnings=found.findings, answers=answers, found=found, charts=charts
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, stamp(html, found.model, "monitoring"))


def _chart(found: "Monitoring", name: str) -> Chart:
    chart, days = Chart(f"{_TITLES[name]} by day", ""), list(found.days)
    with drawing(chart, "", _TITLES[name]) as axes:
        values = np.array([getattr(own, name) for own in found.days.values()], float)
        axes.plot(values, "o-", color=COLOURS["finetuned"], label="now")
        if (then := found.test.get(name)) is not None:
            axes.axhline(then, color=GREY, linestyle="--", linewidth=1.2, label="the test")
        ticks = range(0, len(days), -(-len(days) // 4))
        axes.set_xticks(ticks, [days[at] for at in ticks])
        axes.set_xlim(-0.5, len(days) - 0.5)
        axes.set_ylim(0, 1.1 * max(np.nanmax(values), then or 0, 1e-3))
        if name != "events":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    return chart
