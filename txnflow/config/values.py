"""The kinds of value that settings take, and the base of every section."""

import math
import re
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    ValidationInfo,
    model_validator,
)

WRITTEN_BY_USER = "written by a user"
"""The context in which a user's settings are validated. In stored files, `3m` is three minutes."""
_SECONDS = {"w": 604_800, "d": 86_400, "h": 3_600, "min": 60, "s": 1}
_UNIT_WORDS = {
    **dict.fromkeys(["w", "week", "weeks"], "w"),
    **dict.fromkeys(["d", "day", "days"], "d"),
    **dict.fromkeys(["h", "hour", "hours"], "h"),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], "min"),
    **dict.fromkeys(["s", "sec", "second", "seconds"], "s"),
}
_LONGEST = timedelta(days=36_500)


def parse_duration(value: Any, m_is_minutes: bool = False) -> timedelta:
    """A bare `m` is refused unless nobody could mean months by it."""
    if isinstance(value, timedelta):
        return value
    text = str(value).strip()
    if text == "0":
        return timedelta(0)
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-zA-Z]+)", text)
    if not match or match[2].lower() not in _UNIT_WORDS:
        raise ValueError("write a duration as a number and a unit (s, min, h, d or w), such as 7d")
    if match[2] == "M" or (match[2] == "m" and not m_is_minutes):
        raise ValueError(f"that could be minutes or months; write {match[1]}min or {float(match[1]) * 30:g}d")
    seconds = float(match[1]) * _SECONDS[_UNIT_WORDS[match[2].lower()]]
    if seconds > _LONGEST.total_seconds():
        raise ValueError("a duration can be at most 100 years")
    return timedelta(seconds=seconds)


def _validate_duration(value: Any, info: ValidationInfo) -> timedelta:
    return parse_duration(value, m_is_minutes=info.context != WRITTEN_BY_USER)


def format_duration(value: timedelta) -> str:
    seconds = value.total_seconds()
    for unit in ("d", "h", "min", "s"):
        if seconds % _SECONDS[unit] == 0:
            return f"{int(seconds // _SECONDS[unit])}{unit}"
    return f"{seconds:f}".rstrip("0") + "s"


def parse_moment(value: Any) -> int | float | str:
    """A number stays a number; a date or time becomes ISO 8601 text in UTC."""
    text = value.isoformat() if isinstance(value, date) else str(value).strip()
    try:
        number = float(text)
    except ValueError:
        pass
    else:
        if math.isfinite(number):
            return int(number) if number.is_integer() else number
    try:
        moment = datetime.fromisoformat(text)
        if moment.tzinfo:
            moment = moment.astimezone(UTC).replace(tzinfo=None)
    except (ValueError, OverflowError):
        raise ValueError(
            "write a time as 2024-03-31 or 2024-03-31T18:00:00+02:00, or as a number if data.time is one"
        ) from None
    return moment.isoformat().removesuffix("T00:00:00")


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([KMGT])(i?)B?", text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError("write a size as a number and a unit, such as 2GB or 512MiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("KMGT".index(match[2].upper()) + 1))


def same_column(name: str, other: str | None) -> bool:
    """Whether two settings may name one column, as `Card ID` and `card_id` do."""
    return other is not None and len({re.sub(r"[\s_-]+", "", text.casefold()) for text in (name, other)}) == 1


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple | dict) else [value]


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is not a regular expression ({error})") from None
    return pattern


Duration = Annotated[timedelta, BeforeValidator(_validate_duration), PlainSerializer(format_duration)]
Moment = Annotated[int | float | str, BeforeValidator(parse_moment)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
Patterns = Annotated[list[Annotated[str, AfterValidator(_check_pattern)]], BeforeValidator(_as_list)]


class Section(BaseModel):
    """A group of settings. An attribute's docstring is its entry in the config reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
    )

    alternatives: ClassVar[tuple[tuple[str, str], ...]] = ()
    """Pairs of settings that say the same thing in two ways. Giving one clears the other's default."""

    @model_validator(mode="before")
    @classmethod
    def _clear_alternatives(cls, given: Any) -> Any:
        if given is None:
            return {}
        if not isinstance(given, dict):
            return given
        for pair in cls.alternatives:
            chosen = [name for name in pair if given.get(name) is not None]
            if len(chosen) == 2:
                raise ValueError(f"{pair[0]} and {pair[1]} are both set; keep one of them")
            if chosen:
                given = dict.fromkeys(pair) | given
        return given
