"""Scoring a target for some entities, by running batch scoring on only their stored events."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from txnflow.data.headers import quoted
from txnflow.data.label_files import label_file_columns
from txnflow.data.sources.source import InMemory
from txnflow.errors import ConfigError, DataError, argument
from txnflow.features.periods import DAY, show_time
from txnflow.inference.request import ExactTime, ScoreRequest, TimeArgument
from txnflow.inference.scorer import run_model
from txnflow.inference.server.request_parser import Row, flatten, parents_of
from txnflow.inference.server.served_model import ServedModel
from txnflow.inference.server.state import SCRATCH, EventBatch, ServerState
from txnflow.inference.server.tables import event_columns, infer_types, typed_batches, typed_columns
from txnflow.inference.validation.findings import Finding
from txnflow.inference.validation.ids import judge_unknown_entities
from txnflow.inference.validation.time_line import SHORTEST_FINAL_HOLE
from txnflow.store.job import ProgressReporter


class TargetQuery(NamedTuple):
    target: str
    entities: list[str]
    table: pa.Table
    """What `score --entities` would read."""
    has_cutoffs: bool


def parse_entities(served: ServedModel, name: str, entities: Sequence[object]) -> TargetQuery:
    """Each entity is a value, or a row of a file of entities."""
    if name in served.model.event_targets:
        raise DataError(f'The target {name} labels events. Ask for it when you score them, with "targets": ["{name}"].')
    target = served.model.task(name).target_spec.target
    keys = target.labels.entity if target.labels and target.labels.entity else served.config.data.entity
    cutoff = target.labels.cutoff_column if target.labels else "cutoff"
    required = [*keys, *(column.name for column in label_file_columns(name, target))]
    allowed = [*required, cutoff] if cutoff else required
    parents = parents_of(allowed)
    rows: list[Row] = []
    for index, entity in enumerate(entities):
        if not isinstance(entity, Mapping):
            parts = entity.split("|") if len(keys) > 1 and isinstance(entity, str) else [entity]
            if len(parts) != len(keys):
                needed = ", ".join(map(quoted, keys))
                raise DataError(f"entities[{index}] needs {needed}. Send an object with those keys.")
            entity = dict(zip(keys, parts, strict=True))
        rows.append(flatten(f"entities[{index}]", entity, parents))
    for index, row in enumerate(rows):
        if unknown := [key for key in row if key not in allowed]:
            raise DataError(
                f"entities[{index}] has {quoted(unknown[0])}, which the target does not read. "
                f"Send {', '.join(map(quoted, allowed))}."
            )
    names = served.parser.entities(rows, keys)
    types = dict.fromkeys(required, pa.string()) | infer_types([rows])
    return TargetQuery(name, names, pa.table(typed_columns(rows, types)), cutoff in types)


def score_entities(
    served: ServedModel, state_folder: Path, query: TargetQuery, at: TimeArgument | None, now: int
) -> tuple[list[dict[str, Any]], list[Finding]]:
    """The scores, and the findings about this request. By default, the cutoff is just after `now`."""
    data = served.config.data
    with closing(ServerState(state_folder)) as state:
        stored = list(state.events(entities=query.entities)) or [EventBatch()]
        findings = _check_entities(state, query.entities, stored)
    types, batches = typed_batches(lambda: stored, served.side_tables, served.parser.formats)
    types = served.stored_types(types, served.parser.known_columns)
    events = InMemory(
        "the kept events", pa.concat_tables(pa.table(event_columns(batch, data, types)) for batch in batches)
    )
    if at is None and not query.has_cutoffs:
        at = ExactTime(now + (data.time_unit or 1))
    # The whole state has been validated. The events of a few entities alone would look like too few.
    request = ScoreRequest(events, target=query.target, at=at, entities=InMemory("entities", query.table), force=True)
    try:
        with (
            tempfile.TemporaryDirectory(dir=state_folder / SCRATCH) as scratch,
            run_model(served.model, served.config_with_copies(Path(scratch)), request, ProgressReporter()) as results,
        ):
            scores = results.reader("entity").read_all().to_pylist()
            cutoff = results.examples.cutoff
            usual_silence = results.examples.usual_silence
    except ConfigError as error:
        raise ConfigError(str(error).replace(argument("at"), '"at"')) from None
    if cutoff is not None and cutoff - now > 2 * usual_silence + DAY:
        message = (
            f"The last event is at {show_time(now, data.time_unit)}, {(cutoff - now) // DAY:,} days before the cutoff, "
            'so every entity looks idle. Send the events since, or leave out "at".'
        )
        findings.append(Finding("error" if cutoff - now > SHORTEST_FINAL_HOLE * DAY else "warning", "history", message))
    return scores, findings


def _check_entities(state: ServerState, entities: list[str], stored: list[EventBatch]) -> list[Finding]:
    unknown = set(entities).difference(*(batch.entity for batch in stored))
    if not unknown:
        return []
    unknown_ids, known_ids = (pa.table({"id": pa.array(ids, pa.string())}) for ids in (unknown, state.entities()))
    return [judge_unknown_entities(unknown_ids, known_ids, len(set(entities)))]
