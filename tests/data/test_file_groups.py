"""Tasks that each read a group of the files give what one reader of them all does, faults and warnings included."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from support.cutting import cut_small
from support.reading import read, write
from txnflow.config import Config
from txnflow.config.data import DataConfig
from txnflow.data.database import connect
from txnflow.data.distributed_query import distributed_queries
from txnflow.data.encoding.fitted_encoders import quantiles
from txnflow.data.ingest import ingest
from txnflow.data.ingested import open_events
from txnflow.data.shards import Shard, Shards
from txnflow.errors import DataError
from txnflow.store.executors import Executor

HEADER = "id;card;time;amount"


def in_file_groups(path, rejects, **settings):
    data = DataConfig(**{"path": str(path), "entity": "card", "time": "time"} | settings)
    folder = Path(tempfile.mkdtemp(prefix=".stage", dir=path.parent))
    with connect(folder, 10**9, 1) as con, distributed_queries(con, Executor(2, 10**9), folder) as runner:
        ingest(runner, Config(data=data), folder)
        loaded = open_events(con, runner, folder, data)
        if (folder / "bad_rows.csv").exists():
            shutil.copyfile(folder / "bad_rows.csv", rejects)
        found = con.sql(f"FROM {loaded.events.map('FROM events')} ORDER BY position")
        return loaded, [dict(zip(found.columns, row, strict=True)) for row in found.fetchall()]


def outcome(reader, path, **settings):
    rejects = path.parent / f"{reader.__name__}.csv"
    try:
        loaded, events = reader(path, rejects=rejects, **settings)
    except DataError as error:
        return str(error)
    joins = [join.model_dump() for join in loaded.joins]  # as they are stored
    return replace(loaded, events=None, joins=joins), events, rejects.exists() and rejects.read_text()


def csvs(*files):
    return {f"{number}.csv": [HEADER, *lines] for number, lines in enumerate(files)}


CASES = {
    "a later file settles the dates and the decimals": (
        csvs(["1;a;01/02/2024;1.234"], [], ["2;b;13/02/2024;7,5"]),
        "1234.0",
    ),
    "the files disagree on decimals": (csvs(["1;a;2024-01-01;1.5"], ["2;b;2024-01-02;7,5"]), '"7,5" (1.csv line 2)'),
    "the files disagree on dates": (csvs(["1;a;13/02/2024;1"], ["2;b;02/14/2024;7"]), "1.csv line 2"),
    "an id is in two files": (
        csvs(["1;a;2024-01-01;1", "5;a;2024-01-01;1"], ["3;b;2024-01-02;7", "", "5;b;2024-01-02;7"]),
        '1.csv line 4: the id "5" in column "id" is a duplicate of 0.csv line 3',
    ),
    "an id is twice in one file": (csvs(["1;a;2024-01-01;1"], ["3;b;2024-01-02;7", "3;b;2024-01-02;7"]), "duplicate"),
    "bad rows": (
        csvs(["1;a;2024-01-01;1"], ["2;b;2024-01-02;7", "3;b;never;1"], ["4;;2024-01-02;x"]),
        "2 rows are bad",
    ),
    "two spellings of a card": (csvs(["1;007;2024-01-01;1"], ["2;7;2024-01-02;7"]), "in two ways"),
    "no rows": (csvs([], []), "no rows"),
    "one file lacks a column": (csvs(["1;a;2024-01-01;1"]) | {"1.csv": ["id,card,time", "2,a,2024-01-02"]}, "1.csv"),
    "one JSON file lacks a key": (
        {
            f"{number}.jsonl": [json.dumps({"id": number, "card": "a", "time": "2024-01-01"} | own)]
            for number, own in enumerate([{}, {"amount": 2.5}])
        },
        "2.5",
    ),
    "all JSON files lack a key": (
        {f"{number}.jsonl": [json.dumps({"id": number, "card": "a", "time": "2024-01-01"})] for number in (0, 1)},
        "data.amount",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_what_only_several_files_together_show(tmp_path, monkeypatch, case):
    cut_small(monkeypatch, 1)
    files, expected = CASES[case]
    for name, lines in files.items():
        write(tmp_path / "table" / name, *lines)
    for on_bad_rows in ("skip", "error") if case == "bad rows" else ("error",):
        settings = {"id": "id", "amount": "amount", "on_bad_rows": on_bad_rows}
        found = outcome(in_file_groups, tmp_path / "table", **settings)
        assert found == outcome(read, tmp_path / "table", **settings)
    assert expected in str(found)


def test_formats_of_every_kind_with_folders_as_columns_a_side_table_and_a_label_file(tmp_path, monkeypatch):
    cut_small(monkeypatch, 4)
    rows = pa.table({"id": range(40), "card": [f"c{n % 5}" for n in range(40)], "time": ["2024-01-05"] * 40})
    (folder := tmp_path / "table" / "land=NA").mkdir(parents=True)
    pq.write_table(rows[:3], folder / "a.parquet")
    pq.write_table(rows[3:25], folder / "b.parquet", row_group_size=3)
    pyarrow.feather.write_feather(rows[25:37], folder / "c.arrow")
    (folder / "d.csv").write_bytes("id,card,time\n37,Zoë,2024-01-06\n38,c1,2024-01-06\n".encode("cp1252"))
    pq.write_table(rows[39:], folder / "e.parquet")
    settings = {
        "id": "id",
        "categorical": ["land", "tier"],
        "joins": [
            {
                "path": str(write(tmp_path / "cards.csv", "card,tier", "c1,gold", "c2,tin")),
                "key": "card",
                "static": True,
            }
        ],
        "label_file": {"path": str(write(tmp_path / "frauds.csv", "id,known_at", "4,2024-01-09", "038,2024-01-09"))},
    }
    loaded, events, _ = found = outcome(in_file_groups, tmp_path / "table", **settings)
    assert found == outcome(read, tmp_path / "table", **settings)
    assert [event["id"] for event in events] == list(map(str, range(40)))
    assert [event["id"] for event in events if event["label"]] == ["4"]
    assert any('"038" for "38"' in warning for warning in loaded.warnings)


@pytest.mark.parametrize("kind", ["cents", "mostly zero", "far from zero", "wild", "one value"])
def test_quantiles_over_pieces_are_exact(tmp_path, kind):
    random, shares = np.random.default_rng(0), [0, 0.01, 0.25, 0.5, 0.5, 0.999, 1]
    values = {
        "cents": random.lognormal(3, 1, 3000).round(2),
        "mostly zero": random.normal(size=3000) * (random.random(3000) < 0.05),
        "far from zero": 1.7e15 + random.integers(100, size=3000),
        "wild": random.choice([-1, 1], 3000) * 10 ** random.uniform(-300, 19, 3000),
        "one value": np.full(3000, -2.5),
    }[kind]
    with connect(tmp_path, 10**9, 1) as con, distributed_queries(con, Executor(1, 10**9), tmp_path) as runner:
        con.register("given", pa.table({"n": [*values, None], "part": [*np.sort(random.integers(3, size=3000)), 3]}))
        shards = [Shard(f"FROM {runner.broadcast(f'FROM given WHERE part = {part}')}") for part in range(4)]
        found = quantiles(Shards(con, shards, runner), "n", shares)
    assert found == np.sort(values)[[min(int(share * 3000), 2999) for share in shares]].tolist()


def test_the_latest_row_of_an_id_may_be_in_any_file_and_a_filter_may_empty_one(tmp_path, monkeypatch):
    cut_small(monkeypatch, 1)
    files = csvs(["1;a;2024-01-01;1", "2;a;2024-01-02;2"], ["2;guest;2024-01-02;2"], ["1;a;2024-01-01;5"])
    for name, lines in files.items():
        write(tmp_path / "table" / name, *lines)
    settings = {"id": "id", "amount": "amount", "on_repeated_ids": "latest", "where": {"card": {"not": "guest"}}}
    loaded, events = in_file_groups(tmp_path / "table", None, **settings)
    assert ([event["n0"] for event in events], loaded.superseded, loaded.filtered) == ([5], 2, 1)
