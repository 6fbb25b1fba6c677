"""The split in time. Every time is a count of microseconds since 1970, in UTC."""

from datetime import datetime, timedelta
from functools import partial

from pydantic import BaseModel

from txnflow.config import Config
from txnflow.config.data import DataConfig
from txnflow.config.values import format_duration
from txnflow.errors import ConfigError, DataError
from txnflow.store.files import Document

SECOND = 1_000_000
HOUR = 3_600 * SECOND
DAY = 24 * HOUR
NEVER = 2**62
"""Later than any time."""
PERIODS = ("train", "validation", "test")
_EPOCH = datetime(1970, 1, 1)


def microseconds(duration: timedelta) -> int:
    return duration // timedelta(microseconds=1)


def time_of(moment: int | float | str, unit: int | None, setting: str) -> int:
    """The time that a setting such as `split.test_start` names. `unit` is `data.time_unit`."""
    if isinstance(moment, str):
        return microseconds(datetime.fromisoformat(moment) - _EPOCH)
    if unit is None:
        raise ConfigError(f"{setting} is the number {moment}, but data.time holds dates. Write it as 2024-03-31.")
    if abs(moment * unit) > NEVER:
        raise ConfigError(f"{setting} is {moment}, which is too large. Write it in the unit of data.time_format.")
    return round(moment * unit)


def show_time(time: int, unit: int | None) -> int | float | str:
    """A time as users write it: the number if `data.time` is one, else ISO 8601 in UTC."""
    if unit:
        return time // unit if time % unit == 0 else round(time / unit, 6)
    return (_EPOCH + timedelta(microseconds=time)).isoformat() + "Z"


def show_day(day: int, unit: int | None) -> str:
    """A day that counts from 1970: its date, or the time at which it begins if `data.time` is a number."""
    return str(show_time(day * DAY, unit)).removesuffix("T00:00:00Z")


class PartCounts(BaseModel):
    """A target's examples in one of the periods."""

    examples: int
    entities: int
    mean: float | None
    """Of the label, where it is binary or a number."""


class Periods(Document):
    """Half-open periods: train, validation, a wait of the label delay, test."""

    start: int
    validation_start: int
    validation_end: int
    test_start: int
    test_end: int

    def bounds(self, period: str) -> tuple[int, int]:
        return {
            "train": (self.start, self.validation_start),
            "validation": (self.validation_start, self.validation_end),
            "test": (self.test_start, self.test_end),
        }[period]


def labels_as_of(data: DataConfig, last_time: int) -> int:
    return last_time if data.as_of is None else time_of(data.as_of, data.time_unit, "data.as_of")


def plan_periods(config: Config, first_time: int, last_time: int) -> Periods:
    """Place the periods. DataError means that the data is too short for them, ConfigError that they clash."""
    data = config.data
    split = config.split
    unit = data.time_unit
    delay = microseconds(data.label_delay) if data.labelled else 0
    longest_delay = microseconds(config.target_delay_in_split or timedelta(0)) or delay

    def setting(name: str) -> int | None:
        moment = getattr(split, name)
        return None if moment is None else time_of(moment, unit, f"split.{name}")

    show = partial(show_time, unit=unit)
    validation_start = setting("validation_start")
    test_start = setting("test_start")
    test_end = setting("test_end")
    if test_start is not None and test_end is not None and test_end <= test_start:
        raise ConfigError("split.test_end is not after split.test_start. Move one of them.")
    if test_start is not None and validation_start is not None and test_start - delay <= validation_start:
        raise ConfigError(
            f"Validation would be empty: it starts at {show(validation_start)} and ends at split.test_start "
            f"minus data.label_delay, {show(test_start - delay)}. Move split.validation_start earlier."
        )

    if test_end is None:
        # Data that stops short of `as_of` ends with its last whole unit of time.
        test_end = last_time + (unit or 1)
        if data.labelled:
            test_end = min(test_end, labels_as_of(data, last_time) - delay)
    # A period's length counts the time whose labels are known to every task. Those with earlier labels get more.
    mature_end = test_end
    if longest_delay > delay:
        mature_end = min(test_end, labels_as_of(data, last_time) - longest_delay)
    if test_start is None:
        if split.test is not None:
            test_start = mature_end - microseconds(split.test)
        elif validation_start is not None:
            test_start = mature_end - (mature_end - longest_delay - validation_start) // 2
        else:
            test_start = mature_end - (mature_end - longest_delay - first_time) * 15 // 100
    validation_end = test_start - delay
    if validation_start is None:
        known_end = test_start - longest_delay
        length = (known_end - first_time) * 15 // 85
        validation_start = known_end - (length if split.validation is None else microseconds(split.validation))

    if not first_time < validation_start < validation_end or test_end <= test_start:
        empty = "test"
        if validation_start <= first_time:
            empty = "training"
        elif validation_end <= validation_start:
            empty = "validation"
        longest = format_duration(timedelta(microseconds=longest_delay))
        wait = f", and labels take {longest} to be known" if longest_delay else ""
        delay_setting = "the targets' label_delay" if longest_delay > delay else "data.label_delay"
        raise DataError(
            f"The split leaves no {empty} period: the events run from {show(first_time)} to {show(last_time)}{wait}. "
            f"Bring a longer history, or change split, {delay_setting} or data.as_of."
        )
    return Periods(
        start=first_time,
        validation_start=validation_start,
        validation_end=validation_end,
        test_start=test_start,
        test_end=test_end,
    )
