"""Scoring on a schedule. The output is named by date, and each event is scored exactly once.

A run scores every event, from the first run's `since` on, that is not in the log of `scoring_log.py`. No output is
ever rewritten, so a program that loads each new file sees each score once.
"""

import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

from txnflow.config.data import DataConfig
from txnflow.data.database import Connection
from txnflow.data.parsing.text import read_key
from txnflow.data.sources.source import Files
from txnflow.data.table import BadRows, RowParser, parse_into
from txnflow.errors import ConfigError, DataError, argument
from txnflow.inference.batch import score_to_file
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.output_file import check_output, writing_output
from txnflow.inference.request import ScoreRequest
from txnflow.inference.summary import ScoringSummary
from txnflow.ops.relative_dates import has_dates, with_dates
from txnflow.ops.scoring_log import ScoringLog
from txnflow.ops.tracking.model_references import locate_model, training_run
from txnflow.prediction.anchors import EventInputs
from txnflow.store.home import Home
from txnflow.store.job import LiveStatus

_ADOPTED_DAYS = 7
"""A new log takes over the ids of the outputs that are there, of this many days before its first."""


def request_of_day(request: ScoreRequest, day: date) -> ScoreRequest:
    """With its relative dates counted from that day."""
    dated: dict[str, Any] = {name: with_dates(text, day) for name, text in vars(request).items() if has_dates(text)}
    return replace(request, **dated)


def with_trained_labels(home: Home, model: str, request: ScoreRequest, target: str | None) -> ScoreRequest:
    """Unless the request has labels, add the label file of fraud or of a target, as the model's run names it."""
    run = None if request.labels else training_run(home, model)
    if run is None:
        return request
    if target and not run.config.targets[target].has_cutoffs:  # that file has no new period, only training's rows
        return request
    label_file = run.config.targets[target].labels if target else run.config.data.label_file
    return replace(request, labels=label_file.path) if label_file else request


@dataclass(frozen=True)
class ScheduledScoring:
    """What a schedule asks for on every day. The request and the output still have their relative dates."""

    home: Home
    model: str
    request: ScoreRequest
    output: str
    overrides: Sequence[str] = ()
    on_live: Callable[[LiveStatus], None] | None = None

    def run(self, day: date) -> ScoringSummary:
        """Do the work of the run that was scheduled for `day`."""
        with tempfile.TemporaryDirectory(prefix="txnflow-") as scratch:
            log = ScoringLog(check_output(self.output), day, Path(scratch)) if has_dates(self.output) else None
            moves_with_the_day = has_dates(self.request.since) or has_dates(self.request.data)
            if log and moves_with_the_day:
                log.start()  # before the model and the data, either of which may be out of reach today
            task = StoredModel(locate_model(self.home, self.model)).task(self.request.target)
            if log is None and moves_with_the_day and issubclass(task.anchor, EventInputs):
                raise ConfigError(
                    f"{argument('output')} has no date, so each run would replace the scores of the one before, and a "
                    "failed day would never be scored. Put one in its name, as in scores/{yesterday}.parquet."
                )
            request = self.request
            if task.target is None:
                request = with_trained_labels(self.home, self.model, request, None)
            if log is None or not issubclass(task.anchor, EventInputs):
                return self._score(_ending_at_midnight(request, day), with_dates(self.output, day))
            log.refresh()
            warnings = self._score_missed_files(log, request, day) if has_dates(request.data) else []
            summary = self._score_new_events(log, request, day)
        return summary.model_copy(update={"warnings": warnings + summary.warnings})

    def _score(self, request: ScoreRequest, output: str | Path) -> ScoringSummary:
        return score_to_file(self.home, self.model, request, output, overrides=self.overrides, on_live=self.on_live)

    def _score_missed_files(self, log: ScoringLog, request: ScoreRequest, today: date) -> list[str]:
        """Where each day has a `data` of its own, today's does not hold what was missed. Returns warnings."""
        warnings = []
        finished_days = {batch.day for batch in log.batches.values()}
        for day in _days_between(log.first_day, today):
            data = with_dates(str(request.data), day)
            if day in finished_days or not _exists(data):
                continue
            try:
                summary = self._score_new_events(log, request, day)
            except DataError as error:  # one bad file must not hold up every later day
                warnings.append(f"{data} has not been scored, and the next run tries again. {error}")
            else:
                warnings += [f"{data} was scored late, into {summary.output}.", *summary.warnings]
        return warnings

    def _score_new_events(self, log: ScoringLog, request: ScoreRequest, day: date) -> ScoringSummary:
        name = with_dates(log.pattern, day)
        request = replace(_ending_at_midnight(request, day), since=request_of_day(request, log.first_day).since)
        check_output(f"{log.root}/{name}", *request.tables.values())
        with tempfile.TemporaryDirectory(prefix="txnflow-") as scratch:
            scores = Path(scratch, Path(name).name)
            new_events = _NewEvents(log, day, Path(scratch, "keys"))
            while True:
                summary = self._score(replace(request, event_filter=new_events.condition), scores)
                if not summary.rows and log.is_taken(name):
                    output = name
                    break
                output = _free_name(log, name)
                if log.commit(day, output, new_events.key_settings, scores, new_events.key_file):
                    break
                # Another run was faster, and may have scored some of the same events.
            location = f"{log.root}/{output}"
            if summary.skipped:
                with writing_output(f"{location}.bad_rows.csv") as file:
                    shutil.copyfile(f"{scores}.bad_rows.csv", file)
        warnings = [warning.replace(str(scores), location) for warning in summary.warnings]
        return summary.model_copy(update={"output": location, "warnings": warnings})


@dataclass
class _NewEvents:
    """Chooses the events that are not in the log, and writes their keys to `key_file`."""

    log: ScoringLog
    day: date
    key_file: Path
    key_settings: dict[str, Any] = field(default_factory=dict)

    def condition(self, con: Connection, data: DataConfig, in_period: str) -> str:
        key, self.key_settings = _event_key(data)
        if any(batch.key_settings != self.key_settings for batch in self.log.batches.values()):
            raise ConfigError(
                f"This model tells events apart in another way than the one that wrote the scores in {self.log.root}, "
                "so it cannot know which are new. Use the same data.id, or start again with another "
                f"{argument('output')}."
            )
        con.execute("CREATE TABLE known_keys (key VARCHAR)")
        if self.log.batches:
            con.execute("INSERT INTO known_keys FROM read_parquet(?)", [list(map(str, self.log.key_files))])
        elif data.id:
            self._adopt_outputs(con, data.id)
        con.execute(
            f"""CREATE TABLE new_events AS
            FROM (SELECT position, {key} AS key FROM given WHERE {in_period}) ANTI JOIN known_keys USING (key)"""
        )
        adopted = "" if self.log.batches else "UNION ALL FROM known_keys"
        con.sql(f"SELECT key FROM new_events {adopted}").to_parquet(str(self.key_file), compression="zstd")
        con.execute("DROP TABLE known_keys")
        return "position IN (SELECT position FROM new_events)"

    def _adopt_outputs(self, con: Connection, id_column: str) -> None:
        """Outputs that were written without a log still say which events they hold. A queue's `id` has its own name."""
        columns = [id_column, "id"]
        for day in _days_between(self.log.first_day - timedelta(days=_ADOPTED_DAYS), self.day + timedelta(days=1)):
            name = with_dates(self.log.pattern, day)
            if not self.log.is_taken(name):
                continue
            with Files(f"{self.log.root}/{name}").open(con, dict.fromkeys(columns, "output"), columns) as table:
                for column in set(columns).difference(table.absent):
                    parse_into(table, "adopted", partial(_select_id, column), BadRows(True, None))
                    con.execute("INSERT INTO known_keys SELECT id FROM adopted; DROP TABLE adopted")


def _select_id(column: str, parser: RowParser) -> list[str]:
    return [f"{read_key(parser, [column], 'id')} AS id"]


def _event_key(data: DataConfig) -> tuple[str, dict[str, Any]]:
    """SQL for what names an event in every run, and the settings that it depends on.

    Without ids, a row's number would shift when a late file arrives, and its other fields may change with the model.
    """
    if data.id:
        return "id", {}
    content = "entity, time, n0" if data.amount and not data.exchange_rate else "entity, time"  # rates get revised
    copy = f"row_number() OVER (PARTITION BY {content} ORDER BY position)"
    settings = data.model_dump(include={"entity", "time", "timezone", "amount", "quantity", "exchange_rate"})
    return f"md5(concat_ws('|', {content}, {copy}))", settings


def _ending_at_midnight(request: ScoreRequest, day: date) -> ScoreRequest:
    """The day's request. If it is for the days before, the day's own events wait for the next run.

    They cannot wait if `data` holds only the latest events, because the next run would not see them.
    """
    dated = request_of_day(request, day)
    is_for_earlier_days = has_dates(request.since) and str(dated.since) < str(day)
    is_whole_table = request.history is None and not has_dates(request.data)
    return replace(dated, until=day) if is_for_earlier_days and is_whole_table else dated


def _free_name(log: ScoringLog, name: str) -> str:
    """2025-03-31.csv.gz if that is free, or else 2025-03-31.2.csv.gz, and so on."""
    numbered = (re.sub(r"(?i)\.\w+(\.gz)?$", rf".{number}\g<0>", name) for number in count(2))
    return next(output for output in chain([name], numbered) if not log.is_taken(output))


def _days_between(first: date, end: date) -> list[date]:
    return [first + timedelta(days=number) for number in range((end - first).days)]


def _exists(table: str) -> bool:
    with suppress(DataError):
        return bool(Files(table).files())
    return False
