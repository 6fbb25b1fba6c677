"""Scoring a target for some entities, by running batch scoring on only their stored events."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from txnflow.data.headers import loose, quoted
from txnflow.data.label_files import label_file_columns
from txnflow.data.sources.source import InMemory
from txnflow.errors import ConfigError, DataError, argument
from txnflow.inference.request import ExactTime, ScoreRequest, TimeArgument
from txnflow.inference.scorer import run_model
from txnflow.inference.server.request_parser import Row, flatten
from txnflow.inference.server.served_model import ServedModel
from txnflow.inference.server.state import EventBatch, ServerState
from txnflow.inference.server.tables import event_columns, infer_types, typed_columns
from txnflow.store.job import ProgressReporter


class TargetQuery(NamedTuple):
    target: str
    entities: list[str]
    table: pa.Table
    """What `score --entities` would read."""
    has_cutoffs: bool


def parse_entities(served: ServedModel, name: str, entities: Sequence[object]) -> TargetQuery:
    """Each entity is a value, or a row of a file of entities."""
    target = served.model.task(name).target_spec.target
    keys = target.labels.entity if target.labels and target.labels.entity else served.config.data.entity
    rows: list[Row] = []
    for index, entity in enumerate(entities):
        if not isinstance(entity, Mapping):
            parts = entity.split("|") if len(keys) > 1 and isinstance(entity, str) else [entity]
            if len(parts) != len(keys):
                needed = ", ".join(map(quoted, keys))
                raise DataError(f"entities[{index}] needs {needed}. Send an object with those keys.")
            entity = dict(zip(keys, parts, strict=True))
        rows.append(flatten(f"entities[{index}]", entity))
    cutoff = target.labels.cutoff_column if target.labels else "cutoff"
    required = [*keys, *(column.name for column in label_file_columns(name, target))]
    allowed = [*required, cutoff] if cutoff else required
    for index, row in enumerate(rows):
        if unknown := [key for key in row if key not in allowed]:
            raise DataError(
                f"entities[{index}] has {quoted(unknown[0])}, which the target does not read. "
                f"Send {', '.join(map(quoted, allowed))}."
            )
    types = dict.fromkeys(required, pa.string()) | infer_types([rows])
    return TargetQuery(name, served.parser.entities(rows, keys), pa.table(typed_columns(rows, types)), cutoff in types)


def score_entities(
    served: ServedModel, state_folder: Path, query: TargetQuery, at: TimeArgument | None, now: int
) -> list[dict[str, Any]]:
    """By default, the cutoff is just after `now`."""
    data = served.config.data
    with closing(ServerState(state_folder)) as state:
        batches = list(state.events(query.entities)) or [EventBatch()]
    known = set(map(loose, served.parser.known_columns))
    types = {key: dtype for key, dtype in infer_types(batch.row for batch in batches).items() if loose(key) in known}
    types = dict.fromkeys(served.parser.required_columns, pa.string()) | types
    table = pa.concat_tables(pa.table(event_columns(batch, data, types)) for batch in batches)
    if at is None and not query.has_cutoffs:
        at = ExactTime(now + (data.time_unit or 1))
    events = InMemory("the kept events", table)
    request = ScoreRequest(events, target=query.target, at=at, entities=InMemory("entities", query.table), force=True)
    # A few entities are never worth a cluster.
    runtime = served.stored_config.runtime.model_copy(update={"engine": "local"})
    config = served.stored_config.model_copy(update={"runtime": runtime})
    try:
        with run_model(served.model, config, request, ProgressReporter()) as results:
            return results.reader("entity").read_all().to_pylist()
    except ConfigError as error:
        raise ConfigError(str(error).replace(argument("at"), '"at"')) from None
