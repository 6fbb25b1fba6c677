"""The values of the incumbent's and the slices' columns for a task's examples. No model reads these."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.config.data import Column
from txnflow.data.database import Connection, connect
from txnflow.data.ingested import load_view
from txnflow.data.label_files import label_file_columns
from txnflow.evaluation.dataset import Dataset, ScoredExamples
from txnflow.evaluation.events import read_rows
from txnflow.features.cutoffs import EXAMPLES
from txnflow.store.graph import INGEST
from txnflow.store.job import Job

Values = dict[Column, pa.ChunkedArray]


def read_columns(job: Job, dataset: Dataset, parts: Sequence[ScoredExamples]) -> list[Values]:
    """The values for each set of examples."""
    config = job.config
    in_table, in_label_file = config.columns_to_decide(job.target)
    if not in_table and not in_label_file:
        return [{} for _ in parts]
    with connect(job.output / ".scratch", config.runtime.memory_bytes, config.runtime.threads) as con:
        load_view(con, job.inputs[INGEST], job.stage, config.data)
        if job.target:
            _register(con, pq.read_table(dataset.folder / EXAMPLES))
            if config.targets[job.target].event_label:
                scores = config.incumbent_of(job.target) if dataset.task.output.is_scalar else None
                of_all = _at_the_event(con, in_table, scores)
            else:
                of_all = _at_the_last_event(con, in_table) | _in_the_label_file(con, job, in_label_file)
            return [{column: of_all[column].take(part.numbers) for column in of_all} for part in parts]
        values = []
        for part in parts:
            _register(con, read_rows(dataset.folder, part.numbers, ["id", "time"]))
            values.append(_select(con, in_table, "FROM wanted LEFT JOIN events USING (id, time)"))
        return values


def _register(con: Connection, examples: pa.Table) -> None:
    con.register("wanted", examples.append_column("place", pa.array(np.arange(len(examples)))))


def _select(con: Connection, columns: list[Column], rows: str) -> Values:
    table = con.sql(f"SELECT {', '.join(column.alias for column in columns)} {rows} ORDER BY place").to_arrow_table()
    return {column: table[column.alias] for column in columns}


def _at_the_event(con: Connection, columns: list[Column], scores: Column | None) -> Values:
    """The incumbent's `scores` were read as text if only the labels told their kind."""
    as_number = f"REPLACE (try_cast({scores.alias} AS DOUBLE) AS {scores.alias})" if scores else ""
    events = f"(SELECT * {as_number} FROM events)"
    return _select(con, columns, f"FROM wanted LEFT JOIN {events} event ON wanted.id::VARCHAR = event.id")


def _at_the_last_event(con: Connection, columns: list[Column]) -> Values:
    """Strictly before each cutoff, as the features are."""
    if not columns:
        return {}
    last_of_each_time = """FROM events
        QUALIFY row_number() OVER (PARTITION BY entity, time ORDER BY length(id) DESC, id DESC) = 1"""
    join = f"ASOF LEFT JOIN ({last_of_each_time}) event ON wanted.entity = event.entity AND cutoff > time"
    return _select(con, columns, f"FROM wanted {join}")


def _in_the_label_file(con: Connection, job: Job, columns: list[Column]) -> Values:
    """Rows that agree in all that a model reads have the same score, so they are paired off in any order."""
    if not columns:
        return {}
    assert job.target
    target = job.config.targets[job.target]
    assert target.labels
    keys = ["entity", "answer", *(column.alias for column in label_file_columns(job.target, target))]
    if target.has_cutoffs:
        keys.append("cutoff")
    numbered = f"SELECT *, row_number() OVER (PARTITION BY {', '.join(keys)} ORDER BY {{}}) AS copy"
    same = " AND ".join(f"example.{key} IS NOT DISTINCT FROM file.{key}" for key in [*keys, "copy"])
    rows = f"""FROM ({numbered.format("place")} FROM wanted) example
        LEFT JOIN ({numbered.format("position")} FROM listed) file ON {same}"""
    return _select(con, columns, rows)
