"""The server's state in SQLite: events, their labels and their answers. It does not depend on any one model."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from txnflow.errors import ConfigError, DamagedError, FormatError, TransientError, argument
from txnflow.features.periods import NEVER
from txnflow.inference.server.label_revisions import LabelReport, LabelRevision

FORMAT = 1
FILE = "state.sqlite"
_BATCH_ROWS = 20_000
_TABLES = f"""
    BEGIN;
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE events (
        number INTEGER PRIMARY KEY,  -- in order of arrival
        id TEXT NOT NULL UNIQUE, entity TEXT NOT NULL, time INTEGER NOT NULL, label INTEGER, known_at INTEGER,
        row TEXT NOT NULL,  -- JSON: every column that it came with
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
    answer: str | None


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
            self._sql.execute("PRAGMA journal_size_limit = 16000000")
            if not stored:
                self._sql.executescript(_TABLES)

    def close(self) -> None:
        self._sql.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """When it ends, its writes are either all on the disk or all discarded."""
        with self._translating_errors():
            self._sql.execute("BEGIN")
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

    def find(self, id: str) -> StoredEvent | None:
        query = "SELECT number, entity, time, label, known_at, answer FROM events WHERE id = ?"
        row = self._sql.execute(query, [id]).fetchone()
        if row is None:
            return None
        number, entity, time, label, known_at, answer = row
        return StoredEvent(number, entity, time, LabelRevision(label, known_at), answer)

    def add(self, events: Iterable[Event], answers: Iterable[dict[str, Any]]) -> None:
        """An event replaces the event of the history that has its id."""
        pairs = zip(events, answers, strict=True)
        rows = ((*event[:-1], _as_json(event.row), _as_json(answer)) for event, answer in pairs)
        self._sql.executemany("REPLACE INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def add_history(self, events: Iterable[tuple[str, str, int, int | None, str]]) -> None:
        """An event that is already stored gains the columns that it lacked, and the label unless one was reported."""
        self._sql.execute("PRAGMA cache_size = -200000")
        self._sql.executemany(
            """INSERT INTO events (id, entity, time, label, row) VALUES (?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
            SET label = iif(known_at IS NULL, coalesce(excluded.label, label), label),
                row = json_patch(excluded.row, row)""",
            events,
        )
        self._sql.execute("PRAGMA cache_size = -20000")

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

    def record_import(self, id: str, known_at: int | None) -> bool:
        """Note a row of a list of frauds, and return whether it is new."""
        return bool(self._sql.execute("INSERT OR IGNORE INTO listed VALUES (?, ?)", (known_at, id)).rowcount)

    def has_fraud(self) -> bool:
        return bool(self._scalar("SELECT 1 FROM events WHERE label = 1 LIMIT 1"))

    def frauds(self) -> list[tuple[str, int, Any]]:
        return self._sql.execute("SELECT id, time, known_at FROM events WHERE label = 1 ORDER BY number").fetchall()

    def event_counts(self) -> tuple[int, int, int]:
        """How many events are stored, how many of them the server scored, and the earliest time of those."""
        query = "SELECT count(*), count(answer), min(iif(answer IS NULL, NULL, time)) FROM events"
        return self._sql.execute(query).fetchone()

    def events(self, entities: list[str] | None = None, since: int | None = None) -> Iterator[EventBatch]:
        """In order of arrival: the events of `entities`, or else those from `since` on, or else all."""
        condition = ""
        if entities is not None:
            condition = "WHERE entity IN (SELECT value FROM json_each(:entities))"
        elif since is not None:
            condition = "WHERE number IN (SELECT number FROM events WHERE time >= :since)"
        query = f"SELECT number, id, entity, time, label, known_at, row FROM events {condition} ORDER BY number"
        cursor = self._sql.execute(query, {"entities": json.dumps(entities), "since": since})
        while rows := cursor.fetchmany(_BATCH_ROWS):
            batch = EventBatch.of(rows)
            yield batch._replace(row=from_json(f"[{','.join(map(str, batch.row))}]", cache_strings="keys"))

    def answers(self, events: EventBatch) -> list[dict[str, Any]]:
        """The events must be consecutive. The answer of an event of the history is empty."""
        query = "SELECT coalesce(answer, '{}') FROM events WHERE number BETWEEN ? AND ? ORDER BY number"
        return [from_json(answer) for (answer,) in self._sql.execute(query, (events.number[0], events.number[-1]))]

    def oldest_needed(self, watermark: int, look_back: int) -> int:
        """The time that the last event before `watermark` looks back to."""
        last_time = self._scalar("SELECT max(time) FROM events WHERE time <= ?", watermark)
        return -NEVER if last_time is None else last_time - look_back

    def expire(self, watermark: int, look_back: int, limit: int) -> int:
        """Delete what is no longer needed. Return the number of events."""
        oldest = self.oldest_needed(watermark, look_back)
        self._sql.execute("DELETE FROM listed WHERE known_at < ?", [oldest])
        self._sql.execute("DELETE FROM waiting WHERE since < ?", [oldest])
        query = "DELETE FROM events WHERE number IN (SELECT number FROM events WHERE time < ? LIMIT ?)"
        return self._sql.execute(query, (oldest, limit)).rowcount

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
