"""Groups of test examples by the values of one of the user's columns."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from txnflow.evaluation.dataset import Group

_MOST_VALUES = 20
_BANDS = 5
_PLAIN_NUMBER = r"^-?(0|[1-9]\d*)(\.\d+)?$"


def groups_by_value(name: str, values: pa.ChunkedArray) -> list[Group]:
    """The most common value comes first. A number with many values is cut into bands."""
    is_missing = values.is_null().to_numpy(zero_copy_only=False)
    counts = pc.value_counts(values.drop_null()).to_pylist()
    common = [count["values"] for count in sorted(counts, key=lambda count: (-count["counts"], count["values"]))]
    if len(common) > _MOST_VALUES and pc.all(pc.match_substring_regex(values, _PLAIN_NUMBER)).as_py():
        numbers = values.cast(pa.float64()).to_numpy()
        edges = np.unique(np.nanquantile(numbers, np.arange(_BANDS) / _BANDS, method="lower"))
        bands = np.searchsorted(edges, numbers, side="right") - 1
        in_bands = [~is_missing & (bands == band) for band in range(len(edges))]
        groups = [(f"{numbers[members].min():g} to {numbers[members].max():g}", members) for members in in_bands]
    else:
        ranks = pc.index_in(values, pa.array(common[:_MOST_VALUES], values.type)).fill_null(-1).to_numpy()
        groups = [(value, ranks == rank) for rank, value in enumerate(common[:_MOST_VALUES])]
        groups.append((f"{len(common) - _MOST_VALUES:,} other values", (ranks < 0) & ~is_missing))
    groups.append(("(missing)", is_missing))
    return [(f"{name}: {value}", members) for value, members in groups if members.any()]
