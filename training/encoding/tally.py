"""Counting a table's events by day, alike for the model's memory and for what it later scores."""

from pathlib import Path

import numpy as np

from txnflow.training.config import Config
from txnflow.training.encoding.labelling import keeps_labels, label_known_at
from txnflow.training.features.passes import Pass, context_names, history_needed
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
from txnflow.training.sources.database import Connection, one

DAY_OF_TIME = f"(time - (time % {DAY} + {DAY}) % {DAY}) // {DAY}"
PRESENT = "present: "
_FAR = 5


def tally(
    con: Connection, table: str, config: Config, tokenizer: Tokenizer, days: np.ndarray, label: str = "label"
) -> dict[str, Tally]:
    """For each of the sorted `days`, which count from 1970."""
    data = config.data
    # What is counted, what it is a part of, and the least of its usual share that an ordinary day has.
    counts = {
        "events": ("count(*)", "days", 0.3),
        "distinct": (f"count(DISTINCT hash({', '.join(['entity', 'time', *data.field_columns])}))", "events", 0.7),
        **{PRESENT + column.name: (f"count({column.alias})", "events", 0.2) for column in data.columns},
    }
    if data.amount:
        counts["not large"] = f"count_if(abs(n0) <= $unit * {_FAR})", PRESENT + data.amount, 0.3
        counts["not small"] = f"count_if(abs(n0) >= $unit / {_FAR})", PRESENT + data.amount, 0.3
    if data.labelled:
        counts["labelled"] = "count(known)", "events", 0.3
        counts["frauds"] = "count_if(known = 1)", "labelled", 0.1
        counts["genuine"] = "count_if(known = 0)", "labelled", 0.3
    rows = con.execute(
        f"""SELECT day, {", ".join(f"coalesce({sql}, 0)" for sql, _, _ in counts.values())}
        FROM (SELECT *, {DAY_OF_TIME} AS day, CASE WHEN {keeps_labels(config)} THEN {label} END AS known FROM {table})
        WHERE day IN (SELECT unnest($days::BIGINT[])) GROUP BY day""",
        {"days": days.tolist()} | ({"unit": tokenizer.amount_unit} if data.amount else {}),
    ).fetchall()
    matrix = np.zeros((len(days), len(counts)))
    for day, *values in rows:
        matrix[np.searchsorted(days, day)] = values
    found = dict(zip(counts, matrix.T, strict=True)) | {"days": np.ones(len(days))}
    return {name: Tally(found[name], found[among], least) for name, (_, among, least) in counts.items()}


def remember(
    con: Connection,
    config: Config,
    tokenizer: Tokenizer,
    context: list[Pass],
    periods: Periods,
    as_of: int,
) -> Usual:
    """From the table `events`. Its signs are left for `with_signs`."""
    end = periods.validation_end
    first_day = max(periods.start // DAY + 1, end // DAY - REMEMBERED_DAYS)  # whole days only
    label = label_known_at(config, min(as_of, periods.test_start))
    tallies = tally(con, "events", config, tokenizer, np.arange(first_day, end // DAY), label)

    lately = f"FROM events WHERE time BETWEEN {end - history_needed(config, context)} AND {end - 1}"
    parties = {}
    for index, name in enumerate(config.data.counterparties):
        sizes = f"SELECT count(*)::HUGEINT AS size {lately} AND p{index} IS NOT NULL GROUP BY p{index}"
        parties[name] = one(con, f"SELECT coalesce(round(sum(size) ** 2 / sum(size * size), 1), 1) FROM ({sizes})")[0]

    return Usual(
        first_day=first_day,
        counts={name: Count.of(each) for name, each in tallies.items()},
        entities=one(con, f"SELECT count(*) FROM (SELECT DISTINCT entity {lately})")[0],
        parties=parties,
        since=end,
        fields={},
    )


def with_signs(usual: Usual, tokenizer: Tokenizer, context: list[Pass], periods: Periods, folder: Path) -> Usual:
    """From the encoded events in `folder`."""
    sequences = Sequences.open(folder)
    rows = rows_to_learn_from(sequences, periods)
    sample = Sample.of(tokenizer, sequences, Examples.open(folder).context, context_names(context), rows)
    signs = {
        "fields": learn_signs(sample, sample.fields, tokenizer.fields),
        "context": learn_signs(sample, sample.context, []),
    }
    return usual.model_copy(update={"since": int(sample.time.min(initial=usual.since)), **signs})
