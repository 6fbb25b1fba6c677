"""The output types: binary, multiclass and regression. All that depends on a task's kind is here.

A model gives *raw* outputs: a logit, [examples, classes] logits, or a number. The link turns them into *scores*.
A label is 0 or 1, a class's place in `classes`, or a number.
"""

import numpy as np
import pyarrow as pa

from txnflow.prediction.outputs.base import HeadLink, OutputType
from txnflow.prediction.outputs.binary import Binary
from txnflow.prediction.outputs.multiclass import UNSEEN, Multiclass
from txnflow.prediction.outputs.regression import Regression

__all__ = [
    "OUTPUT_TYPES",
    "UNSEEN",
    "Binary",
    "HeadLink",
    "Multiclass",
    "OutputType",
    "Regression",
    "score_array",
    "score_column",
]

OUTPUT_TYPES: dict[str, type[OutputType]] = {"binary": Binary, "multiclass": Multiclass, "regression": Regression}


def score_column(scores: np.ndarray) -> pa.Array:
    """A vector for each example becomes a list."""
    if scores.ndim == 1:
        return pa.array(scores)
    return pa.FixedSizeListArray.from_arrays(pa.array(scores.reshape(-1)), scores.shape[1])


def score_array(column: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_fixed_size_list(column.type):
        return column.combine_chunks().flatten().to_numpy().reshape(-1, column.type.list_size)
    return column.to_numpy()
