"""Entities at a time as examples, for `embed --at`: each one's whole history, pooled into one vector."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from txnflow.config import Config
from txnflow.data.database import Connection
from txnflow.data.encoding.example_builder import number_examples
from txnflow.data.encoding.histories import encode_histories
from txnflow.features.column_files import create_columns, open_columns
from txnflow.features.cutoff_aggregates import LONGEST_HISTORY
from txnflow.features.periods import DAY
from txnflow.features.tokenizer import LONGEST_GAP
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.event_examples import EventExampleBuilder
from txnflow.inference.examples import Chunk
from txnflow.inference.request import ScoreRequest
from txnflow.prediction.anchors import CutoffInputs
from txnflow.store.executors import Executor

_BOUNDS = "bounds.arrow"


class EntityEmbeddingBuilder(EventExampleBuilder):
    """An entity's last event before `at` gives its result a place in the output, and an id."""

    def __init__(self, model: StoredModel, config: Config, request: ScoreRequest) -> None:
        super().__init__(model, None, config, request)
        periods = model.info.periods
        self.reach = LONGEST_HISTORY + LONGEST_GAP
        self.history_needed = min(periods.test_start - periods.start, LONGEST_HISTORY)

    def results_by_day(self, con: Connection) -> tuple[np.ndarray, np.ndarray]:
        assert self.reader.at is not None
        return np.array([self.reader.at // DAY]), np.ones(1)

    def encode(self, con: Connection, tasks: Executor, folder: Path, on_progress: Callable[[float], None]) -> None:
        number_examples(con, f"SELECT entity, {self.reader.at}::BIGINT AS cutoff, place FROM scored")
        con.execute("CREATE VIEW events AS FROM merged")
        histories = encode_histories(con, self.config.data, self.model.tokenizer, LONGEST_HISTORY, folder)
        bounds = create_columns(folder / _BOUNDS, len(histories), {"bounds": ("i8", (3,))})["bounds"]
        bounds[:] = np.column_stack([histories.first, histories.end, histories.cutoff])

    def chunks(self, con: Connection, folder: Path) -> Iterator[Chunk]:
        places = con.sql("SELECT place FROM examples ORDER BY number").fetchnumpy()["place"]
        for numbers in np.array_split(np.arange(self.count), 1 + self.count // CutoffInputs.chunk_size):
            yield numbers, places[numbers]

    def current_rows(self, folder: Path) -> Iterator[np.ndarray]:
        first, end, _ = history_bounds(folder, slice(None))
        yield end[end > first] - 1


def history_bounds(folder: Path, chosen: np.ndarray | slice) -> np.ndarray:
    """[3, chosen]: the first row of each example's history, its end, and the cutoff."""
    return open_columns(folder / _BOUNDS)["bounds"][chosen].T
