"""The batch scoring flow."""

from datetime import UTC, date, timedelta
from pathlib import Path
from typing import Any

from prefect.runtime import flow_run

from txnflow.flows.defining import home_flow
from txnflow.flows.lifecycle import name_flow_run, supervised
from txnflow.tasks import production
from txnflow.training.store.home import Home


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
    """
    # The day for which it was scheduled, so that a late or a retried run takes the same files.
    day = flow_run.scheduled_start_time.astimezone(UTC).date()
    data, output = _dated(data, day), _dated(output, day)
    given = {"history": history, "labels": labels, "since": since, "at": at, "entities": entities}
    options = {name: text and _dated(text, day) for name, text in given.items()} | {"target": target}
    name_flow_run(f"{Path(data).name} by {Path(model).name}")
    place = Home.find(home)
    with supervised(place):
        summary = production.score(place, model, data, Path(output), options)
    return summary.model_dump(mode="json")


def _dated(text: str, day: date) -> str:
    return text.replace("{today}", str(day)).replace("{yesterday}", str(day - timedelta(days=1)))
