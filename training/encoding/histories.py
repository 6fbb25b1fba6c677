"""From `examples` and `events` to the files that a target's arms read, alike in training and in scoring."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from txnflow.training.config.data import DataConfig
from txnflow.training.encoding.examples import aggregate_sql, last_match_sql
from txnflow.training.encoding.labelling import hash_sql
from txnflow.training.encoding.segments import category_hashes
from txnflow.training.features.attributes import Attributes
from txnflow.training.features.columns import create_columns
from txnflow.training.features.cutoffs import CUTOFFS, Cutoffs, Question
from txnflow.training.features.filling import BATCH_ROWS, encode_fields, sequence_layout, starts_of_groups
from txnflow.training.features.passes import BY_ENTITY
from txnflow.training.features.periods import DAY, microseconds
from txnflow.training.features.prepared import SEQUENCES, Sequences
from txnflow.training.features.summaries import MOST_EVENTS, Histories, summarise, summary_names
from txnflow.training.features.tokenizer import LONGEST_GAP, Tokenizer
from txnflow.training.features.windows import first_row_from
from txnflow.training.sources.database import Connection, one

_PERIODS_BACK = 6
_PARTY_DAYS = (30, 90)


def encode_histories(con: Connection, data: DataConfig, tokenizer: Tokenizer, reach: int, folder: Path) -> Histories:
    """Write sequences.arrow, with the events that some example sees."""
    seen = f"""FROM events JOIN (
            SELECT entity, who, min(cutoff) - {reach + LONGEST_GAP} AS opens, max(cutoff) AS closes
            FROM examples GROUP BY entity, who
        ) USING (entity) WHERE time >= opens AND time < closes"""
    # One row more, of no entity, so that padding has a row to point at when nobody has an event.
    columns = create_columns(folder / SEQUENCES, one(con, f"SELECT count(*) {seen}")[0] + 1, sequence_layout(tokenizer))
    columns["entity"][-1], start = np.iinfo(np.int32).max, 0
    selected = ", ".join(["who", "entity", "time", *data.field_columns, *category_hashes(data)])
    batches = con.sql(f"SELECT {selected} {seen} ORDER BY who, time, length(id), id").to_arrow_reader(BATCH_ROWS)
    for batch, new_entity in starts_of_groups(batches, BY_ENTITY):
        encode_fields(batch, new_entity, tokenizer, columns, start)
        columns["entity"][start : (start := start + len(batch))] = batch["who"].to_numpy()
    sequences, asked = Sequences(**columns), con.sql("SELECT who, cutoff FROM examples ORDER BY number").fetchnumpy()
    first, end = (first_row_from(sequences, asked["who"], asked["cutoff"] - back) for back in (reach, 0))
    return Histories(sequences, np.maximum(first, end - MOST_EVENTS), end, asked["cutoff"])


def encode_cutoffs(
    con: Connection,
    data: DataConfig,
    tokenizer: Tokenizer,
    attributes: Attributes,
    question: Question,
    histories: Histories,
    folder: Path,
    on_progress: Callable[[float], None],
) -> list[str]:
    """Write cutoffs.arrow, and return the names of its features."""
    lags = _earlier_periods(con, question)
    others = _own_past(con, question, lags) | _counterparties(con, data, question.plan.reach)
    if attributes.names:
        others |= zip(attributes.names, _latest_attributes(con, data, attributes, question.plan.reach).T, strict=True)
    if question.columns.names:
        own = question.columns.encode(con.sql("FROM examples ORDER BY number").to_arrow_table(), "f")
        others |= zip((f"label file's {name}" for name in question.columns.names), own.T, strict=True)
    summarised = summary_names(question.plan, tokenizer, histories.sequences)

    asked = con.sql(
        f"""SELECT who AS entity, {hash_sql("entity")} AS entity_hash, part, coalesce(label, 'nan') AS label
        FROM examples ORDER BY number"""
    ).fetchnumpy()
    asked |= {"time": histories.cutoff, "first": histories.first, "end": histories.end}
    asked["last_period"] = lags[0] if lags else np.full(len(histories), np.nan)
    layout = {name: values.dtype for name, values in asked.items()}
    layout["context"] = np.dtype(("f4", (len(summarised) + len(others),)))
    columns, start = create_columns(folder / CUTOFFS, len(histories), layout), 0
    for name, values in asked.items():
        columns[name][:] = values
    context = Cutoffs(**columns).context
    for part in histories.parts():
        rows = slice(start, start := start + len(part))
        context[rows] = np.column_stack(
            [summarise(question.plan, tokenizer, part), *(v[rows] for v in others.values())]
        )
        on_progress(start / len(histories))
    return [*summarised, *others]


def _by_example(con: Connection, query: str) -> np.ndarray:
    return con.sql(f"SELECT coalesce(value::DOUBLE, 'nan') AS value FROM ({query}) ORDER BY number").fetchnumpy()[
        "value"
    ]


def _earlier_periods(con: Connection, question: Question) -> list[np.ndarray]:
    """The target's own aggregate over the horizons before the cutoff, latest first."""
    if not (horizon := question.target.horizon):
        return []
    count = min(max(question.plan.reach // microseconds(horizon), 1), _PERIODS_BACK)
    return [_by_example(con, aggregate_sql(question.target, back)) for back in range(1, count + 1)]


def _own_past(con: Connection, question: Question, lags: list[np.ndarray]) -> dict[str, np.ndarray]:
    found = {f"own past: {back} horizons back": np.arcsinh(values) for back, values in enumerate(lags, 1)}
    for count in sorted({min(3, len(lags)), len(lags)} - {0, 1}):
        latest = np.ma.masked_invalid(lags[:count])
        for name, figure in (("median", np.ma.median), ("mean", np.ma.mean), ("least", np.ma.min)):
            found[f"own past: {name} of {count} horizons"] = np.arcsinh(figure(latest, axis=0).filled(np.nan))
    if question.target.where:
        since = _by_example(con, last_match_sql(question.target, question.plan.reach))
        found["own past: days since an event that counts"] = np.log1p(since / DAY)
    return found


def _within(span: int) -> str:
    return f"""FROM examples LEFT JOIN events
        ON events.entity = examples.entity AND time < cutoff AND time >= cutoff - {span}"""


def _counterparties(con: Connection, data: DataConfig, reach: int) -> dict[str, np.ndarray]:
    spans = {f" in {days}d": days * DAY for days in _PARTY_DAYS if days * DAY < reach} | {"": reach}
    return {
        f"{name}: distinct counterparties{words}": np.log1p(
            _by_example(con, f"SELECT number, count(DISTINCT p{index}) AS value {_within(span)} GROUP BY number")
        )
        for index, name in enumerate(data.counterparties)
        for words, span in spans.items()
    }


def _latest_attributes(con: Connection, data: DataConfig, attributes: Attributes, reach: int) -> np.ndarray:
    latest = ", ".join(f"arg_max_null({c.alias}, (time, length(id), id)) AS {c.alias}" for c in data.attribute_columns)
    return attributes.encode(
        con.sql(f"SELECT {latest} {_within(reach)} GROUP BY number ORDER BY number").to_arrow_table()
    )
