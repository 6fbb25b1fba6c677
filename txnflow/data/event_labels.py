"""A target's `event_label`, which tables of events have as `value`: its spellings, and its labels as arrays."""

import numpy as np

from txnflow.config import Config
from txnflow.config.targets import Target
from txnflow.data.database import Connection, one
from txnflow.data.encoding.label_times import hash_sql, keeps_labels
from txnflow.data.fraud_labels import yes_or_no_sql
from txnflow.data.headers import quoted
from txnflow.errors import DataError
from txnflow.features.label_history import KeyedEvents, KnownLabels
from txnflow.features.tokenizer import Tokenizer
from txnflow.prediction.outputs import OUTPUT_TYPES, UNSEEN


def with_labels(table: str, target: Target) -> str:
    """SQL for a table with `answer`, which is the label as text, and `label`, which is NULL for a class."""
    assert target.kind
    sql = {"label": "value"} | OUTPUT_TYPES[target.kind].label_sql(
        lambda: "value::VARCHAR", lambda: f"({yes_or_no_sql('lower(value)', target.label_values)})"
    )
    others = "COLUMNS(lambda name: name != 'label')"  # that one is fraud's
    return f"(SELECT {others}, {sql['answer']} AS answer, {sql['label']} AS label FROM {table})"


def with_numbered_labels(table: str, target: Target) -> str:
    """The same with a number for each class, given `$classes`. The label is NULL only where it is unknown."""
    number = f"CASE WHEN answer NOT NULL THEN coalesce(list_position($classes::VARCHAR[], answer) - 1, {UNSEEN}) END"
    return f"(SELECT * REPLACE (coalesce(label, {number}) AS label) FROM {with_labels(table, target)})"


def refuse_unknown_spellings(con: Connection, table: str, name: str, target: Target) -> None:
    """Of a yes or no. With `label_values`, any other value is an unknown label."""
    query = f"SELECT count(value), min(value) FROM {with_labels(table, target)} WHERE answer IS NULL"
    count, example = one(con, query)
    if count and not target.label_values:
        raise DataError(
            f"Column {quoted(target.event_label)} has {count:,} values that are not a yes or no (0/1, yes/no or "
            f"true/false), such as {quoted(example)}. Fix them, or list the spellings in targets.{name}.label_values."
        )


def read_keyed_events(con: Connection, query: str, config: Config, tokenizer: Tokenizer) -> KeyedEvents:
    """The rows of a query of events, in its order."""
    return _keyed(con.sql(f"SELECT {_key_columns(config)} FROM ({query})").fetchnumpy(), tokenizer)


def read_known_labels(
    con: Connection, table: str, config: Config, tokenizer: Tokenizer, target: Target, classes: list[str] | None
) -> KnownLabels:
    """Those that may enter features. A class that the model does not have enters none."""
    is_seen = f"label != {UNSEEN}" if classes else "label NOT NULL"
    query = f"""SELECT {_key_columns(config)}, label, {hash_sql("entity")} AS entity_hash
        FROM {with_numbered_labels(table, target)} WHERE {is_seen} AND {keeps_labels(config)}"""
    columns = con.execute(query, {"classes": classes}).fetchnumpy()
    return KnownLabels(_keyed(columns, tokenizer), columns["label"], columns["entity_hash"])


def _key_columns(config: Config) -> str:
    """These hashes are only compared with each other."""
    data = config.data
    aliases = ["entity", *(f"p{index}" for index in range(len(data.counterparties)))]
    keys = [f"if({alias} IS NULL, 0, hash({alias}))::UBIGINT AS key{index}" for index, alias in enumerate(aliases)]
    return ", ".join([*keys, "time", f"coalesce({'n0' if data.amount else 'NULL'}, 'nan'::DOUBLE) AS amount"])


def _keyed(columns: dict[str, np.ndarray], tokenizer: Tokenizer) -> KeyedEvents:
    keys = np.column_stack([values for name, values in columns.items() if name.startswith("key")])
    with np.errstate(over="ignore"):
        return KeyedEvents(keys, columns["time"], columns["amount"] / (tokenizer.amount_unit or 1))
