"""Reading a Scorer's answers and its state."""

import sqlite3
from contextlib import closing
from datetime import datetime, timedelta


def scores(answer):
    return [own["score"] for own in answer["scores"]]


def kept(folder):
    with closing(sqlite3.connect(folder / "state.sqlite")) as sql:
        return sql.execute("SELECT count(*) FROM events").fetchone()[0]


def moved(event, days):
    """A new event, this many days later."""
    time = datetime.fromisoformat(event["time"]) + timedelta(days=days)
    return event | {"id": f"{days}:{event['id']}", "time": time.isoformat()}
