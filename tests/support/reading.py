"""Reading a few lines of text, or any file, into events."""

from datetime import datetime, timedelta

from txnflow.config.data import DataConfig
from txnflow.data.database import connect
from txnflow.data.events import load_events


def read(path, *, threads=1, rejects=None, scoring=False, formats=None, **settings):
    """The `EventTable` and the events as dicts. By default the columns are `card` and `time`."""
    data = DataConfig(**{"path": str(path), "entity": "card", "time": "time"} | settings)
    scratch = next(folder for folder in path.parents if folder.is_dir()) / ".scratch"
    with connect(scratch, 1_000_000_000, threads) as con:
        loaded = load_events(con, data, rejects, scoring=scoring, formats=formats)
        result = con.execute("FROM events ORDER BY position")
        names = [column[0] for column in result.description]
        return loaded, [dict(zip(names, row, strict=True)) for row in result.fetchall()]


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def column(events, name):
    return [event[name] for event in events]


def micros(iso):
    return (datetime.fromisoformat(iso) - datetime(1970, 1, 1)) // timedelta(microseconds=1)
