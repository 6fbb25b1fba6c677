"""What a server keeps, in SQLite: its events, their labels and their answers. It owes nothing to any one model."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from txnflow.errors import ConfigError, DamagedError, FormatError, TransientError

FORMAT = 1
FILE = "state.sqlite"
_ROWS_AT_ONCE = 20_000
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
_EVENT = "number, id, entity, time, label, known_at, row"


class Event(NamedTuple):
    number: int
    id: str
    entity: str
    time: int
    label: int | None
    known_at: int | None
    row: dict[str, Any]


class Kept(NamedTuple):
    number: int
    entity: str
    time: int
    label: int | None
    known_at: int | None
    answer: str | None


class Events(NamedTuple):
    """Several, by column."""

    number: tuple[int, ...]
    id: tuple[str, ...]
    entity: tuple[str, ...]
    time: tuple[int, ...]
    label: tuple[int | None, ...]
    known_at: tuple[int | None, ...]
    row: list[dict[str, Any]]

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Events":
        return cls(*zip(*events, strict=True))

    @classmethod
    def none(cls) -> "Events":
        return cls((), (), (), (), (), (), [])


class State:
    """One connection. Others may read beside the one that writes."""

    def __init__(self, folder: Path, create: bool = False) -> None:
        self.folder, path = folder, folder / FILE
        if not create and not path.exists():
            raise ConfigError(f"{folder} holds no server's state. Give the --state or the --model that it served with.")
        with self._failing():
            self._sql = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=30)
            if (found := self._one("PRAGMA user_version")) > FORMAT:
                raise FormatError(f"{path} has format {found}, and this txnflow reads up to {FORMAT}. Upgrade txnflow.")
            # `tidy` copies the log into the file, so that no request has to.
            for setting in ("journal_mode = WAL", "synchronous = FULL", "wal_autocheckpoint = 20000"):
                self._sql.execute(f"PRAGMA {setting}")
            self._sql.execute("PRAGMA journal_size_limit = 16000000")
            if not found:
                self._sql.executescript(_TABLES)

    def close(self) -> None:
        self._sql.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """What it writes is on the disk when it ends, or else not at all."""
        with self._failing():
            self._sql.execute("BEGIN")
            with self._sql:
                yield

    def setting(self, name: str, default: Any = None) -> Any:
        found = self._one("SELECT value FROM settings WHERE name = ?", name)
        return default if found is None else json.loads(found)

    def set(self, name: str, value: object) -> None:
        self._sql.execute("REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))

    def last_number(self) -> int:
        return self._one("SELECT max(number) FROM events") or 0

    def latest_times(self, count: int) -> list[int]:
        """Of the last events to arrive, in that order. A history's count as the latest that were there with it."""
        last, earlier = self.setting("times with the history", [0, []])
        found = self._sql.execute(
            "SELECT time FROM events WHERE number > ? ORDER BY number DESC LIMIT ?", [last, count]
        )
        return [*earlier, *reversed([time for (time,) in found])][-count:]

    def find(self, id: str) -> Kept | None:
        query = "SELECT number, entity, time, label, known_at, answer FROM events WHERE id = ?"
        return Kept(*found) if (found := self._sql.execute(query, [id]).fetchone()) else None

    def add(self, events: Iterable[Event], answers: Iterable[dict[str, Any]]) -> None:
        """Each takes the place of an event of the history with its id."""
        rows = (
            (*event[:-1], *map(_as_json, (event.row, answer))) for event, answer in zip(events, answers, strict=True)
        )
        self._sql.executemany("REPLACE INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def add_history(self, events: Iterable[tuple[str, str, int, int | None, str]]) -> None:
        """Each is an id, an entity, a time, a label and a row's JSON. One that is there gains what it lacked,
        and the newer label unless its own was reported apart from it.
        """
        self._sql.execute("PRAGMA cache_size = -200000")
        self._sql.executemany(
            """INSERT INTO events (id, entity, time, label, row) VALUES (?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
            SET label = iif(known_at IS NULL, coalesce(excluded.label, label), label),
                row = json_patch(excluded.row, row)""",
            events,
        )
        self._sql.execute("PRAGMA cache_size = -20000")

    def add_to_answers(self, additions: Iterable[tuple[int, dict[str, Any]]]) -> None:
        query = "UPDATE events SET answer = json_patch(answer, ?) WHERE number = ?"
        self._sql.executemany(query, ((_as_json(more), number) for number, more in additions))

    def relabel(self, number: int, label: int | None, known_at: int | None) -> None:
        self._sql.execute("UPDATE events SET label = ?, known_at = ? WHERE number = ?", (label, known_at, number))

    def wait(self, id: str, label: int | None, known_at: int | None, since: int) -> None:
        self._sql.execute("REPLACE INTO waiting VALUES (?, ?, ?, ?)", (id, label, known_at, since))

    def take_waiting(self, id: str) -> tuple[int, int | None] | None:
        if found := self._sql.execute("SELECT label, known_at FROM waiting WHERE id = ?", [id]).fetchone():
            self._sql.execute("DELETE FROM waiting WHERE id = ?", [id])
        return found

    def knows_a_fraud(self) -> bool:
        return bool(self._one("SELECT 1 FROM events WHERE label = 1 LIMIT 1"))

    def is_news(self, id: str, known_at: int) -> bool:
        return bool(self._sql.execute("INSERT OR IGNORE INTO listed VALUES (?, ?)", (known_at, id)).rowcount)

    def no_longer_waiting(self) -> list[str]:
        return [id for (id,) in self._sql.execute("SELECT id FROM waiting JOIN events USING (id)")]

    def events(self, entities: list[str] | None = None) -> Iterator[Events]:
        """In order of arrival, some at a time."""
        whose = "" if entities is None else "WHERE entity IN (SELECT value FROM json_each(?))"
        found = self._sql.execute(
            f"SELECT {_EVENT} FROM events {whose} ORDER BY number", [json.dumps(entities)] * bool(whose)
        )
        while rows := found.fetchmany(_ROWS_AT_ONCE):
            events = Events.of(rows)
            yield events._replace(row=from_json(f"[{','.join(map(str, events.row))}]", cache_strings="keys"))

    def answers(self, first: int, last: int) -> list[dict[str, Any]]:
        query = "SELECT coalesce(answer, '{}') FROM events WHERE number BETWEEN ? AND ? ORDER BY number"
        return [from_json(answer) for (answer,) in self._sql.execute(query, (first, last))]

    def expire(self, settled: int, reach: int, most: int) -> int:
        """What is out of reach of the last event before `settled`."""
        if (last := self._one("SELECT max(time) FROM events WHERE time <= ?", settled)) is None:
            return 0
        self._sql.execute("DELETE FROM listed WHERE known_at < ?", [before := last - reach])
        self._sql.execute("DELETE FROM waiting WHERE since < ?", [before])
        query = "DELETE FROM events WHERE number IN (SELECT number FROM events WHERE time < ? LIMIT ?)"
        return self._sql.execute(query, (before, most)).rowcount

    def tidy(self) -> None:
        with self._failing():
            self._sql.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _one(self, query: str, *values: object) -> Any:
        return (self._sql.execute(query, values).fetchall() or [[None]])[0][0]

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise TransientError(
                f"Cannot keep the state in {self.folder}: {error}. Nothing was changed. Check that disk and its room."
            ) from error
        except sqlite3.DatabaseError as error:
            raise DamagedError(
                f"{self.folder / FILE} is damaged: {error}. Restore it, or move it away and serve with --history."
            ) from error


def _as_json(value: dict[str, Any]) -> str:
    return to_json(value, inf_nan_mode="null").decode()
