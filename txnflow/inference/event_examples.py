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
from txnflow.features.prepared import EVENTS, Examples
from txnflow.features.spec import FeatureSpec
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.bundle.task import StoredTask
from txnflow.inference.examples import Chunk, Columns, ExampleBuilder
from txnflow.inference.input_columns import read_input_columns
from txnflow.inference.input_tables import InputReader, select_past
from txnflow.inference.request import ScoreRequest
from txnflow.store.executors import Executor

_ROWS_AT_ONCE = 1 << 15


class EventExamples(ExampleBuilder):
    key = "id"

    def __init__(self, model: StoredModel, task: StoredTask | None, config: Config, request: ScoreRequest) -> None:
        """Without a task the events are for the backbone, which reads neither labels nor context."""
        if task and (request.at is not None or request.entities is not None):
            names = "|".join(model.targets)
            cure = f"Name one: {argument('target', names)}" if names else "This model has none."
            raise ConfigError(
                f"{argument('at')} and {argument('entities')} are for a target; fraud is scored event by event. {cure}"
            )
        self._model = model
        self._has_context = task is not None
        self.config, self.warnings = model.with_side_tables(config if task else _for_backbone(config), model.folder)
        self._context = (
            model.feature_groups if task else feature_groups(self.config, model.tokenizer, None, model.aggregate_plan)
        )
        self.reach = history_needed(self.config, self._context)
        self.reader = InputReader(request, self.config.data, model.info.formats)

    def gather(self, con: Connection) -> None:
        data = self.config.data
        self.gathered = self.reader.gather_events(con, self.reach)
        self.count = self.gathered.rows
        self.warnings += self.gathered.warnings
        has_integer_ids = not data.id or (self._model.info.integer_ids and self.gathered.source.integer_ids)
        con.execute(
            f"""CREATE VIEW scored AS
            SELECT place, position, entity, given.time, {"coalesce(n0, 0)" if data.amount else "0.0::DOUBLE"} AS amount,
                {"id::BIGINT" if has_integer_ids else "id"} AS id
            FROM given JOIN chosen USING (position)"""
        )

    def encode(self, con: Connection, tasks: Executor, folder: Path, on_progress: Callable[[float], None]) -> None:
        config = self.config
        tokenizer = self._model.tokenizer
        select_past(con, config, self._context)
        selection = EventSelection(
            in_context=keeps_labels(config), wanted="position >= 0" if self._has_context else "false"
        )
        with distributed_queries(con, tasks, folder) as runner:
            events = Shards(con, [Shard(f"FROM {runner.broadcast('FROM events')}")], runner)
            con.execute("DROP TABLE events")
            segments = sort_into_segments(events, config.data, tokenizer, selection, as_one=True)
            encode_events(
                EncodingSpec(config, tokenizer, self._context, selection), events, segments, folder, on_progress
            )

    def chunks(self, con: Connection, folder: Path) -> Iterator[Chunk]:
        return _chosen_rows(folder)

    def current_rows(self, folder: Path) -> Iterator[np.ndarray]:
        return (rows for rows, _ in _chosen_rows(folder))

    @property
    def event_specs(self) -> list[FeatureSpec]:
        return feature_specs(self._context) if self._has_context else []

    def event_features(self, folder: Path, rows: np.ndarray) -> dict[str, np.ndarray]:
        names = [feature.name for feature in self.event_specs]
        return dict(zip(names, Examples.open(folder).context[rows].T, strict=False))

    def queue_columns(self, con: Connection, places: np.ndarray, extra: list[str]) -> Columns:
        data = self.config.data
        positions = con.sql("SELECT position FROM scored ORDER BY place").fetchnumpy()["position"][places]
        wanted = dict.fromkeys(filter(None, [data.id, *data.entity, *data.time, data.amount]), "data")
        wanted |= {name: argument("columns") for name in extra if name not in wanted}
        columns = read_input_columns(con, self.reader.sources["data"], "given", data.columns, positions, wanted)
        return {**columns} if data.id else {"id": positions, **columns}


def _for_backbone(config: Config) -> Config:
    data = config.data.model_copy(
        update={
            "label": None,
            "label_values": None,
            "label_file": None,
            "counterparties": [],
            "attributes": AttributeColumns(),
        }
    )
    return config.model_copy(update={"data": data})


def _chosen_rows(folder: Path) -> Iterator[Chunk]:
    with pq.ParquetFile(folder / EVENTS) as file:
        first_row = 0
        for group in range(file.num_row_groups):
            places = file.read_row_group(group, ["position"])["position"].to_numpy()
            chosen = np.flatnonzero(places >= 0)
            for start in range(0, len(chosen), _ROWS_AT_ONCE):
                part = chosen[start : start + _ROWS_AT_ONCE]
                yield first_row + part, places[part]
            first_row += len(places)
