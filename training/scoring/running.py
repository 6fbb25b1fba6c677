"""One pass of a model over a table, in bounded memory: read, encode, compute, and give back in input order."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.training.bundle.computing import network_tasks
from txnflow.training.bundle.drift import Profile
from txnflow.training.bundle.folder import StoredModel
from txnflow.training.cluster.executors import executor
from txnflow.training.config import Config
from txnflow.training.config.data import Attributes
from txnflow.training.config.root import RuntimeConfig
from txnflow.training.encoding.labelling import keeps_labels
from txnflow.training.encoding.partitions import encode_events
from txnflow.training.encoding.segments import Selection, sort_into_segments
from txnflow.training.encoding.tasks import Encoding
from txnflow.training.evaluation.policy import Policy
from txnflow.training.features.columns import create_columns
from txnflow.training.features.passes import context_names, history_needed, passes
from txnflow.training.features.prepared import EVENTS, Examples, Sequences
from txnflow.training.features.usual import MOST_ROWS, Sample
from txnflow.training.scoring import coverage
from txnflow.training.scoring.doubts import Doubts
from txnflow.training.scoring.gathering import Gathered, Request, gather, select_past
from txnflow.training.sources.database import Connection, connect, one
from txnflow.training.sources.pieces import Piece, Pieces
from txnflow.training.sources.spread import spreading
from txnflow.training.store.job import Watcher

SCORE, EMBEDDING = "score", "embedding"
_ROWS_AT_ONCE = 1 << 15
_READ, _ENCODED = 0.1, 0.5


@dataclass(frozen=True)
class Results:
    con: Connection
    column: str
    values: np.ndarray
    """A score or a vector for each chosen row, in input order."""
    found: Gathered
    integer_ids: bool
    encoded: int
    """How many events were encoded to get them."""
    profile: Profile
    novelty: coverage.Novelty
    warnings: list[str]
    folder: Path
    """Of the encoded events."""
    alerts: np.ndarray
    """Whether each score is one."""
    doubts: list[str] = field(default_factory=list)
    """The warnings that say that the input is unlike training's."""

    def rows(self) -> np.ndarray:
        """Each result's row among the encoded events."""
        found = np.zeros(self.found.rows, np.int64)
        for rows, places in _chosen_rows(self.folder) if self.found.rows else ():
            found[places] = rows
        return found

    def reader(self, *columns: str) -> pa.RecordBatchReader:
        """Some of `id`, `entity` and `time`, and then the results."""
        casts = {"id": "id::BIGINT AS id"} if self.integer_ids else {}
        keys = self.con.sql(
            f"""SELECT {", ".join(casts.get(name, name) for name in columns)}
            FROM given SEMI JOIN chosen USING (position) ORDER BY position"""
        ).to_arrow_reader(_ROWS_AT_ONCE)
        schema = keys.schema.append(pa.field(self.column, as_arrow(self.values[:0]).type))

        def batches() -> Iterator[pa.RecordBatch]:
            start = 0
            for batch in keys:
                values = as_arrow(np.array(self.values[start : start + len(batch)]))
                yield pa.record_batch([*batch.columns, values], schema=schema)
                start += len(batch)

        return pa.RecordBatchReader.from_batches(schema, batches())


@contextmanager
def run_model(model: StoredModel, config: Config, request: Request, column: str, watcher: Watcher) -> Iterator[Results]:
    """`column` is SCORE or EMBEDDING. The results lie in temporary files until the block ends."""
    if column == EMBEDDING:  # the backbone reads neither labels nor context
        unread: dict[str, object] = {"label": None, "label_values": None, "label_file": None, "counterparties": []}
        config = config.model_copy(
            update={"data": config.data.model_copy(update=unread | {"attributes": Attributes()})}
        )
    config, stand_ins = model.with_side_tables(config, model.folder)
    attributes = model.attributes if column == SCORE else None
    context = passes(config, model.tokenizer, attributes, model.context_plan)
    if column == SCORE:
        _ = model.arms
        model.check_context(context_names(context))
    request.check(config.data)
    kind = np.dtype("f8") if column == SCORE else np.dtype(("f4", (config.model.width,)))
    runtime, tokenizer, reach = config.runtime, model.tokenizer, history_needed(config, context)

    watcher.progress(0, 1, "reading")
    with (
        tempfile.TemporaryDirectory(prefix="txnflow-") as scratch,
        connect(Path(scratch), runtime.memory_bytes, runtime.threads) as con,
        executor(runtime) as tasks,
    ):
        folder, found = Path(scratch), gather(con, config, model.card.formats, request, reach)
        integer_ids = not config.data.id or (model.card.integer_ids and found.source.integer_ids)
        if not found.rows:
            nothing = Profile(counts={}), coverage.Novelty()
            yield Results(
                con,
                column,
                np.zeros(0, kind),
                found,
                integer_ids,
                0,
                *nothing,
                found.warnings,
                folder,
                np.zeros(0, bool),
            )
            return
        doubts = Doubts(model.usual, config, tokenizer, found, reach)
        doubts.check_history(con, model.card.periods.start)

        def on_progress(share: float) -> None:
            watcher.progress(_READ + (_ENCODED - _READ) * share, 1, "encoding")

        on_progress(0)
        select_past(con, config, context)
        (encoded,) = one(con, "SELECT count(*) FROM events")
        selection = Selection(in_context=keeps_labels(config), wanted="position >= 0" if column == SCORE else "false")
        with spreading(con, tasks, folder) as spread:
            events = Pieces(con, [Piece(f"FROM {spread.shared('FROM events')}")], spread)
            con.execute("DROP TABLE events")
            segments = sort_into_segments(events, config.data, tokenizer, selection, as_one=True)
            encode_events(Encoding(config, tokenizer, context, selection), events, segments, folder, on_progress)

        sequences, examples = Sequences.open(folder), Examples.open(folder)
        values, done = create_columns(folder / "results.arrow", found.rows, {column: kind})[column], 0
        doing = "scoring" if column == SCORE else "embedding"
        watcher.progress(_ENCODED, 1, doing, done)
        with network_tasks(tasks, runtime, model.backbone if column == EMBEDDING else model.loaded()) as (
            scoring,
            alone,
        ):
            for places, results in scoring.map(partial(_computed, model, alone, folder, column), _chosen_rows(folder)):
                values[places], done = results, done + len(places)
                watcher.progress(_ENCODED + (1 - _ENCODED) * done / found.rows, 1, doing, done)

        watcher.progress(1, 1, "writing", done)
        profile = Profile.of(tokenizer, sequences, (rows for rows, _ in _chosen_rows(folder)))
        novelty = coverage.measure_novelty(con, config, found, tokenizer, profile)
        some = np.concatenate([rows[:: found.rows // MOST_ROWS + 1] for rows, _ in _chosen_rows(folder)])
        names = context_names(context) if column == SCORE else []
        doubts.check_events(Sample.of(tokenizer, sequences, examples.context, names, some))
        warnings = [*stand_ins, *found.warnings, *doubts.warnings]
        alerts = _alerts(con, config, model.policy(config), values) if column == SCORE else np.zeros(0, bool)
        yield Results(
            con,
            column,
            values,
            found,
            integer_ids,
            encoded,
            profile,
            novelty,
            warnings,
            folder,
            alerts,
            doubts.warnings,
        )


def _computed(
    model: StoredModel, runtime: RuntimeConfig, folder: Path, column: str, chosen: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    (rows, places), sequences = chosen, Sequences.open(folder)
    if column == SCORE:
        return places, model.scores(sequences, Examples.open(folder), rows, runtime)
    return places, model.vectors(sequences, rows, runtime)


def _alerts(con: Connection, config: Config, policy: Policy, scores: np.ndarray) -> np.ndarray:
    query = "SELECT coalesce(n0, 0) AS amount FROM given SEMI JOIN chosen USING (position) ORDER BY position"
    amounts = con.sql(query).fetchnumpy()["amount"] if policy.costs and config.data.amount else None
    return policy.alerts(scores, amounts)


def _chosen_rows(folder: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The encoded rows that get a result, some at a time, with their places in the output."""
    with pq.ParquetFile(folder / EVENTS) as file:
        start = 0
        for group in range(file.num_row_groups):
            places = file.read_row_group(group, ["position"])["position"].to_numpy()
            chosen = np.flatnonzero(places >= 0)
            for at in range(0, len(chosen), _ROWS_AT_ONCE):
                part = chosen[at : at + _ROWS_AT_ONCE]
                yield start + part, places[part]
            start += len(places)


def as_arrow(values: np.ndarray) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values)
    return pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1)), values.shape[1])
