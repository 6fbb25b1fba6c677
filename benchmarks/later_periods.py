"""Models on the days after they were trained: what `evaluate.fresh` gains, and whether monitoring warns."""

import argparse
import tempfile
import warnings
from pathlib import Path

import pyarrow.parquet as pq
from quality import run
from sklearn.metrics import average_precision_score

import txnflow
from txnflow.data.database import connect, identifier
from txnflow.data.events import load_events
from txnflow.features.periods import DAY, Periods, microseconds, show_time
from txnflow.features.prepared import PERIODS_FILE
from txnflow.inference.request import ScoreRequest
from txnflow.ops.monitoring import monitor
from txnflow.pipeline.study.trials import with_overrides
from txnflow.store.graph import stages_up_to
from txnflow.store.home import Home


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="of one CSV or Parquet file with a label column")
    parser.add_argument("--days", type=int, default=7, help="of each test, and of each later period")
    parser.add_argument("--folds", type=int, default=2)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--home")
    arguments = parser.parse_args()
    home = Home.find(arguments.home)
    config = txnflow.load_config(arguments.config, arguments.set)
    periods = Periods.read(run(home, config, ["ingest", "prepare"])["prepare"] / PERIODS_FILE)
    unit = config.data.time_unit
    step = arguments.days * DAY
    delay = microseconds(config.data.label_delay)
    validation_length = periods.validation_end - periods.validation_start
    with tempfile.TemporaryDirectory() as scratch, connect(Path(scratch), config.runtime.memory_bytes, 1) as con:
        load_events(con, config.data, None)
        events = con.sql("SELECT time, label FROM events ORDER BY position").fetchnumpy()
        table = con.sql(f"FROM {identifier(config.data.path)}").to_arrow_table()
        for fold in range(arguments.folds, 0, -1):
            now = periods.test_end - fold * step  # the model is trained then, and used for the days that follow
            times = {"test_end": now - delay, "test_start": now - delay - step}
            times["validation_start"] = times["test_start"] - delay - validation_length
            split = [f"split.{name}={show_time(time, unit)}" for name, time in times.items()]
            data = Path(scratch, "events.parquet")
            pq.write_table(table.filter(events["time"] < now + step), data)
            label = events["label"][(events["time"] >= now) & (events["time"] < now + step)]
            average_precision = {}
            for name in ("fresh", "default"):
                fold_config = with_overrides(config, [*split, f"evaluate.fresh={name == 'fresh'}"])
                model = run(home, fold_config, stages_up_to("evaluate"))["evaluate"] / "model"
                with warnings.catch_warnings(action="ignore"):
                    scores = txnflow.load_model(model).score(data, since=show_time(now, unit))["score"]
                average_precision[name] = round(average_precision_score(label, scores), 4)
            request = ScoreRequest(str(data), since=show_time(now, unit))
            report = monitor(home, str(model), request, Path(scratch, "page.html"))
            print(
                config.name,
                show_time(now, unit),
                f"{label.sum()} frauds",
                average_precision,
                report.findings,
                flush=True,
            )


if __name__ == "__main__":
    main()
