"""One pass of a model over a table, in bounded memory: read, validate, encode and compute.

A task's anchor is the class that reads its examples: events, or entities at cutoffs.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from txnflow.config import Config
from txnflow.config.root import RuntimeConfig
from txnflow.data.database import Connection, connect
from txnflow.errors import ConfigError, argument
from txnflow.evaluation.policy import Policy
from txnflow.features.column_files import create_columns
from txnflow.features.drift import TokenCounts, count_tokens
from txnflow.features.history_windows import pooled_width
from txnflow.features.prepared import Sequences
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.bundle.networks import network_tasks
from txnflow.inference.bundle.task import StoredTask
from txnflow.inference.cutoff_examples import CutoffExampleBuilder
from txnflow.inference.entity_embeddings import EntityEmbeddingBuilder, history_bounds
from txnflow.inference.event_examples import EventExampleBuilder
from txnflow.inference.event_target_examples import EventTargetExampleBuilder
from txnflow.inference.examples import Chunk, Columns, ExampleBuilder
from txnflow.inference.network_process import network_outputs
from txnflow.inference.request import ScoreRequest
from txnflow.inference.validation.checks import check_tables
from txnflow.inference.validation.fields import check_drift
from txnflow.inference.validation.findings import Finding, refuse_errors
from txnflow.prediction.anchors import CutoffInputs, EventInputs, EventTargetInputs
from txnflow.prediction.outputs import score_column
from txnflow.store.executors import Executor, executor
from txnflow.store.job import ProgressReporter

if TYPE_CHECKING:
    from txnflow.training.model.networks import Network

SCORE = "score"
EMBEDDING = "embedding"
_BATCH_ROWS = 1 << 15
_FEW_EXAMPLES = 1 << 15
"""So many may go to the network's own process, which answers all at once and shows no progress."""
# The shares of the progress bar that are full once the input is read, and once it is encoded.
_READ = 0.1
_ENCODED = 0.5
_EXAMPLE_BUILDERS: dict[type, Callable[..., ExampleBuilder]] = {
    EventInputs: EventExampleBuilder,
    EventTargetInputs: EventTargetExampleBuilder,
    CutoffInputs: CutoffExampleBuilder,
}


@dataclass(frozen=True)
class Results:
    """A score or an embedding for each example. It is valid only within the block that yielded it."""

    examples: ExampleBuilder
    con: Connection
    """DuckDB, with the view `scored` (a row for each result: see examples.py) and the tables of input_tables.py."""
    folder: Path
    """It has the encoded examples, if there are any, for the task's `anchor.open`."""
    values: np.ndarray
    """The scores or the embeddings, in the order of the output."""
    findings: list[Finding]
    """Those of input validation. There are errors among them only if the request has `force`."""

    @property
    def task(self) -> StoredTask:
        assert self.examples.task, "embeddings have no task"
        return self.examples.task

    @property
    def warnings(self) -> list[str]:
        return [*self.examples.warnings, *(finding.message for finding in self.findings)]

    @property
    def policy(self) -> Policy | None:
        return self.task.policy(self.examples.config)

    @cached_property
    def alerts(self) -> np.ndarray | None:
        """Whether each score is an alert. None if the task has no alerts."""
        policy = self.policy
        if policy is None:
            return None
        return policy.alerts(self.values, self.keys("amount")["amount"].to_numpy() if policy.costs else None)

    @cached_property
    def numbers(self) -> np.ndarray:
        """For each row of the output, the index of its encoded example. For fraud that is the event's row."""
        numbers = np.zeros(len(self.values), np.int64)
        if len(numbers):
            for chosen, output_rows in self.examples.chunks(self.con, self.folder):
                numbers[output_rows] = chosen
        return numbers

    @cached_property
    def token_counts(self) -> TokenCounts:
        """The distribution of the fields in the current events."""
        batches = self.examples.current_rows(self.folder) if len(self.values) else ()
        tokens = (Sequences.open(self.folder).tokens[rows] for rows in batches)
        return count_tokens(self.examples.model.tokenizer, tokens)

    def keys(self, *columns: str) -> pa.Table:
        """Some columns of `scored`, such as `entity` and `time`, in the order of the output."""
        return self.con.sql(_in_order(columns)).to_arrow_table()

    def value_columns(self, output_rows: np.ndarray) -> Columns:
        """An event gets its likeliest class, where an entity gets the probability of each."""
        values = self.values[output_rows]
        if self.examples.task and self.task.anchor is EventTargetInputs:
            return {**self.task.output.prediction_columns(values)}
        return {SCORE if self.examples.task else EMBEDDING: score_column(values)}

    def reader(self, *columns: str, extra: Callable[[np.ndarray], Columns] = lambda _: {}) -> pa.RecordBatchReader:
        """The same in batches, followed by the values and by the columns that `extra` makes of their output rows."""
        keys = self.con.sql(_in_order(columns)).to_arrow_reader(_BATCH_ROWS)

        def with_values(batch: pa.RecordBatch, start: int) -> pa.RecordBatch:
            output_rows = np.arange(start, start + len(batch))
            values = self.value_columns(output_rows)
            return pa.record_batch(dict(zip(columns, batch.columns, strict=True)) | values | extra(output_rows))

        def batches() -> Iterator[pa.RecordBatch]:
            start = 0
            for batch in keys:
                yield with_values(batch, start)
                start += len(batch)

        schema = with_values(pa.RecordBatch.from_pylist([], keys.schema), 0).schema
        return pa.RecordBatchReader.from_batches(schema, batches())


def run_model(
    model: StoredModel, config: Config, request: ScoreRequest, reporter: ProgressReporter
) -> AbstractContextManager[Results]:
    """Score the task that the request names. The results lie in temporary files until the block ends."""
    return run_examples(task_examples(model, config, request), reporter)


def task_examples(model: StoredModel, config: Config, request: ScoreRequest) -> ExampleBuilder:
    task = model.task(request.target)
    _check_queue(task, request)
    return _EXAMPLE_BUILDERS[task.anchor](model, task, config, request)


def run_backbone(
    model: StoredModel, config: Config, request: ScoreRequest, reporter: ProgressReporter
) -> AbstractContextManager[Results]:
    """As `run_model`, with an embedding in the place of a score: an event's, or at a time an entity's."""
    if request.last_event_only and request.at is not None and model.info.pools_embeddings:
        return run_examples(EntityEmbeddingBuilder(model, config, request), reporter)
    return run_examples(EventExampleBuilder(model, None, config, request), reporter)


def _check_queue(task: StoredTask, request: ScoreRequest) -> None:
    output = task.output
    if request.alerts and not output.has_alerts:
        raise ConfigError(f"The target {task.target} is {output.kind}. {argument('alerts')} needs a binary one.")
    if (request.top or request.by_entity) and not output.is_scalar:
        raise ConfigError(
            f"The target {task.target} is {output.kind}, so it has no single score to rank by. "
            f"Leave out {argument('top' if request.top else 'by_entity')}."
        )


@contextmanager
def run_examples(examples: ExampleBuilder, reporter: ProgressReporter) -> Iterator[Results]:
    runtime = examples.config.runtime
    reporter.progress(0, 1, "reading")
    with (
        tempfile.TemporaryDirectory(prefix="txnflow-") as scratch,
        connect(Path(scratch), runtime.memory_bytes, runtime.threads) as con,
        executor(runtime) as pool,
    ):
        folder = Path(scratch)
        examples.read(con)
        if not examples.count:
            # A cutoff may have no examples because its history is wrong.
            findings = [] if examples.cutoff is None else check_tables(con, examples).findings
            refuse_errors(findings, examples.reader.force)
            yield Results(examples, con, folder, np.zeros(0, _value_type(examples)), findings)
            return
        validation = check_tables(con, examples)
        refuse_errors(validation.findings, examples.reader.force)

        def on_progress(share: float) -> None:
            reporter.progress(_READ + (_ENCODED - _READ) * share, 1, "encoding")

        on_progress(0)
        examples.encode(con, pool, folder, on_progress)
        values = _compute(examples, con, folder, pool, reporter)
        reporter.progress(1, 1, "writing", examples.count)
        check_drift(validation, folder)
        yield Results(examples, con, folder, values, validation.findings)


def _value_type(examples: ExampleBuilder) -> np.dtype:
    if examples.task is None:
        width = examples.config.model.width
        return np.dtype(("f4", (pooled_width(width) if isinstance(examples, EntityEmbeddingBuilder) else width,)))
    output = examples.task.output
    return np.dtype("f8") if output.is_scalar else np.dtype(("f8", (output.width,)))


def _compute(
    examples: ExampleBuilder, con: Connection, folder: Path, pool: Executor, reporter: ProgressReporter
) -> np.ndarray:
    task = examples.task
    values = create_columns(folder / "results.arrow", examples.count, {"values": _value_type(examples)})["values"]
    activity = "scoring" if task else "embedding"
    done = 0
    reporter.progress(_ENCODED, 1, activity, done)
    if task and task.uses_network and not pool.ray and examples.count <= _FEW_EXAMPLES:
        chunks = list(examples.chunks(con, folder))
        runtime = examples.config.runtime
        if by_chunk := network_outputs(task.folder, folder, [chosen for chosen, _ in chunks], runtime):
            for (chosen, output_rows), outputs in zip(chunks, by_chunk, strict=True):
                values[output_rows] = task.scores(task.anchor.open(folder), chosen, runtime, outputs)
            return values
    if task:
        task.load()  # once, and not in each thread or on each node
        network = task.network if task.uses_network else None
        compute = partial(_score_chunk, task)
    else:
        network = examples.model.backbone
        compute = partial(_pool_chunk if isinstance(examples, EntityEmbeddingBuilder) else _embed_chunk, network)
    with network_tasks(pool, examples.config.runtime, network) as (workers, runtime):
        for output_rows, computed in workers.map(partial(compute, runtime, folder), examples.chunks(con, folder)):
            values[output_rows] = computed
            done += len(output_rows)
            reporter.progress(_ENCODED + (1 - _ENCODED) * done / examples.count, 1, activity, done)
    return values


def _score_chunk(task: StoredTask, runtime: RuntimeConfig, folder: Path, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
    chosen, output_rows = chunk
    return output_rows, task.scores(task.anchor.open(folder), chosen, runtime)


def _embed_chunk(
    backbone: "Network", runtime: RuntimeConfig, folder: Path, chunk: Chunk
) -> tuple[np.ndarray, np.ndarray]:
    from txnflow.training.engine.devices import scoring_device
    from txnflow.training.engine.inference import embed_rows

    rows, output_rows = chunk
    return output_rows, embed_rows(backbone, Sequences.open(folder), rows, scoring_device(runtime))


def _pool_chunk(
    backbone: "Network", runtime: RuntimeConfig, folder: Path, chunk: Chunk
) -> tuple[np.ndarray, np.ndarray]:
    from txnflow.training.engine.devices import scoring_device
    from txnflow.training.engine.inference import pooled_histories

    chosen, output_rows = chunk
    backbone = backbone.to(scoring_device(runtime))
    return output_rows, pooled_histories(backbone, Sequences.open(folder), *history_bounds(folder, chosen))


def _in_order(columns: tuple[str, ...]) -> str:
    return f"SELECT {', '.join(columns)} FROM scored ORDER BY place"
