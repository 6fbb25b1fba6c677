"""Events as examples: for fraud's scores, and for the backbone's embeddings."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from txnflow.config import Config
from txnflow.config.data import AttributeColumns
from txnflow.data.database import Connection
from txnflow.data.distributed_query import distributed_queries
from txnflow.data.encoding.label_times import keeps_labels
from txnflow.data.encoding.partition_tasks import EncodingSpec
from txnflow.data.encoding.partitions import encode_events
from txnflow.data.encoding.segments import EventSelection, sort_into_segments
from txnflow.data.shards import Shard, Shards
from txnflow.errors import ConfigError, argument
from txnflow.features.feature_groups import feature_groups, feature_specs, history_needed
from txnflow.features.periods import DAY
from txnflow.features.prepared import EVENTS
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.bundle.task import StoredTask
from txnflow.inference.examples import Chunk, Columns, ExampleBuilder
from txnflow.inference.input_columns import read_input_columns
from txnflow.inference.input_tables import InputReader, select_relevant_events
from txnflow.inference.request import ScoreRequest
from txnflow.store.executors import Executor

_BATCH_ROWS = 1 << 15


class EventExampleBuilder(ExampleBuilder):
    key = "id"

    def __init__(self, model: StoredModel, task: StoredTask | None, config: Config, request: ScoreRequest) -> None:
        """Without a task the events are for the backbone, which reads neither labels nor point-in-time features."""
        if task and (request.at is not None or request.entities is not None):
            names = "|".join(name for name in model.targets if name not in model.event_targets)
            cure = f"Name one: {argument('target', names)}" if names else "This model has none."
            raise ConfigError(
                f"{argument('at')} and {argument('entities')} are for a target on entities; {task.target or 'fraud'} "
                f"is scored event by event. {cure}"
            )
        self.model = model
        self.task = task
        self.config, self.warnings = model.with_side_tables(
            config if task else _for_backbone(config), task.folder if task else model.folder
        )
        if task:
            self._groups = model.feature_groups
            self.event_features = feature_specs(self._groups)
        else:
            self._groups = feature_groups(self.config, model.tokenizer, None, model.aggregate_plan)
        self.reach = history_needed(self.config, self._groups)
        periods = model.info.periods
        self.history_needed = min(self.reach, periods.test_start - periods.start)
        self.reader = InputReader(request, self.config.data, model.info.formats)

    def read(self, con: Connection) -> None:
        data = self.config.data
        self.input_events = self.reader.read_period(con, self.reach)
        self.count = self.input_events.rows
        self.warnings += self.input_events.warnings
        has_integer_ids = not data.id or (self.model.info.integer_ids and self.input_events.table.integer_ids)
        con.execute(
            f"""CREATE VIEW scored AS
            SELECT place, position, entity, given.time, {"coalesce(n0, 0)" if data.amount else "0.0::DOUBLE"} AS amount,
                {"id::BIGINT" if has_integer_ids else "id"} AS id
            FROM given JOIN chosen USING (position)"""
        )

    def results_by_day(self, con: Connection) -> tuple[np.ndarray, np.ndarray]:
        if self.reader.last_event_only:  # The earliest last events may lie at the very start of the table.
            return np.array([self.input_events.last // DAY]), np.ones(1)
        return super().results_by_day(con)

    def encode(self, con: Connection, tasks: Executor, folder: Path, on_progress: Callable[[float], None]) -> None:
        config = self.config
        tokenizer = self.model.tokenizer
        select_relevant_events(con, config, self._groups)
        selection = EventSelection(labelled=keeps_labels(config), wanted="position >= 0" if self.task else "false")
        with distributed_queries(con, tasks, folder) as runner:
            events = Shards(con, [Shard(f"FROM {runner.broadcast('FROM events')}")], runner)
            con.execute("DROP TABLE events")
            segments = sort_into_segments(events, config.data, tokenizer, selection, as_one=True)
            encode_events(
                EncodingSpec(config, tokenizer, self._groups, selection), events, segments, folder, on_progress
            )

    def chunks(self, con: Connection, folder: Path) -> Iterator[Chunk]:
        return _chunks(folder)

    def current_rows(self, folder: Path) -> Iterator[np.ndarray]:
        return (rows for rows, _ in _chunks(folder))

    def queue_columns(self, con: Connection, places: np.ndarray, extra: list[str]) -> Columns:
        data = self.config.data
        positions = con.sql("SELECT position FROM scored ORDER BY place").fetchnumpy()["position"][places]
        wanted = dict.fromkeys(filter(None, [data.id, *data.entity, *data.time, data.amount]), "data")
        wanted |= {name: argument("columns") for name in extra if name not in wanted}
        columns = read_input_columns(con, self.reader.sources["data"], "given", data.source_columns, positions, wanted)
        return {**columns} if data.id else {"id": positions, **columns}


def _for_backbone(config: Config) -> Config:
    no_labels = {"label": None, "label_values": None, "label_file": None}
    data = config.data.model_copy(update={**no_labels, "counterparties": [], "attributes": AttributeColumns()})
    return config.model_copy(update={"data": data})


def _chunks(folder: Path) -> Iterator[Chunk]:
    with pq.ParquetFile(folder / EVENTS) as file:
        first_row = 0
        for group in range(file.num_row_groups):
            places = file.read_row_group(group, ["position"])["position"].to_numpy()
            chosen = np.flatnonzero(places >= 0)
            for start in range(0, len(chosen), _BATCH_ROWS):
                part = chosen[start : start + _BATCH_ROWS]
                yield first_row + part, places[part]
            first_row += len(places)
