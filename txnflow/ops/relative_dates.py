"""The dates in a scheduled flow's paths and times: {today}, {yesterday} and {N days ago}."""

import re
from datetime import date, timedelta
from typing import TypeVar

Text = TypeVar("Text", str, str | None)
RELATIVE_DATE = re.compile(r"\{(?:today|(yesterday)|(\d{1,4}) days ago)\}")


def has_dates(text: object) -> bool:
    return isinstance(text, str) and bool(RELATIVE_DATE.search(text))


def with_dates(text: Text, today: date) -> Text:
    if text is None:
        return text
    return RELATIVE_DATE.sub(lambda match: str(today - timedelta(days=1 if match[1] else int(match[2] or 0))), text)
