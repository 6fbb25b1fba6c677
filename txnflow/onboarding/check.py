"""`txnflow check`: read the data as a run would, and summarise it."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from txnflow.config import Config
from txnflow.config.data import DataConfig
from txnflow.data.amounts import currencies_of
from txnflow.data.database import Connection, connect, one
from txnflow.data.distributed_query import distributed_queries
from txnflow.data.encoding.example_builder import TargetExampleBuilder
from txnflow.data.encoding.label_maturity import label_warnings, refuse_immature_test, stray_event_warnings
from txnflow.data.encoding.label_times import count_periods, period_problems
from txnflow.data.events import EventTable
from txnflow.data.headers import quoted
from txnflow.data.ingest import ingest
from txnflow.data.ingested import BAD_ROWS, SHARDS, VIEW, View, load_view, open_events
from txnflow.data.side_tables import JoinSummary
from txnflow.errors import DataError
from txnflow.features.periods import Periods, labels_as_of, plan_periods, show_time
from txnflow.onboarding.fields import CERTAIN_LEAKAGE_RECALL
from txnflow.onboarding.sample import single_rule_recall
from txnflow.store.executors import executor

Time = int | float | str

_COMMON_VALUES = 3
_FEW_POSITIVES = 20


class ColumnCheck(BaseModel):
    name: str
    role: Literal["amount", "numeric", "categorical", "text", "counterparty", "attribute"]
    missing: int
    distinct: int
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    common: dict[str, int] = {}
    """The most frequent values of a category, with their counts."""
    unseen_share: float | None = None
    """Of the values in validation and test, the share that training never saw."""


class PeriodCheck(BaseModel):
    start: Time
    end: Time
    events: int
    positives: int
    """In train and validation, those that may be fitted on; in the test, those known at `as_of`."""
    unlabelled: int


class CheckResult(BaseModel):
    rows: int
    skipped: int
    filtered: int
    superseded: int
    entities: int
    positives: int
    unlabelled: int
    first_time: Time
    last_time: Time
    amount_sum: float | None
    tied_share: float
    """The share of events that have the same time as another event of their entity."""
    formats: dict[str, str]
    columns: list[ColumnCheck]
    periods: dict[str, PeriodCheck]
    """Empty if the data is too short to be split."""
    targets: dict[str, dict[str, Any]] = {}
    """Each one's `kind`, `classes` and `metric`, and by part its `examples`, `entities` and `mean` label."""
    joins: list[JoinSummary] = []
    bad_rows_file: Path | None
    warnings: list[str]


def check_data(config: Config, rejects: Path | None = None) -> CheckResult:
    """Bad data raises DataError; data that is only too little to train on gives warnings.

    Rows that are skipped are listed in the CSV file `rejects`.
    """
    data = config.data
    runtime = config.runtime
    if rejects:
        rejects.unlink(missing_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="txnflow-") as scratch,
        connect(Path(scratch), runtime.memory_bytes, runtime.threads) as con,
        executor(runtime.model_copy(update={"engine": "local"})) as tasks,
        distributed_queries(con, tasks, Path(scratch), inputs=[Path(scratch, SHARDS)]) as runner,
    ):
        folder = Path(scratch)
        ingested = ingest(runner, config, folder)
        if rejects and (folder / BAD_ROWS).exists():
            rejects.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / BAD_ROWS, rejects)
        event_table = open_events(con, runner, folder, data)
        con.execute(f"CREATE VIEW events AS FROM {event_table.events.all_rows()}")
        amount = "sum(n0::DECIMAL(38, 8))::VARCHAR::DOUBLE" if data.amount else "NULL"
        entities, positives, unlabelled, amount_sum = one(
            con,
            f"""SELECT count(DISTINCT entity), count(*) FILTER (label = 1), count(*) - count(label), {amount}
            FROM events""",
        )
        (tied,) = one(con, "SELECT sum(n) FROM (SELECT count(*) n FROM events GROUP BY entity, time) WHERE n > 1")
        periods, period_checks, period_warnings = _check_periods(con, config, event_table)
        result = CheckResult(
            rows=event_table.rows,
            skipped=event_table.skipped,
            filtered=event_table.filtered,
            superseded=event_table.superseded,
            entities=entities,
            positives=positives,
            unlabelled=unlabelled,
            first_time=show_time(event_table.first_time, data.time_unit),
            last_time=show_time(event_table.last_time, data.time_unit),
            amount_sum=(amount_sum or 0.0) if data.amount and not currencies_of(event_table.formats)[1:] else None,
            tied_share=(tied or 0) / event_table.rows,
            formats=event_table.formats | _decide_formats(folder),
            columns=[_check_column(con, *field, periods) for field in _fields(data)],
            periods=period_checks,
            joins=ingested.joins,
            bad_rows_file=rejects if rejects and rejects.exists() else None,
            warnings=[
                *ingested.warnings,
                *stray_event_warnings(event_table.events, data),
                *period_warnings,
                *label_warnings(data, event_table),
            ],
        )
        result.warnings += _likely_mistakes(result, data)
        if positives:
            result.warnings += _leakage_warnings(con, data)
        con.execute("DROP VIEW events")
        if periods:
            for name in config.targets:
                _check_target(con, config, name, periods, folder, result)
    return result


def _decide_formats(ingested: Path) -> dict[str, str]:
    """The formats as the decide stages read the table, which include those of the incumbents and the slices."""
    view_files = sorted(ingested.glob(f"views/decide*/{VIEW}"))
    return {key: value for file in view_files for key, value in View.read(file).formats.items()}


def _check_target(
    con: Connection, config: Config, name: str, periods: Periods, ingested: Path, result: CheckResult
) -> None:
    view = load_view(con, ingested, f"label.{name}", config.data)
    builder = TargetExampleBuilder(con, config, name, periods, view.examples or view.event_labels)
    counts = {part: count.model_dump() for part, count in builder.counts.items()}
    output = builder.output
    result.targets[name] = {"kind": output.kind, "classes": output.classes, "metric": output.metric, **counts}
    result.warnings += builder.problems + builder.warnings


def _fields(data: DataConfig) -> list[tuple[str, str, str]]:
    """Each field's name, role and column in `events`."""
    return [
        *((name, "amount" if name == data.amount else "numeric", f"n{i}") for i, name in enumerate(data.numbers)),
        *((name, "categorical", f"c{i}") for i, name in enumerate(data.categorical)),
        *((name, "text", f"x{i}") for i, name in enumerate(data.text)),
        *((name, "counterparty", f"p{i}") for i, name in enumerate(data.counterparties)),
        *((column.name, "attribute", column.alias) for column in data.attribute_columns),
    ]


def _check_periods(
    con: Connection, config: Config, event_table: EventTable
) -> tuple[Periods | None, dict[str, PeriodCheck], list[str]]:
    data = config.data
    as_of = labels_as_of(data, event_table.last_time)
    try:
        periods = plan_periods(config, event_table.first_time, event_table.last_time)
    except DataError as error:
        return None, {}, [str(error)]
    refuse_immature_test(event_table.events, data, periods, as_of)
    counts = count_periods(event_table.events, config, periods, as_of)
    checks = {}
    for name, count in counts.items():
        start, end = (show_time(time, data.time_unit) for time in periods.bounds(name))
        checks[name] = PeriodCheck(start=start, end=end, **count.model_dump())
    warnings = period_problems(counts, data.labelled)
    if data.labelled:
        if not counts["test"].positives:
            warnings.append("The test period has no positives, so its metrics will be null. Move split.")
        few = [f"{name} {count.positives}" for name, count in counts.items() if 0 < count.positives < _FEW_POSITIVES]
        if few:
            warnings.append(f"There are few positives ({', '.join(few)}), so results will be noisy.")
    return periods, checks, warnings


def _is_number(field: str) -> bool:
    return field.startswith(("n", "an"))


def _check_column(con: Connection, name: str, role: str, field: str, periods: Periods | None) -> ColumnCheck:
    train_end = periods.validation_start if periods else 0
    test_end = periods.test_end if periods else 0
    if _is_number(field):
        query = f"""SELECT count(*) - count({field}) AS missing, count(DISTINCT {field}) AS distinct,
            min({field}) AS min, max({field}) AS max, sum({field}::DECIMAL(38, 8))::DOUBLE / count({field}) AS mean
        FROM events"""
    else:
        query = f"""SELECT coalesce(sum(events) FILTER (value IS NULL), 0) AS missing, count(value) AS distinct,
            min((-events, value), {_COMMON_VALUES}) FILTER (value IS NOT NULL) AS common,
            coalesce(sum(later) FILTER (value IS NOT NULL AND first >= {train_end}), 0)
                / nullif(sum(later) FILTER (value IS NOT NULL), 0) AS unseen_share
        FROM (
            SELECT {field} AS value, count(*) AS events, min(time) AS first,
                count(*) FILTER (time >= {train_end} AND time < {test_end}) AS later
            FROM events GROUP BY value
        )"""
    (statistics,) = one(con, f"SELECT statistics FROM ({query}) statistics")
    common = {value: -count for count, value in statistics.get("common") or ()}
    return ColumnCheck.model_validate(statistics | {"name": name, "role": role, "common": common})


def _leakage_warnings(con: Connection, data: DataConfig) -> Iterator[str]:
    for name, role, field in _fields(data):
        if role == "counterparty":
            continue
        recall = single_rule_recall(con, "events", field, field if _is_number(field) else "NULL::DOUBLE")
        if recall >= CERTAIN_LEAKAGE_RECALL:
            yield (
                f"Column {quoted(name)} alone finds {recall:.0%} of the frauds with almost no false positives, which "
                "suggests leakage. If it is filled in after the outcome is known, take it out of the config."
            )


def _likely_mistakes(result: CheckResult, data: DataConfig) -> Iterator[str]:
    if result.entities > result.rows / 2 > 10:
        yield (
            f"An entity has {result.rows / result.entities:.1f} events on average, which is little history to "
            "learn from. Check data.entity."
        )
    if len(data.joins) > len(result.joins):
        yield "A side table supplies nothing: the config names none of its columns that the events lack."
    if result.tied_share > 0.5:
        order = "their ids" if data.id else "their place in the file"
        yield (
            f"{result.tied_share:.0%} of events share their time with another of the same entity, and are "
            f"ordered by {order}. Add a time of day to data.time if the table has one."
        )
    if result.positives > (result.rows - result.unlabelled) / 2 > 10:
        yield "Most labelled events are positive. Check that positive means fraud in data.label."
    for column in result.columns:
        if column.distinct == 0:
            yield f"Column {quoted(column.name)} is always missing."
        elif column.distinct == 1 and not column.missing and result.rows > 20:
            yield f"Column {quoted(column.name)} has only one value, so it tells a model nothing."
        elif column.role == "categorical" and (column.unseen_share or 0) > 0.5:
            yield (
                f"{column.unseen_share:.0%} of the later values of column {quoted(column.name)} never occur in "
                "training. If it is free text, move it to data.text. If it names single events, leave it out."
            )
