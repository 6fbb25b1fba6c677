"""The part of the past that can change a score. Only that is encoded, so a day costs the same after any history."""

from txnflow.training.config import Config
from txnflow.training.encoding.encoding import context_spec
from txnflow.training.features.habits import HABIT_EVENTS, HABIT_SPAN
from txnflow.training.features.periods import HOUR, microseconds
from txnflow.training.features.tokenizer import LONGEST_GAP
from txnflow.training.features.windows import FORTNIGHT
from txnflow.training.sources.database import Connection


def history_needed(config: Config) -> int:
    """No event further back than this before another changes its score."""
    own = max(FORTNIGHT + microseconds(config.model.lookback), HABIT_SPAN) + LONGEST_GAP
    return max(own, context_spec(config.data, config.features).reach)


def select_past(con: Connection, config: Config) -> None:
    """Create `events` from `merged`: the chosen events, and those in their windows, habits or context."""
    spec = context_spec(config.data, config.features)
    groups = ["entity", *(f"p{index}" for index in range(len(config.data.counterparties)))]
    for group in groups:
        con.execute(
            f"""CREATE TABLE span_{group} AS SELECT {group}, min(time) AS first, max(time) AS last,
                min(time) - (min(time) % {FORTNIGHT} + {FORTNIGHT}) % {FORTNIGHT} AS fortnight
            FROM merged WHERE position >= 0 AND {group} IS NOT NULL GROUP BY {group}"""
        )
    # Windows and habits take at most this many events from before the fortnight. One more gives the first its gap.
    con.execute(
        """CREATE TABLE opening AS SELECT entity, min(time) AS time FROM (
            SELECT entity, time FROM merged JOIN span_entity USING (entity) WHERE time < fortnight
            QUALIFY row_number() OVER (PARTITION BY entity ORDER BY time DESC) <= ?
        ) GROUP BY entity""",
        [max(config.model.window - config.model.window // 2, HABIT_EVENTS) + 1],
    )
    # Any verdict but a late report of fraud comes after exactly the label delay.
    usual = max(spec.longest, HOUR) + spec.label_delay
    reach = f"CASE WHEN label = 1 THEN {spec.reach} ELSE {usual} END"
    matters = [
        "merged.time BETWEEN coalesce(opening.time, span_entity.fortnight) AND span_entity.last",
        *(f"merged.time BETWEEN span_{group}.first - {reach} AND span_{group}.last" for group in groups),
    ]
    joins = " ".join(f"LEFT JOIN span_{group} ON span_{group}.{group} = merged.{group}" for group in groups)
    con.execute(
        f"""CREATE TABLE events AS SELECT merged.* FROM merged {joins}
        LEFT JOIN opening ON opening.entity = merged.entity WHERE {" OR ".join(matters)}"""
    )
    con.execute("DROP TABLE merged")
