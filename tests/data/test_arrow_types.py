"""Every Arrow type in every role gives the right value or a refusal, in memory as from Parquet and Arrow files."""

import uuid
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.drafts import init
from support.reading import micros
from txnflow.config.data import DataConfig
from txnflow.data.database import connect
from txnflow.data.events import load_events
from txnflow.data.sources.source import Files, InMemory
from txnflow.errors import DataError

NO = "refused"
MOMENT = datetime(2024, 3, 1, 12, 30, 5)
AT, ON = micros("2024-03-01T12:30:05"), micros("2024-03-01")
NUMBERS = [
    *(getattr(pa, f"{sign}int{bits}")() for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(pa.float16(), pa.float32(), pa.float64()),
]
DECIMALS = [pa.decimal32(5, 2), pa.decimal64(12, 2), pa.decimal128(30, 2), pa.decimal256(50, 2)]
TEXTS = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()]
LISTS = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view, lambda kind: pa.list_(kind, 1)]
UNITS = ("s", "ms", "us", "ns")
# A value, and what it is as text, as a number, as a time and as a label.
CASES = [
    *((pa.array([1], pa.int8()).cast(kind), "1", 1, NO, 1) for kind in NUMBERS),
    *((pa.array([Decimal(1)], kind), "1", 1, NO, 1) for kind in DECIMALS),
    *((pa.array(["1"], kind), "1", 1, NO, 1) for kind in (*TEXTS, pa.binary(1))),
    *((pa.array([str(MOMENT)], kind), str(MOMENT), NO, AT, NO) for kind in (pa.string(), pa.binary())),
    *((pa.array([MOMENT], pa.timestamp(unit)), str(MOMENT), NO, AT, NO) for unit in UNITS),
    *((pa.array([MOMENT], pa.timestamp(unit, "UTC")), f"{MOMENT}+00", NO, AT, NO) for unit in UNITS),
    *((pa.array([MOMENT], pa.timestamp("ns", zone)), f"{MOMENT}+00", NO, AT, NO) for zone in ("Asia/Tokyo", "+05:30")),
    *((pa.array([date(2024, 3, 1)], kind), "2024-03-01", NO, ON, NO) for kind in (pa.date32(), pa.date64())),
    *((pa.array([time(12, 30)], pa.time32(unit)), "12:30:00", NO, NO, NO) for unit in UNITS[:2]),
    *((pa.array([time(12, 30)], pa.time64(unit)), "12:30:00", NO, NO, NO) for unit in UNITS[2:]),
    (pa.array([timedelta(seconds=90)], pa.duration("s")), "90", 90, NO, NO),
    (pa.array([timedelta(seconds=90)], pa.duration("ns")), "90000000000", 9e10, NO, NO),
    (pa.array([True]), "true", 1, NO, 1),
    (pa.array([1], pa.bool8()), "1", 1, NO, 1),
    (pa.array(["1"], pa.json_()), "1", 1, NO, 1),
    (pa.array([uuid.UUID(int=5).bytes], pa.uuid()), str(uuid.UUID(int=5)), NO, NO, NO),
    (pa.array([b"\xff\x01"]), "ff01", NO, NO, NO),
    (pa.array(["1"]).dictionary_encode(), "1", 1, NO, 1),
    (pa.array([MOMENT], pa.timestamp("ns", "UTC")).dictionary_encode(), f"{MOMENT}+00", NO, AT, NO),
    (pa.RunEndEncodedArray.from_arrays([1], ["1"]), "1", 1, NO, 1),
    (pa.nulls(1), None, None, NO, None),
    *((pa.array([[1]], kind(pa.int8())), NO, NO, NO, NO) for kind in LISTS),
    (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), NO, NO, NO, NO),
    (pa.array([{"a": 1}]), NO, NO, NO, NO),
    (pa.array([(1, 2, 3)], pa.month_day_nano_interval()), NO, NO, NO, NO),
    (pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])]), NO, NO, NO, NO),
]


def table_of(values):
    return pa.table({"card": ["a"], "day": [MOMENT], "x": values, "y": values})


def sources(tmp_path, table):
    yield InMemory("data", table)
    with pa.ipc.new_file(tmp_path / "t.arrow", table.schema) as writer:
        writer.write_table(table)
    yield Files(str(tmp_path / "t.arrow"))
    kind = table["x"].type
    if not (pa.types.is_union(kind) or pa.types.is_interval(kind) or pa.types.is_run_end_encoded(kind)):
        pq.write_table(table, tmp_path / "t.parquet")
        yield Files(str(tmp_path / "t.parquet"))


def value(con, source, column, **roles):
    con.execute("DROP TABLE IF EXISTS events")
    try:
        load_events(con, DataConfig(**{"path": "unread", "entity": "card", "time": "day"} | roles), None, given=source)
    except DataError as error:
        return NO if '"x"' in str(error) or '"y"' in str(error) else str(error)
    [(found,)] = con.execute(f"SELECT DISTINCT unnest([{column}]) FROM events").fetchall()
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("values", "text", "number", "moment", "label"), CASES, ids=[str(c[0].type) for c in CASES])
def test_every_type_in_every_role(tmp_path, values, text, number, moment, label):
    with connect(tmp_path, 1_000_000_000, 1) as con:
        for source in sources(tmp_path, table_of(values)):
            assert [
                value(con, source, "id, entity", id="x", entity="y"),
                value(con, source, "c0, p0", categorical="x", counterparties="y"),
                value(con, source, "n0, n1", amount="x", numeric="y"),
                value(con, source, "time", time="x"),
                value(con, source, "label", label="x"),
            ] == [text or NO, text, number, moment, label], source.name


def test_init_accounts_for_a_column_of_every_type(tmp_path):
    columns = {f"x{index}": case[0] for index, case in enumerate(CASES)}
    table = pa.table({"card": ["a"], "transaction_time": [MOMENT], **columns})
    with pa.ipc.new_file(tmp_path / "t.arrow", table.schema) as writer:
        writer.write_table(table)
    draft = init(tmp_path / "t.arrow")
    assert {name.partition(".")[0] for name in (*draft.columns(), *draft.left_out)} == {*table.column_names}
