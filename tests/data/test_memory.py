"""A table in memory reads exactly as it does from a Parquet file."""

import uuid
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from txnflow.config.data import DataConfig
from txnflow.data.database import connect
from txnflow.data.events import load_events
from txnflow.data.sources.source import Files, InMemory
from txnflow.errors import DataError

MOMENTS = [datetime(2024, 3, 1, 12, 30, 5), datetime(2024, 7, 2)]
NUMBERS = [pa.int8(), pa.uint64(), pa.float16(), pa.float32(), pa.float64(), pa.decimal128(9, 2), pa.decimal256(50, 2)]
COLUMNS = [
    *(pa.array([7, 100], pa.int8()).cast(kind) for kind in NUMBERS),
    *(pa.array(["007", "1,5"], kind) for kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary())),
    *(pa.array(MOMENTS, pa.timestamp(unit, zone)) for unit in ("s", "ms", "us", "ns") for zone in (None, "Asia/Tokyo")),
    *(pa.array([date(2024, 3, 1), None], kind) for kind in (pa.date32(), pa.date64())),
    *(pa.array([time(12, 30), None], kind) for kind in (pa.time32("s"), pa.time64("us"), pa.time64("ns"))),
    *(pa.array([0.1, float("nan")], kind) for kind in (pa.float32(), pa.float64())),
    pa.array([Decimal("12.50"), None]),
    pa.array([True, False]),
    pa.array([timedelta(seconds=90), None]),
    pa.array([uuid.UUID(int=5).bytes, None], pa.uuid()),
    pa.array(["b", "a"]).dictionary_encode(),
    pa.nulls(2),
    pa.array([[1], [2]], pa.list_(pa.field("element", pa.int64()))),
]


def outcome(tmp_path, source, settings):
    data = DataConfig(**{"path": "unread", "entity": "card", "time": "day"} | settings)
    with connect(tmp_path, 1_000_000_000, 1) as con:
        try:
            loaded = load_events(con, data, None, given=source, scoring=True)
        except DataError as error:
            return str(error)
        return con.execute("FROM events ORDER BY position").fetchall(), loaded.warnings, loaded.formats


def both(tmp_path, table, **settings):
    pq.write_table(table, tmp_path / "data")
    return [outcome(tmp_path, source, settings) for source in (InMemory("data", table), Files(str(tmp_path / "data")))]


@pytest.mark.parametrize("values", COLUMNS, ids=lambda values: str(values.type))
def test_every_type_in_every_role(tmp_path, values):
    table = pa.table({"card": [1, 2], "day": MOMENTS, "x": values})
    for role in ("categorical", "amount", "time"):
        in_memory, from_file = both(tmp_path, table, **{role: "x"})
        assert in_memory == from_file, role


def test_columns_are_found_and_missed_as_in_a_file(tmp_path):
    table = pa.table({"Card": [1, 2], "day": MOMENTS, "shop": [{"town": "Ulm"}, None]})
    in_memory, from_file = both(tmp_path, table, categorical="shop.town", label="fraud")
    assert in_memory == from_file
    assert [row[4] for row in in_memory[0]] == ["Ulm", None]
    in_memory, from_file = both(tmp_path, table, amount="sum")
    assert in_memory == from_file
    assert 'no column "sum"' in in_memory
    assert outcome(tmp_path, InMemory("data", pa.table({})), {})[:2] == ([], ["data is empty."])


def test_nanoseconds_with_a_zone_and_nan_that_the_statistics_hide_read_rightly(tmp_path):
    day = pa.array([1_709_296_205_000_001_999, 0], pa.timestamp("ns", "Asia/Tokyo"))
    table = pa.table({"card": [1, 2], "day": day, "x": pa.array([0.1, float("nan")], pa.float32())})
    for rows, _, _ in both(tmp_path, table, amount="x", timezone="Europe/Paris"):
        assert [row[3:5] for row in rows] == [(1_709_296_205_000_001, 0.1), (0, None)]
