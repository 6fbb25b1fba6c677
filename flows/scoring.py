"""The flows that use a model: batch scoring, and monitoring."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

from prefect.runtime import flow_run
from prefect.states import Completed

from txnflow.flows.decorator import home_flow
from txnflow.flows.lifecycle import name_flow_run, supervised
from txnflow.inference.request import ScoreRequest
from txnflow.ops.relative_dates import has_dates, with_dates
from txnflow.ops.scheduled_scoring import request_of_day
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
    force: bool = False,
) -> dict[str, Any]:
    """Score a file of events. {today} and {yesterday} in a path or a time become dates, such as 2025-03-31.

    Args:
        data: The events to score: a file, a folder or a glob.
        model: NAME@ALIAS, the id of a run, or a model's folder.
        output: The Parquet or CSV file to write. With a date in its name, each event is scored exactly once.
        history: Earlier events, which inform the scores and are not written.
        labels: A file of frauds with the times at which they became known. By default the one of training.
        since: Score only the events from this time on. With a dated output, the first run's time holds.
        home: Where state lives. By default TXNFLOW_HOME, else ./.txnflow.
        target: Score this target, instead of fraud.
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
    request = ScoreRequest(
        data,
        history=history,
        labels=labels,
        since=since,
        target=target,
        at=at,
        entities=entities,
        reasons=reasons,
        alerts=alerts,
        top=top,
        by_entity=by_entity,
        columns=columns or (),
        force=force,
    )
    today = _scheduled_time().date()
    name_flow_run(f"{Path(with_dates(data, today)).name} by {Path(model).name}")
    with supervised(Home.find(home)):
        summary = production.score(Home.find(home), model, request, output, today, overrides or ())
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
    until: str | None = None,
) -> dict[str, Any]:
    """Check new data for drift and performance. {today}, {yesterday} and {30 days ago} become dates.

    Args:
        data: The period's events: a file, a folder or a glob.
        model: NAME@ALIAS, the id of a run, or a model's folder.
        output: The HTML page to write.
        history: Earlier events, which inform the scores.
        labels: A file of known frauds, or a target's label file. By default the one of training.
        since: The period begins at this time. Earlier events are history.
        as_of: When the events and labels were exported. By default the scheduled time if since is relative, else now.
        home: Where state lives. By default TXNFLOW_HOME, else ./.txnflow.
        target: The target to check. By default fraud, or the model's only target.
        overrides: Settings as KEY=VALUE that change how files are read, when to alert or where to compute.
        until: The period ends at this time. By default it runs until as_of.
    """
    scheduled = _scheduled_time()
    today = scheduled.date()
    if as_of is None and has_dates(since):
        as_of = scheduled.isoformat()
    request = request_of_day(ScoreRequest(data, history, labels, since, target, until=until), today)
    name_flow_run(f"{Path(model).name} on {today}")
    page = with_dates(output, today)
    with supervised(Home.find(home)):
        report = production.monitor(Home.find(home), model, request, page, with_dates(as_of, today), overrides or ())
    result = report.model_dump(mode="json")
    if report.healthy:
        return result
    # As for retraining, the caller gets the data, and Prefect shows the outcome as the name of the state.
    return cast(dict[str, Any], Completed(name="Unhealthy", message=" ".join(report.findings), data=result))


def _scheduled_time() -> datetime:
    """Dates count from here and not from now, so that a late or a retried run takes the same files."""
    return flow_run.scheduled_start_time.astimezone(UTC)
