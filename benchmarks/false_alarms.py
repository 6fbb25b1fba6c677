"""How often input validation refuses, or warns about, ordinary input: every test day and cutoff of a table."""

import argparse
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import txnflow
from txnflow.config import Config
from txnflow.data.database import Connection, connect, identifier
from txnflow.data.events import load_events
from txnflow.data.sources.source import InMemory
from txnflow.features.periods import DAY, Periods, show_day
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.request import ExactTime, ScoreRequest
from txnflow.inference.scorer import run_model, task_examples
from txnflow.inference.validation.checks import validate
from txnflow.inference.validation.findings import Finding
from txnflow.inference.validation.history import validate_history
from txnflow.pipeline.runner import run_stages
from txnflow.store.home import Home
from txnflow.store.job import ProgressReporter
from txnflow.store.runs import Run

# The findings do not depend on how well the candidate models are fitted.
BARELY_TRAINED = ("pretrain.steps=0", "finetune.steps=2", "evaluate.gbdt.max_trees=2", "evaluate.resamples=20")
SMALL_FILES = (1, 10, 100)

Case = tuple[str, str, ScoreRequest]
"""Its kind, when it is, and what is asked."""


def read_file(con: Connection, path: str) -> pa.Table:
    return con.sql(f"FROM {identifier(path)}").to_arrow_table()


def fraud_cases(con: Connection, config: Config, periods: Periods) -> Iterator[Case]:
    """Each test day with the events before it: whole, and as a file of 1, 10 or 100 consecutive events."""
    load_events(con, config.data, None)
    events = con.sql("SELECT position, time FROM events ORDER BY time, position").fetchnumpy()
    table = read_file(con, config.data.path).take(events["position"])
    time = events["time"]
    rng = np.random.default_rng(0)
    days = np.unique(time[(time >= periods.test_start) & (time < periods.test_end)] // DAY)
    for index, day in enumerate(days.tolist()):
        first, end = np.searchsorted(time, [day * DAY, (day + 1) * DAY])
        history = InMemory("history", table[:first])
        size = min(SMALL_FILES[index % len(SMALL_FILES)], end - first)
        start = rng.integers(first, end - size + 1)
        for kind, rows in (("whole days", table[first:end]), ("small files", table[start : start + size])):
            yield kind, show_day(day, config.data.time_unit), ScoreRequest(InMemory("data", rows), history)


def target_cases(con: Connection, config: Config, periods: Periods, name: str) -> Iterator[Case]:
    """Each test day as a cutoff; or for a label file all of its rows, and then those of each cutoff in the test."""
    request = ScoreRequest(config.data.path, target=name)
    labels = config.targets[name].labels
    if labels is None:
        for cutoff in range(periods.test_start, periods.test_end, DAY):
            yield "cutoffs", show_day(cutoff // DAY, config.data.time_unit), replace(request, at=ExactTime(cutoff))
        return
    yield "lists", "all rows", replace(request, entities=labels.path)
    if labels.cutoff_column:
        rows = read_file(con, labels.path)
        tested = rows.filter(pc.field(labels.part) == "test") if labels.part else rows
        for cutoff in tested[labels.cutoff_column].unique().sort():
            entities = InMemory("entities", tested.filter(pc.field(labels.cutoff_column) == cutoff))
            yield "lists", str(cutoff), replace(request, entities=entities)


def findings_of(model: StoredModel, config: Config, request: ScoreRequest, with_drift: bool) -> list[Finding]:
    if not with_drift:
        return validate(task_examples(model, config, request))
    with run_model(model, config, replace(request, force=True), ProgressReporter()) as results:
        return results.findings


def measure(con: Connection, config: Config, model: StoredModel, with_drift: bool) -> None:
    periods = model.info.periods
    side_tables = [f"data.joins.{number}.path={join.path}" for number, join in enumerate(config.data.joins)]
    scoring = model.info.config(side_tables).model_copy(update={"runtime": config.runtime})
    counts: dict[str, Counter[str]] = {}

    def record(kind: str, when: str, findings: list[Finding]) -> None:
        counts.setdefault(kind, Counter()).update(["cases", *{finding.severity for finding in findings}])
        for finding in findings:
            print(f"{kind}, {when}: {finding.severity}: {finding.message}", flush=True)

    for at in (periods.test_start, periods.test_end):
        findings = validate_history(model, scoring, config.data.path, at=ExactTime(at))
        record("server starts", show_day(at // DAY, config.data.time_unit), findings)
    # Targets that take their examples from the same table are validated alike, so one stands for them all.
    targets = {target.labels and target.labels.path: name for name, target in config.targets.items()}
    for name in [None] * (None in model.tasks) + list(targets.values()):
        cases = target_cases(con, config, periods, name) if name else fraud_cases(con, config, periods)
        for kind, when, request in cases:
            record(f"{name or 'fraud'} {kind}", when, findings_of(model, scoring, request, with_drift))
    for kind, count in counts.items():
        print(f"{config.name}: of {count['cases']} {kind}, {count['error']} refused, {count['warning']} warned")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="of CSV or Parquet files, with any fraud labels in a column")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--home", help="to reuse its stages")
    parser.add_argument("--model", type=Path, help="the folder of a model of that config, in place of training one")
    parser.add_argument("--drift", action="store_true", help="also score, for the warnings that need features")
    arguments = parser.parse_args()
    config = txnflow.load_config(arguments.config, [*BARELY_TRAINED, *arguments.set])
    with tempfile.TemporaryDirectory() as scratch, connect(Path(scratch), config.runtime.memory_bytes, 1) as con:
        folder = arguments.model
        if folder is None:
            run = Run.create(Home.find(arguments.home or scratch), config, "evaluate")
            run_stages(run)
            folder = run.folder / "model"
        measure(con, config, StoredModel(folder), arguments.drift)


if __name__ == "__main__":
    main()
