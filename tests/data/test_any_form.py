import duckdb
import pytest

from support.cases import slow_after
from support.forms import SETTINGS, make_rows, write_clean, write_form
from support.reading import micros, read
from support.stages import run_here
from txnflow.config.data import DataConfig
from txnflow.config.loading import parse_config
from txnflow.data.database import connect, one
from txnflow.data.events import load_events
from txnflow.store.home import Home

ROWS = make_rows()


def text(value):
    return None if value is None else str(value)


EVENTS = [
    {
        "position": position,
        "id": str(row["txn id"]),
        "entity": str(row["card"]),
        "time": micros(row["time"].isoformat()),
        "n0": None if row["amount"] is None else float(row["amount"]),
        "c0": row["city"],
        "c1": row["zip"],
        "p0": text(row["merchant"]),
        "label": row["fraud"],
        "known_at": None,
    }
    for position, row in enumerate(ROWS)
]


@pytest.mark.parametrize("seed", slow_after(8, range(16)))
def test_any_form_of_a_table_gives_its_events(tmp_path, seed):
    loaded, events = read(write_form(tmp_path / "a [copy]", ROWS, seed), threads=1 + seed % 4, **SETTINGS)
    assert events == EVENTS
    assert loaded.integer_ids


def prepared_bytes(folder, path, threads):
    settings = {"data": {"path": str(path), **SETTINGS}, "runtime": {"threads": threads}}
    prepared = run_here(Home(folder), parse_config(settings), until="prepare")["prepare"].path
    # These say where the events came from.
    provenance = {"manifest.json", "summary.json", "stage.log", "config.yaml", "config.json"}
    files = (file for file in prepared.iterdir() if file.is_file() and not file.name.startswith("."))
    return {file.name: file.read_bytes() for file in files if file.name not in provenance}


def test_any_form_at_any_thread_count_gives_the_same_prepared_bytes(tmp_path):
    clean = prepared_bytes(tmp_path / "home", write_clean(tmp_path, ROWS), threads=1)
    assert {"tokenizer.json", "events.parquet"} < set(clean)
    for seed, threads in [(17, 2), (19, 4), (20, 3), (21, 1)]:
        form = write_form(tmp_path / f"form-{seed}", ROWS, seed)
        assert prepared_bytes(tmp_path / f"home-{seed}", form, threads) == clean


def test_positions_follow_the_files_when_threads_share_them(tmp_path):
    for part, suffix in enumerate(["csv", "csv", "parquet", "parquet", "csv"]):
        rows = f"range({part * 130_000}, {(part + 1) * 130_000}) AS numbers(i)"
        duckdb.execute(f"COPY (SELECT i AS card, i AS time FROM {rows}) TO '{tmp_path}/{part}.{suffix}'")
    data = DataConfig(path=str(tmp_path), entity="card", time="time", time_format="us")
    with connect(tmp_path / ".scratch", 1_000_000_000, 4) as con:
        load_events(con, data, None)
        assert one(con, "SELECT count(*), bool_and(position = time) FROM events") == (650_000, True)
