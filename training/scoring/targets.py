"""One pass of a model's target over a table: an answer for each entity that is asked about."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from txnflow.training.bundle.folder import StoredModel
from txnflow.training.bundle.targets import StoredTarget
from txnflow.training.config import Config
from txnflow.training.config.targets import data_for
from txnflow.training.encoding.examples import number_examples
from txnflow.training.encoding.histories import encode_cutoffs, encode_histories
from txnflow.training.errors import ConfigError
from txnflow.training.features.cutoffs import Cutoffs, Question
from txnflow.training.features.periods import DAY, microseconds, show_time
from txnflow.training.features.summaries import Histories
from txnflow.training.features.tokenizer import LONGEST_GAP
from txnflow.training.features.usual import MOST_ROWS, Sample
from txnflow.training.scoring.doubts import Doubts
from txnflow.training.scoring.gathering import Gathered, Request, gather_before
from txnflow.training.scoring.queue import Wanted, ranked, reasons_for
from txnflow.training.scoring.reasons import REASONS
from txnflow.training.scoring.running import SCORE, as_arrow
from txnflow.training.sources.database import Connection, connect, one
from txnflow.training.sources.events import Loaded
from txnflow.training.sources.examples import load_examples, own_columns
from txnflow.training.sources.headers import quoted
from txnflow.training.sources.source import Source
from txnflow.training.sources.table import BadRows
from txnflow.training.store.job import Watcher

_EXAMPLES_AT_ONCE = 1 << 12


@dataclass(frozen=True)
class Answers:
    table: pa.Table
    """`entity` and `score`: in the order of the rows that asked, or else by entity."""
    at: int
    source: Loaded
    warnings: list[str]


def refuse_for_fraud(model: StoredModel, at: object, entities: object) -> None:
    if at is not None or entities is not None:
        cure = f"Name one: --target {'|'.join(model.targets)}" if model.targets else "This model has none."
        raise ConfigError(f"--at and --entities are for a target; fraud is scored event by event. {cure}")


def reach_of(question: Question) -> int:
    """No event further back than this before a cutoff changes an answer."""
    activity = microseconds(question.target.activity) if question.target.aggregate else 0
    return max(question.plan.reach, activity) + LONGEST_GAP


def answer(
    model: StoredModel,
    config: Config,
    name: str,
    request: Request,
    entities: Source | None,
    watcher: Watcher,
    wanted: Wanted | None = None,
) -> Answers:
    """`entities` says who is asked about, and may give each a cutoff. The others' is `request.at`."""
    target = model.target(name)
    question = target.question
    if request.labels or request.since is not None:
        raise ConfigError(f"--labels and --since are for fraud. The target {name} is asked about at a time: --at TIME.")
    wanted = _checked(wanted or Wanted(), question)
    config, warnings = model.with_side_tables(config, target.folder)
    config = config.model_copy(update={"data": (data := data_for(config.data, name, question.target))})
    request.check(data)
    watcher.progress(0, 1, "reading")
    with _database(config) as (con, folder):
        if entities:
            bad_rows = BadRows(False, None, may_skip=False)  # each row must get its answer
            warnings += load_examples(
                con, entities, data, name, question.target, bad_rows, question.file_formats
            ).warnings
        elif columns := ", ".join(quoted(column.name) for column in own_columns(name, question.target)):
            warnings.append(
                f"The target {name} was trained with {columns} of its label file, which are now missing. "
                "Give a file with the entities and those columns: --entities FILE"
            )
        times = one(con, "SELECT min(cutoff), max(cutoff) FROM listed") if entities else (None, None)
        if times[0] is not None and request.at is not None:
            raise ConfigError(f"{entities and entities.name} gives each row a cutoff, so leave out --at.")
        request = replace(request, at=request.at if times[1] is None else times[1])
        found, at = gather_before(con, config, question.formats, request, reach_of(question), times[0])
        warnings += found.warnings
        _choose_examples(con, question, at, entities is not None)
        if not (count := one(con, "SELECT count(*) FROM examples")[0]):
            cause = f"{entities.name} has no rows" if entities else f"none is active before {_shown(at, config)}"
            nothing = np.zeros((0, question.outputs) if question.classes else 0)
            table = pa.table({"entity": pa.array([], pa.string()), SCORE: as_arrow(nothing)})
            table = _as_wanted(table, target, wanted, lambda places, needed: pa.array([], REASONS))
            return Answers(table, at, found.source, [*warnings, f"No entity was asked about: {cause}."])

        con.execute("CREATE VIEW events AS FROM merged")
        histories = encode_histories(con, data, model.tokenizer, question.plan.reach, folder)

        def on_progress(share: float) -> None:
            watcher.progress(0.2 + 0.4 * share, 1, "summarising")

        names = encode_cutoffs(con, data, model.tokenizer, model.attributes, question, histories, folder, on_progress)
        model.check_context(names, question.context)
        scores = _scores(target, histories, Cutoffs.open(folder), config, count, watcher)
        asked = con.sql("SELECT entity, number FROM examples ORDER BY position, entity").to_arrow_table()
        table = pa.table({"entity": asked["entity"].cast(pa.string()), SCORE: as_arrow(scores[asked["number"]])})

        def reasons(places: np.ndarray, needed: np.ndarray) -> pa.Array:
            from txnflow.training.scoring.explaining import explain_cutoffs

            explain = partial(explain_cutoffs, model, target, config, histories.sequences, Cutoffs.open(folder))
            return reasons_for(explain, asked["number"].to_numpy()[places], needed, wanted.reasons or 0)

        table = _as_wanted(table, target, wanted, reasons)
        return Answers(table, at, found.source, warnings + _doubts(con, model, config, question, found, histories, at))


def _checked(wanted: Wanted, question: Question) -> Wanted:
    if wanted.by_entity or wanted.columns:
        raise ConfigError("--by-entity and --columns are for fraud. A target has a row for each entity anyway.")
    if (wanted.alerts_only and question.kind != "binary") or (wanted.top and question.classes):
        raise ConfigError(
            f"The target {question.name} is {question.kind}. --alerts needs a binary one, and --top no classes."
        )
    return wanted


def _as_wanted(
    table: pa.Table, target: StoredTarget, wanted: Wanted, reasons: Callable[[np.ndarray, np.ndarray], pa.Array]
) -> pa.Table:
    """Only a binary target has alerts. Of any other, every row gets reasons."""
    places, alerts = np.arange(len(table)), np.ones(len(table), bool)
    if target.question.kind == "binary" and (wanted.is_queue or wanted.reasons is not None):
        alerts = table[SCORE].to_numpy() >= target.arms.threshold
        table = table.append_column("alert", pa.array(alerts))
    if wanted.is_queue:
        places = ranked(table[SCORE].to_numpy(), alerts, wanted)
        table = table.take(places).add_column(0, "rank", pa.array(1 + np.arange(len(places))))
    if wanted.reasons is None:
        return table
    return table.append_column("reasons", reasons(places, alerts[places] | (wanted.top is not None)))


@contextmanager
def _database(config: Config) -> Iterator[tuple[Connection, Path]]:
    with (
        tempfile.TemporaryDirectory(prefix="txnflow-") as scratch,
        connect(Path(scratch), config.runtime.memory_bytes, config.runtime.threads) as con,
    ):
        yield con, Path(scratch)


def _shown(time: int, config: Config) -> int | float | str:
    return show_time(time, config.data.time_unit)


def _choose_examples(con: Connection, question: Question, at: int, is_listed: bool) -> None:
    unknown = "2::TINYINT AS part, NULL::DOUBLE AS label"
    if is_listed:
        number_examples(
            con, f"SELECT * REPLACE (coalesce(cutoff, {at}) AS cutoff), {unknown} FROM listed", ", position"
        )
        return
    span = microseconds(question.target.activity) if question.target.aggregate else question.plan.reach
    missing = "".join(
        f", NULL::{'DOUBLE' if column.is_number else 'VARCHAR'} AS {column.alias}"
        for column in own_columns(question.name, question.target)
    )
    number_examples(
        con,
        f"""SELECT entity, {at}::BIGINT AS cutoff, 0 AS position, {unknown}{missing}
        FROM merged WHERE time >= {at - span} GROUP BY entity""",
    )


def _scores(
    target: StoredTarget, histories: Histories, cutoffs: Cutoffs, config: Config, count: int, watcher: Watcher
) -> np.ndarray:
    found = []
    for start in range(0, count, _EXAMPLES_AT_ONCE):
        watcher.progress(0.6 + 0.4 * start / count, 1, "scoring")
        chosen = np.arange(start, min(start + _EXAMPLES_AT_ONCE, count))
        found.append(target.scores(histories.sequences, cutoffs, chosen, config.runtime))
    return np.concatenate(found)


def _doubts(
    con: Connection,
    model: StoredModel,
    config: Config,
    question: Question,
    found: Gathered,
    histories: Histories,
    at: int,
) -> list[str]:
    """Those of fraud's scoring, with the last day's events in the place of the scored ones."""
    if not found.rows:
        return [f"There is no event before {_shown(at, config)}, so every history is empty. Check --at and DATA."]
    doubts = Doubts(model.usual, config, model.tokenizer, found, question.plan.reach)
    doubts.check_history(con, model.card.periods.start)
    sequences = histories.sequences
    rows = np.flatnonzero(sequences.time[:-1] >= found.first)
    rows = rows[:: len(rows) // MOST_ROWS + 1]
    doubts.check_events(Sample.of(model.tokenizer, sequences, np.zeros((len(sequences), 0)), [], rows))
    if at - found.last > 2 * question.quiet + DAY:
        doubts.warnings.append(
            f"The last event is at {_shown(found.last, config)}, {(at - found.last) // DAY:,} days before the cutoff, "
            "so every entity looks idle. Pass the events since, or ask at an earlier time with --at."
        )
    return doubts.warnings
