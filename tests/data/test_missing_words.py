"""`NA` is Namibia in a file that has nulls of its own, and missing in one that has not."""

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import txnflow
from support.reading import column, read, write
from support.released import FORMATS
from txnflow.inference.server.values import text_parser

DAY = "2024-01-01"


@pytest.fixture
def parquet(tmp_path):
    table = pa.table({"card": ["a", "b", "c"], "time": [DAY] * 3, "country": ["NA", None, "DE"]})
    pq.write_table(table, tmp_path / "t.parquet")
    return tmp_path / "t.parquet"


@pytest.fixture
def csv(tmp_path):
    return write(tmp_path / "t.csv", "card,time,country", f"a,{DAY},NA", f"b,{DAY},", f"c,{DAY},DE")


@pytest.mark.parametrize(("role", "name"), [("categorical", "c0"), ("counterparties", "p0")])
def test_na_is_a_value_in_parquet_and_missing_in_csv(parquet, csv, role, name):
    assert column(read(parquet, **{role: "country"})[1], name) == ["NA", None, "DE"]
    assert column(read(csv, **{role: "country"})[1], name) == [None, None, "DE"]


def test_scoring_reads_na_as_training_did_in_either_format(parquet, csv):
    for trained_on, scored, value in ((parquet, csv, "NA"), (csv, parquet, None)):
        formats = read(trained_on, categorical="country")[0].formats
        _, events = read(scored, categorical="country", scoring=True, formats=formats)
        assert column(events, "c0") == [value, None, "DE"]


@pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
def test_a_model_of_the_first_release_still_reads_na_as_missing():
    model = txnflow.load_model(next(FORMATS[0].glob("runs/*/model")))
    event = {"transaction_id": 1, "time": DAY, "customer": "a", "merchant": "m", "amount": 5.0}

    def embedded(country):
        return model.embed(event | {"category": "home", "channel": "chip", "country": country}, force=True)["embedding"]

    assert embedded("NA") == embedded(None) != embedded("ZW")


def test_a_no_break_space_is_a_space_but_not_in_an_id_or_for_an_older_model(tmp_path):
    odd = "a\u00a0b\u202fc"
    path = write(tmp_path / "t.csv", "id,card,time,shop", f"{odd},{odd},{DAY},{odd}")
    settings = {"id": "id", "categorical": "shop"}
    trained, events = read(path, where={"shop": odd}, **settings)
    assert [column(events, name) for name in ("id", "entity", "c0")] == [[odd], ["a b c"], ["a b c"]]
    for formats, value in ((trained.formats, "a b c"), ({}, odd)):
        events = read(path, scoring=True, formats=formats, **settings)[1]
        assert column(events, "entity") == column(events, "c0") == [value]
        with duckdb.connect() as con:
            assert text_parser(con, "shop", formats)([odd]) == [value]
            assert text_parser(con, "id", formats, is_id=True)([odd]) == [odd]
