"""Refusing an input that gives the label away, such as a column that is filled in once the outcome is known."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from txnflow.config.data import Column, DataConfig
from txnflow.config.values import same_column
from txnflow.data.headers import quoted
from txnflow.data.shards import Shards
from txnflow.errors import DataError

_MOST_ROWS = 500_000
_MOST_CELLS = 10_000_000
_GIVEN_AWAY = 0.05
"""The labels of examples with like values differ by at most this share of what those of any two examples do. For a
yes or no, about 95% of the rarer class must be told apart. For an amount, the correlation must exceed 0.998."""
_FEWEST_DIFFERENCES = 20
"""Fewer pairs of examples with different labels could be in order by chance."""


def suspects(columns: Iterable[Column], data: DataConfig) -> list[Column]:
    """The amount and the counterparties are known at the event, however much they tell."""
    trusted = [*data.trusted_inputs, *data.counterparties, data.amount]
    return [column for column in columns if not any(same_column(column.name, name) for name in trusted)]


def refuse_leaking_fields(events: Shards, rows: int, data: DataConfig) -> None:
    """For the fraud label. `rows` is the number of events."""
    if data.labelled:
        refuse_leaking_inputs(
            events, rows, suspects(data.columns, data), "the fraud label", lambda label: label[:, None]
        )


def refuse_leaking_inputs(
    examples: Shards, rows: int, inputs: list[Column], label_name: str, correlates: Callable[[np.ndarray], np.ndarray]
) -> None:
    """`examples` have a `position`, an `entity`, a `label` and the inputs. `correlates` is as in `OutputType`."""
    if not inputs:
        return
    stride = 1 + rows // min(_MOST_ROWS, _MOST_CELLS // len(inputs))
    sampled = examples.map(
        f"""SELECT position, entity, label::DOUBLE AS label, {", ".join(column.alias for column in inputs)}
        FROM events WHERE label IS NOT NULL AND ((position % {2**32})::UBIGINT * 2654435761 >> 12) % {stride} = 0"""
    )
    sample = examples.con.sql(f"FROM {sampled} ORDER BY md5(position::VARCHAR)").to_arrow_table()
    if len(sample) < _FEWEST_DIFFERENCES:
        return
    labels = correlates(sample["label"].to_numpy())
    entities = _codes(sample["entity"])
    for column in inputs:
        if _gives_away(sample[column.alias], column.is_number, labels, entities):
            raise DataError(
                f"Column {quoted(column.name)} alone gives {label_name} away, so it was probably filled in once the "
                f"outcome was known. Take it out of {column.setting}. If it is known when you predict, list it in "
                "data.trusted_inputs."
            )


def _gives_away(values: pa.ChunkedArray, is_number: bool, labels: np.ndarray, entities: np.ndarray) -> bool:
    """Whether, with the shuffled examples sorted by their values, neighbours have nearly the same labels.

    Neighbours of one entity prove nothing, since any value that names the entity would bring them together.
    """
    keys = values.to_numpy() if is_number else _repeated_values(values)
    order = np.argsort(keys, kind="stable")
    first, second = order[:-1], order[1:]
    is_pair = entities[first] != entities[second]
    if not is_number:
        is_pair &= keys[first] == keys[second]
    first, second = first[is_pair], second[is_pair]
    between_neighbours = np.abs(labels[first] - labels[second]).sum()
    between_any = np.abs(labels[first] - labels[np.random.default_rng(0).permutation(second)]).sum(axis=1)
    is_evidence = np.count_nonzero(between_any) >= _FEWEST_DIFFERENCES
    return bool(is_evidence and between_neighbours <= _GIVEN_AWAY * between_any.sum())


def _codes(values: pa.ChunkedArray) -> np.ndarray:
    return pc.index_in(values, values.unique()).to_numpy()


def _repeated_values(values: pa.ChunkedArray) -> np.ndarray:
    """A number for each value. Those that occur once share one, since having any such value may be what tells."""
    codes = _codes(values)
    return np.where(np.bincount(codes)[codes] > 1, codes, -1)
