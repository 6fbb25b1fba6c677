"""What the prepare stage writes. Every file has a row per event, ordered by entity, time, then id.

tokenizer.json    the fields, fitted on the training period
periods.json      the split
sequences.arrow   entity, time, tokens, values: all that pretraining reads, and free of labels
labels.arrow      label, target, reported, entity_hash, context
events.parquet    id, entity, time, and each named column as it was read (n0.., c0.., p0..)
summary.json      counts per period, and the source's checksums
usual.json        what the events usually look like, for scoring to compare with
context.json      what context takes from the training period
attributes.json   how `data.attributes` become context, if there are any
withheld.json     the events that pretraining must pass over, if there are any
joins/            what was read of each side table

An Arrow file is one record batch without nulls, so each column is a numpy array over a memory map.
"""

import io
import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from txnflow.training.errors import FormatError
from txnflow.training.features.periods import NEVER
from txnflow.training.store.files import Document

TOKENIZER = "tokenizer.json"
PERIODS_FILE = "periods.json"
SEQUENCES = "sequences.arrow"
LABELS = "labels.arrow"
EVENTS = "events.parquet"
SUMMARY = "summary.json"
WITHHELD = "withheld.json"
JOINS = "joins"
UNKNOWN = -1
_CHUNK = 1 << 20
FORMAT = 1


@dataclass(frozen=True)
class Sequences:
    entity: np.ndarray
    """[events] int32, counting entities from 0."""
    time: np.ndarray
    """[events] int64."""
    tokens: np.ndarray
    """[events, fields] int32, each field counted from its own 0, which is missing."""
    values: np.ndarray
    """[events, numeric fields] float32, scaled. The numeric fields come first among the fields."""

    @classmethod
    def open(cls, folder: Path) -> "Sequences":
        return cls(**open_columns(folder / SEQUENCES))

    def __len__(self) -> int:
        return len(self.time)

    def rows_between(self, start: int, end: int) -> np.ndarray:
        return _between(self.time, start, end)


@dataclass(frozen=True)
class Examples:
    """What a head is asked about, in the order of their rows. Code that picks examples passes their numbers."""

    time: np.ndarray
    """[examples] int64."""
    label: np.ndarray
    """[examples] int8: 0, 1 or UNKNOWN, as known at `as_of`. Only for measuring the test period."""
    target: np.ndarray
    """[examples] int8: the label as known when the test starts, or UNKNOWN where nothing may be fitted on it."""
    known_at: np.ndarray
    """[examples] int64: where `label` is 1, when that became known."""
    entity_hash: np.ndarray
    """[examples] uint32 from the entity's name alone, for folds that other entities cannot disturb."""
    context: np.ndarray
    """[examples, context features] float32, of order one, NaN where there is nothing to know."""
    row: np.ndarray | None = None
    """[examples]: the last event that each may see. None where every event is an example, which saves an array."""

    @classmethod
    def open(cls, folder: Path) -> "Examples":
        return cls.of_events(Sequences.open(folder), open_columns(folder / LABELS))

    @classmethod
    def of_events(cls, sequences: Sequences, columns: dict[str, np.ndarray]) -> "Examples":
        """From the columns of labels.arrow."""
        names = ("label", "target", "reported", "entity_hash", "context")
        return cls(sequences.time, *(columns[name] for name in names))

    def rows(self, chosen: np.ndarray) -> np.ndarray:
        return chosen if self.row is None else self.row[chosen]

    def between(self, start: int, end: int) -> np.ndarray:
        return _between(self.time, start, end)

    def to_fit(self, start: int, end: int) -> np.ndarray:
        """Those of a period that have a target."""
        chosen = self.between(start, end)
        return chosen[self.target[chosen] != UNKNOWN]

    def take(self, chosen: np.ndarray, row: np.ndarray) -> "Examples":
        """A copy of some, in which they end at the given rows."""
        return Examples(**{name: column[chosen] for name, column in vars(self).items() if name != "row"}, row=row)


def places_between(time: np.ndarray, start: int, end: int) -> Iterator[np.ndarray]:
    """The places whose time is in [start, end), in order, some at a time."""
    for at in range(0, len(time), _CHUNK):
        part = time[at : at + _CHUNK]
        yield at + np.flatnonzero((part >= start) & (part < end))


def _between(time: np.ndarray, start: int, end: int) -> np.ndarray:
    return np.concatenate(list(places_between(time, start, end)))


class PeriodCounts(BaseModel):
    events: int
    positives: int
    """For train and validation, those that may be fitted on."""
    unlabelled: int


class PreparedSummary(Document):
    rows: int
    skipped: int
    entities: int
    integer_ids: bool
    """Whether every id is a plain 64-bit integer, and is written as one."""
    as_of: int
    periods: dict[str, PeriodCounts]
    context: list[str]
    """The name of each context feature."""
    sources: dict[str, list[str]]
    """The SHA-256 of each file that was read, in path order, under `data` and `labels`."""
    formats: dict[str, str] = {}
    """How the source spells dates and numbers, for files that are too small to tell."""
    warnings: list[str] = []


class Withheld(Document):
    """From `since` on, the events of these entities are in the future of a target's test example."""

    entities: list[int] = []
    since: list[int] = []
    digest: str = ""
    """Of the same by the entities' names, which tells whether a pinned backbone passed over them too."""

    @classmethod
    def of(cls, folder: Path) -> "Withheld":
        return cls.read(folder / WITHHELD) if (folder / WITHHELD).exists() else cls()

    def limits(self, entities: int) -> np.ndarray:
        """For each entity, the time from which nothing may be learnt."""
        found = np.full(entities, NEVER)
        found[self.entities] = self.since
        return found


def create_columns(path: Path, rows: int, layout: dict[str, np.dtype], sparse: bool = False) -> dict[str, np.ndarray]:
    """Writable columns of zeros. A dtype with a shape, such as `(float32, (3,))`, makes a matrix.

    The zeros are really written, so a full disk is an error here and not a bus error later. Those of a `sparse` file
    are not, and it is for `write_rows` alone.
    """
    arrays, zeros = {}, []
    for name, dtype in layout.items():
        # Pages of a private anonymous map that are only read take no memory.
        pages = mmap.mmap(-1, max(1, rows * dtype.itemsize), mmap.MAP_PRIVATE, mmap.PROT_READ)
        zeros.append(pa.py_buffer(pages))
        count, kind = rows * math.prod(dtype.shape), pa.from_numpy_dtype(dtype.base)
        flat = pa.Array.from_buffers(kind, count, [None, zeros[-1]])
        arrays[name] = pa.FixedSizeListArray.from_arrays(flat, dtype.shape[0]) if dtype.shape else flat
    batch = pa.record_batch(arrays, metadata={"format": str(FORMAT)})
    options = pa.ipc.IpcWriteOptions(allow_64bit=True)
    with _Skipping(path, zeros * sparse) as file, pa.ipc.new_file(file, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return open_columns(path, "r" if sparse else "r+")


class _Skipping(io.BufferedWriter):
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
    """Not through a map: over a network, two machines that write to one page would undo each other."""
    mapped = np.memmap(path, np.uint8, "r")
    places = _columns_of(path, np.asarray(mapped))
    with path.open("r+b") as file:
        for name, values in columns.items():
            file.seek(places[name].ctypes.data - mapped.ctypes.data + start * places[name].strides[0])
            file.write(np.ascontiguousarray(values, places[name].dtype).data)


def open_columns(path: Path, mode: Literal["r", "r+"] = "r") -> dict[str, np.ndarray]:
    return _columns_of(path, np.asarray(np.memmap(path, np.uint8, mode)))


def _columns_of(path: Path, mapped: np.ndarray) -> dict[str, np.ndarray]:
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
