"""What Prefect's UI shows of a run: checkpoints with their fingerprints, the metrics and the report."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect.artifacts import create_markdown_artifact, create_table_artifact

from txnflow.tasks.attempts import warner
from txnflow.tasks.watching import flow_watch


def publish_table(name: str, subject: str, description: str, rows: list[dict[str, Any]]) -> None:
    """Cells are shown as plain text. The description is Markdown, so keep the user's words out of it."""
    with _publishing() as can_publish:
        if can_publish:
            create_table_artifact(rows, key=artifact_key(name, subject), description=description)


def publish_markdown(name: str, subject: str, description: str, markdown: str) -> None:
    with _publishing() as can_publish:
        if can_publish:
            create_markdown_artifact(markdown, key=artifact_key(name, subject), description=description)


def artifact_key(name: str, subject: str) -> str:
    """Prefect lists the artifacts of one key as versions, and allows only these characters."""
    return re.sub(r"[^a-z0-9]+", "-", f"{name}-{subject}".lower()).strip("-")


def figure(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4f}"


@contextmanager
def _publishing() -> Iterator[bool]:
    """The work is done and stored: a server that is away must not undo it."""
    watch = flow_watch.get()
    try:
        yield watch is None or watch.server_answers
    except Exception as error:
        warner()(f"An artifact did not reach Prefect ({type(error).__name__}). The run is not affected.")
