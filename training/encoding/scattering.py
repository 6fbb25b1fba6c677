"""Writing rows that come in any order into a mapped file."""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

_REGION_BYTES = 128 << 20
_MOST_REGIONS = 200
"""Each has an open file, and macOS allows a process 256."""


def scatter(target: np.ndarray, batches: Iterable[tuple[np.ndarray, np.ndarray]], scratch: Path) -> None:
    """`target[rows] = values` for each batch, and NaN in the rows that no batch has.

    Scattered over a large map, every batch would dirty every page, and the kernel would write the whole file out
    again and again. So rows are first dealt into a file per region, and then each region is written once.
    """
    size = max(_REGION_BYTES // target.strides[0], -(-len(target) // _MOST_REGIONS))
    record = np.dtype([("row", np.int64), ("values", target.dtype, target.shape[1:])])
    with ExitStack() as stack:
        starts = range(0, len(target), size)
        files = [stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in starts]
        for rows, values in batches:
            order = np.argsort(rows)
            records = np.empty(len(rows), record)
            records["row"], records["values"] = rows[order], values[order]
            for file, own in zip(files, np.split(records, np.searchsorted(records["row"], starts[1:])), strict=True):
                file.write(own.tobytes())
        for start, file in zip(starts, files, strict=True):
            file.seek(0)
            records = np.frombuffer(file.read(), record)
            file.close()
            target[start : start + size] = np.nan
            target[records["row"]] = records["values"]
