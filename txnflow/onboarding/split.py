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
_CUTS = 60
_SHARES = (0.6, 0.2, 0.2)


def propose_delay(draft: Draft, loaded: EventTable) -> None:
    """What the label file shows, else a week; but a shorter one if too little of the history would be left."""
    span = loaded.last_time - loaded.first_time
    covering = covering_delay(reporting_lags(loaded.events))
    if covering is not None and 3 * microseconds(covering) <= span:
        draft.propose("label_delay", format_duration(covering), "95% of the frauds were reported by then")
        return
    delay = next((delay for delay in _DELAYS if 6 * microseconds(parse_duration(delay)) <= span), "0s")
    short = "" if delay == _DELAYS[0] and covering is None else "; short, because the history is"
    draft.propose("label_delay", delay, f"how long until a label can be trusted{short}")


def propose_split(draft: Draft, con: Connection, data: DataConfig, loaded: EventTable) -> None:
    """Needs the table `events`. The split that targets call for is only checked."""
    draft.warnings += [*stray_event_warnings(loaded.events, data), *label_warnings(data, loaded)]
    as_of = labels_as_of(data, loaded.last_time)
    best, reasons = None, []
    for split in [draft.split] if draft.split else _candidates(con, data, loaded):
        config = Config(data=data, split=SplitConfig(**split))
        try:
            periods = plan_periods(data, config.split, loaded.first_time, loaded.last_time)
        except (DataError, ConfigError) as error:
            reasons.append(str(error))
            continue
        counts = count_periods(loaded.events, config, periods, as_of)
        if problems := period_problems(counts, data.labelled):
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


def _candidates(con: Connection, data: DataConfig, loaded: EventTable) -> Iterator[dict[str, Any]]:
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
