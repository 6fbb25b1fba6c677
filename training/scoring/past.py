"""The part of the past that can change a score. Only that is encoded, so a day costs the same after any history."""

from txnflow.training.config import Config
from txnflow.training.features.passes import Pass
from txnflow.training.features.periods import microseconds
from txnflow.training.features.tokenizer import LONGEST_GAP
from txnflow.training.features.windows import FORTNIGHT
from txnflow.training.sources.database import Connection


def history_needed(config: Config, context: list[Pass]) -> int:
    """No event further back than this before another changes its score."""
    windows = FORTNIGHT + microseconds(config.model.lookback) + LONGEST_GAP
    return max(windows, *(each.reach + each.late_reach for each in context))


def select_past(con: Connection, config: Config, context: list[Pass]) -> None:
    """Create `events` from `merged`: the chosen events, and those in their windows or their context."""
    # A pass by several columns sees no more than one by the first of them would.
    groups = dict.fromkeys(["entity", *(each.by[0] for each in context)])
    for group in groups:
        con.execute(
            f"""CREATE TABLE span_{group} AS SELECT {group}, min(time) AS first, max(time) AS last,
                min(time) - (min(time) % {FORTNIGHT} + {FORTNIGHT}) % {FORTNIGHT} AS fortnight
            FROM merged WHERE position >= 0 AND {group} IS NOT NULL GROUP BY {group}"""
        )
    # A window takes at most half of its events from before the fortnight. One more gives the first its gap.
    depth = max(config.model.window - config.model.window // 2 + 1, *(each.depth or 0 for each in context))
    con.execute(
        """CREATE TABLE opening AS SELECT entity, min(time) AS time FROM (
            SELECT entity, time FROM merged JOIN span_entity USING (entity) WHERE time < fortnight
            QUALIFY row_number() OVER (PARTITION BY entity ORDER BY time DESC) <= ?
        ) GROUP BY entity""",
        [depth],
    )
    matters = ["merged.time BETWEEN coalesce(opening.time, span_entity.fortnight) AND span_entity.last"]
    for each in (each for each in context if each.depth is None):
        reach = f"CASE WHEN label = 1 THEN {each.reach + each.late_reach} ELSE {each.reach} END"
        matters.append(f"merged.time BETWEEN span_{each.by[0]}.first - {reach} AND span_{each.by[0]}.last")
    joins = " ".join(f"LEFT JOIN span_{group} ON span_{group}.{group} = merged.{group}" for group in groups)
    con.execute(
        f"""CREATE TABLE events AS SELECT merged.* FROM merged {joins}
        LEFT JOIN opening ON opening.entity = merged.entity WHERE {" OR ".join(matters)}"""
    )
    con.execute("DROP TABLE merged")
