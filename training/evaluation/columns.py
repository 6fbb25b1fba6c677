"""The values of the incumbent's and the slices' columns for a task's examples. No model reads these."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.training.config.data import Column, ReadingAlso
from txnflow.training.evaluation.dataset import Dataset, Scored
from txnflow.training.evaluation.events import read_rows
from txnflow.training.features.cutoffs import EXAMPLES
from txnflow.training.sources.database import Connection, connect
from txnflow.training.sources.events import load_events
from txnflow.training.sources.examples import load_examples, own_columns
from txnflow.training.sources.source import Files
from txnflow.training.sources.table import BadRows
from txnflow.training.store.job import Job

Values = dict[Column, pa.ChunkedArray]


def read_columns(job: Job, dataset: Dataset, parts: Sequence[Scored]) -> tuple[list[Values], dict[str, list[str]]]:
    """The values for each set of examples, and the checksums of what was read."""
    config = job.config
    in_table, in_label_file = config.columns_to_decide(job.target)
    values: list[Values] = [{} for _ in parts]
    if not in_table and not in_label_file:
        return values, {}
    with connect(job.output / ".scratch", config.runtime.memory_bytes, config.runtime.threads) as con:
        checksums = dict(load_events(con, ReadingAlso.of(config.data, in_table), None).checksums)
        if job.target:
            checksums["labels"] = []
            if file := config.targets[job.target].labels:
                checksums["examples"] = Files(file.path).identity().checksums
            examples = pq.read_table(dataset.folder / EXAMPLES)
            _register(con, examples)
            of_all = _at_the_last_event(con, in_table) | _in_the_label_file(con, job, dataset, in_label_file)
            values = [{column: of_all[column].take(part.numbers) for column in of_all} for part in parts]
        else:
            for part, of_part in zip(parts, values, strict=True):
                _register(con, read_rows(dataset.folder, part.numbers, ["id", "time"]))
                of_part |= _select(con, in_table, "FROM wanted LEFT JOIN events USING (id, time)")
    return values, checksums


def _register(con: Connection, examples: pa.Table) -> None:
    con.register("wanted", examples.append_column("place", pa.array(np.arange(len(examples)))))


def _select(con: Connection, columns: list[Column], rows: str) -> Values:
    table = con.sql(f"SELECT {', '.join(column.alias for column in columns)} {rows} ORDER BY place").to_arrow_table()
    return {column: table[column.alias] for column in columns}


def _at_the_last_event(con: Connection, columns: list[Column]) -> Values:
    """Strictly before each cutoff, as the features are."""
    if not columns:
        return {}
    last_of_each_time = """FROM events
        QUALIFY row_number() OVER (PARTITION BY entity, time ORDER BY length(id) DESC, id DESC) = 1"""
    join = f"ASOF LEFT JOIN ({last_of_each_time}) event ON wanted.entity = event.entity AND cutoff > time"
    return _select(con, columns, f"FROM wanted {join}")


def _in_the_label_file(con: Connection, job: Job, dataset: Dataset, columns: list[Column]) -> Values:
    """Rows that agree in all that a model reads have the same score, so they are paired off in any order."""
    if not columns:
        return {}
    assert job.target
    data = job.config.data
    target = job.config.targets[job.target]
    assert target.labels
    is_number = {column: column.is_number and dataset.task.output.is_scalar for column in columns}
    numbers = [column for column in columns if is_number[column]]
    texts = [column for column in columns if not is_number[column]]
    wider = target.model_copy(
        update={
            "numeric": [*target.numeric, *(column.name for column in numbers)],
            "categorical": [*target.categorical, *(column.name for column in texts)],
        }
    )
    load_examples(con, Files(target.labels.path), data, job.target, wider, BadRows(data.on_bad_rows == "skip", None))
    renamed = [f"fn{index} AS {column.alias}" for index, column in enumerate(numbers, len(target.numeric))]
    renamed += [f"fc{index} AS {column.alias}" for index, column in enumerate(texts, len(target.categorical))]
    keys = ["entity", "answer", *(column.alias for column in own_columns(job.target, target))]
    if target.labels.cutoff:
        keys.append("cutoff")
    numbered = f"SELECT *, row_number() OVER (PARTITION BY {', '.join(keys)} ORDER BY {{}}) AS copy"
    same = " AND ".join(f"example.{key} IS NOT DISTINCT FROM file.{key}" for key in [*keys, "copy"])
    rows = f"""FROM ({numbered.format("place")} FROM wanted) example
        LEFT JOIN ({numbered.format("position")}, {", ".join(renamed)} FROM listed) file ON {same}"""
    return _select(con, columns, rows)
