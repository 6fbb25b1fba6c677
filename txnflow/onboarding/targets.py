"""Targets for a table that has no labels: churn and spend, whose labels come from its later events."""

from typing import Any

from txnflow.config import Config
from txnflow.config.loading import parse_config
from txnflow.config.values import format_duration, parse_duration
from txnflow.data.amounts import currencies_of
from txnflow.data.database import Connection, one
from txnflow.data.encoding.example_builder import TargetExampleBuilder
from txnflow.data.events import EventTable
from txnflow.errors import DataError
from txnflow.features.periods import DAY, microseconds, plan_periods
from txnflow.onboarding.draft import Draft

_HORIZONS = ("1d", "7d", "14d", "28d", "91d", "182d")
_PREFERRED_HORIZON = 28 * DAY
_MIN_HORIZONS_IN_TABLE = 6


def propose_targets(draft: Draft, con: Connection, event_table: EventTable) -> None:
    """Propose those that a run could train, with a split whose periods are whole horizons."""
    horizon = _horizon(con, event_table)
    if not horizon:
        draft.target_notes.append("There are no labels, and the history is too short to predict churn or spend.")
        return
    targets: dict[str, dict[str, Any]] = {"churn": {"aggregate": "count", "horizon": horizon, "at_most": 0}}
    if currencies_of(event_table.formats)[1:]:
        draft.target_notes.append("No spend target is proposed, since it would add up several currencies.")
    elif amount := draft.data.get("amount"):
        targets["spend"] = {"aggregate": "sum", "column": amount, "horizon": horizon}
        con.execute("ALTER TABLE events ADD COLUMN value DOUBLE; UPDATE events SET value = n0")
    for horizons in (1, 4):  # A longer validation period reaches past a hole in the table.
        split = {"validation": format_duration(horizons * parse_duration(horizon)), "test": horizon}
        config = parse_config({"data": draft.data, "split": split, "targets": targets})
        problems = {name: _problem(con, config, name, event_table) for name in targets}
        if not all(problems.values()):
            break
    draft.targets = {name: target for name, target in targets.items() if not problems[name]}
    draft.target_notes += [f"No {name} target is proposed. {problem}" for name, problem in problems.items() if problem]
    if draft.targets:
        draft.split = split
        meanings = {"churn": "churn is an entity with no event", "spend": "spend is the sum of its amounts"}
        summary = " and ".join(meanings[name] for name in draft.targets)
        draft.guesses["targets"] = f"there are no labels, so later events give them: {summary} in the next {horizon}"


def _horizon(con: Connection, event_table: EventTable) -> str | None:
    """Four weeks, but longer if most entities are idle for longer, and shorter if the table is short."""
    (gap,) = one(
        con,
        f"""SELECT median(gap) FROM (
            SELECT (max(time) - min(time)) / nullif(count(DISTINCT time // {DAY}) - 1, 0) AS gap
            FROM events GROUP BY entity)""",
    )
    chosen = None
    for horizon in _HORIZONS:
        span = microseconds(parse_duration(horizon))
        if _MIN_HORIZONS_IN_TABLE * span > event_table.last_time - event_table.first_time:
            break
        chosen = horizon
        if span >= max(_PREFERRED_HORIZON, gap or 0):
            break
    return chosen


def _problem(con: Connection, config: Config, name: str, event_table: EventTable) -> str | None:
    try:
        periods = plan_periods(config, event_table.first_time, event_table.last_time)
        return next(iter(TargetExampleBuilder(con, config, name, periods).problems), None)
    except DataError as error:
        return str(error)
    finally:
        con.execute("DROP TABLE IF EXISTS runs")
