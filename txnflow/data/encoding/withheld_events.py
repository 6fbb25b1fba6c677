"""Events that would leak into pretraining: those after a test example that a `part` column puts early."""

from collections.abc import Mapping

from txnflow.data.shards import Shards
from txnflow.features.periods import Periods
from txnflow.features.prepared import WithheldEvents
from txnflow.store.files import digest


def withhold(events: Shards, test_cutoffs: Mapping[str, int], periods: Periods) -> tuple[WithheldEvents, Shards]:
    """Those events, and the others. `test_cutoffs` has each entity's first."""
    con = events.con
    if not test_cutoffs:
        return WithheldEvents(), events
    con.execute(
        "CREATE TABLE tested AS SELECT unnest(?::VARCHAR[]) AS entity, unnest(?::BIGINT[]) AS cutoff",
        [list(test_cutoffs), list(test_cutoffs.values())],
    )
    later = f"JOIN {events.broadcast('FROM tested')} tested ON tested.entity = events.entity AND time >= cutoff"
    first_times = events.between(end=periods.test_start).map(
        f"SELECT entity, min(time) AS time FROM events SEMI {later} GROUP BY entity"
    )
    entities = events.between(end=periods.test_end).shuffle(
        "SELECT DISTINCT entity, hash(entity) AS hashed FROM events", "SELECT DISTINCT entity FROM events"
    )
    rows = con.execute(
        f"""SELECT number, entity, since FROM (SELECT entity, min(time) AS since FROM {first_times} GROUP BY entity)
        JOIN (SELECT entity, row_number() OVER (ORDER BY entity) - 1 AS number FROM {entities}) USING (entity)
        ORDER BY number"""
    ).fetchall()
    withheld = WithheldEvents()
    if rows:
        numbers, names, since = map(list, zip(*rows, strict=True))
        withheld = WithheldEvents(entities=numbers, since=since, digest=digest([names, since])[:16])
    return withheld, events.select(f"FROM events ANTI {later}")
