"""From `examples` and `events` to the files that a target's candidate models read, alike in training and in scoring."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np

from txnflow.config.data import DataConfig
from txnflow.data.database import Connection, one
from txnflow.data.encoding.example_builder import aggregate_sql, last_match_sql
from txnflow.data.encoding.label_times import hash_sql
from txnflow.data.encoding.segments import category_hashes
from txnflow.features.attributes import AttributeEncoder
from txnflow.features.column_files import create_columns
from txnflow.features.cutoff_aggregates import MOST_EVENTS, Histories, cutoff_feature, summarise, summary_features
from txnflow.features.cutoffs import CUTOFFS, TargetSpec
from txnflow.features.event_encoding import BATCH_ROWS, encode_fields, sequence_layout, starts_of_groups
from txnflow.features.feature_groups import BY_ENTITY
from txnflow.features.periods import DAY, microseconds
from txnflow.features.prepared import SEQUENCES, Sequences
from txnflow.features.spec import LOG_COUNT, Features, FeatureSpec, Unit, select
from txnflow.features.tokenizer import LONGEST_GAP, Tokenizer
from txnflow.features.windows import first_row_from

_PERIODS_BACK = 6
_PARTY_DAYS = (30, 90)
_ByExample = Callable[[str], np.ndarray]
"""From a query of `number` and `value` to each example's value."""


def encode_histories(con: Connection, data: DataConfig, tokenizer: Tokenizer, reach: int, folder: Path) -> Histories:
    """Write sequences.arrow, with the events that some example sees."""
    seen = f"""FROM events JOIN (
            SELECT entity, who, min(cutoff) - {reach + LONGEST_GAP} AS opens, max(cutoff) AS closes
            FROM examples GROUP BY entity, who
        ) USING (entity) WHERE time >= opens AND time < closes"""
    # One row more, of no entity, so that padding has a row to point at when nobody has an event.
    columns = create_columns(folder / SEQUENCES, one(con, f"SELECT count(*) {seen}")[0] + 1, sequence_layout(tokenizer))
    columns["entity"][-1] = np.iinfo(np.int32).max
    start = 0
    selected = ", ".join(["who", "entity", "time", *data.field_columns, *category_hashes(data)])
    batches = con.sql(f"SELECT {selected} {seen} ORDER BY who, time, length(id), id").to_arrow_reader(BATCH_ROWS)
    for batch, new_entity in starts_of_groups(batches, BY_ENTITY):
        encode_fields(batch, new_entity, tokenizer, columns, start)
        columns["entity"][start : start + len(batch)] = batch["who"].to_numpy()
        start += len(batch)
    sequences = Sequences(**columns)
    asked = con.sql("SELECT who, cutoff FROM examples ORDER BY number").fetchnumpy()
    first, end = (first_row_from(sequences, asked["who"], asked["cutoff"] - back) for back in (reach, 0))
    return Histories(sequences, np.maximum(first, end - MOST_EVENTS), end, asked["cutoff"])


def encode_cutoffs(
    con: Connection,
    data: DataConfig,
    tokenizer: Tokenizer,
    attributes: AttributeEncoder,
    question: TargetSpec,
    histories: Histories,
    folder: Path,
    on_progress: Callable[[float], None],
) -> None:
    """Write cutoffs.arrow, with exactly the features that the question lists."""
    selected = select(available_features(data, tokenizer, attributes, question), question)
    by_example = cache(partial(_by_example, con))
    lags = _earlier_periods(by_example, question)
    others = [values for _, values in _queried(by_example, data, question)]
    if attributes.names:
        others.append(_latest_attributes(con, data, attributes, question.plan.reach))
    if question.columns.names:
        others.append(question.columns.encode(con.sql("FROM examples ORDER BY number").to_arrow_table(), "f"))

    asked = con.sql(
        f"""SELECT who AS entity, {hash_sql("entity")} AS entity_hash, part, coalesce(label, 'nan') AS label
        FROM examples ORDER BY number"""
    ).fetchnumpy()
    asked |= {"time": histories.cutoff, "first": histories.first, "end": histories.end}
    asked["last_period"] = lags[0] if lags else np.full(len(histories), np.nan)
    layout = {name: values.dtype for name, values in asked.items()}
    layout["context"] = np.dtype(("f4", (len(selected),)))
    columns = create_columns(folder / CUTOFFS, len(histories), layout)
    for name, values in asked.items():
        columns[name][:] = values
    done = 0
    for part in histories.parts():
        rows = slice(done, done + len(part))
        table = np.column_stack([summarise(question.plan, tokenizer, part), *(values[rows] for values in others)])
        columns["context"][rows] = table[:, selected]
        done = rows.stop
        on_progress(done / len(histories))


def cutoff_features(
    data: DataConfig, tokenizer: Tokenizer, attributes: AttributeEncoder, question: TargetSpec
) -> list[FeatureSpec]:
    """Exactly those that a stored question lists, in its order."""
    available = available_features(data, tokenizer, attributes, question)
    return [available[place] for place in select(available, question)]


def available_features(
    data: DataConfig, tokenizer: Tokenizer, attributes: AttributeEncoder, question: TargetSpec
) -> list[FeatureSpec]:
    """All that this release computes for a question, in the order in which `encode_cutoffs` does."""
    queried = [feature for feature, _ in _queried(lambda query: np.zeros(0), data, question)]
    label_file = question.columns.features("label file's ")
    return [*summary_features(question.plan, tokenizer), *queried, *attributes.features(), *label_file]


def _by_example(con: Connection, query: str) -> np.ndarray:
    ordered = con.sql(f"SELECT coalesce(value::DOUBLE, 'nan') AS value FROM ({query}) ORDER BY number")
    return ordered.fetchnumpy()["value"]


def _earlier_periods(by_example: _ByExample, question: TargetSpec) -> list[np.ndarray]:
    """The target's own aggregate over the horizons before the cutoff, latest first."""
    horizon = question.target.horizon
    if not horizon:
        return []
    count = min(max(question.plan.reach // microseconds(horizon), 1), _PERIODS_BACK)
    return [by_example(aggregate_sql(question.target, back)) for back in range(1, count + 1)]


def _queried(by_example: _ByExample, data: DataConfig, question: TargetSpec) -> Features:
    """The features that need the table's own columns, and so come from SQL."""
    yield from _own_past(by_example, question)
    reach = question.plan.reach
    for index, name in enumerate(data.counterparties):
        for days in [*(days for days in _PARTY_DAYS if days * DAY < reach), None]:
            window = f" in {days}d" if days else ""
            within = _within(days * DAY if days else reach)
            count = by_example(f"SELECT number, count(DISTINCT p{index}) AS value {within} GROUP BY number")
            feature = cutoff_feature(
                name, f"distinct counterparties{window}", LOG_COUNT, f"distinct {name}{window}", days
            )
            yield feature, np.log1p(count)


def _own_past(by_example: _ByExample, question: TargetSpec) -> Features:
    own_past = partial(cutoff_feature, "own past")
    unit = Unit("number", np.sinh)
    lags = _earlier_periods(by_example, question)
    for back, values in enumerate(lags, 1):
        name = f"{back} horizons back"
        yield own_past(name, unit, f"the target's own aggregate {name}"), np.arcsinh(values)
    for count in sorted({min(3, len(lags)), len(lags)} - {0, 1}):
        latest = np.ma.masked_invalid(lags[:count])
        for figure, reduce in (("median", np.ma.median), ("mean", np.ma.mean), ("least", np.ma.min)):
            name = f"{figure} of {count} horizons"
            feature = own_past(name, unit, f"the target's own aggregate, as the {name}")
            yield feature, np.arcsinh(reduce(latest, axis=0).filled(np.nan))
    if question.target.where:
        since = by_example(last_match_sql(question.target, question.plan.reach))
        yield own_past("days since an event that counts", LOG_COUNT), np.log1p(since / DAY)


def _within(span: int) -> str:
    return f"""FROM examples LEFT JOIN events
        ON events.entity = examples.entity AND time < cutoff AND time >= cutoff - {span}"""


def _latest_attributes(con: Connection, data: DataConfig, attributes: AttributeEncoder, reach: int) -> np.ndarray:
    latest = ", ".join(f"arg_max_null({c.alias}, (time, length(id), id)) AS {c.alias}" for c in data.attribute_columns)
    return attributes.encode(
        con.sql(f"SELECT {latest} {_within(reach)} GROUP BY number ORDER BY number").to_arrow_table()
    )
