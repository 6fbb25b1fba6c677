"""A target's answers for some entities: the batch's own code, on just their kept events."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa

from txnflow.data.headers import loose, quoted
from txnflow.data.label_files import label_file_columns
from txnflow.data.sources.source import InMemory
from txnflow.errors import ConfigError, DataError, argument
from txnflow.inference.request import ExactTime, ScoreRequest, TimeArgument
from txnflow.inference.scorer import run_model
from txnflow.inference.server.request_parser import Row, flat
from txnflow.inference.server.served_model import Served
from txnflow.inference.server.state import Events, State
from txnflow.inference.server.tables import column_of, kinds_of, table_of
from txnflow.store.job import ProgressReporter


def listed(served: Served, name: str, entities: Sequence[object]) -> tuple[list[str], pa.Table]:
    """Their names, and the table that `score --entities` would read. Each is a value, or such a file's row."""
    target = served.model.task(name).target_spec.target
    names = (target.labels and target.labels.entity) or served.config.data.entity
    rows: list[Row] = []
    for at, entity in enumerate(entities):
        if not isinstance(entity, Mapping):
            parts = entity.split("|") if len(names) > 1 and isinstance(entity, str) else [entity]
            if len(parts) != len(names):
                raise DataError(
                    f"entities[{at}] needs {', '.join(map(quoted, names))}. Send an object with those keys."
                )
            entity = dict(zip(names, parts, strict=True))
        rows.append(flat(f"entities[{at}]", entity))
    cutoff = target.labels.cutoff if target.labels else "cutoff"
    columns = [*names, *(column.name for column in label_file_columns(name, target))]
    known = [*columns, *filter(None, [cutoff])]
    for at, key in ((at, key) for at, row in enumerate(rows) for key in row if key not in known):
        raise DataError(
            f"entities[{at}] has {quoted(key)}, which the target does not read. Send {', '.join(map(quoted, known))}."
        )
    columns = [key for key in known if key in columns or any(key in row for row in rows)]
    kinds = dict.fromkeys(columns, pa.string()) | kinds_of([rows])
    table = pa.table({key: column_of([row.get(key) for row in rows], kinds[key]) for key in columns})
    return served.reader.entities(rows, names), table


def ask(
    served: Served, folder: Path, name: str, whom: tuple[list[str], pa.Table], at: TimeArgument | None, now: int
) -> list[dict[str, Any]]:
    """By default just after `now`."""
    data = served.config.data
    with closing(State(folder)) as state:
        chunks = list(state.events(whom[0])) or [Events.none()]
    read = set(map(loose, served.reader.read))
    kinds = {key: kind for key, kind in kinds_of(own.row for own in chunks).items() if loose(key) in read}
    kinds = dict.fromkeys(served.reader.needed, pa.string()) | kinds
    events = InMemory("the kept events", pa.concat_tables(pa.table(table_of(own, data, kinds)) for own in chunks))
    target = served.model.task(name).target_spec.target
    has_cutoffs = (target.labels.cutoff if target.labels else "cutoff") in whom[1].column_names
    if at is None and not has_cutoffs:
        at = ExactTime(now + (data.time_unit or 1))
    request = ScoreRequest(events, target=name, at=at, entities=InMemory("entities", whom[1]))
    # A few entities are never worth a cluster.
    runtime = served.own_config.runtime.model_copy(update={"engine": "local"})
    config = served.own_config.model_copy(update={"runtime": runtime})
    try:
        with run_model(served.model, config, request, ProgressReporter()) as results:
            return results.reader("entity").read_all().to_pylist()
    except ConfigError as error:
        raise ConfigError(str(error).replace(argument("at"), '"at"')) from None
