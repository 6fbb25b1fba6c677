"""Which columns hold the time, and in what format."""

import math

from txnflow.training.config.data import MICROSECONDS_PER_UNIT
from txnflow.training.features.periods import DAY
from txnflow.training.onboarding import names
from txnflow.training.onboarding.draft import Draft
from txnflow.training.onboarding.sample import Facts
from txnflow.training.sources.database import one
from txnflow.training.sources.date_order import AmbiguousTime, date_order, likely_units
from txnflow.training.sources.table import Reading, Table
from txnflow.training.sources.times import TimeColumns, read_time

_USUAL_HISTORY = 120 * DAY
_UNIT_WORDS = {
    "day": "day days",
    "hour": "hour hours",
    "minute": "minute minutes",
    "s": "second seconds sec secs",
    "ms": "ms millis milliseconds",
}


def find_time(draft: Draft, facts: dict[str, Facts]) -> list[str]:
    usable = [f for f in facts.values() if f.complete]
    own = [f for f in usable if not names.mentions(f.name, names.OTHER_TIME)]
    clocks = [f.name for f in own if f.shapes["clock"] > 0.9]

    def part(word: str, most: int) -> list[str]:
        allowed = {word, *names.EVENT.split(), "of"}
        fitting = (f.name for f in own if f.whole and f.numbers > 0.9 and f.most <= most)
        return [name for name in fitting if word in names.words(name) and allowed >= {*names.words(name)}][:1]

    def dated(among: list[Facts]) -> list[str]:
        dates = [f for f in among if f.is_date]
        dates.sort(key=lambda f: (not names.mentions(f.name, names.EVENT), -f.distinct))
        if len(dates) > 1:
            draft.guesses["time"] = "the table has several times; this should be when the event happened"
        return [f.name for f in dates[:1]]

    hours = part("hour", 24)
    clock = clocks[:1] or (hours and hours + part("minute", 59) + (part("minute", 59) and part("second", 60)))
    if chosen := dated(own):
        return chosen + (clock if facts[chosen[0]].whole_days else [])
    if len(calendar := part("year", 2199) + part("month", 12) + part("day", 31)) == 3:
        return calendar + clock
    counted = [f for f in own if f.numbers > 0.9 and f.distinct > 1 and names.mentions(f.name, names.TIME)]
    counted.sort(key=lambda f: (not likely_units(f.least), -f.distinct))
    return [f.name for f in counted[:1]] or dated(usable)


def settle_format(draft: Draft, sample: Table, facts: dict[str, Facts]) -> None:
    """Propose `time_format` where the reader would ask for it, and create `times(position, time)`."""
    columns, order = draft.columns("time"), None
    time = TimeColumns(columns, draft.data.get("time_format"), draft.data.get("timezone"))
    try:
        order = date_order(sample, time, None)
    except AmbiguousTime as doubt:
        if len(columns) == 1 and facts[columns[0]].numbers > 0.5:
            draft.propose("time_format", *_unit(facts[columns[0]]))
        elif not doubt.formats:
            raise
        else:
            # Read the wrong way round, the days of one month spread over a year.
            spans = {
                pattern: _read_times(sample, TimeColumns(columns, pattern, None), None) for pattern in doubt.formats
            }
            chosen, *others = sorted(spans, key=spans.__getitem__)
            draft.propose("time_format", chosen, f"the dates also fit {' and '.join(others)}")
        time = TimeColumns(columns, draft.data.get("time_format"), time.timezone)
    _read_times(sample, time, order)


def _unit(column: Facts) -> tuple[str, str]:
    if column.shapes["yymmdd"] > 0.99 and column.most > 9999:
        return "%y%m%d", "six digits, read as year, month and day"
    likely = [unit for unit in likely_units(column.least) if unit in likely_units(column.most)]
    if likely == ["excel"]:
        return "excel", "the numbers look like a spreadsheet's serial dates"
    if likely:
        return likely[0], "the numbers look like this unit since 1970"
    doubt = "a number's unit cannot be known; it is one of day, hour, minute, s and ms"
    for unit, spellings in _UNIT_WORDS.items():
        if names.mentions(column.name, spellings):
            return unit, doubt
    span = max(column.most - column.least, 1)
    units = ("day", "hour", "s", "ms")
    return min(units, key=lambda u: abs(math.log(span * MICROSECONDS_PER_UNIT[u] / _USUAL_HISTORY))), doubt


def _read_times(sample: Table, time: TimeColumns, order: str | None) -> int:
    """Create `times`, and give their span."""
    readings = [Reading(batch) for batch in sample.batches]
    queries = [reading.select("position", f"{read_time(reading, time, order)} AS time") for reading in readings]
    sample.con.execute(f"CREATE OR REPLACE TABLE times AS {' UNION ALL '.join(queries)}")
    return one(sample.con, "SELECT coalesce(max(time) - min(time), 0) FROM times")[0]
