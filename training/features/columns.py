"""Arrow files that are read and filled in place, as numpy arrays over a memory map.

A file is one record batch without nulls, so each column is one contiguous buffer.
"""

import math
import mmap
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from txnflow.training.errors import FormatError

FORMAT = 1


def create_columns(path: Path, rows: int, layout: dict[str, np.dtype]) -> dict[str, np.ndarray]:
    """Writable columns of zeros. A dtype with a shape, such as `(float32, (3,))`, makes a matrix.

    The zeros are really written, so a full disk is an error here and not a bus error later.
    """
    arrays = {}
    for name, dtype in layout.items():
        # Pages of a private anonymous map that are only read take no memory.
        pages = mmap.mmap(-1, max(1, rows * dtype.itemsize), mmap.MAP_PRIVATE, mmap.PROT_READ)
        count, kind = rows * math.prod(dtype.shape), pa.from_numpy_dtype(dtype.base)
        flat = pa.Array.from_buffers(kind, count, [None, pa.py_buffer(pages)])
        arrays[name] = pa.FixedSizeListArray.from_arrays(flat, dtype.shape[0]) if dtype.shape else flat
    batch = pa.record_batch(arrays, metadata={"format": str(FORMAT)})
    with pa.ipc.new_file(str(path), batch.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as writer:
        writer.write_batch(batch)
    return open_columns(path, "r+")


def open_columns(path: Path, mode: Literal["r", "r+"] = "r") -> dict[str, np.ndarray]:
    mapped = np.asarray(np.memmap(path, np.uint8, mode))
    whole = pa.py_buffer(mapped)
    batch = pa.ipc.open_file(whole).get_batch(0)
    if (found := int(batch.schema.metadata[b"format"])) > FORMAT:
        raise FormatError(f"{path} has format {found}, and this txnflow reads up to {FORMAT}. Upgrade txnflow.")
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        is_matrix = pa.types.is_fixed_size_list(column.type)
        flat = (column.values if is_matrix else column).to_numpy()
        start = flat.ctypes.data - whole.address
        view = mapped[start : start + flat.nbytes].view(flat.dtype)
        columns[name] = view.reshape(len(column), column.type.list_size) if is_matrix else view
    return columns
