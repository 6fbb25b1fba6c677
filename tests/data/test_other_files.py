"""Files that must not be read as they stand, and files that differ from each other or from a model's."""

import bz2
import gzip
import json
import lzma
import zipfile

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.reading import column, micros, read, write
from txnflow.data.formats import detection
from txnflow.errors import DataError

DAY = "2024-01-01"
ROW = {"card": 1, "time": DAY}


@pytest.mark.parametrize("part", ["", "data", "data/*.csv"])
@pytest.mark.parametrize(
    ("mark", "kind"),
    [
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/00001-5f1c.metadata.json", "Iceberg"),
        ("metadata/v2.gz.metadata.json", "Iceberg"),
        ("snapshot/snapshot-1", "Paimon"),
    ],
)
def test_a_lake_table_is_refused_whole_or_in_part(tmp_path, mark, kind, part):
    write(tmp_path / "t/data/a.csv", "card,time", f"1,{DAY}")
    write(tmp_path / "t" / mark, "{}")
    with pytest.raises(DataError, match=f"{kind} table .*replaced and deleted rows. Export"):
        read(tmp_path / "t" / part)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("", "Cannot read the Delta table .*Check that it is whole"),
        ("data", "Delta table .*replaced and deleted rows. Name the whole table"),
        ("data/*.csv", "Delta table .*replaced and deleted rows. Name the whole table"),
    ],
)
def test_the_files_of_a_delta_table_are_never_read_without_its_log(tmp_path, part, message):
    write(tmp_path / "t/data/a.csv", "card,time", f"1,{DAY}")
    write(tmp_path / "t/_delta_log/0.json", "{}")
    with pytest.raises(DataError, match=message):
        read(tmp_path / "t" / part)


def test_a_folder_named_metadata_is_no_lake_table(tmp_path):
    write(tmp_path / "t/a.csv", "card,time", f"1,{DAY}")
    write(tmp_path / "t/metadata/schema.json", "{}")
    assert read(tmp_path / "t")[0].rows == 1


@pytest.mark.parametrize("packing", ["gz", "bz2", "xz", "zip", "xlsx"])
def test_a_small_file_that_unpacks_beyond_the_limit_is_refused(tmp_path, monkeypatch, packing):
    monkeypatch.setattr(detection, "_FREELY_UNPACKED", 2_000_000)
    path, content = tmp_path / f"t.{packing}", b"card,time\n" + b"\n" * 5_000_000
    if module := {"gz": gzip, "bz2": bz2, "xz": lzma}.get(packing):
        path.write_bytes(module.compress(content))
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("[Content_Types].xml" if packing == "xlsx" else "t.csv", content)
    with pytest.raises(DataError, match=rf"t\.{packing} unpacks to more than 200 times its size.*beyond 2 MB"):
        read(path)


def test_a_large_file_that_unpacks_as_tables_do_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(detection, "_FREELY_UNPACKED", 1000)
    rows = "".join(f"{card},{DAY}\n" for card in range(100_000))
    (tmp_path / "t.gz").write_bytes(gzip.compress(f"card,time\n{rows}".encode()))
    assert read(tmp_path / "t.gz")[0].rows == 100_000


def test_na_is_a_value_in_a_typed_file_and_a_model_keeps_its_reading(tmp_path):
    table = pa.table({"card": ["NA", "a", "b"], "time": [DAY] * 3, "country": ["NA", None, ""]})
    pq.write_table(table, tmp_path / "t.parquet")
    text = write(tmp_path / "t.csv", "card,time,country", f"a,{DAY},NA")
    loaded, events = read(tmp_path / "t.parquet", categorical="country")
    assert (column(events, "entity"), column(events, "c0")) == (["NA", "a", "b"], ["NA", None, None])
    assert column(read(text, categorical="country")[1], "c0") == [None]
    assert column(read(text, categorical="country", scoring=True, formats=loaded.formats)[1], "c0") == ["NA"]
    released = read(tmp_path / "t.parquet", entity="time", categorical="country", scoring=True, formats={})
    assert column(released[1], "c0") == [None] * 3


def test_what_a_careless_cast_leaves_is_no_entity(tmp_path):
    pq.write_table(pa.table({"card": ["nan"], "time": [DAY]}), tmp_path / "t.parquet")
    with pytest.raises(DataError, match="without an entity"):
        read(tmp_path / "t.parquet")


def test_dates_that_a_models_pattern_cannot_fit_are_read_their_own_way(tmp_path):
    path = write(tmp_path / "t.csv", "card,time", "a,04/12/2024", "a,04/13/2024")
    loaded, events = read(path, time_format="%d/%m/%Y", scoring=True, formats={})
    assert column(events, "time") == [micros("2024-04-12"), micros("2024-04-13")]
    assert '"04/13/2024" cannot have the day first' in loaded.warnings[0]
    with pytest.raises(DataError, match="line 3"):
        read(path, time_format="%d/%m/%Y")


def test_days_that_a_models_order_turns_into_months_are_doubted(tmp_path):
    path = write(tmp_path / "t.csv", "card,time", *(f"a,04/0{day}/2024" for day in (1, 2, 3)))
    (warning,) = read(path, scoring=True, formats={"time": "dmy"})[0].warnings
    assert 'set data.time_format to "%m/%d/%Y"' in warning
    assert read(path, scoring=True, formats={"time": "mdy"})[0].warnings == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1251"])
def test_a_file_that_is_plainly_unicode_outranks_a_models_encoding(tmp_path, encoding):
    (tmp_path / "t.csv").write_text(f"card,time\nЖук,{DAY}\n", encoding)
    assert column(read(tmp_path / "t.csv", encoding="cp1251")[1], "entity") == ["Жук"]


@pytest.mark.parametrize(("first", "second"), [("007", "7"), ("C7", "c7")])
def test_files_that_spell_an_id_in_two_ways_are_pointed_out(tmp_path, first, second):
    write(tmp_path / "a.csv", "card,time", f"{first},{DAY}")
    write(tmp_path / "b.csv", "card,time", f"{second},{DAY}")
    (warning,) = read(tmp_path)[0].warnings
    assert f'"{first}" (a.csv line 2) and "{second}" (b.csv line 2)' in warning
    write(tmp_path / "a.csv", "card,time", f"{first},{DAY}", f"{second},{DAY}")
    assert read(tmp_path)[0].warnings == []


def test_a_label_file_that_spells_ids_otherwise_is_pointed_out(tmp_path):
    events = write(tmp_path / "t.csv", "id,card,time", f"007,a,{DAY}", f"100,a,{DAY}")
    labels = write(tmp_path / "frauds.csv", "id,known_at", f"7,{DAY}", f"100,{DAY}")
    loaded, _ = read(events, id="id", label_file={"path": str(labels)})
    assert 'such as "7" for "007", so those frauds count as genuine' in loaded.warnings[0]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("whole", [{"object": "list", "data": [ROW] * 2}, {"links": [{"a": 1}], "r": {"s": [ROW] * 2}}])
def test_rows_under_a_key_of_one_json_object_are_read(tmp_path, whole, indent):
    assert read(write(tmp_path / "t.json", json.dumps(whole, indent=indent)))[0].rows == 2


@pytest.mark.parametrize(
    ("whole", "message"),
    [({"won": [ROW], "lost": [ROW]}, 'rows under each of "won", "lost"'), ({"x": {"0": 1}}, "no list of rows")],
)
def test_one_json_object_without_one_list_of_rows_is_explained(tmp_path, whole, message):
    with pytest.raises(DataError, match=message):
        read(write(tmp_path / "t.json", json.dumps(whole)))


def test_a_column_is_suggested_only_if_its_name_is_near(tmp_path):
    with pytest.raises(DataError, match=r'no column "amount".*Correct the setting or the file\.$'):
        read(write(tmp_path / "t.csv", "card,time,account", f"1,{DAY},1"), amount="amount")


def test_files_are_read_where_duckdb_refuses_to_switch_its_progress_bar(tmp_path, monkeypatch):
    execute = duckdb.DuckDBPyConnection.execute

    def as_in_a_notebook(con, query, *parameters):
        if "progress_bar" in query:
            raise duckdb.InvalidInputException("required package 'ipywidgets' is missing")
        return execute(con, query, *parameters)

    monkeypatch.setattr(duckdb.DuckDBPyConnection, "execute", as_in_a_notebook)
    assert read(write(tmp_path / "t.csv", "card,time", f"1,{DAY}"))[0].rows == 1
