"""`init` keeps the time of day and the zone, or says which column may hold them."""

from datetime import datetime, timedelta

import pytest

from support.cases import slow_after
from support.drafts import checked, drafted, moment, payments
from txnflow.errors import DataError


def serial(time):
    return (time - datetime(1899, 12, 30)).days


def since_midnight(time):
    return (time - datetime(1970, 1, 1)).seconds


def timed(columns):
    """Payments whose time is written by `columns(time)`."""
    rows = payments(lambda index, _: {}, without=["timestamp"])
    return [row | columns(moment(index)) for index, row in enumerate(rows)]


def spelt(**patterns):
    return lambda time: {name: time.strftime(pattern) for name, pattern in patterns.items()}


WHOLE = {
    "digits": lambda t: {"transactionDate": f"{t:%Y%m%d}", "transactionTime": int(f"{t:%H%M%S}")},
    "day first and digits": lambda t: {"Date": f"{t:%d/%m/%Y}", "Time": int(f"{t:%H%M%S}")},
    "month name and points": spelt(Datum="%d-%b-%Y", Uhrzeit="%H.%M.%S"),
    "six digits and a clock": spelt(date="%y%m%d", time="%H:%M:%S"),
    "serial and a clock": lambda t: {"Date": serial(t), "Time": f"{t:%H:%M:%S}"},
    "serial and a fraction": lambda t: {"Date": serial(t), "Time": since_midnight(t) / 86400},
    "parts": spelt(date="%Y-%m-%d", hour="%H", minute="%M", second="%S"),
    "half of the day": spelt(date="%Y-%m-%d", time="%I:%M:%S", period="%p"),
    "zone": lambda t: spelt(Date="%m/%d/%Y", Time="%H:%M:%S", TimeZone="PST")(t - timedelta(hours=8)),
    "named zone": lambda t: spelt(created="%Y-%m-%d %H:%M:%S", tz="Asia/Tokyo")(t + timedelta(hours=9)),
    "offset": lambda t: spelt(date="%Y%m%d", time="%H%M%S", utc_offset="+05:30")(t + timedelta(minutes=330)),
}


@pytest.mark.parametrize(
    ("columns", "time_format"),
    [
        (lambda t: {"created_at": serial(t) + 2_415_018.5 + since_midnight(t) / 86400}, "julian"),
        (lambda t: {"tr_datetime": f"{(t - moment(0)).days} {t - moment(0) + datetime.min:%H:%M:%S}"}, "day"),
        (lambda t: {"day": (t - moment(0)).days, "time": f"{t - moment(0) + datetime.min:%H:%M:%S}"}, "day"),
    ],
)
def test_a_count_of_days_keeps_its_time_of_day(tmp_path, columns, time_format):
    draft = drafted(tmp_path, timed(columns))
    assert (draft.columns("time"), draft.data["time_format"]) == (list(columns(moment(0))), time_format)
    days = (moment(119) - moment(0)) / timedelta(days=1)
    last_time = f"{moment(119).isoformat()}Z" if time_format == "julian" else pytest.approx(days)
    assert checked(tmp_path, draft).last_time == last_time


@pytest.mark.parametrize("columns", slow_after(4, WHOLE.values()), ids=WHOLE)
def test_a_time_in_several_columns_is_read_whole(tmp_path, columns):
    draft = drafted(tmp_path, timed(columns))
    assert draft.data["time"] == list(columns(moment(0)))
    found = checked(tmp_path, draft)
    assert (found.first_time, found.last_time) == (f"{moment(0).isoformat()}Z", f"{moment(119).isoformat()}Z")
    assert (found.rows, found.tied_share) == (120, 0)


def test_typed_dates_and_clocks_are_joined(tmp_path):
    draft = drafted(tmp_path, timed(lambda t: {"date": t.date(), "time": t.time()}), name="t.parquet")
    assert checked(tmp_path, draft).first_time == "2025-01-06T07:23:07Z"


@pytest.mark.parametrize("fine", [lambda t: t, lambda t: (t - datetime(1970, 1, 1)) // timedelta(seconds=1)])
def test_a_full_time_is_preferred_to_its_date(tmp_path, fine):
    draft = drafted(tmp_path, timed(lambda t: {"transaction_date": t.date(), "created": fine(t)}))
    assert (draft.data["time"], draft.left_out) == ("created", {"transaction_date": "a copy of the time"})


@pytest.mark.parametrize(
    ("columns", "value", "setting"),
    slow_after(
        3,
        [
            (lambda t: {"date": t.date(), "time": since_midnight(t)}, "26587", "data.time_format"),
            (lambda t: {"date": t.date(), "time": f"1900-01-01 {t:%X}"}, "1900-01-01 07:23:07", "data.time_format"),
            (lambda t: {"date": t.date(), "orario": int(f"{t:%H%M%S}")}, "72307", "data.time_format"),
            (lambda t: {"time": t, "timezone": "ICT"}, "ICT", "data.timezone"),
            (lambda t: {"time": t, "utc_offset": -300}, "-300", "data.timezone"),
            (lambda t: {"time": t, "device_tz": "Europe/Paris"}, "Europe/Paris", "data.timezone"),
        ],
    ),
)
def test_a_clock_or_zone_that_is_not_read_is_quoted_and_not_called_a_copy(tmp_path, columns, value, setting):
    draft = drafted(tmp_path, timed(columns))
    read, lost = columns(moment(0))
    assert draft.data["time"] == read
    assert lost in draft.guesses["time"]
    assert any(f'"{value}"' in warning and setting in warning for warning in draft.warnings)
    assert "copy" not in draft.left_out.get(lost, "")


def test_a_zone_column_is_a_field_where_times_have_their_own(tmp_path):
    rows = payments(lambda i, _: {"timestamp": f"{moment(i)}Z", "timezone": ["PST", "EST"][i % 2]})
    draft = drafted(tmp_path, rows)
    assert (draft.data["time"], draft.data["categorical"], draft.guesses) == ("timestamp", ["timezone"], {})


def test_a_name_that_suggests_local_time_is_a_doubt(tmp_path):
    assert "data.timezone" in drafted(tmp_path, timed(lambda t: {"Created (PST)": t})).guesses["time"]


def test_a_length_of_time_is_not_taken_for_the_clock(tmp_path):
    draft = drafted(tmp_path, timed(spelt(date="%Y-%m-%d", duration="00:%M:%S")))
    assert (draft.data["time"], draft.left_out) == ("date", {"duration": "a length of time; export it as a number"})


def test_a_time_that_cannot_be_read_is_quoted_and_the_cure_works(tmp_path):
    rows = timed(spelt(timestamp="%B %d, %Y %I:%M:%S %p ICT", signup_date="2020-01-%d"))
    for overrides in ([], ["data.time=timestamp"]):
        with pytest.raises(DataError, match=r'"January 06, 2025 07:23:07 AM ICT".*data.time_format.*data.timezone'):
            drafted(tmp_path, rows, *overrides)
    draft = drafted(tmp_path, rows, "data.time_format=%B %d, %Y %I:%M:%S %p ICT", "data.timezone=Asia/Bangkok")
    assert checked(tmp_path, draft).first_time == "2025-01-06T00:23:07Z"


def test_a_time_that_the_user_fixed_stays_but_its_lost_clock_is_named(tmp_path):
    draft = drafted(tmp_path, timed(spelt(date="%Y-%m-%d", time="%H:%M")), "data.time=date")
    assert (draft.data["time"], draft.left_out) == ("date", {"time": "may be the time of day, which data.time lacks"})


def test_only_true_copies_of_the_time_are_called_so(tmp_path):
    def columns(index, draw):
        time = moment(index)
        copies = {"weekday": f"{time:%a}", "hour": time.hour, "date": time.date(), "clock": time.time()}
        later = time + timedelta(hours=draw.uniform(1, 9))
        return copies | {"shipped": later, "month": draw.randrange(1, 13), "balance": index * 100 + draw.random()}

    draft = drafted(tmp_path, payments(columns))
    assert draft.left_out == {
        **dict.fromkeys(["weekday", "hour", "date", "clock"], "a copy of the time"),
        "shipped": "another time, which may lie after the event",
        "balance": "moves in step with the time, so later values would be new to the model",
    }
