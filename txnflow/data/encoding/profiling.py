"""Profiling a table's events. The same daily counts are taken in training and of what is scored later."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from txnflow.config import Config
from txnflow.data.database import one
from txnflow.data.distributed_query import scan
from txnflow.data.encoding.label_times import DAY_OF_TIME, keeps_labels, label_known_at
from txnflow.data.encoding.partition_tasks import EncodingSpec
from txnflow.data.encoding.segments import Segment
from txnflow.data.shards import Shard, Shards
from txnflow.features.feature_groups import feature_names, history_needed
from txnflow.features.input_profile import (
    AMOUNT_FACTOR,
    MAX_SAMPLE,
    DailyCounts,
    DailyRate,
    InputProfile,
    ShareRanges,
    field_columns,
    fit_ranges,
)
from txnflow.features.periods import DAY, Periods
from txnflow.features.prepared import EVENTS, Examples, Sequences
from txnflow.features.tokenizer import Tokenizer

PRESENT = "present: "
LABEL_COUNTS = ("labelled", "frauds", "genuine")
_TOLERANCE = 0.3
_FRAUD_TOLERANCE = 0.1
"""A run of days is suspect below this share of its usual count."""
_PROFILED_DAYS = 365
_SAMPLE_DAYS = 28
_MIN_SAMPLE = 5_000


class _Count(NamedTuple):
    sql: str
    part_of: str
    tolerance: float = _TOLERANCE


def count_by_day(
    events: Shards,
    config: Config,
    tokenizer: Tokenizer,
    days: np.ndarray,
    label: str = "label",
    whole_days: Shards | None = None,
) -> dict[str, DailyCounts]:
    """For each of the sorted `days`, which count from 1970.

    Where a day may lie in several shards, `whole_days` has the events in shards that split none. It needs no labels.
    """
    data = config.data
    content = ", ".join(["entity", "time", *data.field_columns])
    counts = {
        "events": _Count("count(*)", "days"),
        "distinct": _Count(f"count(DISTINCT hash({content}))", "events", 0.7),
        **{PRESENT + column.name: _Count(f"count({column.alias})", "events", 0.2) for column in data.columns},
    }
    if data.amount:
        typical = f"'{tokenizer.amount_unit!r}'::DOUBLE"
        counts["not large"] = _Count(f"count_if(abs(n0) <= {typical} * {AMOUNT_FACTOR})", PRESENT + data.amount)
        counts["not small"] = _Count(f"count_if(abs(n0) >= {typical} / {AMOUNT_FACTOR})", PRESENT + data.amount)
    daily = _by_day(whole_days or events, counts, days) | {"days": np.ones(len(days))}
    if data.labelled:
        known = f"CASE WHEN {keeps_labels(config)} THEN {label} END"
        label_counts = {
            "labelled": _Count(f"count({known})", "events"),
            "frauds": _Count(f"count_if({known} = 1)", "labelled", _FRAUD_TOLERANCE),
            "genuine": _Count(f"count_if({known} = 0)", "labelled"),
        }
        counts |= label_counts
        daily |= _by_day(events, label_counts, days)
    return {name: DailyCounts(daily[name], daily[count.part_of], count.tolerance) for name, count in counts.items()}


def _by_day(events: Shards, counts: dict[str, _Count], days: np.ndarray) -> dict[str, np.ndarray]:
    columns = ", ".join(f"coalesce({count.sql}, 0)::BIGINT AS count{i}" for i, count in enumerate(counts.values()))
    bounds = (int(days[0]) * DAY, (int(days[-1]) + 1) * DAY) if len(days) else (0, 0)
    by_day = events.between(*bounds).map(f"SELECT {DAY_OF_TIME} AS day, {columns} FROM events GROUP BY day")
    matrix = np.zeros((len(days), len(counts)))
    query = f"FROM {by_day} WHERE day IN (SELECT unnest(?::BIGINT[]))"
    for day, *values in events.con.execute(query, [days.tolist()]).fetchall():
        matrix[np.searchsorted(days, day)] += values
    return dict(zip(counts, matrix.T, strict=True))


def profile_inputs(
    spec: EncodingSpec, events: Shards, segments: list[Segment], periods: Periods, folder: Path
) -> InputProfile:
    """`folder` has the events encoded."""
    config = spec.config
    tokenizer = spec.tokenizer
    days = [Shard(f"FROM {scan([segment.folder / EVENTS])}", segment.first, segment.last) for segment in segments]
    whole_days = Shards(events.con, days, events.runner)
    end = periods.validation_end
    first_day = max(periods.start // DAY + 1, end // DAY - _PROFILED_DAYS)  # whole days only
    label = label_known_at(config, min(spec.selection.as_of, periods.test_start))
    recent = events.unlabelled().between(end - history_needed(config, spec.groups), end)
    with ThreadPoolExecutor(1, "ranges") as pool:  # they take one core, and the queries leave gaps
        ranges = pool.submit(_sample_ranges, spec, periods, folder)
        counts = count_by_day(events, config, tokenizer, np.arange(first_day, end // DAY), label, whole_days)
        entities = recent.count_distinct("entity")
        parties = {name: _effective_count(recent, f"p{index}") for index, name in enumerate(config.data.counterparties)}
    since, fields, context = ranges.result()
    return InputProfile(
        first_day=first_day,
        counts={name: DailyRate.fit(daily) for name, daily in counts.items()},
        entities=entities,
        parties=parties,
        since=since,
        fields=fields,
        context=context,
    )


def _sample_ranges(spec: EncodingSpec, periods: Periods, folder: Path) -> tuple[int, ShareRanges, ShareRanges]:
    """When a sample of recent events begins, the ranges of its fields, and those of its features."""
    sequences = Sequences.open(folder)
    rows = _sample_rows(sequences, periods)
    time = sequences.time[rows]
    fields = field_columns(spec.tokenizer, sequences.tokens[rows])
    features = dict(zip(feature_names(spec.groups), Examples.open(folder).context[rows].T.copy(), strict=False))
    since = int(time.min(initial=periods.validation_end))
    return since, fit_ranges(fields, time, spec.tokenizer.fields), fit_ranges(features, time, [])


def _effective_count(events: Shards, column: str) -> float:
    sums = events.shuffle(
        f"SELECT hash({column}) AS hashed, count(*) AS size FROM events WHERE {column} IS NOT NULL GROUP BY hashed",
        """SELECT sum(size)::BIGINT AS size, sum(size * size)::DECIMAL(38, 0) AS square
        FROM (SELECT sum(size) AS size FROM events GROUP BY hashed)""",
    )
    return one(events.con, f"SELECT coalesce(round(sum(size) ** 2 / sum(square), 1), 1) FROM {sums}")[0]


def _sample_rows(sequences: Sequences, periods: Periods) -> np.ndarray:
    """Of the last weeks before the test, or of more if those have few events, but of the table's later half only."""
    end = periods.validation_end
    half = (end - periods.start) // 2
    span = _SAMPLE_DAYS * DAY
    while True:
        rows = sequences.rows_between(end - min(span, half), end)
        if len(rows) >= _MIN_SAMPLE or span >= half:
            return rows[:: len(rows) // MAX_SAMPLE + 1]
        span *= 2
