"""What scoring gives beside scores: alerts and their reasons, and a ranked queue with the input's own columns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from txnflow.training.bundle.folder import StoredModel
from txnflow.training.config import Config
from txnflow.training.errors import ConfigError
from txnflow.training.scoring.gathering import Request
from txnflow.training.scoring.reasons import MOST_REASONS, REASONS, Explaining
from txnflow.training.scoring.running import SCORE, Results
from txnflow.training.sources.database import Connection

_EXPLAINED_AT_ONCE = 1 << 12


@dataclass(frozen=True)
class Wanted:
    reasons: int | None = None
    alerts_only: bool = False
    top: int | None = None
    by_entity: bool = False
    columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.reasons is not None and not 0 <= self.reasons <= MOST_REASONS:
            raise ConfigError(f"--reasons is {self.reasons}. Ask for 0 to {MOST_REASONS}.")
        if self.top is not None and self.top < 1:
            raise ConfigError(f"--top is {self.top}. Ask for at least 1.")

    @property
    def is_queue(self) -> bool:
        return self.alerts_only or self.top is not None or self.by_entity or bool(self.columns)


def reasons_for(
    explain: Callable[[np.ndarray], Explaining], rows: np.ndarray, needed: np.ndarray, count: int
) -> pa.Array:
    """`explain` takes sorted rows. A row that is not needed gets an empty list."""
    found: list[list[dict[str, str | float]]] = [[] for _ in rows]
    places = np.flatnonzero(needed & (count > 0))
    places = places[np.argsort(rows[places])]
    for at in range(0, len(places), _EXPLAINED_AT_ONCE):
        some = places[at : at + _EXPLAINED_AT_ONCE]
        for place, own in zip(some.tolist(), explain(rows[some]).reasons(count), strict=True):
            found[place] = own
    return pa.array(found, REASONS)


def fraud_output(
    results: Results, model: StoredModel, config: Config, request: Request, wanted: Wanted, version: str
) -> pa.RecordBatchReader:
    """`id` and `score` in input order, with `alert` and `reasons` if those are wanted; or a queue."""
    if wanted.reasons is None and not wanted.is_queue:
        return results.reader("id")
    from txnflow.training.scoring.explaining import explain_rows

    alerts, rows = results.alerts, results.rows()

    def reasons(places: np.ndarray, needed: np.ndarray) -> pa.Array:
        return reasons_for(
            lambda some: explain_rows(model, config, results.folder, some), rows[places], needed, wanted.reasons or 0
        )

    if wanted.is_queue:
        places, table = _queue(results, config, request, wanted, version)
        if wanted.reasons is not None:
            table = table.append_column("reasons", reasons(places, alerts[places] | (wanted.top is not None)))
        return table.combine_chunks().to_reader()
    plain = results.reader("id")
    schema = pa.schema([*plain.schema, pa.field("alert", pa.bool_()), pa.field("reasons", REASONS)])

    def batches() -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in plain:
            places = np.arange(start, start := start + len(batch))
            yield pa.record_batch([*batch.columns, alerts[places], reasons(places, alerts[places])], schema=schema)

    return pa.RecordBatchReader.from_batches(schema, batches())


def ranked(scores: np.ndarray, alerts: np.ndarray, wanted: Wanted, entity: np.ndarray | None = None) -> np.ndarray:
    """Places, from the highest score down. With `entity`, only the first of each."""
    order = np.argsort(-scores, kind="stable")
    order = order[alerts[order]] if wanted.alerts_only else order
    if entity is not None:
        order = order[np.sort(np.unique(entity[order], return_index=True)[1])]
    return order[: wanted.top]


def _queue(
    results: Results, config: Config, request: Request, wanted: Wanted, version: str
) -> tuple[np.ndarray, pa.Table]:
    con, data, alerts = results.con, config.data, results.alerts
    query = (
        "SELECT position, dense_rank() OVER (ORDER BY entity) AS entity FROM given SEMI JOIN chosen USING (position)"
    )
    keys = con.sql(f"{query} ORDER BY position").fetchnumpy()
    places = ranked(results.values, alerts, wanted, keys["entity"] if wanted.by_entity else None)
    ours: dict[str, object] = {SCORE: results.values[places], "alert": alerts[places]}
    if wanted.by_entity:
        ours["alerts"] = np.bincount(keys["entity"], alerts)[keys["entity"][places]].astype(np.int64)
    ours["model"] = pa.array([version] * len(places), pa.string())

    con.register("queue", pa.table({"position": keys["position"][places], "rank": 1 + np.arange(len(places))}))
    named = dict.fromkeys(filter(None, [data.id, *data.entity, *data.time, data.amount]), "data")
    theirs = _input_columns(
        con, config, request, named | {name: named.get(name, "--columns") for name in wanted.columns}
    )
    theirs = theirs if data.id else {"id": keys["position"][places]} | theirs
    taken = {"rank", "reasons", *ours}
    theirs = {f"{name}_input" if name.lower() in taken else name: values for name, values in theirs.items()}
    return places, pa.table({"rank": 1 + np.arange(len(places))} | theirs | ours)


def _input_columns(con: Connection, config: Config, request: Request, wanted: dict[str, str]) -> dict[str, object]:
    """For the rows of `queue`, as the input has them. A number that it spells as text is given as a number."""
    known = {column.name: column for column in reversed(config.data.columns)}
    with request.data.open(con, wanted, known.keys() & wanted.keys()) as table:
        found: dict[str, object] = {}
        for name in wanted:
            is_text = all(batch.columns[name].type == "VARCHAR" for batch in table.batches)
            parts = [
                f"SELECT position, {batch.columns[name].sql} AS value FROM ({batch.query})" for batch in table.batches
            ]
            if name in table.absent or (is_text and name in known and known[name].is_number):
                parts = [f"SELECT position, {known[name].alias} AS value FROM given"]
            query = f"SELECT value FROM ({' UNION ALL '.join(parts)}) JOIN queue USING (position) ORDER BY rank"
            found[name] = con.sql(query).to_arrow_table()["value"]
    return found
