"""Immature or missing labels and wrong dates, which no single row shows."""

from datetime import timedelta

import numpy as np

from txnflow.config.data import DataConfig
from txnflow.config.values import format_duration
from txnflow.data.database import one
from txnflow.data.encoding.fitted_encoders import quantiles
from txnflow.data.encoding.label_times import DAY_OF_TIME
from txnflow.data.events import EventTable
from txnflow.data.headers import quoted
from txnflow.data.shards import Shards
from txnflow.errors import DataError
from txnflow.features.periods import DAY, HOUR, Periods, labels_as_of, microseconds, show_day, show_time

_COVERED = 0.95
"""The label delay should cover this share of the fraud reports."""
_MOST_UNREPORTED = 0.25
"""If a larger share of the test's frauds cannot have been reported yet, its metrics mean nothing."""
_FEW_LATE = 5
"""Fewer late reports than this get no warning."""
_FEW_LAGS = 20
"""With fewer reports than this in the earlier half of the time, all are used."""
_STRAY_SHARE = 0.01
"""Up to this share of the rows, lying days before or after all others, are taken for wrong dates."""
_NEARBY_DAYS = 90
_MISSED_FRAUDS = 7
"""A month that should have this many has none by chance once in a thousand times."""


def label_warnings(data: DataConfig, table: EventTable) -> list[str]:
    if not data.labelled:
        return []
    events = table.events
    as_of = labels_as_of(data, table.last_time)
    return [*_too_short_a_delay(events, data), *_late_reports(events, data, as_of), *_empty_months(events, data, as_of)]


def refuse_immature_test(events: Shards, data: DataConfig, periods: Periods, as_of: int) -> None:
    """The label file's earlier reports show how many of the test's frauds are still to come at `as_of`."""
    lags = reporting_lags(events) if data.label_file else np.zeros(0)
    delay = covering_delay(lags)
    if len(lags) < _FEW_LAGS or delay is None:
        return
    # For each lag, the share of the test period whose frauds it would keep unreported.
    unreported = np.clip((periods.test_end + lags - as_of) / (periods.test_end - periods.test_start), 0, 1).mean()
    if unreported > _MOST_UNREPORTED:
        raise DataError(
            f"About {unreported:.0%} of the test period's frauds are not reported by "
            f"{show_time(as_of, data.time_unit)}, going by how long earlier reports took. They would count as genuine, "
            f"so the metrics and any promotion would be wrong. Set data.label_delay: {format_duration(delay)}, which "
            f"covers {_COVERED:.0%}, and let split.test_end follow from it. If the labels were extracted later, set "
            "data.as_of."
        )


def reporting_lags(events: Shards) -> np.ndarray:
    """How long after their events the frauds of a label file were reported.

    They are of the earlier half of the time, if that has enough: of recent frauds only the quick reports have come.
    """
    listed = events.map("SELECT time, known_at - time AS lag FROM events WHERE known_at IS NOT NULL")
    reports = events.con.sql(f"FROM {listed}").fetchnumpy()
    [middle] = quantiles(events.unlabelled(), "time", [0.5]) or [0]
    early = reports["lag"][reports["time"] < middle]
    return early if len(early) >= _FEW_LAGS else reports["lag"]


def covering_delay(lags: np.ndarray) -> timedelta | None:
    """The delay, in whole days or hours, within which 95% were reported. None if there are too few to tell."""
    if len(lags) < _FEW_LATE:
        return None
    lag = int(np.quantile(lags, _COVERED, method="inverted_cdf"))
    step = DAY if lag > DAY else HOUR
    return timedelta(microseconds=-(-lag // step) * step)


def _too_short_a_delay(events: Shards, data: DataConfig) -> list[str]:
    lags = reporting_lags(events) if data.label_file else np.zeros(0)
    late = int((lags > microseconds(data.label_delay)).sum())
    delay = covering_delay(lags)
    if late < _FEW_LATE or delay is None or delay <= data.label_delay:
        return []
    return [
        f"{late / len(lags):.0%} of the listed frauds were reported later than data.label_delay "
        f"({format_duration(data.label_delay)}) after their event. Recent frauds that are not reported yet count as "
        "genuine, which lowers the metrics. "
        f"Set data.label_delay: {format_duration(delay)}, which covers {_COVERED:.0%}."
    ]


def _late_reports(events: Shards, data: DataConfig, as_of: int) -> list[str]:
    late = events.count(f"known_at >= {as_of}") if data.label_file else 0
    if not late or data.as_of is not None:
        return []
    return [
        f"{late:,} listed frauds became known after the last event ({show_time(as_of, data.time_unit)}) "
        "and do not count as frauds. To count them, set data.as_of to when the labels were extracted."
    ]


def _empty_months(events: Shards, data: DataConfig, as_of: int) -> list[str]:
    daily = events.between(end=as_of - microseconds(data.label_delay)).map(
        f"""SELECT {DAY_OF_TIME} AS day, count(*) AS events, count(*) FILTER (label = 1) AS frauds
        FROM events WHERE label IS NOT NULL GROUP BY day"""
    )
    months = events.con.sql(
        f"""SELECT min(day), max(day), sum(events), sum(frauds) FROM {daily}
        GROUP BY date_trunc('month', make_timestamp(day * {DAY})) ORDER BY 1"""
    ).fetchall()
    rates = [frauds / total for _, _, total, frauds in months if frauds]
    rate = float(np.median(rates)) if rates else 0.0
    empty = [(days, total) for *days, total, frauds in months if not frauds and total * rate >= _MISSED_FRAUDS]
    if not empty:
        return []
    spans = ", ".join(" to ".join(show_day(day, data.time_unit) for day in days) for days, _ in empty[:6])
    more = " and more" if len(empty) > 6 else ""
    subject = "A month has" if len(empty) == 1 else f"{len(empty)} months have"
    total = sum(total for _, total in empty)
    return [
        f"{subject} no fraud at all ({spans}{more}), where the others suggest about {total * rate:,.0f} in "
        f"{total:,} events. If those labels were not exported, their frauds count as genuine. Export them, leave the "
        "labels empty, or set split.labels_from."
    ]


def stray_event_warnings(events: Shards, data: DataConfig) -> list[str]:
    """A few events that lie far before or after all others. The split and `as_of` are computed from the extremes."""
    daily = events.map(f"SELECT {DAY_OF_TIME} AS day, min(time) a, max(time) z, count(*) n FROM events GROUP BY day")
    days = events.con.sql(f"SELECT min(a), max(z), sum(n) FROM {daily} GROUP BY day ORDER BY day").fetchall()
    first, last, counts = np.array(days).T
    warnings = []
    # The start is checked as the end of the table with time reversed.
    for sign, ends in ((-1, (-last[::-1], -first[::-1], counts[::-1])), (1, (first, last, counts))):
        edge = _end_before_strays(*ends)
        if edge is None or (sign > 0 and data.as_of is not None):
            continue
        strays = events.map(f"SELECT time, position, id FROM events WHERE {sign} * time > {edge}")
        query = f"SELECT count(*), arg_max((time, position, id), ({sign} * time, -position)) FROM {strays}"
        count, (time, position, name) = one(events.con, query)
        row = f"Row {position + 1:,}" + (f" (id {quoted(name)})" if data.id else "")
        others = f"all but {count - 1:,} of the other" if count > 1 else "the other"
        moves = "the split"
        cure = ""
        if sign > 0 and data.labelled:
            moves += " and as_of, so that frauds which are not reported yet count as genuine"
            cure = ", or set data.as_of"
        warnings.append(
            f"{row} is dated {show_time(time, data.time_unit)}, but {others} events {'end' if sign > 0 else 'begin'} "
            f"at {show_time(sign * edge, data.time_unit)}. That moves {moves}. Fix or remove "
            f"{'those rows' if count > 1 else 'the row'}{cure}."
        )
    return warnings


def _end_before_strays(first: np.ndarray, last: np.ndarray, events: np.ndarray) -> int | None:
    """Given each active day's times and count: where the last 1% of events has a pause that is unlike those before."""
    pauses = first[1:] - last[:-1]
    in_tail = events.sum() - np.cumsum(events)[:-1] <= max(1, events.sum() * _STRAY_SHARE)
    if events.sum() < _FEW_LAGS:
        return None
    for day in np.flatnonzero(in_tail & (pauses > DAY)):
        # A table that starts or ends slowly has ever longer pauses, each not far from those before it.
        if pauses[day] > 2 * pauses[max(day - _NEARBY_DAYS, 0) : day].max(initial=0):
            return int(last[day])
    return None
