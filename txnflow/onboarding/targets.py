"""Targets for a table that has no labels: churn and spend, which its own future answers."""

from typing import Any

from txnflow.config import Config
from txnflow.config.loading import parse_config
from txnflow.config.values import parse_duration
from txnflow.data.database import Connection, one
from txnflow.data.encoding.example_builder import TargetExampleBuilder
from txnflow.data.events import EventTable
from txnflow.errors import DataError
from txnflow.features.periods import DAY, microseconds, plan_periods
from txnflow.onboarding.draft import Draft

_HORIZONS = ("1d", "7d", "14d", "28d", "91d", "182d")
_USUAL = 28 * DAY
_HORIZONS_IN_THE_TABLE = 6


def propose_targets(draft: Draft, con: Connection, loaded: EventTable) -> None:
    """Only those that a run could train, with a split that gives validation and the test a horizon each."""
    if not (horizon := _horizon(con, loaded)):
        draft.target_notes.append("There are no labels, and the history is too short to ask about churn or spend.")
        return
    targets: dict[str, dict[str, Any]] = {"churn": {"aggregate": "count", "horizon": horizon, "at_most": 0}}
    if amount := draft.data.get("amount"):
        targets["spend"] = {"aggregate": "sum", "column": amount, "horizon": horizon}
        con.execute("ALTER TABLE events ADD COLUMN value DOUBLE; UPDATE events SET value = n0")
    split = {"validation": horizon, "test": horizon}
    config = parse_config({"data": draft.data, "split": split, "targets": targets})
    for name, target in targets.items():
        if problem := _problem(con, config, name, loaded):
            draft.target_notes.append(f"No {name} target is proposed. {problem}")
        else:
            draft.targets[name] = target
    if draft.targets:
        draft.split = split
        meanings = {"churn": "churn is an entity with no event", "spend": "spend is the sum of its amounts"}
        asked = " and ".join(meanings[name] for name in draft.targets)
        draft.guesses["targets"] = f"there are no labels, so the table's future answers: {asked} in the next {horizon}"


def _horizon(con: Connection, loaded: EventTable) -> str | None:
    """Four weeks; longer where entities come so seldom that most would seem gone, shorter where the table is."""
    (gap,) = one(
        con,
        f"""SELECT median(gap) FROM (
            SELECT (max(time) - min(time)) / nullif(count(DISTINCT time // {DAY}) - 1, 0) AS gap
            FROM events GROUP BY entity)""",
    )
    spans = {horizon: microseconds(parse_duration(horizon)) for horizon in _HORIZONS}
    fitting = [h for h, span in spans.items() if _HORIZONS_IN_THE_TABLE * span <= loaded.last_time - loaded.first_time]
    return next((h for h in fitting if spans[h] >= max(_USUAL, gap or 0)), fitting[-1] if fitting else None)


def _problem(con: Connection, config: Config, name: str, loaded: EventTable) -> str | None:
    try:
        periods = plan_periods(config.data, config.split, loaded.first_time, loaded.last_time)
        return next(iter(TargetExampleBuilder(con, config, name, periods).problems), None)
    except DataError as error:
        return str(error)
    finally:
        con.execute("DROP TABLE IF EXISTS runs")
