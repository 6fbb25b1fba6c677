"""The server's state in SQLite: events, their labels and their answers. It does not depend on any one model."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from txnflow.errors import ConfigError, DamagedError, FormatError, TransientError, argument
from txnflow.features.periods import NEVER
from txnflow.inference.server.label_revisions import LabelReport, LabelRevision

FORMAT = 2
"""Format 1 lacks `waiting_patches`, and its releases would delete the archive."""
FILE = "state.sqlite"
SIDE_TABLES = "side-tables"
"""The folder with the side tables that the main model serves with."""
SCRATCH = "scratch"
_BATCH_ROWS = 20_000
_TABLES = f"""
    BEGIN;
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE events (
        number INTEGER PRIMARY KEY,  -- in order of arrival
        id TEXT NOT NULL UNIQUE, entity TEXT NOT NULL, time INTEGER NOT NULL, label INTEGER, known_at INTEGER,
        row TEXT NOT NULL,  -- JSON: the columns that are kept
        answer TEXT  -- JSON; null for an event of the history
    );
    CREATE INDEX by_entity ON events (entity);
    CREATE INDEX by_time ON events (time);
    CREATE TABLE waiting (  -- labels whose events have not come
        id TEXT PRIMARY KEY, label INTEGER NOT NULL, known_at INTEGER, since INTEGER NOT NULL
    ) WITHOUT ROWID;
    CREATE INDEX by_since ON waiting (since);
    CREATE TABLE listed (  -- rows of lists of frauds that have been taken, and are no news when they are given again
        known_at INTEGER, id TEXT, PRIMARY KEY (known_at, id)
    ) WITHOUT ROWID;
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
_WAITING_PATCHES = """CREATE TABLE IF NOT EXISTS waiting_patches (  -- targets' labels whose events have not come
    id TEXT PRIMARY KEY, patch TEXT NOT NULL, since INTEGER NOT NULL
) WITHOUT ROWID"""


class Event(NamedTuple):
    number: int
    id: str
    entity: str
    time: int
    label: int | None
    known_at: int | None
    row: dict[str, Any]


class StoredEvent(NamedTuple):
    number: int
    entity: str
    time: int
    revision: LabelRevision
    row: dict[str, Any]
    answer: dict[str, Any] | None

    @property
    def as_sent(self) -> "StoredEvent | None":
        """The event as it was scored, if a history has corrected it since."""
        return self._replace(**self.answer["sent"]) if self.answer and "sent" in self.answer else None


class EventBatch(NamedTuple):
    """The fields of `Event`, by column."""

    number: Sequence[int] = ()
    id: Sequence[str] = ()
    entity: Sequence[str] = ()
    time: Sequence[int] = ()
    label: Sequence[int | None] = ()
    known_at: Sequence[int | None] = ()
    row: Sequence[dict[str, Any]] = ()

    @classmethod
    def of(cls, events: Iterable[Event]) -> "EventBatch":
        return cls(*zip(*events, strict=True))


class ServerState:
    """One connection to the state. Other connections may read while one writes."""

    def __init__(self, folder: Path, create: bool = False) -> None:
        self.folder = folder
        path = folder / FILE
        if not create and not path.exists():
            raise ConfigError(
                f"{folder} holds no server's state. Give the {argument('state')} or the {argument('model')} that it "
                "served with."
            )
        if not path.exists():
            path.touch(0o600)  # SQLite gives its other files the same permissions.
        with self._translating_errors():
            self._sql = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=30)
            stored = self._scalar("PRAGMA user_version")
            if stored > FORMAT:
                raise FormatError(
                    f"{path} has format {stored}, and this txnflow reads up to {FORMAT}. Upgrade txnflow."
                )
            # `checkpoint` copies the write-ahead log into the file, so that no request has to.
            for setting in ("journal_mode = WAL", "synchronous = FULL", "wal_autocheckpoint = 20000"):
                self._sql.execute(f"PRAGMA {setting}")
            self._sql.execute("PRAGMA journal_size_limit = 40000000")
            self._sql.execute("PRAGMA fullfsync = ON")  # On macOS, a plain fsync leaves the data in the disk's cache.
            if not stored:
                self._sql.executescript(_TABLES)

    def upgrade(self) -> None:
        """Bring the state to today's format, as a part of the open transaction."""
        if self._scalar("PRAGMA user_version") < FORMAT:
            for file in self.folder.glob(f"{FILE}*"):
                file.chmod(0o600)
            self._sql.execute(f"PRAGMA user_version = {FORMAT}")
        self._sql.execute(_WAITING_PATCHES)

    def close(self) -> None:
        self._sql.close()

    def transaction(self) -> AbstractContextManager[None]:
        """When it ends, its writes are either all on the disk or all discarded.

        It takes the write lock at once, because SQLite does not wait for that lock in a transaction that has read.
        """
        return self._begin("BEGIN IMMEDIATE")

    def snapshot(self) -> AbstractContextManager[None]:
        """Its reads all see the state as it was at the first of them, and hold up no writer."""
        return self._begin("BEGIN DEFERRED")

    @contextmanager
    def _begin(self, statement: str) -> Iterator[None]:
        with self._translating_errors():
            self._sql.execute(statement)
            with self._sql:
                yield

    def setting(self, name: str, default: Any = None) -> Any:
        value = self._scalar("SELECT value FROM settings WHERE name = ?", name)
        return default if value is None else json.loads(value)

    def set(self, name: str, value: object) -> None:
        self._sql.execute("REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))

    def last_number(self) -> int:
        return self._scalar("SELECT max(number) FROM events") or 0

    def latest_times(self, count: int) -> list[int]:
        """The times of the last events to arrive, in that order. An imported history records its own latest times."""
        last_imported, imported_times = self.setting("times with the history", [0, []])
        query = "SELECT time FROM events WHERE number > ? ORDER BY number DESC LIMIT ?"
        newest_first = [time for (time,) in self._sql.execute(query, [last_imported, count])]
        return [*imported_times, *reversed(newest_first)][-count:]

    def record_latest_times(self, count: int) -> None:
        """Call it after importing a history, whose events count as having arrived in order of time."""
        query = """SELECT * FROM (SELECT time FROM events WHERE answer IS NULL ORDER BY time DESC LIMIT :count)
            UNION ALL SELECT * FROM (SELECT time FROM events WHERE answer NOT NULL ORDER BY number DESC LIMIT :count)"""
        times = sorted(time for (time,) in self._sql.execute(query, {"count": count}))
        self.set("times with the history", [self.last_number(), times[-count:]])

    def find(self, id: str) -> StoredEvent | None:
        query = "SELECT number, entity, time, label, known_at, row, answer FROM events WHERE id = ?"
        found = self._sql.execute(query, [id]).fetchone()
        if found is None:
            return None
        number, entity, time, label, known_at, row, answer = found
        revision = LabelRevision(label, known_at)
        return StoredEvent(number, entity, time, revision, from_json(row), from_json(answer) if answer else None)

    def add(self, events: Iterable[Event], answers: Iterable[dict[str, Any]]) -> None:
        """An event replaces the event of the history that has its id."""
        pairs = zip(events, answers, strict=True)
        rows = ((*event[:-1], _as_json(event.row), _as_json(answer)) for event, answer in pairs)
        self._sql.executemany("REPLACE INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def add_history(self, events: Iterable[tuple[str, str, int, int | None, str]]) -> None:
        """An event that is already stored takes these values. It keeps its answer, and any label that was reported."""
        self._sql.execute("PRAGMA cache_size = -200000")
        self._sql.executemany(
            """INSERT INTO events (id, entity, time, label, row) VALUES (?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
            SET entity = excluded.entity, time = excluded.time, row = json_patch(row, excluded.row),
                label = iif(known_at IS NULL, coalesce(excluded.label, label), label)""",
            events,
        )
        self._sql.execute("PRAGMA cache_size = -20000")

    def ids_between(self, after: int, until: int) -> list[str]:
        """Those of the events of a history that the server has not scored."""
        query = "SELECT id FROM events WHERE time > ? AND time <= ? AND answer IS NULL"
        return [id for (id,) in self._sql.execute(query, [after, until])]

    def scored_among(self, ids: list[str]) -> list[str]:
        query = "SELECT id FROM events WHERE id IN (SELECT value FROM json_each(?)) AND answer NOT NULL"
        return [id for (id,) in self._sql.execute(query, [json.dumps(ids)])]

    def remove(self, ids: list[str]) -> None:
        """A label that was reported for one of these events waits for it again."""
        chosen = "id IN (SELECT value FROM json_each(?))"
        reported = f"SELECT id, label, known_at, time FROM events WHERE {chosen} AND known_at NOT NULL"
        self._sql.execute(f"REPLACE INTO waiting {reported}", [json.dumps(ids)])
        self._sql.execute(f"DELETE FROM events WHERE {chosen}", [json.dumps(ids)])

    def patch_answers(self, patches: Iterable[tuple[int, dict[str, Any]]]) -> None:
        query = "UPDATE events SET answer = json_patch(answer, ?) WHERE number = ?"
        self._sql.executemany(query, ((_as_json(patch), number) for number, patch in patches))

    def relabel(self, number: int, revision: LabelRevision) -> None:
        self._sql.execute("UPDATE events SET label = ?, known_at = ? WHERE number = ?", (*revision, number))

    def add_pending_label(self, id: str, revision: LabelRevision, since: int) -> None:
        self._sql.execute("REPLACE INTO waiting VALUES (?, ?, ?, ?)", (id, *revision, since))

    def pop_pending_label(self, id: str) -> LabelRevision | None:
        row = self._sql.execute("SELECT label, known_at FROM waiting WHERE id = ?", [id]).fetchone()
        if row is None:
            return None
        self._sql.execute("DELETE FROM waiting WHERE id = ?", [id])
        return LabelRevision(*row)

    def pop_matched_labels(self) -> list[LabelReport]:
        """The pending labels whose events have since come with a history."""
        rows = self._sql.execute("SELECT id, waiting.label, waiting.known_at FROM waiting JOIN events USING (id)")
        reports = [(id, LabelRevision(label, known_at)) for id, label, known_at in rows]
        self._sql.executemany("DELETE FROM waiting WHERE id = ?", ([id] for id, _ in reports))
        return reports

    def set_row(self, number: int, row: dict[str, Any]) -> None:
        self._sql.execute("UPDATE events SET row = ? WHERE number = ?", (_as_json(row), number))

    def add_pending_patch(self, id: str, patch: dict[str, Any], since: int) -> None:
        patch = self.pop_pending_patch(id) | patch
        self._sql.execute("INSERT INTO waiting_patches VALUES (?, ?, ?)", (id, _as_json(patch), since))

    def pop_pending_patch(self, id: str) -> dict[str, Any]:
        patch = self._scalar("SELECT patch FROM waiting_patches WHERE id = ?", id)
        if patch is None:
            return {}
        self._sql.execute("DELETE FROM waiting_patches WHERE id = ?", [id])
        return from_json(patch)

    def pop_matched_patches(self) -> list[tuple[str, dict[str, Any]]]:
        """The pending ones whose events have since come with a history."""
        ids = self._sql.execute("SELECT id FROM waiting_patches JOIN events USING (id)").fetchall()
        return [(id, self.pop_pending_patch(id)) for (id,) in ids]

    def record_import(self, id: str, known_at: int | None) -> bool:
        """Note a row of a list of frauds, and return whether it is new."""
        return bool(self._sql.execute("INSERT OR IGNORE INTO listed VALUES (?, ?)", (known_at, id)).rowcount)

    def imported_frauds(self) -> list[tuple[str, int]]:
        return self._sql.execute("SELECT id, known_at FROM listed").fetchall()

    def forget_imports(self, ids: list[str]) -> None:
        self._sql.execute("DELETE FROM listed WHERE id IN (SELECT value FROM json_each(?))", [json.dumps(ids)])

    def frauds(self, since: int) -> list[tuple[str, int, Any]]:
        query = "SELECT id, time, known_at FROM events WHERE label = 1 AND time >= ? ORDER BY number"
        return self._sql.execute(query, [since]).fetchall()

    def event_counts(self, since: int) -> tuple[int, int, int]:
        """How many events are stored, how many of them the server scored, and the earliest time of those."""
        query = "SELECT count(*), count(answer), min(iif(answer IS NULL, NULL, time)) FROM events WHERE time >= ?"
        return self._sql.execute(query, [since]).fetchone()

    def events(self, since: int = -NEVER, entities: list[str] | None = None) -> Iterator[EventBatch]:
        """In order of arrival: the events from `since` on, or else all those of `entities`."""
        condition = ""
        if entities is not None:
            condition = "WHERE entity IN (SELECT value FROM json_each(:entities))"
        elif since > -NEVER:
            condition = "WHERE number IN (SELECT number FROM events WHERE time >= :since)"
        query = f"SELECT number, id, entity, time, label, known_at, row FROM events {condition} ORDER BY number"
        cursor = self._sql.execute(query, {"entities": json.dumps(entities), "since": since})
        while rows := cursor.fetchmany(_BATCH_ROWS):
            batch = EventBatch.of(rows)
            yield batch._replace(row=from_json(f"[{','.join(map(str, batch.row))}]", cache_strings="keys"))

    def entities(self) -> list[str]:
        return [entity for (entity,) in self._sql.execute("SELECT DISTINCT entity FROM events ORDER BY entity")]

    def answers(self, events: EventBatch) -> list[dict[str, Any]]:
        """The answer of an event of the history is empty."""
        query = "SELECT coalesce(answer, '{}') FROM json_each(?) chosen JOIN events ON number = value ORDER BY key"
        return [from_json(answer) for (answer,) in self._sql.execute(query, [json.dumps(events.number)])]

    def oldest_needed(self, watermark: int, look_back: int) -> int:
        """The time that the last event before `watermark` looks back to."""
        last_time = self._scalar("SELECT max(time) FROM events WHERE time <= ?", watermark)
        return -NEVER if last_time is None else last_time - look_back

    def start_of_latest(self, count: int, now: int) -> int:
        """The earliest time among the last `count` events until `now`."""
        query = "SELECT time FROM events WHERE time <= ? ORDER BY time DESC LIMIT 1 OFFSET ?"
        start = self._scalar(query, now, count - 1)
        return -NEVER if start is None else start

    def expire(self, watermark: int, look_back: int, limit: int) -> int:
        """Delete what is older than `look_back`. Return the number of events."""
        oldest = self.oldest_needed(watermark, look_back)
        self._sql.execute("DELETE FROM listed WHERE known_at < ?", [oldest])
        self._sql.execute("DELETE FROM waiting WHERE since < ?", [oldest])
        self._sql.execute("DELETE FROM waiting_patches WHERE since < ?", [oldest])
        query = "DELETE FROM events WHERE number IN (SELECT number FROM events WHERE time < ? LIMIT ?)"
        return self._sql.execute(query, (oldest, limit)).rowcount

    @property
    def changes(self) -> int:
        """How many rows this connection has written."""
        return self._sql.total_changes

    def checkpoint(self) -> None:
        with self._translating_errors():
            self._sql.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _scalar(self, query: str, *values: object) -> Any:
        rows = self._sql.execute(query, values).fetchall()
        return rows[0][0] if rows else None

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise TransientError(
                f"Cannot keep the state in {self.folder}: {error}. Nothing was changed. Check that disk and its room."
            ) from error
        except sqlite3.DatabaseError as error:
            raise DamagedError(
                f"{self.folder / FILE} is damaged: {error}. Restore it, or move it away and serve with "
                f"{argument('history')}."
            ) from error


def _as_json(value: dict[str, Any]) -> str:
    return to_json(value, inf_nan_mode="null").decode()
