"""Events that the backbone must not learn from: those after a test example that a `part` column puts early."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from txnflow.training.config import Config
from txnflow.training.features.periods import NEVER, Periods, time_of
from txnflow.training.features.prepared import Withheld
from txnflow.training.sources.database import Connection, connect
from txnflow.training.sources.examples import load_examples
from txnflow.training.sources.pieces import Pieces
from txnflow.training.sources.source import Files
from txnflow.training.sources.table import BadRows
from txnflow.training.store.files import digest


def early_tests(config: Config, con: Connection | None = None) -> list[tuple[str, int]]:
    """Each entity's first test cutoff, where that may be before the test period. Only label files are read."""
    data, start = config.data, config.split.test_start
    start = NEVER if start is None else time_of(start, data.time_unit, "split.test_start")
    earliest: dict[str, int] = {}
    with ExitStack() as stack:
        for name, target in config.targets.items():
            if not (target.labels and target.labels.part and target.labels.cutoff):
                continue
            if con is None:
                scratch = Path(stack.enter_context(TemporaryDirectory(prefix="txnflow-")))
                con = stack.enter_context(connect(scratch, config.runtime.memory_bytes, 1))
            load_examples(con, Files(target.labels.path), data, name, target, BadRows(data.on_bad_rows == "skip", None))
            query = "SELECT entity, cutoff FROM listed WHERE part = 2 AND answer IS NOT NULL AND cutoff < ?"
            for entity, cutoff in con.execute(query, [start]).fetchall():
                earliest[entity] = min(cutoff, earliest.get(entity, NEVER))
            con.execute("DROP TABLE listed")
    return sorted(earliest.items())


def withhold(events: Pieces, config: Config, periods: Periods) -> tuple[Withheld, Pieces]:
    """Those, and the other events."""
    con = events.con
    if not (tests := early_tests(config, con)):
        return Withheld(), events
    con.execute(
        "CREATE TABLE tested AS SELECT unnest(?::VARCHAR[]) AS entity, unnest(?::BIGINT[]) AS cutoff",
        [[entity for entity, _ in tests], [cutoff for _, cutoff in tests]],
    )
    later = f"JOIN {events.shared('FROM tested')} tested ON tested.entity = events.entity AND time >= cutoff"
    firsts = events.between(end=periods.test_start).each(
        f"SELECT entity, min(time) AS time FROM events SEMI {later} GROUP BY entity"
    )
    entities = events.between(end=periods.test_end).regrouped(
        "SELECT DISTINCT entity, hash(entity) AS hashed FROM events", "SELECT DISTINCT entity FROM events"
    )
    found = con.execute(
        f"""SELECT number, entity, since FROM (SELECT entity, min(time) AS since FROM {firsts} GROUP BY entity)
        JOIN (SELECT entity, row_number() OVER (ORDER BY entity) - 1 AS number FROM {entities}) USING (entity)
        ORDER BY number"""
    ).fetchall()
    numbers, names, since = (list(column) for column in zip(*found, strict=True)) if found else ([], [], [])
    withheld = Withheld(entities=numbers, since=since, digest=digest([names, since])[:16] if found else "")
    return withheld, events.select(f"FROM events ANTI {later}")
