"""Finding files, their formats, their headers, and lines that are no rows."""

import csv
import gzip
import json
import re
from datetime import UTC, datetime
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.reading import column, read, write
from txnflow.config.data import DataConfig
from txnflow.data.database import connect
from txnflow.data.events import load_events
from txnflow.data.file_listing import source_files, unchanged
from txnflow.errors import ConfigError, DataError

DAY = "2024-01-01"


def test_a_folder_gives_its_tables_in_path_order_without_bookkeeping(tmp_path):
    for name in ["b.csv", "a/z.CSV.gz", "a.csv", "_SUCCESS", ".b.csv.crc", "~$c.xlsx", "notes.txt", "_tmp/x.csv"]:
        write(tmp_path / name, "x")
    found = [str(file.relative_to(tmp_path)) for file in source_files(str(tmp_path))]
    assert found == ["a/z.CSV.gz", "a.csv", "b.csv"]
    assert source_files(f"{tmp_path}/*.csv") == [tmp_path / "a.csv", tmp_path / "b.csv"]
    assert source_files(f"{tmp_path}/**/*.csv") == [tmp_path / "a.csv", tmp_path / "b.csv"]


@pytest.mark.parametrize(("name", "cause"), [("no.csv", "does not exist"), ("*.csv", "holds no table")])
def test_a_path_without_files_is_explained(tmp_path, name, cause):
    with pytest.raises(DataError, match=cause):
        source_files(str(tmp_path / name))


@pytest.mark.parametrize("name", ["a.csv", "new.csv"])
def test_a_source_that_changes_while_it_is_read_is_refused(tmp_path, name):
    write(tmp_path / "a.csv", "x")
    with pytest.raises(DataError, match=f"{name} changed while"), unchanged(str(tmp_path)):
        write(tmp_path / name, "longer")
        raise DataError("a line that is only half written")


def test_files_that_may_be_lost_or_read_twice_are_pointed_out(tmp_path):
    for name in ("jan.csv", "jan.tsv", "feb.txt"):
        write(tmp_path / name, "card,time", f"1,{DAY}")
    lost, twice = read(tmp_path)[0].warnings
    assert lost.startswith("feb.txt is not read")
    assert twice.startswith("jan.csv and jan.tsv look like copies")


def test_hive_partitions_are_columns_in_any_format(tmp_path):
    write(tmp_path / "t/time=2024-01-01/shop=a%2Fb/x.csv", "card,n", "1,0")
    write(tmp_path / "t/time=2024-01-02/shop=007/x.jsonl", '{"card": 2}')
    for shop in ["__HIVE_DEFAULT_PARTITION__", "z"]:
        (folder := tmp_path / f"t/time=2024-01-03/shop={shop}").mkdir(parents=True)
        pq.write_table(pa.table({"card": [3]}), folder / "x.parquet")
    _, events = read(tmp_path / "t", categorical="shop")
    assert column(events, "c0") == ["a/b", "007", None, "z"]
    assert [time // 86_400_000_000 - 19722 for time in column(events, "time")] == [1, 2, 3, 3]


@pytest.mark.parametrize(
    ("content", "notes"),
    [
        (f"sep=;\ncard;time;note\n1;{DAY};a,b\n", ["a,b"]),
        (f"card,time,note\n'1',{DAY},'it''s, so'\n", ["it's, so"]),
        (f"card,time,note\n1,{DAY},'t Hoekje\n1,{DAY},Joe's\n", ["'t Hoekje", "Joe's"]),
        (f'card, time, note\n1, {DAY},  "a, b" \n1, {DAY},   "c"\n', ["a, b", "c"]),
        (f'card,time,note\n1,{DAY},"say \\"hi\\", twice"\n1,{DAY},5" disk\n', ['say "hi", twice', '5" disk']),
        (f'card\ttime\tnote\n1\t{DAY}\t"Joe" Diner\n', ['"Joe" Diner']),
        (f"card,time,note\r1,{DAY},a\r\n   \n1,{DAY},b", ["a", "b"]),
        (f"card,time,note\n1,{DAY},a\ncard,time,note\n1,{DAY},b\n", ["a", "b"]),
        (f"\n\nTitle\n\ncard,time,note\n1,{DAY},a\n1,{DAY},b\n", ["a", "b"]),
        (f"card,time,note\n1,{DAY},a,\n1,{DAY},b,\n", ["a", "b"]),
        (f'\n\n"A title\non two lines"\n\n,,Details\ncard,time,note\n1,{DAY},a\n1,{DAY},b\n', ["a", "b"]),
    ],
)
def test_csv_as_it_is_really_written(tmp_path, content, notes):
    (tmp_path / "t.txt").write_bytes(content.encode())
    _, events = read(tmp_path / "t.txt", categorical="note")
    assert [(e["position"], e["entity"], e["c0"]) for e in events] == [(i, "1", n) for i, n in enumerate(notes)]


def test_another_encoding_is_read_when_named_and_doubted_when_not(tmp_path):
    (tmp_path / "t.csv").write_bytes(f"card,time\nЖук,{DAY}\n".encode("cp1251"))
    assert column(read(tmp_path / "t.csv", encoding="cp1251")[1], "entity") == ["Жук"]
    assert "data.encoding" in read(tmp_path / "t.csv")[0].warnings[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize(("plain_rows", "name"), [(0, "é"), (0, "Ångström’s Café €"), (5000, "Müller")])
def test_the_documented_encodings_are_read_however_late_the_first_letter_comes(tmp_path, encoding, plain_rows, name):
    (tmp_path / "t.csv").write_text("time,card\n" + f"{DAY},a\n" * plain_rows + f"{DAY},{name}\n", encoding)
    loaded, events = read(tmp_path / "t.csv")
    assert column(events, "entity") == ["a"] * plain_rows + [name]
    assert len(loaded.warnings) == (encoding == "cp1252")


def test_a_byte_order_mark_outranks_the_setting(tmp_path):
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "t.csv").write_text(f"card,time\nZoë,{DAY}\n", encoding)
        assert column(read(tmp_path / "t.csv", encoding="cp1251")[1], "entity") == ["Zoë"]


def test_files_of_two_encodings_that_were_joined_are_refused_by_line(tmp_path):
    rows = f"Zoë,{DAY}\n" * 5000
    (tmp_path / "t.csv").write_bytes(f"card,time\n{rows}".encode() + rows.encode("cp1252"))
    with pytest.raises(DataError, match=r"t\.csv line 5002 is not valid UTF-8.*data\.encoding"):
        read(tmp_path / "t.csv")


def test_names_with_quotes_and_sql_stay_names(tmp_path):
    names = ['a"; DROP TABLE events; --', "it's <b>", "position", "file_row_number"]
    row = {"card": 1, "time": DAY} | {name: f"{name}!" for name in names}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "it's *.parquet")
    with (tmp_path / "z.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])
    _, events = read(tmp_path, categorical=names)
    assert [[event[f"c{i}"] for i in range(4)] for event in events] == [[f"{name}!" for name in names]] * 2


def test_nested_keys_are_columns(tmp_path):
    row = {"card": {"id": 5}, "time": DAY, "tags": ["x"]}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    write(tmp_path / "b.json", json.dumps([row], indent=2))
    assert column(read(tmp_path / "*.*", entity="card.id")[1], "entity") == ["5", "5"]
    with pytest.raises(DataError, match='"tags" holds list'):
        read(tmp_path / "a.parquet", entity="tags")


def test_a_stored_number_is_never_ambiguous(tmp_path):
    write(tmp_path / "t.jsonl", *(json.dumps({"card": 1, "time": DAY, "x": x}) for x in (1.234, "1.234,5")))
    assert column(read(tmp_path / "t.jsonl", amount="x")[1], "n0") == [1.234, 1234.5]


def test_a_workbook_with_two_tables_needs_its_sheet(tmp_path):
    book = openpyxl.Workbook()
    for title, card in (("March", 7), ("April", 4_000_000_000_000_001)):
        sheet = book.create_sheet(title)
        sheet.append(["card", "time"])
        sheet.append([card, datetime(2024, 1, 1)])
    book["March"]["A2"].number_format = "0000"
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(DataError, match=r'"March", "April".*data.sheet'):
        read(tmp_path / "t.xlsx")
    assert column(read(tmp_path / "t.xlsx", sheet="march")[1], "entity") == ["0007"]
    with pytest.raises(DataError, match=r"t.xlsx row 2: .* has lost digits"):
        read(tmp_path / "t.xlsx", sheet="April")


def test_an_xls_workbook_is_read():
    events = read(Path(__file__).with_name("payments.xls"), amount="amount")[1]
    assert (column(events, "entity"), column(events, "n0")) == (["17850", "007"], [12.5, 3])
    assert column(events, "time")[0] == datetime(2024, 3, 4, 13, 5, tzinfo=UTC).timestamp() * 10**6


@pytest.mark.parametrize("cell", ["=1+1", "#DIV/0!"])
def test_a_cell_without_a_result_is_a_bad_row_wherever_the_table_starts(tmp_path, cell):
    book = openpyxl.Workbook()
    for place, value in {"C3": "card", "D3": "time", "E3": "x", "C4": 7, "D4": DAY, "E4": cell}.items():
        book.active[place] = value
    book.create_sheet("Empty")
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(DataError, match=f't.xlsx row 4: "{re.escape(cell)}" in column "x"'):
        read(tmp_path / "t.xlsx", amount="x")
    book.active["XFD9000"] = "stray"
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(DataError, match="as far as row 9,000 and column 16,384"):
        read(tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no rows"),
        (b"card,time\n", "has no rows"),
        (b"cart,time\n1,2024-01-01\n", r'no column "card", which data.entity names.*Did you mean "cart"'),
        (b"card,Time,TIME\n1,2024-01-01,2024-01-02\n", '2 columns named "time"'),
        (b"1,2024-01-01\n2,2024-01-01\n", "has no header"),
        (b"card,time\n1,2024-01-01\n\n2,2024-01-01,\n", "line 4: .* has 3 values where the header has 2"),
        (b'card,time\n"a\nb",2024-01-01\n,2024-01-01\n', 'line 4: the empty value in column "card"'),
        (b'card,time,x\n1,2024-01-01,"a\n2,2024-01-01,b\n3,2024-01-01,5"\n', "line 2: .*never closed"),
        (b"card,time\n1,2024-01-01\n2", "line 3: .*cut off"),
        (b'{"card": 1, "time": "2024-01-01"}\n\n{"card": 1, "ti', "line 3: .*not a whole JSON object"),
        (gzip.compress(b"card,time\n" + b"1,2024-01-01\n" * 50)[:-6], "cut off or damaged"),
        (b"PAR1" + bytes(100), "cut off or damaged"),
        (b"PK\x03\x04" + bytes(100), "cut off or damaged"),
        (b"\xd0\xcf\x11\xe0" + bytes(100), "not a readable workbook"),
        (bytes(range(256)) * 4, "is not a table"),
        (b"card,time\n1," + b"x" * 2_100_000, "line 2 is longer than the limit of 2,000,000"),
        (b"card,time" + b",x" * 5000, "5,002 columns, and the limit is 4,096"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_explained(tmp_path, content, message):
    (tmp_path / "t.dat").write_bytes(content)
    with pytest.raises(DataError, match=f"(?s)t.dat.*{message}"):
        read(tmp_path / "t.dat")


def test_damage_inside_a_parquet_file_names_the_file(tmp_path):
    pq.write_table(pa.table({"card": range(999), "time": [DAY] * 999}), tmp_path / "t.parquet")
    content = (tmp_path / "t.parquet").read_bytes()
    (tmp_path / "t.parquet").write_bytes(content[:4] + b"\xff" * 200 + content[204:])
    with pytest.raises(DataError, match=r"t.parquet is damaged"):
        read(tmp_path / "t.parquet")


def test_skipped_rows_are_listed_safely_and_keep_their_positions(tmp_path):
    write(tmp_path / "t/a.csv", "card,time,x", f"1,{DAY},1", f"1,{DAY},=cmd()", f'1,"{DAY},2', f"1,{DAY},3")
    table = pa.table({"card": [1, 1], "time": [DAY] * 2, "x": [float("inf"), 4]})
    pq.write_table(table, tmp_path / "t/b.parquet")
    loaded, events = read(tmp_path / "t", amount="x", on_bad_rows="skip", rejects=tmp_path / "bad.csv")
    assert (loaded.rows, loaded.skipped, column(events, "id")) == (3, 3, ["0", "3", "5"])
    assert list(csv.reader((tmp_path / "bad.csv").read_text("utf-8-sig").splitlines())) == [
        ["file", "line", "column", "value", "reason"],
        ["a.csv", "3", "x", "'=cmd()", "is not a number"],
        ["a.csv", "4", "", f'1,"{DAY},2', "has a quote that is never closed, as when a file is cut off"],
        ["b.parquet", "1", "x", "inf", "is infinite"],
    ]


def test_duplicate_ids_name_both_places(tmp_path):
    write(tmp_path / "a.csv", "id,card,time", f"6,1,{DAY}", f"7,1,{DAY}")
    write(tmp_path / "b.csv", "id,card,time", f"7.0,2,{DAY}")
    with pytest.raises(DataError, match=r'b.csv line 2: the id "7" .* duplicate of a.csv line 3'):
        read(tmp_path, id="id", on_bad_rows="skip")


def test_the_label_cannot_become_an_input_under_another_spelling(tmp_path):
    path = write(tmp_path / "t.csv", "card,time,is_fraud", f"1,{DAY},1")
    with pytest.raises(ConfigError, match="would reach the model"):
        read(path, label="Is Fraud", categorical="is_fraud")


def test_scoring_reads_several_tables_with_or_without_labels(tmp_path):
    write(tmp_path / "history.csv", "card,time,fraud", f"1,{DAY},1")
    write(tmp_path / "today.csv", "card,time", f"1,{DAY}")
    write(tmp_path / "quiet.csv", "card,time")
    with connect(tmp_path, 1_000_000_000, 1) as con:
        for name, labels in {"history": [(1,)], "today": [(None,)], "quiet": []}.items():
            data = DataConfig(path=str(tmp_path / f"{name}.csv"), entity="card", time="time", label="fraud")
            load_events(con, data, None, table=name, scoring=True)
            assert con.execute(f"SELECT label FROM {name}").fetchall() == labels
        assert con.execute("SHOW TABLES").fetchall() == [("history",), ("quiet",), ("today",)]
