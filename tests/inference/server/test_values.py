"""One value reads as it would in a file."""

import random
from datetime import datetime, timedelta

import pytest

from txnflow.data.database import connect
from txnflow.data.parsing.timestamps import TimeColumns
from txnflow.inference.server import values
from txnflow.inference.server.values import InvalidValue


@pytest.fixture(scope="module")
def con(tmp_path_factory):
    with connect(tmp_path_factory.mktemp("values"), 10**9, 1) as con:
        yield con


def scribbles(pieces, count=3000):
    chance = random.Random(0)
    return ["".join(chance.choices(pieces, k=chance.randint(0, 5))) for _ in range(count)]


def moments():
    chance, found = random.Random(0), []
    for _ in range(1500):
        day = chance.choice(
            [datetime(2024, 3, 31), datetime(2024, 10, 27), datetime(chance.randint(1890, 2210), 2, 28)]
        )
        moment = day + timedelta(minutes=chance.randint(0, 300), microseconds=chance.choice([0, 120_000, 123_456]))
        text = moment.isoformat(chance.choice(" T"))[: chance.choice([10, 16, 19, 21, 26])]
        found += [text + chance.choice(["", "", "Z", "+05:30", "-14:59", "+15:00"]), f"{moment:%d/%m/%Y %H:%M}"]
    return [
        *found,
        "2024-02-30",
        "2024-01-01T24:00",
        "2024-01-01 00:00:60",
        "1/2/2024 3:04",
        17,
        "0017",
        10**15,
        -3,
        1.5,
    ]


def test_plain_text_and_numbers_read_as_the_files_sql_reads_them(con):
    given = scribbles([*'0019.,+-eE ="/?#é', "NA", "true", "None", "1.0", "000", "\t", "n/a"])
    given += [None, 3, -7, 10**25, 17850.0, 0.1, -0.0, 1e19, 1e20, float("inf"), float("nan")]
    readers = [values.text_parser(con, "v", formats) for formats in ({}, {"text:v": "NA"})]
    readers += [values.number_parser(con, "v", mark, {"decimal:v": "comma"}) for mark in (None, "point", "comma")]
    for reader in [*readers, values.label_parser(con, "v", None)]:
        assert reader(given) == reader.parse_with_sql(given)


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
@pytest.mark.parametrize("form", [None, "%d/%m/%Y %H:%M", "s", "day"])
def test_plain_times_read_as_the_files_sql_reads_them(con, form, zone):
    reader = values.time_parser(con, TimeColumns(["v"], form, zone), "dmy")
    assert reader(moments()) == reader.parse_with_sql(moments())


def test_values_keep_the_meaning_that_they_have_in_a_file(con):
    assert values.text_parser(con, "v", {})(["007", 7, 7.5, " x ", "NA", "17850.0"]) == [
        "007",
        "7",
        "7.5",
        "x",
        None,
        "17850",
    ]
    assert values.number_parser(con, "v", None, {})(["1.234,50", "$1,234.50", "(3)", "1.234"]) == [
        1234.5,
        1234.5,
        -3,
        1.234,
    ]
    assert values.number_parser(con, "v", None, {"decimal:v": "comma"})(["1.234", 1.234, "1,234"]) == [
        1234,
        1.234,
        1.234,
    ]
    times = values.time_parser(con, TimeColumns(["v"], None, None), None)
    assert len(set(times(["2024-03-31T14:00:00+02:00", "31/03/2024 12:00", "Mar 31, 2024 12:00 PM"]))) == 1


def test_what_one_value_cannot_settle_is_refused(con):
    [number], [date] = (
        values.number_parser(con, "v", None, {})(["1,234"]),
        values.time_parser(con, TimeColumns(["v"], None, None), None)(["03/04/2024"]),
    )
    assert "data.decimal" in number.cure
    assert "data.time_format" in date.cure
    assert isinstance(values.time_parser(con, TimeColumns(["v"], None, None), "dmy")(["12/31/2024"])[0], InvalidValue)
