"""Numbers, times, ids and labels as people write them. A value that is None here must be refused."""

import csv
import re
from datetime import date, datetime, time
from itertools import product

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.reading import column, micros, read, write
from txnflow.data.parsing import text as text_parsing
from txnflow.errors import ConfigError, DataError

BAD = object()


def readings(tmp_path, name, values, field, **settings):
    """What each value becomes in `field`, or BAD."""
    with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["card", "time", "x"])
        writer.writeheader()
        writer.writerows({"card": "a", "time": "2024-01-01", name: value} for value in values)
    _, events = read(tmp_path / "t.csv", on_bad_rows="skip", **settings)
    found = {event["position"]: event[field] for event in events}
    return {value: found.get(position, BAD) for position, value in enumerate(values)}


def times(spellings):
    return {text: BAD if iso is BAD else micros(iso) for text, iso in spellings.items()}


def test_numbers_with_a_decimal_point(tmp_path):
    expected = {
        **{"12.5": 12.5, "1,234": 1234, "1.234": 1.234, "12,34,567.5": 1234567.5, "1'234.5": 1234.5},
        **{"$-99.00": -99, "-$5": -5, "($1,000.10)": -1000.1, "$ (7)": -7, "12.5-": -12.5, "−3": -3},
        **{"US$ 4": 4, "4 usd": 4, "CHF 4.-": 4, "１２.５": 12.5, "+.5": 0.5, "1.5E+03": 1500, "5%": 0.05},
        **{"$ -": 0, "": None, "n/a": None, "NaN": None, "-": None, "TRUE": 1},
        **dict.fromkeys(["inf", "1e999", "1e30", "1_000", "0x10", "about 5", "ABC12", "12 CR"], BAD),
        **dict.fromkeys(["1.2.3", "1 2", "(-5)", "#DIV/0!", "5k", "2024-01-01", "$"], BAD),
    }
    assert readings(tmp_path, "x", expected, "n0", amount="x") == expected


def test_numbers_with_a_decimal_comma(tmp_path):
    expected = {"12,5": 12.5, "1.234": 1234, "1,234": 1.234, "1 234,50 €": 1234.5, "R$ 5,-": 5, "12.5": BAD}
    assert readings(tmp_path, "x", expected, "n0", amount="x", decimal=",") == expected


@pytest.mark.parametrize("lines", [("card,time,x", 'a,2024-01-01,"1,234"'), ("card;time;x", "a;2024-01-01;1.234")])
def test_an_ambiguous_number_names_the_setting(tmp_path, lines):
    with pytest.raises(DataError, match=r't.csv line 2: "1[.,]234" in column "x" is ambiguous.*data.decimal'):
        read(write(tmp_path / "t.csv", *lines), amount="x")


def test_another_column_settles_the_decimal_mark(tmp_path):
    path = write(tmp_path / "t.csv", "card;time;x;fee", "a;2024-01-01;1.234;0,5")
    loaded, events = read(path, amount="x", numeric=["fee"])
    assert (events[0]["n0"], events[0]["n1"]) == (1234, 0.5)
    assert loaded.formats == {"spaces": "folded", "decimal:x": "comma", "decimal:fee": "comma"}


def test_mixed_decimal_marks_are_refused_even_when_bad_rows_are_skipped(tmp_path):
    path = write(tmp_path / "t.csv", "card;time;x", "a;2024-01-01;1.5", "a;2024-01-01;2,5")
    with pytest.raises(DataError, match=r'"1.5" \(t.csv line 2\).*"2,5" \(t.csv line 3\).*data.decimal'):
        read(path, amount="x", on_bad_rows="skip")


def test_several_currencies_are_pointed_out(tmp_path):
    loaded, _ = read(write(tmp_path / "t.csv", "card,time,x", "a,2024-01-01,$1", "a,2024-01-01,€1"), amount="x")
    assert "several currencies" in loaded.warnings[0]


def test_dates_in_their_usual_spellings(tmp_path):
    day, moment = "2024-03-04", "2024-03-04T13:05"
    spellings = {
        **dict.fromkeys(["2024/3/4", "20240304", "4 Mar 2024", "March 4th, 2024", "04-MAR-24"], day),
        **dict.fromkeys(["4. März 2024", "4 de marzo de 2024", "2024年3月4日", "04/03/2024", "4.3.24"], day),
        **dict.fromkeys(["2024-03-04 1:05 PM", "2024-03-04T15:05+02", "2024-03-04 08:05:00 -0500"], moment),
        **dict.fromkeys(["2024-03-04 14:05 CET", "2024-03-04 18:35 UTC+5:30", "20240304T130500Z"], moment),
        **dict.fromkeys(["Mon Mar  4 13:05:00 2024", "04MAR2024:13:05:00", "2024-03-04-13.05.00"], moment),
        **dict.fromkeys(["2024-03-04 14:05 Europe/Paris", "2024-03-04T14:05+01:00[Europe/Paris]"], moment),
        "2024-03-04 13:05:00 +0000 UTC": moment,
        "25/03/2024 12:10\u202fam": "2024-03-25T00:10",
        "25/03/2024 12:10 p.m.": "2024-03-25T12:10",
        "2024-03-04 13:05:00.123456789": "2024-03-04T13:05:00.123456",
        "2024-03-04 13:05:00,5": "2024-03-04T13:05:00.5",
        **dict.fromkeys(["2019-11-31", "2023-02-29", "2024-03-04 25:00", "2024-03-04 10:61", "2024-03"], BAD),
        **dict.fromkeys(["9999-12-31", "0000-00-00", "", "epoch", "2024-03-04 10:00 CST", "45355"], BAD),
        **dict.fromkeys(["2024-03-04 13:05 AM", "2024-03-04 10:00 Mars/Base", "2024-03-04 10:00+99:00"], BAD),
        **dict.fromkeys(["4 Foo 2024", "2024-03-04 10", "2024-03-04-05"], BAD),
    }
    assert readings(tmp_path, "time", spellings, "time") == times(spellings)


@pytest.mark.parametrize(
    ("time_format", "spellings"),
    [
        ("%m/%d/%Y", {"03/04/2024": "2024-03-04", "3/4/24 10:00": "2024-03-04T10:00", "13/04/2024": BAD}),
        ("%y%m%d", {"960728": "1996-07-28", "51104": "2005-11-04", "960728.0": "1996-07-28", "961328": BAD}),
        ("%H%M %d%m%Y", {"621 4032024": "2024-03-04T06:21", "2024-03-04": "2024-03-04", "infinity": BAD}),
        ("%d|%m|%Y %S.%f", {"04|03|2024 01.5": "2024-03-04T00:00:01.5"}),
        ("s", {"1709557500.25": "2024-03-04T13:05:00.25", "1709557500000": BAD, "nan": BAD, "1,234": BAD}),
        ("ns", {"1709557500123456789": "2024-03-04T13:05:00.123456"}),
        ("day", {"1.5": "1970-01-02T12:00", "-1": "1969-12-31", "2024-03-04": BAD}),
        ("day", {"0 03:27:34": "1970-01-01T03:27:34", "31 days 1:05 PM": "1970-02-01T13:05", "1 25:00": BAD}),
        ("julian", {"2460345.914837963": "2024-02-05T09:57:22", "2440587.5": "1970-01-01", "45355": BAD}),
        ("excel", {"45355.5451388889": "2024-03-04T13:05", "45355,5": "2024-03-04T12:00", "1e30": BAD}),
    ],
)
def test_a_time_format_decides(tmp_path, time_format, spellings):
    assert readings(tmp_path, "time", spellings, "time", time_format=time_format) == times(spellings)


def test_a_placeholder_in_valid_from_means_always_or_never(tmp_path):
    starts = ["1900-01-01", "0001-01-01 00:00:00", "30/12/1899", "", "9999-12-31"]
    path = write(tmp_path / "t.csv", "card,time,shop", *(f"a,2024-01-01,{shop}" for shop in range(5)))
    side = write(tmp_path / "s.csv", "shop,size,since", *(f"{shop},{shop},{day}" for shop, day in enumerate(starts)))
    settings = {"amount": "size", "joins": [{"path": str(side), "key": "shop", "valid_from": "since"}]}
    assert column(read(path, **settings)[1], "n0") == [0, 1, 2, 3, None]
    write(side, "shop,size,since", "0,0,0024-03-04")
    with pytest.raises(DataError, match="not in the years"):
        read(path, **settings)


def test_the_time_zone_applies_only_to_times_that_name_none(tmp_path):
    spellings = {
        "2024-01-04 12:00": "2024-01-04T18:00",
        "2024-07-04 12:00": "2024-07-04T17:00",
        "2024-01-04 12:00 CST": "2024-01-04T18:00",
        "2024-07-04T12:00Z": "2024-07-04T12:00",
    }
    assert readings(tmp_path, "time", spellings, "time", timezone="America/Chicago") == times(spellings)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["03/04/2024"], r'line 2: "03/04/2024".*ambiguous.*data.time_format to "%d/%m/%Y".*or "%m/%d/%Y"'),
        (["24/03/15", "24/03/16"], r'ambiguous.*"%d/%m/%y".*"%y/%m/%d"'),
        (["13/04/2024", "04/14/2024"], r'day first, as in "13/04/2024" \(t.csv line 2\).*month first.*line 3'),
        (["1709557500"], r"is a number.*data.time_format.*looks like s\."),
    ],
)
def test_ambiguous_times_name_the_setting_even_when_bad_rows_are_skipped(tmp_path, values, message):
    with pytest.raises(DataError, match=message):
        readings(tmp_path, "time", values, "time")


def test_formats_of_an_earlier_table_settle_only_what_is_ambiguous(tmp_path):
    formats = {"time": "mdy", "decimal:x": "comma"}
    _, (event,) = read(write(tmp_path / "a.csv", "card;time;x", "a;03/04/2024;1.234"), amount="x", formats=formats)
    assert (event["time"], event["n0"]) == (micros("2024-03-04"), 1234)
    _, (event,) = read(write(tmp_path / "b.csv", "card;time;x", "a;13/04/2024;1.5"), amount="x", formats=formats)
    assert (event["time"], event["n0"]) == (micros("2024-04-13"), 1.5)


def test_a_pattern_that_is_none_is_a_config_error(tmp_path):
    with pytest.raises(ConfigError, match="not a strftime pattern"):
        readings(tmp_path, "time", ["2024"], "time", time_format="%Q")


@pytest.mark.parametrize(
    "parts",
    [
        {"Year": 2024, "Month": 3, "Day": 4, "Time": "06:05"},
        {"day": 4.0, "month": "Mar", "year": 24, "hour": 6, "minute": 5},
        {"date": date(2024, 3, 4), "clock": time(6, 5)},
        {"date": datetime(2024, 3, 4), "clock": "6:05", "half": "AM"},
    ],
)
def test_time_split_over_columns(tmp_path, parts):
    pq.write_table(pa.Table.from_pylist([{"card": 1, **parts}]), tmp_path / "t.parquet")
    _, events = read(tmp_path / "t.parquet", time=list(parts))
    assert column(events, "time") == [micros("2024-03-04T06:05")]


def test_an_id_has_one_spelling(tmp_path):
    expected = {
        **dict.fromkeys(["17850", "17850.0", "17850,00", " 17850\xa0", "1.785E+04", "17850\0"], "17850"),
        **{"007": "007", '="007"': "007", "-727612092139916043": "-727612092139916043", "TRUE": "true"},
        **{text: text for text in ["1.10", "12e5", "17.000", "10.0.0.0", "Nancy", "step_1"]},
        **dict.fromkeys(["3.52721E+18", "1.23457E+11", "", "NULL", "x" * 70_000], BAD),
    }
    assert readings(tmp_path, "card", expected, "entity") == expected


def test_an_id_too_long_for_its_float_is_refused(tmp_path):
    pq.write_table(pa.table({"card": [1.0, 2.0**60], "time": ["2024-01-01"] * 2}), tmp_path / "t.parquet")
    with pytest.raises(DataError, match=r't.parquet row 2: .* in column "card" has lost digits'):
        read(tmp_path / "t.parquet")


def test_entities_of_several_columns_stay_apart(tmp_path):
    path = write(tmp_path / "t.csv", "a,b,time", "x|y,z,2024-01-01", "x,y|z,2024-01-01", "x,y,2024-01-01")
    entities = column(read(path, entity=["a", "b"])[1], "entity")
    assert len(set(entities)) == 3
    assert entities[2] == "x|y"


def test_labels_in_their_usual_spellings(tmp_path):
    expected = {"1": 1, "1.0": 1, " Yes": 1, "T": 1, "FALSE": 0, "n": 0, "": None, "NA": None, "2": BAD, "ok": BAD}
    assert readings(tmp_path, "x", expected, "label", label="x") == expected


def test_label_values_are_compared_as_text(tmp_path):
    expected = {"b ": 1, "2.0": 1, "A": 0, "None": 0, "": 0, "C": None, "1": None, "null": None}
    values = {"positive": ["B", 2], "negative": ["A", "none", ""]}
    assert readings(tmp_path, "x", expected, "label", label="x", label_values=values) == expected


def test_a_text_is_read_alike_whether_or_not_its_column_needs_cleaning(tmp_path):
    texts = ["".join(letters) for size in range(1, 6) for letters in product('10.,-+E ="', repeat=size)][::3]
    texts += [spell(word) for word in (*text_parsing.MISSING, "true", "false") for spell in (str.upper, str.title)]
    texts += ["1.5E+03", "1E+03", "-12,00", "a\tb", "e\u0301", "amazon.com", "007", "nano"]
    clean = [text for text in texts if not re.search(text_parsing._NEEDS_CLEANING, text)]
    assert {"", "amazon.com", "007", "nano"} <= set(clean)
    as_spelt = {text: text or None for text in clean}
    assert readings(tmp_path, "x", clean, "c0", categorical="x") == as_spelt
    assert readings(tmp_path, "x", [*clean, " a"], "c0", categorical="x") == as_spelt | {" a": "a"}
