"""The part of scoring that depends on the anchor: which examples get a result, and how they are encoded.

A builder creates the view `scored` in DuckDB, with a row for each result:

place      its place in the output, from 0
position   its row in the table that asked for it: `data` for an event, `entities` for an entity
entity
time       the time of the event, or the cutoff
id, amount only for events; the amount is 0 where there is none
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa

from txnflow.config import Config
from txnflow.data.database import Connection
from txnflow.data.encoding.label_times import DAY_OF_TIME
from txnflow.features.periods import DAY
from txnflow.features.spec import FeatureSpec
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.bundle.task import StoredTask
from txnflow.inference.input_tables import InputEvents, InputReader
from txnflow.inference.validation.findings import Finding
from txnflow.store.executors import Executor

Chunk = tuple[np.ndarray, np.ndarray]
"""The sorted numbers of some encoded examples, and their places in the output."""
Columns = dict[str, pa.ChunkedArray | np.ndarray]


class ExampleBuilder(ABC):
    """Its constructor checks the request. Then call `read` and, if there are examples, `encode`."""

    key: ClassVar[str]
    """The column of `scored` that names a result in the output."""
    model: StoredModel
    task: StoredTask | None
    """None for the backbone's embeddings."""
    config: Config
    """How the tables are read for these examples."""
    reader: InputReader
    reach: int
    """How far back the features look."""
    history_needed: int
    """How far back input validation expects events."""
    usual_silence = 0
    """For how long the training table had no event before a cutoff."""
    warnings: list[str]
    findings: Sequence[Finding] = ()
    """What input validation cannot see in the tables."""
    input_events: InputEvents
    count: int
    """The number of examples."""
    cutoff: int | None = None
    """The latest cutoff, if the examples have cutoffs."""
    event_features: Sequence[FeatureSpec] = ()
    """The point-in-time features of each encoded event, if it has any."""

    @abstractmethod
    def read(self, con: Connection) -> None:
        """Read the request's tables, create `scored`, and set `input_events` and `count`."""

    @abstractmethod
    def encode(self, con: Connection, tasks: Executor, folder: Path, on_progress: Callable[[float], None]) -> None:
        """Write the files that the anchor's `Inputs` opens. It may drop `merged`."""

    @abstractmethod
    def chunks(self, con: Connection, folder: Path) -> Iterator[Chunk]: ...

    @abstractmethod
    def current_rows(self, folder: Path) -> Iterator[np.ndarray]:
        """The rows of the encoded events to compare with training: those that are scored, or those of the last day."""

    @abstractmethod
    def queue_columns(self, con: Connection, places: np.ndarray, extra: list[str]) -> Columns:
        """The input's columns for some results: those that identify a result, and then the `extra` ones."""

    def results_by_day(self, con: Connection) -> tuple[np.ndarray, np.ndarray]:
        """The sorted days that need a history before them, and how many results each has."""
        if not self.count and self.cutoff is not None:
            return np.array([self.cutoff // DAY]), np.ones(1)
        query = f"SELECT {DAY_OF_TIME} AS day, count(*) AS results FROM scored GROUP BY day ORDER BY day"
        by_day = con.sql(query).fetchnumpy()
        return by_day["day"], by_day["results"]
