"""From `examples` and `events` to the files that a target's candidate models read, alike in training and in scoring."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np

from txnflow.config.data import DataConfig
from txnflow.data.database import Connection, one
from txnflow.data.encoding.example_builder import aggregate_sql, last_match_sql
from txnflow.data.encoding.label_times import hash_sql
from txnflow.data.encoding.segments import BATCH_ROWS, category_hashes
from txnflow.features import cutoff_aggregates
from txnflow.features.attributes import AttributeEncoder
from txnflow.features.column_files import create_columns
from txnflow.features.cutoff_aggregates import cutoff_feature
from txnflow.features.cutoff_candidates import candidate_features
from txnflow.features.cutoff_histories import Histories
from txnflow.features.cutoffs import CUTOFFS, TargetSpec
from txnflow.features.item_factors import FactorsByCategory
from txnflow.features.periods import DAY, microseconds
from txnflow.features.prepared import SEQUENCES, Sequences
from txnflow.features.spec import LOG_COUNT, Features, FeatureSpec, Unit, select
from txnflow.features.tokenizer import LONGEST_GAP, Tokenizer
from txnflow.features.windows import first_row_from

_MOST_EVENTS = 50_000
"""An example sees no more than this many, the latest."""
_PERIODS_BACK = 6
_COUNTERPARTY_DAYS = (30, 90)
_ByExample = Callable[[str], np.ndarray]
"""From a query of `number` and `value` to each example's value."""


def encode_histories(con: Connection, data: DataConfig, tokenizer: Tokenizer, reach: int, folder: Path) -> Histories:
    """Write sequences.arrow, with the events that some example sees."""
    visible = f"""FROM events JOIN (
            SELECT entity, who, min(cutoff) - {reach + LONGEST_GAP} AS opens, max(cutoff) AS closes
            FROM examples GROUP BY entity, who
        ) USING (entity) WHERE time >= opens AND time < closes"""
    # One row more, of no entity, so that padding has a row to point at when nobody has an event.
    (count,) = one(con, f"SELECT count(*) {visible}")
    columns = create_columns(folder / SEQUENCES, count + 1, Sequences.layout(tokenizer))
    columns["entity"][-1] = np.iinfo(np.int32).max
    start = 0
    selected = ", ".join(["who", "time", *data.field_columns, *category_hashes(tokenizer)])
    for batch in con.sql(f"SELECT {selected} {visible} ORDER BY who, time, length(id), id").to_arrow_reader(BATCH_ROWS):
        entity = batch["who"].to_numpy()
        time = batch["time"].to_numpy()
        encoded = tokenizer.encode(batch)
        is_first = np.diff(entity, prepend=columns["entity"][start - 1]) != 0  # the extra row precedes the first
        elapsed = np.diff(time, prepend=columns["time"][start - 1])
        tokenizer.encode_gaps(encoded["tokens"], encoded["values"], elapsed, is_first)
        for name, column in {"entity": entity, "time": time, **encoded}.items():
            columns[name][start : start + len(batch)] = column
        start += len(batch)
    sequences = Sequences(**columns)
    examples = con.sql("SELECT who, cutoff FROM examples ORDER BY number").fetchnumpy()
    first, end = (first_row_from(sequences, examples["who"], examples["cutoff"] - back) for back in (reach, 0))
    return Histories(sequences, np.maximum(first, end - _MOST_EVENTS), end, examples["cutoff"])


def encode_cutoffs(
    con: Connection,
    data: DataConfig,
    tokenizer: Tokenizer,
    attributes: AttributeEncoder,
    spec: TargetSpec,
    factors: FactorsByCategory,
    histories: Histories,
    folder: Path,
    on_progress: Callable[[float], None],
) -> None:
    """Write cutoffs.arrow, with exactly the features that the target's spec lists."""
    selected = select(available_features(data, tokenizer, attributes, spec, factors), spec)
    by_example = cache(partial(_by_example, con))
    others = [values for _, values in _sql_features(by_example, data, spec)]
    if attributes.names:
        others.append(_latest_attributes(con, data, attributes, spec.plan.reach))
    if spec.columns.names:
        others.append(spec.columns.encode(con.sql("FROM examples ORDER BY number").to_arrow_table(), "f"))

    examples = con.sql(
        f"""SELECT who AS entity, {hash_sql("entity")} AS entity_hash, part, coalesce(label, 'nan') AS label
        FROM examples ORDER BY number"""
    ).fetchnumpy()
    examples |= {"time": histories.cutoff, "first": histories.first, "end": histories.end}
    layout = {name: values.dtype for name, values in examples.items()} | {"context": ("f4", (len(selected),))}
    columns = create_columns(folder / CUTOFFS, len(histories), layout)
    for name, values in examples.items():
        columns[name][:] = values
    done = 0
    for chunk in histories.chunks():
        rows = slice(done, done + len(chunk))
        aggregates = cutoff_aggregates.compute(spec.plan, tokenizer, factors, chunk)
        columns["context"][rows] = np.column_stack([aggregates, *(values[rows] for values in others)])[:, selected]
        done = rows.stop
        on_progress(done / len(histories))


def cutoff_features(
    data: DataConfig, tokenizer: Tokenizer, attributes: AttributeEncoder, spec: TargetSpec, factors: FactorsByCategory
) -> list[FeatureSpec]:
    """The columns of LightGBM's table: exactly those that a stored target lists, and any short list."""
    available = available_features(data, tokenizer, attributes, spec, factors)
    return [*(available[place] for place in select(available, spec)), *candidate_features(spec)]


def available_features(
    data: DataConfig, tokenizer: Tokenizer, attributes: AttributeEncoder, spec: TargetSpec, factors: FactorsByCategory
) -> list[FeatureSpec]:
    """All that this release computes for a target, in the order in which `encode_cutoffs` does."""
    from_sql = [feature for feature, _ in _sql_features(lambda query: np.zeros(0), data, spec)]
    label_file = spec.columns.features("label file's ")
    return [*cutoff_aggregates.declared(spec.plan, tokenizer, factors), *from_sql, *attributes.features(), *label_file]


def _by_example(con: Connection, query: str) -> np.ndarray:
    ordered = con.sql(f"SELECT coalesce(value::DOUBLE, 'nan') AS value FROM ({query}) ORDER BY number")
    return ordered.fetchnumpy()["value"]


def _lags(by_example: _ByExample, spec: TargetSpec) -> list[np.ndarray]:
    """The target's own aggregate over the horizons before the cutoff, latest first."""
    horizon = spec.target.horizon
    if not horizon:
        return []
    history = spec.plan.typical_history or spec.plan.longest_window
    count = min(max(history // microseconds(horizon), 1), _PERIODS_BACK)
    return [by_example(aggregate_sql(spec.target, back)) for back in range(1, count + 1)]


def _sql_features(by_example: _ByExample, data: DataConfig, spec: TargetSpec) -> Features:
    """The features that need the table's own columns, and so come from SQL."""
    yield from _lag_features(by_example, spec)
    reach = spec.plan.reach
    for index, name in enumerate(data.counterparties):
        for days in [*(days for days in _COUNTERPARTY_DAYS if days * DAY < spec.plan.longest_window), None]:
            window = f" in {days}d" if days else ""
            description = f"distinct {name}{window}"
            within = _within(days * DAY if days else reach)
            count = by_example(f"SELECT number, count(DISTINCT p{index}) AS value {within} GROUP BY number")
            feature = cutoff_feature(name, f"distinct counterparties{window}", LOG_COUNT, description, days)
            yield feature, np.log1p(count)


def _lag_features(by_example: _ByExample, spec: TargetSpec) -> Features:
    lag_feature = partial(cutoff_feature, "own past")
    unit = Unit("number", np.sinh)
    lags = _lags(by_example, spec)
    for back, values in enumerate(lags, 1):
        name = f"{back} horizons back"
        yield lag_feature(name, unit, f"the target's own aggregate {name}"), np.arcsinh(values)
    for count in sorted({min(3, len(lags)), len(lags)} - {0, 1}):
        latest = np.ma.masked_invalid(lags[:count])
        for statistic, reduce in (("median", np.ma.median), ("mean", np.ma.mean), ("least", np.ma.min)):
            name = f"{statistic} of {count} horizons"
            feature = lag_feature(name, unit, f"the target's own aggregate, as the {name}")
            yield feature, np.arcsinh(reduce(latest, axis=0).filled(np.nan))
    if spec.target.where:
        since = by_example(last_match_sql(spec.target, spec.plan.reach))
        yield lag_feature("days since an event that counts", LOG_COUNT), np.log1p(since / DAY)


def _within(span: int) -> str:
    return f"""FROM examples LEFT JOIN events
        ON events.entity = examples.entity AND time < cutoff AND time >= cutoff - {span}"""


def _latest_attributes(con: Connection, data: DataConfig, attributes: AttributeEncoder, reach: int) -> np.ndarray:
    aliases = [column.alias for column in data.attribute_columns]
    latest = ", ".join(f"arg_max_null({alias}, (time, length(id), id)) AS {alias}" for alias in aliases)
    query = f"SELECT {latest} {_within(reach)} GROUP BY number ORDER BY number"
    return attributes.encode(con.sql(query).to_arrow_table())
