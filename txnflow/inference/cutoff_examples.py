"""Entities at cutoffs as examples, for a target's scores."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from txnflow.config import Config
from txnflow.config.targets import data_for
from txnflow.data.database import Connection, one
from txnflow.data.encoding.example_builder import number_examples
from txnflow.data.encoding.histories import encode_cutoffs, encode_histories
from txnflow.data.headers import quoted
from txnflow.data.label_files import label_file_columns, load_examples
from txnflow.data.table import BadRows
from txnflow.errors import ConfigError, argument
from txnflow.features.cutoff_candidates import write_candidates
from txnflow.features.cutoffs import TargetSpec
from txnflow.features.periods import microseconds, show_time
from txnflow.features.prepared import Sequences
from txnflow.features.tokenizer import LONGEST_GAP
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.bundle.task import StoredTask
from txnflow.inference.examples import Chunk, Columns, ExampleBuilder
from txnflow.inference.input_columns import concatenate_column, read_input_columns
from txnflow.inference.input_tables import InputReader
from txnflow.inference.request import ScoreRequest
from txnflow.inference.validation.findings import Finding
from txnflow.prediction.anchors import CutoffInputs
from txnflow.store.executors import Executor


def target_reach(spec: TargetSpec) -> int:
    """No event further back than this before a cutoff changes a prediction."""
    activity = microseconds(spec.target.activity) if spec.target.aggregate else 0
    return max(spec.plan.reach, activity) + LONGEST_GAP


class CutoffExampleBuilder(ExampleBuilder):
    """The rows of the request's `entities` in their order, or else every active entity in the order of their names.

    A label file says nothing of who is active, so for its target that is every entity with an event within reach.
    """

    key = "entity"

    def __init__(self, model: StoredModel, task: StoredTask, config: Config, request: ScoreRequest) -> None:
        spec = task.target_spec
        if request.labels is not None or request.since is not None:
            raise ConfigError(
                f"{argument('labels')} and {argument('since')} are for fraud. The target {spec.name} is "
                f"predicted at a cutoff: {argument('at', 'TIME')}."
            )
        self.model = model
        self.task = task
        self._spec = spec
        self._factors = task.item_factors
        self._label_file_columns = label_file_columns(spec.name, spec.target)
        config, self.warnings = model.with_side_tables(config, task.folder)
        self.config = config.model_copy(update={"data": data_for(config.data, spec.name, spec.target)})
        self.reach = spec.plan.reach
        self.history_needed = spec.history_needed
        self.usual_silence = spec.quiet
        self.reader = InputReader(request, self.config.data, spec.formats)
        self._entities = self.reader.sources.get("entities")

    def read(self, con: Connection) -> None:
        earliest, latest = self._load_entities(con)
        self.input_events, cutoff = self.reader.read_before(con, target_reach(self._spec), earliest, latest)
        self.cutoff = cutoff
        self.warnings += self.input_events.warnings
        self._choose_examples(con, cutoff)
        self._create_scored(con)
        if not self.count:
            entities = self._entities
            cause = f"{entities.name} has no rows" if entities else f"none is active before {self._show_time(cutoff)}"
            self.warnings.append(f"No entity was asked about: {cause}.")

    def _create_scored(self, con: Connection) -> None:
        con.execute(
            """CREATE TABLE scored AS SELECT row_number() OVER (ORDER BY position, entity, cutoff) - 1 AS place,
                position, entity, cutoff AS time, number FROM examples"""
        )
        (self.count,) = one(con, "SELECT count(*) FROM scored")

    def _load_entities(self, con: Connection) -> tuple[int | None, int | None]:
        """Create `listed` if entities were given. Return the earliest and the latest cutoff, where they are known."""
        spec = self._spec
        at = self.reader.at
        if not self._entities:
            if self._label_file_columns:
                names = ", ".join(quoted(column.name) for column in self._label_file_columns)
                message = (
                    f"The target {spec.name} was trained with {names} of its label file, which are now missing. "
                    f"Give a file with the entities and those columns: {argument('entities', 'FILE')}"
                )
                self.findings = [Finding("error", "values", message)]
            return at, at
        bad_rows = BadRows(False, None, may_skip=False)  # each row must get its prediction
        self.warnings += load_examples(
            con, self._entities, self.config.data, spec.name, spec.target, bad_rows, spec.file_formats
        ).warnings
        earliest, latest = one(con, "SELECT min(cutoff), max(cutoff) FROM listed")
        if earliest is None:
            return at, at
        if at is not None:
            raise ConfigError(f"{self._entities.name} gives each row a cutoff, so leave out {argument('at')}.")
        return earliest, latest

    def _choose_examples(self, con: Connection, cutoff: int) -> None:
        unlabelled = "2::TINYINT AS part, NULL::DOUBLE AS label"
        if self._entities:
            listed = f"SELECT * REPLACE (coalesce(cutoff, {cutoff}) AS cutoff), {unlabelled} FROM listed"
            number_examples(con, listed, ", position")
            return
        target = self._spec.target
        activity = microseconds(target.activity) if target.aggregate else self.reach
        missing = "".join(
            f", NULL::{'DOUBLE' if column.is_number else 'VARCHAR'} AS {column.alias}"
            for column in self._label_file_columns
        )
        number_examples(
            con,
            f"""SELECT entity, {cutoff}::BIGINT AS cutoff, 0 AS position, {unlabelled}{missing}
            FROM merged WHERE time >= {cutoff - activity} GROUP BY entity""",
        )

    def encode(self, con: Connection, tasks: Executor, folder: Path, on_progress: Callable[[float], None]) -> None:
        model = self.model
        data = self.config.data
        con.execute("CREATE VIEW events AS FROM merged")
        histories = encode_histories(con, data, model.tokenizer, self.reach, folder)
        encode_cutoffs(
            con, data, model.tokenizer, model.attributes, self._spec, self._factors, histories, folder, on_progress
        )
        if self.task and self._spec.short_list:
            write_candidates(folder, model.tokenizer, self._spec.short_list, self.task.linear_model)

    def chunks(self, con: Connection, folder: Path) -> Iterator[Chunk]:
        places = con.sql("SELECT place FROM scored ORDER BY number").fetchnumpy()["place"]
        for start in range(0, self.count, CutoffInputs.chunk_size):
            numbers = np.arange(start, min(start + CutoffInputs.chunk_size, self.count))
            yield numbers, places[numbers]

    def current_rows(self, folder: Path) -> Iterator[np.ndarray]:
        times = Sequences.open(folder).time[:-1]  # the last row is padding
        yield np.flatnonzero(times >= self.input_events.first)

    def queue_columns(self, con: Connection, places: np.ndarray, extra: list[str]) -> Columns:
        """An extra column comes from `entities` if that has it, and else from the entity's last event."""
        keys = con.sql("SELECT entity, position FROM scored ORDER BY place").to_arrow_table().take(places)
        wanted = dict.fromkeys(extra, argument("columns"))
        columns = {}
        if self._entities and wanted:
            positions = keys["position"].to_numpy()
            parsed = self._label_file_columns
            columns = read_input_columns(con, self._entities, "listed", parsed, positions, wanted, optional=extra)
        remaining = {name: setting for name, setting in wanted.items() if name not in columns}
        if remaining:
            columns |= self._last_event_columns(con, places, remaining)
        extra_columns = {f"{name}_input" if name.lower() == "entity" else name: columns[name] for name in wanted}
        return {"entity": keys["entity"], **extra_columns}

    def _last_event_columns(
        self, con: Connection, places: np.ndarray, wanted: dict[str, str]
    ) -> dict[str, pa.ChunkedArray]:
        """The values are missing where an entity has no event before its cutoff."""
        data = self.config.data
        order = "length(id), id" if data.id else "source = 'data', events.position"
        con.register("queued", pa.table({"place": places, "rank": np.arange(len(places))}))
        last_events = con.sql(
            f"""SELECT rank, source, events.position FROM queued JOIN scored USING (place) JOIN (
                SELECT 'data' AS source, position, id, entity, time FROM given
                UNION ALL
                SELECT 'history', position, id, entity, time FROM history ANTI JOIN duplicates ON in_history = position
            ) events ON events.entity = scored.entity AND events.time < scored.time
            QUALIFY row_number() OVER (PARTITION BY rank ORDER BY (events.time, {order}) DESC) = 1
            ORDER BY source, rank"""
        ).fetchnumpy()
        parts = []
        for name, table in (("data", "given"), ("history", "history")):
            positions = last_events["position"][last_events["source"] == name]
            if name == "data" or len(positions):
                source = self.reader.sources[name]
                parts.append(read_input_columns(con, source, table, data.source_columns, positions, wanted))
        index = np.full(len(places), -1)
        index[last_events["rank"]] = np.arange(len(last_events["rank"]))
        return {name: concatenate_column(parts, name).take(pa.array(index, mask=index < 0)) for name in wanted}

    def _show_time(self, time: int) -> int | float | str:
        return show_time(time, self.config.data.time_unit)
