"""Templates to HTML. Everything that is put into one is escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from txnflow.training.report import wording
from txnflow.training.report.drawing import COLOURS
from txnflow.training.report.verdict import tone_of


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("txnflow.training.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        lstrip_blocks=True,
    )
    for name in ("number", "signed", "percent", "count", "moment", "figure"):
        environment.filters[name] = getattr(wording, name)
    environment.globals |= {"colours": COLOURS, "metric_row": wording.metric_row, "tone_of": tone_of}
    return environment.get_template(template).render(values)
