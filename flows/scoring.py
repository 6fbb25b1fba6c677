"""The flows that use a model: batch scoring, and monitoring."""

import re
from datetime import UTC, timedelta
from pathlib import Path
from typing import Any, TypeVar

from prefect.runtime import flow_run

from txnflow.flows.decorator import home_flow
from txnflow.flows.lifecycle import name_flow_run, supervised
from txnflow.inference.request import ScoreRequest
from txnflow.store.home import Home
from txnflow.tasks import production

Text = TypeVar("Text", str, str | None)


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
    force: bool = False,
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
        at: The cutoff time for the target. By default just after the last event.
        entities: A file of the entities to score.
        reasons: Mark the alerts, and give each up to this many reasons.
        alerts: Write a ranked queue of the alerts.
        top: Write a ranked queue of this many of the highest scores.
        by_entity: In the queue, only each entity's highest score.
        columns: Columns of the events, or of the entities' file, to add to the queue.
        overrides: Settings as KEY=VALUE that change how files are read, when to alert or where to compute.
        force: Go on although the input would give wrong results, such as with too short a history.
    """
    data = _with_dates(data)
    request = ScoreRequest(
        data,
        history=_with_dates(history),
        labels=_with_dates(labels),
        since=_with_dates(since),
        target=target,
        at=_with_dates(at),
        entities=_with_dates(entities),
        reasons=reasons,
        alerts=alerts,
        top=top,
        by_entity=by_entity,
        columns=columns or (),
        force=force,
    )
    name_flow_run(f"{Path(data).name} by {Path(model).name}")
    with supervised(Home.find(home)):
        summary = production.score(Home.find(home), model, request, _with_dates(output), overrides or ())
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
    overrides: list[str] | None = None,
) -> dict[str, Any]:
    """Check new data for drift and performance. {today}, {yesterday} and {30 days ago} become dates.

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
        overrides: Settings as KEY=VALUE that change how files are read, when to alert or where to compute.
    """
    request = ScoreRequest(_with_dates(data), _with_dates(history), _with_dates(labels), _with_dates(since), target)
    name_flow_run(f"{Path(model).name} on {_with_dates('{today}')}")
    page = _with_dates(output)
    with supervised(Home.find(home)):
        report = production.monitor(Home.find(home), model, request, page, _with_dates(as_of), overrides or ())
    return report.model_dump(mode="json")


def _with_dates(text: Text) -> Text:
    """Today is the day for which the run was scheduled, so that a late or a retried run takes the same files."""
    if text is None:
        return text
    today = flow_run.scheduled_start_time.astimezone(UTC).date()
    relative = text.replace("{today}", "{0 days ago}").replace("{yesterday}", "{1 days ago}")
    return re.sub(r"\{(\d{1,4}) days ago\}", lambda match: str(today - timedelta(days=int(match[1]))), relative)
