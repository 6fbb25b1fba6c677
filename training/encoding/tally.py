"""Counting a table's events by day, alike for the model's memory and for what it later scores."""

from pathlib import Path

import numpy as np

from txnflow.training.config import Config
from txnflow.training.encoding.labelling import keeps_labels, label_known_at
from txnflow.training.features.passes import FeatureGroup, context_names, history_needed
from txnflow.training.features.periods import DAY, Periods
from txnflow.training.features.prepared import Examples, Sequences
from txnflow.training.features.tokenizer import Tokenizer
from txnflow.training.features.usual import (
    REMEMBERED_DAYS,
    Count,
    Sample,
    Tally,
    Usual,
    learn_signs,
    rows_to_learn_from,
)
from txnflow.training.sources.database import one
from txnflow.training.sources.shards import Shards

DAY_OF_TIME = f"(time - (time % {DAY} + {DAY}) % {DAY}) // {DAY}"
PRESENT = "present: "
_FAR = 5


def tally(
    events: Shards,
    config: Config,
    tokenizer: Tokenizer,
    days: np.ndarray,
    label: str = "label",
    whole_days: Shards | None = None,
) -> dict[str, Tally]:
    """For each of the sorted `days`, which count from 1970.

    Where a day may lie in several shards, `whole_days` has the events in shards that part none. It needs no labels.
    """
    data = config.data
    # What is counted, what it is a part of, and the least of its usual share that an ordinary day has.
    counts = {
        "events": ("count(*)", "days", 0.3),
        "distinct": (f"count(DISTINCT hash({', '.join(['entity', 'time', *data.field_columns])}))", "events", 0.7),
        **{PRESENT + column.name: (f"count({column.alias})", "events", 0.2) for column in data.columns},
    }
    if data.amount:
        counts["not large"] = (
            f"count_if(abs(n0) <= '{tokenizer.amount_unit!r}'::DOUBLE * {_FAR})",
            PRESENT + data.amount,
            0.3,
        )
        counts["not small"] = (
            f"count_if(abs(n0) >= '{tokenizer.amount_unit!r}'::DOUBLE / {_FAR})",
            PRESENT + data.amount,
            0.3,
        )
    found = _by_day(whole_days or events, counts, days) | {"days": np.ones(len(days))}
    if data.labelled:
        known = f"CASE WHEN {keeps_labels(config)} THEN {label} END"
        of_labels = {
            "labelled": (f"count({known})", "events", 0.3),
            "frauds": (f"count_if({known} = 1)", "labelled", 0.1),
            "genuine": (f"count_if({known} = 0)", "labelled", 0.3),
        }
        counts, found = counts | of_labels, found | _by_day(events, of_labels, days)
    return {name: Tally(found[name], found[among], least) for name, (_, among, least) in counts.items()}


def _by_day(events: Shards, counts: dict[str, tuple[str, str, float]], days: np.ndarray) -> dict[str, np.ndarray]:
    columns = ", ".join(f"coalesce({sql}, 0)::BIGINT AS count{at}" for at, (sql, _, _) in enumerate(counts.values()))
    bounds = (int(days[0]) * DAY, (int(days[-1]) + 1) * DAY) if len(days) else (0, 0)
    found = events.between(*bounds).each(f"SELECT {DAY_OF_TIME} AS day, {columns} FROM events GROUP BY day")
    matrix = np.zeros((len(days), len(counts)))
    query = f"FROM {found} WHERE day IN (SELECT unnest(?::BIGINT[]))"
    for day, *values in events.con.execute(query, [days.tolist()]).fetchall():
        matrix[np.searchsorted(days, day)] += values
    return dict(zip(counts, matrix.T, strict=True))


def remember(
    events: Shards,
    whole_days: Shards,
    config: Config,
    tokenizer: Tokenizer,
    context: list[FeatureGroup],
    periods: Periods,
    as_of: int,
    folder: Path,
) -> Usual:
    """`folder` has the events encoded."""
    end = periods.validation_end
    first_day = max(periods.start // DAY + 1, end // DAY - REMEMBERED_DAYS)  # whole days only
    label = label_known_at(config, min(as_of, periods.test_start))
    tallies = tally(events, config, tokenizer, np.arange(first_day, end // DAY), label, whole_days)

    lately, parties = events.unlabelled().between(end - history_needed(config, context), end), {}
    for index, name in enumerate(config.data.counterparties):
        sums = lately.regrouped(
            f"SELECT hash(p{index}) AS hashed, count(*) AS size FROM events WHERE p{index} IS NOT NULL GROUP BY hashed",
            """SELECT sum(size)::BIGINT AS size, sum(size * size)::DECIMAL(38, 0) AS square
            FROM (SELECT sum(size) AS size FROM events GROUP BY hashed)""",
        )
        parties[name] = one(events.con, f"SELECT coalesce(round(sum(size) ** 2 / sum(square), 1), 1) FROM {sums}")[0]

    sequences = Sequences.open(folder)
    rows = rows_to_learn_from(sequences, periods)
    sample = Sample.of(tokenizer, sequences, Examples.open(folder).context, context_names(context), rows)
    return Usual(
        first_day=first_day,
        counts={name: Count.of(each) for name, each in tallies.items()},
        entities=lately.count_distinct("entity"),
        parties=parties,
        since=int(sample.time.min(initial=end)),
        fields=learn_signs(sample, sample.fields, tokenizer.fields),
        context=learn_signs(sample, sample.context, []),
    )
