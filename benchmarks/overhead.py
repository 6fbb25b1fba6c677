"""The commands that are mostly overhead: a `txnflow run` with every stage reused, and `txnflow score` of one day.

They take turns with an empty five-task flow on Prefect's own ephemeral server.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import pyarrow.compute as pc
import pyarrow.parquet as pq
from releases import CURRENT, add_against_option, versions
from simulated import simulated_config

from txnflow.telemetry import turn_off_telemetry

EMPTY_FLOW = """
from prefect import flow, task

@task
def nothing(): pass

@flow
def empty():
    for _ in range(5): nothing()

empty()
"""
SHORT_TRAINING = ["--set=pretrain.steps=50", "--set=finetune.steps=100"]


def split_off_the_last_day(folder: Path) -> None:
    table = pq.read_table(folder / "payments.parquet")
    day = pc.floor_temporal(table["time"], unit="day")
    is_last_day = pc.equal(day, pc.max(day))
    pq.write_table(table.filter(is_last_day), folder / "today.parquet")
    pq.write_table(table.filter(pc.invert(is_last_day)), folder / "history.parquet")


def run_python(arguments: list[str], folder: Path, version: dict[str, str]) -> bytes:
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PREFECT_API", "MLFLOW_TR"))}
    environment |= {"PREFECT_HOME": str(folder / "prefect"), "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "120"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment | version, check=True, capture_output=True, cwd=folder).stdout


def commands_of(name: str, version: dict[str, str], folder: Path) -> dict[str, list[str]]:
    """Train once in a home of this version's own, which fills the store and creates both databases."""
    home = ["--home", f"home-{name}"]
    run = ["-m", "txnflow", "run", "config.yaml", "--json", *SHORT_TRAINING, *home]
    run_id = json.loads(run_python(run, folder, version))["run"]
    score = ["-m", "txnflow", "score", "today.parquet", "--history", "history.parquet", "--model", run_id]
    return {"reused run": run, "score": [*score, "-o", "scores.parquet", *home]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--events", type=int, default=200_000)
    add_against_option(parser)
    arguments = parser.parse_args()
    turn_off_telemetry()
    with tempfile.TemporaryDirectory() as folder_name, versions(arguments.against) as environments:
        folder = Path(folder_name)
        simulated_config(folder, arguments.events)
        split_off_the_last_day(folder)
        commands = {name: commands_of(name, version, folder) for name, version in environments.items()}
        commands[CURRENT]["empty flow"] = ["-c", EMPTY_FLOW]
        run_python(commands[CURRENT]["empty flow"], folder, {})  # the first time, it creates its database
        seconds = {name: {case: [] for case in cases} for name, cases in commands.items()}
        for _ in range(arguments.rounds):
            for name, cases in commands.items():
                for case, command in cases.items():
                    started = time.perf_counter()
                    run_python(command, folder, environments[name])
                    seconds[name][case].append(time.perf_counter() - started)
    report = {name: {case: round(median(times), 2) for case, times in cases.items()} for name, cases in seconds.items()}
    if arguments.against:
        earlier = report[arguments.against]
        report["times as fast"] = {case: round(earlier[case] / report[CURRENT][case], 2) for case in earlier}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
