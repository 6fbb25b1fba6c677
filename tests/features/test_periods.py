import pytest

from txnflow.config.loading import parse_config
from txnflow.errors import ConfigError, DataError
from txnflow.features.periods import DAY, plan_periods


def days(*overrides, last=114):
    data = {"path": "x", "entity": "e", "time": "t", "time_format": "day", "label": "y"}
    config = parse_config({"data": data}, overrides)
    periods = plan_periods(config, 0, last * DAY)
    return [time / DAY for time in (*periods.bounds("validation"), *periods.bounds("test"))]


def test_the_default_split_is_70_15_15_of_matured_time_around_the_delay():
    assert days() == [70, 85, 92, 107]


def test_lengths_count_back_from_the_last_matured_label():
    assert days("split.validation=14d", "split.test=7d", "data.as_of=100") == [65, 79, 86, 93]


def test_labels_extracted_long_after_the_data_ends_leave_the_test_inside_the_data():
    assert days("split.validation=14d", "split.test=7d", "data.as_of=900") == [87, 101, 108, 115]


def test_without_labels_there_is_no_gap():
    assert days("data.label=null", last=99) == [70, 85, 85, 100]


def test_the_periods_leave_room_for_the_slowest_label_of_a_target():
    slow = "targets.slow={event_label: z, label_delay: 50d}"
    assert days(slow, last=200) == [70, 128, 135, 193]
    assert days(slow, "data.label=null", "split.validation=14d", "split.test=7d", last=200) == [79, 143, 143, 201]
    assert days("targets.quick={event_label: z, label_delay: 1d}") == days()
    with pytest.raises(DataError, match="labels take 50d"):
        days(slow, last=90)


def test_too_short_a_history_is_a_fault_of_the_data_and_clashing_dates_of_the_config():
    with pytest.raises(DataError, match="labels take 7d"):
        days(last=10)
    with pytest.raises(ConfigError, match="Validation would be empty"):
        days("split.validation_start=50", "split.test_start=55")
    with pytest.raises(ConfigError, match="holds dates"):
        days("data.time_format=null", "split.test_start=55")
