"""Templates to HTML, with everything escaped, and charts to inline SVG. The same chart always gives the same bytes."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib as mpl
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from txnflow.evaluation.report import wording

COLOURS = {
    "finetuned": "#2563c9",
    "gbdt": "#d9730d",
    "fused": "#0b8a6b",
    "raw": "#a08a2c",
    "incumbent": "#b42335",
    "shipped": "#1b2230",
    "scratch": "#7b8494",
    "frozen": "#a04fc2",
}
GREY = "#7b8494"
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "text.color": "#4a5363",
    "axes.labelcolor": "#4a5363",
    "axes.edgecolor": "#c4cad4",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef2",
    "xtick.color": "#4a5363",
    "ytick.color": "#4a5363",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 7,
    "lines.linewidth": 1.7,
    "lines.markersize": 4,
}


@dataclass
class Chart:
    """Titles and legends are HTML, where they wrap, and where users' text is escaped."""

    title: str
    note: str
    legend: dict[str, str] = field(default_factory=dict)
    svg: Markup = field(default_factory=Markup)


@contextmanager
def drawing(chart: Chart, x_label: str, y_label: str) -> Iterator[Axes]:
    """Axes to draw on. Afterwards the chart has its picture, and a legend of the lines with a label."""
    with mpl.rc_context():
        mpl.rcdefaults()  # a user's matplotlibrc must not change the report
        mpl.rcParams.update(_STYLE | {"svg.hashsalt": chart.title})  # type: ignore[arg-type]
        figure = Figure(figsize=(4.9, 3.2), dpi=72)  # SVG's own, so that text is measured as it is drawn
        axes = figure.add_axes((0.135, 0.165, 0.82, 0.805))
        axes.set(xlabel=x_label, ylabel=y_label)
        yield axes
        _make_room_on_the_left(figure, axes)
        labelled = ((str(line.get_label()), str(line.get_color())) for line in axes.lines)
        chart.legend = {label: colour for label, colour in labelled if not label.startswith("_")}
        text = io.StringIO()
        figure.savefig(
            text,
            format="svg",
            transparent=True,
            metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")),
        )
    svg = text.getvalue()
    svg = re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])  # they would repeat in the page
    svg = re.sub(r"<style.*?</style>", "", svg, flags=re.DOTALL)
    svg = re.sub(r"(\.\d\d)\d+(?=[^<>]*>)", r"\1", svg)
    chart.svg = Markup(re.sub(r"\s+", " ", svg))


def _make_room_on_the_left(figure: Figure, axes: Axes) -> None:
    """Charts share their margins, so that they line up, unless long numbers push the label over the edge."""
    extent = axes.yaxis.get_tightbbox()
    if extent and extent.x0 < 0:
        left, bottom, width, height = axes.get_position().bounds
        cut = (2 - extent.x0) / figure.bbox.width
        axes.set_position((left + cut, bottom, width - cut, height))


def shares(axes: Axes, which: str = "y") -> None:
    """Show 0 to 1 as percentages."""
    for name in which:
        getattr(axes, f"set_{name}lim")(0, 1.02)
        getattr(axes, f"{name}axis").set_major_formatter(FuncFormatter(lambda share, _: f"{share:.0%}"))


def logarithmic(axes: Axes, which: str = "x", percent: bool = False) -> None:
    for name in which:
        getattr(axes, f"set_{name}scale")("log")
        axis = getattr(axes, f"{name}axis")
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(FuncFormatter(lambda at, _: f"{100 * at:g}%" if percent else f"{at:,.10g}"))


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("txnflow.evaluation.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        lstrip_blocks=True,
    )
    for name in ("number", "signed", "percent", "count", "moment", "figure", "metric_title", "metric_name", "reach"):
        environment.filters[name] = getattr(wording, name)
    environment.globals |= {
        "colours": COLOURS,
        "titles": wording.MODEL_TITLES,
        "names": wording.MODEL_NAMES,
        "tone_of": wording.tone_of,
    }
    return environment.get_template(template).render(values)
