"""The flows that use a model: batch scoring, and monitoring."""

import re
from datetime import UTC, date, timedelta
from pathlib import Path
from typing import Any

from prefect.runtime import flow_run

from txnflow.flows.decorator import home_flow
from txnflow.flows.lifecycle import name_flow_run, supervised
from txnflow.inference.request import ScoreRequest
from txnflow.store.home import Home
from txnflow.tasks import production


@home_flow("txnflow-score")
def score(
    data: str,
    model: str,
    output: str,
    history: str | None = None,
    labels: str | None = None,
    since: str | None = None,
    home: str | None = None,
    target: str | None = None,
    at: str | None = None,
    entities: str | None = None,
    reasons: int | None = None,
    alerts: bool = False,
    top: int | None = None,
    by_entity: bool = False,
    columns: list[str] | None = None,
    overrides: list[str] | None = None,
) -> dict[str, Any]:
    """Score a file of events. {today} and {yesterday} in a path or a time become dates, such as 2025-03-31.

    Args:
        data: The events to score: a file, a folder or a glob.
        model: NAME@ALIAS, the id of a run, or a model's folder.
        output: The Parquet or CSV file to write.
        history: Earlier events, which inform the scores and are not written.
        labels: A file of labels with the times at which they became known.
        since: Score only the events from this time on.
        home: Where state lives. By default TXNFLOW_HOME, else ./.txnflow.
        target: Score entities for this target, instead of events for fraud.
        at: The time at which they are asked about. By default just after the last event.
        entities: A file of the entities to ask about.
        reasons: Also say what is an alert, and give each up to so many reasons.
        alerts: Write a ranked queue of the alerts.
        top: Write a ranked queue of so many of the highest scores.
        by_entity: In the queue, only each entity's highest score.
        columns: Columns of the events, or of the entities' file, to add to the queue.
        overrides: Settings as KEY=VALUE that change how files are read, when to alert or where to compute.
    """
    # The day for which it was scheduled, so that a late or a retried run takes the same files.
    day = flow_run.scheduled_start_time.astimezone(UTC).date()
    given = {"history": history, "labels": labels, "since": since, "at": at, "entities": entities}
    dated: dict[str, Any] = {name: _dated(text, day) for name, text in given.items() if text is not None}
    data = _dated(data, day)
    request = ScoreRequest(
        data,
        **dated,
        target=target,
        reasons=reasons,
        alerts=alerts,
        top=top,
        by_entity=by_entity,
        columns=columns or (),
    )
    name_flow_run(f"{Path(data).name} by {Path(model).name}")
    place = Home.find(home)
    with supervised(place):
        summary = production.score(place, model, request, Path(_dated(output, day)), overrides or ())
    return summary.as_json()


@home_flow("txnflow-monitor")
def monitor(
    data: str,
    model: str,
    output: str,
    history: str | None = None,
    labels: str | None = None,
    since: str | None = None,
    as_of: str | None = None,
    home: str | None = None,
    target: str | None = None,
) -> dict[str, Any]:
    """Check a period against the model's test. {today}, {yesterday} and {30 days ago} become dates.

    Args:
        data: The period's events: a file, a folder or a glob.
        model: NAME@ALIAS, the id of a run, or a model's folder.
        output: The HTML page to write.
        history: Earlier events, which inform the scores.
        labels: A file of labels with the times at which they became known, or a target's label file.
        since: The period begins at this time. Earlier events are history.
        as_of: When the labels were extracted. By default now.
        home: Where state lives. By default TXNFLOW_HOME, else ./.txnflow.
        target: The target to check. By default fraud, or the model's only target.
    """
    day = flow_run.scheduled_start_time.astimezone(UTC).date()
    history, labels, since, as_of = (text and _dated(text, day) for text in (history, labels, since, as_of))
    request = ScoreRequest(_dated(data, day), history, labels, since, target)
    name_flow_run(f"{Path(model).name} on {day}")
    place = Home.find(home)
    with supervised(place):
        report = production.monitor(place, model, request, Path(_dated(output, day)), as_of)
    return report.model_dump(mode="json")


def _dated(text: str, day: date) -> str:
    text = text.replace("{today}", "{0 days ago}").replace("{yesterday}", "{1 days ago}")
    return re.sub(r"\{(\d{1,4}) days ago\}", lambda found: str(day - timedelta(days=int(found[1]))), text)
