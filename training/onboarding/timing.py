"""Which columns hold the time, and a label delay and a split that leave positives in every period."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from datetime import timedelta
from itertools import accumulate, combinations
from typing import Any

from txnflow.training.config import Config
from txnflow.training.config.data import MICROSECONDS_PER_UNIT, DataConfig, SplitConfig
from txnflow.training.config.values import format_duration, parse_duration
from txnflow.training.encoding.labelling import count_periods, shortfalls
from txnflow.training.errors import ConfigError, DataError
from txnflow.training.features.periods import DAY, HOUR, SECOND, labels_as_of, microseconds, plan_periods, show_time
from txnflow.training.onboarding import names
from txnflow.training.onboarding.draft import Draft
from txnflow.training.onboarding.sample import Facts
from txnflow.training.sources.database import Connection, one
from txnflow.training.sources.date_order import AmbiguousTime, date_order, likely_units
from txnflow.training.sources.events import Loaded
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
_DELAYS = ("7d", "1d", "1h")
_CUTS = 60
_SHARES = (0.6, 0.2, 0.2)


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


def propose_delay(draft: Draft, loaded: Loaded) -> None:
    """A week, unless that would take more than a sixth of the history."""
    span = loaded.last_time - loaded.first_time
    delay = next((delay for delay in _DELAYS if 6 * microseconds(parse_duration(delay)) <= span), "0s")
    short = "" if delay == _DELAYS[0] else "; short, because the history is"
    draft.propose("label_delay", delay, f"how long until a label can be trusted{short}")


def propose_split(draft: Draft, con: Connection, data: DataConfig, loaded: Loaded) -> None:
    """Needs the table `events`."""
    as_of = labels_as_of(data, loaded.last_time)
    best, reasons = None, []
    for split in _candidates(con, data, loaded):
        config = Config(data=data, split=SplitConfig(**split))
        try:
            periods = plan_periods(data, config.split, loaded.first_time, loaded.last_time)
        except (DataError, ConfigError) as error:
            reasons.append(str(error))
            continue
        counts = count_periods(con, config, periods, as_of)
        if problems := shortfalls(counts, data.labelled):
            reasons += problems
        elif not data.labelled or counts["test"].positives:
            best = split, counts
            break
        else:
            best = best or (split, counts)
    if best is None:
        note = f"No split could be found that a run can train on. With the usual one: {reasons[0]}"
        draft.split_notes.append(note)
        draft.warnings.append(note)
        return

    draft.split, counts = best
    sizes = (
        f"{name} has {count.events:,} events" + (f" ({count.positives:,} positive)" if data.labelled else "")
        for name, count in counts.items()
    )
    draft.split_notes.append(f"With this split, {', '.join(sizes)}.")
    if "test_start" in draft.split:
        draft.split_notes.append("Its times are fixed, because the last 30% of the history has too few positives.")
    if data.labelled and not counts["test"].positives:
        note = "The positives are too few or too close in time to leave any for the test, whose metrics will be null."
        draft.split_notes.append(note)
        draft.warnings.append(note)


def _candidates(con: Connection, data: DataConfig, loaded: Loaded) -> Iterator[dict[str, Any]]:
    """First lengths, which move along as the data grows; then times that share out the positives."""
    delay = microseconds(data.label_delay) if data.labelled else 0
    end = min(loaded.last_time + 1, labels_as_of(data, loaded.last_time) - delay)
    span = end - delay - loaded.first_time
    step = next((step for step in (DAY, HOUR) if span >= 20 * step), SECOND)
    length = format_duration(timedelta(microseconds=max(1, round(0.15 * span / step)) * step))
    yield {"validation": length, "test": length}

    rows = con.execute(
        f"""SELECT time - (time % {step} + {step}) % {step}, count(*) FROM events
        WHERE label = 1 AND time < {end} GROUP BY 1 ORDER BY 1"""
    ).fetchall()
    times, totals = [time for time, _ in rows], [0, *accumulate(count for _, count in rows)]

    def imbalance(cuts: tuple[int, int]) -> tuple[int, float]:
        train, fitted, before_test = (totals[bisect_left(times, t)] for t in (cuts[0], cuts[1] - delay, cuts[1]))
        found = (train, fitted - train, totals[-1] - before_test)
        misses = sum(abs(count / totals[-1] - share) for count, share in zip(found, _SHARES, strict=True))
        return sum(count <= 0 for count in found), misses

    def moment(time: int) -> int | float | str:
        shown = show_time(time, data.time_unit)
        return shown.removesuffix("T00:00:00Z") if isinstance(shown, str) else shown

    cuts = times[1 :: len(times) // _CUTS + 1]
    pairs = sorted(combinations(cuts, 2), key=imbalance)[:5]
    # With too few positives for a test, at least training and validation can each have some.
    pairs += [(cut, times[-1] + step + delay) for cut in cuts[-1:]]
    for validation_start, test_start in pairs:
        yield {"validation_start": moment(validation_start), "test_start": moment(test_start)}
