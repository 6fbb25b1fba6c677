import numpy as np
import pytest

from txnflow.features.holes import find_holes

DATES = np.arange("2022-01-03", "2024-07-01", dtype="datetime64[D]")
IS_WEEKDAY = np.is_busday(DATES)
DAY_OF_MONTH = 1 + (DATES - DATES.astype("datetime64[M]")).astype(int)


def between(first, last):
    return (np.datetime64(first) <= DATES) & (np.datetime64(last) >= DATES)


def holes_of(rates, basket=1, **options):
    counts = basket * np.random.default_rng(0).poisson(rates, len(DATES))
    holes = find_holes(DATES.astype(int)[counts > 0], counts[counts > 0], **options)
    return [(str(np.datetime64(hole.first_day, "D")), str(np.datetime64(hole.end_day - 1, "D"))) for hole in holes]


@pytest.mark.parametrize("left", [0, 0.02])
@pytest.mark.parametrize(
    "missing",
    [
        [("2023-03-01", "2023-03-31")],
        [("2023-06-05", "2023-06-25")],
        [("2023-12-01", "2024-01-31")],
        [("2022-01-06", "2022-08-31")],
        [("2023-03-01", "2023-03-31"), ("2023-04-08", "2023-05-31")],
        [("2024-06-01", "2024-06-29")],
    ],
)
def test_missing_or_nearly_empty_weeks_are_a_hole(missing, left):
    is_missing = np.any([between(*span) for span in missing], axis=0)
    assert holes_of(np.where(is_missing, 200 * left, 200)) == missing


def test_a_nearly_empty_end_is_a_hole():
    assert holes_of(np.where(between("2024-06-01", "2024-06-30"), 20, 1000)) == [("2024-06-01", "2024-06-30")]


def test_a_monthly_table_has_a_hole_where_a_month_is_missing():
    rates = 500 * (DAY_OF_MONTH == 1) * ~between("2023-03-01", "2023-03-31")
    assert holes_of(rates) == [("2023-02-02", "2023-03-31")]


def test_a_shop_that_once_closes_for_two_weeks_and_a_public_holiday_has_no_hole():
    assert holes_of(200 * IS_WEEKDAY * ~between("2023-03-27", "2023-04-10")) == []


def test_a_week_is_a_hole_only_if_asked_for():
    rates = 200 * ~between("2023-03-06", "2023-03-12")
    assert holes_of(rates) == []
    assert holes_of(rates, shortest=7) == [("2023-03-06", "2023-03-12")]


ORDINARY = {
    "weekends": 200 * IS_WEEKDAY,
    "christmas": 200 * IS_WEEKDAY * ~between("2022-12-21", "2023-01-06"),
    "every august": 200 * ~(between("2022-08-01", "2022-08-28") | between("2023-07-31", "2023-08-27")),
    "monthly": 500 * (DAY_OF_MONTH == 1),
    "the first half of each month": 200 * (DAY_OF_MONTH < 14),
    "month-end postings": np.where(DAY_OF_MONTH == 28, 5000, 3),
    "sparse": 0.1,
    "growing": np.geomspace(0.01, 1000, len(DATES)),
    "shrinking": np.geomspace(1000, 0.01, len(DATES)),
    "an opening bulk load": np.where(DATES[0] == DATES, 100_000, 50),
    "a slow season": np.where(between("2023-01-10", "2023-03-01"), 50, 200),
    "a thin start": np.where(between("2022-01-01", "2022-09-01"), 0.02, 200),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_a_table_s_own_rhythm_is_no_hole(name):
    assert holes_of(ORDINARY[name], shortest=7) == []


def test_rare_but_large_baskets_leave_no_hole():
    assert holes_of(0.1, basket=40) == []
