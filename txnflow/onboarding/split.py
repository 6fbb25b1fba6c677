"""A label delay, and a split that leaves positives in every period."""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import timedelta
from itertools import accumulate, combinations
from typing import Any

from txnflow.config import Config
from txnflow.config.data import DataConfig, SplitConfig
from txnflow.config.values import format_duration, parse_duration
from txnflow.data.database import Connection
from txnflow.data.encoding.label_maturity import covering_delay, label_warnings, reporting_lags, stray_event_warnings
from txnflow.data.encoding.label_times import count_periods, period_problems
from txnflow.data.events import EventTable
from txnflow.errors import ConfigError, DataError
from txnflow.features.periods import DAY, HOUR, SECOND, labels_as_of, microseconds, plan_periods, show_time
from txnflow.onboarding.draft import Draft

_DELAYS = ("7d", "1d", "1h")
_MAX_BOUNDARIES = 60
_POSITIVE_SHARES = (0.6, 0.2, 0.2)


def propose_delay(draft: Draft, event_table: EventTable) -> None:
    """The delay that the label file shows, or else a week. It is shortened if it would leave too little history."""
    span = event_table.last_time - event_table.first_time
    covering = covering_delay(reporting_lags(event_table.events))
    if covering is not None and 3 * microseconds(covering) <= span:
        draft.propose("label_delay", format_duration(covering), "95% of the frauds were reported by then")
        return
    delay = next((delay for delay in _DELAYS if 6 * microseconds(parse_duration(delay)) <= span), "0s")
    note = "" if delay == _DELAYS[0] and covering is None else "; shortened to fit the history"
    draft.propose("label_delay", delay, f"how long until a label can be trusted{note}")


def propose_split(draft: Draft, con: Connection, data: DataConfig, event_table: EventTable) -> None:
    """Needs the table `events`. If the targets have set a split, it is only checked."""
    draft.warnings += [*stray_event_warnings(event_table.events, data), *label_warnings(data, event_table)]
    as_of = labels_as_of(data, event_table.last_time)
    best = None
    reasons = []
    for split in [draft.split] if draft.split else _candidates(con, data, event_table):
        config = Config(data=data, split=SplitConfig(**split))
        try:
            periods = plan_periods(config, event_table.first_time, event_table.last_time)
        except (DataError, ConfigError) as error:
            reasons.append(str(error))
            continue
        counts = count_periods(event_table.events, config, periods, as_of)
        if problems := period_problems(counts, data.labelled):
            reasons += problems
        elif not data.labelled or counts["test"].positives:
            best = split, counts
            break
        else:
            best = best or (split, counts)
    if best is None:
        note = f"No split could be found that a run can train on. With the first one tried: {reasons[0]}"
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


def _candidates(con: Connection, data: DataConfig, event_table: EventTable) -> Iterator[dict[str, Any]]:
    """First lengths, which move along as the data grows, and then fixed times that divide the positives."""
    delay = microseconds(data.label_delay) if data.labelled else 0
    end = min(event_table.last_time + 1, labels_as_of(data, event_table.last_time) - delay)
    span = end - delay - event_table.first_time
    step = next((step for step in (DAY, HOUR) if span >= 20 * step), SECOND)
    length = format_duration(timedelta(microseconds=max(1, round(0.15 * span / step)) * step))
    yield {"validation": length, "test": length}

    rows = con.execute(
        f"""SELECT time - (time % {step} + {step}) % {step}, count(*) FROM events
        WHERE label = 1 AND time < {end} GROUP BY 1 ORDER BY 1"""
    ).fetchall()
    times = [time for time, _ in rows]
    totals = [0, *accumulate(count for _, count in rows)]

    def imbalance(starts: tuple[int, int]) -> tuple[int, float]:
        ends = (starts[0], starts[1] - delay, starts[1])
        train, before_gap, before_test = (totals[bisect_left(times, time)] for time in ends)
        positives = (train, before_gap - train, totals[-1] - before_test)
        deviation = sum(
            abs(count / totals[-1] - share) for count, share in zip(positives, _POSITIVE_SHARES, strict=True)
        )
        return sum(count <= 0 for count in positives), deviation

    def as_setting(time: int) -> int | float | str:
        shown = show_time(time, data.time_unit)
        return shown.removesuffix("T00:00:00Z") if isinstance(shown, str) else shown

    boundaries = times[1 :: len(times) // _MAX_BOUNDARIES + 1]
    pairs = sorted(combinations(boundaries, 2), key=imbalance)[:5]
    # With too few positives for a test, at least training and validation can each have some.
    pairs += [(boundary, times[-1] + step + delay) for boundary in boundaries[-1:]]
    for validation_start, test_start in pairs:
        yield {"validation_start": as_setting(validation_start), "test_start": as_setting(test_start)}
