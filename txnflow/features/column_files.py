"""Arrow files of one record batch without nulls, so that each column is a numpy array over a memory map."""

import io
import math
import mmap
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from txnflow.errors import FormatError

FORMAT = 2
"""2 is a labels.arrow whose features lie in segments."""
Layout = dict[str, Any]
"""Each column's numpy dtype. One with a shape, such as `("f4", (3,))`, makes a matrix."""


def create_columns(
    path: Path, rows: int, layout: Layout, sparse: bool = False, version: int = 1
) -> dict[str, np.ndarray]:
    """Writable columns of zeros.

    The zeros are really written, so a full disk is an error here and not a bus error later. Those of a `sparse` file
    are not, and it is for `write_rows` alone.
    """
    arrays = {}
    zeros = []
    for name in layout:
        dtype = np.dtype(layout[name])
        # Pages of a private anonymous map that are only read take no memory.
        pages = mmap.mmap(-1, max(1, rows * dtype.itemsize), mmap.MAP_PRIVATE, mmap.PROT_READ)
        zeros.append(pa.py_buffer(pages))
        flat = pa.Array.from_buffers(pa.from_numpy_dtype(dtype.base), rows * math.prod(dtype.shape), [None, zeros[-1]])
        arrays[name] = pa.FixedSizeListArray.from_arrays(flat, dtype.shape[0]) if dtype.shape else flat
    batch = pa.record_batch(arrays, metadata={"format": str(version)})
    options = pa.ipc.IpcWriteOptions(allow_64bit=True)
    holes = zeros if sparse else []
    with _SparseFile(path, holes) as file, pa.ipc.new_file(file, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return _columns_of(path, _mapped(path) if sparse else np.asarray(np.memmap(path, np.uint8, "r+")))


class _SparseFile(io.BufferedWriter):
    """A file with holes in the place of some buffers."""

    def __init__(self, path: Path, buffers: list[pa.Buffer]) -> None:
        super().__init__(io.FileIO(path, "w"))
        self._skipped = {buffer.address for buffer in buffers}

    def write(self, data: Any) -> int:
        if pa.py_buffer(data).address not in self._skipped:
            return super().write(data)
        self.seek(len(data), io.SEEK_CUR)
        return len(data)


def write_rows(path: Path, start: int, columns: dict[str, np.ndarray]) -> None:
    """It uses no memory map, because over a network two machines that write to one page would undo each other."""
    mapped = _mapped(path)
    stored = _columns_of(path, mapped)
    with path.open("r+b") as file:
        for name, values in columns.items():
            file.seek(stored[name].ctypes.data - mapped.ctypes.data + start * stored[name].strides[0])
            file.write(np.ascontiguousarray(values, stored[name].dtype).data)


def open_columns(path: Path) -> dict[str, np.ndarray]:
    return _columns_of(path, _mapped(path))


def _mapped(path: Path) -> np.ndarray:
    """Unlike numpy's, Arrow's map keeps no file open, of which a process may have only so many."""
    path.stat()  # Arrow's error would not name a file that is missing
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)


def _columns_of(path: Path, mapped: np.ndarray) -> dict[str, np.ndarray]:
    buffer = pa.py_buffer(mapped)
    batch = pa.ipc.open_file(buffer).get_batch(0)
    version = int(batch.schema.metadata[b"format"])
    if version > FORMAT:
        raise FormatError(f"{path} has format {version}, and this txnflow reads up to {FORMAT}. Upgrade txnflow.")
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        is_matrix = pa.types.is_fixed_size_list(column.type)
        flat = (column.values if is_matrix else column).to_numpy()
        start = flat.ctypes.data - buffer.address
        view = mapped[start : start + flat.nbytes].view(flat.dtype)
        columns[name] = view.reshape(len(column), column.type.list_size) if is_matrix else view
    return columns
