"""How often scoring warns about ordinary input: every test day of a table, whole and as small files."""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np

import txnflow
from txnflow.data.database import connect, identifier
from txnflow.data.events import load_events
from txnflow.data.sources.source import sources_of
from txnflow.features.periods import DAY, show_day
from txnflow.inference.bundle.model_info import MODEL_INFO, ModelInfo
from txnflow.pipeline.runner import run_stages
from txnflow.store.home import Home
from txnflow.store.runs import Run

# The warnings do not depend on how well the candidate models are fitted.
BARELY_TRAINED = ("pretrain.steps=0", "finetune.steps=2", "evaluate.gbdt.max_trees=2", "evaluate.resamples=20")
SMALL_FILES = (1, 10, 100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="of one CSV or Parquet file with a label column")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--home", help="to reuse its stages")
    arguments = parser.parse_args()
    config = txnflow.load_config(arguments.config, [*BARELY_TRAINED, *arguments.set])
    with tempfile.TemporaryDirectory() as scratch, connect(Path(scratch), config.runtime.memory_bytes, 1) as con:
        run = Run.create(Home.find(arguments.home or scratch), config, "evaluate")
        run_stages(run)
        model = txnflow.load_model(run.folder / "model", overrides=[f"runtime.threads={config.runtime.threads or 1}"])
        load_events(con, config.data, None)
        time = con.sql("SELECT time FROM events ORDER BY position").fetchnumpy()["time"]
        table = con.sql(f"FROM {identifier(str(sources_of(config.data)['data'].files()[0]))}").to_arrow_table()
        periods = ModelInfo.read(run.folder / "model" / MODEL_INFO).periods

    days = np.unique(time[(time >= periods.test_start) & (time < periods.test_end)] // DAY)
    rng = np.random.default_rng(0)
    alarms = {"whole days": 0, "small files": 0}
    for index, day in enumerate(days.tolist()):
        history = table.filter(time < day * DAY)
        rows = np.flatnonzero(time // DAY == day)
        rows = rows[np.argsort(time[rows], kind="stable")]
        size = SMALL_FILES[index % len(SMALL_FILES)]
        start = rng.integers(max(1, len(rows) - size))
        for kind, chosen in zip(alarms, (rows, rows[start : start + size]), strict=True):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", txnflow.ScoringWarning)
                model.score(table.take(chosen), history=history)
            alarms[kind] += bool(caught)
            for warning in caught:
                print(f"{show_day(day, config.data.time_unit)}, {len(chosen):,} events: {warning.message}")
    print(f"{config.name}: " + ", ".join(f"{count} of {len(days)} {kind} warned" for kind, count in alarms.items()))


if __name__ == "__main__":
    main()
