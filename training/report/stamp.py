"""Additions to a finished report: what belongs to a run, and so cannot be in a stage that runs share."""

import re
from html import escape

# Users' text is escaped everywhere in a report, so it can never look like one of these marks.
_SECTIONS = "<!--sections-->"
_RUN = re.compile(r"<!--run-->.*?<!--/run-->", re.DOTALL)
_TITLE = re.compile(r"<title>.*?</title>", re.DOTALL)


def stamp(html: str, name: str, run_id: str) -> str:
    """The report with the run's name and id in its header and title."""
    name, run_id = escape(name), escape(run_id)
    html = _TITLE.sub(lambda _: f"<title>{name} · {run_id} · txnflow</title>", html, count=1)
    return _RUN.sub(lambda _: f"<!--run--><b>{name}</b> <code>{run_id}</code><!--/run-->", html, count=1)


def add_section(html: str, section_html: str) -> str:
    """The report with a `<section>` after its verdict. The caller escapes the text in it."""
    return html.replace(_SECTIONS, f"{section_html}\n{_SECTIONS}", 1)
